"""One rank's use of the cache: it saves whole chunks from its blocks, and loads them back."""

from __future__ import annotations

import contextlib
import struct
import threading
from concurrent.futures import Future
from time import monotonic

from pdtransfer.cache import messages as wire
from pdtransfer.cache import shards
from pdtransfer.cache.access import Access, Mapped, Remote, batches
from pdtransfer.cache.connection import Connection, Until, Work, keys_of
from pdtransfer.config import PDConfig
from pdtransfer.errors import Cancelled, ChecksumError, Closed, DeadlineExceeded, PDError, PeerLost
from pdtransfer.memory.job import Job
from pdtransfer.memory.paged import PagedKV, Region
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.stream import Stream
from pdtransfer.model.keys import KEY_BYTES, KeyExtras, Tokens, tie
from pdtransfer.model.sharding import Slice, layer_groups_done
from pdtransfer.runtime import shared_memory
from pdtransfer.runtime.endpoint import use_device
from pdtransfer.runtime.engine_kv import BlockIds, EngineKV, Table, region
from pdtransfer.runtime.loop import log
from pdtransfer.runtime.process import this_process

_HOST_BATCH_BYTES = 256 << 20  # a host copy blocks the loop, which should stay responsive


class Saving(Future[int]):
    """Ends with how many chunks were new. Once it has ended in any way, the blocks are free."""

    def __init__(self, req_id: str) -> None:
        super().__init__()
        self.req_id, self.called_off = req_id, False
        self.marks: list[object | None] = []  # one for each band that is computed


class Loading(Future[int]):
    """Ends with how many leading tokens are in place. `bands` end, verified, one by one."""

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.bands: list[Future[None]] = [Future() for _ in range(bands)]


class CacheClient(Connection):
    def __init__(self, config: PDConfig, address: str, engine: EngineKV) -> None:
        self._engine, self.layout = engine, engine.layout
        shards.shard_id(self.layout)  # it refuses what the cache cannot keep
        self._slot_bytes, self._slices = shards.slot_bytes(self.layout), shards.slices(self.layout)
        self._bands = max(piece.layer_group for piece in self._slices) + 1
        self._by_band = sorted(enumerate(self._slices), key=lambda item: item[1].layer_group)
        self._sums = struct.Struct(f"<{len(self._slices)}Q")
        # Two streams, because a save waits for the engine's step and a load should not.
        self._packs, self._unpacks = (Stream(engine.device, config.chunk_size) for _ in range(2))
        self._launching = threading.Lock()
        self._saves: dict[Saving, None] = {}
        self._accesses: dict[str, Future[Access]] = {}
        self._remote: Remote | None = None
        self._process = this_process()
        super().__init__(config, address)
        self.start()

    # ---- the engine's thread

    def save(
        self,
        req_id: str,
        tokens: Tokens,
        block_ids: BlockIds,
        start: int = 0,
        extras: KeyExtras | None = None,
        model: str | None = None,
        *,
        layerwise: bool = False,
    ) -> Saving:
        """Save the whole chunks that end after token `start`, as far as there is room.

        With `layerwise`, nothing is computed yet: `layers_done` must follow, up to the last layer.
        `model` is a name to use in place of the layout's.
        """
        size = self.layout.chunk_tokens
        first, end = int(start) // size, len(tokens) // size * size
        tables = self._engine.tables(block_ids, first * size, end, None)
        saving = Saving(req_id)
        if not layerwise:
            saving.marks = [self._packs.record_event()] * self._bands
        shard, space = shards.namespace(self.layout, model)
        self.run(self._save(saving, shard, keys_of(space, tokens, extras), tables, first), saving)
        self._saves[saving] = None
        saving.add_done_callback(lambda _: self._saves.pop(saving))
        return saving

    def layers_done(self, saving: Saving, layers: int) -> None:
        bands = self.band_count(layers)
        if bands > len(saving.marks):
            saving.marks += [self._packs.record_event()] * (bands - len(saving.marks))
            self.hub.wake()

    def band_count(self, layers: int) -> int:
        """How many bands lie within so many layers. Layer i is in band `band_count(i)`."""
        return layer_groups_done(layers, len(self.layout.layer_ids), self._bands)

    def cancel(self, req_id: str) -> None:
        """Call off a request's saves. On return, work on this stream may overwrite its blocks."""
        with self._launching:
            for saving in list(self._saves):
                saving.called_off |= saving.req_id == req_id
            self._packs.fence()
        self.hub.wake()

    def load(
        self,
        tokens: Tokens,
        block_ids: BlockIds,
        start: int = 0,
        extras: KeyExtras | None = None,
        model: str | None = None,
    ) -> Loading:
        """Load `tokens` from `start` on, or fail. They end at a whole chunk, as a Hit does."""
        tables = self._engine.tables(block_ids, start, len(tokens), None)
        shard, space = shards.namespace(self.layout, model)
        keys, loading = keys_of(space, tokens, extras), Loading(self._bands)
        for band in loading.bands:
            self.track(band)
        mark = self._unpacks.record_event()
        work = self._load(loading, shard, keys, tables, int(start), len(tokens), mark)
        self.run(work, loading)
        loading.add_done_callback(self._end_bands)
        return loading

    # ---- the loop's thread

    def enter_thread(self) -> None:
        use_device(self._engine.device)

    def spin(self, spin_s: float, timeout_s: float) -> bool:
        return self._unpacks.spin(self.hub.fd, spin_s, timeout_s)

    def on_new_server(self, boot: str) -> None:
        """Attach now, since pinning a large cache takes seconds that no request should pay."""
        self._accesses = {}
        with contextlib.suppress(Closed):
            self._accesses[boot] = self.run(self._attach(boot))

    def fail_all(self, error: PDError, now: float) -> None:
        for saving in list(self._saves):
            saving.called_off = True
        super().fail_all(error, now)

    def release_resources(self) -> None:
        self._packs.close()
        self._unpacks.close()
        if self._remote:
            self._remote.agent.close()
        self._accesses, self._remote = {}, None

    def _attach(self, boot: str) -> Work[Access]:
        device = self._engine.device
        try:
            if memory := shared_memory.attach(boot):
                return Mapped(memory, self._slot_bytes, device)
            reply = yield wire.CacheAttach(*self.names())
            self._remote = self._remote or Remote(self.config, self._slot_bytes, device)
            self._remote.point_at(reply.boot, reply.metadata, reply.address)
        except PDError as error:
            log.warning("cannot reach the cache's memory: %s", error)
            if error.retryable:
                self.boot = ""  # the next ping tries again
            raise
        return self._remote

    def _access(self, boot: str) -> Work[Access]:
        attaching = self._accesses.get(boot)
        if attaching is not None and not attaching.done():
            yield Until(attaching.done)
        self._check_server(boot)
        assert attaching is not None
        if isinstance(error := attaching.exception(), PDError):
            raise type(error)(str(error))
        return attaching.result()

    def _check_server(self, boot: str) -> None:
        """Slots mean nothing to the server that came after the one that named them."""
        if boot not in self._accesses:
            raise PeerLost("the cache server restarted")

    def _save(
        self, saving: Saving, shard: str, keys: bytes, tables: list[Table], first: int
    ) -> Work[int]:
        if first * KEY_BYTES >= len(keys):
            return 0
        names = *self.names(), shard, self._slot_bytes
        reply = yield wire.CacheReserve(*names, keys, first, self._process)
        chunks = [first + i for i, slot in enumerate(reply.slots) if slot != wire.SKIP]
        slots = [slot for slot in reply.slots if slot != wire.SKIP]
        checksums: list[bytes] = []
        still_writing = False
        try:
            access = yield from self._access(reply.boot)
            for part in batches(len(chunks), self._batch_chunks(access)):
                pages = yield from access.borrow(slots[part], saving=True)
                try:
                    rows = yield from self._pack(saving, access, tables, chunks[part], pages)
                    self._check_server(reply.boot)
                    yield from access.exchange(pages, slots[part], read=False)
                finally:
                    still_writing = not pages
                    access.give_back(pages)
                checksums += self._tied(keys, chunks[part], rows)
        except Exception:
            if chunks and not still_writing:  # otherwise the server's quarantine must keep them
                self.finish(reply, checksums=checksums)
            raise
        if chunks:
            yield from self.finish_and_wait(reply, checksums=checksums)
        return len(chunks)

    def _pack(
        self,
        saving: Saving,
        access: Access,
        tables: list[Table],
        chunks: list[int],
        pages: list[int],
    ) -> Work[list[list[int]]]:
        jobs: dict[Slice, Job] = {}
        deadline = monotonic() + self.config.pd_lease_sec
        try:
            for _, piece in self._by_band:

                def may_go(band: int = piece.layer_group) -> bool:
                    return band < len(saving.marks) or saving.called_off or monotonic() > deadline

                if not may_go():
                    yield Until(may_go)
                with self._launching:
                    if saving.called_off:
                        raise Cancelled("the save was called off")
                    if piece.layer_group >= len(saving.marks):
                        raise DeadlineExceeded("the layers of a save were never computed")
                    self._packs.wait_event(saving.marks[piece.layer_group])
                    jobs[piece] = self._packs.pack(
                        *self._copy(piece, access, tables, chunks, pages)
                    )
        except Exception:
            yield from _finished(list(jobs.values()))
            raise
        yield from _finished(list(jobs.values()))
        return [jobs[piece].checksums() for piece in self._slices]

    def _load(
        self,
        loading: Loading,
        shard: str,
        keys: bytes,
        tables: list[Table],
        start: int,
        end: int,
        mark: object | None,
    ) -> Work[int]:
        chunks = list(range(start // self.layout.chunk_tokens, self.layout.chunks(end)))
        if start >= end:
            return start
        reply = yield wire.CacheLookup(*self.names(), [shard], keys, chunks[0], locate=True)
        corrupt: list[int] = []
        try:
            if reply.count < len(chunks):
                raise PeerLost("the cache no longer holds these chunks")
            access = yield from self._access(reply.boot)
            self._unpacks.wait_event(mark)
            for part in batches(len(chunks), self._batch_chunks(access)):
                pages = yield from access.borrow(reply.slots[part], saving=False)
                jobs: dict[int, Job] = {}
                try:
                    self._check_server(reply.boot)
                    yield from access.exchange(pages, reply.slots[part], read=True)
                    # On the host each launch is the copy itself, so bands are verified in between.
                    ahead, order = self._engine.device.type != "cpu", self._by_band
                    for step, (number, piece) in enumerate(order):
                        for later, other in order[step : None if ahead else step + 1]:
                            if later not in jobs:
                                copy = self._copy(other, access, tables, chunks[part], pages)
                                jobs[later] = self._unpacks.unpack(*copy, start)
                        expected = self._untied(keys, chunks[part], number, reply.checksums[part])
                        yield from _finished([jobs[number]])
                        if (found := jobs[number].checksums()) != expected:
                            rows = zip(chunks[part], found, expected, strict=True)
                            bad = [index for index, ours, theirs in rows if ours != theirs]
                            corrupt += [index - chunks[0] for index in bad]
                            raise ChecksumError(f"chunks {bad} changed after they were saved")
                        ends_band = (
                            step + 1 == len(order)
                            or order[step + 1][1].layer_group > piece.layer_group
                        )
                        if ends_band and part.stop >= len(chunks):
                            self.resolve(loading.bands[piece.layer_group], None)
                except Exception:
                    yield from _finished(list(jobs.values()))
                    raise
                finally:
                    access.give_back(pages)
        finally:
            if reply.count:
                self.finish(reply, corrupt=corrupt)
        return end

    def _end_bands(self, loading: Future[int]) -> None:
        assert isinstance(loading, Loading)
        for band in loading.bands:
            self.resolve(band, loading.exception())

    def _batch_chunks(self, access: Access) -> int:
        on_host = self._engine.device.type == "cpu"
        most = max(1, _HOST_BATCH_BYTES // self._slot_bytes) if on_host else wire.MAX_KEYS
        return min(most, access.most_pages)

    def _copy(
        self,
        piece: Slice,
        access: Access,
        tables: list[Table],
        chunks: list[int],
        pages: list[int],
    ) -> tuple[PagedKV, Pool, Region, Table, list[int], list[int], int]:
        group, end = piece.target.group, (chunks[-1] + 1) * self.layout.chunk_tokens
        kv = self._engine.groups[group]
        return kv, access.pool, region(piece, piece.target), tables[group], chunks, pages, end

    def _tie(self, keys: bytes, index: int, number: int, checksum: int) -> int:
        key = keys[index * KEY_BYTES : (index + 1) * KEY_BYTES].hex()
        return tie(checksum, key, self._slices[number].target.offset)

    def _tied(self, keys: bytes, chunks: list[int], rows: list[list[int]]) -> list[bytes]:
        return [
            self._sums.pack(*(self._tie(keys, index, n, row[i]) for n, row in enumerate(rows)))
            for i, index in enumerate(chunks)
        ]

    def _untied(
        self, keys: bytes, chunks: list[int], number: int, stored: list[bytes]
    ) -> list[int | None]:
        """What unpacking one slice of each chunk must give. A second tie undoes the first."""
        return [
            self._tie(keys, index, number, self._sums.unpack(sums)[number])
            if len(sums) == self._sums.size
            else None
            for index, sums in zip(chunks, stored, strict=True)
        ]


def _finished(jobs: list[Job]) -> Work[None]:
    if jobs and not jobs[-1].done():
        yield Until(jobs[-1].done, jobs[-1])
