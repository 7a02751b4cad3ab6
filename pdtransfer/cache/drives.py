"""The files that each drive should hold, and what it has yet to do to get there. No I/O."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from pdtransfer.cache.entry import HEADER_BYTES, Label, Name
from pdtransfer.cache.messages import TierStats
from pdtransfer.core.actions import Done
from pdtransfer.core.ledger import Chunk

# Besides its payload, a file costs the disk a header and a place in its folder.
DISK_OVERHEAD_BYTES = HEADER_BYTES + 256
REST_S = 5.0  # after a failed write; and an update that takes longer looks like a hang

_WRITE_AT_ONCE_BYTES, _WRITE_AT_ONCE = 256 << 20, 64


@dataclass(eq=False, slots=True)
class File:
    name: Name
    nbytes: int
    stamp: int = 0  # when it was last used, which orders the drive again after a restart


class ReadFile(NamedTuple):
    """Read a chunk's file into its page. The result is its checksums, or None if it is damaged."""

    drive: int
    chunk: Chunk
    label: Label
    done: Done


class UpdateFiles(NamedTuple):
    """Delete, then write, then stamp these files. One runs at a time on each drive. The result is
    how many of the first writes succeeded, and the names that could not be deleted."""

    drive: int
    delete: list[Name]
    write: list[tuple[File, Chunk, Label]]
    stamp: list[File]
    done: Done


class Drive:
    def __init__(self, number: int, folder: str, nbytes: int, stats: TierStats) -> None:
        """`stats` are those of all drives."""
        self.number, self.folder, self.capacity_bytes, self._stats = number, folder, nbytes, stats
        self.used_bytes = 0
        self.files: OrderedDict[Name, File] = OrderedDict()
        self.unwritten: dict[Name, File] = {}  # so far only in RAM
        self.to_delete: list[Name] = []
        self.undeleted: set[Name] = set()  # a restart would find these again
        self.to_stamp: dict[File, None] = {}
        self.updates = 0  # that have ended
        self.updating_since = inf
        self.rest_until = self.stamp_at = 0.0

    @property
    def is_updating(self) -> bool:
        return self.updating_since < inf

    @property
    def is_quiet(self) -> bool:
        return not (self.is_updating or self.unwritten or self.to_delete or self.to_stamp)

    def rank(self, nbytes: int, now: float) -> tuple[bool, bool, int]:
        """The least gets the next files: the emptiest, and then the one with the oldest file."""
        is_full = self.used_bytes + nbytes > self.capacity_bytes
        oldest = next((file.stamp for file in self.files.values()), 0)
        return now >= self.updating_since + REST_S, is_full, oldest if is_full else self.used_bytes

    def add(self, file: File) -> None:
        self.files[file.name] = file
        self.undeleted.discard(file.name)
        self.used_bytes += file.nbytes + DISK_OVERHEAD_BYTES

    def remove(self, name: Name) -> None:
        if file := self.files.pop(name, None):
            self.used_bytes -= file.nbytes + DISK_OVERHEAD_BYTES
            self.to_stamp.pop(file, None)
            self.unwritten.pop(name, None)
            self.to_delete.append(name)

    def trim(self) -> None:
        while self.used_bytes > self.capacity_bytes:
            self._stats.evicted_chunks += 1
            self.remove(next(iter(self.files)))

    def next_writes(self) -> list[File]:
        files, nbytes = list[File](), 0
        for file in self.unwritten.values():
            if nbytes >= _WRITE_AT_ONCE_BYTES or len(files) >= _WRITE_AT_ONCE:
                break
            files.append(file)
            nbytes += file.nbytes
            self.to_stamp.pop(file, None)
        return files
