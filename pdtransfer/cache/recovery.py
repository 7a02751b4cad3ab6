"""Opens the drives when a server starts, and finds what they hold."""

from __future__ import annotations

import contextlib

from pdtransfer.cache.disk import Disk, Unusable
from pdtransfer.cache.drives import File
from pdtransfer.cache.shards import SHARD_BYTES
from pdtransfer.cache.tiers import Tiers
from pdtransfer.core.base import log


def open_disks(folders: list[str], resources: contextlib.ExitStack) -> list[Disk]:
    """Those that work, as long as one does."""
    disks, failures = [], []
    for folder in folders:
        try:
            disks.append(resources.enter_context(contextlib.closing(Disk(folder))))
        except Unusable as error:
            failures.append(error)
    if failures and not disks:
        raise failures[0]
    for failure in failures:
        log.warning("%s. The other drives go on without it.", failure)
    return disks


def recall(tiers: Tiers, disks: list[Disk]) -> None:
    """Entries are known by their names. Of each shard, only the newest header is read."""
    scans, labels = [sorted(disk.scan()) for disk in disks], []
    for disk, found in zip(disks, scans, strict=True):
        newest = {name[:SHARD_BYTES]: name for _, name, _ in found}
        labels.append(list(filter(None, map(disk.label_of, newest.values()))))
        for label in labels[-1]:
            tiers.catalog.recall(label)
    for drive, disk, found, ours in zip(tiers.drives, disks, scans, labels, strict=True):
        # A drive may have been away during a clear, or while its entries were saved to another.
        cleared = {x.name[:SHARD_BYTES] for x in ours if x.epoch != tiers.catalog.epoch(x.name)}
        for stamp, name, nbytes in found:
            if name[:SHARD_BYTES] in cleared or tiers.drive_of(name):
                drive.to_delete.append(name)
            else:
                drive.add(File(name, nbytes, stamp))
        drive.trim()
        drive.undeleted = {name for name in drive.to_delete if not disk.delete(name)}
        drive.to_delete.clear()
