"""The sender's state machine: ask, pack, write, commit, and report exactly once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import (
    Await,
    Caller,
    Connect,
    Pack,
    Packed,
    Problem,
    Push,
    Reply,
    Send,
    Tables,
    Write,
)
from pdtransfer.core.base import Machine, as_failure
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import AGAIN, SKIP, STALE, Address, Fault
from pdtransfer.core.send.batching import Batcher
from pdtransfer.core.send.held import HeldRequests
from pdtransfer.core.send.outbound import Batch, Leg, Outbound, Peer, Step
from pdtransfer.core.send.peers import Peers
from pdtransfer.core.send.steps import settle
from pdtransfer.core.states import BATCH, OUTBOUND, BatchState, OutboundState
from pdtransfer.errors import (
    Cancelled,
    DeadlineExceeded,
    IncompatiblePeer,
    PDError,
    PeerLost,
    PoolFull,
    ProtocolError,
)
from pdtransfer.model import sharding
from pdtransfer.model.keys import KeySpace, Tokens
from pdtransfer.model.layout import Layout
from pdtransfer.stats import Stats

# A streamed request gets a few pages at a time, and each question repeats the unanswered keys.
_STREAMED_KEYS = 128
_FAREWELL_S = 0.25  # at a close, for receivers to confirm that they have heard of the failures


class SenderMachine(Machine):
    def __init__(
        self,
        hello: wire.Hello,
        metadata: bytes,
        limits: Limits,
        *,
        pages: int,
        batch_chunks: int,
        packing_chunks: int | None = None,
        refusal: Callable[[Address], PDError | None] = lambda address: None,
        compression: wire.Compression | None = None,
    ) -> None:
        assert hello.layout is not None
        self._hello = hello
        self._layout = hello.layout
        self._limits = limits
        self._refusal = refusal  # says why a receiver may not be dialled
        self._page_bytes = self._layout.page_bytes
        group = self._layout.groups[0]
        self._shape = [1, len(self._layout.layer_ids), self._layout.chunk_tokens, group.cell_bytes]
        self.out = []
        self.tick_s = limits.tick_s
        self.space = KeySpace(self._layout)  # the latest receiver's, so that few are hashed twice
        self.peers = Peers(
            hello=hello, metadata=metadata, limits=limits, out=self.out, compression=compression
        )
        self.batcher = Batcher(self._layout, pages, batch_chunks, packing_chunks or pages)
        self.requests: dict[Outbound, None] = {}
        self.status = wire.StatusResponse()  # the engine's, for whoever pings
        self._held = HeldRequests(self)
        self._writing: dict[Batch, int] = {}  # each with its bytes
        self._unfreed_steps = 0
        self._touched: dict[Outbound, None] = {}  # those that `advance` must look at
        self._urgent: dict[Peer, None] = {}  # those that get a heartbeat at once
        self._stats = Stats(total_pages=pages)

    # ---- the engine

    def extend(
        self, request: Outbound, step: Step, tokens: Tokens, tables: Tables, now: float
    ) -> None:
        """A step whose new `tokens` have their KV in the engine's blocks."""
        assert request.prompt is not None
        request.tables = tables
        request.chunks = step.chunks
        try:
            request.prompt.extend(tokens)
            if not request.error:
                request.prompt.hash_ahead()
        except Exception as error:
            self.fail(request, as_failure(error), now)
        self._add(request, step, now)

    def extend_in_place(
        self, request: Outbound, step: Step, keys: list[str], pages: list[int], now: float
    ) -> None:
        """A step whose new chunks the engine has packed into these pages of the pool."""
        request.keys += keys
        request.pages += pages
        request.chunks = len(request.keys)
        self._add(request, step, now)

    def start(self, request: Outbound, addresses: list[Address], now: float) -> None:
        """Give a request its receiver: at once, or when a held one is pulled."""
        OUTBOUND.move(request, OutboundState.CONNECTING)
        request.addresses = addresses
        self._plan_legs(request, now)
        if len(addresses) > 1 and not request.streamed and self._total_chunks(request):
            request.turn = Leg(request=request, rank=0, notifies=False, started_at=now)
        self._touched[request] = None
        self._progress(request, now)
        for address in addresses:
            if refusal := self._refusal(address):
                self.fail(request, refusal, now)

    def fail(self, request: Outbound, error: PDError, now: float) -> None:
        if request.is_over:
            return
        OUTBOUND.move(request, OutboundState.FAILED)
        request.error, request.deadline = error, max(request.deadline, now)
        self.requests.pop(request, None)
        self._touched[request] = None
        self._stats.count_failure(error)
        self.out.append(Problem(request.spec.req_id, error))
        if not request.legs:
            self._plan_legs(request, now)
        for leg in self._legs(request):
            if not (leg.closed or leg.asking or leg.answers):
                self._announce(leg, now)
            self._close(leg, Fault.of(error))
            self._report(leg, error)

    def reset(self, layout: Layout, now: float) -> None:
        """Fail every request. `layout` may have a new fingerprint."""
        for request in list(self.requests):
            self.fail(request, Cancelled("the sender was reset"), now)
        if layout != self._layout:
            self._layout = layout
            self.peers.reintroduce(layout)

    def close(self, error: PDError, now: float) -> None:
        for request in list(self.requests):
            self.fail(request, error, now)
        self._urgent.update((peer, None) for peer in self.peers.by_boot.values() if peer.owed_beat)

    def is_quiet(self, closing_s: float) -> bool:
        unheard = any(peer.failed for peer in self.peers.by_boot.values())
        return not unheard or closing_s >= _FAREWELL_S

    def _add(self, request: Outbound, step: Step, now: float) -> None:
        step.started_at = now
        request.steps.append(step)
        self._unfreed_steps += 1
        self._touched[request] = None
        if request.is_over:
            return
        request.end_token = step.end_token
        request.is_whole = step.ends_prompt
        if request.state is OutboundState.NEW:
            self._begin(request, now)
        self._progress(request, now)
        # If packs waited for this step's event, the chunks of earlier steps would wait with them.
        # With none left, its pack can be launched now, and starts the moment that the step ends.
        if step.event is None or request.in_place or self._unfreed_steps == 1:
            request.events += [] if step.event is None else [step.event]
            self._computed(request, step, None, now)
        else:
            self.out.append(Await(step.event, functools.partial(self._computed, request, step)))

    def _begin(self, request: Outbound, now: float) -> None:
        self.requests[request] = None
        request.computed = [0] * self._hello.bands
        if request.addresses:
            self.start(request, request.addresses, now)
        else:
            OUTBOUND.move(request, OutboundState.HELD)
            self._held.add(request, now)
        if request.refusal:
            self.fail(request, request.refusal, now)
        if len(self.requests) > self._limits.waiting_requests:
            error = PoolFull("too many requests wait at the sender: pd_max_waiting_requests")
            self.fail(request, error, now)

    # ---- the mover

    def _computed(self, request: Outbound, step: Step, error: PDError | None, now: float) -> None:
        """The KV that a step covers is in its blocks, or will be before its pack runs."""
        if error:
            return self.fail(request, error, now)
        for group in range(step.layer_groups):
            request.computed[group] = max(request.computed[group], step.chunks)
        request.is_computed |= step.is_last
        self._touched[request] = None

    def _pack(self, batch: Batch) -> None:
        request = batch.leg.request
        batch.leg.batches[batch.number] = batch
        request.reading.append(batch)
        events = request.events
        request.events = []
        done = functools.partial(self._packed, batch)
        self.out.append(
            Pack(
                tables=request.tables,
                runs=batch.runs,
                after=events,
                is_revoked=lambda: bool(request.error),
                done=done,
            )
        )

    def _packed(self, batch: Batch, result: Packed | PDError, now: float) -> None:
        leg = batch.leg
        self.batcher.packing -= len(batch.chunks)
        if isinstance(result, PDError):
            self.fail(leg.request, result, now)
        if leg.closed or not leg.request.in_place:
            leg.request.reading.remove(batch)
            self._touched[leg.request] = None
        if leg.closed or isinstance(result, PDError):
            self.batcher.give_back(batch)
            del leg.batches[batch.number]
            return
        self._next_state(batch, BatchState.WRITING, now)
        batch.note(result)
        welcome = batch.peer.welcome
        ranges = batch.ranges(self._page_bytes, result.lengths)
        self._writing[batch] = nbytes = sum(length for _, _, length in ranges)
        self.peers.write_began(batch.peer, nbytes, now)
        done = functools.partial(self._written, batch)
        self.out.append(Write(peer=welcome.boot, device=welcome.device, ranges=ranges, done=done))

    def _written(self, batch: Batch, result: int | PDError, now: float) -> None:
        leg = batch.leg
        peer = batch.peer
        if isinstance(result, DeadlineExceeded):
            self._stats.expired_quarantine_pages += len(batch.pages)
        if isinstance(result, PDError):
            self.peers.unlink(peer)
            if not leg.closed:
                self.fail(leg.request, result, now)
        else:
            self._stats.sent_bytes += result
            self._stats.saved_bytes += batch.saved_bytes
            peer.compression.written(result, now)
        self.peers.write_ended(peer, self._writing.pop(batch), now)
        self.batcher.give_back(batch)
        self._next_state(batch, BatchState.COMMITTING, now)
        if leg.request.in_place:
            leg.request.reading.remove(batch)
            self._touched[leg.request] = None
        if leg.closed:
            del leg.batches[batch.number]
            self._end_if_quiet(leg, peer)
        else:
            self._commit(batch)

    def _connected(self, peer: Peer, error: PDError | None, now: float) -> None:
        if error:
            self.peers.unlink(peer)
            for leg in list(peer.live.values()):
                self.fail(leg.request, error, now)

    # ---- the receivers

    def on_request(self, caller: Caller, message: wire.Message | PDError, now: float) -> None:
        is_ping = isinstance(message, wire.StatusRequest)
        self.out.append(Reply(caller, self.status if is_ping else self._held.answer(message, now)))

    def on_reply(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        if isinstance(message, (wire.AllocResponse, wire.CommitResponse, wire.TurnResponse)):
            leg = self.peers.legs.get(message.transfer)
            if leg is None or leg.peer is None or leg.closed:
                return
            if message.error:
                return self._refused(leg, leg.peer, message.error, now)
            leg.peer.heard_at = now
            self._answered(leg, leg.peer, message, now)
        elif isinstance(message, wire.HeartbeatResponse):
            self._beat_answered(message, now)
        elif isinstance(message, wire.NixlInitResponse):
            for address in [each for each in self.peers.greeting if each[:2] == (host, port)]:
                self._greeted(address, message, now)
        elif not isinstance(message, wire.CancelResponse):
            self._garbled(host, port, message, now)

    def _garbled(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        """What came from that port is no reply of a receiver: fail what depends on it."""
        if not isinstance(message, PDError):
            detail = message.error.message if isinstance(message, wire.ErrorResponse) else message
            message = ProtocolError(f"{host}:{port} answered: {detail}")
        for request in list(self.requests):
            if any(each.host == host and port in each[1:] for each in request.addresses):
                self.fail(request, message, now)

    def _greeted(self, address: Address, response: wire.NixlInitResponse, now: float) -> None:
        waiting = [
            leg
            for request in self.requests
            for leg in self._legs(request)
            if leg.peer is None and not leg.closed and request.addresses[leg.rank] == address
        ]
        try:
            peer = self.peers.welcome(address, response, now)
        except PDError as error:
            # A message of our own would stop a stock LMCache's port for good.
            is_ours = response.pdtransfer is not None or response.error is not None
            for leg in waiting:
                spec = leg.request.spec
                if is_ours and spec.flow == "streamed":  # Its load waits, and has not heard of us.
                    cancel = wire.CancelRequest(spec.req_id)
                    self.out.append(Send(address.host, address.alloc_port, cancel))
                self.fail(leg.request, error, now)
            return
        if peer.plan.slices:
            done = functools.partial(self._connected, peer)
            self.out.append(Connect(peer.welcome.boot, response.remote_meta_bytes, done))
        for leg in waiting:
            if mismatch := self._wrong_rank(leg, peer):
                self.fail(leg.request, mismatch, now)
            # In the order in which they came, even if a later one was touched first.
            self._touched.pop(leg.request, None)
            self._touched[leg.request] = None

    def _answered(self, leg: Leg, peer: Peer, message: Any, now: float) -> None:
        asking = leg.asking
        if isinstance(message, wire.CommitResponse):
            batch = leg.batches.get(message.batch)
            if batch and batch.state is BatchState.COMMITTING:
                del leg.batches[batch.number]
                self._stats.observe("commit", now - batch.since)
            elif not message.notify:
                return
        elif isinstance(message, wire.TurnResponse):
            if not isinstance(asking, wire.TurnRequest):
                return
            leg.asking = None
            leg.asked_all = True
        elif isinstance(asking, wire.AllocRequest) and asking.first == message.first:
            answers = _read_answers(message, len(asking.keys), peer.welcome.pages)
            if answers is None:
                return self.fail(leg.request, ProtocolError("an impossible AllocResponse"), now)
            leg.answers += answers
            leg.asking = None
            leg.asked_all = asking.is_last_batch and len(answers) == len(asking.keys)
            self._stats.skipped_chunks += len(message.already_sent_indexes)
            self._stats.observe("alloc", now - leg.asked_at)
        else:
            return
        if getattr(message, "notify", False):
            self._report(leg, None)
        self._progress(leg.request, now)
        self._touched[leg.request] = None

    def _beat_answered(self, response: wire.HeartbeatResponse, now: float) -> None:
        peer = self.peers.by_boot.get(response.receiver)
        if peer is None or (response.error and response.beat < peer.first_beat):
            return
        if response.error:
            return self._replaced(peer, now)
        peer.heard_at = now
        self.peers.acknowledge(peer, response.beat)
        for transfer, fault in response.failed.items():
            if (leg := peer.live.get(transfer)) and not leg.closed:
                self._refused(leg, peer, fault, now)

    def _refused(self, leg: Leg, peer: Peer, fault: Fault, now: float) -> None:
        if fault.code == STALE.code:
            self._replaced(peer, now)
        elif fault.code == AGAIN.code and not (leg.request.in_place and leg.request.any_freed):
            self._restart(leg, fault, now)
        else:
            self.fail(leg.request, fault.error(), now)

    def _replaced(self, peer: Peer, now: float) -> None:
        """The receiver restarted. What it had not begun simply goes to its successor."""
        peer.replaced = True
        self.peers.unlink(peer)
        for leg in list(peer.live.values()):
            if leg.closed:
                continue
            if leg is leg.request.turn and leg.asked_all:
                self._close(leg, None)
            elif leg.answers or leg.reported:
                self.fail(leg.request, STALE.error(), now)
            else:
                self._restart(leg, STALE, now)

    # ---- time

    def advance(self, now: float) -> None:
        while True:
            while self._touched:
                touched = self._touched
                self._touched = {}
                for request in touched:
                    self._drive(request, now)
            for leg, batch in self.batcher.take(now) if self.batcher else ():
                if batch is None:
                    self._touched[leg.request] = None
                else:
                    self._pack(batch)
            if not self._touched:
                break
        for peer in self._urgent:
            self.peers.beat(peer, now)
        self._urgent.clear()

    def tick(self, now: float) -> None:
        for request in list(self.requests):
            if error := self._overdue(request, now):
                self.fail(request, error, now)
                continue
            for leg in self._legs(request):
                if leg.peer is None and not leg.closed:
                    self._touched[request] = None
        for peer in self.peers.by_boot.values():
            if now >= peer.beat_at + self.peers.interval_s(peer):
                self._repeat(peer, now)
        self.peers.tick(now)
        self._held.tick()

    def stats(self) -> Stats:
        stats = self._stats
        pages = self.batcher.pages
        stats.available_pages = pages.count
        stats.quarantined_pages = sum(len(each.pages) for each in self._writing if each.leg.closed)
        stats.filling_pages = pages.total - pages.count - stats.quarantined_pages
        stats.active_requests = len(self.requests)
        stats.waiting_requests = sum(leg.asking is not None for leg in self.peers.legs.values())
        return stats

    def _repeat(self, peer: Peer, now: float) -> None:
        """Send again what has gone unanswered. The receiver answers a repeat alike."""
        long_ago = now - self.peers.interval_s(peer)
        for leg in peer.live.values():
            if leg.closed:
                continue
            if leg.asking and leg.asked_at <= long_ago:
                self.peers.send(peer, leg.asking)
            for batch in leg.batches.values():
                if batch.state is BatchState.COMMITTING and batch.since <= long_ago:
                    self._commit(batch)

    def _overdue(self, request: Outbound, now: float) -> PDError | None:
        limits = self._limits
        deadline = request.deadline
        for leg in self._legs(request):
            if leg.closed:
                continue
            who = f"receiver rank {leg.rank} at {request.addresses[leg.rank]}"
            if leg.peer is None:
                if now >= leg.started_at + limits.allocation_s:
                    return PeerLost(
                        f"{who} did not answer within pd_allocation_timeout_sec: "
                        "check that it is up, its ports, and that both sides have one secret"
                    )
                deadline = max(deadline, now + limits.tick_s)
            elif now >= max(leg.peer.heard_at, leg.started_at) + limits.lease_s:
                return PeerLost(f"{who} was silent for pd_lease_sec")
            elif leg.asking:
                # The receiver knows why it makes us wait, so it gets the first word.
                patience_s = max(limits.allocation_s, limits.progress_s) + 2 * limits.heartbeat_s
                deadline = max(deadline, leg.asked_at + patience_s)
        if now < deadline:
            return None
        if request.state is OutboundState.HELD and request.is_whole:
            return DeadlineExceeded("no receiver pulled it within pd_lease_sec")
        return DeadlineExceeded("it made no progress for pd_progress_timeout_sec")

    # ---- one request

    def _drive(self, request: Outbound, now: float) -> None:
        if request.state is OutboundState.CONNECTING and self._bind(request, now):
            OUTBOUND.move(request, OutboundState.SENDING)
        if request.state is OutboundState.SENDING:
            for leg in request.legs:
                if leg.peer is not None and not leg.closed:
                    self._drive_leg(leg, leg.peer, now)
            if request.is_whole and all(leg.closed for leg in request.legs):
                OUTBOUND.move(request, OutboundState.DONE)
                del self.requests[request]
                self._stats.completed_requests += 1
                if request.turn:
                    self._close(request.turn, None)
        self._unfreed_steps -= settle(request, self.out, self._stats, now)

    def _bind(self, request: Outbound, now: float) -> bool:
        """Find each leg's peer, and wait for the request's turn. True when it may ask for pages."""
        bound = True
        for leg in self._legs(request):
            if leg.peer is not None or leg.closed:
                continue
            address = request.addresses[leg.rank]
            peer = self.peers.find(address, now)
            if peer is not None and self._wrong_rank(leg, peer):
                self.peers.unlink(peer)  # it may have been restarted in another shape
                peer = self.peers.find(address, now)
            if peer is None:
                bound = False
            elif error := self.peers.why_stalled(peer, now):
                self.fail(request, error, now)
                return False
            elif peer.plan.slices or leg.notifies or leg is request.turn:
                self.peers.begin(leg, peer, now)
                self._adapt(leg, peer)
            else:
                leg.closed = True
        turn = request.turn
        if not bound or turn is None or turn.asked_all:
            return bound
        if turn.asking is None and turn.peer is not None:
            known = (self.peers.by_address.get(address) for address in request.addresses)
            welcomes = [(peer or turn.peer).welcome for peer in known]
            message = wire.TurnRequest(
                self._hello.boot,
                turn.peer.welcome.boot,
                turn.transfer,
                request.spec.req_id,
                request.spec.engine_id,
                *_tightest_fit(welcomes, self._total_chunks(request)),
                self._limits.allocation_s,
            )
            self._ask(turn, turn.peer, message, now)
        return False

    def _adapt(self, leg: Leg, peer: Peer) -> None:
        """Keys are made under the receiver's name for the model, and slices by its layout."""
        request = leg.request
        self.space = peer.space
        if request.prompt is not None:
            leg.prompt = request.prompt = request.prompt.in_space(peer.space)
        first_of_state = self._layout.chunks(request.total_tokens)
        leg.launched = [first_of_state if x.is_state else 0 for x in peer.plan.slices]

    def _announce(self, leg: Leg, now: float) -> None:
        """A load may be waiting for a request that fails before it has asked for anything."""
        address = leg.request.addresses[leg.rank]
        peer = leg.peer or self.peers.by_address.get(address)
        if peer and leg.notifies and not self._refusal(address) and not self._wrong_rank(leg, peer):
            if leg.peer is None:
                self.peers.begin(leg, peer, now)
            self.peers.send(peer, self._alloc_request(leg, peer, [], last=False))

    def _drive_leg(self, leg: Leg, peer: Peer, now: float) -> None:
        request = leg.request
        first = len(leg.answers)
        slices = peer.plan.slices
        leg.key_new_chunks(peer.welcome.layout)
        if not leg.asked_all and leg.asking is None and (request.is_whole or first < len(leg.keys)):
            keys = leg.keys[first : first + (_STREAMED_KEYS if request.streamed else wire.MAX_KEYS)]
            last = request.is_whole and first + len(keys) == len(leg.keys)
            self._ask(leg, peer, self._alloc_request(leg, peer, keys, last=last), now)
        if any(x < leg.granted(piece) for x, piece in zip(leg.launched, slices, strict=True)):
            self.batcher.offer(leg)
        elif leg.asked_all and not leg.batches:
            if leg.reported or not leg.notifies:
                self._close(leg, None)
            elif leg.asking is None:
                names = self._hello.boot, peer.welcome.boot, leg.transfer
                self._ask(leg, peer, wire.CommitRequest(*names, 0, [], [], [], wait=True), now)

    def _alloc_request(
        self, leg: Leg, peer: Peer, keys: list[str], *, last: bool
    ) -> wire.AllocRequest:
        request = leg.request
        first = len(leg.answers)
        size = self._layout.chunk_tokens
        chunks = self._total_chunks(request)
        return wire.AllocRequest(
            keys=keys,
            fmt=1,
            shape=self._shape,
            dtype=self._layout.groups[0].dtype,
            last_chunk_toks=(request.end_token - 1) % size + 1 if last else size,
            req_id=request.spec.req_id,
            is_last_batch=last,
            total_chunks=chunks and chunks + peer.welcome.layout.state_chunks,
            sender=self._hello.boot,
            receiver=peer.welcome.boot,
            transfer=leg.transfer,
            first=first,
            total_tokens=request.total_tokens,
            streamed=request.streamed,
            origin=request.spec.engine_id,
            proxy="{}:{}".format(*request.proxy) if request.proxy else "",
            timeout_s=self._limits.allocation_s,
        )

    def _plan_legs(self, request: Outbound, now: float) -> None:
        ranks = self._layout.ranks
        world = len(request.addresses)
        request.legs = [
            Leg(
                request=request,
                rank=rank,
                notifies=sharding.notifier(ranks, rank, world) == ranks.rank,
                started_at=now,
            )
            for rank in range(world)
        ]

    def _wrong_rank(self, leg: Leg, peer: Peer) -> IncompatiblePeer | None:
        ranks = peer.welcome.layout.ranks
        world = len(leg.request.addresses)
        if (ranks.rank, ranks.world) == (leg.rank, world):
            return None
        return IncompatiblePeer(
            f"the ports name {peer.address} as rank {leg.rank} of {world}, but it is rank "
            f"{ranks.rank} of {ranks.world}: list one port for each rank of one decoder"
        )

    def _restart(self, leg: Leg, fault: Fault, now: float) -> None:
        request = leg.request
        self._close(leg, fault)
        if request.state is OutboundState.SENDING:
            OUTBOUND.move(request, OutboundState.CONNECTING)
        fresh = Leg(request=request, rank=leg.rank, notifies=leg.notifies, started_at=now)
        if leg is request.turn:
            request.turn = fresh
        else:
            request.legs[leg.rank] = fresh
        self._touched[request] = None

    def _close(self, leg: Leg, fault: Fault | None) -> None:
        if leg.closed:
            return
        leg.closed = True
        leg.asking = None
        self.batcher.withdraw(leg)
        if leg.peer is not None:
            if fault:
                self.peers.report(leg, leg.peer, fault)
                self._urgent[leg.peer] = None
            self._end_if_quiet(leg, leg.peer)

    def _end_if_quiet(self, leg: Leg, peer: Peer) -> None:
        if not any(batch.state is BatchState.WRITING for batch in leg.batches.values()):
            self.peers.end(leg, peer)
            if leg.transfer in peer.failed:
                self._urgent[peer] = None

    def _report(self, leg: Leg, error: PDError | None) -> None:
        """Tell the proxy how one receiver rank's share ended."""
        if not leg.notifies or leg.reported:
            return
        leg.reported = True
        request = leg.request
        if request.proxy is None:
            return
        for rank in range(leg.rank, leg.rank + 1 + request.idle_ranks):
            # A stock proxy knows no failure, so it is notified anyway, and the decoder recomputes.
            message: wire.Message = wire.ProxyNotif(request.spec.req_id, rank)
            if error and request.reports_failures:
                fault = Fault.of(error)
                details = fault.code, fault.message, fault.retryable
                message = wire.ProxyFailure(request.spec.req_id, rank, *details)
            self.out.append(Push(*request.proxy, message))

    def _ask(self, leg: Leg, peer: Peer, message: wire.Message, now: float) -> None:
        leg.asking = message
        leg.asked_at = now
        self.peers.send(peer, message)

    def _commit(self, batch: Batch) -> None:
        names = self._hello.boot, batch.peer.welcome.boot, batch.leg.transfer, batch.number
        commit = wire.CommitRequest(*names, batch.chunks, batch.slice_numbers, batch.checksums)
        commit.compressed = batch.compressed
        self.peers.send(batch.peer, commit)

    def _next_state(self, batch: Batch, state: BatchState, now: float) -> None:
        self._stats.observe(batch.state.value, now - batch.since)
        BATCH.move(batch, state)
        batch.since = now

    def _progress(self, request: Outbound, now: float) -> None:
        held = request.state is OutboundState.HELD and request.is_whole
        request.deadline = now + (self._limits.lease_s if held else self._limits.progress_s)

    def _total_chunks(self, request: Outbound) -> int:
        """Of its tokens, or 0 while that is unknown."""
        return request.chunks if request.is_whole else self._layout.chunks(request.total_tokens)

    @staticmethod
    def _legs(request: Outbound) -> list[Leg]:
        return [*request.legs, request.turn] if request.turn else request.legs


def _tightest_fit(welcomes: list[wire.Welcome], chunks: int) -> tuple[int, int]:
    """The largest share of any rank's pool that a request takes, as pages of the smallest pool."""
    pool = min(each.pages for each in welcomes)
    return max(-(-x.layout.pages_for(chunks) * pool // x.pages) for x in welcomes), pool


def _read_answers(response: wire.AllocResponse, asked: int, pages: int) -> list[int] | None:
    """A page or SKIP for each key that is answered, or None if the answer cannot be right."""
    skipped = set(response.already_sent_indexes)
    granted = response.remote_indexes
    count = len(skipped) + len(granted)
    if not min(1, asked) <= count <= asked or any(not 0 <= page < pages for page in granted):
        return None
    if not skipped:
        return granted
    if min(skipped) < 0 or max(skipped) >= count:
        return None
    remaining = iter(granted)
    return [SKIP if offset in skipped else next(remaining) for offset in range(count)]
