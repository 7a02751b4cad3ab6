"""Matches the prefillers' reports to the requests that wait for them."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from time import monotonic

from pdtransfer.core.messages import ProxyFailure, ProxyNotif


class Arrival:
    """The KV of one request on its way. One notification is due for each id and decoder rank."""

    def __init__(self, ids: Sequence[str], ranks: int) -> None:
        self._ranks = ranks
        self._due_by_id = dict.fromkeys(ids, ranks)
        self._heard_by_rank: defaultdict[int, int] = defaultdict(int)
        self._ended = asyncio.Event()
        self.failure: ProxyFailure | None = None
        self.ended_at: float | None = None

    @property
    def is_complete(self) -> bool:
        return self._ended.is_set() and self.failure is None

    def hear(self, report: ProxyNotif | ProxyFailure) -> None:
        if isinstance(report, ProxyFailure):
            self.failure = self.failure or report
            self._end()
            return
        # Reports are counted, not matched by rank: LMCache sends no rank, so all of its read as 0.
        if self._due_by_id[report.req_id]:
            self._due_by_id[report.req_id] -= 1
            self._heard_by_rank[report.rank] += 1
        if not any(self._due_by_id.values()):
            self._end()

    async def wait(self) -> None:
        """Wait until all notifications have come, or a failure has."""
        await self._ended.wait()

    def missing_ranks(self) -> list[int]:
        ids = len(self._due_by_id)
        return [rank for rank in range(self._ranks) if self._heard_by_rank[rank] < ids]

    def _end(self) -> None:
        self.ended_at = self.ended_at or monotonic()
        self._ended.set()


class Reports:
    def __init__(self) -> None:
        self._waiting: dict[str, Arrival] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def hear(self, report: ProxyNotif | ProxyFailure) -> None:
        if arrival := self._waiting.get(report.req_id):
            arrival.hear(report)

    @contextlib.contextmanager
    def expect(self, ids: Sequence[str], ranks: int) -> Iterator[Arrival]:
        """Collect these ids' reports. Enter before the call, since they may overtake its reply."""
        arrival = Arrival(ids, ranks)
        for req_id in ids:
            self._waiting[req_id] = arrival
        try:
            yield arrival
        finally:
            for req_id in ids:
                del self._waiting[req_id]
