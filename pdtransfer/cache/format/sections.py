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
from pdtransfer.model.layout import KVGroup, Layout
from pdtransfer.model.parts import Part, Run, is_compressible
from pdtransfer.model.sharding import Slice

# A compressed entry takes this much of a raw one, which leaves room for about one value in ten to
# escape. One size for all, because pages of mixed sizes leave gaps in the server's RAM.
_COMPRESSED_PERCENT = 74


class Reach(NamedTuple):
    """How far back from its end a hit needs a section."""

    window: int = 0  # in tokens, or 0 for no limit
    is_state: bool = False

    @classmethod
    def of(cls, group: KVGroup) -> Reach:
        return cls(group.window or 0, bool(group.state))

    def first_token(self, start: int, end: int) -> int:
        """The first one that a load of tokens `start` to `end` needs."""
        if self.is_state:
            return end - 1
        return max(start, end - self.window) if self.window else start

    def chunks(self, start: int, end: int, size: int) -> range:
        return range(self.first_token(start, end) // size, end // size)

    def in_use(self, keys: bytes, first: int) -> tuple[bytes, int]:
        """A request's `keys` and `first`. The server keeps the chunks before `first` from eviction,
        which only full attention has a use for."""
        return (keys, first) if self == FULL else (keys[first * KEY_BYTES :], 0)


FULL = Reach()


class Entry(NamedTuple):
    key: str
    chunk: int
    page: int
    checksums: Sequence[int | None]  # one for each slice


class Section(NamedTuple):
    reach: Reach
    shard: Shard
    space: KeySpace
    groups: dict[int, KVGroup]  # by their place in the rank's layout
    slices: tuple[Slice, ...]  # the shard's, with those places
    entry_tokens: int  # the last so many of a chunk are in its entry

    @property
    def entries_a_chunk(self) -> int:
        return self.space.chunk_tokens // self.entry_tokens

    @property
    def compressed_bytes(self) -> int:
        """The size to give its compressed entries, or 0 if they would not shrink."""
        size = -(-self.shard.page_bytes * _COMPRESSED_PERCENT // (100 * ALIGNMENT)) * ALIGNMENT
        may = all(is_compressible(self.groups[x.target.group], x) for x in self.slices)
        return size if may and compressed_rooms(self.shard, size) else 0

    def first_whole_entry(self, kept_from: int) -> int:
        """The first chunk that can be saved, if the engine has no tokens before `kept_from`."""
        size = self.space.chunk_tokens
        needed = min(self.reach.window or size, size)
        return -(-(kept_from + needed) // size) - 1

    def runs(self, entries: Sequence[Entry], first_token: int, page_bytes: int) -> list[Run]:
        """Blocks before `first_token` are neither read nor written. A state has one entry.
        Entries with a smaller page than the shard's are compressed."""
        step = self.entries_a_chunk
        runs = []
        rooms = compressed_rooms(self.shard, page_bytes)
        # To the kernels, each stretch of entry_tokens is a chunk.
        places = [(entry.chunk + 1) * step - 1 for entry in entries]
        for number, piece in enumerate(self.slices):
            group = self.groups[piece.target.group]
            parts = [
                Part(
                    key=x.key,
                    chunk=place,
                    page=x.page,
                    nbytes=piece.nbytes,
                    checksum=x.checksums[number],
                )
                for x, place in zip(entries, places, strict=True)
            ]
            rows = group.rows(range(first_token, (places[-1] + 1) * self.entry_tokens), 0)
            size = _entry_rows(group, self.entry_tokens)
            first = places[0] if group.state else 0
            run = Run(
                piece=piece,
                place=piece.target,
                parts=parts,
                rows=rows,
                chunk_rows=size,
                first_chunk=first,
            )
            if rooms:
                place = piece.target._replace(offset=rooms[number].start)
                run = run._replace(place=place, codec_room=len(rooms[number]))
            runs.append(run)
        return runs


@functools.lru_cache(maxsize=64)
def sections_of(layout: Layout, model: str | None = None) -> tuple[Section, ...]:
    """Under its model's own name, or under another."""
    by_reach: dict[Reach, dict[int, KVGroup]] = {}
    for number, group in enumerate(layout.groups):
        by_reach.setdefault(Reach.of(group), {})[number] = group
    named = structs.replace(layout, model=model or layout.model)
    sections = []
    for reach, groups in sorted(by_reach.items()):
        ours = structs.replace(named, groups=tuple(groups.values()))
        tokens = _entry_tokens(reach.window, layout.chunk_tokens, groups.values())
        if reach == FULL and all(group.tokens_per_entry == 1 for group in ours.groups):
            shard = Shard.of(ours)
        else:
            shard = Shard.of_rows(ours, [_entry_rows(group, tokens) for group in ours.groups])
        numbers = list(groups)
        slices = tuple(
            piece._replace(
                target=piece.target._replace(group=numbers[piece.target.group]),
                # Only a rank with one section saves and loads layer by layer.
                layer_group=piece.layer_group if len(by_reach) == 1 else 0,
            )
            for piece in shard.slices
        )
        sections.append(
            Section(
                reach=reach,
                shard=shard,
                space=KeySpace(ours),
                groups=groups,
                slices=slices,
                entry_tokens=tokens,
            )
        )
    return tuple(sections)


def layer_groups_of(layout: Layout) -> int:
    """Count the layer groups in which a rank saves and loads."""
    return max(piece.layer_group for piece in sections_of(layout)[0].slices) + 1


def prompts_for(sections: Iterable[Section], extras: KeyExtras | None) -> list[Prompt]:
    """One empty prompt as each section keys it. To extend one is to extend them all."""
    prompts: list[Prompt] = []
    for section in sections:
        prompt = (
            prompts[-1].in_space(section.space) if prompts else section.space.prompt((), extras)
        )
        prompts.append(prompt)
    return prompts


def _entry_tokens(window: int, chunk_tokens: int, groups: Iterable[KVGroup]) -> int:
    """The shortest run of whole blocks that holds the window, and of which a chunk is made."""
    blocks = [group.block_tokens for group in groups]
    lengths = range(window or chunk_tokens, chunk_tokens)
    fitting = (n for n in lengths if not chunk_tokens % n and not any(n % x for x in blocks))
    return next(fitting, chunk_tokens)


def _entry_rows(group: KVGroup, tokens: int) -> int:
    return group.block_size if group.state else tokens // group.tokens_per_entry
