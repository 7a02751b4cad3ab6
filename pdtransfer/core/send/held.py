"""The sender's side of the held flow: it keeps a request until a receiver's ranks pull it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pdtransfer.core import messages as wire
from pdtransfer.core.send.outbound import Outbound
from pdtransfer.core.states import OutboundState
from pdtransfer.errors import Cancelled, IncompatiblePeer, PDError, ProtocolError

if TYPE_CHECKING:
    from pdtransfer.core.send.machine import SenderMachine


class HeldRequests:
    def __init__(self, machine: SenderMachine) -> None:
        self._machine = machine
        self._held: dict[str, Outbound] = {}

    def add(self, request: Outbound, now: float) -> None:
        if earlier := self._held.get(request.spec.req_id):
            self._machine.fail(earlier, Cancelled("a new request took its id"), now)
        self._held[request.spec.req_id] = request

    def answer(self, message: wire.Message | PDError, now: float) -> wire.Message:
        """The reply to a message at the sender's query port."""
        if isinstance(message, wire.PullRequest):
            error = self._pull(message, now)
            return wire.PullResponse(message.load, wire.Fault.of(error) if error else None)
        if isinstance(message, wire.CancelRequest):
            request = self._held.get(message.req_id)
            # Once it is pulled, the request is its receiver's to cancel.
            if request and request.state is OutboundState.HELD:
                self._machine.fail(request, Cancelled("cancelled by the receiver"), now)
            return wire.CancelResponse(request is not None)
        if not isinstance(message, PDError):
            message = ProtocolError(f"a sender's query port takes no {type(message).__name__}")
        return wire.ErrorResponse(wire.Fault.of(message))

    def tick(self) -> None:
        self._held = {name: each for name, each in self._held.items() if not each.is_over}

    def _pull(self, pull: wire.PullRequest, now: float) -> PDError | None:
        request = self._held.get(pull.req_id)
        if request is None or request.is_over:
            return Cancelled("the sender no longer holds it: it was sent already, or expired")
        if request.pulls.setdefault(pull.rank, pull.address) != pull.address:
            return Cancelled("another receiver has pulled it")
        if max(request.pulls) >= pull.world:
            error = IncompatiblePeer("receivers with different numbers of ranks pulled it")
            self._machine.fail(request, error, now)
        elif len(request.pulls) == pull.world and request.state is OutboundState.HELD:
            self._machine.start(request, [request.pulls[r] for r in range(pull.world)], now)
        return request.error
