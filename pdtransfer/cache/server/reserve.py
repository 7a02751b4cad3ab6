"""A save's half of the server: finding pages in RAM for the chunks that no tier has."""

from __future__ import annotations

from collections.abc import Iterable

from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format.entry import Name
from pdtransfer.cache.server.claims import Answer, Claim, Room, names_of
from pdtransfer.cache.tiers.remote import RemoteTier
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.core.messages import SKIP


class Reserve:
    def __init__(self, tiers: Tiers, remote: RemoteTier | None, room: Room) -> None:
        self._tiers = tiers
        self._remote = remote
        self._room = room

    def begin(self, claim: Claim, request: wire.CacheReserve) -> None:
        catalog = self._tiers.catalog
        shard = bytes.fromhex(request.shard)
        claim.prefix = names_of(request.shard, request.keys)
        if request.is_ram_only:
            catalog.keep_in_ram(shard)
        family = catalog.family(shard)
        if self._remote and family:
            self._remote.follow(family)
        # The pins keep a long prompt from evicting its own head.
        self._room.pin(claim, claim.prefix)

    def pursue(
        self,
        claim: Claim,
        request: wire.CacheReserve,
        waiting: Iterable[Claim],
        hurry: bool,
        now: float,
    ) -> Answer | None:
        """Return the answer, or None while the claim should wait for more room.

        In a `hurry` the answer covers only the leading chunks that have room now.
        """
        shard = bytes.fromhex(request.shard)
        is_compressed = self._tiers.catalog.is_compressed(shard, request.compressed_bytes)
        size = request.compressed_bytes if is_compressed else request.slot_bytes
        unanswered = [] if claim.cleared else claim.prefix[request.first + len(claim.pages) :]
        for name in unanswered:
            if self._is_anywhere(name, now):
                claim.pages.append(SKIP)
                continue
            chunk = self._room.take(name, size, hurry)
            if chunk is None and not claim.filling:
                self._make_saves_give_way(waiting, now)
                chunk = self._room.take(name, size, hurry)
            if chunk is None:
                if hurry:
                    break
                return None
            self._tiers.saving[name] = chunk
            claim.filling.append(chunk)
            claim.pages.append(chunk.page)
        del claim.prefix[request.first + len(claim.pages) :]
        if is_compressed:
            return Answer(slots=claim.pages, sizes=[size] * len(claim.pages))
        return Answer(slots=claim.pages)

    def _is_anywhere(self, name: Name, now: float) -> bool:
        """Whether a chunk is in RAM, is on its way there, or could be brought by a lookup."""
        tiers = self._tiers
        if name in tiers.ram.chunks or name in tiers.saving or name in tiers.reading:
            return True
        # A lookup reads the file if there is one, even if the remote store has the chunk too.
        if tiers.drive_of(name):
            return tiers.has_readable_file(name)
        return self._remote is not None and self._remote.holds(name, now)

    def _make_saves_give_way(self, waiting: Iterable[Claim], now: float) -> None:
        for claim in waiting:
            if isinstance(claim.request, wire.CacheReserve):
                self._room.give_way(claim, claim.prefix, now)
