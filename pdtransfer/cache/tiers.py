"""What is in RAM and on the drives, and the moves between them. No I/O happens here.

RAM is a ledger, like a receiver's pool. The drives are a tier behind it. Each drops what was used
longest ago. A prefix is always touched from its tail to its head, so the tail, which is useless
without the head, leaves first.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from itertools import chain
from typing import Any

from pdtransfer.cache.catalog import Catalog
from pdtransfer.cache.drives import REST_S, Drive, File, ReadFile, UpdateFiles
from pdtransfer.cache.entry import Name
from pdtransfer.cache.messages import TierStats
from pdtransfer.cache.shards import SHARD_BYTES
from pdtransfer.core.eviction import LeastRecentlyUsed
from pdtransfer.core.ledger import Chunk, Ledger
from pdtransfer.core.states import PageState

_STAMP_EVERY_S = 1.0


class Tiers:
    def __init__(self, ram_bytes: int, drive_bytes: Mapping[str, int]) -> None:
        """`drive_bytes` has each drive's size, by its folder."""
        self._order = LeastRecentlyUsed(ram_bytes)
        self.arena, self.catalog = self._order.arena, Catalog()
        self.ram = Ledger(self._order, on_evict=self._evicted)
        self.ram_stats, self.disk_stats = TierStats(ram_bytes), TierStats(sum(drive_bytes.values()))
        self.drives = [Drive(n, *x, self.disk_stats) for n, x in enumerate(drive_bytes.items())]
        # Pages that are filling: from a client, and from any other tier or shard.
        self.saving: dict[Name, Chunk] = {}
        self.reading: dict[Name, Chunk] = {}
        self.resharded: set[Name] = set()  # these can be built again, so they are stored nowhere
        self.is_lagging = False  # a claim has waited in vain for room, and no write has ended since
        self.out: list[Any] = []

    def __contains__(self, name: Name) -> bool:
        return name in self.ram.chunks or self.drive_of(name) is not None

    def drive_of(self, name: Name) -> Drive | None:
        for drive in self.drives:
            if name in drive.files:
                return drive
        return None

    def is_unwritten(self, name: Name) -> bool:
        return any(name in drive.unwritten for drive in self.drives)

    def chunks_by_model(self) -> dict[str, int]:
        """Count this host's chunks. Those of a shard that nobody has described count under ""."""
        only_in_ram = [x.key for x in self.originals(self.ram.chunks) if not self.drive_of(x.key)]
        names = chain(only_in_ram, *(drive.files for drive in self.drives))
        by_model: Counter[str] = Counter()
        for shard, count in Counter(name[:SHARD_BYTES] for name in names).items():
            model = self.catalog.shard(shard).model if self.catalog.family(shard) else ""
            by_model[model] += count
        return dict(by_model)

    def reserve(self, name: Name, nbytes: int, keep: Container[Name] = ()) -> Chunk | None:
        """A page to fill, which costs none of the chunks in `keep`."""
        chunk = Chunk(name, nbytes)
        return chunk if self.ram.reserve([chunk], keep) else None

    def begin_reading(self, chunk: Chunk) -> None:
        """One page fills for a name. A save may wait for its engine, so it is the one to yield."""
        if saved := self.saving.get(chunk.key):
            self.end_filling(saved, None)
        self.reading[chunk.key] = chunk

    def end_filling(self, chunk: Chunk, checksums: bytes | None) -> None:
        """Without checksums its bytes never came. Its pins stay either way."""
        for filling in (self.saving, self.reading):
            if filling.get(chunk.key) is chunk:
                del filling[chunk.key]
        if checksums is None:
            self.ram.forget(chunk)
        else:
            chunk.checksums = checksums
            self.ram.commit(chunk)

    def touch(self, prefix: list[Name], stamp: int) -> None:
        for chunk in filter(None, map(self.ram.chunks.get, reversed(prefix))):
            self._order.touch(chunk)
        for drive in self.drives:
            for file in filter(None, map(drive.files.get, reversed(prefix))):
                drive.files.move_to_end(file.name)
                file.stamp = stamp = stamp + 1
                drive.to_stamp[file] = None

    def drop(self, name: Name) -> None:
        """Forget a chunk on this host, even one that is still arriving."""
        arriving = self.saving.pop(name, None), self.reading.pop(name, None)
        for chunk in filter(None, (*arriving, self.ram.chunks.get(name))):
            self.ram.forget(chunk)
        self.resharded.discard(name)
        for drive in self.drives:
            drive.remove(name)

    def drop_shards(self, shards: tuple[bytes, ...]) -> None:
        """Every name begins with the empty id."""
        names = {*self.ram.chunks, *self.saving, *self.reading}.union(
            *(x.files for x in self.drives)
        )
        for name in sorted(name for name in names if name.startswith(shards)):
            self.drop(name)

    def originals(self, names: Iterable[Name]) -> list[Chunk]:
        """Those of them in RAM that are worth storing."""
        return [x for x in map(self.ram.chunks.get, names) if x and x.key not in self.resharded]

    def _evicted(self, chunk: Chunk) -> None:
        self.ram_stats.evicted_chunks += 1
        self.resharded.discard(chunk.key)
        for drive in self.drives:
            if chunk.key in drive.unwritten:
                drive.remove(chunk.key)

    # ---- the drives

    def write_behind(self, names: list[Name], now: float) -> None:
        """Have those written that are only in RAM. They go to one drive, so that the loss of
        another does not break their prefix. Touch them, and then `trim`."""
        drives = [x for x in self.drives if x.capacity_bytes and now >= x.rest_until]
        chunks = [x for x in self.originals(names) if not self.drive_of(x.key)] if drives else []
        if chunks:
            nbytes = sum(chunk.page_bytes for chunk in chunks)
            drive = min(drives, key=lambda drive: drive.rank(nbytes, now))
            for chunk in chunks:
                drive.unwritten[chunk.key] = file = File(chunk.key, chunk.page_bytes)
                drive.add(file)

    def trim(self) -> None:
        for drive in self.drives:
            drive.trim()

    def read(self, drive: Drive, chunk: Chunk) -> None:
        self.begin_reading(chunk)
        done = functools.partial(self._was_read, drive, chunk)
        self.out.append(ReadFile(drive.number, chunk, self.catalog.label(chunk), done))

    def update_files(self, now: float) -> None:
        for drive in [x for x in self.drives if not (x.is_updating or x.is_quiet)]:
            write, stamp = [], []
            for file in drive.next_writes():
                self.ram.pin(chunk := self.ram.chunks[file.name])
                write.append((file, chunk, self.catalog.label(chunk)))
            if now >= drive.stamp_at and drive.to_stamp:
                stamp, drive.stamp_at = list(drive.to_stamp), now + _STAMP_EVERY_S
                drive.to_stamp.clear()
            if write or stamp or drive.to_delete:
                done = functools.partial(self._updated, drive, [x[:2] for x in write])
                self.out.append(UpdateFiles(drive.number, drive.to_delete, write, stamp, done))
                drive.updating_since, drive.to_delete = now, []

    def _was_read(self, drive: Drive, chunk: Chunk, checksums: bytes | None, now: float) -> None:
        if checksums is None and chunk.state is PageState.FILLING:
            self.disk_stats.errors += chunk.key in drive.files
            self.drop(chunk.key)
        self.end_filling(chunk, checksums)
        self.ram.unpin(chunk)

    def _updated(
        self,
        drive: Drive,
        write: list[tuple[File, Chunk]],
        result: tuple[int, list[Name]],
        now: float,
    ) -> None:
        written, undeleted = result
        drive.updates, drive.updating_since, self.is_lagging = (
            drive.updates + 1,
            float("inf"),
            False,
        )
        drive.undeleted.update(name for name in undeleted if name not in drive.files)
        self.disk_stats.stored_chunks += written
        self.disk_stats.errors += bool(undeleted) or written < len(write)
        for file, _ in write[:written]:
            if drive.unwritten.get(file.name) is file:
                del drive.unwritten[file.name]
        if written < len(write):
            drive.rest_until, names = now + REST_S, list(drive.unwritten)
            for name in names:
                drive.remove(name)
            self.write_behind(names, now)
            self.touch(names, max(file.stamp for file, _ in write))
            self.trim()
        for _, chunk in write:
            self.ram.unpin(chunk)
