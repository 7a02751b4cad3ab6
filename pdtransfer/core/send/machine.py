"""The sender's state machine: ask, pack, write, commit, and report exactly once."""

from __future__ import annotations

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Caller, Reply, Tables
from pdtransfer.core.base import Machine, as_failure
from pdtransfer.core.hints import HintBoard
from pdtransfer.core.limits import Limits
from pdtransfer.core.send.batching import Batcher
from pdtransfer.core.send.held import HeldRequests
from pdtransfer.core.send.legs import Legs, ReceiverRefusal
from pdtransfer.core.send.outbound import Outbound, Step
from pdtransfer.core.send.peers import Peers
from pdtransfer.core.send.pipeline import Pipeline
from pdtransfer.core.send.promises import Promises
from pdtransfer.core.send.replies import Replies
from pdtransfer.core.send.requests import Requests
from pdtransfer.core.send.steps import Steps
from pdtransfer.core.states import OutboundState
from pdtransfer.errors import Cancelled, PDError, PoolFull
from pdtransfer.model.keys import Tokens
from pdtransfer.model.layout import Layout
from pdtransfer.stats import Stats

# A close waits so long for receivers to confirm that they have heard of the failures.
_FAREWELL_S = 0.25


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
        refusal: ReceiverRefusal = lambda address: None,
        compression: wire.Compression | None = None,
    ) -> None:
        layout = hello.layout
        assert layout is not None
        self.out = []
        self.tick_s = limits.tick_s
        # Whoever pings gets this news of the engine.
        self.status = wire.StatusResponse()
        self._board = HintBoard()
        self._layer_groups = hello.bands
        self._limits = limits
        self._stats = Stats(total_pages=pages)
        self.peers = Peers(
            hello=hello, metadata=metadata, limits=limits, out=self.out, compression=compression
        )
        self.batcher = Batcher(
            layout=layout,
            pages=pages,
            batch_chunks=batch_chunks,
            packing_chunks=packing_chunks or pages,
        )
        legs = Legs(
            layout=layout,
            limits=limits,
            peers=self.peers,
            batcher=self.batcher,
            refusal=refusal,
            out=self.out,
        )
        self.requests = Requests(legs=legs, limits=limits, stats=self._stats, out=self.out)
        self._steps = Steps(requests=self.requests, stats=self._stats, out=self.out)
        self._held = HeldRequests(
            layout=layout, limits=limits, requests=self.requests, peers=self.peers
        )
        self.promises = Promises(limits=limits, requests=self.requests, legs=legs, peers=self.peers)
        self._pipeline = Pipeline(
            page_bytes=layout.page_bytes,
            requests=self.requests,
            peers=self.peers,
            batcher=self.batcher,
            stats=self._stats,
            out=self.out,
        )
        self._replies = Replies(
            requests=self.requests,
            legs=legs,
            pipeline=self._pipeline,
            peers=self.peers,
            stats=self._stats,
            out=self.out,
        )

    # ---- the engine

    def extend(
        self, request: Outbound, step: Step, tokens: Tokens, tables: Tables, now: float
    ) -> None:
        """Add a step whose new `tokens` have their KV in the engine's blocks."""
        assert request.prompt is not None
        request.tables = tables
        try:
            request.prompt.extend(tokens)
            if not request.error:
                request.prompt.hash_ahead()
        except Exception as error:
            self.requests.fail(request, as_failure(error), now)
        self._add(request, step, now)

    def extend_in_place(
        self, request: Outbound, step: Step, keys: list[str], pages: list[int], now: float
    ) -> None:
        """Add a step whose new chunks the engine has packed into these pages of the pool."""
        request.keys += keys
        request.pages += pages
        self._add(request, step, now)

    def reset(self, layout: Layout, now: float) -> None:
        """Fail every request. `layout` may have a new fingerprint."""
        for request in list(self.requests.active):
            self.requests.fail(request, Cancelled("the sender was reset"), now)
        self.peers.reintroduce(layout)

    def stats(self) -> Stats:
        stats = self._stats
        pages = self.batcher.pages
        stats.available_pages = pages.count
        stats.quarantined_pages = self._pipeline.quarantined_pages
        stats.filling_pages = pages.total - pages.count - stats.quarantined_pages
        stats.active_requests = len(self.requests.active)
        stats.waiting_requests = sum(leg.asking is not None for leg in self.peers.legs.values())
        return stats

    def _add(self, request: Outbound, step: Step, now: float) -> None:
        self._steps.add(request, step, now)
        if request.is_over:
            return
        request.latest = step
        if request.state is OutboundState.NEW:
            self._begin(request, now)
        self.requests.note_progress(request, now)
        self._steps.allow_packing(request, step, now)

    def _begin(self, request: Outbound, now: float) -> None:
        requests = self.requests
        requests.add(request)
        request.computed = [0] * self._layer_groups
        self.promises.keep(request)
        if request.addresses:
            requests.start(request, request.addresses, now)
        elif not request.refusal:
            self._held.hold(request, now)
        if request.refusal:
            requests.fail(request, request.refusal, now)
        if len(requests.active) > self._limits.waiting_requests:
            error = PoolFull("too many requests wait at the sender: pd_max_waiting_requests")
            requests.fail(request, error, now)

    # ---- the loop

    def on_request(self, caller: Caller, message: wire.Message | PDError, now: float) -> None:
        if isinstance(message, wire.StatusRequest):
            self.out.append(Reply(caller, self.status))
        elif isinstance(message, wire.HintsRequest):
            self.out.append(Reply(caller, self._board.answer(message)))
        else:
            self.out.append(Reply(caller, self._held.answer(message, self.status.room, now)))

    def on_reply(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        self._replies.receive(host, port, message, now)

    def advance(self, now: float) -> None:
        requests = self.requests
        while True:
            while requests.touched:
                for request in requests.take_touched():
                    requests.drive(request, now)
                    self._steps.settle(request, now)
            self._pipeline.launch(now)
            if not requests.touched:
                break
        self.peers.send_urgent_beats(now)

    def tick(self, now: float) -> None:
        pulse = self.peers.pulse
        pulse.take(self.status.steps, now, is_paused=self.status.is_paused)
        self.requests.tick(pulse.at, now)
        self.promises.tick(now)
        self._replies.repeat_unanswered(now)
        self.peers.tick(now)
        self._held.tick(now)

    def close(self, error: PDError, now: float) -> None:
        for request in list(self.requests.active):
            self.requests.fail(request, error, now)
        self.peers.hurry_owed_beats()

    def is_quiet(self, closing_s: float) -> bool:
        return closing_s >= _FAREWELL_S or not self.peers.has_unheard_failures
