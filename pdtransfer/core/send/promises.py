"""The requests in the engine's queue: those that it has not begun, and those that it preempted.

Heartbeats name them to their receivers, which go on waiting while the engine advances.
"""

from __future__ import annotations

from collections import Counter

from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import Address
from pdtransfer.core.send.legs import Legs
from pdtransfer.core.send.outbound import Outbound
from pdtransfer.core.send.peers import Peers
from pdtransfer.core.send.requests import Requests
from pdtransfer.errors import Cancelled, Preempted


class Promises:
    def __init__(self, *, limits: Limits, requests: Requests, legs: Legs, peers: Peers) -> None:
        self._limits = limits
        self._requests = requests
        self._legs = legs
        self._peers = peers
        # Each spec's identity leads to a request with no steps, or to its last attempt.
        self.queued: dict[tuple[object, ...], Outbound] = {}

    def make(self, request: Outbound, now: float) -> None:
        """Promise a request. This one stands in for it, and is never extended."""
        if request.spec.identity not in self.queued:
            request.moved_at = now
            self._add(request)

    def preempt(self, request: Outbound, now: float) -> None:
        """End an attempt, and promise the next. If its receivers could not tell the two apart,
        the request fails for good."""
        peers = [leg.peer for leg in request.legs if leg.peer]
        if request.latest.ends_prompt or not all(each.welcome.takes_attempts for each in peers):
            self._requests.fail(request, Cancelled("the sender's engine preempted it"), now)
        else:
            self._requests.fail(request, Preempted("the sender's engine preempted it"), now)
        if request.error:
            self._pop(request)
            self._add(request)

    def keep(self, request: Outbound) -> None:
        """Note that the engine has begun a request, which may be a later attempt."""
        earlier = self._pop(request)
        if earlier is None or earlier.error is None:
            return
        request.attempt = earlier.attempt + 1
        if not isinstance(earlier.error, Preempted):
            # The proxy and the receivers have heard of the failure, so they hear no more.
            request.addresses = []
            request.refusal = earlier.error

    def withdraw(self, request: Outbound, now: float) -> None:
        """Fail a request that the engine will not begin. This one stands in for it."""
        self.keep(request)
        self._requests.fail(request, Cancelled("it left the sender's queue"), now)

    def tick(self, now: float) -> None:
        for request in list(self.queued.values()):
            if now >= request.moved_at + self._limits.longest_wait_s:
                self._pop(request)

    def _add(self, request: Outbound) -> None:
        self.queued[request.spec.identity] = request
        for address in self._told(request):
            self._peers.promised.setdefault(address, Counter())[request.spec.req_id] += 1

    def _pop(self, request: Outbound) -> Outbound | None:
        earlier = self.queued.pop(request.spec.identity, None)
        if earlier is None:
            return None
        promised = self._peers.promised
        req_id = earlier.spec.req_id
        for address in self._told(earlier):
            promised[address][req_id] -= 1
            if not promised[address][req_id]:
                del promised[address][req_id]
            if not promised[address]:
                del promised[address]
        return earlier

    def _told(self, request: Outbound) -> list[Address]:
        """List the receiver ranks that wait for a queued request, and that this rank speaks to."""
        will_come = request.error is None or isinstance(request.error, Preempted)
        if request.spec.flow != "streamed" or not will_come:
            return []
        return self._legs.reported_ranks(request)
