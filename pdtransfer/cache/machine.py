"""The cache server's state machine: lookups, reservations, and work for the disk."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from pdtransfer.cache import messages as wire
from pdtransfer.cache.messages import CacheResponse, CacheStats
from pdtransfer.cache.tiers import File, Name, Tiers
from pdtransfer.core.actions import Caller, Done, Reply
from pdtransfer.core.base import Machine
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import SKIP, ErrorResponse, Fault, Message, Process
from pdtransfer.core.states import CLAIM, ClaimState, PageState
from pdtransfer.errors import PDError, PoolFull, ProtocolError, TooLarge
from pdtransfer.model.keys import KEY_BYTES

ROOM_WAIT_S = 1.0  # for the disk to catch up, while the engine keeps its blocks
READ_WAIT_S = 10.0  # for the next chunk from the disk
_DISK_REST_S = 5.0  # after a failed write
_WRITE_AT_ONCE_BYTES, _WRITE_AT_ONCE = 256 << 20, 64


class ReadFile(NamedTuple):
    """Read a chunk's file into its page. The result is its checksums, or None if it is damaged."""

    chunk: Chunk
    done: Done


class UpdateFiles(NamedTuple):
    """Delete, then write, then stamp these files. One runs at a time. The result is how many of
    the first writes succeeded."""

    delete: list[Name]
    write: list[tuple[File, Chunk]]
    stamp: list[File]
    done: Done


class Expose(NamedTuple):
    """Open the RAM to NIXL. The result is the agent's metadata and the RAM's address."""

    done: Done


@dataclass(eq=False, slots=True)
class _Claim:
    """A lookup or a reservation, from its request until the client finishes it."""

    caller: Caller
    request: wire.CacheLookup | wire.CacheReserve
    deadline: float
    state: ClaimState = ClaimState.WAITING
    pinned: dict[Name, Chunk] = field(default_factory=dict)
    prefix: list[Name] = field(default_factory=list)  # all that counts as used by it
    wanted: list[Name] = field(default_factory=list)  # a lookup's: chunk by chunk, then by shard
    ready: int = 0  # how many of those are in RAM
    filling: list[Chunk] = field(default_factory=list)  # a reservation's
    pages: list[int] = field(default_factory=list)  # its answer so far
    cleared: bool = False  # what it would save is from before a clear


class CacheMachine(Machine):
    def __init__(
        self,
        boot: str,
        tiers: Tiers,
        limits: Limits,
        epoch_s: float,
        is_gone: Callable[[Process], bool],
    ) -> None:
        """`epoch_s` is the time of day at which `now` was 0."""
        self._boot, self.tiers, self._limits = boot, tiers, limits
        self._epoch_s, self._is_gone = epoch_s, is_gone
        self.out, self.tick_s = [], limits.tick_s
        self._claims: dict[tuple[str, int], _Claim] = {}
        self._waiting: dict[_Claim, None] = {}
        self._clears: list[Reply] = []  # answered once their files are gone
        self._is_updating = self._disk_is_slow = False
        self._rest_until = self._stamp_at = 0.0
        self._missed = 0

    def on_request(self, caller: Caller, message: Message | PDError, now: float) -> None:
        if isinstance(message, (wire.CacheLookup, wire.CacheReserve)):
            self._claim(caller, message, now)
        elif isinstance(message, wire.CacheFinish):
            self._finish(message, now)
        elif isinstance(message, wire.CachePing):
            self._reply(caller, message)
        elif isinstance(message, wire.CacheStatsRequest):
            self._reply(caller, message, stats=self.stats())
        elif isinstance(message, wire.CacheClear):
            self._clear(caller, message)
        elif isinstance(message, wire.CacheAttach):
            self.out.append(Expose(functools.partial(self._exposed, caller, message)))
        else:
            cause = message if isinstance(message, PDError) else ProtocolError("not a request")
            self.out.append(Reply(caller, ErrorResponse(Fault.of(cause))))

    def advance(self, now: float) -> None:
        for claim in list(self._waiting):
            self._pursue(claim, now)
        if not self._is_updating:
            self._update_files(now)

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

    def is_quiet(self, closing_s: float) -> bool:
        disk = self.tiers.disk
        return not (self._is_updating or disk.unwritten or disk.to_delete or disk.to_stamp)

    def stats(self) -> CacheStats:
        tiers, claims = self.tiers, self._claims.values()
        ram, disk = tiers.ram_stats, tiers.disk.stats
        ram.used_bytes, ram.chunks = tiers.arena.used_bytes, len(tiers.ram.chunks)
        disk.chunks = len(tiers.disk.files)
        filling = sum(len(claim.filling) for claim in claims)
        pinned = filling + len({chunk for claim in claims for chunk in claim.pinned.values()})
        return CacheStats(ram, disk, self._missed, len(tiers.disk.unwritten), pinned, filling)

    def _reply(self, caller: Caller, request: wire.Request, **fields: Any) -> None:
        self.out.append(Reply(caller, CacheResponse(request.number, self._boot, **fields)))

    def _exposed(
        self, caller: Caller, request: wire.Request, result: tuple[bytes, int] | PDError, now: float
    ) -> None:
        if isinstance(result, PDError):
            self._reply(caller, request, error=Fault.of(result))
        else:
            self._reply(caller, request, metadata=result[0], address=result[1])

    def _clear(self, caller: Caller, request: wire.CacheClear) -> None:
        """Answered once the files are gone, so that a restart cannot bring them back."""
        shards = (b"",) if request.shards is None else tuple(map(bytes.fromhex, request.shards))
        for name in sorted(name for name in self.tiers.names() if name.startswith(shards)):
            self.tiers.drop(name)
        for claim in self._waiting:
            ours = getattr(claim.request, "shard", None)
            claim.cleared |= request.shards is None or ours in request.shards
        self._clears.append(Reply(caller, CacheResponse(request.number, self._boot)))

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
        claim = _Claim(caller, request, now + ROOM_WAIT_S)
        self._claims[request.client, request.number], self._waiting[claim] = claim, None
        if isinstance(request, wire.CacheLookup):
            self._find(claim, request)
        else:
            claim.prefix = _names(request.shard, request.keys)
            self._pin_present(claim, claim.prefix)  # so that a long prompt does not evict its head
        self._pursue(claim, now)

    def _find(self, claim: _Claim, request: wire.CacheLookup) -> None:
        """The longest run that all shards hold, in either tier."""
        tiers, first = self.tiers, request.first
        by_shard = [_names(shard, request.keys) for shard in request.shards]
        runs = [list(takewhile(tiers.__contains__, names[first:])) for names in by_shard]
        claim.wanted = [name for row in zip(*runs, strict=False) for name in row]
        # Pinned before anything is read, so that a read cannot evict what this lookup has found.
        self._pin_present(claim, claim.wanted)
        if not request.is_fallback:
            self._missed += sum(len(names[first:]) for names in by_shard) - len(claim.wanted)
        if not request.locate:
            tiers.ram_stats.hit_chunks += len(claim.pinned)
            tiers.disk.stats.hit_chunks += len(claim.wanted) - len(claim.pinned)
        # A prefix that the engine holds itself is still what makes the rest worth keeping.
        heads = [takewhile(tiers.__contains__, names[:first]) for names in by_shard]
        claim.prefix = [name for head in heads for name in head] + claim.wanted

    def _pin_present(self, claim: _Claim, names: list[Name]) -> None:
        ram = self.tiers.ram
        claim.pinned = {chunk.key: chunk for chunk in map(ram.chunks.get, names) if chunk}
        for chunk in claim.pinned.values():
            ram.pin(chunk)

    def _pursue(self, claim: _Claim, now: float) -> None:
        request, tiers = claim.request, self.tiers
        # A page comes free when it has been written, or read for a claim that has ended since.
        room_comes = tiers.disk.unwritten or any(x.pins == 1 for x in tiers.reading.values())
        hurry = now >= claim.deadline or self._disk_is_slow or not room_comes
        if isinstance(request, wire.CacheLookup):
            answer = self._fetch(claim, request, hurry, now)
        else:
            answer = self._reserve(claim, request, hurry)
        if answer is None:
            return
        self._disk_is_slow |= now >= claim.deadline and self._is_updating
        del self._waiting[claim]
        self._reply(claim.caller, request, **answer)
        CLAIM.move(claim, ClaimState.LEASED)
        claim.deadline = now + self._limits.lease_s
        if not claim.filling:
            tiers.touch(claim.prefix, self._stamp(now))
            claim.prefix = []
            if not answer.get("count"):
                self._end(claim)

    def _reserve(
        self, claim: _Claim, request: wire.CacheReserve, hurry: bool
    ) -> dict[str, Any] | None:
        tiers = self.tiers
        for name in () if claim.cleared else claim.prefix[request.first + len(claim.pages) :]:
            if name in tiers or name in tiers.saving or name in tiers.reading:
                claim.pages.append(SKIP)
            elif chunk := tiers.reserve(name, request.slot_bytes, hurry=hurry):
                tiers.saving[name] = chunk
                claim.filling.append(chunk)
                claim.pages.append(chunk.page)
            elif hurry:
                break
            else:
                return None
        del claim.prefix[request.first + len(claim.pages) :]
        return {"slots": claim.pages}

    def _fetch(
        self, claim: _Claim, request: wire.CacheLookup, hurry: bool, now: float
    ) -> dict[str, Any] | None:
        """Bring what a lookup found into RAM, in prefix order, as far as there is room."""
        wanted, end = claim.wanted, len(claim.wanted)
        for position in range(claim.ready, end):
            name = wanted[position]
            chunk = claim.pinned.get(name) or self._pin_or_read(claim, name, hurry, now)
            if chunk is None or chunk.state is PageState.FORGOTTEN:
                end = position
                if hurry or chunk or name not in self.tiers:
                    del wanted[position:]
                break
        has_all_pages = end == len(wanted)
        while claim.ready < end and claim.pinned[wanted[claim.ready]].state is PageState.READABLE:
            claim.ready += 1
            claim.deadline = max(claim.deadline, now + READ_WAIT_S * has_all_pages)
        if claim.ready < len(wanted) and now < claim.deadline:
            return None
        shards = len(request.shards) or 1
        count = claim.ready // shards
        ours = [claim.pinned[x] for x in wanted[: count * shards : shards] if request.locate]
        pages, checksums = [x.page for x in ours], [x.checksums for x in ours]
        return {"count": count, "slots": pages, "checksums": checksums}

    def _pin_or_read(self, claim: _Claim, name: Name, hurry: bool, now: float) -> Chunk | None:
        tiers = self.tiers
        chunk = tiers.ram.chunks.get(name) or tiers.reading.get(name)
        if chunk is None and (file := tiers.disk.files.get(name)):
            if (chunk := tiers.reserve(name, file.nbytes, hurry=hurry)) is None:
                return None
            tiers.reading[name] = chunk
            self.out.append(ReadFile(chunk, functools.partial(self._was_read, chunk)))
            claim.deadline = now + READ_WAIT_S
        if chunk:
            tiers.ram.pin(chunk)
            claim.pinned[name] = chunk
        return chunk

    def _finish(self, message: wire.CacheFinish, now: float) -> None:
        claim = self._claims.get((message.client, message.number))
        if claim is None or message.boot != self._boot:
            return
        tiers = self.tiers
        for name in [claim.wanted[index] for index in message.corrupt if index < claim.ready]:
            tiers.ram_stats.errors += 1
            if claim.pinned[name].state is PageState.READABLE:
                tiers.drop(name)
        for chunk, checksums in zip(claim.filling, message.checksums, strict=False):
            if chunk.state is PageState.FILLING:
                tiers.end_filling(chunk, checksums)
                tiers.ram_stats.stored_chunks += 1
        # Also those of the prefix that a failed write or a full disk left in RAM alone.
        if claim.filling and tiers.disk.stats.capacity_bytes and now >= self._rest_until:
            tiers.write_behind(claim.prefix)
        tiers.touch(claim.prefix, self._stamp(now))
        tiers.disk.trim()
        self._end(claim)

    def _end(self, claim: _Claim) -> None:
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

    def _stamp(self, now: float) -> int:
        return int((self._epoch_s + now) * 1e9)

    # ---- the disk

    def _was_read(self, chunk: Chunk, checksums: bytes | None, now: float) -> None:
        tiers = self.tiers
        if checksums is None and chunk.state is PageState.FILLING:
            tiers.disk.stats.errors += chunk.key in tiers.disk.files
            tiers.drop(chunk.key)
        tiers.end_filling(chunk, checksums)
        tiers.ram.unpin(chunk)

    def _update_files(self, now: float) -> None:
        ram, disk = self.tiers.ram, self.tiers.disk
        replies, self._clears = self._clears, []
        if not disk.to_delete:
            self.out += replies
            replies = []
        write: list[tuple[File, Chunk]] = []
        nbytes, stamp = 0, []
        for name, file in disk.unwritten.items():
            if nbytes >= _WRITE_AT_ONCE_BYTES or len(write) >= _WRITE_AT_ONCE:
                break
            write.append((file, ram.chunks[name]))
            ram.pin(ram.chunks[name])
            nbytes += file.nbytes
            disk.to_stamp.pop(file, None)
        if now >= self._stamp_at and disk.to_stamp:
            stamp, self._stamp_at = list(disk.to_stamp), now + self._limits.heartbeat_s
            disk.to_stamp.clear()
        if write or stamp or disk.to_delete:
            done = functools.partial(self._updated, write, replies)
            self.out.append(UpdateFiles(disk.to_delete, write, stamp, done))
            self._is_updating, disk.to_delete = True, []

    def _updated(
        self, write: list[tuple[File, Chunk]], replies: list[Reply], written: int, now: float
    ) -> None:
        disk = self.tiers.disk
        self._is_updating = self._disk_is_slow = False
        self.out += replies
        disk.stats.stored_chunks += written
        for file, _ in write[:written]:
            if disk.unwritten.get(file.name) is file:
                del disk.unwritten[file.name]
        if written < len(write):
            disk.stats.errors += 1
            self._rest_until = now + _DISK_REST_S
            for name in list(disk.unwritten):
                disk.remove(name)
        for _, chunk in write:
            self.tiers.ram.unpin(chunk)


def _names(shard: str, keys: bytes) -> list[Name]:
    prefix, ends = bytes.fromhex(shard), range(KEY_BYTES, len(keys) + 1, KEY_BYTES)
    return [prefix + keys[end - KEY_BYTES : end] for end in ends]
