"""A decoder's requests that wait for their KV, and when each may be given blocks.

Memory is taken in one order: first the prefiller's, then the decoder's. So a prefiller's backlog
never fills a decoder, and two requests cannot each hold what the other needs.
"""

from __future__ import annotations

from enum import Enum, auto

from pdtransfer.contract import AwaitedTransfer
from pdtransfer.core.receive.inbound import Begun
from pdtransfer.engine.orders import ClaimOrder, Orders


class Prefill(Enum):
    """What the ranks know of a request's prefill."""

    AWAITED = auto()
    BEGUN = auto()
    # No KV will come, so the decoder must compute the prompt.
    FAILED = auto()


class Claims:
    def __init__(self) -> None:
        self.ranks = 0
        # Each request with a claim has the attempts that the ranks have seen begin.
        self._attempts: dict[str, list[Begun | None]] = {}

    def make(self, request_id: str, order: ClaimOrder, orders: Orders) -> None:
        """Claim a request's KV, or that of its next attempt."""
        self._attempts[request_id] = []
        orders.claims[request_id] = order

    def drop(self, request_id: str, orders: Orders) -> None:
        if self._attempts.pop(request_id, None) is not None:
            orders.dropped_claims.append(request_id)

    def hear(self, begun: dict[str, list[Begun | None]]) -> None:
        for request_id, attempts in begun.items():
            if request_id in self._attempts:
                self._attempts[request_id] += attempts

    def prefill(self, request_id: str, awaited: AwaitedTransfer, orders: Orders) -> Prefill:
        if awaited.sources:
            return Prefill.BEGUN  # A router names a held request only when its prefill is over.
        attempts = self._attempts[request_id]
        if None in attempts:
            return Prefill.FAILED
        if len(attempts) < self.ranks:
            return Prefill.AWAITED
        if len(set(attempts)) > 1:
            # Each rank loads the attempt that it has named, so all must name the same.
            self.make(request_id, awaited, orders)
            return Prefill.AWAITED
        return Prefill.BEGUN

    def total_tokens(self, request_id: str) -> int:
        """Count the tokens that a streamed request's prefiller sends, once it has begun."""
        begun = self._attempts[request_id][0]
        assert begun is not None
        return begun.total_tokens
