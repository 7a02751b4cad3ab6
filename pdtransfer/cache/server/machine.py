"""The cache server's state machine: it answers clients, and keeps their claims."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from math import inf
from typing import Any, NamedTuple

from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format.messages import CacheResponse, CacheStats
from pdtransfer.cache.server import claims
from pdtransfer.cache.server.claims import Answer, Claim, Room
from pdtransfer.cache.server.clears import Clears
from pdtransfer.cache.server.fetch import Fetch
from pdtransfer.cache.server.reserve import Reserve
from pdtransfer.cache.server.search import Search
from pdtransfer.cache.tiers.drive_tier import DriveTier
from pdtransfer.cache.tiers.drives import Drive, Stock
from pdtransfer.cache.tiers.recovery import Recovery
from pdtransfer.cache.tiers.remote import RemoteTier
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.core.actions import Caller, Done, Reply
from pdtransfer.core.base import Machine, log
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import VERSION, ErrorResponse, Fault, Message, Process
from pdtransfer.core.states import CLAIM, ClaimState, PageState
from pdtransfer.errors import PDError, PoolFull, ProtocolError, TooLarge

# A refused client pings twice a second.
_LOG_REFUSALS_EVERY_S = 60.0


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
        self._drive_tier = DriveTier(tiers)
        self.remote = RemoteTier(tiers, on_cleared=self._drop) if tiers.epochs.fleet else None
        self._room = Room(tiers=tiers, remote=self.remote)
        self.search = Search(tiers=tiers, remote=self.remote, room=self._room)
        self._fetch = Fetch(
            tiers=tiers, drive_tier=self._drive_tier, remote=self.remote, room=self._room
        )
        self._reserve = Reserve(tiers=tiers, remote=self.remote, room=self._room)
        self._clears = Clears(tiers=tiers, remote=self.remote)
        self._recovery = Recovery(tiers=tiers, drive_tier=self._drive_tier, on_cleared=self._drop)
        # The key is the client's name and its request's number.
        self._claims: dict[tuple[str, int], Claim] = {}
        # These claims have no answer yet. The oldest comes first.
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
            tiers = self.search.tiers_of(message.shards, message.keys)
            self._reply(caller, message, stats=self.stats(), tiers=tiers)
        elif isinstance(message, wire.CacheModelsRequest):
            self._reply(caller, message, models=self.tiers.chunks_by_model())
        elif isinstance(message, wire.CacheClear):
            self._learn(message.described)
            self._clear(caller, message, now)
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
        self._drive_tier.advance(now)
        if self.remote:
            self.remote.advance(now)

    def tick(self, now: float) -> None:
        for claim in list(self._claims.values()):
            if claim in self._waiting:
                continue
            if self._has_client_exited(claim):
                self._end(claim)
            elif claim.state is ClaimState.LEASED and now >= claim.deadline:
                if self._may_be_written(claim):
                    self._quarantine(claim, now)
                else:
                    self._end(claim)
        for claim in self.tiers.ram.overdue(now):
            self._end(claim)
        self.tiers.arena.drop_unused_sizes()

    def close(self, error: PDError, now: float) -> None:
        """Clients take silence for a miss."""
        self._drive_tier.close()

    def is_quiet(self, closing_s: float) -> bool:
        return all(drive.is_quiet for drive in self.tiers.drives) and not self._room.is_writing

    def stats(self) -> CacheStats:
        tiers = self.tiers
        ram = tiers.ram_stats
        ram.used_bytes = tiers.arena.used_bytes
        ram.chunks = len(tiers.ram.chunks)
        disk = tiers.disk_stats
        disk.used_bytes = sum(drive.used_bytes for drive in tiers.drives)
        disk.chunks = sum(len(drive.files) for drive in tiers.drives)
        filling = sum(len(claim.filling) for claim in self._claims.values())
        pinned = {chunk for claim in self._claims.values() for chunk in claim.pinned.values()}
        stats = CacheStats(
            ram=ram,
            disk=disk,
            missed_chunks=self.search.missed,
            unwritten_chunks=sum(len(drive.unwritten) for drive in tiers.drives),
            pinned_chunks=filling + len(pinned),
            filling_chunks=filling,
            resharded_chunks=self._fetch.built,
        )
        if self.remote:
            stats.remote = self.remote.stats
            stats.remote_up = self.remote.is_up
            stats.unsent_chunks = self.remote.unsent_chunks
        return stats

    def _reply(self, caller: Caller, request: wire.Request, **fields: Any) -> None:
        response = CacheResponse(number=request.number, boot=self._boot, **fields)
        self.out.append(Reply(caller, response))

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
            metadata, address = result
            self._reply(caller, request, metadata=metadata, address=address)

    def _stamp(self, now: float) -> int:
        """Return the time of day, in ns."""
        return int((self._day_s + now) * 1e9)

    # ---- shards and clears

    def _learn(self, descriptions: list[bytes]) -> None:
        for description in descriptions:
            if self.tiers.catalog.learn(description) and self.remote:
                self.remote.sync_soon()

    def _clear(self, caller: Caller, request: wire.CacheClear, now: float) -> None:
        shards = self._clears.widen(request.shards)
        self._drop(shards, self.tiers.drives)
        answer = functools.partial(self._cleared, caller, request)
        self._clears.begin(shards, answer, self._stamp(now), now)

    def _drop(self, shards: tuple[bytes, ...], drives: Collection[Drive]) -> None:
        self.tiers.drop_shards(shards, drives)
        if self.remote:
            self.remote.forget()
        for claim in self._waiting:
            if claim.prefix and claim.prefix[0].startswith(shards):
                claim.cleared = True

    def _cleared(self, caller: Caller, request: wire.Request, error: PDError | None) -> None:
        self._reply(caller, request, error=Fault.of(error) if error else None)

    # ---- claims

    def _claim(
        self, caller: Caller, request: wire.CacheLookup | wire.CacheReserve, now: float
    ) -> None:
        if (request.client, request.number) in self._claims:
            return
        if error := self._refusal_of(request):
            self._reply(caller, request, error=Fault.of(error))
            return
        claim = Claim(
            caller=caller, request=request, arrived=now, deadline=now + claims.ROOM_WAIT_S
        )
        is_first = not self._waiting
        self._claims[request.client, request.number] = claim
        self._waiting[claim] = None
        if isinstance(request, wire.CacheReserve):
            self._reserve.begin(claim, request)
        # Where others wait already, `advance` takes them all in order.
        if is_first:
            self._pursue(claim, now)

    def _refusal_of(self, request: wire.CacheLookup | wire.CacheReserve) -> PDError | None:
        if len(self._claims) >= 16 * self._limits.waiting_requests:
            return PoolFull("the cache is overloaded")
        if isinstance(request, wire.CacheReserve) and request.slot_bytes > self.tiers.arena.nbytes:
            return TooLarge(f"the cache's RAM cannot hold one chunk of {request.slot_bytes} bytes")
        return None

    def _pursue(self, claim: Claim, now: float) -> None:
        """Take a waiting claim as far as it can go now."""
        request = claim.request
        if isinstance(request, wire.CacheLookup) and not claim.is_searched:
            if not self.search.pursue(claim, request, now):
                return
            claim.is_searched = True
            claim.deadline = now + claims.ROOM_WAIT_S
        if not self._room.is_writing:
            self.tiers.is_lagging = False
        hurry = now >= claim.deadline or self.tiers.is_lagging or not self._is_room_coming(claim)
        if isinstance(request, wire.CacheLookup):
            answer = self._fetch.pursue(claim, request, hurry, now)
        else:
            answer = self._reserve.pursue(claim, request, self._waiting, hurry, now)
        if answer is not None:
            self._answer(claim, answer, now)

    def _is_room_coming(self, claim: Claim) -> bool:
        """Whether a page will come free by itself, so that a claim may as well wait for it."""
        tiers = self.tiers
        if self._room.is_writing or self._fetch.building:
            return True
        # A chunk that only its read pins was wanted by a claim that is gone.
        if any(chunk.pins == 1 for chunk in tiers.reading.values()):
            return True
        # The pages of other saves will be stored next.
        has_tier_behind = bool(tiers.drives or self.remote)
        return bool(tiers.saving) and not claim.filling and has_tier_behind

    def _answer(self, claim: Claim, answer: Answer, now: float) -> None:
        if now >= claim.deadline and self._room.is_writing:
            self.tiers.is_lagging = True
        del self._waiting[claim]
        self._reply(
            claim.caller,
            claim.request,
            count=answer.count,
            slots=answer.slots,
            checksums=answer.checksums,
            sizes=answer.sizes,
            held=answer.held,
        )
        CLAIM.move(claim, ClaimState.LEASED)
        claim.deadline = now + self._limits.lease_s
        if not claim.filling:
            self._used(claim, now)
            claim.prefix = []
            if not self._will_be_read(answer):
                self._end(claim)

    def _will_be_read(self, answer: Answer) -> bool:
        """Whether the client will read chunks, which must stay pinned until it has finished."""
        return answer.count > 0

    def _may_be_written(self, claim: Claim) -> bool:
        """Whether a client that has fallen silent may still write to pages of its claim."""
        return bool(claim.filling)

    def _has_client_exited(self, claim: Claim) -> bool:
        request = claim.request
        if not isinstance(request, wire.CacheReserve) or request.process is None:
            return False
        return self._is_gone(request.process)

    def _quarantine(self, claim: Claim, now: float) -> None:
        """Keep a silent client's pages out of use. Others may save its keys meanwhile."""
        CLAIM.move(claim, ClaimState.SILENT)
        for chunk in claim.filling:
            self.tiers.end_filling(chunk, None)
        self.tiers.ram.quarantine(claim, claim.filling, now + self._limits.quarantine_s)

    def _finish(self, message: wire.CacheFinish, now: float) -> None:
        claim = self._claims.get((message.client, message.number))
        # A client that closes before it has had any reply knows no boot id.
        if claim is None or message.boot not in (self._boot, ""):
            return
        tiers = self.tiers
        for index in message.corrupt:
            if index < claim.ready:
                self._fetch.drop_damaged(claim.pinned[claim.wanted[index]])
        for chunk, checksums in zip(claim.filling, message.checksums, strict=False):
            if chunk.state is PageState.FILLING:
                tiers.end_filling(chunk, checksums)
                tiers.ram_stats.stored_chunks += 1
        self._used(claim, now)
        self._end(claim)

    def _used(self, claim: Claim, now: float) -> None:
        """Mark a claim's prefix as used. A save stores its chunks in the tiers behind, and also
        those of its prefix that a failure or an eviction has left in RAM alone."""
        if claim.filling:
            self._drive_tier.put_behind(claim.prefix, now)
        if self.remote and isinstance(claim.request, wire.CacheReserve):
            self.remote.put_behind(claim.prefix, now)
        self.tiers.touch(claim.prefix, self._stamp(now))
        self._drive_tier.trim()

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
