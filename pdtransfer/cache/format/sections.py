"""A rank's layers, in the sections that the cache keeps apart because a hit needs different chunks
of each: all chunks of full attention, the last few of a sliding window, and one recurrent state.

Each section has a shard of its own, with an entry for each chunk. A window's entry holds the end
of that chunk, and a state's holds the state after it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import structs

from pdtransfer.cache.format.messages import ALIGNMENT
from pdtransfer.cache.format.shards import Shard, compressed_rooms
from pdtransfer.model.keys import KEY_BYTES, KeyExtras, KeySpace, Prompt
from pdtransfer.model.layout import KVGroup, Layout, ceil_div
from pdtransfer.model.parts import Part, Run, is_compressible
from pdtransfer.model.sharding import Slice

# A compressed entry takes this much of a raw one, which leaves room for about one value in ten to
# escape. One size for all, because pages of mixed sizes leave gaps in the server's RAM.
_COMPRESSED_PERCENT = 74


class Reach(NamedTuple):
    """How far back from its end a hit needs a section."""

    # The window is in tokens. 0 stands for no limit.
    window: int = 0
    is_state: bool = False

    @classmethod
    def of(cls, group: KVGroup) -> Reach:
        return cls(window=group.window or 0, is_state=bool(group.state))

    def first_token(self, start: int, end: int) -> int:
        """Return the first token that a load of tokens `start` to `end` needs."""
        if self.is_state:
            return end - 1
        return max(start, end - self.window) if self.window else start

    def chunks(self, start: int, end: int, size: int) -> range:
        return range(self.first_token(start, end) // size, end // size)

    def in_use(self, keys: bytes, first: int) -> tuple[bytes, int]:
        """Return the `keys` and the `first` to put in a request. The server keeps the chunks before
        `first` from eviction, which only full attention has a use for."""
        if self == FULL:
            return keys, first
        return keys[first * KEY_BYTES :], 0


FULL = Reach()


class Entry(NamedTuple):
    key: str
    chunk: int
    page: int
    # Each slice has one checksum.
    checksums: Sequence[int | None]


class Section(NamedTuple):
    reach: Reach
    shard: Shard
    space: KeySpace
    # Each group is under its place in the rank's layout.
    groups: dict[int, KVGroup]
    # These are the shard's slices, which name their groups by those places.
    slices: tuple[Slice, ...]
    # An entry holds the last so many tokens of its chunk.
    entry_tokens: int

    @property
    def entries_a_chunk(self) -> int:
        return self.space.chunk_tokens // self.entry_tokens

    @property
    def compressed_bytes(self) -> int:
        """The size to give the section's compressed entries, or 0 if they would not shrink."""
        if not all(
            is_compressible(self.groups[piece.target.group], piece) for piece in self.slices
        ):
            return 0
        size = ceil_div(self.shard.page_bytes * _COMPRESSED_PERCENT, 100 * ALIGNMENT) * ALIGNMENT
        return size if compressed_rooms(self.shard, size) else 0

    def first_whole_entry(self, kept_from: int) -> int:
        """Find the first chunk that can be saved if the engine has no tokens before `kept_from`."""
        size = self.space.chunk_tokens
        needed = min(self.reach.window or size, size)
        return ceil_div(kept_from + needed, size) - 1

    def runs(self, entries: Sequence[Entry], first_token: int, page_bytes: int) -> list[Run]:
        """Cut entries into one run for each slice.

        Blocks before `first_token` are neither read nor written. A state has one entry. Entries
        with a smaller page than the shard's are compressed.
        """
        rooms = compressed_rooms(self.shard, page_bytes)
        # To the kernels, each stretch of entry_tokens is a chunk, and an entry is its chunk's last.
        stretches = self.entries_a_chunk
        places = [(entry.chunk + 1) * stretches - 1 for entry in entries]
        tokens = range(first_token, (places[-1] + 1) * self.entry_tokens)
        runs = []
        for number, piece in enumerate(self.slices):
            group = self.groups[piece.target.group]
            parts = [
                Part(
                    key=entry.key,
                    chunk=place,
                    page=entry.page,
                    nbytes=piece.nbytes,
                    checksum=entry.checksums[number],
                )
                for entry, place in zip(entries, places, strict=True)
            ]
            run = Run(
                piece=piece,
                place=piece.target,
                parts=parts,
                rows=group.rows(tokens, total_tokens=0),
                chunk_rows=_entry_rows(group, self.entry_tokens),
                first_chunk=places[0] if group.state else 0,
            )
            if rooms:
                room = rooms[number]
                in_room = piece.target._replace(offset=room.start)
                run = run._replace(place=in_room, codec_room=len(room))
            runs.append(run)
        return runs


@functools.lru_cache(maxsize=64)
def sections_of(layout: Layout, model: str | None = None) -> tuple[Section, ...]:
    """Split a rank's layers into sections, under its model's own name or under another."""
    by_reach: dict[Reach, dict[int, KVGroup]] = {}
    for number, group in enumerate(layout.groups):
        by_reach.setdefault(Reach.of(group), {})[number] = group
    named = structs.replace(layout, model=model or layout.model)
    # Only a rank with one section saves and loads layer by layer.
    is_by_layer = len(by_reach) == 1
    return tuple(
        _section(named, reach, groups, is_by_layer) for reach, groups in sorted(by_reach.items())
    )


def _section(rank: Layout, reach: Reach, groups: dict[int, KVGroup], is_by_layer: bool) -> Section:
    layout = structs.replace(rank, groups=tuple(groups.values()))
    entry_tokens = _entry_tokens(reach.window, layout.chunk_tokens, layout.groups)
    if reach == FULL and all(group.tokens_per_entry == 1 for group in layout.groups):
        shard = Shard.of(layout)
    else:
        shard = Shard.of_rows(layout, [_entry_rows(group, entry_tokens) for group in layout.groups])
    places_in_rank = list(groups)
    slices = tuple(
        piece._replace(
            target=piece.target._replace(group=places_in_rank[piece.target.group]),
            layer_group=piece.layer_group if is_by_layer else 0,
        )
        for piece in shard.slices
    )
    return Section(
        reach=reach,
        shard=shard,
        space=KeySpace(layout),
        groups=groups,
        slices=slices,
        entry_tokens=entry_tokens,
    )


def layer_groups_of(layout: Layout) -> int:
    """Count the layer groups in which a rank saves and loads."""
    return max(piece.layer_group for piece in sections_of(layout)[0].slices) + 1


def prompts_for(sections: Iterable[Section], extras: KeyExtras | None) -> list[Prompt]:
    """Make one empty prompt as each section keys it. To extend one is to extend them all."""
    prompts: list[Prompt] = []
    for section in sections:
        if prompts:
            prompts.append(prompts[-1].in_space(section.space))
        else:
            prompts.append(section.space.prompt((), extras))
    return prompts


def _entry_tokens(window: int, chunk_tokens: int, groups: Iterable[KVGroup]) -> int:
    """Find the shortest run of whole blocks that holds the window, and that divides a chunk."""
    block_sizes = [group.block_tokens for group in groups]
    for tokens in range(window or chunk_tokens, chunk_tokens):
        if chunk_tokens % tokens == 0 and all(tokens % size == 0 for size in block_sizes):
            return tokens
    return chunk_tokens


def _entry_rows(group: KVGroup, tokens: int) -> int:
    return group.block_size if group.state else tokens // group.tokens_per_entry
