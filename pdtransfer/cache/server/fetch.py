"""The second half of a lookup: bringing what it found into RAM, in prefix order."""

from __future__ import annotations

import functools
from itertools import takewhile
from typing import Any

from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format.entry import Flaw, Name
from pdtransfer.cache.server import claims
from pdtransfer.cache.server.claims import Claim, Room
from pdtransfer.cache.server.search import find_recipe, sources_of
from pdtransfer.cache.tiers.remote import RemoteTier
from pdtransfer.cache.tiers.resharding import Recipe, Reshard, Verify
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.states import PageState

_MOST_SPAN_BYTES = 1 << 30


class _Lost(Exception):
    """It was there when the lookup began."""


class Fetch:
    def __init__(self, tiers: Tiers, remote: RemoteTier | None, room: Room) -> None:
        self._tiers = tiers
        self._remote = remote
        self._room = room
        self._to_build: dict[Chunk, tuple[Recipe, list[Chunk]]] = {}  # once the sources are in RAM
        self.building = self.built = 0

    def pursue(
        self, claim: Claim, request: wire.CacheLookup, hurry: bool, now: float
    ) -> dict[str, Any] | None:
        """The answer, once all is in RAM that there is room for."""
        if request.survey:
            return {"held": claim.held}
        wanted = claim.wanted
        shards = len(request.shards) or 1
        while claim.ready < len(wanted) and _is_readable(claim.pinned.get(wanted[claim.ready])):
            claim.ready += 1
            if claim.brought_bytes:
                claim.deadline = now + claims.READ_WAIT_S
            if claim.recipes and not claim.ready % shards:
                row = wanted[claim.ready - shards : claim.ready]
                used = {source for name in row for source in sources_of(claim, name)}
                self._room.unpin(claim, used.difference(row))
        if self._bring_all(claim, request, hurry, now):
            return None
        if claim.ready < len(wanted) and _is_readable(claim.pinned.get(wanted[claim.ready])):
            return self.pursue(claim, request, hurry, now)  # another claim had brought it
        if claim.ready < len(wanted) and now < claim.deadline:
            return None
        count = claim.ready // shards
        if request.locate:
            ours = [claim.pinned[name] for name in wanted[: count * shards : shards]]
            pages = [x.page for x in ours]
            checksums = [x.checksums for x in ours]
            answer = {"count": count, "slots": pages, "checksums": checksums}
            if any(map(self._is_compressed, ours)):
                answer["sizes"] = [x.page_bytes for x in ours]
            return answer
        longer = (claim.ready + claim.beyond) // shards if claim.ready == len(wanted) else 0
        if 0 < count < longer:
            # Its ranks will load it span by span, and need the room that its pins would take.
            self._room.unpin(claim, list(claim.pinned))
            claim.ready = 0
            count = longer
        return {"count": count}

    def advance(self) -> None:
        while self._tiers.to_verify:
            chunk = self._tiers.to_verify.pop()
            verified = functools.partial(self._was_verified, chunk)
            self._tiers.out.append(Verify(self._tiers.catalog.shard(chunk.key), chunk, verified))
        for chunk, (recipe, sources) in list(self._to_build.items()):
            done = functools.partial(self._was_built, chunk, sources)
            if any(each.state is PageState.FORGOTTEN for each in (chunk, *sources)):
                del self._to_build[chunk]
                done([], 0)
            elif all(map(_is_readable, sources)):
                del self._to_build[chunk]
                self._tiers.out.append(
                    Reshard(recipe=recipe, sources=sources, chunk=chunk, done=done)
                )

    def _is_compressed(self, chunk: Chunk) -> bool:
        return self._tiers.catalog.is_compressed(chunk.key, chunk.page_bytes)

    def _bring_all(self, claim: Claim, request: wire.CacheLookup, hurry: bool, now: float) -> bool:
        """Cuts the claim short where it must. True if it has to wait for its first page."""
        wanted = claim.wanted
        is_span = request.locate
        # So that each of an engine's ranks has room for a span of its own.
        span_bytes = min(self._tiers.arena.nbytes // 4, _MOST_SPAN_BYTES)
        for position in range(claim.ready, len(wanted)):
            name = wanted[position]
            is_enough = is_span and position and claim.brought_bytes >= span_bytes
            if is_enough and name not in claim.pinned:
                del wanted[position:]
                break
            try:
                has_page = self._bring(claim, name, hurry, now) or (
                    self._room.give_way(claim, self._later(claim, position, now), now)
                    and self._bring(claim, name, hurry, now)
                )
            except _Lost:
                claim.beyond = 0
                del wanted[position:]
                break
            if has_page:
                continue
            if is_span and not position and now < claim.arrived + claims.READ_WAIT_S:
                # It waits for another rank's span to end, and holds nothing that one may need.
                self._room.give_way(claim, sources_of(claim, name), now)
                return True
            if hurry:
                is_stored = functools.partial(self._is_stored, claim, now=now)
                claim.beyond = len(list(takewhile(is_stored, wanted[position:])))
                del wanted[position:]
            break
        return False

    def _later(self, claim: Claim, position: int, now: float) -> list[Name]:
        """What it needs only after that position. A resharded chunk counts if it has a recipe."""
        later = []
        is_stored = functools.partial(self._room.is_stored, now=now)
        for name in claim.wanted[position + 1 :]:
            if name in self._tiers.resharded and name not in claim.recipes:
                if (recipe := find_recipe(self._tiers, name, is_stored)) is None:
                    continue
                claim.recipes[name] = recipe
            later.append(name)
        sources = [source for name in later for source in sources_of(claim, name)]
        needed = set(sources_of(claim, claim.wanted[position])).union(claim.wanted[:position])
        return [name for name in later + sources if name not in needed]

    def _is_stored(self, claim: Claim, name: Name, now: float) -> bool:
        return all(self._room.is_stored(x, now) for x in list(sources_of(claim, name)) or [name])

    def _bring(self, claim: Claim, name: Name, hurry: bool, now: float) -> bool:
        """Have it pinned, and on its way if it is not in RAM. False if there is no room."""
        tiers = self._tiers
        if name not in claim.pinned:
            chunk = tiers.ram.chunks.get(name) or tiers.reading.get(name)
            if (chunk := chunk or self._begin(claim, name, hurry, now)) is None:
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
        tiers = self._tiers
        remote = self._remote
        if drive := tiers.drive_of(name):
            file = drive.files[name]
            if file.may_be_cleared and remote and not remote.has_heard_about(name):
                raise _Lost
            if chunk := self._room.take(name, tiers.catalog.page_bytes(name, file.nbytes), hurry):
                tiers.read(drive, chunk)
        elif recipe := claim.recipes.pop(name, None):
            try:  # Without its own recipe, so that no chunk is ever needed to build itself.
                names = [shard.id + name[len(shard.id) :] for shard in recipe.sources]
                has_sources = all(self._bring(claim, each, hurry, now) for each in names)
            finally:
                claim.recipes[name] = recipe
            chunk = self._room.take(name, recipe.target.page_bytes, hurry) if has_sources else None
            if chunk:
                self._build(chunk, recipe, [claim.pinned[each] for each in names])
        elif remote and remote.holds(name, now):
            if chunk := self._room.take(name, remote.page_bytes(name), hurry):
                remote.get(chunk)
        else:
            raise _Lost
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
        for source in () if isinstance(result, bytes) else result:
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
            file.flaw = Flaw.UNREAD  # Its slices are unknown here, so the next save replaces it.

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


def _is_readable(chunk: Chunk | None) -> bool:
    return chunk is not None and chunk.state is PageState.READABLE
