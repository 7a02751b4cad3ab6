"""The receiver's state machine: grant pages, take commits, and unpack into each load's blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Caller, Reply, Resolve
from pdtransfer.core.base import Machine, as_failure
from pdtransfer.core.hints import HintBoard
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import STALE, Fault
from pdtransfer.core.receive.allocs import Allocs
from pdtransfer.core.receive.by_key import KeyedReads
from pdtransfer.core.receive.commits import Commits
from pdtransfer.core.receive.inbound import Ask, Claim, Load, Source
from pdtransfer.core.receive.loads import Loads
from pdtransfer.core.receive.mailbox import Mailbox
from pdtransfer.core.receive.pulls import Pulls, SourceRefusal
from pdtransfer.core.receive.requests import Requests
from pdtransfer.core.receive.sessions import Sessions
from pdtransfer.errors import Cancelled, PDError, ProtocolError
from pdtransfer.model.keys import Tokens
from pdtransfer.model.layout import Layout
from pdtransfer.stats import Stats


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
        layout = welcome.layout
        self.out = []
        self.tick_s = limits.tick_s
        # Whoever pings gets this news of the engine.
        self.status = wire.StatusResponse()
        self._board = HintBoard()
        self._limits = limits
        self.requests = Requests(
            layout=layout, pages=welcome.pages, limits=limits, out=self.out, reuse=reuse
        )
        self.loads = Loads(layout=layout, limits=limits, requests=self.requests)
        self.by_key = KeyedReads(
            layout=layout, requests=self.requests, pin_s=limits.progress_s, out=self.out
        )
        self.sessions = Sessions(
            welcome=welcome,
            metadata=metadata,
            limits=limits,
            requests=self.requests,
            is_gone=is_gone,
        )
        self._allocs = Allocs(
            limits=limits,
            sessions=self.sessions,
            requests=self.requests,
            loads=self.loads,
            out=self.out,
        )
        self._commits = Commits(sessions=self.sessions, requests=self.requests, out=self.out)
        self.mailbox = Mailbox(limits, self.out)
        self._pulls = Pulls(
            boot=welcome.boot,
            requests=self.requests,
            loads=self.loads,
            ranks=layout.ranks,
            address=address,
            limits=limits,
            out=self.out,
            refusal=source_refusal,
        )

    # ---- the engine

    def load(self, load: Load, tokens: Tokens, sources: list[Source], now: float) -> None:
        try:
            load.prompt.extend(tokens)
        except Exception as error:
            self.out.append(Resolve(load.future, as_failure(error)))
            return
        self.loads.begin(load, now)
        is_waiting = load.inbound is None and load.outcome is None
        if is_waiting:
            if sources:
                self._pulls.pull(load, sources, now)
            # There is nothing else to do until the sender's keys come.
            load.prompt.hash_ahead()

    def claim(self, claim: Claim, tokens: Tokens, now: float) -> None:
        """Note a request in the engine's queue. Only a claim with no id needs its `tokens`."""
        try:
            if claim.prompt is not None:
                claim.prompt.extend(tokens)
        except Exception as error:
            self.requests.note_failure("", as_failure(error))
            return
        self.loads.claim(claim, now)

    def drop_claim(self, claim: Claim, now: float) -> None:
        self.requests.claims.drop(claim, Cancelled("the claim was dropped"))

    def leave_room_for_streams(self) -> None:
        """Have staged requests leave a part of the pool free."""
        self.requests.admission.leaves_room = True
        self.requests.turnstile.leaves_room = True

    def release(self, req_id: str, sources: list[Source], now: float) -> None:
        self._cancel(req_id, now, by_proxy=False)
        self._pulls.cancel(req_id, sources)
        self.advance(now)

    def reset(self, layout: Layout, now: float) -> None:
        """Fail every request, and forget every chunk. `layout` may have a new fingerprint."""
        self.sessions.reintroduce(layout)
        self.requests.reset(now)

    def stats(self) -> Stats:
        self.by_key.collect()
        requests = self.requests
        ledger = requests.ledger
        stats = requests.stats
        stats.available_pages = requests.admission.available
        stats.reserved_pages = requests.pages.count - stats.available_pages
        stats.filling_pages = ledger.filling
        stats.quarantined_pages = ledger.quarantined
        in_use = requests.pages.total - requests.pages.count
        stats.held_pages = in_use - ledger.filling - ledger.quarantined
        stats.waiting_requests = len(requests.admission)
        waiting_loads = sum(map(len, self.loads.waiting.values()))
        stats.active_requests = sum(map(len, requests.by_id.values())) + waiting_loads
        return stats

    # ---- the loop

    def on_request(self, caller: Caller, message: wire.Message | PDError, now: float) -> None:
        if isinstance(message, wire.CommitRequest):
            self._commits.receive(caller, message, now)
        elif isinstance(message, wire.AllocRequest):
            self._allocs.receive(Ask(caller, message), now)
        elif isinstance(message, wire.TurnRequest):
            self._wait_for_turn(caller, message, now)
        elif isinstance(message, wire.PostRequest):
            self.mailbox.post(caller, message, now)
        elif isinstance(message, wire.CollectRequest):
            self.mailbox.collect(caller, message, now)
        else:
            response = self._answer_at_once(message, now)
            self.out.append(Reply(caller, response))

    def on_reply(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        self._pulls.receive(host, port, message, now)

    def advance(self, now: float) -> None:
        self.by_key.collect()
        self.requests.grant(now)
        self.loads.unpack_ready()

    def tick(self, now: float) -> None:
        status = self.status
        self.requests.pulse.take(status.computing_steps, now, is_paused=status.is_paused)
        self.sessions.tick(now)
        self.requests.fail_overdue(now)
        self.loads.fail_overdue(now)
        self.requests.sweep(now)
        self.requests.break_deadlock(now)
        is_live = functools.partial(self.sessions.is_live, now=now)
        self.requests.turnstile.sweep(now, self.requests.room_at, is_live)
        self._pulls.tick(now)
        self.by_key.tick(now)
        self.mailbox.tick(now)

    def close(self, error: PDError, now: float) -> None:
        self._allocs.close(error)
        self.requests.close(error, now)
        self.loads.close(error, now)

    def is_quiet(self, closing_s: float) -> bool:
        # One heartbeat is enough for a live sender to hear of the failure and confirm.
        return not self.requests.ledger.quarantined or closing_s >= 2 * self._limits.heartbeat_s

    def _answer_at_once(self, message: wire.Message | PDError, now: float) -> wire.Message:
        if isinstance(message, wire.Heartbeat):
            response = self.sessions.answer_beat(message, now)
            if message.is_advancing and not response.error:
                self.loads.hear_promises(message.promised, now)
            return response
        if isinstance(message, wire.NixlInitRequest):
            return self.sessions.greet(message.pdtransfer, now)
        if isinstance(message, wire.CancelRequest):
            return wire.CancelResponse(found=self._cancel(message.req_id, now, by_proxy=True))
        if isinstance(message, wire.StatusRequest):
            return self.status
        if isinstance(message, wire.HintsRequest):
            return self._board.answer(message)
        if not isinstance(message, PDError):
            message = ProtocolError(f"a receiver takes no {type(message).__name__}")
        self.requests.note_failure("", message)
        return wire.ErrorResponse(Fault.of(message))

    def _wait_for_turn(self, caller: Caller, message: wire.TurnRequest, now: float) -> None:
        transfer = message.transfer
        session = self.sessions.find(message.sender, message.receiver, now)
        if session is None or transfer < session.first_transfer or session.has_ended(transfer):
            self.out.append(Reply(caller, wire.TurnResponse(transfer=transfer, error=STALE)))
            return
        self.requests.turnstile.enter(caller, message, now)

    def _cancel(self, req_id: str, now: float, *, by_proxy: bool) -> bool:
        """Drop the oldest load that waits for this id, or else the oldest request that has it.
        Return whether there was either."""
        error = Cancelled("cancelled by the proxy" if by_proxy else "cancelled by the receiver")
        if self.loads.cancel_waiting(req_id, error, now):
            return True
        return self.requests.cancel(req_id, error, now, by_proxy=by_proxy)
