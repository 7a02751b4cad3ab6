"""Takes in what a drive holds: when the server starts, and when the drive is back. No I/O."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from math import inf

from pdtransfer.cache.tiers.drive_tier import DriveTier
from pdtransfer.cache.tiers.drives import Drive, OpenDrive, Stock
from pdtransfer.cache.tiers.tiers import DropShards, Tiers


class Recovery:
    def __init__(self, tiers: Tiers, drive_tier: DriveTier, on_cleared: DropShards) -> None:
        self._tiers = tiers
        self._drive_tier = drive_tier
        self._on_cleared = on_cleared

    def admit(self, stocks: Mapping[Drive, Stock | None], now: float) -> None:
        """A drive with no stock is away. All records are read first, since any may tell of a clear
        that another drive has missed."""
        tiers = self._tiers
        for drive, stock in stocks.items():
            drive.is_away = stock is None
            drive.restock(stock.files if stock else [])
            if stock:
                self._recall(drive, stock)
            else:
                drive.rest(now)
        for drive in tiers.drives:
            if not drive.is_away:
                self._catch_up(drive)
        for drive in stocks:
            self._drop_duplicates(drive)
        self._drive_tier.trim()

    def advance(self, now: float) -> None:
        for drive in self._tiers.drives:
            if now >= drive.check_at and not drive.is_updating:
                drive.updating_since = now
                done = functools.partial(self._was_checked, drive)
                self._tiers.out.append(OpenDrive(drive=drive.number, done=done))

    def _was_checked(self, drive: Drive, result: Stock | bool, now: float) -> None:
        drive.updating_since = inf
        drive.check_at = inf
        if isinstance(result, Stock):
            self.admit({drive: result}, now)
        elif not result:
            self.admit({drive: None}, now)

    def _recall(self, drive: Drive, stock: Stock) -> None:
        tiers = self._tiers
        for label in stock.labels:
            tiers.catalog.learn(label.description)
        tiers.epochs.recall(drive, stock)
        tiers.disk_stats.errors += len(stock.damaged)
        drive.to_delete += stock.damaged
        if tiers.epochs.is_member(stock.record):
            for file in stock.files:
                file.may_be_cleared = True

    def _catch_up(self, drive: Drive) -> None:
        shards = self._tiers.catalog.shards_in(self._tiers.epochs.catch_up(drive))
        if shards and any(name.startswith(shards) for name in drive.files):
            self._on_cleared(shards, [drive])

    def _drop_duplicates(self, drive: Drive) -> None:
        """A chunk that was saved again while its drive was away keeps the file last used."""
        for other in self._tiers.drives:
            if other is drive:
                continue
            for name in sorted(drive.files.keys() & other.files.keys()):
                is_newer = drive.files[name].stamp > other.files[name].stamp
                if is_newer and name not in other.unwritten:
                    other.remove(name)
                else:
                    drive.remove(name)
