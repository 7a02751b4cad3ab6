"""What an engine's unfinished requests ask of it, kept as running sums."""

from __future__ import annotations

from dataclasses import dataclass

from pdtransfer.core.messages import MAX_ID_CHARS, MAX_ORIGINS, Tally


@dataclass(slots=True)
class _Share:
    origin: str
    backlog: int = 0
    unplaced: int = 0


class Demand:
    """No call takes longer for the number of requests."""

    def __init__(self) -> None:
        self._shares: dict[str, _Share] = {}
        self._tallies: dict[str, Tally] = {}
        # So many of the requests' tokens have no blocks yet.
        self.unplaced = 0

    def tallies(self) -> dict[str, Tally]:
        return dict(self._tallies)

    def add(self, request_id: str, origin: object) -> None:
        """Count a new request. Its `origin` comes from a client, and may be anything."""
        share = _Share(origin=self._admitted(origin))
        self._shares[request_id] = share
        self._count(share.origin, requests=1, backlog=0)

    def update(self, request_id: str, *, backlog: int, unplaced: int) -> None:
        """Note how many tokens a request has left to compute, and how many lack their blocks."""
        share = self._shares.get(request_id)
        if share is None or (share.backlog == backlog and share.unplaced == unplaced):
            return
        self._count(share.origin, requests=0, backlog=backlog - share.backlog)
        self.unplaced += unplaced - share.unplaced
        share.backlog = backlog
        share.unplaced = unplaced

    def remove(self, request_id: str) -> None:
        if share := self._shares.pop(request_id, None):
            self._count(share.origin, requests=-1, backlog=-share.backlog)
            self.unplaced -= share.unplaced

    def _admitted(self, origin: object) -> str:
        """Return the name to count an origin under. One place is always left for ""."""
        if not isinstance(origin, str) or len(origin) > MAX_ID_CHARS or not origin.isprintable():
            return ""
        named = len(self._tallies) - ("" in self._tallies)
        return origin if origin in self._tallies or named < MAX_ORIGINS - 1 else ""

    def _count(self, origin: str, *, requests: int, backlog: int) -> None:
        old = self._tallies.pop(origin, Tally())
        if old.requests + requests:
            self._tallies[origin] = Tally(
                requests=old.requests + requests, backlog=old.backlog + backlog
            )
