"""The receiver's side of the held flow: a load asks each sender rank for its request."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Send
from pdtransfer.core.limits import Limits
from pdtransfer.core.receive.inbound import Load
from pdtransfer.core.receive.requests import Requests
from pdtransfer.errors import PDError, PeerLost
from pdtransfer.model.layout import Ranks

Source = tuple[str, int]  # a sender rank's host and query port
SourceRefusal = Callable[[str, int], PDError | None]  # says why a source may not be dialled

# The sender was up a moment ago, when it gave its address, so a short silence means it is gone.
_PULL_TRIES = 5


@dataclass(slots=True)
class _Pull:
    load: Load
    message: wire.PullRequest
    sources: list[Source]
    unanswered: set[Source]
    sent_at: float = 0.0
    tries: int = 0


class Pulls:
    def __init__(
        self,
        requests: Requests,
        ranks: Ranks,
        address: wire.Address,
        limits: Limits,
        out: list[Any],
        refusal: SourceRefusal,
    ) -> None:
        self._refusal = refusal
        self._requests = requests
        self._ranks = ranks
        self._address = address
        self._limits = limits
        self._out = out
        self._pulls: dict[int, _Pull] = {}
        self._next_number = 1

    def pull(self, load: Load, sources: list[Source], now: float) -> None:
        for source in sources:
            if refusal := self._refusal(*source):
                return self._requests.abandon(load, refusal, now)
        ranks = self._ranks
        number = self._next_number
        self._next_number += 1
        message = wire.PullRequest(
            req_id=load.req_id or "",
            load=number,
            rank=ranks.rank,
            world=ranks.world,
            address=self._address,
        )
        self._pulls[number] = pull = _Pull(
            load=load, message=message, sources=sources, unanswered=set(sources)
        )
        self._send(pull, now)

    def cancel(self, req_id: str, sources: list[Source]) -> None:
        allowed = [source for source in sources if not self._refusal(*source)]
        self._out.extend(Send(*source, wire.CancelRequest(req_id)) for source in allowed)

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
                    pull.unanswered = set(pull.sources)
                    pull.tries = 0
                if pull.tries < _PULL_TRIES:
                    self._send(pull, now)
                    continue
                host, port = min(pull.unanswered)
                self._give_up(pull, PeerLost(f"the sender at {host}:{port} did not answer"), now)

    def _send(self, pull: _Pull, now: float) -> None:
        pull.sent_at = now
        pull.tries = pull.tries + 1
        self._out.extend(Send(*source, pull.message) for source in sorted(pull.unanswered))

    def _give_up(self, pull: _Pull, error: PDError, now: float) -> None:
        del self._pulls[pull.message.load]
        self._requests.abandon(pull.load, error, now)
