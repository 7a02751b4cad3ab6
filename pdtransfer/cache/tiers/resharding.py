"""Builds one shard's chunk from other shards' chunks, for an engine that is split otherwise.

In a page, each layer's heads lie one after another, so a chunk is put together from ranges of the
others. It is done in the server's RAM, and the engine then loads it like any other.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pdtransfer.cache.format.entry import Flaw
from pdtransfer.cache.format.shards import SHARD_BYTES, Shard, compressed_rooms
from pdtransfer.core.actions import Done
from pdtransfer.core.ledger import Chunk
from pdtransfer.model.parts import keyed


class Range(NamedTuple):
    # This is the source's index among those of the recipe.
    source: int
    source_offset: int
    offset: int
    nbytes: int


class Recipe(NamedTuple):
    sources: tuple[Shard, ...]
    ranges: tuple[Range, ...]
    target: Shard


class Reshard(NamedTuple):
    """Fill a chunk's page from those of its sources. The result is its checksums, or a list of
    the sources that failed theirs."""

    recipe: Recipe
    sources: Sequence[Chunk]
    chunk: Chunk
    done: Done


class Verify(NamedTuple):
    """Check a chunk's page against its checksums. The result is a `Flaw`, or None."""

    shard: Shard
    chunk: Chunk
    done: Done


class Memory(NamedTuple):
    """What resharding does with bytes, by their addresses. The simulation has its own."""

    # The server's RAM begins at this address.
    ram: int
    # This gives so many bytes more, for as long as one chunk is being built.
    allocate: Callable[[int], int]
    # The arguments are the target, the source and the length.
    copy: Callable[[int, int, int], object]
    # The arguments are the target, its length, the source and its room.
    decompress: Callable[[int, int, int, int], None]
    checksum: Callable[[int, int], int]


@functools.lru_cache(maxsize=4096)
def recipe_for(target: Shard, available: tuple[Shard, ...]) -> Recipe | None:
    """Find how to build a shard from others, of which the earlier are preferred. Return None if
    they lack some layer or head."""
    places: dict[object, tuple[Shard, int]] = {}
    for shard in reversed(available):
        places |= {head: (shard, offset) for head, offset, _ in _heads(shard)}
    sources: dict[Shard, int] = {}
    ranges: list[Range] = []
    for head, offset, nbytes in _heads(target):
        if head not in places:
            return None
        shard, theirs = places[head]
        source = sources.setdefault(shard, len(sources))
        last = ranges[-1] if ranges else None
        if last and last.source == source and last.source_offset + last.nbytes == theirs:
            ranges[-1] = last._replace(nbytes=last.nbytes + nbytes)
        else:
            ranges.append(Range(source=source, source_offset=theirs, offset=offset, nbytes=nbytes))
    return Recipe(sources=tuple(sources), ranges=tuple(ranges), target=target)


def reshard(action: Reshard, memory: Memory) -> bytes | list[Chunk]:
    """Carry out a `Reshard`. The sources are verified after the copy, so that the new checksums
    vouch for what was read. The new chunk is raw."""
    recipe, sources, chunk, _ = action
    pairs = list(zip(recipe.sources, sources, strict=True))
    if misfits := [source for shard, source in pairs if not _fits(shard, source.page_bytes)]:
        return misfits
    target = _raw_address(recipe.target, chunk, memory)
    starts = [_raw_address(shard, source, memory) for shard, source in pairs]
    for source, source_offset, offset, nbytes in recipe.ranges:
        memory.copy(target + offset, starts[source] + source_offset, nbytes)
    damaged = [
        source
        for (shard, source), start in zip(pairs, starts, strict=True)
        if _checksums(shard, source, start, memory) != source.checksums
    ]
    return damaged or _checksums(recipe.target, chunk, target, memory)


def verify(action: Verify, memory: Memory) -> Flaw | None:
    shard, chunk, _ = action
    checksums = _checksums(shard, chunk, _raw_address(shard, chunk, memory), memory)
    return None if checksums == chunk.checksums else Flaw.DAMAGED


def _raw_address(shard: Shard, chunk: Chunk, memory: Memory) -> int:
    """Return where a chunk's raw bytes are. A compressed one is decompressed for that."""
    page = memory.ram + chunk.page * chunk.page_bytes
    rooms = compressed_rooms(shard, chunk.page_bytes)
    if not rooms:
        return page
    raw = memory.allocate(shard.page_bytes)
    for piece, room in zip(shard.slices, rooms, strict=True):
        memory.decompress(raw + piece.target.offset, piece.nbytes, page + room.start, len(room))
    return raw


def _checksums(shard: Shard, chunk: Chunk, start: int, memory: Memory) -> bytes:
    key = chunk.key[SHARD_BYTES:].hex()
    sums = []
    for piece in shard.slices:
        checksum = memory.checksum(start + piece.target.offset, piece.nbytes)
        sums.append(keyed(checksum, key, piece))
    return struct.pack(f"<{len(sums)}Q", *sums)


def _fits(shard: Shard, page_bytes: int) -> bool:
    return page_bytes == shard.page_bytes or bool(compressed_rooms(shard, page_bytes))


def _heads(shard: Shard) -> Iterator[tuple[object, int, int]]:
    """Yield each head of each layer, named by all that must match, with its offset and length."""
    offset = 0
    for group in shard.groups:
        nbytes = group.cell_bytes * shard.chunk_tokens
        kind = shard.chunk_tokens, group.total_heads, group.cell_bytes, group.dtype, group.block
        for layer in group.layer_ids:
            for head in range(group.first_head, group.first_head + group.heads):
                yield (kind, layer, head), offset, nbytes
                offset += nbytes
