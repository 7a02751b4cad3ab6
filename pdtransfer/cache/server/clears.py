"""A clear is answered when it will hold: after a restart, and on every other host."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from pdtransfer.cache.format.record import ALL, Cleared
from pdtransfer.cache.tiers import remote as remote_tier
from pdtransfer.cache.tiers.drives import Drive
from pdtransfer.cache.tiers.remote import RemoteTier
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.errors import ConfigError, PDError, TransferFailed

_PUBLISH_S = 5.0


@dataclass(eq=False, slots=True)
class _Clear:
    answer: Callable[[PDError | None], None]
    shards: tuple[bytes, ...]
    # After so many updates, each drive will have recorded the clear and deleted the files.
    updates: dict[Drive, int]
    # The remote store is not yet known to hold these clears. It has until the deadline.
    unpublished: Cleared
    deadline: float
    # From this time on, no other host serves the chunks.
    holds_from: float


class Clears:
    def __init__(self, tiers: Tiers, remote: RemoteTier | None) -> None:
        self._tiers = tiers
        self._remote = remote
        self._waiting: dict[_Clear, None] = {}

    def widen(self, shards: list[str] | None) -> tuple[bytes, ...]:
        """Return all shards of these shards' models, since any of them could serve their chunks.

        None stands for everything, and so does the empty id, with which every name begins.
        """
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
        """Begin a clear, after its chunks have been dropped here."""
        tiers = self._tiers
        epochs = tiers.epochs
        unpublished: Cleared = {}
        scopes = {tiers.catalog.scope(shard) if shard else ALL for shard in shards}
        stored = sorted(scope for scope in scopes if not tiers.catalog.is_ram_only(scope))
        drives = tiers.drives if stored else []
        for scope in stored:
            if self._remote:
                # The time of day also outdoes a clear that has not been heard of here.
                unpublished[scope] = max(epochs.fleet_cleared.get(scope, 0) + 1, time_ns)
                epochs.hear(scope, unpublished[scope], is_news=True)
                self._remote.sync_soon()
            else:
                epochs.clear(scope, time_ns, drives)
        for drive in drives:
            again = sorted(name for name in drive.undeleted if name.startswith(shards))
            drive.undeleted.difference_update(again)
            drive.to_delete += again
        clear = _Clear(
            answer=answer,
            shards=shards,
            updates={drive: _next_whole_update(drive) for drive in drives},
            unpublished=unpublished,
            deadline=now + _PUBLISH_S,
            holds_from=inf if unpublished else now,
        )
        self._waiting[clear] = None

    def advance(self, now: float) -> None:
        for clear in list(self._waiting):
            self._follow_store(clear, now)
            decided_at = clear.deadline if clear.unpublished else clear.holds_from
            updates = clear.updates.items()
            if now >= decided_at and all(_is_done(drive, count) for drive, count in updates):
                del self._waiting[clear]
                clear.answer(self._failure(clear))

    def _follow_store(self, clear: _Clear, now: float) -> None:
        remote = self._remote
        if remote is None:
            return
        for scope, number in list(clear.unpublished.items()):
            if remote.published.get(scope, 0) >= number:
                del clear.unpublished[scope]
                remote.purge(scope)
                clear.holds_from = now + remote_tier.FRESH_S

    def _failure(self, clear: _Clear) -> PDError | None:
        problems = [
            f"the files in {drive.folder} could not be deleted: repair the drive and clear again"
            for drive in clear.updates
            if drive.is_away or any(name.startswith(clear.shards) for name in drive.undeleted)
        ]
        if clear.unpublished:
            problems.append(
                "the remote store is down or full, so other hosts have not heard yet: clear again "
                "when it is back"
            )
        if not problems:
            return None
        # Only a store that is down is worth a retry.
        kind = TransferFailed if clear.unpublished else ConfigError
        return kind(f"RAM is cleared, but {'; and '.join(problems)}")


def _next_whole_update(drive: Drive) -> int:
    """Return the number of the first update that begins from now on."""
    return drive.updates + (2 if drive.is_updating else 1)


def _is_done(drive: Drive, updates: int) -> bool:
    is_idle = not (drive.is_updating or drive.has_clear_to_do)
    return drive.is_away or is_idle or drive.updates >= updates
