"""The receiver's state machine: it checks what senders say, and passes it to `Requests`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec import structs

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Caller, Problem, Reply, Resolve
from pdtransfer.core.base import Machine, as_failure
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import STALE, STOCK_PEER, Fault
from pdtransfer.core.receive.by_key import KeyedReads
from pdtransfer.core.receive.inbound import Inbound, IncomingLeg, Load, Session
from pdtransfer.core.receive.pulls import Pulls, Source, SourceRefusal
from pdtransfer.core.receive.requests import Requests, refusal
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
from pdtransfer.model.keys import Tokens
from pdtransfer.model.layout import Layout
from pdtransfer.stats import Stats

_NO_HANDSHAKE = f"shake hands on the init port first. If {STOCK_PEER}"


class ReceiverMachine(Machine):
    def __init__(
        self,
        welcome: wire.Welcome,
        metadata: bytes,
        address: wire.Address,
        limits: Limits,
        *,
        is_gone: Callable[[wire.Process], bool],
        reuse: bool = True,
        source_refusal: SourceRefusal = lambda host, port: None,
    ) -> None:
        """`is_gone` is true only of a process that is known to have ended."""
        self.welcome = welcome
        self._metadata = metadata
        self._limits = limits
        self._layout = welcome.layout
        self._is_gone = is_gone
        self._slice_bytes = self._layout.chunk_bytes + self._layout.state_chunk_bytes
        self.out = []
        self.tick_s = limits.tick_s
        self.requests = Requests(
            layout=self._layout, pages=welcome.pages, limits=limits, out=self.out, reuse=reuse
        )
        self.by_key = KeyedReads(self._layout, self.requests, limits.progress_s, self.out)
        ranks = self._layout.ranks
        self._pulls = Pulls(
            requests=self.requests,
            ranks=ranks,
            address=address,
            limits=limits,
            out=self.out,
            refusal=source_refusal,
        )
        self.status = wire.StatusResponse()  # the engine's, for whoever pings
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
            wire.StatusRequest: lambda caller, message, now: self._reply(caller, self.status),
        }

    # ---- the engine

    def load(self, load: Load, tokens: Tokens, sources: list[Source], now: float) -> None:
        try:
            load.prompt.extend(tokens)
        except Exception as error:
            return self.out.append(Resolve(load.future, as_failure(error)))
        self.requests.load(load, now)
        if load.inbound is None and load.outcome is None:
            if sources:
                self._pulls.pull(load, sources, now)
            load.prompt.hash_ahead()  # while there is nothing else to do

    def release(self, req_id: str, sources: list[Source], now: float) -> None:
        self.requests.cancel(req_id, now, by_proxy=False)
        self._pulls.cancel(req_id, sources)
        self.advance(now)

    # ---- the loop

    def on_request(self, caller: Caller, message: wire.Message | PDError, now: float) -> None:
        if handler := self._handlers.get(type(message)):
            return handler(caller, message, now)
        if not isinstance(message, PDError):
            message = ProtocolError(f"a receiver takes no {type(message).__name__}")
        self._reply(caller, wire.ErrorResponse(self._refuse(message)))

    def on_reply(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        self._pulls.receive(host, port, message, now)

    def advance(self, now: float) -> None:
        self.by_key.collect()
        self.requests.advance(now)

    def tick(self, now: float) -> None:
        limits = self._limits
        is_gone = self._is_gone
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
        self._pulls.tick(now)
        self.by_key.tick(now)

    def close(self, error: PDError, now: float) -> None:
        self._closed = error
        self.requests.close(error, now)

    def is_quiet(self, closing_s: float) -> bool:
        # One heartbeat is enough for a live sender to hear of the failure and confirm.
        return not self.requests.ledger.quarantined or closing_s >= 2 * self._limits.heartbeat_s

    def reset(self, layout: Layout, now: float) -> None:
        """`layout` may have a new fingerprint, which each sender's next transfer must match."""
        self._layout, self.welcome = layout, structs.replace(self.welcome, layout=layout)
        self.requests.reset(now)

    def stats(self) -> Stats:
        self.by_key.collect()
        requests = self.requests
        ledger = self.requests.ledger
        stats = self.requests.stats
        stats.available_pages = requests.admission.available
        stats.reserved_pages = requests.pages.count - stats.available_pages
        stats.filling_pages = ledger.filling
        stats.quarantined_pages = ledger.quarantined
        in_use = requests.pages.total - requests.pages.count
        stats.held_pages = in_use - ledger.filling - ledger.quarantined
        stats.waiting_requests = len(requests.admission)
        stats.active_requests = sum(
            len(each)
            for table in (requests.by_id, requests.waiting_loads)
            for each in table.values()
        )
        return stats

    # ---- messages

    def _hello(self, caller: Caller, message: wire.NixlInitRequest, now: float) -> None:
        hello = message.pdtransfer
        welcome = self.welcome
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
                response = wire.NixlInitResponse(
                    remote_agent_name=welcome.boot,
                    remote_meta_bytes=b"",
                    pdtransfer=welcome,
                    error=self._last_refusal,
                )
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
            idle = [session for session in self.sessions.values() if not session.legs]
            if not idle:
                raise PoolFull(f"the receiver is busy with {wire.MAX_SENDERS} other senders")
            del self.sessions[min(idle, key=lambda session: session.heard_at).boot]
        self.sessions[hello.boot] = Session(
            boot=hello.boot,
            layout=hello.layout,
            plan=plan,
            process=hello.process,
            heard_at=now,
            first_transfer=hello.next_transfer,
        )

    def _alloc(self, caller: Caller, ask: wire.AllocRequest, now: float) -> None:
        requests = self.requests
        if not ask.sender:
            return self._reply(caller, refusal(ask, self._refuse(IncompatiblePeer(_NO_HANDSHAKE))))
        session = self._session(ask.sender, ask.receiver, now)
        if session is None or ask.transfer < session.first_transfer:
            return self._reply(caller, refusal(ask, STALE))
        leg = session.legs.get(ask.transfer)
        if leg is None:
            if session.has_ended(ask.transfer):
                return self._reply(caller, refusal(ask, Fault.of(Cancelled("it has ended"))))
            try:
                leg = self._join(session, ask, now)
            except PDError as error:
                return self._reply(caller, refusal(ask, self._refuse(error, ask.req_id)))
        inbound = leg.inbound
        if not inbound.fault:
            try:
                self._learn(inbound, ask, now)
            except PDError as error:
                if inbound.state is not InboundState.OPEN:
                    return self._reply(caller, refusal(ask, self._refuse(error, ask.req_id)))
                requests.fail(inbound, error, now)
        if inbound.fault:
            self._reply(caller, refusal(ask, inbound.fault))
        elif ask.first < len(inbound.answers) or not ask.keys:
            requests.answer(leg, caller, ask)
        else:
            if leg.ask is None:
                leg.ask_deadline = self._allocation_deadline(ask.timeout_s, now)
            leg.ask = caller, ask

    def _join(self, session: Session, ask: wire.AllocRequest, now: float) -> IncomingLeg:
        """Find the request that other ranks of this sender have begun, or begin it."""
        requests = self.requests
        if self._closed:
            raise self._closed
        sharding.check_model(session.layout, self._layout)  # ours may have changed since
        if ask.first:
            raise PeerLost("the receiver does not know this transfer")
        if len(session.legs) >= wire.MAX_TRANSFERS:
            raise PoolFull(f"this sender has {wire.MAX_TRANSFERS} transfers unconfirmed")
        begun = [*requests.by_id.get(ask.req_id, ()), requests.for_other_ranks.get(ask.req_id)]
        inbound = next((each for each in begun if each and self._fits(each, session, ask)), None)
        is_new = inbound is None
        if inbound is None:
            if requests.open_count >= self._limits.waiting_requests:
                raise PoolFull("too many requests wait at the receiver: pd_max_waiting_requests")
            inbound = Inbound(
                req_id=ask.req_id,
                origin=ask.origin,
                proxy=ask.proxy,
                streamed=ask.streamed,
                chunk_tokens=self._layout.chunk_tokens,
                total_chunks=ask.total_chunks,
                total_tokens=ask.total_tokens,
                started_at=now,
                deadline=now + self._limits.progress_s,
                sender=ask.origin or (session.boot if session.layout.ranks.world == 1 else ""),
                state_chunks=self._layout.state_chunks if ask.total_tokens else 0,
            )
            requests.open(inbound)
        # A rank that joins a failed request is never told of a page.
        leg = IncomingLeg(session, ask.transfer, inbound, stopped=inbound.fault is not None)
        session.legs[ask.transfer] = leg
        inbound.legs.append(leg)
        plans = [each.session.plan for each in inbound.legs]
        is_covered = sum(plan.nbytes for plan in plans) == self._slice_bytes
        inbound.all_joined = is_covered and any(plan.notifies for plan in plans)
        if is_new and (error := requests.for_sender.pop(ask.req_id)):
            requests.fail(inbound, error, now)
        elif not is_new:
            requests.settle(inbound, now)
        return leg

    def _fits(self, inbound: Inbound, session: Session, ask: wire.AllocRequest) -> bool:
        if inbound.all_joined or (inbound.origin, inbound.proxy) != (ask.origin, ask.proxy):
            return False
        ours = session.layout.ranks
        for leg in inbound.legs:
            theirs = leg.session.layout.ranks
            if theirs == ours or (theirs.tp_size, theirs.pp_size) != (ours.tp_size, ours.pp_size):
                return False
            if sharding.overlap(leg.session.plan, session.plan):
                return False
        if inbound.total_tokens and ask.total_tokens not in (0, inbound.total_tokens):
            return False
        return inbound.keys[: len(ask.keys)] == ask.keys[: len(inbound.keys)]

    def _learn(self, inbound: Inbound, ask: wire.AllocRequest, now: float) -> None:
        """Take in the keys that are new."""
        size = inbound.chunk_tokens
        known = len(inbound.keys)
        end = ask.first + len(ask.keys)
        if ask.first > known or end > wire.MAX_CHUNKS or not 0 < ask.last_chunk_toks <= size:
            raise ProtocolError("an AllocRequest skips chunks, or its sizes are impossible")
        full_chunks = end - inbound.state_chunks - 1
        end_token = max(0, full_chunks * size + ask.last_chunk_toks) if ask.is_last_batch else None
        if self._layout.state_chunks and end:
            self._check_length(inbound, end, end_token)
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
            inbound.end_token = end_token
            inbound.total_chunks = end
        requests = self.requests
        requests.match_keys(inbound, now)
        chunks = max(inbound.total_chunks, end)
        pages = self._layout.pages_for(max(chunks - inbound.state_chunks, 0))
        if pages > self.welcome.pages and not inbound.streamed and not inbound.load:
            raise too_large(pages, self.welcome.pages)
        if inbound.state is InboundState.OPEN:
            requests.admission.offer(inbound)
            requests.settle(inbound, now)

    def _check_length(self, inbound: Inbound, chunks: int, end_token: int | None) -> None:
        """Only the prompt's length tells the chunks of a state from those of tokens."""
        if not inbound.total_tokens:
            raise UsageError("with a recurrent state, chunked prefill needs total_tokens")
        most = self._layout.chunks(inbound.total_tokens) + inbound.state_chunks
        if chunks > most or end_token not in (None, inbound.total_tokens):
            raise ProtocolError("an AllocRequest's chunks do not add up to its total_tokens")

    def _commit(self, caller: Caller, commit: wire.CommitRequest, now: float) -> None:
        response = wire.CommitResponse(commit.transfer, commit.batch)
        session = self._session(commit.sender, commit.receiver, now)
        leg = session.legs.get(commit.transfer) if session else None
        if leg is None:
            unknown = PeerLost("the receiver does not know this transfer")
            response.error = Fault.of(unknown) if session else STALE
            return self._reply(caller, response)
        inbound = leg.inbound
        if inbound.state is InboundState.OPEN:
            try:
                self._record(leg, commit, now)
            except PDError as error:
                self.requests.fail(inbound, error, now)
        if commit.wait and inbound.state is InboundState.OPEN:
            leg.waiter = caller, commit.batch
            return
        response.error, response.notify = inbound.fault, self.requests.notifies(leg)
        self._reply(caller, response)

    def _record(self, leg: IncomingLeg, commit: wire.CommitRequest, now: float) -> None:
        inbound = leg.inbound
        slices = leg.session.plan.slices
        if (
            len(commit.checksums) != len(commit.slices)
            or any(len(row) != len(commit.chunks) for row in commit.checksums)
            or any(number >= len(slices) for number in commit.slices)
            or any(index >= len(inbound.answers) for index in commit.chunks)
        ):
            raise ProtocolError("a commit names slices or chunks that were never granted")
        flags = commit.compressed or [[False] * len(commit.chunks)] * len(commit.slices)
        if list(map(len, flags)) != list(map(len, commit.checksums)):
            raise ProtocolError("a commit must say of each part whether it is compressed")
        if commit.compressed and not self.welcome.compression:
            raise ProtocolError("a commit has compressed parts, but pd_compression is off here")
        news = False
        for number, row, row_flags in zip(commit.slices, commit.checksums, flags, strict=True):
            piece = slices[number]
            for index, checksum, is_compressed in zip(commit.chunks, row, row_flags, strict=True):
                chunk = inbound.filling.get(index)
                if chunk is not None and piece not in chunk.checksums:
                    if piece.is_state != (not chunk.tokens):
                        raise ProtocolError("a commit puts a slice into the wrong kind of chunk")
                    news = True
                    chunk.checksums[piece] = checksum
                    if is_compressed:
                        chunk.compressed += (piece,)
                    chunk.committed_bytes += piece.nbytes
                    if chunk.committed_bytes == chunk.page_bytes:
                        self.requests.commit(inbound, index)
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
            return self._reply(
                caller,
                wire.HeartbeatResponse(
                    receiver=beat.receiver, beat=beat.beat, failed={}, error=STALE
                ),
            )
        if beat.beat > session.beat:
            session.beat = beat.beat
            session.next_transfer = beat.next_transfer
            session.live = frozenset(beat.live)
        failed = {}
        for leg in list(session.legs.values()):
            inbound = leg.inbound
            if leg.transfer in beat.failed and inbound.state is InboundState.OPEN:
                self.requests.fail(inbound, beat.failed[leg.transfer].error(), now)
            if session.has_ended(leg.transfer):
                self._stop(leg)
            elif inbound.fault:
                failed[leg.transfer] = inbound.fault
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

    def _stop(self, leg: IncomingLeg) -> None:
        del leg.session.legs[leg.transfer]
        leg.stopped = True
        leg.ask = leg.waiter = None
        if leg.inbound.state is InboundState.ENDED:
            self.requests.review_quarantine(leg.inbound)
        if leg.inbound.all_joined and all(each.stopped for each in leg.inbound.legs):
            leg.inbound.legs = []  # or the garbage collector would have a cycle to find

    def _lose(self, session: Session, error: PDError, now: float) -> None:
        for leg in session.legs.values():
            if leg.inbound.state is InboundState.OPEN:
                self.requests.fail(leg.inbound, error, now)

    def _forget(self, session: Session) -> None:
        for leg in list(session.legs.values()):
            self._stop(leg)
        del self.sessions[session.boot]

    def _allocation_deadline(self, timeout_s: float | None, now: float) -> float:
        return now + min(self._limits.allocation_s, timeout_s or self._limits.allocation_s)

    def _refuse(self, error: PDError, req_id: str = "") -> Fault:
        self.requests.stats.count_failure(error)
        self.out.append(Problem(req_id, error))
        return Fault.of(error)

    def _reply(self, caller: Caller, message: wire.Message) -> None:
        self.out.append(Reply(caller, message))
