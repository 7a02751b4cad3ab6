"""The life of a leg: it finds its peer, asks for pages, is closed, and reports to the proxy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Push
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import Address, Fault
from pdtransfer.core.send.batching import Batcher
from pdtransfer.core.send.outbound import Leg, Outbound, Peer
from pdtransfer.core.send.peers import Peers
from pdtransfer.errors import PDError, Preempted
from pdtransfer.model import sharding
from pdtransfer.model.layout import Layout

# This function says why a receiver may not be dialled, or returns None if it may.
ReceiverRefusal = Callable[[Address], PDError | None]

# A streamed request gets a few pages at a time, and each question repeats the unanswered keys.
_STREAMED_KEYS = 128


class Legs:
    def __init__(
        self,
        *,
        layout: Layout,
        limits: Limits,
        peers: Peers,
        batcher: Batcher,
        refusal: ReceiverRefusal,
        out: list[Any],
    ) -> None:
        self._layout = layout
        self._limits = limits
        self._peers = peers
        self._batcher = batcher
        self._refusal = refusal
        self._out = out
        # LMCache's AllocRequest describes a chunk as a tensor.
        self._shape = [1, len(layout.layer_ids), layout.chunk_tokens, layout.groups[0].cell_bytes]

    def plan(self, request: Outbound, now: float) -> None:
        """Give a request one leg to each receiver rank."""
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

    def reported_ranks(self, request: Outbound) -> list[Address]:
        """List the receiver ranks for which this sender rank reports, and that it may dial."""
        ranks = self._layout.ranks
        world = len(request.addresses)
        return [
            address
            for rank, address in enumerate(request.addresses)
            if sharding.notifier(ranks, rank, world) == ranks.rank and not self._refusal(address)
        ]

    def plan_turn(self, request: Outbound, now: float) -> None:
        """Make a staged request for several ranks wait its turn, if its length is known."""
        is_for_several = len(request.addresses) > 1
        if is_for_several and not request.streamed and request.total_chunks(self._layout):
            request.turn = Leg(request=request, rank=0, notifies=False, started_at=now)

    def refusal_of(self, request: Outbound) -> PDError | None:
        """Say why one of a request's receiver ranks may not be dialled."""
        for address in request.addresses:
            if refusal := self._refusal(address):
                return refusal
        return None

    def bind(self, leg: Leg, now: float) -> PDError | None:
        """Give a leg its peer, if the handshake is done. Return an error if the peer is cut off."""
        peer = self._peers.find(leg.address, now)
        if peer is not None and leg.wrong_rank(peer):
            # The receiver may have been restarted in another shape.
            self._peers.unlink(peer)
            peer = self._peers.find(leg.address, now)
        if peer is None:
            return None
        if error := self._peers.why_stalled(peer, now):
            return error
        if peer.plan.slices or leg.notifies or leg is leg.request.turn:
            self._peers.begin(leg, peer, now)
            self._adapt(leg, peer)
        else:
            leg.closed = True
        return None

    def ask_for_turn(self, turn: Leg, now: float) -> None:
        peer = turn.peer
        if peer is None or turn.asking is not None:
            return
        request = turn.request
        known = self._peers.by_address
        welcomes = [known.get(address, peer).welcome for address in request.addresses]
        pages, pool_pages = _tightest_fit(welcomes, request.total_chunks(self._layout))
        message = wire.TurnRequest(
            sender=self._peers.boot,
            receiver=peer.welcome.boot,
            transfer=turn.transfer,
            req_id=request.spec.req_id,
            origin=request.spec.engine_id,
            total_chunks=pages,
            pool_pages=pool_pages,
            timeout_s=self._limits.allocation_s,
        )
        self._ask(turn, peer, message, now)

    def drive(self, leg: Leg, peer: Peer, now: float) -> None:
        """Ask for more pages, offer the granted ones to the batcher, or finish the leg."""
        leg.key_new_chunks(peer.welcome.layout)
        if not leg.asked_all and leg.asking is None:
            self._ask_for_pages(leg, peer, now)
        cursors = zip(leg.launched, peer.plan.slices, strict=True)
        if any(cursor < leg.granted(piece) for cursor, piece in cursors):
            self._batcher.offer(leg)
        elif leg.asked_all and not leg.batches:
            if not leg.owes_report():
                self.close(leg, None)
            elif leg.asking is None:
                self._wait_for_other_ranks(leg, peer, now)

    def abort(self, leg: Leg, error: PDError, now: float) -> None:
        """Close the leg of a failed request, and tell its receiver and the proxy."""
        if leg.is_unannounced():
            self._announce(leg, now)
        self.close(leg, Fault.of(error))
        if not isinstance(error, Preempted):  # The next attempt makes the report.
            self.report(leg, error)

    def close(self, leg: Leg, fault: Fault | None) -> None:
        if leg.closed:
            return
        leg.closed = True
        leg.asking = None
        self._batcher.withdraw(leg)
        if leg.peer is not None:
            if fault:
                self._peers.report(leg, leg.peer, fault)
            self._peers.end_if_quiet(leg, leg.peer)

    def report(self, leg: Leg, error: PDError | None) -> None:
        """Tell the proxy how one receiver rank's share ended."""
        if not leg.owes_report():
            return
        leg.reported = True
        request = leg.request
        if request.proxy is None:
            return
        host, port = request.proxy
        for rank in range(leg.rank, leg.rank + 1 + request.idle_ranks):
            self._out.append(Push(host, port, _report_of(request, rank, error)))

    def _adapt(self, leg: Leg, peer: Peer) -> None:
        """Keys are made under the receiver's name for the model, and slices by its layout."""
        request = leg.request
        self._peers.latest_space = peer.space
        if request.prompt is not None:
            request.prompt = request.prompt.in_space(peer.space)
            leg.prompt = request.prompt
        first_of_state = self._layout.chunks(request.total_tokens)
        leg.launched = [first_of_state if piece.is_state else 0 for piece in peer.plan.slices]

    def _announce(self, leg: Leg, now: float) -> None:
        """A load may be waiting for a request that fails before it has asked for anything."""
        peer = leg.peer or self._peers.by_address.get(leg.address)
        if peer is None or not leg.notifies:
            return
        if self._refusal(leg.address) or leg.wrong_rank(peer):
            return
        if leg.peer is None:
            self._peers.begin(leg, peer, now)
        self._peers.send(peer, self._alloc_request(leg, peer, [], is_last=False))

    def _ask_for_pages(self, leg: Leg, peer: Peer, now: float) -> None:
        request = leg.request
        is_whole = request.latest.ends_prompt
        first = len(leg.answers)
        if first >= len(leg.keys) and not is_whole:
            return
        most = _STREAMED_KEYS if request.streamed else wire.MAX_KEYS
        keys = leg.keys[first : first + most]
        is_last = is_whole and first + len(keys) == len(leg.keys)
        self._ask(leg, peer, self._alloc_request(leg, peer, keys, is_last=is_last), now)

    def _wait_for_other_ranks(self, leg: Leg, peer: Peer, now: float) -> None:
        """Send an empty commit, which is answered when all sender ranks have delivered."""
        commit = wire.CommitRequest(
            sender=self._peers.boot,
            receiver=peer.welcome.boot,
            transfer=leg.transfer,
            batch=0,
            chunks=[],
            slices=[],
            checksums=[],
            wait=True,
        )
        self._ask(leg, peer, commit, now)

    def _ask(self, leg: Leg, peer: Peer, message: wire.Message, now: float) -> None:
        leg.asking = message
        leg.asked_at = now
        leg.is_confirmed = False
        self._peers.send(peer, message)

    def _alloc_request(
        self, leg: Leg, peer: Peer, keys: list[str], *, is_last: bool
    ) -> wire.AllocRequest:
        request = leg.request
        last_chunk_tokens = self._layout.chunk_tokens
        if is_last:
            last_chunk_tokens = (request.latest.end_token - 1) % self._layout.chunk_tokens + 1
        total_chunks = request.total_chunks(self._layout)
        if total_chunks:
            total_chunks += peer.welcome.layout.state_chunks
        return wire.AllocRequest(
            keys=keys,
            fmt=1,
            shape=self._shape,
            dtype=self._layout.groups[0].dtype,
            last_chunk_toks=last_chunk_tokens,
            req_id=request.spec.req_id,
            is_last_batch=is_last,
            total_chunks=total_chunks,
            sender=self._peers.boot,
            receiver=peer.welcome.boot,
            transfer=leg.transfer,
            first=len(leg.answers),
            total_tokens=request.total_tokens,
            streamed=request.streamed,
            origin=request.spec.engine_id,
            proxy="{}:{}".format(*request.proxy) if request.proxy else "",
            timeout_s=self._limits.allocation_s,
            attempt=request.attempt,
        )


def _report_of(request: Outbound, rank: int, error: PDError | None) -> wire.Message:
    if error is None or not request.reports_failures:
        # A stock proxy knows no failure, so it is notified anyway, and the decoder recomputes.
        return wire.ProxyNotif(req_id=request.spec.req_id, rank=rank)
    fault = Fault.of(error)
    return wire.ProxyFailure(
        req_id=request.spec.req_id,
        rank=rank,
        code=fault.code,
        message=fault.message,
        retryable=fault.retryable,
    )


def _tightest_fit(welcomes: list[wire.Welcome], chunks: int) -> tuple[int, int]:
    """Return the largest share of any rank's pool that a request takes, in pages of the smallest
    pool, and the size of that pool."""
    smallest = min(welcome.pages for welcome in welcomes)
    pages = 0
    for welcome in welcomes:
        scaled = welcome.layout.pages_for(chunks) * smallest
        pages = max(pages, (scaled + welcome.pages - 1) // welcome.pages)
    return pages, smallest
