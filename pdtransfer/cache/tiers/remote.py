"""The tier that all hosts share: which calls to make to the store, and when to stop waiting.

A call can block for half a minute, and nothing cancels it. So each has a deadline, after which the
tier is *down* and gives misses at once. A page stays pinned until its call has returned.

Hosts tell each other of clears and shards through small records in the store. Each server *syncs*
twice a second: it reads them, and writes back what they lack, so they outlast the store's restart.
No I/O happens here.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import Any, NamedTuple

from pdtransfer.cache.format.entry import HEADER_BYTES, Flaw, Name
from pdtransfer.cache.format.messages import TierStats
from pdtransfer.cache.format.record import ALL, Cleared, Scope, latest
from pdtransfer.cache.tiers.catalog import Family
from pdtransfer.cache.tiers.store import RemoteCall, Value
from pdtransfer.cache.tiers.tiers import DropShards, Tiers
from pdtransfer.core.actions import Done
from pdtransfer.core.base import log
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.states import PageState
from pdtransfer.errors import PDError

# Any call may take so long, besides the time of all bytes under way at the slowest rate.
ANSWER_S = 2.0
# A lookup goes by no older news of clears, so a clear waits that long.
FRESH_S = 1.0
# A call moves at most so many chunks.
MOST_AT_ONCE = 64
# At most so many models are kept in sync.
MOST_SYNCED = 32

_SLOWEST_BYTES_PER_S = 50e6
_SYNC_EVERY_S = 0.4
_REST_S = 1.0
# One get and one put run at a time. Mooncake spreads each over its nodes, and more are slower.
_GET_BYTES = 256 << 20
_PUT_BYTES = 64 << 20
_MOST_STUCK_CALLS = 32
_KNOWN_S = 30.0
_MOST_KNOWN = 1 << 18


class _Seen(NamedTuple):
    """The latest news that the store has a chunk."""

    at: float
    # The size is 0 if it is not known.
    value_bytes: int


_NEVER = _Seen(at=-inf, value_bytes=0)


@dataclass(eq=False, slots=True)
class _Call:
    method: str
    # Each chunk has a pin of this call's.
    chunks: list[Chunk]
    deadline: float
    is_given_up: bool = False


class RemoteTier:
    def __init__(self, tiers: Tiers, on_cleared: DropShards) -> None:
        """`on_cleared` is told the shards that another host has cleared."""
        self._tiers = tiers
        self._catalog = tiers.catalog
        self._on_cleared = on_cleared
        self._epochs = tiers.epochs
        self.stats = TierStats()
        self.is_up = True
        # These chunks wait in RAM for a put.
        self.unsent: dict[Name, None] = {}
        # The store is known to hold these clears.
        self.published: Cleared = {}
        self._known: OrderedDict[Name, _Seen] = OrderedDict()
        self._to_get: dict[Chunk, None] = {}
        self._calls: dict[_Call, None] = {}
        self._synced: OrderedDict[Family, None] = OrderedDict()
        # The next sync is due at this time. While someone waits for it, the time is -inf.
        self._sync_at = -inf

    @property
    def unsent_chunks(self) -> int:
        return len(self.unsent) + sum(len(call.chunks) for call in self._running("put"))

    def holds(self, name: Name, now: float) -> bool:
        """Whether the store has lately been seen to have a chunk."""
        return now < self._known.get(name, _NEVER).at + _KNOWN_S

    def page_bytes(self, name: Name) -> int:
        """Return the page size for a chunk that the store holds. If the value has an odd size, a
        get will find it damaged."""
        return self._catalog.page_bytes(name, self._known[name].value_bytes - HEADER_BYTES)

    def has_heard_about(self, name: Name) -> bool:
        """Whether the store has said, since this server started, when a chunk was last cleared."""
        family = self._catalog.family(name)
        return (family.id if family else ALL) in self.published

    def follow(self, family: Family) -> None:
        """Note that a model is in use. Those that were last used are kept in sync."""
        if self._catalog.is_ram_only(family.id):
            return
        self._synced[family] = None
        self._synced.move_to_end(family)
        if len(self._synced) > MOST_SYNCED:
            self._synced.popitem(last=False)

    def is_fresh(self, family: Family, at: float) -> bool:
        """Whether each clear that had been answered at that time is known here, or cannot be."""
        self.follow(family)
        is_stale = self.is_up and family.synced_at < at - FRESH_S
        if is_stale:
            self.sync_soon()
        return not is_stale

    def sync_soon(self) -> None:
        if self.is_up:
            self._sync_at = -inf

    def find(self, names: list[Name], found: Callable[[set[Name]], None], now: float) -> None:
        """Tell `found` which of these chunks the store has, unless the tier goes down first."""

        def answered(sizes: list[int | None], now: float) -> None:
            for name, size in zip(names, sizes, strict=True):
                self._note(name, size is not None, size or 0, now)
            found({name for name, size in zip(names, sizes, strict=True) if size is not None})

        self._call("sizes", (list(map(self._key, names)),), [], answered, now)

    def get(self, chunk: Chunk) -> None:
        self._tiers.begin_reading(chunk)
        self._to_get[chunk] = None

    def put_behind(self, names: Iterable[Name], now: float) -> None:
        if not self.is_up:
            return
        for chunk in self._tiers.originals(names):
            if self._catalog.family(chunk.key) and not self.holds(chunk.key, now):
                self.unsent[chunk.key] = None

    def remove(self, name: Name, now: float) -> None:
        """A put never replaces a value, so a damaged one must go first."""
        self.stats.errors += 1
        self._known.pop(name, None)
        if self.is_up and self._catalog.family(name):
            self._call("remove", ([self._key(name)],), [], _ignore, now)

    def forget(self) -> None:
        """Something has been cleared, so keys have changed."""
        self._known.clear()

    def purge(self, scope: Scope) -> None:
        """Free the room of what has been cleared. No key leads to it any more."""
        number = self._epochs.fleet_cleared[scope]
        # A key is fleet/clear of all/scope/clear of that scope/name, as `_key` makes it.
        older_of_all = rf"(?!{number}/)\d"
        older_of_scope = rf"\d+/{scope}/(?!{number}/)"
        older = older_of_all if scope == ALL else older_of_scope
        pattern = f"^{self._epochs.fleet}/{older}"
        self._tiers.out.append(RemoteCall(method="purge", arguments=(pattern,), done=_ignore))

    def advance(self, now: float) -> None:
        for call in self._calls:
            if now >= call.deadline and not call.is_given_up:
                self._go_down(f"its {call.method} call has not returned in time", now)
        # A call that queues behind a get spins on a core, so a routine sync goes between two.
        is_due = self._sync_at == -inf or (now >= self._sync_at and not self._running("get"))
        if is_due and not self._running("sync") and self._has_room():
            self._sync(now)
        is_syncing = self._running("sync") and self._sync_at > -inf
        if self._to_get and not (self._running("get") or is_syncing):
            self._get_next(now)
        while self.unsent and not self._running("put"):
            self._put_next(now)

    def _get_next(self, now: float) -> None:
        chunks = _batch(self._to_get, _GET_BYTES)
        for chunk in chunks:
            del self._to_get[chunk]
        self._move("get", chunks, self._got, now)

    def _put_next(self, now: float) -> None:
        names = list(islice(self.unsent, MOST_AT_ONCE))
        # A chunk may have left RAM since it was saved.
        present = self._tiers.originals(names)
        chunks = _batch(present, _PUT_BYTES)
        left_for_later = {chunk.key for chunk in present[len(chunks) :]}
        for name in names:
            if name not in left_for_later:
                del self.unsent[name]
        for chunk in chunks:
            self._tiers.ram.pin(chunk)
        self._move("put", chunks, self._was_put, now)

    # ---- calls

    def _running(self, method: str) -> list[_Call]:
        return [call for call in self._calls if call.method == method and not call.is_given_up]

    def _has_room(self) -> bool:
        """The tier stays down while calls that hang hold too many threads or pages."""
        stuck = [call for call in self._calls if call.is_given_up]
        nbytes = sum(chunk.page_bytes for call in stuck for chunk in call.chunks)
        return len(stuck) < _MOST_STUCK_CALLS and nbytes <= self._tiers.arena.nbytes // 4

    def _call(
        self, method: str, arguments: tuple[Any, ...], chunks: list[Chunk], done: Done, now: float
    ) -> None:
        others = [chunk for call in self._calls if not call.is_given_up for chunk in call.chunks]
        bytes_s = sum(chunk.page_bytes for chunk in chunks + others) / _SLOWEST_BYTES_PER_S
        call = _Call(method=method, chunks=chunks, deadline=now + ANSWER_S + bytes_s)
        self._calls[call] = None
        returned = functools.partial(self._returned, call, done)
        self._tiers.out.append(RemoteCall(method=method, arguments=arguments, done=returned))

    def _returned(self, call: _Call, done: Done, result: Any, now: float) -> None:
        if isinstance(result, PDError) and not call.is_given_up:
            self._go_down(str(result), now)
        del self._calls[call]
        if not call.is_given_up:
            done(result, now)
        for chunk in call.chunks:
            self._tiers.ram.unpin(chunk)

    def _go_down(self, reason: str, now: float) -> None:
        if self.is_up:
            log.warning("cache: the remote store gives misses until it is back: %s", reason)
        self.is_up = False
        self._sync_at = now + _REST_S
        self.stats.errors += 1
        for chunk in self._to_get:
            self._tiers.end_filling(chunk, None)
            self._tiers.ram.unpin(chunk)
        for call in self._running("get"):
            self._give_up_get(call.chunks)
        for call in self._calls:
            call.is_given_up = True
        self._to_get.clear()
        self.unsent.clear()
        self._known.clear()

    def _give_up_get(self, chunks: list[Chunk]) -> None:
        """The store may still write these pages, so they keep their pins until the call returns."""
        for chunk in chunks:
            self._tiers.end_filling(chunk, None)

    # ---- chunks

    def _key(self, name: Name) -> str:
        of_all, its_own = self._catalog.epoch(name, self._epochs.fleet_cleared)
        return f"{self._epochs.fleet}/{of_all}/{self._catalog.scope(name)}/{its_own}/{name.hex()}"

    def _note(self, name: Name, is_there: bool, value_bytes: int, now: float) -> None:
        before = self._known.pop(name, _NEVER)
        if is_there:
            self._known[name] = _Seen(at=now, value_bytes=value_bytes or before.value_bytes)
            if len(self._known) > _MOST_KNOWN:
                self._known.popitem(last=False)

    def _move(self, method: str, chunks: list[Chunk], done: Any, now: float) -> None:
        values = [
            Value(
                key=self._key(chunk.key),
                label=self._catalog.label(chunk, self._epochs.fleet_cleared),
                offset=chunk.page * chunk.page_bytes,
                nbytes=chunk.page_bytes,
                seen_bytes=self._known.get(chunk.key, _NEVER).value_bytes,
            )
            for chunk in chunks
        ]
        if values:
            self._call(method, (values,), chunks, functools.partial(done, chunks), now)

    def _got(self, chunks: list[Chunk], results: list[bytes | Flaw], now: float) -> None:
        for chunk, result in zip(chunks, results, strict=True):
            checksums = result if isinstance(result, bytes) else None
            if checksums is None and result is not Flaw.GONE:
                self.stats.errors += 1
            is_there = checksums is not None and chunk.state is PageState.FILLING
            self._note(chunk.key, is_there, HEADER_BYTES + chunk.page_bytes, now)
            self._tiers.end_reading(chunk, checksums)

    def _was_put(self, chunks: list[Chunk], results: list[bool | None], now: float) -> None:
        """Each result is whether it was stored, or None if it was there already."""
        self._tiers.is_lagging = False
        self.stats.stored_chunks += results.count(True)
        self.stats.errors += results.count(False)
        for chunk, result in zip(chunks, results, strict=True):
            is_there = result is not False and chunk.state is PageState.READABLE
            # A value that was there already may have another size than ours.
            value_bytes = HEADER_BYTES + chunk.page_bytes if result else 0
            self._note(chunk.key, is_there, value_bytes, now)

    # ---- records

    def _sync(self, now: float) -> None:
        families = list(self._synced)
        cleared = self._epochs.fleet_cleared
        scopes = ALL, *(family.id for family in families), *latest(cleared)
        clears = {scope: cleared.get(scope, 0) for scope in scopes}
        shards = {
            family.id: [shard.description for shard in family.shards.values()]
            for family in families
        }
        self._sync_at = now + _SYNC_EVERY_S
        done = functools.partial(self._was_synced, families, now)
        self._call("sync", (clears, shards), [], done, now)

    def _was_synced(self, families: list[Family], began: float, records: Any, now: float) -> None:
        if not self.is_up:
            log.warning("cache: the remote store is back")
        # Without this pause, syncs that are slow would leave gets no turn.
        if self._sync_at > -inf:
            self._sync_at = max(self._sync_at, now + _SYNC_EVERY_S / 4)
        self.is_up = True
        clears, shards = records
        for family in families:
            for description in shards[family.id]:
                self._catalog.learn(description)
            family.synced_at = began
        for scope, number in clears.items():
            if number > self._epochs.fleet_cleared.get(scope, 0):
                self._hear(scope, number)
        self.published |= clears

    def _hear(self, scope: Scope, number: int) -> None:
        """Apply another host's clear. One from before this host joined only changes the keys."""
        is_news = scope in self.published
        drives = self._epochs.hear(scope, number, is_news=is_news)
        self.forget()
        if is_news or drives or number > self._epochs.started:
            self._on_cleared(self._catalog.shards_in([scope]), drives)


def _ignore(result: object, now: float) -> None:
    """This is the `done` of a call whose result does not matter."""


def _batch(chunks: Iterable[Chunk], most_bytes: int) -> list[Chunk]:
    batch: list[Chunk] = []
    nbytes = 0
    for chunk in islice(chunks, MOST_AT_ONCE):
        if batch and nbytes + chunk.page_bytes > most_bytes:
            break
        batch.append(chunk)
        nbytes += chunk.page_bytes
    return batch
