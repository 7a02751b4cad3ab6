"""What is in RAM and on the drives, and which pages of RAM are filling. No I/O happens here.

RAM is a ledger, like a receiver's pool. The drives are a tier behind it. Each drops what was used
longest ago. A prefix is always touched from its tail to its head, so the tail, which is useless
without the head, leaves first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from itertools import chain
from typing import Any

from pdtransfer.cache.format.entry import Name
from pdtransfer.cache.format.messages import TierStats
from pdtransfer.cache.format.shards import SHARD_BYTES
from pdtransfer.cache.tiers.catalog import Catalog
from pdtransfer.cache.tiers.drives import Drive, File
from pdtransfer.cache.tiers.epochs import Epochs
from pdtransfer.core.eviction import LeastRecentlyUsed
from pdtransfer.core.ledger import Chunk, Ledger

# This function drops the chunks of these shards from RAM, and from these drives.
DropShards = Callable[[tuple[bytes, ...], Collection[Drive]], None]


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
        self.folder_bytes = folder_bytes
        self._order = LeastRecentlyUsed(ram_bytes)
        self.arena = self._order.arena
        self.catalog = Catalog()
        self.ram = Ledger(self._order, on_evict=self._evicted)
        self.ram_stats = TierStats(capacity_bytes=ram_bytes)
        self.disk_stats = TierStats(capacity_bytes=max(disk_bytes - folder_bytes, 0))
        self.drives = [
            Drive(number=number, folder=folder, stats=self.disk_stats)
            for number, folder in enumerate(folders)
        ]
        self.epochs = Epochs(drives=self.drives, catalog=self.catalog, fleet=fleet, started=started)
        # A client is filling these pages.
        self.saving: dict[Name, Chunk] = {}
        # Another tier, or a resharding, is filling these pages.
        self.reading: dict[Name, Chunk] = {}
        # These chunks can be built again, so they are stored nowhere.
        self.resharded: set[Name] = set()
        # These failed their checksums in RAM, and may have been stored with the damage.
        self.doubted: set[Name] = set()
        # These are doubted, have been read again, and have a pin.
        self.to_verify: list[Chunk] = []
        # A claim has waited in vain for room, and no write has ended since.
        self.is_lagging = False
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
        only_in_ram = [
            name for name in self.ram.chunks if not (name in self.resharded or self.drive_of(name))
        ]
        names = chain(only_in_ram, *(drive.files for drive in self.drives))
        by_model: Counter[str] = Counter()
        for shard, count in Counter(name[:SHARD_BYTES] for name in names).items():
            model = self.catalog.shard(shard).model if self.catalog.family(shard) else ""
            by_model[model] += count
        return dict(by_model)

    def reserve(self, name: Name, nbytes: int, keep: Container[Name] = ()) -> Chunk | None:
        """Find a page to fill, which costs none of the chunks in `keep`."""
        chunk = Chunk(key=name, page_bytes=nbytes)
        return chunk if self.ram.reserve([chunk], keep) else None

    def begin_reading(self, chunk: Chunk) -> None:
        """One page fills for a name. A save may wait for its engine, so it is the one to yield."""
        if saved := self.saving.get(chunk.key):
            self.end_filling(saved, None)
        self.reading[chunk.key] = chunk

    def end_reading(self, chunk: Chunk, checksums: bytes | None) -> None:
        """Do as `end_filling` does, but let a doubted chunk go on filling until it is verified."""
        if checksums is None or chunk.key not in self.doubted:
            self.end_filling(chunk, checksums)
            return
        chunk.checksums = checksums
        self.ram.pin(chunk)
        self.to_verify.append(chunk)

    def end_filling(self, chunk: Chunk, checksums: bytes | None) -> None:
        """Make a chunk readable, or forget it if it has no checksums. Its pins stay either way."""
        for filling in (self.saving, self.reading):
            if filling.get(chunk.key) is chunk:
                del filling[chunk.key]
        if checksums is None:
            self.ram.forget(chunk)
        else:
            chunk.checksums = checksums
            self.ram.commit(chunk)

    def touch(self, prefix: list[Name], stamp: int) -> None:
        """Mark a prefix as just used, its head last. Its files get the stamps after `stamp`."""
        for chunk in filter(None, map(self.ram.chunks.get, reversed(prefix))):
            self._order.touch(chunk)
        for drive in self.drives:
            for file in filter(None, map(drive.files.get, reversed(prefix))):
                drive.files.move_to_end(file.name)
                stamp += 1
                file.stamp = stamp
                drive.to_stamp[file] = None

    def drop(self, name: Name) -> None:
        """Forget a chunk in RAM, even one that is still arriving or waits to be written."""
        saved = self.saving.pop(name, None)
        read = self.reading.pop(name, None)
        for chunk in (saved, read, self.ram.chunks.get(name)):
            if chunk is not None:
                self.ram.forget(chunk)
        self._left_ram(name)

    def drop_shards(self, shards: tuple[bytes, ...], drives: Collection[Drive]) -> None:
        """Drop these shards' chunks from RAM and from those drives."""
        for name in sorted({*self.ram.chunks, *self.saving, *self.reading}):
            if name.startswith(shards):
                self.drop(name)
        for drive in drives:
            for name in [name for name in drive.files if name.startswith(shards)]:
                drive.remove(name)

    def originals(self, names: Iterable[Name]) -> list[Chunk]:
        """Return those of these chunks that are in RAM, are worth storing, and may be stored."""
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
