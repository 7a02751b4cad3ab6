"""What is in RAM and what is on the disk. No I/O happens here.

RAM is a ledger, like a receiver's pool. The disk is a tier behind it. Each tier drops what was
used longest ago. A prefix is always touched from its tail to its head, so the tail, which is
useless without the head, leaves first.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass

from pdtransfer.cache.messages import ALIGNMENT, TierStats
from pdtransfer.core.eviction import LeastRecentlyUsed
from pdtransfer.core.ledger import Chunk, Ledger

# Besides its payload, a file costs the disk a header and a place in its folder.
DISK_OVERHEAD_BYTES = ALIGNMENT + 256

Name = bytes  # of a stored chunk: its shard's 16 bytes, and then its key's


@dataclass(eq=False, slots=True)
class File:
    name: Name
    nbytes: int
    stamp: int = 0  # when it was last used, which orders the disk again after a restart


class DiskTier:
    """The files that there should be, and what the disk has yet to do to get there."""

    def __init__(self, nbytes: int) -> None:
        self.stats = TierStats(nbytes)
        self.files: OrderedDict[Name, File] = OrderedDict()
        self.unwritten: dict[Name, File] = {}  # so far only in RAM
        self.to_delete: list[Name] = []
        self.to_stamp: dict[File, None] = {}

    def add(self, file: File) -> None:
        self.files[file.name] = file
        self.stats.used_bytes += file.nbytes + DISK_OVERHEAD_BYTES

    def remove(self, name: Name) -> None:
        if file := self.files.pop(name, None):
            self.stats.used_bytes -= file.nbytes + DISK_OVERHEAD_BYTES
            self.to_stamp.pop(file, None)
            self.unwritten.pop(name, None)
            self.to_delete.append(name)

    def trim(self) -> None:
        while self.stats.used_bytes > self.stats.capacity_bytes:
            self.stats.evicted_chunks += 1
            self.remove(next(iter(self.files)))


class Tiers:
    def __init__(self, ram_bytes: int, disk_bytes: int) -> None:
        self._order = LeastRecentlyUsed(ram_bytes)
        self.arena = self._order.arena
        self.ram = Ledger(self._order, on_evict=self._evicted)
        self.ram_stats, self.disk = TierStats(ram_bytes), DiskTier(disk_bytes)
        # Pages that are filling: from a client, and from the disk.
        self.saving: dict[Name, Chunk] = {}
        self.reading: dict[Name, Chunk] = {}

    def __contains__(self, name: Name) -> bool:
        return name in self.ram.chunks or name in self.disk.files

    def reserve(self, name: Name, nbytes: int, *, hurry: bool) -> Chunk | None:
        """A page to fill. Only in a hurry may that cost a chunk which is not yet on the disk."""
        chunk = Chunk(name, nbytes)
        return chunk if self.ram.reserve([chunk], () if hurry else self.disk.unwritten) else None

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

    def write_behind(self, names: list[Name]) -> None:
        """Have those written that are only in RAM."""
        for name in names:
            if (chunk := self.ram.chunks.get(name)) and name not in self.disk.files:
                self.disk.unwritten[name] = file = File(name, chunk.page_bytes)
                self.disk.add(file)

    def touch(self, prefix: list[Name], stamp: int) -> None:
        for chunk in filter(None, map(self.ram.chunks.get, reversed(prefix))):
            self._order.touch(chunk)
        for file in filter(None, map(self.disk.files.get, reversed(prefix))):
            self.disk.files.move_to_end(file.name)
            file.stamp = stamp = stamp + 1
            self.disk.to_stamp[file] = None

    def drop(self, name: Name) -> None:
        """Forget a chunk in both tiers, even one that is still arriving."""
        arriving = self.saving.pop(name, None), self.reading.pop(name, None)
        for chunk in filter(None, (*arriving, self.ram.chunks.get(name))):
            self.ram.forget(chunk)
        self.disk.remove(name)

    def names(self) -> set[Name]:
        return {*self.ram.chunks, *self.disk.files, *self.saving, *self.reading}

    def _evicted(self, chunk: Chunk) -> None:
        self.ram_stats.evicted_chunks += 1
        if chunk.key in self.disk.unwritten:
            self.disk.remove(chunk.key)
