"""Carries out the actions that touch KV bytes: for a sender, a receiver and a cache client alike.

It decides nothing. It stands on two seams, a Stream for the device and a link for the network,
which the simulation replaces with fakes.

A route to a peer is of one of two kinds. Through the link, parts are packed into our pool and
written from there. With the peer's memory mapped, they are packed straight into it.
"""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pdtransfer.core.actions import (
    Await,
    Connect,
    Disconnect,
    Done,
    Event,
    Map,
    Mapped,
    Pack,
    Packed,
    Range,
    Unpack,
    Write,
)
from pdtransfer.core.base import as_failure
from pdtransfer.errors import Cancelled, DeadlineExceeded, PDError, PeerLost
from pdtransfer.model.parts import Run

# Only the types are needed, so that the cache server and its index start without torch.
if TYPE_CHECKING:
    from pdtransfer.memory.job import Job
    from pdtransfer.memory.paged import PagedKV
    from pdtransfer.memory.pool import Pool
    from pdtransfer.memory.stream import Stream
    from pdtransfer.runtime.agent import Agent

# NIXL gives no signal, so a write is polled: at once while it is young, then ever more lazily.
_SPIN_S = 0.002
_LONGEST_NAP_S = 0.005


class _Launched(NamedTuple):
    jobs: list[Job]
    result: Callable[[list[Job]], object]
    done: Done


class _Posted(NamedTuple):
    handle: int
    writes: list[Write]
    at: float


class Mover:
    def __init__(
        self,
        kv: Sequence[PagedKV],
        packs: Stream,
        side: Stream,
        open_link: Callable[[], tuple[Pool, Agent]],
        map_pool: Callable[[str], Pool | None],
        patience_s: float,
    ) -> None:
        """A pack waits on its stream for the engine's step, so all else runs on the `side` one.

        `open_link` is called at the first need of our pool. A write that has not ended after
        `patience_s` counts as failed.
        """
        self._kv = kv
        self._packs = packs
        self._side = side
        self._open_link = open_link
        self._map_pool = map_pool
        self._patience_s = patience_s
        self._opened: tuple[Pool, Agent] | None = None
        self._mapped: dict[str, Pool] = {}
        self._launching = threading.Lock()
        # Each queue ends in order. The likeliest to end soon comes first, and we sleep on it.
        self._unpacking: deque[_Launched] = deque()
        self._packing: deque[_Launched] = deque()
        self._awaiting: deque[_Launched] = deque()
        self._to_post: dict[tuple[str, bool], list[Write]] = {}
        # Each peer's writes are in the order of their posts.
        self._posted: dict[str, deque[_Posted]] = {}
        self._last_post_at = 0.0
        self._ended: list[tuple[Done, object]] = []
        # The last `poll` found this job to be the one to sleep on.
        self.running_job: Job | None = None
        self.performers: dict[type, Callable[[Any], None]] = {
            Pack: self._pack,
            Unpack: self._unpack,
            Await: self._await,
            Write: self._write,
            Connect: self._connect,
            Map: self._map,
            Disconnect: self._disconnect,
        }

    @property
    def pool(self) -> Pool:
        return self._open()[0]

    @property
    def link(self) -> Agent:
        return self._open()[1]

    @property
    def has_link(self) -> bool:
        return self._opened is not None

    @property
    def kernel(self) -> str:
        return self._packs.kernel

    @property
    def codec_pays_below_bytes_per_s(self) -> float:
        return self._packs.codec_pays_below_bytes_per_s

    # ---- the engine's thread

    def record_event(self) -> Event | None:
        """Mark where the calling thread's CUDA stream stands now. Return None on the host."""
        return self._packs.record_event()

    def fence(self) -> None:
        """Make the calling thread's CUDA stream follow each pack that has been launched. A pack
        that was revoked before this call is either among those, or will never be launched."""
        with self._launching:
            self._packs.fence()

    # ---- the loop's thread

    @property
    def is_idle(self) -> bool:
        return not (self._unpacking or self._packing or self._posted or self._ended)

    def enter_thread(self) -> None:
        self._packs.enter_thread()

    def spin(self, fd: int, spin_s: float, timeout_s: float) -> bool:
        return self._side.spin(fd, spin_s, timeout_s)

    def flush(self, now: float) -> None:
        """Post the writes of a round of actions. All that is ready for a peer goes as one."""
        while self._to_post:
            (peer, is_read), writes = self._to_post.popitem()
            try:
                handle = self._post(peer, writes, is_read)
            except Exception as error:
                self._end_writes(writes, as_failure(error))
                continue
            if handle is None:
                self._end_writes(writes, None)
            else:
                posted = _Posted(handle=handle, writes=writes, at=now)
                self._posted.setdefault(peer, deque()).append(posted)
                self._last_post_at = now

    def poll(self, now: float) -> list[tuple[Done, object]]:
        """Return the actions that have ended since the last call, each with its result."""
        for peer, posted in list(self._posted.items()):
            # Writes to one peer end in order, or nearly, so only the oldest is worth asking about.
            while posted and self._has_ended(peer, posted[0], now):
                posted.popleft()
            if not posted:
                del self._posted[peer]
        queues = self._unpacking, self._packing, self._awaiting
        running = [self._collect(queue) for queue in queues]
        self.running_job = next(filter(None, running), None)
        ended = self._ended
        self._ended = []
        return ended

    def poll_within_s(self, now: float) -> float:
        if not self._posted:
            return float("inf")
        age_s = now - self._last_post_at
        return 0 if age_s < _SPIN_S else min(age_s / 32, _LONGEST_NAP_S)

    def tick(self) -> None:
        if self.has_link:
            self.link.reap()

    def close(self) -> None:
        """Wait for the kernels, and stop NIXL's threads."""
        self._packs.close()
        self._side.close()
        self._mapped.clear()
        if self.has_link:
            self.link.close()

    # ---- the device

    def _pack(self, action: Pack) -> None:
        def packed(jobs: list[Job]) -> Packed:
            result = Packed(checksums=[], lengths=[])
            for run, job in zip(action.runs, jobs, strict=True):
                result.checksums.append(_keyed_checksums(run, job))
                result.lengths.append(_packed_lengths(run, job))
            return result

        with self._launching:
            self._packing.append(self._launch(self._packs, action, packed))

    def _unpack(self, action: Unpack) -> None:
        def damaged(jobs: list[Job]) -> list[int]:
            chunks: set[int] = set()
            for run, job in zip(action.runs, jobs, strict=True):
                chunks.update(self._damaged_chunks(run, job.checksums()))
            return sorted(chunks)

        self._unpacking.append(self._launch(self._side, action, damaged))

    def _damaged_chunks(self, run: Run, checksums: Sequence[int]) -> list[int]:
        """Compare each part that an unpack has read with what was packed."""
        parts = [part for part in run.parts if part.nbytes]
        return [
            part.chunk
            for part, checksum in zip(parts, checksums, strict=True)
            if run.keyed(part, checksum) != part.checksum
        ]

    def _await(self, action: Await) -> None:
        """Queue a one-byte checksum behind the event, since only jobs can be polled."""
        try:
            self._side.wait_event(action.event)
            job = self._side.checksum(self.pool, [0], [1])
        except Exception as error:
            self._ended.append((action.done, as_failure(error)))
        else:
            self._awaiting.append(_Launched(jobs=[job], result=lambda jobs: None, done=action.done))

    def _launch(
        self, stream: Stream, action: Pack | Unpack, result: Callable[[list[Job]], object]
    ) -> _Launched:
        jobs: list[Job] = []
        try:
            if self._is_revoked(action):
                raise Cancelled("it was called off")
            pool = self._mapped_pool(action.mapped) if action.mapped else self.pool
            self._wait_for_engine(stream, action.after)
            for run in action.runs:
                jobs.append(self._launch_run(stream, action, pool, run))
        except Exception as error:
            # The action fails only when the jobs so far have run, since they still use their pages.
            result = functools.partial(_instead, as_failure(error))
        return _Launched(jobs=jobs, result=result, done=action.done)

    def _is_revoked(self, action: Pack | Unpack) -> bool:
        """The engine's thread may have cancelled a pack since the machine asked for it."""
        return isinstance(action, Pack) and action.is_revoked()

    def _wait_for_engine(self, stream: Stream, events: Sequence[Event]) -> None:
        """Keep the stream's next kernels from blocks on which the engine is still working."""
        for event in events:
            stream.wait_event(event)

    def _mapped_pool(self, mapped: Mapped) -> Pool:
        if mapped.peer not in self._mapped:
            raise PeerLost("the cache server restarted")
        return self._mapped[mapped.peer].in_pages_of(mapped.page_bytes)

    def _launch_run(self, stream: Stream, action: Pack | Unpack, pool: Pool, run: Run) -> Job:
        parts = [part for part in run.parts if part.nbytes]
        pages = [part.page for part in parts]
        if action.tables is None:
            return stream.checksum(pool, pages, [part.nbytes for part in parts])
        copy = stream.pack if isinstance(action, Pack) else stream.unpack
        kv = self._kv[run.place.group]
        table = action.tables[run.place.group]
        chunks = [part.chunk - run.first_chunk for part in parts]
        end = run.rows.stop
        first = run.rows.start
        return copy(
            kv, pool, run.region, table, chunks, pages, end, first, run.chunk_rows, run.codec_room
        )

    def _collect(self, queue: deque[_Launched]) -> Job | None:
        """Note what has ended. Return the job to wait for next."""
        while queue:
            jobs, result, done = queue[0]
            try:
                # A job without bytes is done from the start, so each must be asked.
                if running := [job for job in jobs if not job.done()]:
                    return running[-1]
                outcome = result(jobs)
            except Exception as error:
                outcome = as_failure(error)
            queue.popleft()
            self._ended.append((done, outcome))
        return None

    # ---- routes

    def _open(self) -> tuple[Pool, Agent]:
        self._opened = self._opened or self._open_link()
        return self._opened

    def _connect(self, action: Connect) -> None:
        try:
            self.link.connect(action.peer, action.metadata, action.label)
            self._ended.append((action.done, None))
        except Exception as error:
            self._ended.append((action.done, as_failure(error)))

    def _map(self, action: Map) -> None:
        try:
            if pool := self._map_pool(action.peer):
                self._mapped[action.peer] = pool
            self._ended.append((action.done, pool is not None))
        except Exception as error:
            self._ended.append((action.done, as_failure(error)))

    def _disconnect(self, action: Disconnect) -> None:
        self._mapped.pop(action.peer, None)
        if self.has_link:
            self.link.disconnect(action.peer)

    def _write(self, action: Write) -> None:
        self._to_post.setdefault((action.peer, action.is_read), []).append(action)

    def _post(self, peer: str, writes: list[Write], is_read: bool) -> int | None:
        """Post writes as one. Return its handle, or None if they have no bytes."""
        base = self.pool.address
        ranges = [
            (base + offset, theirs, nbytes)
            for write in writes
            for offset, theirs, nbytes in write.ranges
        ]
        if not ranges:
            return None
        return self.link.post(peer, writes[0].device, _merged(ranges), read=is_read)

    def _has_ended(self, peer: str, posted: _Posted, now: float) -> bool:
        failure: PDError | None = None
        try:
            if not self.link.poll(peer, posted.handle):
                if now < posted.at + self._patience_s:
                    return False
                self.link.abandon(peer, posted.handle)
                failure = DeadlineExceeded("a write outlasted pd_quarantine_sec")
        except Exception as error:
            failure = as_failure(error)
        self._end_writes(posted.writes, failure)
        return True

    def _end_writes(self, writes: list[Write], error: PDError | None) -> None:
        for write in writes:
            result = error or sum(nbytes for _, _, nbytes in write.ranges)
            self._ended.append((write.done, result))


def _keyed_checksums(run: Run, job: Job) -> list[int]:
    """Return a checksum for each part. The job has none for a part with no bytes."""
    of_job = iter(job.checksums())
    return [run.keyed(part, next(of_job) if part.nbytes else 0) for part in run.parts]


def _packed_lengths(run: Run, job: Job) -> list[int]:
    """Return how many bytes each part takes in its page."""
    if not run.codec_room:
        return [part.nbytes for part in run.parts]
    of_job = iter(job.lengths())
    return [next(of_job, part.nbytes) if part.nbytes else 0 for part in run.parts]


def _instead(error: PDError, jobs: object) -> PDError:
    return error


def _merged(ranges: Sequence[Range]) -> list[Range]:
    """Join ranges that are adjacent on both sides, since NIXL charges for each."""
    joined: list[Range] = []
    for ours, theirs, nbytes in ranges:
        if joined:
            last_ours, last_theirs, last_bytes = joined[-1]
            if ours == last_ours + last_bytes and theirs == last_theirs + last_bytes:
                joined[-1] = last_ours, last_theirs, last_bytes + nbytes
                continue
        joined.append((ours, theirs, nbytes))
    return joined
