"""The sender's unfinished requests, and each move from one of their states to the next."""

from __future__ import annotations

from typing import Any

from pdtransfer.core.actions import Problem
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import Address, Fault
from pdtransfer.core.send import deadlines
from pdtransfer.core.send.legs import Legs
from pdtransfer.core.send.outbound import Leg, Outbound
from pdtransfer.core.states import OUTBOUND, OutboundState
from pdtransfer.core.waiting import Reprieve
from pdtransfer.errors import PDError
from pdtransfer.stats import Stats


class Requests:
    def __init__(self, *, legs: Legs, limits: Limits, stats: Stats, out: list[Any]) -> None:
        self._legs = legs
        self._limits = limits
        self._stats = stats
        self._out = out
        self._reprieve = Reprieve(3 * limits.heartbeat_s)
        # Both dicts serve as sets that keep their order.
        self.active: dict[Outbound, None] = {}
        # Something has happened to these requests, so they must be driven again.
        self.touched: dict[Outbound, None] = {}

    def touch(self, request: Outbound) -> None:
        self.touched[request] = None

    def touch_last(self, request: Outbound) -> None:
        """Have a request driven after all those that are touched already."""
        self.touched.pop(request, None)
        self.touched[request] = None

    def take_touched(self) -> dict[Outbound, None]:
        touched = self.touched
        self.touched = {}
        return touched

    def note_progress(self, request: Outbound, now: float) -> None:
        request.moved_at = now
        self.touched[request] = None

    def add(self, request: Outbound) -> None:
        self.active[request] = None

    def start(self, request: Outbound, addresses: list[Address], now: float) -> None:
        """Give a request its receiver: at once, or when a held one is pulled."""
        OUTBOUND.move(request, OutboundState.CONNECTING)
        request.addresses = addresses
        self._legs.plan(request, now)
        self._legs.plan_turn(request, now)
        self.note_progress(request, now)
        if refusal := self._legs.refusal_of(request):
            self.fail(request, refusal, now)

    def drive(self, request: Outbound, now: float) -> None:
        """Take a request as far as it can go now."""
        if request.state is OutboundState.CONNECTING and self._connect(request, now):
            OUTBOUND.move(request, OutboundState.SENDING)
        if request.state is not OutboundState.SENDING:
            return
        for leg in request.legs:
            if leg.peer is not None and not leg.closed:
                self._legs.drive(leg, leg.peer, now)
        if request.latest.ends_prompt and all(leg.closed for leg in request.legs):
            self._complete(request)

    def restart(self, leg: Leg, fault: Fault, now: float) -> None:
        """Close a leg, and put a new one to the same rank in its place."""
        request = leg.request
        self._legs.close(leg, fault)
        if request.state is OutboundState.SENDING:
            OUTBOUND.move(request, OutboundState.CONNECTING)
        fresh = Leg(request=request, rank=leg.rank, notifies=leg.notifies, started_at=now)
        if leg is request.turn:
            request.turn = fresh
        else:
            request.legs[leg.rank] = fresh
        self.touch(request)

    def fail(self, request: Outbound, error: PDError, now: float) -> None:
        if request.is_over:
            return
        OUTBOUND.move(request, OutboundState.FAILED)
        request.error = error
        request.moved_at = now
        self.active.pop(request, None)
        self.touch(request)
        self._stats.count_failure(error)
        self._out.append(Problem(request.spec.req_id, error))
        if not request.legs:
            self._legs.plan(request, now)
        for leg in request.legs_and_turn():
            self._legs.abort(leg, error, now)

    def tick(self, advanced_at: float, now: float) -> None:
        """Fail what is overdue. Our own engine last advanced at `advanced_at`."""
        # A receiver has stopped renewing these held requests.
        lapsed: list[tuple[Outbound, PDError]] = []
        for request in list(self.active):
            error = deadlines.overdue(request, self._limits, advanced_at, now)
            if error and request.awaits_pull and request.renewed_at > request.moved_at:
                lapsed.append((request, error))
            elif error:
                self.fail(request, error, now)
            elif any(leg.peer is None and not leg.closed for leg in request.legs_and_turn()):
                # Driving the request repeats its handshake.
                self.touch(request)
        for request, error in self._reprieve.choose(lapsed, lambda each: each[0].moved_at, now):
            self.fail(request, error, now)

    def _connect(self, request: Outbound, now: float) -> bool:
        """Find each leg's peer, and wait for the request's turn. Return whether the request may
        ask for pages."""
        is_bound = True
        for leg in request.legs_and_turn():
            if leg.peer is not None or leg.closed:
                continue
            if error := self._legs.bind(leg, now):
                self.fail(request, error, now)
                return False
            if leg.peer is None and not leg.closed:
                is_bound = False
        if not is_bound:
            return False
        if request.turn is None or request.turn.asked_all:
            return True
        self._legs.ask_for_turn(request.turn, now)
        return False

    def _complete(self, request: Outbound) -> None:
        OUTBOUND.move(request, OutboundState.DONE)
        del self.active[request]
        self._stats.completed_requests += 1
        if request.turn:
            self._legs.close(request.turn, None)
