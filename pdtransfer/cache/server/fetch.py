"""The second half of a lookup: bringing what it found into RAM, in prefix order."""

from __future__ import annotations

import functools
from itertools import takewhile

from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format.entry import Flaw, Name
from pdtransfer.cache.server import claims
from pdtransfer.cache.server.claims import Answer, Claim, Room
from pdtransfer.cache.server.search import find_recipe, sources_of
from pdtransfer.cache.tiers.drive_tier import DriveTier
from pdtransfer.cache.tiers.drives import Drive
from pdtransfer.cache.tiers.remote import RemoteTier
from pdtransfer.cache.tiers.resharding import Recipe, Reshard, Verify
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.states import PageState

_MOST_SPAN_BYTES = 1 << 30


class _Lost(Exception):
    """A chunk that was there when the lookup began can no longer be had."""


class Fetch:
    def __init__(
        self, tiers: Tiers, drive_tier: DriveTier, remote: RemoteTier | None, room: Room
    ) -> None:
        self._tiers = tiers
        self._drive_tier = drive_tier
        self._remote = remote
        self._room = room
        # Each of these chunks is built as soon as its sources are in RAM.
        self._to_build: dict[Chunk, tuple[Recipe, list[Chunk]]] = {}
        self.building = 0
        self.built = 0

    def pursue(
        self, claim: Claim, request: wire.CacheLookup, hurry: bool, now: float
    ) -> Answer | None:
        """Return the answer once all is in RAM that there is room for, and until then None."""
        if request.survey:
            return Answer(held=claim.held)
        shards = len(request.shards) or 1
        while True:
            self._note_arrivals(claim, shards, now)
            if self._bring_all(claim, request, hurry, now):
                return None
            # The next chunk may be one that another claim had brought.
            if not _is_next_readable(claim):
                break
        if claim.ready < len(claim.wanted) and now < claim.deadline:
            return None
        if request.locate:
            return self._locate(claim, shards)
        return Answer(count=self._count(claim, shards))

    def advance(self) -> None:
        """Have the doubted chunks verified, and those built whose sources have arrived."""
        tiers = self._tiers
        while tiers.to_verify:
            chunk = tiers.to_verify.pop()
            verified = functools.partial(self._was_verified, chunk)
            tiers.out.append(
                Verify(shard=tiers.catalog.shard(chunk.key), chunk=chunk, done=verified)
            )
        for chunk, (recipe, sources) in list(self._to_build.items()):
            built = functools.partial(self._was_built, chunk, sources)
            if any(each.state is PageState.FORGOTTEN for each in (chunk, *sources)):
                # The build fails, and blames no source.
                del self._to_build[chunk]
                built([], 0)
            elif self._have_arrived(sources):
                del self._to_build[chunk]
                tiers.out.append(Reshard(recipe=recipe, sources=sources, chunk=chunk, done=built))

    def _have_arrived(self, sources: list[Chunk]) -> bool:
        return all(map(_is_readable, sources))

    def _note_arrivals(self, claim: Claim, shards: int, now: float) -> None:
        """Count the wanted chunks that have become readable, and let go of their sources."""
        while _is_next_readable(claim):
            claim.ready += 1
            if claim.brought_bytes:
                claim.deadline = now + claims.READ_WAIT_S
            if claim.recipes and claim.ready % shards == 0:
                row = claim.wanted[claim.ready - shards : claim.ready]
                sources = {source for name in row for source in sources_of(claim, name)}
                self._room.unpin(claim, sources.difference(row))

    def _locate(self, claim: Claim, shards: int) -> Answer:
        """Say where the first shard's chunks are."""
        count = claim.ready // shards
        chunks = [claim.pinned[name] for name in claim.wanted[: count * shards : shards]]
        answer = Answer(
            count=count,
            slots=[chunk.page for chunk in chunks],
            checksums=[chunk.checksums for chunk in chunks],
        )
        catalog = self._tiers.catalog
        if any(catalog.is_compressed(chunk.key, chunk.page_bytes) for chunk in chunks):
            answer.sizes = [chunk.page_bytes for chunk in chunks]
        return answer

    def _count(self, claim: Claim, shards: int) -> int:
        """Count the chunks of the hit, with those for which RAM has no room."""
        in_ram = claim.ready // shards
        in_all = (claim.ready + claim.beyond) // shards
        if claim.ready == len(claim.wanted) and 0 < in_ram < in_all:
            # The ranks will load it span by span, and need the room that its pins would take.
            self._room.unpin(claim, list(claim.pinned))
            claim.ready = 0
            return in_all
        return in_ram

    def _bring_all(self, claim: Claim, request: wire.CacheLookup, hurry: bool, now: float) -> bool:
        """Bring the wanted chunks, and cut the claim short where that is not possible. Return
        whether it has to wait for its first page."""
        wanted = claim.wanted
        is_span = request.locate
        # This leaves each of an engine's ranks room for a span of its own.
        span_bytes = min(self._tiers.arena.nbytes // 4, _MOST_SPAN_BYTES)
        for position in range(claim.ready, len(wanted)):
            name = wanted[position]
            is_enough = is_span and position > 0 and claim.brought_bytes >= span_bytes
            if is_enough and name not in claim.pinned:
                del wanted[position:]
                break
            try:
                has_page = self._bring(claim, name, hurry, now)
                if not has_page and self._room.give_way(
                    claim, self._later(claim, position, now), now
                ):
                    has_page = self._bring(claim, name, hurry, now)
            except _Lost:
                claim.beyond = 0
                del wanted[position:]
                break
            if has_page:
                continue
            if is_span and position == 0 and now < claim.arrived + claims.READ_WAIT_S:
                # The claim waits for another rank's span to end, so it holds nothing meanwhile.
                self._room.give_way(claim, sources_of(claim, name), now)
                return True
            if hurry:
                is_stored = functools.partial(self._is_stored, claim, now=now)
                claim.beyond = len(list(takewhile(is_stored, wanted[position:])))
                del wanted[position:]
            break
        return False

    def _later(self, claim: Claim, position: int, now: float) -> list[Name]:
        """List the chunks that a claim needs only after that position. A resharded one counts if it
        can be built again."""
        later = []
        is_stored = functools.partial(self._room.is_stored, now=now)
        for name in claim.wanted[position + 1 :]:
            if name in self._tiers.resharded and name not in claim.recipes:
                recipe = find_recipe(self._tiers, name, is_stored)
                if recipe is None:
                    continue
                claim.recipes[name] = recipe
            later.append(name)
        sources = [source for name in later for source in sources_of(claim, name)]
        needed = set(sources_of(claim, claim.wanted[position])).union(claim.wanted[:position])
        return [name for name in later + sources if name not in needed]

    def _is_stored(self, claim: Claim, name: Name, now: float) -> bool:
        needed = sources_of(claim, name) or [name]
        return all(self._room.is_stored(each, now) for each in needed)

    def _bring(self, claim: Claim, name: Name, hurry: bool, now: float) -> bool:
        """Pin a chunk, and send for it if it is not in RAM. Return False for lack of room."""
        tiers = self._tiers
        if name not in claim.pinned:
            chunk = tiers.ram.chunks.get(name) or tiers.reading.get(name)
            if chunk is None:
                chunk = self._begin(claim, name, hurry, now)
            if chunk is None:
                return False
            tiers.ram.pin(chunk)
            claim.pinned[name] = chunk
            if not _is_readable(chunk):
                claim.deadline = now + claims.READ_WAIT_S
                claim.brought_bytes += chunk.page_bytes
        if claim.pinned[name].state is PageState.FORGOTTEN:
            raise _Lost
        return True

    def _begin(self, claim: Claim, name: Name, hurry: bool, now: float) -> Chunk | None:
        """Have the nearest tier fill a page with a chunk. Return None if there is no room."""
        if drive := self._tiers.drive_of(name):
            return self._begin_read(drive, name, hurry)
        if name in claim.recipes:
            return self._begin_build(claim, name, hurry, now)
        if self._remote and self._remote.holds(name, now):
            return self._begin_get(self._remote, name, hurry)
        raise _Lost

    def _begin_read(self, drive: Drive, name: Name, hurry: bool) -> Chunk | None:
        file = drive.files[name]
        if file.may_be_cleared and self._remote and not self._remote.has_heard_about(name):
            raise _Lost
        chunk = self._room.take(name, self._tiers.catalog.page_bytes(name, file.nbytes), hurry)
        if chunk:
            self._drive_tier.get(drive, chunk)
        return chunk

    def _begin_get(self, remote: RemoteTier, name: Name, hurry: bool) -> Chunk | None:
        chunk = self._room.take(name, remote.page_bytes(name), hurry)
        if chunk:
            remote.get(chunk)
        return chunk

    def _begin_build(self, claim: Claim, name: Name, hurry: bool, now: float) -> Chunk | None:
        sources = sources_of(claim, name)
        # The recipe is put aside meanwhile, so that no chunk is ever needed to build itself.
        recipe = claim.recipes.pop(name)
        try:
            if not all(self._bring(claim, source, hurry, now) for source in sources):
                return None
        finally:
            claim.recipes[name] = recipe
        chunk = self._room.take(name, recipe.target.page_bytes, hurry)
        if chunk:
            self._build(chunk, recipe, [claim.pinned[source] for source in sources])
        return chunk

    def _build(self, chunk: Chunk, recipe: Recipe, sources: list[Chunk]) -> None:
        self._tiers.begin_reading(chunk)
        self._to_build[chunk] = recipe, sources
        self.building += 1
        for source in sources:
            self._tiers.ram.pin(source)

    def _was_built(
        self, chunk: Chunk, sources: list[Chunk], result: bytes | list[Chunk], now: float
    ) -> None:
        tiers = self._tiers
        self.building -= 1
        tiers.end_filling(chunk, result if isinstance(result, bytes) else None)
        if _is_readable(chunk):
            self.built += 1
            tiers.resharded.add(chunk.key)
        if isinstance(result, list):
            for source in result:
                self.drop_damaged(source)
        for each in (chunk, *sources):
            tiers.ram.unpin(each)

    def drop_damaged(self, chunk: Chunk) -> None:
        """Drop a chunk that failed its checksums from RAM. That proves nothing about its stored
        entries, so the next one that is read is verified before it is served."""
        tiers = self._tiers
        name = chunk.key
        tiers.ram_stats.errors += 1
        if not _is_readable(chunk):
            return
        tiers.drop(name)
        file = tiers.file_of(name)
        if tiers.catalog.family(name) and (file or self._remote):
            tiers.doubted.add(name)
        elif file:
            # The chunk's slices are unknown here, so the next save replaces its file.
            file.flaw = Flaw.UNREAD

    def _was_verified(self, chunk: Chunk, flaw: Flaw | None, now: float) -> None:
        tiers = self._tiers
        name = chunk.key
        if flaw is not Flaw.UNREAD:
            tiers.doubted.discard(name)
        if flaw is Flaw.DAMAGED and chunk.state is PageState.FILLING:
            if drive := tiers.drive_of(name):
                tiers.disk_stats.errors += 1
                drive.remove(name)
            elif self._remote:
                self._remote.remove(name, now)
        tiers.end_filling(chunk, None if flaw else chunk.checksums)
        tiers.ram.unpin(chunk)


def _is_next_readable(claim: Claim) -> bool:
    if claim.ready >= len(claim.wanted):
        return False
    chunk = claim.pinned.get(claim.wanted[claim.ready])
    return chunk is not None and chunk.state is PageState.READABLE


def _is_readable(chunk: Chunk) -> bool:
    return chunk.state is PageState.READABLE
