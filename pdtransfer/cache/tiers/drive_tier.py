"""The SSD tier: which files to read, write and delete, and on which drive. No I/O happens here.

A file is deleted for three reasons only: eviction, proof that it is damaged, or a clear.
"""

from __future__ import annotations

import functools
from math import inf

from pdtransfer.cache.format.entry import Flaw, Name
from pdtransfer.cache.tiers.drives import Drive, File, FileWrite, ReadFile, Updated, UpdateFiles
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.states import PageState

_STAMP_EVERY_S = 1.0


class DriveTier:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._drives = tiers.drives
        self._stats = tiers.disk_stats
        self._is_closing = False

    def get(self, drive: Drive, chunk: Chunk) -> None:
        """Fill a chunk's page from its file."""
        self._tiers.begin_reading(chunk)
        read = ReadFile(
            drive=drive.number,
            chunk=chunk,
            label=self._tiers.catalog.label(chunk, drive.cleared),
            done=functools.partial(self._was_read, drive, chunk),
        )
        self._tiers.out.append(read)

    def put_behind(self, names: list[Name], now: float) -> None:
        """Have those chunks written that are only in RAM, or whose file cannot be read.

        They go to one drive, so that the loss of another does not break their prefix. The caller
        then touches them, and calls `trim`.
        """
        writable = [drive for drive in self._drives if drive.takes_writes]
        if not writable:
            return
        drive = min(writable, key=lambda drive: drive.rank(now))
        for chunk in self._tiers.originals(names):
            file = File(name=chunk.key, nbytes=chunk.page_bytes)
            if former := self._tiers.drive_of(file.name):
                if former.files[file.name].flaw is not Flaw.UNREAD:
                    continue
                file.replaces = former, former.files[file.name]
                former.forget(file.name)
            drive.unwritten[file.name] = file
            drive.add(file)

    def trim(self) -> None:
        """Evict the oldest files of all drives, until they fit their one size."""
        while in_use := [drive for drive in self._drives if drive.files]:
            # The capacity has allowed for one folder.
            folders_bytes = (len(in_use) - 1) * self._tiers.folder_bytes
            files_bytes = sum(drive.used_bytes for drive in in_use)
            if folders_bytes + files_bytes <= self._stats.capacity_bytes:
                return
            min(in_use, key=lambda drive: drive.oldest.stamp).evict()

    def advance(self, now: float) -> None:
        """Begin an update of each drive that has work, and no update under way."""
        for drive in self._drives:
            if not (drive.is_updating or drive.is_quiet):
                self._update(drive, now)

    def close(self) -> None:
        """Stamp the files from now on without waiting for more."""
        self._is_closing = True

    def _was_read(self, drive: Drive, chunk: Chunk, result: bytes | Flaw, now: float) -> None:
        checksums = result if isinstance(result, bytes) else None
        flaw = result if isinstance(result, Flaw) else None
        file = drive.files.get(chunk.key)
        if file and chunk.state is PageState.FILLING:
            file.flaw = flaw
            if flaw not in (None, Flaw.CLEARED):
                self._stats.errors += 1
            if self._is_reason_to_delete(flaw):
                drive.remove(file.name)
            elif flaw is Flaw.GONE:
                drive.forget(file.name)
        self._tiers.end_reading(chunk, checksums)
        self._tiers.ram.unpin(chunk)

    def _is_reason_to_delete(self, flaw: Flaw | None) -> bool:
        """A read that merely fails proves nothing about its file."""
        return flaw in (Flaw.DAMAGED, Flaw.CLEARED)

    def _update(self, drive: Drive, now: float) -> None:
        tiers = self._tiers
        writes = []
        for file in drive.next_writes():
            chunk = tiers.ram.chunks[file.name]
            tiers.ram.pin(chunk)
            label = tiers.catalog.label(chunk, drive.cleared)
            writes.append(FileWrite(file=file, chunk=chunk, label=label))
        stamps = []
        if drive.to_stamp and (now >= drive.stamp_at or self._is_closing):
            stamps = list(drive.to_stamp)
            drive.to_stamp.clear()
            drive.stamp_at = now + _STAMP_EVERY_S
        if not (writes or stamps or drive.has_clear_to_do):
            return
        record = tiers.epochs.record_of(drive) if drive.needs_record else None
        update = UpdateFiles(
            drive=drive.number,
            delete=drive.to_delete,
            record=record,
            write=writes,
            stamp=stamps,
            done=functools.partial(self._was_updated, drive, record is not None, writes),
        )
        tiers.out.append(update)
        drive.updating_since = now
        drive.to_delete = []
        drive.needs_record = False

    def _was_updated(
        self, drive: Drive, had_record: bool, writes: list[FileWrite], result: Updated, now: float
    ) -> None:
        drive.updates += 1
        drive.updating_since = inf
        self._tiers.is_lagging = False
        drive.undeleted.update(name for name in result.undeleted if name not in drive.files)
        self._stats.stored_chunks += result.written
        if result.undeleted:
            self._stats.errors += 1
        if result.is_recorded:
            self._tiers.epochs.was_recorded(drive)
        for write in writes[: result.written]:
            drive.was_written(write.file, now)
        failed = [write.file for write in writes[result.written :]]
        lacks_record = had_record and not result.is_recorded
        if lacks_record:
            drive.needs_record = True
        if (failed or lacks_record) and not self._make_room(drive, failed, result.free_bytes, now):
            self._write_elsewhere(drive, now)
        for write in writes:
            self._tiers.ram.unpin(write.chunk)

    def _make_room(
        self, drive: Drive, failed: list[File], free_bytes: int | None, now: float
    ) -> bool:
        """Evict from a full file system, unless another drive can take the files. Return whether
        the writes should be tried again here."""
        if free_bytes is None:
            return False
        drive.was_full(now)
        for other in self._drives:
            if other.takes_writes and not (other.is_full(now) or other.is_hung(now)):
                return False
        return drive.make_room(failed, free_bytes, now)

    def _write_elsewhere(self, drive: Drive, now: float) -> None:
        self._stats.errors += 1
        drive.rest(now)
        names = list(drive.unwritten)
        stamp = max((file.stamp for file in drive.unwritten.values()), default=0)
        for name in names:
            drive.abandon(name)
        self.put_behind(names, now)
        self._tiers.touch(names, stamp)
        self.trim()
