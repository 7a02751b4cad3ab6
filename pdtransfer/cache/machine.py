"""The cache server's state machine: lookups, reservations, and work for the disk."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pdtransfer.cache import messages as wire
from pdtransfer.cache.messages import SKIP, CacheResponse, CacheStats
from pdtransfer.cache.tiers import Entry, Tiers
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import Fault, Process
from pdtransfer.core.receive.inbound import Caller, Reply
from pdtransfer.errors import PoolFull, TooLarge
from pdtransfer.model.keys import KEY_BYTES

ROOM_WAIT_S = 1.0  # for the disk to catch up, while the engine holds its blocks
READ_WAIT_S = 10.0  # for the next chunk from the disk
_DISK_REST_S = 5.0  # after a failed write
_WRITE_AT_ONCE_BYTES, _WRITE_AT_ONCE = 256 << 20, 64
_KEY = np.dtype(f"V{KEY_BYTES}")


class Read(NamedTuple):
    """Read an entry's file into its slot, then call `was_read`."""

    entry: Entry


class Update(NamedTuple):
    """Delete, then write, then stamp these files. Then call `updated`. One runs at a time."""

    delete: list[Entry]
    write: list[Entry]
    stamp: list[Entry]


@dataclass(eq=False, slots=True)
class _Claim:
    caller: Caller
    request: wire.CacheLookup | wire.CacheReserve
    deadline: float
    pinned: list[Entry] = field(default_factory=list)
    wanted: list[Entry] = field(default_factory=list)  # a lookup's: chunk by chunk, then by shard
    prefix: list[Entry] = field(default_factory=list)  # a reservation's, from the prompt's start
    filling: list[Entry] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    ready: int = 0
    quarantined: bool = False
    cleared: bool = False  # what it would save is from before the clear


class CacheMachine:
    def __init__(self, boot: str, tiers: Tiers, limits: Limits, epoch_s: float) -> None:
        """`epoch_s` is the time of day at which `now` was 0."""
        self._boot, self.tiers, self._limits, self._epoch_s = boot, tiers, limits, epoch_s
        self.out: list[Any] = []
        self._claims: dict[tuple[str, int], _Claim] = {}
        self._waiting: dict[_Claim, None] = {}
        self._clearing: list[Reply] = []
        self._after_update: list[Reply] = []
        self._reading: set[Entry] = set()
        self._update: Update | None = None
        self._disk_is_slow = False
        self._rest_until = self._stamp_at = 0.0
        self._missed = 0

    @property
    def disk_is_idle(self) -> bool:
        tiers = self.tiers
        return not (self._update or tiers.unwritten or tiers.to_delete or tiers.to_stamp)

    def claim(
        self, caller: Caller, request: wire.CacheLookup | wire.CacheReserve, now: float
    ) -> None:
        name = request.client, request.number
        if name in self._claims:
            return
        if len(self._claims) >= 16 * self._limits.waiting_requests:
            return self.reply(caller, request, error=Fault.of(PoolFull("the cache is overloaded")))
        if isinstance(request, wire.CacheReserve) and request.slot_bytes > self.tiers.arena.nbytes:
            error = TooLarge(f"the cache's RAM cannot hold one chunk of {request.slot_bytes} bytes")
            return self.reply(caller, request, error=Fault.of(error))
        claim = self._claims[name] = _Claim(caller, request, now + ROOM_WAIT_S)
        if isinstance(request, wire.CacheLookup):
            keys = request.keys[request.first * KEY_BYTES :]
            claim.wanted, _ = self._find(request, _split(keys))
            self._begin_lookup(claim, request)
        else:
            self._begin_reserve(claim, request, now)
        self._waiting[claim] = None
        self._pursue(claim, now)

    def finish(self, message: wire.CacheFinish, now: float) -> None:
        claim = self._claims.get((message.client, message.number))
        if claim is None or message.boot != self._boot:
            return
        tiers = self.tiers
        for index in message.corrupt:
            if index < len(claim.wanted):
                tiers.ram_stats.errors += 1
                tiers.drop(claim.wanted[index])
        for entry, checksums in zip(claim.filling, message.checksums, strict=False):
            if entry.listed:
                tiers.enter_ram(entry, checksums)
                tiers.ram_stats.stored_chunks += 1
        # Also those of the prefix that a failed write or a full disk left in RAM alone.
        if claim.filling and tiers.disk_stats.capacity_bytes and now >= self._rest_until:
            for entry in claim.prefix:
                if entry in tiers.ram and entry not in tiers.disk:
                    tiers.enter_disk(entry)
                    tiers.unwritten[entry] = None
        tiers.touch(claim.prefix, self._stamp(now))
        tiers.trim_disk()
        self._end(claim)

    def clear(self, caller: Caller, request: wire.CacheClear, now: float) -> None:
        """Answered once the files are gone, so that a restart cannot bring them back."""
        index = self.tiers.index
        for shard in list(index) if request.shards is None else request.shards:
            for entry in list(index.get(shard, {}).values()):
                self.tiers.drop(entry)
        for claim in self._waiting:
            ours = getattr(claim.request, "shard", None)
            claim.cleared |= request.shards is None or ours in request.shards
        self._clearing.append(Reply(caller, CacheResponse(request.number, self._boot)))

    def reply(self, caller: Caller, request: wire.Request, **fields: Any) -> None:
        self.out.append(Reply(caller, CacheResponse(request.number, self._boot, **fields)))

    def stats(self) -> CacheStats:
        tiers = self.tiers
        tiers.ram_stats.used_bytes, tiers.ram_stats.chunks = tiers.arena.used_bytes, len(tiers.ram)
        tiers.disk_stats.chunks = len(tiers.disk)
        claims = self._claims.values()
        return CacheStats(
            tiers.ram_stats,
            tiers.disk_stats,
            self._missed,
            len(tiers.unwritten),
            len({entry for claim in claims for entry in claim.pinned}),
            sum(len(claim.filling) for claim in claims),
        )

    # ---- the disk

    def was_read(self, entry: Entry, checksums: bytes | None, now: float) -> None:
        tiers = self.tiers
        self._reading.remove(entry)
        if checksums is None:
            tiers.disk_stats.errors += entry in tiers.disk
            tiers.drop(entry)
        elif entry.listed:
            tiers.enter_ram(entry, checksums)
        tiers.unpin([entry])

    def updated(self, update: Update, written: int, now: float) -> None:
        """The first `written` of its writes succeeded."""
        tiers = self.tiers
        self._update, self._disk_is_slow = None, False
        self.out += self._after_update
        self._after_update.clear()
        tiers.disk_stats.stored_chunks += written
        for entry in update.write[:written]:
            tiers.unwritten.pop(entry, None)
        if written < len(update.write):
            tiers.disk_stats.errors += 1
            self._rest_until = now + _DISK_REST_S
            for entry in list(tiers.unwritten):
                tiers.leave_disk(entry)
        tiers.unpin(update.write)

    # ---- time

    def advance(self, now: float) -> None:
        for claim in list(self._waiting):
            self._pursue(claim, now)
        tiers = self.tiers
        if self._update is not None:
            return
        (self._after_update if tiers.to_delete else self.out).extend(self._clearing)
        self._clearing.clear()
        write: list[Entry] = []
        nbytes, stamp = 0, []
        for entry in tiers.unwritten:
            if nbytes >= _WRITE_AT_ONCE_BYTES or len(write) >= _WRITE_AT_ONCE:
                break
            write.append(entry)
            entry.pins += 1
            nbytes += entry.size
            tiers.to_stamp.pop(entry, None)
        if now >= self._stamp_at and tiers.to_stamp:
            stamp, self._stamp_at = list(tiers.to_stamp), now + self._limits.heartbeat_s
            tiers.to_stamp.clear()
        if write or stamp or tiers.to_delete:
            self._update, tiers.to_delete = Update(tiers.to_delete, write, stamp), []
            self.out.append(self._update)

    def tick(self, now: float, is_gone: Callable[[Process], bool]) -> None:
        for claim in list(self._claims.values()):
            process = getattr(claim.request, "process", None)
            if claim in self._waiting:
                continue
            if process and is_gone(process):
                self._end(claim)
            elif now >= claim.deadline and claim.filling and not claim.quarantined:
                # Its client may still be writing these slots. Others may save the keys meanwhile.
                for entry in claim.filling:
                    self.tiers.drop(entry)
                claim.quarantined, claim.deadline = True, now + self._limits.quarantine_s
            elif now >= claim.deadline:
                self._end(claim)
        self.tiers.arena.drop_unused_sizes()

    # ---- claims

    def _find(self, request: wire.CacheLookup, keys: list[bytes]) -> tuple[list[Entry], bool]:
        """The run that all shards hold, and whether all of it is in RAM."""
        found = [self._leading(shard, keys) for shard in request.shards]
        columns = [column for column, _ in found]
        count = min(map(len, columns), default=0)
        if not request.is_fallback:
            self._missed += (len(keys) - count) * len(columns)
        in_ram = all(whole >= count for _, whole in found)
        if len(columns) == 1:
            return columns[0], in_ram
        return [entry for row in zip(*columns, strict=False) for entry in row], in_ram

    def _begin_lookup(self, claim: _Claim, request: wire.CacheLookup) -> None:
        tiers = self.tiers
        # Pinned before anything is read, so that a read cannot evict what this lookup has found.
        claim.pinned = [entry for entry in claim.wanted if entry.slot is not None]
        for entry in claim.pinned:
            entry.pins += 1
        if not request.locate:
            tiers.ram_stats.hit_chunks += len(claim.pinned)
            tiers.disk_stats.hit_chunks += len(claim.wanted) - len(claim.pinned)
        # A prefix that the engine holds itself is still what makes the rest worth keeping.
        head = _split(request.keys[: request.first * KEY_BYTES])
        for shard in request.shards if head else ():
            claim.prefix += self._leading(shard, head)[0]
        claim.prefix += claim.wanted

    def _begin_reserve(self, claim: _Claim, request: wire.CacheReserve, now: float) -> None:
        known = self.tiers.index.get(request.shard, {})
        keys = _split(request.keys)
        claim.prefix = [known[key] for key in keys[: request.first] if key in known]
        # A long prompt must not push its own head out of RAM.
        claim.pinned = [e for e in map(known.get, keys) if e and e.checksums is not None]
        for entry in claim.pinned:
            entry.pins += 1

    def _leading(self, shard: str, keys: list[bytes]) -> tuple[list[Entry], int]:
        """The leading entries that either tier holds, and how many of the first are in RAM."""
        # In passes of their own, whose cache misses the processor can overlap.
        found: list[Any] = list(map(self.tiers.index.get(shard, {}).get, keys))
        checksums = [entry and entry.checksums for entry in found]
        checksums.append(None)
        count = in_ram = checksums.index(None)
        while count < len(found) and (
            checksums[count] is not None or found[count] in self.tiers.disk
        ):
            count += 1
        del found[count:]
        return found, in_ram

    def _pursue(self, claim: _Claim, now: float) -> None:
        request = claim.request
        # A slot comes free when it has been written, or read for a claim that has ended since.
        room_comes = self.tiers.unwritten or any(entry.pins == 1 for entry in self._reading)
        hurry = now >= claim.deadline or self._disk_is_slow or not room_comes
        if isinstance(request, wire.CacheLookup):
            answer = self._fetch(claim, request, hurry, now)
        else:
            answer = self._reserve(claim, request, hurry)
        if answer is None:
            return
        self._disk_is_slow |= now >= claim.deadline and self._update is not None
        del self._waiting[claim]
        self.reply(claim.caller, request, **answer)
        self._answered(claim, bool(answer.get("count")), now)

    def _answered(self, claim: _Claim, is_hit: bool, now: float) -> None:
        claim.deadline = now + self._limits.lease_s
        if not claim.filling:
            self.tiers.touch(claim.prefix, self._stamp(now))
            claim.prefix = []
            if not is_hit:
                self._end(claim)

    def _reserve(
        self, claim: _Claim, request: wire.CacheReserve, hurry: bool
    ) -> dict[str, Any] | None:
        tiers = self.tiers
        rest = [] if claim.cleared else _split(request.keys)[request.first + len(claim.slots) :]
        for key in rest:
            entry = tiers.index.get(request.shard, {}).get(key)
            if entry is None:
                entry = tiers.add(request.shard, key, request.slot_bytes)
                if not tiers.place(entry, hurry=hurry):
                    tiers.drop(entry)
                    if hurry:
                        break
                    return None
                entry.pins += 1
                claim.pinned.append(entry)
                claim.filling.append(entry)
            claim.prefix.append(entry)
            is_ours = bool(claim.filling) and claim.filling[-1] is entry
            claim.slots.append(entry.slot if is_ours and entry.slot is not None else SKIP)
        return {"slots": claim.slots}

    def _fetch(
        self, claim: _Claim, request: wire.CacheLookup, hurry: bool, now: float
    ) -> dict[str, Any] | None:
        """Bring what a lookup found into RAM, in prefix order, as far as there is room."""
        tiers, wanted = self.tiers, claim.wanted
        pinned = set(claim.pinned) if claim.ready < len(wanted) else ()
        placed_all, end = True, len(wanted)
        for position in range(claim.ready, end):
            entry = wanted[position]
            if not entry.listed or (entry.slot is None and not tiers.place(entry, hurry=hurry)):
                placed_all, end = hurry or not entry.listed, position
                if placed_all:
                    del wanted[position:]
                break
            if entry not in pinned:
                entry.pins += 1
                claim.pinned.append(entry)
            if entry.checksums is None and entry not in self._reading:
                entry.pins += 1
                self._reading.add(entry)
                self.out.append(Read(entry))
                claim.deadline = now + READ_WAIT_S
        while claim.ready < end and wanted[claim.ready].checksums is not None:
            claim.ready += 1
            claim.deadline = max(claim.deadline, now + READ_WAIT_S * placed_all)
        if claim.ready < len(wanted) and now < claim.deadline:
            return None
        return _answer(request, wanted, claim.ready)

    def _end(self, claim: _Claim) -> None:
        del self._claims[claim.request.client, claim.request.number]
        self._waiting.pop(claim, None)
        self.tiers.unpin(claim.pinned)

    def _stamp(self, now: float) -> int:
        return int((self._epoch_s + now) * 1e9)


def _split(keys: bytes) -> list[bytes]:
    split: list[bytes] = np.frombuffer(keys, _KEY, len(keys) // KEY_BYTES).tolist()
    return split


def _answer(request: wire.CacheLookup, wanted: list[Entry], ready: int) -> dict[str, Any]:
    shards = len(request.shards) or 1
    count = ready // shards
    if not request.locate:
        return {"count": count}
    ours = wanted[: count * shards : shards]
    return {
        "count": count,
        "slots": [entry.slot for entry in ours],
        "checksums": [entry.checksums for entry in ours],
    }
