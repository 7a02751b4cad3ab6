"""What the sender does with each answer of a receiver, and when one does not come."""

from __future__ import annotations

import functools
from typing import Any

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Connect, Send
from pdtransfer.core.messages import AGAIN, SKIP, STALE, Address, Fault
from pdtransfer.core.send.legs import Legs
from pdtransfer.core.send.outbound import Leg, Peer
from pdtransfer.core.send.peers import Peers
from pdtransfer.core.send.pipeline import Pipeline
from pdtransfer.core.send.requests import Requests
from pdtransfer.errors import PDError, ProtocolError
from pdtransfer.stats import Stats

_LegResponse = wire.AllocResponse | wire.CommitResponse | wire.TurnResponse


class Replies:
    def __init__(
        self,
        *,
        requests: Requests,
        legs: Legs,
        pipeline: Pipeline,
        peers: Peers,
        stats: Stats,
        out: list[Any],
    ) -> None:
        self._requests = requests
        self._legs = legs
        self._pipeline = pipeline
        self._peers = peers
        self._stats = stats
        self._out = out

    def receive(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        if isinstance(message, _LegResponse):
            self._leg_answered(message, now)
        elif isinstance(message, wire.HeartbeatResponse):
            self._beat_answered(message, now)
        elif isinstance(message, wire.NixlInitResponse):
            for address in list(self._peers.greeting):
                if address.host == host and address.init_port == port:
                    self._greeted(address, message, now)
        elif not isinstance(message, wire.CancelResponse):
            self._garbled(host, port, message, now)

    def repeat_unanswered(self, now: float) -> None:
        """Send again what has gone unanswered. The receiver answers a repeat alike."""
        for peer in self._peers.by_boot.values():
            interval_s = self._peers.interval_s(peer)
            if now < peer.beat_at + interval_s:
                continue
            long_ago = now - interval_s
            for leg in peer.live.values():
                if leg.closed:
                    continue
                if leg.asking and not leg.is_confirmed and leg.asked_at <= long_ago:
                    self._peers.send(peer, leg.asking)
                self._pipeline.repeat_commits(leg, long_ago)

    def _garbled(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        """Fail the requests that depend on a port whose answer is no receiver's."""
        if isinstance(message, PDError):
            error = message
        elif isinstance(message, wire.ErrorResponse):
            error = ProtocolError(f"{host}:{port} answered: {message.error.message}")
        else:
            error = ProtocolError(f"{host}:{port} answered: {message}")
        for request in list(self._requests.active):
            for address in request.addresses:
                if address.host == host and port in (address.init_port, address.alloc_port):
                    self._requests.fail(request, error, now)

    # ---- handshakes

    def _greeted(self, address: Address, response: wire.NixlInitResponse, now: float) -> None:
        waiting = [
            leg
            for request in self._requests.active
            for leg in request.legs_and_turn()
            if leg.peer is None and not leg.closed and leg.address == address
        ]
        try:
            peer = self._peers.welcome(address, response, now)
        except PDError as error:
            self._turned_away(waiting, response, error, now)
            return
        if peer.plan.slices:
            connect = Connect(
                peer=peer.welcome.boot,
                metadata=response.remote_meta_bytes,
                done=functools.partial(self._connected, peer),
                label=str(peer.address),
            )
            self._out.append(connect)
        for leg in waiting:
            if mismatch := leg.wrong_rank(peer):
                self._requests.fail(leg.request, mismatch, now)
            # Requests go on in the order in which they came, even if a later one was touched first.
            self._requests.touch_last(leg.request)

    def _turned_away(
        self, waiting: list[Leg], response: wire.NixlInitResponse, error: PDError, now: float
    ) -> None:
        # A message of our own would stop a stock LMCache's port for good.
        is_ours = response.pdtransfer is not None or response.error is not None
        for leg in waiting:
            spec = leg.request.spec
            if is_ours and spec.flow == "streamed":
                # The request's load is waiting, and has not heard of us.
                cancel = wire.CancelRequest(spec.req_id)
                self._out.append(Send(leg.address.host, leg.address.alloc_port, cancel))
            self._requests.fail(leg.request, error, now)

    def _connected(self, peer: Peer, error: PDError | None, now: float) -> None:
        if error:
            self._peers.unlink(peer)
            for leg in list(peer.live.values()):
                self._requests.fail(leg.request, error, now)

    # ---- answers to one leg

    def _leg_answered(self, response: _LegResponse, now: float) -> None:
        leg = self._peers.legs.get(response.transfer)
        if leg is None or leg.peer is None or leg.closed:
            return
        if response.error:
            self._refused(leg, leg.peer, response.error, now)
            return
        leg.peer.heard_at = now
        if isinstance(response, wire.CommitResponse):
            self._committed(leg, response, now)
        elif isinstance(response, wire.AllocResponse):
            self._granted(leg, leg.peer, response, now)
        elif isinstance(leg.asking, wire.TurnRequest):
            leg.asking = None
            leg.asked_all = True
            self._requests.note_progress(leg.request, now)

    def _granted(self, leg: Leg, peer: Peer, response: wire.AllocResponse, now: float) -> None:
        ask = leg.asking
        if not isinstance(ask, wire.AllocRequest) or ask.first != response.first:
            return
        answers = _read_answers(response, len(ask.keys), peer.welcome.pages)
        if answers is None:
            self._requests.fail(leg.request, ProtocolError("an impossible AllocResponse"), now)
            return
        leg.answers += answers
        leg.asking = None
        leg.asked_all = ask.is_last_batch and len(answers) == len(ask.keys)
        self._stats.skipped_chunks += len(response.already_sent_indexes)
        self._stats.observe("alloc", now - leg.asked_at)
        if response.notify:
            self._legs.report(leg, None)
        self._requests.note_progress(leg.request, now)

    def _committed(self, leg: Leg, response: wire.CommitResponse, now: float) -> None:
        has_ended_batch = self._pipeline.confirm(leg, response.batch, now)
        if response.notify:
            self._legs.report(leg, None)
        if has_ended_batch or response.notify:
            self._requests.note_progress(leg.request, now)

    # ---- failures at the receiver

    def _beat_answered(self, response: wire.HeartbeatResponse, now: float) -> None:
        peer = self._peers.by_boot.get(response.receiver)
        if peer is None:
            return
        if response.error:
            # The refusal of a beat from before the latest handshake is no news.
            if response.beat >= peer.first_beat:
                self._replaced(peer, now)
            return
        peer.heard_at = now
        self._peers.acknowledge(peer, response.beat)
        waiting = set(response.waiting)
        for transfer, live in peer.live.items():
            live.is_confirmed = transfer in waiting
            if live.is_confirmed:
                live.confirmed_at = now
        for transfer, fault in response.failed.items():
            leg = peer.live.get(transfer)
            if leg is not None and not leg.closed:
                self._refused(leg, peer, fault, now)

    def _refused(self, leg: Leg, peer: Peer, fault: Fault, now: float) -> None:
        request = leg.request
        has_lost_chunks = request.in_place and request.any_freed
        if fault.code == STALE.code:
            self._replaced(peer, now)
        elif fault.code == AGAIN.code and not has_lost_chunks:
            self._requests.restart(leg, fault, now)
        else:
            self._requests.fail(request, fault.error(), now)

    def _replaced(self, peer: Peer, now: float) -> None:
        """The receiver restarted. What it had not begun simply goes to its successor."""
        peer.replaced = True
        self._peers.unlink(peer)
        for leg in list(peer.live.values()):
            if leg.closed:
                continue
            if leg is leg.request.turn and leg.asked_all:
                self._legs.close(leg, None)
            elif leg.answers or leg.reported:
                self._requests.fail(leg.request, STALE.error(), now)
            else:
                self._requests.restart(leg, STALE, now)


def _read_answers(response: wire.AllocResponse, asked: int, pages: int) -> list[int] | None:
    """Return a page or SKIP for each key that is answered, or None if that cannot be right."""
    skipped = set(response.already_sent_indexes)
    granted = response.remote_indexes
    count = len(skipped) + len(granted)
    if not min(1, asked) <= count <= asked:
        return None
    if any(not 0 <= page < pages for page in granted):
        return None
    if not skipped:
        return granted
    if min(skipped) < 0 or max(skipped) >= count:
        return None
    remaining = iter(granted)
    return [SKIP if offset in skipped else next(remaining) for offset in range(count)]
