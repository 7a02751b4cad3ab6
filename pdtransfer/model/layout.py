"""What one rank's KV cache looks like, as plain values that can cross the wire."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated

from msgspec import Meta, Struct

from pdtransfer.errors import UsageError
from pdtransfer.model.fingerprint import Fingerprint

MAX_RANKS = 1024
MAX_LAYERS = 1024
MAX_STATE_CHUNKS = 1 << 16
# A state is cut into chunks that take about this much for each layer and each token of chunk_size.
# Most models' attention takes more, so the state fits their pages. It is part of the protocol.
_STATE_BYTES_PER_TOKEN = 512

Size = Annotated[int, Meta(ge=1, le=1 << 31)]
Rank = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
World = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Name = Annotated[str, Meta(max_length=1024)]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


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
    """Layers of one shape that share a block table.

    A block is made of rows. A row is one token's KV, or one entry that stands for several tokens,
    or one row of a recurrent state. A state fills one block, however long the prompt is.
    """

    layer_ids: Annotated[tuple[int, ...], Meta(min_length=1, max_length=MAX_LAYERS)]
    heads: Size
    total_heads: Size
    # A cell is one row of one head of one layer: K, and then V.
    cell_bytes: Size
    dtype: Name
    # A block has so many rows.
    block_size: Size
    window: Size | None = None
    opaque: bool = False
    # This names one of the layers' recurrent states. It is empty for attention KV.
    state: Name = ""
    tokens_per_entry: Size = 1

    @property
    def block_tokens(self) -> int:
        return self.block_size * self.tokens_per_entry

    def first_head(self, tp_rank: int, tp_size: int) -> int:
        """Return a rank's first head. With fewer heads than ranks, neighbours hold the same."""
        return tp_rank * self.total_heads // tp_size

    def first_token(self, total_tokens: int) -> int:
        """Return the first token whose KV a decoder can still attend to."""
        return 0 if self.window is None else max(0, total_tokens - self.window)

    def rows(self, tokens: range, total_tokens: int) -> range:
        """Return the rows that move for these tokens of a prompt of `total_tokens`."""
        if self.state:
            return range(self.block_size)
        first = max(tokens.start, self.first_token(total_tokens)) // self.tokens_per_entry
        if self.opaque:
            # The inside of such a block is unknown, so it moves whole.
            return range(first, ceil_div(tokens.stop, self.block_tokens) * self.block_size)
        return range(first, tokens.stop)

    def chunk_rows(self, chunk_tokens: int) -> int:
        """How many rows make a chunk. It is the same on every rank, however a model is split."""
        if not self.state:
            return chunk_tokens // self.tokens_per_entry
        rows = chunk_tokens * _STATE_BYTES_PER_TOKEN // (self.total_heads * self.cell_bytes)
        return min(max(rows, 1), self.block_size)

    def nbytes(self, rows: int) -> int:
        return len(self.layer_ids) * self.heads * self.cell_bytes * rows


class Layout(Struct, frozen=True, dict=True):
    """A request's chunks are those of its tokens, followed by `state_chunks` of its state."""

    model: Name
    chunk_tokens: Size
    groups: Annotated[tuple[KVGroup, ...], Meta(min_length=1, max_length=MAX_LAYERS)]
    ranks: Ranks = Ranks()
    # This counts the layers of all pipeline stages, where that is known.
    total_layers: Size | None = None
    fingerprint: Fingerprint = ()

    def __post_init__(self) -> None:
        if len(self.caches) != sum(len(group.layer_ids) for group in self.groups):
            raise UsageError(
                "a layer id appears twice: give each PagedKV its own layer_ids, and each of a "
                "layer's PagedState its own name"
            )
        count = len(self.caches)
        if count > MAX_LAYERS:
            raise UsageError(f"{count} layers and states are more than the limit of {MAX_LAYERS}")
        if self.state_chunks > MAX_STATE_CHUNKS:
            raise UsageError(f"a state makes over {MAX_STATE_CHUNKS} chunks: raise chunk_size")
        tp_size = self.ranks.tp_size
        for group in self.groups:
            split = group.heads * tp_size == group.total_heads
            copied = group.heads == 1 and tp_size % group.total_heads == 0
            if not (split or copied):
                raise UsageError(
                    f"{tp_size} ranks of {group.heads} KV heads do not make {group.total_heads} "
                    "heads: check total_heads and tp_size"
                )
            if group.tokens_per_entry > 1 and not group.opaque:
                raise UsageError("a cache with fewer entries than tokens must be opaque")
            if group.opaque and self.chunk_tokens % group.block_tokens:
                raise UsageError(
                    f"this cache moves in whole blocks of {group.block_tokens} tokens: "
                    f"set chunk_size ({self.chunk_tokens}) to a multiple of that"
                )

    @cached_property
    def caches(self) -> frozenset[tuple[int, str]]:
        """A (layer, state) pair for each of its tensors. Attention KV has "" for a state."""
        return frozenset((layer, group.state) for group in self.groups for layer in group.layer_ids)

    @cached_property
    def layer_ids(self) -> list[int]:
        """The ids of the layers that have attention KV."""
        return sorted(layer for layer, state in self.caches if not state)

    @cached_property
    def windows(self) -> tuple[int, ...]:
        return tuple(sorted({group.window for group in self.groups if group.window}))

    @cached_property
    def chunk_bytes(self) -> int:
        """The room that a chunk of tokens takes in a page."""
        attention = [group for group in self.groups if not group.state]
        return sum(group.nbytes(group.chunk_rows(self.chunk_tokens)) for group in attention)

    @cached_property
    def state_chunk_bytes(self) -> int:
        """The room that a chunk of the state takes in a page, which the first one fills."""
        return self.state_bytes(0)

    @cached_property
    def state_chunks(self) -> int:
        counts = (
            ceil_div(group.block_size, group.chunk_rows(self.chunk_tokens))
            for group in self.groups
            if group.state
        )
        return max(counts, default=0)

    @property
    def page_bytes(self) -> int:
        return max(self.chunk_bytes, self.state_chunk_bytes)

    @property
    def token_bytes(self) -> int:
        return self.chunk_bytes // self.chunk_tokens

    @property
    def has_prefixes(self) -> bool:
        """Whether a prompt's leading chunks serve a shorter prompt too."""
        return not (self.windows or self.state_chunks)

    def state_bytes(self, number: int) -> int:
        """Count the bytes that one chunk of the state holds."""
        nbytes = 0
        for group in self.groups:
            if group.state:
                chunk_rows = group.chunk_rows(self.chunk_tokens)
                rows_left = max(group.block_size - number * chunk_rows, 0)
                nbytes += group.nbytes(min(rows_left, chunk_rows))
        return nbytes

    def chunks(self, tokens: int) -> int:
        return ceil_div(tokens, self.chunk_tokens)

    def pages_for(self, chunks: int) -> int:
        """Count the pages that a request takes, if its tokens make so many chunks."""
        if not chunks:
            return 0
        of_tokens = chunks if self.chunk_bytes else 0
        return of_tokens + self.state_chunks
