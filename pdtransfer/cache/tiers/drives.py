"""The files that each drive should hold, and what it has yet to do to get there. No I/O."""

from __future__ import annotations

import os
from collections import OrderedDict
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from pdtransfer.cache.format.entry import HEADER_BYTES, Flaw, Label, Name
from pdtransfer.cache.format.messages import TierStats
from pdtransfer.cache.format.record import Cleared, Membership, Record
from pdtransfer.core.actions import Done
from pdtransfer.core.ledger import Chunk

# Besides its payload, a file costs the disk a header and a place in its folder.
DISK_OVERHEAD_BYTES = HEADER_BYTES + 256
# A drive rests so long after a failed write. An update that takes longer looks like a hang.
REST_S = 5.0

_WRITE_AT_ONCE_BYTES = 256 << 20
_WRITE_AT_ONCE = 64
# A drive counts as full for so long after a write has found it so.
_FULL_FOR_S = 60.0
# A file system may refuse a write while it shows so much to spare.
_RESERVED_BYTES = 64 << 20


@dataclass(eq=False, slots=True)
class File:
    name: Name
    nbytes: int
    # The stamp is the time of the file's last use, which orders the drive again after a restart.
    stamp: int = 0
    # The flaw says why the file's last read gave no chunk.
    flaw: Flaw | None = None
    # That file could not be read. It stays on its drive until this one has been written.
    replaces: tuple[Drive, File] | None = None
    # The fleet may have cleared the file while its drive was not in use.
    may_be_cleared: bool = False


class Stock(NamedTuple):
    """What a drive holds when it is opened."""

    # The least recently used file comes first.
    files: list[File]
    damaged: list[Name]
    # These are the labels of some of the files.
    labels: list[Label]
    record: Record
    # Both copies of the record could be read, and are the same.
    are_copies_alike: bool


class OpenDrive(NamedTuple):
    """Look at a drive that has failed. The result is True if its folder is the one that is open,
    a `Stock` if it was opened anew, and False if it cannot be."""

    drive: int
    done: Done


class ReadFile(NamedTuple):
    """Read a chunk's file into its page. The result is its checksums, or a `Flaw`."""

    drive: int
    chunk: Chunk
    label: Label
    done: Done


class FileWrite(NamedTuple):
    file: File
    chunk: Chunk
    label: Label


class UpdateFiles(NamedTuple):
    """Delete, record, write and stamp, in that order. Nothing is written unless the record is, so
    no entry is ahead of it. One runs at a time on each drive. The result is an `Updated`."""

    drive: int
    delete: list[Name]
    record: Record | None
    write: list[FileWrite]
    stamp: list[File]
    done: Done


class Updated(NamedTuple):
    undeleted: list[Name]
    is_recorded: bool
    # So many of the first writes succeeded.
    written: int
    # If a write found no room, the file system has so much free.
    free_bytes: int | None = None


class Drive:
    def __init__(self, number: int, folder: str, stats: TierStats) -> None:
        """`stats` are those of all drives."""
        self.number = number
        self.folder = folder
        self.path = os.fsencode(os.path.abspath(folder))
        self._stats = stats
        self.used_bytes = 0
        self.files: OrderedDict[Name, File] = OrderedDict()
        # These files are so far only in RAM.
        self.unwritten: dict[Name, File] = {}
        self.to_delete: list[Name] = []
        # These files could not be deleted, so a restart would find them again.
        self.undeleted: set[Name] = set()
        self.to_stamp: dict[File, None] = {}
        self.cleared: Cleared = {}
        self.membership: Membership | None = None
        self.needs_record = False
        # The drive's folder cannot be opened.
        self.is_away = False
        # After a failure the drive rests until this time, and is then looked at.
        self.check_at = inf
        # So many updates have ended.
        self.updates = 0
        self.updating_since = inf
        self.stamp_at = 0.0
        self._full_since = inf
        self._full_until = -inf
        self._free_before_eviction = -1

    @property
    def is_updating(self) -> bool:
        return self.updating_since < inf

    @property
    def takes_writes(self) -> bool:
        return self.check_at == inf

    @property
    def has_clear_to_do(self) -> bool:
        return bool(self.to_delete) or (self.needs_record and self.takes_writes)

    @property
    def is_quiet(self) -> bool:
        has_work = self.is_updating or self.unwritten or self.has_clear_to_do or self.to_stamp
        return self.is_away or not has_work

    @property
    def oldest(self) -> File:
        return next(iter(self.files.values()))

    def is_hung(self, now: float) -> bool:
        return now >= self.updating_since + REST_S

    def is_full(self, now: float) -> bool:
        return now < self._full_until

    def rank(self, now: float) -> tuple[bool, bool, int]:
        """Rank the drive for the next files, which go to the lowest. That is the emptiest, or else
        the full one with the oldest file. A drive that hangs comes last."""
        if self.is_full(now) and self.files:
            return self.is_hung(now), True, self.oldest.stamp
        return self.is_hung(now), self.is_full(now), self.used_bytes

    def rest(self, now: float) -> None:
        self.check_at = now + REST_S

    def restock(self, files: list[File]) -> None:
        """Start again from what its folder holds."""
        self.used_bytes = 0
        self.files.clear()
        self.to_delete.clear()
        self.undeleted.clear()
        self.to_stamp.clear()
        for file in files:
            self.add(file)

    def add(self, file: File) -> None:
        self.files[file.name] = file
        self.undeleted.discard(file.name)
        self.used_bytes += file.nbytes + DISK_OVERHEAD_BYTES

    def forget(self, name: Name) -> File | None:
        """Take a file off the books, and leave it on the drive."""
        if file := self.files.pop(name, None):
            self.used_bytes -= file.nbytes + DISK_OVERHEAD_BYTES
            self.to_stamp.pop(file, None)
            self.unwritten.pop(name, None)
        return file

    def remove(self, name: Name) -> None:
        if file := self.forget(name):
            self.to_delete.append(name)
            self._remove_replaced(file)

    def abandon(self, name: Name) -> None:
        """Give up an unwritten file. One that it was to replace counts again."""
        replaces = self.unwritten[name].replaces
        if replaces is None:
            self.remove(name)
            return
        drive, file = replaces
        self.forget(name)
        if drive is not self:
            # The write of the new file may be under way.
            self.to_delete.append(name)
        if not drive.is_away and name not in drive.files:
            drive.add(file)

    def evict(self) -> File:
        file = self.oldest
        self._stats.evicted_chunks += 1
        self.remove(file.name)
        return file

    def next_writes(self) -> list[File]:
        files: list[File] = []
        nbytes = 0
        for file in self.unwritten.values():
            if nbytes >= _WRITE_AT_ONCE_BYTES or len(files) >= _WRITE_AT_ONCE:
                break
            files.append(file)
            nbytes += file.nbytes
            self.to_stamp.pop(file, None)
        return files

    def was_written(self, file: File, now: float) -> None:
        self._free_before_eviction = -1
        if not self.is_full(now):
            self._full_since = inf
        if self.unwritten.get(file.name) is file:
            del self.unwritten[file.name]
            self._remove_replaced(file)

    def was_full(self, now: float) -> None:
        self._full_since = min(self._full_since, now)
        self._full_until = now + _FULL_FOR_S

    def make_room(self, failed: list[File], free_bytes: int, now: float) -> bool:
        """Evict as much as these writes lack, and return whether they should be tried again.

        A file system that is full for a moment costs nothing. Nor does eviction go on while it
        frees nothing, as when another program takes each byte that comes free.
        """
        lacking = sum(file.nbytes + HEADER_BYTES for file in failed) - free_bytes
        is_lasting = now >= self._full_since + REST_S
        is_of_use = free_bytes > self._free_before_eviction and lacking > -_RESERVED_BYTES
        has_written_files = len(self.files) > len(self.unwritten)
        if not (failed and is_lasting and is_of_use and has_written_files):
            return False
        self._free_before_eviction = free_bytes
        lacking = max(lacking, 1)
        while lacking > 0 and self.files:
            lacking -= self.evict().nbytes + HEADER_BYTES
        return True

    def _remove_replaced(self, file: File) -> None:
        """Delete the file that this one replaces, if that is on another drive. On the same drive
        the two have one name, so a write or a deletion has taken both."""
        if file.replaces:
            drive, _ = file.replaces
            if drive is not self:
                drive.to_delete.append(file.name)
        file.replaces = None
