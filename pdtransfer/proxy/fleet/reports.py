"""Match the prefillers' reports to the requests that wait for them."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any

from pdtransfer.core.messages import ProxyFailure, ProxyNotif
from pdtransfer.proxy.fleet.address import Rank


def disagg_spec(req_id: str, ranks: Sequence[Rank], host: str, port: int) -> dict[str, Any]:
    """Tells a prefiller to send to these ranks, and to report to that host and port."""
    hosts = [rank.host for rank in ranks]
    return {
        "req_id": req_id,
        "receiver_host": hosts[0] if len(set(hosts)) == 1 else hosts,
        "receiver_init_port": [rank.init_port for rank in ranks],
        "receiver_alloc_port": [rank.alloc_port for rank in ranks],
        "proxy_host": host,
        "proxy_port": port,
        "report_failures": True,
    }


class Arrival:
    """The KV of one request on its way: one notification for each id and decoder rank."""

    def __init__(self, ids: Sequence[str], ranks: int) -> None:
        self._ranks = ranks
        self._left = dict.fromkeys(ids, ranks)
        self._heard: Counter[int] = Counter()
        self._done = asyncio.Event()
        self.failure: ProxyFailure | None = None
        self.ended_at: float | None = None

    def hear(self, report: ProxyNotif | ProxyFailure) -> None:
        if isinstance(report, ProxyFailure):
            self.failure = self.failure or report
            return self._end()
        # Counted, not matched by rank: LMCache sends no rank, so all of its reports read as 0.
        if self._left[report.req_id]:
            self._left[report.req_id] -= 1
            self._heard[report.rank] += 1
        if not any(self._left.values()):
            self._end()

    def _end(self) -> None:
        self.ended_at = self.ended_at or monotonic()
        self._done.set()

    @property
    def complete(self) -> bool:
        return self._done.is_set() and self.failure is None

    async def wait(self) -> None:
        await self._done.wait()

    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self._ranks) if self._heard[rank] < len(self._left)]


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
        """Enter before calling the prefiller, whose reports may overtake its reply."""
        arrival = Arrival(ids, ranks)
        self._waiting.update(dict.fromkeys(ids, arrival))
        try:
            yield arrival
        finally:
            for req_id in ids:
                del self._waiting[req_id]
