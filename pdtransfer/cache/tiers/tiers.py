"""What is in RAM and on the drives, and the moves between them. No I/O happens here.

RAM is a ledger, like a receiver's pool. The drives are a tier behind it. Each drops what was used
longest ago. A prefix is always touched from its tail to its head, so the tail, which is useless
without the head, leaves first.

A file is deleted for three reasons only: eviction, proof that it is damaged, or a clear.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from itertools import chain
from math import inf
from typing import Any

from pdtransfer.cache.format.entry import Flaw, Name
from pdtransfer.cache.format.messages import TierStats
from pdtransfer.cache.format.shards import SHARD_BYTES
from pdtransfer.cache.tiers.catalog import Catalog
from pdtransfer.cache.tiers.drives import (
    Drive,
    File,
    ReadFile,
    Updated,
    UpdateFiles,
)
from pdtransfer.cache.tiers.epochs import Epochs
from pdtransfer.core.eviction import LeastRecentlyUsed
from pdtransfer.core.ledger import Chunk, Ledger
from pdtransfer.core.states import PageState

DropShards = Callable[[tuple[bytes, ...], Collection[Drive]], None]

_STAMP_EVERY_S = 1.0


class Tiers:
    def __init__(
        self,
        ram_bytes: int,
        folders: Sequence[str],
        disk_bytes: int,
        *,
        folder_bytes: int = 0,
        fleet: str | None = None,
        started: int = 0,
    ) -> None:
        """`disk_bytes` is the size of all drives together, of which each that is in use takes
        `folder_bytes` for itself. `Epochs` explains the last two."""
        self._folder_bytes = folder_bytes
        self._order = LeastRecentlyUsed(ram_bytes)
        self.arena = self._order.arena
        self.catalog = Catalog()
        self.ram = Ledger(self._order, on_evict=self._evicted)
        self.ram_stats = TierStats(capacity_bytes=ram_bytes)
        self.disk_stats = TierStats(capacity_bytes=max(disk_bytes - folder_bytes, 0))
        self.drives = [Drive(n, folder, self.disk_stats) for n, folder in enumerate(folders)]
        self.epochs = Epochs(self.drives, self.catalog, fleet, started)
        # Pages that are filling: from a client, and from any other tier or shard.
        self.saving: dict[Name, Chunk] = {}
        self.reading: dict[Name, Chunk] = {}
        self.resharded: set[Name] = set()  # these can be built again, so they are stored nowhere
        # These failed their checksums in RAM, and may have been stored with the damage.
        self.doubted: set[Name] = set()
        self.to_verify: list[Chunk] = []  # They are doubted, have been read again, and have a pin.
        self.is_lagging = False  # a claim has waited in vain for room, and no write has ended since
        self.is_closing = False
        self.out: list[Any] = []

    def __contains__(self, name: Name) -> bool:
        return name in self.ram.chunks or self.drive_of(name) is not None

    def drive_of(self, name: Name) -> Drive | None:
        for drive in self.drives:
            if name in drive.files:
                return drive
        return None

    def file_of(self, name: Name) -> File | None:
        drive = self.drive_of(name)
        return drive.files[name] if drive else None

    def has_readable_file(self, name: Name) -> bool:
        file = self.file_of(name)
        return file is not None and file.flaw is None

    def is_unwritten(self, name: Name) -> bool:
        return any(name in drive.unwritten for drive in self.drives)

    def chunks_by_model(self) -> dict[str, int]:
        """Count this host's chunks. Those of a shard that nobody has described count under ""."""
        only_in_ram = [x for x in self.ram.chunks if not (x in self.resharded or self.drive_of(x))]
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

    def end_reading(self, chunk: Chunk, checksums: bytes | None) -> None:
        """Like `end_filling`, except that a doubted chunk goes on filling until it is verified."""
        if checksums is None or chunk.key not in self.doubted:
            return self.end_filling(chunk, checksums)
        chunk.checksums = checksums
        self.ram.pin(chunk)
        self.to_verify.append(chunk)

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
        """Forget a chunk in RAM, even one that is still arriving or waits to be written."""
        arriving = self.saving.pop(name, None), self.reading.pop(name, None)
        for chunk in filter(None, (*arriving, self.ram.chunks.get(name))):
            self.ram.forget(chunk)
        self._left_ram(name)

    def drop_shards(self, shards: tuple[bytes, ...], drives: Collection[Drive]) -> None:
        """Drop their chunks from RAM and from those drives."""
        for name in sorted({*self.ram.chunks, *self.saving, *self.reading}):
            if name.startswith(shards):
                self.drop(name)
        for drive in drives:
            for name in [name for name in drive.files if name.startswith(shards)]:
                drive.remove(name)

    def originals(self, names: Iterable[Name]) -> list[Chunk]:
        """Those of them in RAM that are worth storing, and may be stored."""
        catalog = self.catalog
        return [
            chunk
            for chunk in filter(None, map(self.ram.chunks.get, names))
            if not (chunk.key in self.resharded or catalog.is_ram_only(catalog.scope(chunk.key)))
        ]

    def _evicted(self, chunk: Chunk) -> None:
        self.ram_stats.evicted_chunks += 1
        self._left_ram(chunk.key)

    def _left_ram(self, name: Name) -> None:
        self.resharded.discard(name)
        for drive in self.drives:
            if name in drive.unwritten:
                drive.abandon(name)

    # ---- the drives

    def write_behind(self, names: list[Name], now: float) -> None:
        """Have those written that are only in RAM, or whose file cannot be read. They go to one
        drive, so that the loss of another does not break their prefix. Touch them, then `trim`."""
        if not (drives := [each for each in self.drives if each.takes_writes]):
            return
        drive = min(drives, key=lambda drive: drive.rank(now))
        for chunk in self.originals(names):
            file = File(chunk.key, chunk.page_bytes)
            if former := self.drive_of(file.name):
                if former.files[file.name].flaw is not Flaw.UNREAD:
                    continue
                file.replaces = former, former.files[file.name]
                former.forget(file.name)
            drive.unwritten[file.name] = file
            drive.add(file)

    def trim(self) -> None:
        """Evict the oldest files of all drives, until they fit their one size."""
        while in_use := [drive for drive in self.drives if drive.files]:
            # The capacity has allowed for one folder.
            folders_bytes = (len(in_use) - 1) * self._folder_bytes
            if folders_bytes + sum(x.used_bytes for x in in_use) <= self.disk_stats.capacity_bytes:
                return
            min(in_use, key=lambda drive: drive.oldest.stamp).evict()

    def read(self, drive: Drive, chunk: Chunk) -> None:
        self.begin_reading(chunk)
        done = functools.partial(self._was_read, drive, chunk)
        label = self.catalog.label(chunk, drive.cleared)
        self.out.append(ReadFile(drive=drive.number, chunk=chunk, label=label, done=done))

    def update_files(self, now: float) -> None:
        for drive in [x for x in self.drives if not (x.is_updating or x.is_quiet)]:
            write = []
            stamp = []
            for file in drive.next_writes():
                self.ram.pin(chunk := self.ram.chunks[file.name])
                write.append((file, chunk, self.catalog.label(chunk, drive.cleared)))
            if drive.to_stamp and (now >= drive.stamp_at or self.is_closing):
                stamp = list(drive.to_stamp)
                drive.stamp_at = now + _STAMP_EVERY_S
                drive.to_stamp.clear()
            if write or stamp or drive.has_clear_to_do:
                record = self.epochs.record_of(drive) if drive.needs_record else None
                done = functools.partial(self._updated, drive, bool(record), [x[:2] for x in write])
                self.out.append(
                    UpdateFiles(
                        drive=drive.number,
                        delete=drive.to_delete,
                        record=record,
                        write=write,
                        stamp=stamp,
                        done=done,
                    )
                )
                drive.updating_since = now
                drive.to_delete = []
                drive.needs_record = False

    def _was_read(self, drive: Drive, chunk: Chunk, result: bytes | Flaw, now: float) -> None:
        file = drive.files.get(chunk.key)
        if file and chunk.state is PageState.FILLING:
            file.flaw = None if isinstance(result, bytes) else result
            self.disk_stats.errors += file.flaw not in (None, Flaw.CLEARED)
            if file.flaw in (Flaw.DAMAGED, Flaw.CLEARED):
                drive.remove(file.name)
            elif file.flaw is Flaw.GONE:
                drive.forget(file.name)
        self.end_reading(chunk, result if isinstance(result, bytes) else None)
        self.ram.unpin(chunk)

    def _updated(
        self,
        drive: Drive,
        had_record: bool,
        write: list[tuple[File, Chunk]],
        result: Updated,
        now: float,
    ) -> None:
        drive.updates += 1
        drive.updating_since = inf
        self.is_lagging = False
        drive.undeleted.update(name for name in result.undeleted if name not in drive.files)
        self.disk_stats.stored_chunks += result.written
        self.disk_stats.errors += bool(result.undeleted)
        if result.is_recorded:
            self.epochs.was_recorded(drive)
        for file, _ in write[: result.written]:
            drive.was_written(file, now)
        failed = [file for file, _ in write[result.written :]]
        lacks_record = had_record and not result.is_recorded
        drive.needs_record |= lacks_record
        if (failed or lacks_record) and not self._make_room(drive, failed, result.free_bytes, now):
            self._write_elsewhere(drive, now)
        for _, chunk in write:
            self.ram.unpin(chunk)

    def _make_room(
        self, drive: Drive, failed: list[File], free_bytes: int | None, now: float
    ) -> bool:
        """Evict from a full file system, unless another drive can take the files."""
        if free_bytes is None:
            return False
        drive.was_full(now)
        if any(x.takes_writes and not (x.is_full(now) or x.is_hung(now)) for x in self.drives):
            return False
        return drive.make_room(failed, free_bytes, now)

    def _write_elsewhere(self, drive: Drive, now: float) -> None:
        self.disk_stats.errors += 1
        drive.rest(now)
        names = list(drive.unwritten)
        stamp = max((file.stamp for file in drive.unwritten.values()), default=0)
        for name in names:
            drive.abandon(name)
        self.write_behind(names, now)
        self.touch(names, stamp)
        self.trim()
