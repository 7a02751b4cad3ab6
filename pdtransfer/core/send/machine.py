"""The sender's state machine: ask, pack, write, commit, and report exactly once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pdtransfer.core import messages as wire
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import AGAIN, STALE, Address, Fault
from pdtransfer.core.receive.inbound import SKIP, Problem
from pdtransfer.core.send.batching import Batcher
from pdtransfer.core.send.outbound import (
    Batch,
    GiveUp,
    Leg,
    Outbound,
    Pack,
    Peer,
    Report,
    Stage,
    Step,
    Write,
)
from pdtransfer.core.send.peers import Peers
from pdtransfer.core.send.steps import settle
from pdtransfer.errors import (
    Cancelled,
    DeadlineExceeded,
    IncompatiblePeer,
    NotAllowed,
    PDError,
    PeerLost,
    PoolFull,
    ProtocolError,
)
from pdtransfer.model import sharding
from pdtransfer.model.layout import Layout
from pdtransfer.stats import Stats

# A stream is answered a few pages at a time, and each question repeats the unanswered keys.
_STREAM_KEYS = 128


class SenderMachine:
    def __init__(
        self,
        hello: wire.Hello,
        metadata: bytes,
        limits: Limits,
        *,
        pages: int,
        batch_chunks: int,
        packing_chunks: int | None = None,
        in_place: bool = False,
        allowed: Callable[[Address], bool] = lambda address: True,
        keys_for: Callable[[Outbound, Layout], list[str]] = lambda request, _: request.keys,
    ) -> None:
        """`keys_for` gives a request's keys as a receiver with that layout makes them."""
        assert hello.layout is not None
        self._hello, self._layout, self._limits = hello, hello.layout, limits
        self._in_place, self._allowed, self._keys_for = in_place, allowed, keys_for
        group = self._layout.groups[0]
        self._shape = [1, len(self._layout.layer_ids), self._layout.chunk_tokens, group.cell_bytes]
        self.out: list[Any] = []
        self.peers = Peers(hello, metadata, limits, self.out)
        self.batcher = Batcher(pages, batch_chunks, packing_chunks or pages, in_place)
        self.requests: dict[Outbound, None] = {}
        self.writing: dict[Batch, None] = {}
        self._touched: dict[Outbound, None] = {}
        self._urgent: dict[Peer, None] = {}
        self._stats = Stats(total_pages=pages)

    # ---- the caller

    def step(
        self,
        request: Outbound,
        step: Step,
        keys: list[str],
        last_chunk_tokens: int | None,
        now: float,
    ) -> None:
        """A call of `send`, with the keys that it adds. Nothing is packed before `computed`."""
        step.started_at = now
        request.steps.append(step)
        self._touched[request] = None
        if request.error:
            return
        request.keys += keys
        if last_chunk_tokens is not None:
            request.last_chunk_tokens = last_chunk_tokens
        self._progress(request, now)
        if not request.computed:
            self.requests[request] = None
            request.computed = [0] * self._hello.bands
            if request.addresses:
                self.start(request, request.addresses, now)
            if len(self.requests) > self._limits.waiting_requests:
                error = PoolFull("too many requests wait at the sender: pd_max_waiting_requests")
                self.fail(request, error, now)

    def computed(self, request: Outbound, step: Step) -> None:
        """The KV that a step covers is in its blocks."""
        if not request.error:
            for band in range(step.bands):
                request.computed[band] = max(request.computed[band], step.chunks)
            self._touched[request] = None

    def start(self, request: Outbound, addresses: list[Address], now: float) -> None:
        """Give a request its receiver: at once, or when a held one is pulled."""
        request.addresses = addresses
        self._plan_legs(request, now)
        if len(addresses) > 1 and not request.streamed and self._total_chunks(request):
            request.turn = Leg(request, 0, False, now)
        self._touched[request] = None
        self._progress(request, now)
        for address in addresses:
            if not self._allowed(address):
                self.fail(request, NotAllowed(f"{address} is not in pd_allowed_receivers"), now)

    def fail(self, request: Outbound, error: PDError, now: float) -> None:
        if request.error or (request.computed and request not in self.requests):
            return
        request.error = error
        self.requests.pop(request, None)
        self._touched[request] = None
        self._stats.count_failure(error)
        self.out.append(Problem(request.req_id, error))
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

    # ---- the device and the transport

    def packed(self, batch: Batch, result: list[list[int]] | PDError, now: float) -> None:
        leg = batch.leg
        self.batcher.packing -= len(batch.chunks)
        if isinstance(result, PDError):
            self.fail(leg.request, result, now)
        else:
            batch.checksums = result
        if leg.closed or not self._in_place:
            leg.request.reading.remove(batch)
            self._touched[leg.request] = None
        if leg.closed:
            self.batcher.give_back(batch)
            del leg.batches[batch.number]
            return
        self._next_stage(batch, Stage.WRITE, now)
        self.writing[batch] = None
        self.out.append(Write(batch))

    def written(self, batch: Batch, result: int | PDError, now: float) -> None:
        """A write has ended: with the number of its bytes, or with an error."""
        leg, peer = batch.leg, batch.peer
        if batch not in self.writing:
            return  # we had given up on it
        if isinstance(result, PDError):
            self.peers.unlink(peer)
            if not leg.closed:
                self.fail(leg.request, result, now)
        else:
            self._stats.sent_bytes += result
        del self.writing[batch]
        self.batcher.give_back(batch)
        self._next_stage(batch, Stage.COMMIT, now)
        if self._in_place:
            leg.request.reading.remove(batch)
            self._touched[leg.request] = None
        if leg.closed:
            del leg.batches[batch.number]
            self._end_if_quiet(leg, peer)
        else:
            self._commit(batch)

    def unreachable(self, peer: Peer, error: PDError, now: float) -> None:
        """The transport could not take a peer's metadata."""
        self.peers.unlink(peer)
        for leg in list(peer.live.values()):
            self.fail(leg.request, error, now)

    # ---- the receivers

    def receive(self, host: str, port: int, message: wire.Message, now: float) -> None:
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
        else:
            detail = message.error.message if isinstance(message, wire.ErrorResponse) else message
            self.garbled(host, port, ProtocolError(f"{host}:{port} answered: {detail}"), now)

    def garbled(self, host: str, port: int, error: PDError, now: float) -> None:
        """What came from that port is no reply of a receiver: fail what depends on it."""
        for request in list(self.requests):
            if any(each.host == host and port in each[1:] for each in request.addresses):
                self.fail(request, error, now)

    def _greeted(self, address: Address, response: wire.NixlInitResponse, now: float) -> None:
        waiting = [
            leg
            for request in self.requests
            for leg in self._legs(request)
            if leg.peer is None and not leg.closed and request.addresses[leg.rank] == address
        ]
        try:
            self.peers.welcome(address, response, now)
        except PDError as error:
            for leg in waiting:
                self.fail(leg.request, error, now)
            return
        for leg in waiting:
            if mismatch := self._wrong_rank(leg, self.peers.by_address[address]):
                self.fail(leg.request, mismatch, now)
            # In the order in which they came, even if a later one was touched first.
            self._touched.pop(leg.request, None)
            self._touched[leg.request] = None

    def _answered(self, leg: Leg, peer: Peer, message: Any, now: float) -> None:
        asking = leg.asking
        if isinstance(message, wire.CommitResponse):
            batch = leg.batches.get(message.batch)
            if batch and batch.stage is Stage.COMMIT:
                del leg.batches[batch.number]
                self._stats.observe("commit", now - batch.since)
            elif not message.notify:
                return
        elif isinstance(message, wire.TurnResponse):
            if not isinstance(asking, wire.TurnRequest):
                return
            leg.asking, leg.asked_all = None, True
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
        elif fault.code == AGAIN.code and not (self._in_place and leg.request.any_freed):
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
        """Act on all that has happened since the last call."""
        while True:
            while self._touched:
                touched, self._touched = self._touched, {}
                for request in touched:
                    self._drive(request, now)
            for leg, batch in self.batcher.cut(now) if self.batcher else ():
                if batch is None:
                    self._touched[leg.request] = None
                else:
                    leg.batches[batch.number] = batch
                    leg.request.reading.append(batch)
                    self.out.append(Pack(batch))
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
        for batch in [
            each for each in self.writing if now >= each.since + self._limits.quarantine_s
        ]:
            self._stats.expired_quarantine_pages += len(batch.pages)
            self.out.append(GiveUp(batch))
            self.written(batch, DeadlineExceeded("a write outlasted pd_quarantine_sec"), now)
        for peer in self.peers.by_boot.values():
            if now >= peer.beat_at + self.peers.interval_s(peer):
                self._repeat(peer, now)
        self.peers.tick(now)

    def stats(self) -> Stats:
        stats, pages = self._stats, self.batcher.pages
        stats.available_pages = pages.count
        stats.quarantined_pages = sum(len(each.pages) for each in self.writing if each.leg.closed)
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
                if batch.stage is Stage.COMMIT and batch.since <= long_ago:
                    self._commit(batch)

    def _overdue(self, request: Outbound, now: float) -> PDError | None:
        limits, deadline = self._limits, request.deadline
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
        if not request.addresses and request.last_chunk_tokens is not None:
            return DeadlineExceeded("no receiver pulled it within pd_lease_sec")
        return DeadlineExceeded("it made no progress for pd_progress_timeout_sec")

    # ---- one request

    def _drive(self, request: Outbound, now: float) -> None:
        if (
            request in self.requests
            and request.legs
            and (request.bound or self._bind(request, now))
        ):
            request.bound = True
            for leg in request.legs:
                if leg.peer is not None and not leg.closed:
                    self._drive_leg(leg, leg.peer, now)
            if request.last_chunk_tokens is not None and all(leg.closed for leg in request.legs):
                del self.requests[request]
                self._stats.completed_requests += 1
                if request.turn:
                    self._close(request.turn, None)
        settle(request, request not in self.requests, self.out, self._stats, now)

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
            elif peer.plan.slices or leg.notifies or leg is request.turn:
                self.peers.begin(leg, peer, now)
                request.keys = self._keys_for(request, peer.welcome.layout)
                leg.launched = [0] * len(peer.plan.slices)
            else:
                leg.closed = True
        turn = request.turn
        if not bound or turn is None or turn.asked_all:
            return bound
        if turn.asking is None and turn.peer is not None:
            known = (self.peers.by_address.get(address) for address in request.addresses)
            message = wire.TurnRequest(
                self._hello.boot,
                turn.peer.welcome.boot,
                turn.transfer,
                request.req_id,
                request.origin,
                self._total_chunks(request),
                min((peer or turn.peer).welcome.pages for peer in known),
                self._limits.allocation_s,
            )
            self._ask(turn, turn.peer, message, now)
        return False

    def _announce(self, leg: Leg, now: float) -> None:
        """A load may be waiting for a request that fails before it has asked for anything."""
        address = leg.request.addresses[leg.rank]
        peer = leg.peer or self.peers.by_address.get(address)
        if peer and leg.notifies and self._allowed(address) and not self._wrong_rank(leg, peer):
            if leg.peer is None:
                self.peers.begin(leg, peer, now)
            self.peers.send(peer, self._alloc_request(leg, peer, [], last=False))

    def _drive_leg(self, leg: Leg, peer: Peer, now: float) -> None:
        request, first = leg.request, len(leg.answers)
        final = request.last_chunk_tokens is not None
        if not leg.asked_all and leg.asking is None and (final or first < len(request.keys)):
            keys = request.keys[
                first : first + (_STREAM_KEYS if request.streamed else wire.MAX_KEYS)
            ]
            last = final and first + len(keys) == len(request.keys)
            self._ask(leg, peer, self._alloc_request(leg, peer, keys, last=last), now)
        if min(leg.launched, default=first) < first:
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
        request, first = leg.request, len(leg.answers)
        return wire.AllocRequest(
            keys,
            1,
            self._shape,
            self._layout.groups[0].dtype,
            (last and request.last_chunk_tokens) or self._layout.chunk_tokens,
            request.req_id,
            last,
            self._total_chunks(request),
            self._hello.boot,
            peer.welcome.boot,
            leg.transfer,
            first,
            request.total_tokens,
            request.streamed,
            request.origin,
            request.proxy,
            self._limits.allocation_s,
        )

    def _plan_legs(self, request: Outbound, now: float) -> None:
        ranks, world = self._layout.ranks, len(request.addresses)
        request.legs = [
            Leg(request, rank, sharding.notifier(ranks, rank, world) == ranks.rank, now)
            for rank in range(world)
        ]

    def _wrong_rank(self, leg: Leg, peer: Peer) -> IncompatiblePeer | None:
        ranks, world = peer.welcome.layout.ranks, len(leg.request.addresses)
        if (ranks.rank, ranks.world) == (leg.rank, world):
            return None
        return IncompatiblePeer(
            f"the ports name {peer.address} as rank {leg.rank} of {world}, but it is rank "
            f"{ranks.rank} of {ranks.world}: list one port for each rank of one decoder"
        )

    def _restart(self, leg: Leg, fault: Fault, now: float) -> None:
        request = leg.request
        self._close(leg, fault)
        request.bound = False
        fresh = Leg(request, leg.rank, leg.notifies, now)
        if leg is request.turn:
            request.turn = fresh
        else:
            request.legs[leg.rank] = fresh
        self._touched[request] = None

    def _close(self, leg: Leg, fault: Fault | None) -> None:
        if leg.closed:
            return
        leg.closed, leg.asking = True, None
        self.batcher.withdraw(leg)
        if leg.peer is not None:
            if fault:
                self.peers.report(leg, leg.peer, fault)
                self._urgent[leg.peer] = None
            self._end_if_quiet(leg, leg.peer)

    def _end_if_quiet(self, leg: Leg, peer: Peer) -> None:
        if not any(batch.stage is Stage.WRITE for batch in leg.batches.values()):
            self.peers.end(leg, peer)
            if leg.transfer in peer.failed:
                self._urgent[peer] = None

    def _report(self, leg: Leg, error: PDError | None) -> None:
        if leg.notifies and not leg.reported:
            leg.reported = True
            self.out.append(Report(leg.request, leg.rank, error))

    def _ask(self, leg: Leg, peer: Peer, message: wire.Message, now: float) -> None:
        leg.asking, leg.asked_at = message, now
        self.peers.send(peer, message)

    def _commit(self, batch: Batch) -> None:
        names = self._hello.boot, batch.peer.welcome.boot, batch.leg.transfer, batch.number
        commit = wire.CommitRequest(*names, batch.chunks, batch.slice_numbers, batch.checksums)
        self.peers.send(batch.peer, commit)

    def _next_stage(self, batch: Batch, stage: Stage, now: float) -> None:
        self._stats.observe(batch.stage.value, now - batch.since)
        batch.stage, batch.since = stage, now

    def _progress(self, request: Outbound, now: float) -> None:
        held = not request.addresses and request.last_chunk_tokens is not None
        request.deadline = now + (self._limits.lease_s if held else self._limits.progress_s)

    def _total_chunks(self, request: Outbound) -> int:
        final = request.last_chunk_tokens is not None
        return len(request.keys) if final else self._layout.chunks(request.total_tokens)

    @staticmethod
    def _legs(request: Outbound) -> list[Leg]:
        return [*request.legs, request.turn] if request.turn else request.legs


def _read_answers(response: wire.AllocResponse, asked: int, pages: int) -> list[int] | None:
    """A page or SKIP for each key that is answered, or None if the answer cannot be right."""
    skipped, granted = set(response.already_sent_indexes), response.remote_indexes
    count = len(skipped) + len(granted)
    if not min(1, asked) <= count <= asked or any(not 0 <= page < pages for page in granted):
        return None
    if not skipped:
        return granted
    if min(skipped) < 0 or max(skipped) >= count:
        return None
    remaining = iter(granted)
    return [SKIP if offset in skipped else next(remaining) for offset in range(count)]
