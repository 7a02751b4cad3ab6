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
from pdtransfer.model.layout import KVGroup, Layout, Size
from pdtransfer.model.parts import least_compressed_bytes

# A chunk is always stored as this many layer groups, so that engines with and without
# use_layerwise share it. Like everything in this file, it is part of the SSD format.
LAYER_GROUPS = 4
SHARD_BYTES = 16
RAM_ONLY = "ram-only "  # No drive and no remote store gets a model whose name begins with this.
_MOST_HEADS = 1 << 16  # over all of a shard's layers


class ShardGroup(Struct, array_like=True, frozen=True):
    layer_ids: Annotated[tuple[int, ...], Meta(min_length=1)]
    first_head: Annotated[int, Meta(ge=0)]
    heads: Size
    total_heads: Size
    cell_bytes: Size
    dtype: str
    block: int  # its size where it is opaque, and otherwise 0


class Shard(Struct, array_like=True, frozen=True, cache_hash=True, dict=True):
    """Ranks that hold the same bytes, as under MLA, have the same, and store them once.

    A "shard" holds a chunk's tokens of full attention. "Rows" hold anything else: there a cell is
    all that an entry has of one head, the dtype also says of what, and each group is one slice.
    """

    version: Literal["pdtransfer-shard-1", "pdtransfer-rows-1"]
    model: str
    chunk_tokens: Size
    groups: Annotated[tuple[ShardGroup, ...], Meta(min_length=1)]

    @classmethod
    def of(cls, layout: Layout) -> Shard:
        groups = []
        for x in layout.groups:
            first = x.first_head(layout.ranks.tp_rank, layout.ranks.tp_size)
            shape = x.heads, x.total_heads, x.cell_bytes, x.dtype, x.block_size if x.opaque else 0
            groups.append(ShardGroup(x.layer_ids, first, *shape))
        return cls("pdtransfer-shard-1", layout.model, layout.chunk_tokens, tuple(groups))

    @classmethod
    def of_rows(cls, layout: Layout, rows: Sequence[int]) -> Shard:
        """An entry has so many rows of each group."""
        groups = []
        for x, group, count in zip(layout.groups, cls.of(layout).groups, rows, strict=True):
            kind = f"state={x.state}" if x.state else f"window={x.window or 0}"
            kind = f"{x.dtype} {kind} block={x.block_size}x{x.tokens_per_entry} rows={count}"
            groups.append(structs.replace(group, cell_bytes=x.cell_bytes * count, dtype=kind))
        return cls("pdtransfer-rows-1", layout.model, 1, tuple(groups))

    @classmethod
    def read(cls, description: bytes) -> Shard | None:
        """None if it is no description of a shard."""
        try:
            shard = msgspec.msgpack.decode(description, type=cls)
            heads = sum(len(group.layer_ids) * group.heads for group in shard.groups)
            is_sound = heads <= _MOST_HEADS and shard.description == description and shard.slices
        except (msgspec.MsgspecError, UnicodeError, UsageError):
            return None
        return shard if is_sound else None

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
        """Those that have a checksum each."""
        if self.version == "pdtransfer-rows-1":
            slices = []
            offset = 0
            for number, x in enumerate(self.groups):
                place = sharding.Place(group=number, layer=0, head=0, offset=offset)
                layers = len(x.layer_ids)
                nbytes = layers * x.heads * x.cell_bytes * self.chunk_tokens
                slices.append(
                    sharding.Slice(
                        source=place,
                        target=place,
                        layers=layers,
                        heads=x.heads,
                        nbytes=nbytes,
                        layer_group=0,
                    )
                )
                offset += nbytes
            return tuple(slices)
        groups = (
            KVGroup(
                layer_ids=x.layer_ids,
                heads=x.heads,
                total_heads=x.heads,
                cell_bytes=x.cell_bytes,
                dtype="",
                block_size=1,
            )
            for x in self.groups
        )
        layout = Layout("", self.chunk_tokens, tuple(groups))
        return sharding.plan(layout, layout, min(LAYER_GROUPS, len(layout.layer_ids))).slices

    @functools.cached_property
    def page_bytes(self) -> int:
        return -(-sum(piece.nbytes for piece in self.slices) // ALIGNMENT) * ALIGNMENT


@functools.lru_cache(maxsize=4096)
def compressed_rooms(shard: Shard, page_bytes: int) -> tuple[range, ...]:
    """Where each slice lies in a compressed entry of that size. Empty if there can be none."""

    def scaled(offset: int) -> int:
        return offset * page_bytes // shard.page_bytes // 16 * 16

    rooms = []
    for piece in shard.slices:
        start = piece.target.offset
        rooms.append(range(scaled(start), scaled(start + piece.nbytes)))
        if not least_compressed_bytes(piece.nbytes) < len(rooms[-1]) < piece.nbytes < 1 << 31:
            return ()
    return tuple(rooms) if page_bytes < shard.page_bytes and not page_bytes % ALIGNMENT else ()


def described(shards: Iterable[Shard]) -> list[bytes]:
    """For a request. One that is too long for an entry's header goes undescribed."""
    return [x.description for x in shards if len(x.description) <= MAX_DESCRIPTION_BYTES]


def keys_of(prompt: Prompt) -> bytes:
    """Those of its whole chunks, as many as a message takes."""
    return prompt.packed_keys()[: MAX_KEYS * KEY_BYTES]
