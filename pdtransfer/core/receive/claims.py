"""The requests that wait in the engine's queue, and have no blocks to load into yet.

What is claimed waits for as long as the engine has room in sight. In turn, a claim tells the engine
when a sender has begun its request, since only then may that be given blocks.
"""

from __future__ import annotations

from typing import Any

from pdtransfer.core.actions import Resolve
from pdtransfer.core.receive.inbound import Begun, Claim, Inbound
from pdtransfer.errors import PDError, Preempted


class Claims:
    def __init__(self, out: list[Any]) -> None:
        self._out = out
        self.by_id: dict[str, Claim] = {}

    def covers(self, inbound: Inbound) -> bool:
        return inbound.is_claimed or inbound.req_id in self.by_id

    def add(self, req_id: str, claim: Claim) -> None:
        """Take a claim. One for a request's next attempt takes the place of the earlier."""
        earlier = self.by_id.get(req_id)
        self.by_id[req_id] = claim
        if earlier is None:
            return
        self._answer(earlier, Preempted("a new claim took its id"))
        if earlier.error and not isinstance(earlier.error, Preempted):
            self.fail(claim, earlier.error)

    def add_staged(self, claim: Claim, inbound: Inbound) -> None:
        claim.inbound = inbound
        inbound.is_claimed = True

    def drop(self, claim: Claim, error: PDError) -> None:
        self._answer(claim, error)
        if claim.req_id is None:
            if claim.inbound:
                claim.inbound.is_claimed = False
        elif self.by_id.get(claim.req_id) is claim:
            del self.by_id[claim.req_id]

    def has_begun(self, inbound: Inbound) -> None:
        """Tell the claim that waits for this request, if one does."""
        claim = self.by_id.get(inbound.req_id)
        if claim and claim.inbound is None and claim.error is None:
            claim.inbound = inbound
            self._answer(claim, Begun(attempt=inbound.attempt, total_tokens=inbound.total_tokens))

    def has_failed(self, inbound: Inbound, error: PDError) -> None:
        claim = self.by_id.get(inbound.req_id)
        if claim and claim.inbound is inbound:
            self.fail(claim, error)

    def fail(self, claim: Claim, error: PDError) -> None:
        claim.error = error
        self._answer(claim, error)

    def _answer(self, claim: Claim, outcome: Begun | PDError) -> None:
        if claim.begun is not None:
            self._out.append(Resolve(claim.begun, outcome))
            claim.begun = None
