"""The receiver's side of the held flow.

A claim renews its request's lease at each sender rank, and then its load asks them for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Send
from pdtransfer.core.limits import Limits
from pdtransfer.core.receive.inbound import Load, Source
from pdtransfer.core.receive.loads import Loads
from pdtransfer.core.receive.requests import Requests
from pdtransfer.errors import DeadlineExceeded, PDError, PeerLost
from pdtransfer.model.layout import Ranks

# This function says why a source may not be dialled, or returns None if it may.
SourceRefusal = Callable[[str, int], PDError | None]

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
        *,
        boot: str,
        requests: Requests,
        loads: Loads,
        ranks: Ranks,
        address: wire.Address,
        limits: Limits,
        out: list[Any],
        refusal: SourceRefusal,
    ) -> None:
        self._refusal = refusal
        self._boot = boot
        self._requests = requests
        self._loads = loads
        self._ranks = ranks
        self._address = address
        self._limits = limits
        self._out = out
        self._pulls: dict[int, _Pull] = {}
        self._next_number = 1
        self._renewed_at = -inf

    def pull(self, load: Load, sources: list[Source], now: float) -> None:
        for source in sources:
            if refusal := self._refusal(*source):
                self._loads.abandon(load, refusal, now)
                return
        message = wire.PullRequest(
            req_id=load.req_id or "",
            load=self._next_number,
            rank=self._ranks.rank,
            world=self._ranks.world,
            address=self._address,
            tokens=len(load.prompt),
        )
        self._next_number += 1
        pull = _Pull(load=load, message=message, sources=sources, unanswered=set(sources))
        self._pulls[message.load] = pull
        self._send(pull, now)

    def cancel(self, req_id: str, sources: Sequence[Source]) -> None:
        for host, port in sources:
            if not self._refusal(host, port):
                self._out.append(Send(host, port, wire.CancelRequest(req_id)))

    def receive(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        source = host, port
        if isinstance(message, PDError):
            for pull in list(self._pulls.values()):
                if source in pull.unanswered:
                    self._give_up(pull, message, now)
        elif isinstance(message, wire.PullResponse) and message.load in self._pulls:
            pull = self._pulls[message.load]
            if source in pull.unanswered and message.error:
                self._give_up(pull, message.error.error(), now)
            pull.unanswered.discard(source)
        elif isinstance(message, wire.RenewResponse):
            for req_id in message.gone:
                self._lose_claim(req_id, source)

    def tick(self, now: float) -> None:
        for pull in list(self._pulls.values()):
            has_begun = pull.load.inbound is not None and not pull.unanswered
            if has_begun or pull.load.outcome is not None:
                del self._pulls[pull.message.load]
            elif now >= pull.sent_at + self._limits.heartbeat_s:
                self._repeat(pull, now)
        # All ranks take the same steps, so the first can speak for them.
        is_due = self._ranks.rank == 0 and now >= self._renewed_at + self._limits.heartbeat_s
        if is_due and self._requests.pulse.at > self._renewed_at:
            self._renew(now)

    def _renew(self, now: float) -> None:
        by_source: dict[Source, list[str]] = {}
        for req_id, claim in self._requests.claims.by_id.items():
            if claim.inbound is None and claim.error is None:
                for source in claim.sources:
                    by_source.setdefault(source, []).append(req_id)
        for (host, port), req_ids in by_source.items():
            self._renewed_at = now
            if not self._refusal(host, port):
                message = wire.RenewRequest(receiver=self._boot, req_ids=req_ids[: wire.MAX_QUEUED])
                self._out.append(Send(host, port, message))

    def _lose_claim(self, req_id: str, source: Source) -> None:
        """One sender rank has let a request go, so the others need not keep it."""
        claims = self._requests.claims
        claim = claims.by_id.get(req_id)
        if claim and source in claim.sources and claim.inbound is None and claim.error is None:
            error = DeadlineExceeded("its sender let it go while it waited in the decoder's queue")
            self._requests.note_failure(req_id, error)
            claims.fail(claim, error)
            self.cancel(req_id, claim.sources)

    def _repeat(self, pull: _Pull, now: float) -> None:
        if not pull.unanswered:
            # A sender that fails or dies before it begins has no other way to tell us.
            pull.unanswered = set(pull.sources)
            pull.tries = 0
        if pull.tries < _PULL_TRIES:
            self._send(pull, now)
        else:
            host, port = min(pull.unanswered)
            self._give_up(pull, PeerLost(f"the sender at {host}:{port} did not answer"), now)

    def _send(self, pull: _Pull, now: float) -> None:
        pull.sent_at = now
        pull.tries += 1
        for host, port in sorted(pull.unanswered):
            self._out.append(Send(host, port, pull.message))

    def _give_up(self, pull: _Pull, error: PDError, now: float) -> None:
        del self._pulls[pull.message.load]
        self._loads.abandon(pull.load, error, now)
