"""The cache server's state machine: it answers clients, and keeps their claims."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from math import inf
from typing import Any, NamedTuple

from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format.messages import CacheResponse, CacheStats
from pdtransfer.cache.server import claims
from pdtransfer.cache.server.claims import Claim, Room, names_of
from pdtransfer.cache.server.clears import Clears
from pdtransfer.cache.server.fetch import Fetch
from pdtransfer.cache.server.search import Search
from pdtransfer.cache.tiers.drives import Drive, Stock
from pdtransfer.cache.tiers.recovery import Recovery
from pdtransfer.cache.tiers.remote import RemoteTier
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.core.actions import Caller, Done, Reply
from pdtransfer.core.base import Machine, log
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import SKIP, VERSION, ErrorResponse, Fault, Message, Process
from pdtransfer.core.states import CLAIM, ClaimState, PageState
from pdtransfer.errors import PDError, PoolFull, ProtocolError, TooLarge

_LOG_REFUSALS_EVERY_S = 60.0  # A refused client pings twice a second.


class Expose(NamedTuple):
    """Open the RAM to NIXL. The result is the agent's metadata and the RAM's address."""

    done: Done


class CacheMachine(Machine):
    def __init__(
        self,
        boot: str,
        tiers: Tiers,
        limits: Limits,
        day_s: float,
        is_gone: Callable[[Process], bool],
    ) -> None:
        """`day_s` is the time of day at which `now` was 0."""
        self._boot = boot
        self.tiers = tiers
        self._limits = limits
        self._day_s = day_s
        self._is_gone = is_gone
        self.out = tiers.out
        self.tick_s = limits.tick_s
        self.remote = remote = RemoteTier(tiers, self._drop) if tiers.epochs.fleet else None
        self._room = Room(tiers, remote)
        self._search = Search(tiers, remote, self._room)
        self._fetch = Fetch(tiers, remote, self._room)
        self._clears = Clears(tiers, remote)
        self._recovery = Recovery(tiers, self._drop)
        self._claims: dict[tuple[str, int], Claim] = {}
        self._waiting: dict[Claim, None] = {}
        self._refusal_logged_at = -inf

    def start(self, stocks: Sequence[Stock | None], now: float) -> None:
        """Take in what each drive holds. One that could not be opened has no stock."""
        self._recovery.admit(dict(zip(self.tiers.drives, stocks, strict=True)), now)
        if self.remote:
            for family in self.tiers.catalog.families:
                self.remote.follow(family)

    def on_request(self, caller: Caller, message: Message | PDError, now: float) -> None:
        if isinstance(message, (wire.CacheLookup, wire.CacheReserve)):
            self._learn(message.described)
            self._claim(caller, message, now)
        elif isinstance(message, wire.CacheFinish):
            self._finish(message, now)
        elif isinstance(message, wire.CachePing):
            self._reply(caller, message)
        elif isinstance(message, wire.CacheStatsRequest):
            self._reply(caller, message, stats=self.stats())
        elif isinstance(message, wire.CacheModelsRequest):
            self._reply(caller, message, models=self.tiers.chunks_by_model())
        elif isinstance(message, wire.CacheClear):
            self._learn(message.described)
            shards = self._clears.widen(message.shards)
            self._drop(shards, self.tiers.drives)
            answer = functools.partial(self._cleared, caller, message)
            self._clears.begin(shards, answer, self._stamp(now), now)
        elif isinstance(message, wire.CacheAttach):
            self.out.append(Expose(functools.partial(self._exposed, caller, message)))
        elif isinstance(message, wire.OtherVersion):
            self._refuse(caller, message, now)
        else:
            cause = message if isinstance(message, PDError) else ProtocolError("not a request")
            self.out.append(Reply(caller, ErrorResponse(Fault.of(cause))))

    def advance(self, now: float) -> None:
        """What is late or lost ends first, so that claims see it. Then their wishes go out."""
        if self.remote:
            self.remote.advance(now)
        self._fetch.advance()
        for claim in list(self._waiting):
            self._pursue(claim, now)
        self._fetch.advance()
        self._clears.advance(now)
        self._recovery.advance(now)
        self.tiers.update_files(now)
        if self.remote:
            self.remote.advance(now)

    def tick(self, now: float) -> None:
        for claim in [each for each in self._claims.values() if each not in self._waiting]:
            process = getattr(claim.request, "process", None)
            is_late = now >= claim.deadline and claim.state is ClaimState.LEASED
            if (process and self._is_gone(process)) or (is_late and not claim.filling):
                self._end(claim)
            elif is_late:
                # Its client may still be writing these pages. Others may save the keys meanwhile.
                CLAIM.move(claim, ClaimState.SILENT)
                for chunk in claim.filling:
                    self.tiers.end_filling(chunk, None)
                self.tiers.ram.quarantine(claim, claim.filling, now + self._limits.quarantine_s)
        for claim in self.tiers.ram.overdue(now):
            self._end(claim)
        self.tiers.arena.drop_unused_sizes()

    def close(self, error: PDError, now: float) -> None:
        """Clients take silence for a miss."""
        self.tiers.is_closing = True

    def is_quiet(self, closing_s: float) -> bool:
        return all(drive.is_quiet for drive in self.tiers.drives) and not self._room.is_writing

    def stats(self) -> CacheStats:
        tiers = self.tiers
        remote = self.remote
        claims = self._claims.values()
        ram = tiers.ram_stats
        disk = tiers.disk_stats
        ram.used_bytes, ram.chunks = tiers.arena.used_bytes, len(tiers.ram.chunks)
        disk.used_bytes = sum(drive.used_bytes for drive in tiers.drives)
        disk.chunks = sum(len(drive.files) for drive in tiers.drives)
        unwritten = sum(len(drive.unwritten) for drive in tiers.drives)
        filling = sum(len(claim.filling) for claim in claims)
        pinned = filling + len({chunk for claim in claims for chunk in claim.pinned.values()})
        stats = CacheStats(
            ram=ram,
            disk=disk,
            missed_chunks=self._search.missed,
            unwritten_chunks=unwritten,
            pinned_chunks=pinned,
            filling_chunks=filling,
        )
        stats.resharded_chunks = self._fetch.built
        if remote:
            stats.remote = remote.stats
            stats.remote_up = remote.is_up
            stats.unsent_chunks = remote.unsent_chunks
        return stats

    def _reply(self, caller: Caller, request: wire.Request, **fields: Any) -> None:
        self.out.append(Reply(caller, CacheResponse(request.number, self._boot, **fields)))

    def _refuse(self, caller: Caller, message: wire.OtherVersion, now: float) -> None:
        """Tell a client of another version why it is not served. The reply has no boot id, with
        which the client could map the RAM."""
        error = wire.mismatch(client=message.version, server=VERSION)
        if now >= self._refusal_logged_at + _LOG_REFUSALS_EVERY_S:
            self._refusal_logged_at = now
            log.warning("cache: a client is refused: %s", error)
        refusal = CacheResponse(number=message.number, boot="", error=Fault.of(error))
        self.out.append(Reply(caller, refusal))

    def _exposed(
        self, caller: Caller, request: wire.Request, result: tuple[bytes, int] | PDError, now: float
    ) -> None:
        if isinstance(result, PDError):
            self._reply(caller, request, error=Fault.of(result))
        else:
            self._reply(caller, request, metadata=result[0], address=result[1])

    def _stamp(self, now: float) -> int:
        return int((self._day_s + now) * 1e9)

    # ---- shards and clears

    def _learn(self, descriptions: list[bytes]) -> None:
        for description in descriptions:
            if self.tiers.catalog.learn(description) and self.remote:
                self.remote.sync_soon()

    def _drop(self, shards: tuple[bytes, ...], drives: Collection[Drive]) -> None:
        self.tiers.drop_shards(shards, drives)
        if self.remote:
            self.remote.forget()
        for claim in self._waiting:
            claim.cleared |= any(name.startswith(shards) for name in claim.prefix[:1])

    def _cleared(self, caller: Caller, request: wire.Request, error: PDError | None) -> None:
        self._reply(caller, request, error=error and Fault.of(error))

    # ---- claims

    def _claim(
        self, caller: Caller, request: wire.CacheLookup | wire.CacheReserve, now: float
    ) -> None:
        if (request.client, request.number) in self._claims:
            return
        if len(self._claims) >= 16 * self._limits.waiting_requests:
            return self._reply(caller, request, error=Fault.of(PoolFull("the cache is overloaded")))
        if isinstance(request, wire.CacheReserve) and request.slot_bytes > self.tiers.arena.nbytes:
            error = TooLarge(f"the cache's RAM cannot hold one chunk of {request.slot_bytes} bytes")
            return self._reply(caller, request, error=Fault.of(error))
        claim = Claim(
            caller=caller, request=request, arrived=now, deadline=now + claims.ROOM_WAIT_S
        )
        is_first = not self._waiting
        self._claims[request.client, request.number] = claim
        self._waiting[claim] = None
        if isinstance(request, wire.CacheReserve):
            claim.prefix = names_of(request.shard, request.keys)
            if request.is_ram_only:
                self.tiers.catalog.keep_in_ram(bytes.fromhex(request.shard))
            if self.remote and (family := self.tiers.catalog.family(bytes.fromhex(request.shard))):
                self.remote.follow(family)
            self._room.pin(claim, claim.prefix)  # so that a long prompt does not evict its head
        if is_first:  # or `advance` takes them in order
            self._pursue(claim, now)

    def _pursue(self, claim: Claim, now: float) -> None:
        request = claim.request
        tiers = self.tiers
        if isinstance(request, wire.CacheLookup) and not claim.is_searched:
            if not self._search.pursue(claim, request, now):
                return
            claim.is_searched = True
            claim.deadline = now + claims.ROOM_WAIT_S
        # A page comes free when it has been stored or resharded, or read for a claim that is gone.
        room_comes = self._room.is_writing or self._fetch.building
        room_comes = room_comes or any(chunk.pins == 1 for chunk in tiers.reading.values())
        if tiers.saving and not claim.filling:  # and those pages will be stored next
            room_comes = room_comes or bool(tiers.drives or self.remote)
        tiers.is_lagging &= self._room.is_writing
        hurry = now >= claim.deadline or tiers.is_lagging or not room_comes
        if isinstance(request, wire.CacheLookup):
            answer = self._fetch.pursue(claim, request, hurry, now)
        else:
            answer = self._reserve(claim, request, hurry, now)
        if answer is None:
            return
        tiers.is_lagging |= now >= claim.deadline and self._room.is_writing
        del self._waiting[claim]
        self._reply(claim.caller, request, **answer)
        CLAIM.move(claim, ClaimState.LEASED)
        claim.deadline = now + self._limits.lease_s
        if not claim.filling:
            self._used(claim, now)
            claim.prefix = []
            if not answer.get("count"):
                self._end(claim)

    def _reserve(
        self, claim: Claim, request: wire.CacheReserve, hurry: bool, now: float
    ) -> dict[str, Any] | None:
        tiers = self.tiers
        room = self._room
        size = request.compressed_bytes
        if not (is_compressed := tiers.catalog.is_compressed(bytes.fromhex(request.shard), size)):
            size = request.slot_bytes
        for name in () if claim.cleared else claim.prefix[request.first + len(claim.pages) :]:
            is_in_ram = name in tiers.ram.chunks or name in tiers.saving or name in tiers.reading
            if is_in_ram or self._is_stored(name, now):
                claim.pages.append(SKIP)
                continue
            chunk = room.take(name, size, hurry)
            if chunk is None and not claim.filling:
                for save in [x for x in self._waiting if isinstance(x.request, wire.CacheReserve)]:
                    room.give_way(save, save.prefix, now)
                chunk = room.take(name, size, hurry)
            if chunk:
                tiers.saving[name] = chunk
                claim.filling.append(chunk)
                claim.pages.append(chunk.page)
            elif hurry:
                break
            else:
                return None
        del claim.prefix[request.first + len(claim.pages) :]
        return {"slots": claim.pages, "sizes": [size] * len(claim.pages) * is_compressed}

    def _is_stored(self, name: bytes, now: float) -> bool:
        """Whether a lookup could bring a chunk in. It reads a file, if there is one."""
        if self.tiers.drive_of(name):
            return self.tiers.has_readable_file(name)
        return bool(self.remote and self.remote.holds(name, now))

    def _finish(self, message: wire.CacheFinish, now: float) -> None:
        claim = self._claims.get((message.client, message.number))
        # A client that closes before it has had any reply knows no boot id.
        if claim is None or message.boot not in (self._boot, ""):
            return
        tiers = self.tiers
        for name in [claim.wanted[index] for index in message.corrupt if index < claim.ready]:
            self._fetch.drop_damaged(claim.pinned[name])
        for chunk, checksums in zip(claim.filling, message.checksums, strict=False):
            if chunk.state is PageState.FILLING:
                tiers.end_filling(chunk, checksums)
                tiers.ram_stats.stored_chunks += 1
        self._used(claim, now)
        self._end(claim)

    def _used(self, claim: Claim, now: float) -> None:
        """A save also stores what a failure or an eviction left of its prefix in RAM alone."""
        if claim.filling:
            self.tiers.write_behind(claim.prefix, now)
        if self.remote and isinstance(claim.request, wire.CacheReserve):
            self.remote.put_behind(claim.prefix, now)
        self.tiers.touch(claim.prefix, self._stamp(now))
        self.tiers.trim()

    def _end(self, claim: Claim) -> None:
        tiers = self.tiers
        if claim.state is ClaimState.SILENT:
            tiers.ram.clear(claim)
            claim.filling = []
        CLAIM.move(claim, ClaimState.ENDED)
        del self._claims[claim.request.client, claim.request.number]
        self._waiting.pop(claim, None)
        for chunk in claim.filling:
            if chunk.state is PageState.FILLING:
                tiers.end_filling(chunk, None)
        for chunk in (*claim.pinned.values(), *claim.filling):
            tiers.ram.unpin(chunk)
