"""The sender's side of the held flow: it keeps a request until a receiver's ranks pull it."""

from __future__ import annotations

from pdtransfer.core import messages as wire
from pdtransfer.core.limits import Limits, share
from pdtransfer.core.send.outbound import Outbound
from pdtransfer.core.send.peers import Peers
from pdtransfer.core.send.requests import Requests
from pdtransfer.core.states import OUTBOUND, OutboundState
from pdtransfer.errors import (
    Cancelled,
    IncompatiblePeer,
    PDError,
    PoolFull,
    ProtocolError,
    TokenRefused,
)
from pdtransfer.model.layout import Layout

_STATE_IS_PAST = (
    "the decoder does not take the prefiller's first token, and a recurrent state cannot be taken "
    "back to before it. Give both engines the same vLLM and the same settings for sampling"
)


class HeldRequests:
    def __init__(self, *, layout: Layout, limits: Limits, requests: Requests, peers: Peers) -> None:
        self._layout = layout
        self._limits = limits
        self._requests = requests
        self._peers = peers
        self._by_id: dict[str, Outbound] = {}
        # Each of these receivers had a queue at this time, since it renewed a lease.
        self._queued_at: dict[str, float] = {}

    def hold(self, request: Outbound, now: float) -> None:
        OUTBOUND.move(request, OutboundState.HELD)
        if earlier := self._by_id.get(request.spec.req_id):
            self._requests.fail(earlier, Cancelled("a new request took its id"), now)
        self._by_id[request.spec.req_id] = request

    def answer(
        self, message: wire.Message | PDError, room: wire.Room | None, now: float
    ) -> wire.Message:
        """Return the reply to a message at the sender's query port. `room` is our engine's."""
        if isinstance(message, wire.RenewRequest):
            return self._renew(message, room, now)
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

    def tick(self, now: float) -> None:
        self._by_id = {
            req_id: request for req_id, request in self._by_id.items() if not request.is_over
        }
        for boot, queued_at in list(self._queued_at.items()):
            if now >= queued_at + self._limits.lease_s:
                del self._queued_at[boot]

    def _renew(
        self, renewal: wire.RenewRequest, room: wire.Room | None, now: float
    ) -> wire.RenewResponse:
        if renewal.receiver in self._peers.by_boot:
            self._queued_at[renewal.receiver] = now
        named = [self._by_id.get(req_id) for req_id in renewal.req_ids]
        held = [each for each in named if each and each.state is OutboundState.HELD]
        for request in held:
            request.renewed_at = now
        if room and room.free_tokens < 0 and self._has_idle_receiver(renewal.receiver):
            self._cut_to(held, share(room.kv_tokens), now)
        pairs = zip(renewal.req_ids, named, strict=True)
        return wire.RenewResponse(gone=[name for name, each in pairs if not each or each.error])

    def _has_idle_receiver(self, but: str) -> bool:
        """Whether we know another decoder, and one that has had no queue of late."""
        return any(
            boot != but and boot not in self._queued_at and peer.welcome.layout.ranks.rank == 0
            for boot, peer in self._peers.by_boot.items()
        )

    def _cut_to(self, held: list[Outbound], most_tokens: int, now: float) -> None:
        """Let one decoder's youngest requests go, since they keep our engine from serving another.

        A held request's decoder is unknown until its prefill is over, so no share can be kept
        beforehand. The oldest request always stays.
        """
        tokens = 0
        for request in held:
            is_oldest = not tokens
            tokens += request.latest.end_token
            if tokens > most_tokens and not is_oldest:
                error = PoolFull("its decoder's queue held over half of the prefiller's blocks")
                self._requests.fail(request, error, now)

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
            self._start(request, pull, now)
        return request.error

    def _start(self, request: Outbound, pull: wire.PullRequest, now: float) -> None:
        if request.spec.hands_over and pull.tokens < request.total_tokens:
            if request.spec.has_state or self._layout.state_chunks or not request.latest.is_last:
                self._requests.fail(request, TokenRefused(_STATE_IS_PAST), now)
                return
            request.drop_last_token(self._layout)
        addresses = [request.pulls[rank] for rank in range(pull.world)]
        self._requests.start(request, addresses, now)
