"""What is in RAM and what is on the disk, and what leaves first. No I/O happens here.

Each tier is a queue from least to most recently used. A prefix is always touched from its tail to
its head, so the tail, which is useless without the head, leaves first.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from pdtransfer.cache.messages import ALIGNMENT, TierStats
from pdtransfer.core.arena import Arena

# Besides its payload, an entry costs the disk a header and a place in its folder.
DISK_OVERHEAD_BYTES = ALIGNMENT + 256


@dataclass(eq=False, slots=True)
class Entry:
    shard: str
    key: bytes
    size: int
    slot: int | None = None
    checksums: bytes | None = None  # set while its bytes are whole in RAM
    pins: int = 0
    listed: bool = True  # its key still leads to it
    stamp: int = 0  # when it was last used, which orders the disk again after a restart


class Tiers:
    def __init__(self, ram_bytes: int, disk_bytes: int) -> None:
        self.arena: Arena[Entry] = Arena(ram_bytes)
        self.index: dict[str, dict[bytes, Entry]] = {}
        self.ram: OrderedDict[Entry, None] = OrderedDict()
        self.disk: OrderedDict[Entry, None] = OrderedDict()  # with those still to be written
        self.unwritten: dict[Entry, None] = {}
        self.to_delete: list[Entry] = []
        self.to_stamp: dict[Entry, None] = {}
        self.ram_stats, self.disk_stats = TierStats(ram_bytes), TierStats(disk_bytes)

    def add(self, shard: str, key: bytes, size: int) -> Entry:
        entry = self.index.setdefault(shard, {})[key] = Entry(shard, key, size)
        return entry

    def place(self, entry: Entry, *, hurry: bool) -> bool:
        """Give an entry a slot. Only in a hurry does that cost a chunk its copy on the disk."""
        arena, size = self.arena, entry.size
        if size > arena.nbytes:
            return False
        entry.slot = arena.take(size, entry)
        if entry.slot is not None:
            return True
        for oldest in self.ram:
            assert oldest.slot is not None
            if oldest in self.unwritten and not hurry:
                return False  # rather wait than evict something newer
            victims = [] if oldest.pins else arena.in_the_way(size, oldest.slot * oldest.size)
            if victims and not any(v.pins or (v in self.unwritten and not hurry) for v in victims):
                break
        else:
            return False
        for victim in victims:
            self.ram_stats.evicted_chunks += 1
            self.leave_ram(victim)
        entry.slot = arena.take(size, entry)
        return True

    def enter_ram(self, entry: Entry, checksums: bytes) -> None:
        entry.checksums = checksums
        self.ram[entry] = None

    def enter_disk(self, entry: Entry) -> None:
        self.disk[entry] = None
        self.disk_stats.used_bytes += entry.size + DISK_OVERHEAD_BYTES

    def touch(self, prefix: list[Entry], stamp: int) -> None:
        ram, disk = self.ram, self.disk
        for entry in reversed(prefix):
            if entry.checksums is not None and entry.listed:
                ram.move_to_end(entry)
        for entry in reversed(prefix) if disk else ():
            if entry in disk:
                disk.move_to_end(entry)
                entry.stamp = stamp = stamp + 1
                self.to_stamp[entry] = None

    def unpin(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            entry.pins -= 1
            if not entry.pins and (entry.checksums is None or not entry.listed):
                self.leave_ram(entry)

    def trim_disk(self) -> None:
        stats = self.disk_stats
        while stats.used_bytes > stats.capacity_bytes:
            stats.evicted_chunks += 1
            self.leave_disk(next(iter(self.disk)))

    def leave_ram(self, entry: Entry) -> None:
        assert not entry.pins
        if entry.slot is not None:
            self.arena.give(entry.size, entry.slot)
        entry.slot = entry.checksums = None
        self.ram.pop(entry, None)
        if entry in self.unwritten:
            self.leave_disk(entry)
        if entry not in self.disk:
            self._unlist(entry)

    def leave_disk(self, entry: Entry) -> None:
        if entry not in self.disk:
            return
        del self.disk[entry]
        self.disk_stats.used_bytes -= entry.size + DISK_OVERHEAD_BYTES
        self.to_stamp.pop(entry, None)
        self.unwritten.pop(entry, None)
        self.to_delete.append(entry)
        if entry.slot is None:
            self._unlist(entry)

    def drop(self, entry: Entry) -> None:
        """Forget an entry. Its slot comes back when the last of its pins goes."""
        self.ram.pop(entry, None)
        self._unlist(entry)
        self.leave_disk(entry)
        if not entry.pins:
            self.leave_ram(entry)

    def _unlist(self, entry: Entry) -> None:
        if entry.listed:
            entry.listed = False
            del self.index[entry.shard][entry.key]
            if not self.index[entry.shard]:
                del self.index[entry.shard]
