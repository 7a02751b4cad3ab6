"""Takes in each AllocRequest: it joins a sender's ranks into one request, and checks their keys."""

from __future__ import annotations

from typing import Any

from pdtransfer.core import messages as wire
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import STALE, STOCK_PEER, AllocRequest, Fault
from pdtransfer.core.receive.inbound import Ask, Inbound, IncomingLeg, Session
from pdtransfer.core.receive.loads import Loads
from pdtransfer.core.receive.requests import Requests
from pdtransfer.core.receive.sessions import Sessions
from pdtransfer.core.receive.turnstile import too_large
from pdtransfer.core.states import InboundState
from pdtransfer.errors import (
    Cancelled,
    IncompatiblePeer,
    PDError,
    PeerLost,
    PoolFull,
    PromptMismatch,
    ProtocolError,
    UsageError,
)
from pdtransfer.model import sharding

_NO_HANDSHAKE = f"shake hands on the init port first. If {STOCK_PEER}"


class Allocs:
    def __init__(
        self,
        *,
        limits: Limits,
        sessions: Sessions,
        requests: Requests,
        loads: Loads,
        out: list[Any],
    ) -> None:
        self._layout = sessions.welcome.layout
        self._limits = limits
        self._sessions = sessions
        self._requests = requests
        self._loads = loads
        self._out = out
        # The slices of all of a request's legs add up to so many bytes.
        self._all_slices_bytes = self._layout.chunk_bytes + self._layout.state_chunk_bytes
        self._closed: PDError | None = None

    def close(self, error: PDError) -> None:
        """Refuse every new transfer with this error."""
        self._closed = error

    def receive(self, ask: Ask, now: float) -> None:
        """Answer or refuse a question at once, or leave it with its leg to wait for pages."""
        message = ask.message
        if not message.sender:
            self._refuse(ask, "", IncompatiblePeer(_NO_HANDSHAKE))
            return
        session = self._sessions.find(message.sender, message.receiver, now)
        if session is None or message.transfer < session.first_transfer:
            self._out.append(ask.refuse(STALE))
            return
        leg = session.legs.get(message.transfer)
        if leg is None and session.has_ended(message.transfer):
            self._out.append(ask.refuse(Fault.of(Cancelled("it has ended"))))
            return
        try:
            leg = leg or self._join(session, message, now)
            self._learn_or_fail(leg.inbound, message, now)
        except PDError as error:
            self._refuse(ask, message.req_id, error)
            return
        inbound = leg.inbound
        if inbound.fault:
            self._out.append(ask.refuse(inbound.fault))
        elif message.first < len(inbound.answers) or not message.keys:
            self._out.append(leg.answer(ask))
        else:
            # A repeat of the question does not move its deadline.
            if leg.ask is None:
                leg.asked_at = now
                leg.patience_s = self._limits.allocation_wait_s(message.timeout_s)
            leg.ask = ask

    def _refuse(self, ask: Ask, req_id: str, error: PDError) -> None:
        self._requests.note_failure(req_id, error)
        self._out.append(ask.refuse(Fault.of(error)))

    # ---- a new leg

    def _join(self, session: Session, message: AllocRequest, now: float) -> IncomingLeg:
        """Add a leg to the request that other ranks of this sender have begun, or to a new one."""
        requests = self._requests
        self._check_new_leg(session, message)
        begun = self._begun_by_other_ranks(session, message)
        inbound = begun or self._open(session, message, now)
        leg = IncomingLeg(
            session=session,
            transfer=message.transfer,
            inbound=inbound,
            # A rank that joins a failed request is never told of a page.
            stopped=inbound.fault is not None,
        )
        session.legs[leg.transfer] = leg
        inbound.legs.append(leg)
        plans = [each.session.plan for each in inbound.legs]
        is_covered = sum(plan.nbytes for plan in plans) == self._all_slices_bytes
        inbound.all_joined = is_covered and any(plan.notifies for plan in plans)
        if begun:
            requests.settle(inbound, now)
        elif error := self._why_unwanted(message):
            requests.fail(inbound, error, now)
        return leg

    def _why_unwanted(self, message: AllocRequest) -> PDError | None:
        """Return the error with which a request was called off before it came."""
        error = self._requests.for_sender.pop(message.req_id)
        if error is None and message.attempt:
            return self._requests.for_later_attempts.get(message.req_id)
        return error

    def _check_new_leg(self, session: Session, message: AllocRequest) -> None:
        if self._closed:
            raise self._closed
        # Our fingerprint may have changed since the handshake.
        sharding.check_model(session.layout, self._sessions.welcome.layout)
        if message.first:
            raise PeerLost("the receiver does not know this transfer")
        if len(session.legs) >= wire.MAX_TRANSFERS:
            raise PoolFull(f"this sender has {wire.MAX_TRANSFERS} transfers unconfirmed")

    def _begun_by_other_ranks(self, session: Session, message: AllocRequest) -> Inbound | None:
        for inbound in self._requests.by_id.get(message.req_id, ()):
            if _may_join(inbound, session, message):
                return inbound
        failed = self._requests.for_other_ranks.get(message.req_id)
        if failed and _may_join(failed, session, message):
            return failed
        return None

    def _open(self, session: Session, message: AllocRequest, now: float) -> Inbound:
        if self._requests.open_count >= self._limits.waiting_requests:
            raise PoolFull("too many requests wait at the receiver: pd_max_waiting_requests")
        sender = message.origin
        if not sender and session.layout.ranks.world == 1:
            sender = session.boot
        inbound = Inbound(
            req_id=message.req_id,
            origin=message.origin,
            proxy=message.proxy,
            streamed=message.streamed,
            chunk_tokens=self._layout.chunk_tokens,
            total_chunks=message.total_chunks,
            total_tokens=message.total_tokens,
            started_at=now,
            moved_at=now,
            attempt=message.attempt,
            sender=sender,
            state_chunks=self._layout.state_chunks if message.total_tokens else 0,
        )
        self._requests.open(inbound)
        return inbound

    # ---- new keys

    def _learn_or_fail(self, inbound: Inbound, message: AllocRequest, now: float) -> None:
        """A wrong message fails an open request. It is only refused if the request is complete."""
        if inbound.fault:
            return
        try:
            self._learn(inbound, message, now)
        except PDError as error:
            if inbound.state is not InboundState.OPEN:
                raise
            self._requests.fail(inbound, error, now)

    def _learn(self, inbound: Inbound, message: AllocRequest, now: float) -> None:
        """Take in the keys that are new."""
        known = len(inbound.keys)
        end = message.first + len(message.keys)
        is_possible = end <= wire.MAX_CHUNKS and 0 < message.last_chunk_toks <= inbound.chunk_tokens
        if message.first > known or not is_possible:
            raise ProtocolError("an AllocRequest skips chunks, or its sizes are impossible")
        end_token = None
        if message.is_last_batch:
            full_chunks = end - inbound.state_chunks - 1
            end_token = max(0, full_chunks * inbound.chunk_tokens + message.last_chunk_toks)
        if self._layout.state_chunks and end:
            self._check_length(inbound, end, end_token)
        if not _agrees_with_other_ranks(inbound, message, end_token):
            raise PromptMismatch("the sender's ranks disagree about the prompt")
        adds_nothing = known > 0 and end <= known and end_token is None
        if inbound.end_token is not None or adds_nothing:
            # The message is a repeat, or another rank has said the same.
            return
        inbound.keys += message.keys[known - message.first :]
        if end_token is not None:
            inbound.end_token = end_token
            inbound.total_chunks = end
        self._loads.match_keys(inbound, now)
        if not inbound.streamed and not inbound.load:
            self._check_fits_whole(inbound, max(inbound.total_chunks, end))
        if inbound.state is InboundState.OPEN:
            self._requests.admission.offer(inbound)
            self._requests.settle(inbound, now)

    def _check_length(self, inbound: Inbound, chunks: int, end_token: int | None) -> None:
        """Check the prompt's length, which alone tells a state's chunks from those of tokens."""
        if not inbound.total_tokens:
            raise UsageError("with a recurrent state, chunked prefill needs total_tokens")
        most = self._layout.chunks(inbound.total_tokens) + inbound.state_chunks
        if chunks > most or end_token not in (None, inbound.total_tokens):
            raise ProtocolError("an AllocRequest's chunks do not add up to its total_tokens")

    def _check_fits_whole(self, inbound: Inbound, chunks: int) -> None:
        pages = self._layout.pages_for(max(chunks - inbound.state_chunks, 0))
        if pages > self._requests.pages.total:
            raise too_large(pages, self._requests.pages.total)


def _may_join(inbound: Inbound, session: Session, message: AllocRequest) -> bool:
    """Whether a message can be another rank's share of this request."""
    if inbound.all_joined or inbound.origin != message.origin or inbound.proxy != message.proxy:
        return False
    if inbound.attempt != message.attempt:
        return False
    new = session.layout.ranks
    for leg in inbound.legs:
        joined = leg.session.layout.ranks
        is_split_alike = joined.tp_size == new.tp_size and joined.pp_size == new.pp_size
        if joined == new or not is_split_alike:
            return False
        if sharding.overlap(leg.session.plan, session.plan):
            return False
    if inbound.total_tokens and message.total_tokens not in (0, inbound.total_tokens):
        return False
    return inbound.keys[: len(message.keys)] == message.keys[: len(inbound.keys)]


def _agrees_with_other_ranks(
    inbound: Inbound, message: AllocRequest, end_token: int | None
) -> bool:
    """Whether a message has the keys and the end that the request is known to have."""
    known = len(inbound.keys)
    end = message.first + len(message.keys)
    if inbound.keys[message.first : end] != message.keys[: known - message.first]:
        return False
    if message.is_last_batch and (end < known or inbound.end_token not in (None, end_token)):
        return False
    return inbound.end_token is None or end <= known
