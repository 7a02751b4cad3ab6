"""The receiver's state machine: it checks what senders say, and passes it to `Requests`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec import structs

from pdtransfer.core import messages as wire
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import STALE, STOCK_PEER, Fault
from pdtransfer.core.receive.inbound import (
    Caller,
    Inbound,
    IncomingLeg,
    Phase,
    Problem,
    Reply,
    Session,
)
from pdtransfer.core.receive.requests import Requests, refusal
from pdtransfer.core.receive.turnstile import too_large
from pdtransfer.errors import (
    Cancelled,
    IncompatiblePeer,
    PDError,
    PeerLost,
    PoolFull,
    PromptMismatch,
    ProtocolError,
)
from pdtransfer.model import sharding
from pdtransfer.model.layout import Layout
from pdtransfer.stats import Stats

_NO_HANDSHAKE = f"shake hands on the init port first. If {STOCK_PEER}"


class ReceiverMachine:
    def __init__(
        self, welcome: wire.Welcome, metadata: bytes, limits: Limits, reuse: bool = True
    ) -> None:
        self.welcome, self._metadata, self._limits = welcome, metadata, limits
        self._layout = welcome.layout
        self._token_bytes = self._layout.token_bytes
        self.out: list[Any] = []
        self.requests = Requests(self._layout, welcome.pages, limits, self.out, reuse)
        self.sessions: dict[str, Session] = {}
        self._closed: PDError | None = None
        self._last_refusal: Fault | None = None
        self._handlers: dict[type, Callable[[Caller, Any, float], None]] = {
            wire.NixlInitRequest: self._hello,
            wire.AllocRequest: self._alloc,
            wire.CommitRequest: self._commit,
            wire.TurnRequest: self._turn,
            wire.Heartbeat: self._heartbeat,
            wire.CancelRequest: self._cancel,
        }

    def receive(self, caller: Caller, message: wire.Message, now: float) -> None:
        if handler := self._handlers.get(type(message)):
            handler(caller, message, now)
        else:
            self.reject(caller, ProtocolError(f"a receiver takes no {type(message).__name__}"))

    def reject(self, caller: Caller, error: PDError) -> None:
        self._reply(caller, wire.ErrorResponse(self._refuse(error)))

    def tick(self, now: float, is_gone: Callable[[wire.Process], bool]) -> None:
        """Enforce deadlines. `is_gone` is true only of a process that is known to have ended."""
        limits = self._limits
        for session in list(self.sessions.values()):
            silent_s = now - session.heard_at
            rank = session.layout.ranks.rank
            # A tick passes between the two, so that a dead sender's last bytes can land.
            if session.seen_gone:
                self._forget(session)
            elif silent_s > limits.heartbeat_s and session.process and is_gone(session.process):
                session.seen_gone = True
                self._lose(session, PeerLost(f"the process of sender rank {rank} ended"), now)
            elif silent_s >= limits.lease_s:
                error = PeerLost(f"sender rank {rank} was silent for pd_lease_sec")
                self._lose(session, error, now)
                if silent_s >= limits.lease_s + limits.quarantine_s:
                    del self.sessions[session.boot]
        self.requests.tick(now)
        self.requests.turnstile.sweep(now, lambda boot, transfer: self._live(boot, transfer, now))

    def close(self, error: PDError, now: float) -> None:
        self._closed = error
        self.requests.close(error, now)

    def reset(self, layout: Layout, now: float) -> None:
        """`layout` may have a new fingerprint, which each sender's next transfer must match."""
        self._layout, self.welcome = layout, structs.replace(self.welcome, layout=layout)
        self.requests.reset(now)

    def stats(self) -> Stats:
        requests, ledger, stats = self.requests, self.requests.ledger, self.requests.stats
        stats.available_pages = ledger.available
        stats.reserved_pages = ledger.pages.count - ledger.available
        stats.filling_pages, stats.held_pages = ledger.filling, ledger.held
        stats.quarantined_pages = ledger.quarantined
        stats.waiting_requests = len(requests.admission)
        stats.active_requests = sum(
            len(each)
            for table in (requests.by_id, requests.waiting_loads)
            for each in table.values()
        )
        return stats

    # ---- messages

    def _hello(self, caller: Caller, message: wire.NixlInitRequest, now: float) -> None:
        hello, welcome = message.pdtransfer, self.welcome
        try:
            self._greet(hello, now)
        except PDError as error:
            self._last_refusal = self._refuse(error)
            response = wire.NixlInitResponse(str(error), b"", error=self._last_refusal)
        else:
            if hello and hello.layout:
                self._last_refusal = None
                response = wire.NixlInitResponse(welcome.boot, self._metadata, welcome)
            else:
                response = wire.NixlInitResponse(welcome.boot, b"", welcome, self._last_refusal)
        self._reply(caller, response)

    def _greet(self, hello: wire.Hello | None, now: float) -> None:
        if hello is None:
            raise IncompatiblePeer(STOCK_PEER)
        if hello.version != wire.VERSION:
            raise IncompatiblePeer(
                f"the sender speaks protocol {hello.version} and the receiver {wire.VERSION}: "
                "upgrade the older one"
            )
        if hello.layout is None:
            return
        plan = sharding.plan(hello.layout, self._layout, hello.bands)
        if known := self.sessions.get(hello.boot):
            known.layout = hello.layout  # its fingerprint may be new
            return
        if len(self.sessions) >= wire.MAX_SENDERS:
            idle = [session for session in self.sessions.values() if not session.feeds]
            if not idle:
                raise PoolFull(f"the receiver is busy with {wire.MAX_SENDERS} other senders")
            del self.sessions[min(idle, key=lambda session: session.heard_at).boot]
        self.sessions[hello.boot] = Session(
            hello.boot, hello.layout, plan, hello.process, now, hello.next_transfer
        )

    def _alloc(self, caller: Caller, ask: wire.AllocRequest, now: float) -> None:
        requests = self.requests
        if not ask.sender:
            return self._reply(caller, refusal(ask, self._refuse(IncompatiblePeer(_NO_HANDSHAKE))))
        session = self._session(ask.sender, ask.receiver, now)
        if session is None or ask.transfer < session.first_transfer:
            return self._reply(caller, refusal(ask, STALE))
        feed = session.feeds.get(ask.transfer)
        if feed is None:
            if session.has_ended(ask.transfer):
                return self._reply(caller, refusal(ask, Fault.of(Cancelled("it has ended"))))
            try:
                feed = self._join(session, ask, now)
            except PDError as error:
                return self._reply(caller, refusal(ask, self._refuse(error, ask.req_id)))
        inbound = feed.inbound
        if not inbound.fault:
            try:
                self._learn(inbound, ask, now)
            except PDError as error:
                if inbound.phase is not Phase.OPEN:
                    return self._reply(caller, refusal(ask, self._refuse(error, ask.req_id)))
                requests.fail(inbound, error, now)
        if inbound.fault:
            self._reply(caller, refusal(ask, inbound.fault))
        elif ask.first < len(inbound.answers) or not ask.keys:
            requests.answer(feed, caller, ask)
        else:
            if feed.ask is None:
                feed.ask_deadline = self._allocation_deadline(ask.timeout_s, now)
            feed.ask = caller, ask

    def _join(self, session: Session, ask: wire.AllocRequest, now: float) -> IncomingLeg:
        """Find the request that other ranks of this sender have begun, or begin it."""
        requests = self.requests
        if self._closed:
            raise self._closed
        sharding.check_model(session.layout, self._layout)  # ours may have changed since
        if ask.first:
            raise PeerLost("the receiver does not know this transfer")
        if len(session.feeds) >= wire.MAX_TRANSFERS:
            raise PoolFull(f"this sender has {wire.MAX_TRANSFERS} transfers unconfirmed")
        begun = [*requests.by_id.get(ask.req_id, ()), requests.for_other_ranks.get(ask.req_id)]
        inbound = next((each for each in begun if each and self._fits(each, session, ask)), None)
        is_new = inbound is None
        if inbound is None:
            if requests.open_count >= self._limits.waiting_requests:
                raise PoolFull("too many requests wait at the receiver: pd_max_waiting_requests")
            inbound = Inbound(
                ask.req_id,
                ask.origin,
                ask.proxy,
                ask.streamed,
                self._layout.chunk_tokens,
                ask.total_chunks,
                ask.total_tokens,
                started_at=now,
                deadline=now + self._limits.progress_s,
                sender=ask.origin or (session.boot if session.layout.ranks.world == 1 else ""),
                has_fingerprint=bool(session.layout.fingerprint),
            )
            requests.open(inbound)
        # A rank that joins a failed request is never told of a page.
        feed = IncomingLeg(session, ask.transfer, inbound, stopped=inbound.fault is not None)
        session.feeds[ask.transfer] = feed
        inbound.feeds.append(feed)
        plans = [each.session.plan for each in inbound.feeds]
        inbound.all_joined = sum(plan.token_bytes for plan in plans) == self._token_bytes and any(
            plan.notifies for plan in plans
        )
        if is_new and (error := requests.for_sender.pop(ask.req_id)):
            requests.fail(inbound, error, now)
        elif not is_new:
            requests.settle(inbound, now)
        return feed

    def _fits(self, inbound: Inbound, session: Session, ask: wire.AllocRequest) -> bool:
        if inbound.all_joined or (inbound.origin, inbound.proxy) != (ask.origin, ask.proxy):
            return False
        ours = session.layout.ranks
        for feed in inbound.feeds:
            theirs = feed.session.layout.ranks
            if theirs == ours or (theirs.tp_size, theirs.pp_size) != (ours.tp_size, ours.pp_size):
                return False
            if sharding.overlap(feed.session.plan, session.plan, self._layout.chunk_tokens):
                return False
        return inbound.keys[: len(ask.keys)] == ask.keys[: len(inbound.keys)]

    def _learn(self, inbound: Inbound, ask: wire.AllocRequest, now: float) -> None:
        """Take in the keys that are new."""
        size, known, end = inbound.chunk_tokens, len(inbound.keys), ask.first + len(ask.keys)
        if ask.first > known or end > wire.MAX_CHUNKS or not 0 < ask.last_chunk_toks <= size:
            raise ProtocolError("an AllocRequest skips chunks, or its sizes are impossible")
        end_token = max(0, (end - 1) * size + ask.last_chunk_toks) if ask.is_last_batch else None
        if (
            inbound.keys[ask.first : end] != ask.keys[: known - ask.first]
            or (ask.is_last_batch and (end < known or inbound.end_token not in (None, end_token)))
            or (inbound.end_token is not None and end > known)
        ):
            raise PromptMismatch("the sender's ranks disagree about the prompt")
        if inbound.end_token is not None or (0 < known >= end and end_token is None):
            return  # a repeat, or what another rank has said
        inbound.keys += ask.keys[known - ask.first :]
        if end_token is not None:
            inbound.end_token, inbound.total_chunks = end_token, end
        requests = self.requests
        requests.match_keys(inbound, now)
        chunks = max(inbound.total_chunks, end)
        if chunks > self.welcome.pages and not inbound.streamed and not inbound.load:
            raise too_large(chunks, self.welcome.pages)
        if inbound.phase is Phase.OPEN:
            requests.admission.offer(inbound)
            requests.settle(inbound, now)

    def _commit(self, caller: Caller, commit: wire.CommitRequest, now: float) -> None:
        response = wire.CommitResponse(commit.transfer, commit.batch)
        session = self._session(commit.sender, commit.receiver, now)
        feed = session.feeds.get(commit.transfer) if session else None
        if feed is None:
            unknown = PeerLost("the receiver does not know this transfer")
            response.error = Fault.of(unknown) if session else STALE
            return self._reply(caller, response)
        inbound = feed.inbound
        if inbound.phase is Phase.OPEN:
            try:
                self._record(feed, commit, now)
            except PDError as error:
                self.requests.fail(inbound, error, now)
        if commit.wait and inbound.phase is Phase.OPEN:
            feed.waiter = caller, commit.batch
            return
        response.error, response.notify = inbound.fault, self.requests.notifies(feed)
        self._reply(caller, response)

    def _record(self, feed: IncomingLeg, commit: wire.CommitRequest, now: float) -> None:
        inbound, slices = feed.inbound, feed.session.plan.slices
        if (
            len(commit.checksums) != len(commit.slices)
            or any(len(row) != len(commit.chunks) for row in commit.checksums)
            or any(number >= len(slices) for number in commit.slices)
            or any(index >= len(inbound.answers) for index in commit.chunks)
        ):
            raise ProtocolError("a commit names slices or chunks that were never granted")
        news = False
        for number, row in zip(commit.slices, commit.checksums, strict=True):
            piece = slices[number]
            for index, checksum in zip(commit.chunks, row, strict=True):
                filling = inbound.filling.get(index)
                if filling is not None and piece not in filling.checksums:
                    news = True
                    filling.checksums[piece] = checksum
                    filling.missing -= piece.token_bytes
                    if not filling.missing:
                        self.requests.seal(inbound, index)
        if news:
            self.requests.admission.offer(inbound)
            self.requests.settle(inbound, now)

    def _turn(self, caller: Caller, message: wire.TurnRequest, now: float) -> None:
        session = self._session(message.sender, message.receiver, now)
        is_old = session and message.transfer < session.first_transfer
        if session is None or is_old or session.has_ended(message.transfer):
            return self._reply(caller, wire.TurnResponse(message.transfer, STALE))
        deadline = self._allocation_deadline(message.timeout_s, now)
        self.requests.turnstile.enter(caller, message, deadline)

    def _heartbeat(self, caller: Caller, beat: wire.Heartbeat, now: float) -> None:
        session = self._session(beat.sender, beat.receiver, now)
        if session is None:
            return self._reply(caller, wire.HeartbeatResponse(beat.receiver, beat.beat, {}, STALE))
        if beat.beat > session.beat:
            session.beat, session.next_transfer = beat.beat, beat.next_transfer
            session.live = frozenset(beat.live)
        failed = {}
        for feed in list(session.feeds.values()):
            inbound = feed.inbound
            if feed.transfer in beat.failed and inbound.phase is Phase.OPEN:
                self.requests.fail(inbound, beat.failed[feed.transfer].error(), now)
            if session.has_ended(feed.transfer):
                self._stop(feed)
            elif inbound.fault:
                failed[feed.transfer] = inbound.fault
        self._reply(caller, wire.HeartbeatResponse(beat.receiver, beat.beat, failed))

    def _cancel(self, caller: Caller, message: wire.CancelRequest, now: float) -> None:
        found = self.requests.cancel(message.req_id, now, by_proxy=True)
        self._reply(caller, wire.CancelResponse(found))

    # ---- senders

    def _session(self, sender: str, receiver: str, now: float) -> Session | None:
        session = self.sessions.get(sender) if receiver == self.welcome.boot else None
        if session is None or session.seen_gone:
            return None
        session.heard_at = now
        return session

    def _live(self, boot: str, transfer: int, now: float) -> bool:
        session = self.sessions.get(boot)
        if session is None or session.has_ended(transfer):
            return False
        return now - session.heard_at < self._limits.lease_s

    def _stop(self, feed: IncomingLeg) -> None:
        del feed.session.feeds[feed.transfer]
        feed.stopped = True
        feed.ask = feed.waiter = None
        if feed.inbound.phase is Phase.ENDED:
            self.requests.review_quarantine(feed.inbound)
        if feed.inbound.all_joined and all(each.stopped for each in feed.inbound.feeds):
            feed.inbound.feeds = []  # or the garbage collector would have a cycle to find

    def _lose(self, session: Session, error: PDError, now: float) -> None:
        for feed in session.feeds.values():
            if feed.inbound.phase is Phase.OPEN:
                self.requests.fail(feed.inbound, error, now)

    def _forget(self, session: Session) -> None:
        for feed in list(session.feeds.values()):
            self._stop(feed)
        del self.sessions[session.boot]

    def _allocation_deadline(self, timeout_s: float | None, now: float) -> float:
        return now + min(self._limits.allocation_s, timeout_s or self._limits.allocation_s)

    def _refuse(self, error: PDError, req_id: str = "") -> Fault:
        self.requests.stats.count_failure(error)
        self.out.append(Problem(req_id, error))
        return Fault.of(error)

    def _reply(self, caller: Caller, message: wire.Message) -> None:
        self.out.append(Reply(caller, message))
