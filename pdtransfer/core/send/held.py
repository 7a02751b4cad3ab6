"""The sender's side of the held flow: it keeps a request until a receiver's ranks pull it."""

from __future__ import annotations

from pdtransfer.core import messages as wire
from pdtransfer.core.send.outbound import Outbound
from pdtransfer.core.send.requests import Requests
from pdtransfer.core.states import OUTBOUND, OutboundState
from pdtransfer.errors import Cancelled, IncompatiblePeer, PDError, ProtocolError


class HeldRequests:
    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self._by_id: dict[str, Outbound] = {}

    def hold(self, request: Outbound, now: float) -> None:
        OUTBOUND.move(request, OutboundState.HELD)
        if earlier := self._by_id.get(request.spec.req_id):
            self._requests.fail(earlier, Cancelled("a new request took its id"), now)
        self._by_id[request.spec.req_id] = request

    def answer(self, message: wire.Message | PDError, now: float) -> wire.Message:
        """Return the reply to a message at the sender's query port."""
        if isinstance(message, wire.PullRequest):
            error = self._pull(message, now)
            fault = wire.Fault.of(error) if error else None
            return wire.PullResponse(load=message.load, error=fault)
        if isinstance(message, wire.CancelRequest):
            request = self._by_id.get(message.req_id)
            # Once it is pulled, the request is its receiver's to cancel.
            if request and request.state is OutboundState.HELD:
                self._requests.fail(request, Cancelled("cancelled by the receiver"), now)
            return wire.CancelResponse(found=request is not None)
        if not isinstance(message, PDError):
            message = ProtocolError(f"a sender's query port takes no {type(message).__name__}")
        return wire.ErrorResponse(wire.Fault.of(message))

    def forget_ended(self) -> None:
        self._by_id = {
            req_id: request for req_id, request in self._by_id.items() if not request.is_over
        }

    def _pull(self, pull: wire.PullRequest, now: float) -> PDError | None:
        request = self._by_id.get(pull.req_id)
        if request is None or request.is_over:
            return Cancelled("the sender no longer holds it: it was sent already, or expired")
        if request.pulls.setdefault(pull.rank, pull.address) != pull.address:
            return Cancelled("another receiver has pulled it")
        if max(request.pulls) >= pull.world:
            error = IncompatiblePeer("receivers with different numbers of ranks pulled it")
            self._requests.fail(request, error, now)
        elif len(request.pulls) == pull.world and request.state is OutboundState.HELD:
            addresses = [request.pulls[rank] for rank in range(pull.world)]
            self._requests.start(request, addresses, now)
        return request.error
