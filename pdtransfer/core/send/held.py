"""The held flow: a sender keeps a request until each rank of some receiver has asked for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pdtransfer.core import messages as wire
from pdtransfer.core.limits import Limits
from pdtransfer.core.receive.inbound import Caller, Load, Reply
from pdtransfer.core.receive.machine import ReceiverMachine
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.core.send.outbound import Outbound, Send
from pdtransfer.errors import Cancelled, IncompatiblePeer, PDError, PeerLost, ProtocolError

Source = tuple[str, int]  # a sender rank's host and query port

# The sender was up a moment ago, when it gave its address, so a short silence means it is gone.
_PULL_TRIES = 5


class Holder:
    """The sender's side."""

    def __init__(self, machine: SenderMachine) -> None:
        self._machine = machine
        self._held: dict[str, Outbound] = {}

    def hold(self, request: Outbound, now: float) -> None:
        if earlier := self._held.get(request.req_id):
            self._machine.fail(earlier, Cancelled("a new request took its id"), now)
        self._held[request.req_id] = request

    def receive(self, caller: Caller, message: wire.Message, now: float) -> None:
        reply: wire.Message
        if isinstance(message, wire.PullRequest):
            error = self._pull(message, now)
            reply = wire.PullResponse(message.load, wire.Fault.of(error) if error else None)
        elif isinstance(message, wire.CancelRequest):
            request = self._held.get(message.req_id)
            # Once it is pulled, the request is its receiver's to cancel.
            if request and not request.addresses:
                self._machine.fail(request, Cancelled("cancelled by the receiver"), now)
            reply = wire.CancelResponse(request is not None)
        else:
            error = ProtocolError(f"a sender's query port takes no {type(message).__name__}")
            reply = wire.ErrorResponse(wire.Fault.of(error))
        self._machine.out.append(Reply(caller, reply))

    def tick(self) -> None:
        live = self._machine.requests
        self._held = {name: request for name, request in self._held.items() if request in live}

    def _pull(self, pull: wire.PullRequest, now: float) -> PDError | None:
        request = self._held.get(pull.req_id)
        if request is None or request not in self._machine.requests:
            return Cancelled("the sender no longer holds it: it was sent already, or expired")
        if request.pulls.setdefault(pull.rank, pull.address) != pull.address:
            return Cancelled("another receiver has pulled it")
        if max(request.pulls) >= pull.world:
            error = IncompatiblePeer("receivers with different numbers of ranks pulled it")
            self._machine.fail(request, error, now)
        elif len(request.pulls) == pull.world and not request.addresses:
            self._machine.start(request, [request.pulls[r] for r in range(pull.world)], now)
        return request.error


@dataclass(slots=True)
class _Pull:
    load: Load
    message: wire.PullRequest
    sources: list[Source]
    unanswered: set[Source]
    sent_at: float = 0.0
    tries: int = 0


class Puller:
    """The receiver's side."""

    def __init__(self, machine: ReceiverMachine, address: wire.Address, limits: Limits) -> None:
        self._machine, self._address, self._limits = machine, address, limits
        self._out: list[Any] = machine.out
        self._pulls: dict[int, _Pull] = {}
        self._next_number = 1

    def pull(self, load: Load, sources: list[Source], now: float) -> None:
        ranks, number = self._machine.welcome.layout.ranks, self._next_number
        self._next_number += 1
        message = wire.PullRequest(
            load.req_id or "", number, ranks.rank, ranks.world, self._address
        )
        self._pulls[number] = pull = _Pull(load, message, sources, set(sources))
        self._send(pull, now)

    def cancel(self, req_id: str, sources: list[Source]) -> None:
        self._out.extend(Send(*source, wire.CancelRequest(req_id)) for source in sources)

    def receive(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        if isinstance(message, PDError):
            for each in [each for each in self._pulls.values() if (host, port) in each.unanswered]:
                self._give_up(each, message, now)
        elif isinstance(message, wire.PullResponse) and (pull := self._pulls.get(message.load)):
            if (host, port) in pull.unanswered and message.error:
                self._give_up(pull, message.error.error(), now)
            pull.unanswered.discard((host, port))

    def tick(self, now: float) -> None:
        for pull in list(self._pulls.values()):
            if (pull.load.inbound and not pull.unanswered) or pull.load.outcome is not None:
                del self._pulls[pull.message.load]
            elif now >= pull.sent_at + self._limits.heartbeat_s:
                if not pull.unanswered:
                    # A sender that fails or dies before it begins has no other way to tell us.
                    pull.unanswered, pull.tries = set(pull.sources), 0
                if pull.tries < _PULL_TRIES:
                    self._send(pull, now)
                    continue
                host, port = min(pull.unanswered)
                self._give_up(pull, PeerLost(f"the sender at {host}:{port} did not answer"), now)

    def _send(self, pull: _Pull, now: float) -> None:
        pull.sent_at, pull.tries = now, pull.tries + 1
        self._out.extend(Send(*source, pull.message) for source in sorted(pull.unanswered))

    def _give_up(self, pull: _Pull, error: PDError, now: float) -> None:
        del self._pulls[pull.message.load]
        self._machine.requests.abandon(pull.load, error, now)
