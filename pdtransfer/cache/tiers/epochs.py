"""Which clears hold for each drive, and for the fleet. No I/O happens here.

Each drive has its own epochs, because a drive can be away during a clear, and can come from another
server. A clear holds for the drives that were listed when it was made, and for those that were in
the fleet by then. It takes nothing from a drive that joins later.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pdtransfer.cache.format.record import ALL, Cleared, Membership, Record, Scope, latest
from pdtransfer.cache.tiers.catalog import Catalog
from pdtransfer.cache.tiers.drives import Drive, Stock


class Epochs:
    def __init__(
        self, drives: Sequence[Drive], catalog: Catalog, fleet: str | None, started: int
    ) -> None:
        """`started` is the time of day, in ns, at which the server started."""
        self._drives = drives
        self._catalog = catalog
        self.fleet = fleet
        self.started = started
        self.fleet_cleared: Cleared = {}
        # The drive at each of these paths may have missed these clears.
        self._owed: dict[bytes, Cleared] = {}

    def is_member(self, record: Record) -> bool:
        return record.membership is not None and record.membership.fleet == self.fleet

    def recall(self, drive: Drive, stock: Stock) -> None:
        """Take in what a drive remembers. Its entries' headers count too, since a store of an
        earlier release has no record."""
        record = stock.record
        drive.cleared = dict(record.cleared)
        drive.membership = record.membership
        drive.needs_record = not stock.are_copies_alike
        for label in stock.labels:
            scopes = ALL, self._catalog.scope(label.name)
            _merge(drive.cleared, dict(zip(scopes, label.epoch, strict=True)))
        for path, owed in record.owed.items():
            _merge(self._owed.setdefault(path, {}), owed)
        if record.membership and self.is_member(record):
            _merge(self.fleet_cleared, record.membership.cleared)
        elif self.fleet:
            drive.membership = Membership(fleet=self.fleet, since=self.started)
            drive.needs_record = True

    def catch_up(self, drive: Drive) -> list[Scope]:
        """Apply the clears that a drive has missed, and return their scopes."""
        owed = self._owed.get(drive.path, {})
        missed = {
            scope: number for scope, number in owed.items() if number > drive.cleared.get(scope, 0)
        }
        for scope, number in self.fleet_cleared.items():
            if _predates(drive, scope, number):
                _merge(missed, {scope: number})
        _merge(drive.cleared, missed)
        if missed or self._owed:
            drive.needs_record = True
        return list(missed)

    def clear(self, scope: Scope, number: int, drives: Iterable[Drive]) -> None:
        for drive in drives:
            drive.cleared[scope] = max(drive.cleared.get(scope, 0) + 1, number)
            _merge(self._owed.setdefault(drive.path, {}), {scope: drive.cleared[scope]})
        self._record_anew()

    def hear(self, scope: Scope, number: int, *, is_news: bool) -> list[Drive]:
        """Apply a clear of the fleet, and return the drives that it holds for.

        One that `is_news` was made while this server listened, so no clock is asked about it.
        """
        self.fleet_cleared[scope] = number
        drives = [drive for drive in self._drives if is_news or _predates(drive, scope, number)]
        self.clear(scope, number, drives)
        return drives

    def record_of(self, drive: Drive) -> Record:
        membership = drive.membership
        if membership and self.fleet:
            cleared = latest(self.fleet_cleared)
            membership = Membership(fleet=self.fleet, since=membership.since, cleared=cleared)
        owed = {path: latest(each) for path, each in self._owed.items() if path != drive.path}
        return Record(cleared=latest(drive.cleared), owed=owed, membership=membership)

    def was_recorded(self, drive: Drive) -> None:
        """Stop reminding a drive that is up to date, since another store may take its path."""
        if not drive.needs_record and drive.path in self._owed:
            del self._owed[drive.path]
            self._record_anew(but=drive)

    def _record_anew(self, but: Drive | None = None) -> None:
        for drive in self._drives:
            if drive is not but:
                drive.needs_record = True


def _predates(drive: Drive, scope: Scope, number: int) -> bool:
    """Whether a drive was in the fleet before a clear, and has not been cleared since."""
    if drive.is_away or drive.membership is None:
        return False
    return number > max(drive.membership.since, drive.cleared.get(scope, 0))


def _merge(cleared: Cleared, more: Cleared) -> None:
    for scope, number in more.items():
        if number > cleared.get(scope, 0):
            cleared[scope] = number
