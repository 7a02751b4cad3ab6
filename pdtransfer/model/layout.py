"""What one rank's KV cache looks like, as plain values that can cross the wire."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from pdtransfer.errors import UsageError
from pdtransfer.model.fingerprint import Fingerprint

MAX_RANKS = 1024
MAX_LAYERS = 1024

Size = Annotated[int, Meta(ge=1, le=1 << 31)]
Rank = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
World = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Name = Annotated[str, Meta(max_length=1024)]


class Ranks(Struct, frozen=True):
    """A worker's place in its engine. Ports are listed stage by stage, in TP order."""

    tp_rank: Rank = 0
    tp_size: World = 1
    pp_rank: Rank = 0
    pp_size: World = 1

    def __post_init__(self) -> None:
        if not (0 <= self.tp_rank < self.tp_size and 0 <= self.pp_rank < self.pp_size):
            raise UsageError(f"{self} is no place in an engine: each rank must be below its size")
        if self.world > MAX_RANKS:
            raise UsageError(f"{self} has more than {MAX_RANKS} ranks")

    @property
    def rank(self) -> int:
        return self.pp_rank * self.tp_size + self.tp_rank

    @property
    def world(self) -> int:
        return self.tp_size * self.pp_size


class KVGroup(Struct, frozen=True):
    """Layers of one shape that share a block table."""

    layer_ids: Annotated[tuple[int, ...], Meta(min_length=1, max_length=MAX_LAYERS)]
    heads: Size
    total_heads: Size
    cell_bytes: Size  # one token of one head of one layer: K, then V
    dtype: Name
    block_size: Size
    window: Size | None = None
    opaque: bool = False

    @property
    def token_bytes(self) -> int:
        return len(self.layer_ids) * self.heads * self.cell_bytes

    def first_head(self, tp_rank: int, tp_size: int) -> int:
        """With fewer heads than ranks, neighbouring ranks hold copies of one head."""
        return tp_rank * self.total_heads // tp_size

    def first_token(self, total_tokens: int) -> int:
        """The first token whose KV a decoder can still attend to."""
        return 0 if self.window is None else max(0, total_tokens - self.window)

    def moved_tokens(self, tokens: int) -> int:
        """The inside of an opaque block is unknown, so it moves whole."""
        return -(-tokens // self.block_size) * self.block_size if self.opaque else tokens


class Layout(Struct, frozen=True):
    model: Name
    chunk_tokens: Size
    groups: Annotated[tuple[KVGroup, ...], Meta(min_length=1, max_length=MAX_LAYERS)]
    ranks: Ranks = Ranks()
    total_layers: Size | None = None  # over all pipeline stages, where that is known
    fingerprint: Fingerprint = ()

    def __post_init__(self) -> None:
        ids = [layer for group in self.groups for layer in group.layer_ids]
        if len(set(ids)) != len(ids):
            raise UsageError("a layer id appears twice: give each PagedKV its own layer_ids")
        if len(ids) > MAX_LAYERS:
            raise UsageError(f"{len(ids)} layers are more than the limit of {MAX_LAYERS}")
        tp_size = self.ranks.tp_size
        for group in self.groups:
            split = group.heads * tp_size == group.total_heads
            copied = group.heads == 1 and tp_size % group.total_heads == 0
            if not (split or copied):
                raise UsageError(
                    f"{tp_size} ranks of {group.heads} KV heads do not make {group.total_heads} "
                    "heads: check total_heads and tp_size"
                )
            if group.opaque and self.chunk_tokens % group.block_size:
                raise UsageError(
                    f"this cache moves in whole blocks of {group.block_size} tokens: "
                    f"set chunk_size ({self.chunk_tokens}) to a multiple of that"
                )

    @property
    def token_bytes(self) -> int:
        return sum(group.token_bytes for group in self.groups)

    @property
    def chunk_bytes(self) -> int:
        return self.token_bytes * self.chunk_tokens

    @property
    def layer_ids(self) -> list[int]:
        return sorted(layer for group in self.groups for layer in group.layer_ids)

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(sorted({group.window for group in self.groups if group.window}))

    def chunks(self, tokens: int) -> int:
        return -(-tokens // self.chunk_tokens)
