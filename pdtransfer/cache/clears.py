"""A clear is answered when it will hold: after a restart, and on every other host."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from pdtransfer.cache import remote as remote_tier
from pdtransfer.cache.catalog import Family
from pdtransfer.cache.drives import Drive
from pdtransfer.cache.remote import ALL, RemoteTier
from pdtransfer.cache.tiers import Tiers
from pdtransfer.errors import ConfigError, PDError, TransferFailed

_PUBLISH_S = 5.0


@dataclass(eq=False, slots=True)
class _Clear:
    answer: Callable[[PDError | None], None]
    shards: tuple[bytes, ...]
    updates: dict[Drive, int]  # by when each will have deleted the files
    unpublished: dict[Family | None, int]  # None is all
    deadline: float
    holds_from: float


class Clears:
    def __init__(self, tiers: Tiers, remote: RemoteTier | None, lost_drives: list[str]) -> None:
        """`lost_drives` are folders that could not be opened."""
        self._tiers, self._remote, self._lost_drives = tiers, remote, lost_drives
        self._waiting: dict[_Clear, None] = {}

    def widen(self, shards: list[str] | None) -> tuple[bytes, ...]:
        """To all shards of their models, since any of them could serve these."""
        ids = [b""] if shards is None else list(map(bytes.fromhex, shards))
        families = filter(None, map(self._tiers.catalog.family, ids))
        return tuple({*ids, *(shard for family in families for shard in family.shards)})

    def begin(
        self,
        shards: tuple[bytes, ...],
        answer: Callable[[PDError | None], None],
        time_ns: int,
        now: float,
    ) -> None:
        """After their chunks have been dropped here."""
        catalog, unpublished = self._tiers.catalog, dict[Family | None, int]()
        if self._remote:
            # The time of day, so that it also outdoes a clear that has not been heard of here.
            if b"" in shards:
                unpublished[None] = catalog.cleared = max(catalog.cleared + 1, time_ns)
            for family in set(filter(None, map(catalog.family, shards))):
                unpublished[family] = family.cleared = max(family.cleared + 1, time_ns)
                self._remote.follow(family)
            self._remote.sync_soon()
        updates = {}
        for drive in self._tiers.drives:
            again = sorted(name for name in drive.undeleted if name.startswith(shards))
            drive.undeleted.difference_update(again)
            drive.to_delete += again
            updates[drive] = drive.updates + drive.is_updating + bool(drive.to_delete)
        holds_from = inf if unpublished else now
        clear = _Clear(answer, shards, updates, unpublished, now + _PUBLISH_S, holds_from)
        self._waiting[clear] = None

    def advance(self, now: float) -> None:
        for clear in list(self._waiting):
            self._follow_store(clear, now)
            is_decided = now >= (clear.deadline if clear.unpublished else clear.holds_from)
            if is_decided and all(x.updates >= count for x, count in clear.updates.items()):
                del self._waiting[clear]
                clear.answer(self._failure(clear))

    def _follow_store(self, clear: _Clear, now: float) -> None:
        if (remote := self._remote) is None:
            return
        for family, number in list(clear.unpublished.items()):
            if remote.published.get(family.id if family else ALL, 0) >= number:
                del clear.unpublished[family]
                remote.purge(family)
                clear.holds_from = now + remote_tier.FRESH_S

    def _failure(self, clear: _Clear) -> PDError | None:
        kept = [
            x.folder for x in clear.updates if any(y.startswith(clear.shards) for y in x.undeleted)
        ]
        problems = [
            f"the files in {folder} could not be deleted, and would be served after a restart: "
            "repair the drive and clear again, or start the server without it"
            for folder in kept + self._lost_drives
        ]
        if clear.unpublished:
            problems.append(
                "the remote store is down or full, so other hosts have not heard yet: clear again "
                "when it is back"
            )
        kind = TransferFailed if clear.unpublished else ConfigError  # only the first is retryable
        return kind(f"RAM is cleared, but {'; and '.join(problems)}") if problems else None
