"""Carries out one drive's actions. Any number of threads may read, while one does the rest."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from pdtransfer.cache.format.entry import Flaw, Name
from pdtransfer.cache.tiers.disk import Disk
from pdtransfer.cache.tiers.drives import ReadFile, Stock, Updated, UpdateFiles
from pdtransfer.core.base import log
from pdtransfer.core.ledger import Chunk
from pdtransfer.errors import ConfigError

_WARN_EVERY_S = 60.0


class Unusable(ConfigError):
    """The folder cannot be opened, as when its drive has failed."""


class DriveWorker:
    def __init__(
        self, folder: str, page: Callable[[Chunk], memoryview], is_stopped: Callable[[], bool]
    ) -> None:
        self._folder = folder
        self._page = page
        self._is_stopped = is_stopped
        self._disk: Disk | None = None
        self._warned_at: dict[str, float] = {}

    def open(self) -> Stock:
        try:
            with contextlib.ExitStack() as undo:
                disk = undo.enter_context(contextlib.closing(Disk(self._folder)))
                stock = disk.survey()
                undo.pop_all()
        except OSError as error:
            raise Unusable(f"the cache cannot use {self._folder}: {error.strerror}") from None
        self._disk = disk
        return stock

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    def check(self) -> Stock | bool:
        """Carry out an `OpenDrive`."""
        if self._disk:
            if self._disk.root.is_in_place():
                return True
            with contextlib.suppress(OSError):
                # The folder closes when its last reader has ended, and must not keep its lock until
                # then.
                self._disk.root.unlock()
            self._disk = None
        try:
            stock = self.open()
        except ConfigError as error:
            self._warn("cache: %s is still left out: %s", error)
            return False
        log.warning("cache: %s is back, with %d chunks", self._folder, len(stock.files))
        return stock

    def read(self, action: ReadFile) -> bytes | Flaw:
        disk = self._disk
        if disk is None:
            return Flaw.UNREAD
        try:
            return disk.read(action.label, self._page(action.chunk))
        except OSError as error:
            self._warn("cache: cannot read from %s, so lookups miss. The files stay: %s", error)
            return Flaw.UNREAD

    def delete(self, names: Sequence[Name]) -> list[Name]:
        """Return the names that could not be deleted."""
        undeleted = [name for name in names if not (self._disk and self._disk.delete(name))]
        if undeleted:
            log.warning("cache: cannot delete %d files in %s", len(undeleted), self._folder)
        return undeleted

    def update(self, update: UpdateFiles) -> Updated:
        disk = self._disk
        assert disk is not None
        undeleted = self.delete(update.delete)
        is_recorded = False
        written = 0
        free_bytes = None
        try:
            if update.record:
                disk.root.write_record(update.record)
                is_recorded = True
            for file, chunk, label in update.write:
                if self._is_stopped():
                    break
                disk.write(label, self._page(chunk), file.stamp)
                written += 1
        except OSError as error:
            self._warn("cache: cannot write to %s: %s", error)
            free_bytes = _free_bytes(disk, error)
        for file in update.stamp:
            disk.stamp(file.name, file.stamp)
        return Updated(
            undeleted=undeleted, is_recorded=is_recorded, written=written, free_bytes=free_bytes
        )

    def _warn(self, message: str, error: Exception) -> None:
        if monotonic() >= self._warned_at.get(message, -inf) + _WARN_EVERY_S:
            self._warned_at[message] = monotonic()
            log.warning(message, self._folder, error)


def open_drives(workers: Sequence[DriveWorker]) -> list[Stock | None]:
    """Open the drives that work, and give None for the others. Raise if none works."""
    stocks: list[Stock | None] = []
    failures = []
    for worker in workers:
        try:
            stocks.append(worker.open())
        except Unusable as error:
            stocks.append(None)
            failures.append(error)
    if failures and len(failures) == len(workers):
        raise failures[0]
    for failure in failures:
        log.warning("%s. The other drives go on until it is back.", failure)
    return stocks


def _free_bytes(disk: Disk, error: OSError) -> int | None:
    """Return the room that is left, if the write failed for lack of it."""
    if error.errno == errno.EDQUOT:
        return 0
    with contextlib.suppress(OSError):
        if error.errno == errno.ENOSPC:
            return disk.free_bytes()
    return None
