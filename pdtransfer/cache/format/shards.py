"""Namespaces. What one rank stores is kept apart from all that differs in model, dtype or shape."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, structs

from pdtransfer.cache.format.messages import ALIGNMENT, MAX_DESCRIPTION_BYTES, MAX_KEYS
from pdtransfer.errors import UsageError
from pdtransfer.model import sharding
from pdtransfer.model.keys import KEY_BYTES, Prompt
from pdtransfer.model.layout import KVGroup, Layout, Size, ceil_div
from pdtransfer.model.parts import least_compressed_bytes

# A chunk is always stored as this many layer groups, so that engines with and without
# use_layerwise share it. Like everything in this file, it is part of the SSD format.
LAYER_GROUPS = 4
SHARD_BYTES = 16
# No drive and no remote store gets a model whose name begins with this.
RAM_ONLY = "ram-only "
# A shard has at most so many heads, over all of its layers.
_MOST_HEADS = 1 << 16


class ShardGroup(Struct, array_like=True, frozen=True):
    layer_ids: Annotated[tuple[int, ...], Meta(min_length=1)]
    first_head: Annotated[int, Meta(ge=0)]
    heads: Size
    total_heads: Size
    cell_bytes: Size
    dtype: str
    # This is a block's size where blocks are opaque, and otherwise 0.
    block: int


class Shard(Struct, array_like=True, frozen=True, cache_hash=True, dict=True):
    """Ranks that hold the same bytes, as under MLA, have the same shard, and store them once.

    A "shard" holds a chunk's tokens of full attention. "Rows" hold anything else: there a cell is
    all that an entry has of one head, the dtype also says of what, and each group is one slice.
    """

    version: Literal["pdtransfer-shard-1", "pdtransfer-rows-1"]
    model: str
    chunk_tokens: Size
    groups: Annotated[tuple[ShardGroup, ...], Meta(min_length=1)]

    @classmethod
    def of(cls, layout: Layout) -> Shard:
        groups = tuple(
            ShardGroup(
                layer_ids=group.layer_ids,
                first_head=group.first_head(layout.ranks.tp_rank, layout.ranks.tp_size),
                heads=group.heads,
                total_heads=group.total_heads,
                cell_bytes=group.cell_bytes,
                dtype=group.dtype,
                block=group.block_size if group.opaque else 0,
            )
            for group in layout.groups
        )
        return cls(
            version="pdtransfer-shard-1",
            model=layout.model,
            chunk_tokens=layout.chunk_tokens,
            groups=groups,
        )

    @classmethod
    def of_rows(cls, layout: Layout, rows: Sequence[int]) -> Shard:
        """Describe entries that have so many rows of each group."""
        groups = []
        for kv, group, count in zip(layout.groups, cls.of(layout).groups, rows, strict=True):
            kind = f"state={kv.state}" if kv.state else f"window={kv.window or 0}"
            dtype = f"{kv.dtype} {kind} block={kv.block_size}x{kv.tokens_per_entry} rows={count}"
            groups.append(structs.replace(group, cell_bytes=kv.cell_bytes * count, dtype=dtype))
        return cls(
            version="pdtransfer-rows-1", model=layout.model, chunk_tokens=1, groups=tuple(groups)
        )

    @classmethod
    def read(cls, description: bytes) -> Shard | None:
        """Parse a description. Return None if it describes no shard."""
        try:
            shard = msgspec.msgpack.decode(description, type=cls)
            heads = sum(len(group.layer_ids) * group.heads for group in shard.groups)
            if heads <= _MOST_HEADS and shard.description == description and shard.slices:
                return shard
        except (msgspec.MsgspecError, UnicodeError, UsageError):
            return None
        return None

    @property
    def is_ram_only(self) -> bool:
        return self.model.startswith(RAM_ONLY)

    @functools.cached_property
    def description(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @functools.cached_property
    def id(self) -> bytes:
        return sha256(self.description).digest()[:SHARD_BYTES]

    @functools.cached_property
    def slices(self) -> tuple[sharding.Slice, ...]:
        """The slices of an entry, each of which has a checksum."""
        if self.version == "pdtransfer-rows-1":
            return self._slices_by_group()
        return self._slices_by_layer_group()

    @functools.cached_property
    def page_bytes(self) -> int:
        return ceil_div(sum(piece.nbytes for piece in self.slices), ALIGNMENT) * ALIGNMENT

    def _slices_by_group(self) -> tuple[sharding.Slice, ...]:
        slices = []
        offset = 0
        for number, group in enumerate(self.groups):
            place = sharding.Place(group=number, layer=0, head=0, offset=offset)
            layers = len(group.layer_ids)
            piece = sharding.Slice(
                source=place,
                target=place,
                layers=layers,
                heads=group.heads,
                nbytes=layers * group.heads * group.cell_bytes * self.chunk_tokens,
                layer_group=0,
            )
            slices.append(piece)
            offset += piece.nbytes
        return tuple(slices)

    def _slices_by_layer_group(self) -> tuple[sharding.Slice, ...]:
        """Cut the shard as a rank would that sends to another of its own shape."""
        groups = tuple(
            KVGroup(
                layer_ids=group.layer_ids,
                heads=group.heads,
                total_heads=group.heads,
                cell_bytes=group.cell_bytes,
                dtype="",
                block_size=1,
            )
            for group in self.groups
        )
        layout = Layout(model="", chunk_tokens=self.chunk_tokens, groups=groups)
        return sharding.plan(layout, layout, min(LAYER_GROUPS, len(layout.layer_ids))).slices


@functools.lru_cache(maxsize=4096)
def compressed_rooms(shard: Shard, page_bytes: int) -> tuple[range, ...]:
    """Return where each slice lies in a compressed entry of that size, or nothing if there can be
    no such entry."""
    if page_bytes >= shard.page_bytes or page_bytes % ALIGNMENT:
        return ()

    def scaled(offset: int) -> int:
        return offset * page_bytes // shard.page_bytes // 16 * 16

    rooms = []
    for piece in shard.slices:
        start = piece.target.offset
        room = range(scaled(start), scaled(start + piece.nbytes))
        if not least_compressed_bytes(piece.nbytes) < len(room) < piece.nbytes < 1 << 31:
            return ()
        rooms.append(room)
    return tuple(rooms)


def described(shards: Iterable[Shard]) -> list[bytes]:
    """List the descriptions for a request, but none that is too long for an entry's header."""
    return [
        shard.description for shard in shards if len(shard.description) <= MAX_DESCRIPTION_BYTES
    ]


def keys_of(prompt: Prompt) -> bytes:
    """Return the packed keys of a prompt's whole chunks, as many as a message takes."""
    return prompt.packed_keys()[: MAX_KEYS * KEY_BYTES]
