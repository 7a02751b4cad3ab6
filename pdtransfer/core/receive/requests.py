"""The life of requests and loads at the receiver: open, complete, read or failed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pdtransfer.core.actions import Caller, Problem, Reply, Resolve, Unpack
from pdtransfer.core.eviction import Ring
from pdtransfer.core.ledger import Chunk, Ledger
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import AGAIN, SKIP, AllocRequest, AllocResponse, CommitResponse, Fault
from pdtransfer.core.receive.admission import Admission
from pdtransfer.core.receive.inbound import Inbound, IncomingLeg, Load
from pdtransfer.core.receive.matching import agrees, arrived, runs_of
from pdtransfer.core.receive.tombstones import Tombstones
from pdtransfer.core.receive.turnstile import Turnstile
from pdtransfer.core.states import INBOUND, InboundState
from pdtransfer.errors import (
    Cancelled,
    ChecksumError,
    DeadlineExceeded,
    PDError,
    PoolFull,
    PromptMismatch,
)
from pdtransfer.model.keys import Prompt
from pdtransfer.model.layout import Layout
from pdtransfer.model.sharding import possible_senders
from pdtransfer.stats import Stats

_MISMATCH = "the sender's prompt is not this load's: give each request its own req_id"


class Requests:
    def __init__(
        self, layout: Layout, pages: int, limits: Limits, out: list[Any], reuse: bool = True
    ) -> None:
        self._layout = layout
        self._limits = limits
        self._out = out
        self.stats = Stats(total_pages=pages)
        ring = Ring(pages)
        self.pages = ring.pages
        self.ledger = Ledger(ring, reuse=reuse)
        self.admission = Admission(self.ledger, self.pages, layout)
        self.turnstile = Turnstile(out, limits.waiting_requests)
        self.by_id: dict[str, list[Inbound]] = {}  # open or complete, oldest first
        self.open_count = 0
        self._staged_count = 0  # of those, the ones in the staged flow
        self._on_staged: Callable[[bool], None] = lambda has_any: None
        self.waiting_loads: dict[str, list[Load]] = {}
        self._unread: dict[str, list[Inbound]] = {}  # complete and unread, by last key
        self._to_unpack: dict[Load, None] = {}
        # Whoever comes late to a request that has failed should hear so, and not wait.
        self.for_load: Tombstones[PDError] = Tombstones(limits.waiting_requests, limits.progress_s)
        self.for_sender: Tombstones[PDError] = Tombstones(limits.waiting_requests, limits.lease_s)
        self.for_other_ranks: Tombstones[Inbound] = Tombstones(
            limits.waiting_requests, limits.lease_s
        )

    # ---- requests

    def open(self, inbound: Inbound) -> None:
        self.by_id.setdefault(inbound.req_id, []).append(inbound)
        self.open_count += 1
        self._count_staged(inbound, 1)
        self.for_load.pop(inbound.req_id)
        self.turnstile.arrive(inbound.req_id, inbound.origin)

    def match_keys(self, inbound: Inbound, now: float) -> None:
        """New keys have come: check them against the request's load, or find it one."""
        if load := inbound.load:
            if not agrees(self._layout, load, inbound, load.checked):
                return self.fail(inbound, PromptMismatch(_MISMATCH), now)
            load.checked = len(inbound.keys)
        elif loads := self.waiting_loads.get(inbound.req_id):
            load = next((each for each in loads if agrees(self._layout, each, inbound)), None)
            self._stop_waiting(load or loads[0], None if load else PromptMismatch(_MISMATCH), now)
            if load:
                self._attach(load, inbound)
            elif inbound.streamed:
                self.fail(inbound, PromptMismatch(_MISMATCH), now, leave_tombstone=False)

    def answer(self, leg: IncomingLeg, caller: Caller, ask: AllocRequest) -> None:
        inbound = leg.inbound
        response = AllocResponse(
            already_sent_indexes=[],
            remote_indexes=[],
            transfer=ask.transfer,
            first=ask.first,
            notify=self.notifies(leg),
        )
        for offset, page in enumerate(inbound.answers[ask.first : ask.first + len(ask.keys)]):
            if page == SKIP:
                response.already_sent_indexes.append(offset)
            else:
                response.remote_indexes.append(page)
        self._out.append(Reply(caller, response))

    def notifies(self, leg: IncomingLeg) -> bool:
        inbound = leg.inbound
        return (
            inbound.state is not InboundState.OPEN
            and not inbound.fault
            and leg.session.plan.notifies
        )

    def commit(self, inbound: Inbound, index: int) -> None:
        chunk = self.ledger.commit(inbound.filling.pop(index))
        self.admission.filled(inbound, 1)
        layout = self._layout
        if chunk.tokens:
            self.stats.received_bytes += chunk.tokens * layout.chunk_bytes // layout.chunk_tokens
        else:
            self.stats.received_bytes += layout.state_bytes(
                index - layout.chunks(inbound.total_tokens)
            )
        inbound.pinned[index] = chunk
        self._hand_over(inbound, index)

    def settle(self, inbound: Inbound, now: float) -> None:
        """Note progress, and complete the request if nothing is missing."""
        if inbound.state is not InboundState.OPEN:
            return
        inbound.deadline = now + self._limits.progress_s
        if inbound.end_token is None or inbound.filling or not inbound.all_joined:
            return
        if len(inbound.answers) < len(inbound.keys):
            return
        INBOUND.move(inbound, InboundState.COMPLETE)
        inbound.deadline = now + self._limits.lease_s
        self.open_count -= 1
        self.admission.withdraw(inbound)
        self.stats.completed_requests += 1
        self.stats.observe("arrive", now - inbound.started_at)
        for leg in inbound.legs:
            if leg.waiter:
                caller, batch = leg.waiter
                leg.waiter = None
                self._out.append(Reply(caller, CommitResponse(leg.transfer, batch, notify=True)))
        if inbound.load:
            self._deliver(inbound, inbound.load, now)
        else:
            alike = self._unread.setdefault(inbound.last_key, [])
            alike.append(inbound)
            for other in alike[:-1]:
                if (other.req_id, other.proxy) == (inbound.req_id, inbound.proxy):
                    self.end(other, unread=False)  # a retry takes the place of its first try

    def fail(
        self,
        inbound: Inbound,
        error: PDError,
        now: float,
        *,
        fault: Fault | None = None,
        leave_tombstone: bool = True,
    ) -> None:
        """End a request that is not going to be read, and tell everyone who waits for it."""
        if inbound.state is InboundState.ENDED:
            return
        self.stats.count_failure(error)
        self._out.append(Problem(inbound.req_id, error))
        if inbound.state is InboundState.OPEN:
            inbound.fault = fault = fault or Fault.of(error)
            for leg in inbound.legs:
                if leg.ask:
                    self._out.append(Reply(leg.ask[0], refusal(leg.ask[1], fault)))
                if leg.waiter:
                    caller, batch = leg.waiter
                    response = CommitResponse(leg.transfer, batch, error=fault)
                    self._out.append(Reply(caller, response))
                leg.ask = leg.waiter = None
            if filling := list(inbound.filling.values()):
                inbound.filling.clear()
                self.admission.filled(inbound, len(filling))
                self.ledger.quarantine(inbound, filling, now + self._limits.quarantine_s)
                self.review_quarantine(inbound)
            if not inbound.all_joined:
                self.for_other_ranks.put(inbound.req_id, inbound, now)
        self.end(inbound)
        if inbound.load:
            self._finish(inbound.load, error, now)
        elif leave_tombstone and inbound.req_id not in self.by_id:
            self.for_load.put(inbound.req_id, error, now)

    def end(self, inbound: Inbound, *, unread: bool = True) -> None:
        if inbound.state is InboundState.OPEN:
            self.open_count -= 1
            self.admission.withdraw(inbound)
        elif inbound in self._unread.get(inbound.last_key, ()):
            _remove(self._unread, inbound.last_key, inbound)
        INBOUND.move(inbound, InboundState.ENDED)
        _remove(self.by_id, inbound.req_id, inbound)
        self._count_staged(inbound, -1)
        self.turnstile.leave(inbound.req_id, inbound.origin)
        for chunk in inbound.pinned.values():
            self.stats.unread_chunks += unread and not chunk.was_read and chunk.pins == 1
            self.ledger.unpin(chunk)
        inbound.pinned.clear()

    def end_unread(self, last_key: str) -> bool:
        """End the oldest complete and unread request whose prompt ends in this chunk."""
        unread = self._unread.get(last_key)
        if unread:
            self.end(unread[0])
        return unread is not None

    def review_quarantine(self, inbound: Inbound) -> None:
        if inbound in self.ledger.quarantines and all(leg.stopped for leg in inbound.legs):
            self.ledger.clear(inbound)

    def cancel(self, req_id: str, now: float, *, by_proxy: bool) -> bool:
        """Drop the oldest request with this id. The proxy may be early, so it leaves tombstones."""
        error = Cancelled(f"cancelled by the {'proxy' if by_proxy else 'receiver'}")
        if loads := self.waiting_loads.get(req_id):
            self._stop_waiting(loads[0], error, now)
            self.for_sender.put(req_id, error, now)
        elif req_id in self.by_id:
            inbound = self.by_id[req_id][0]
            if inbound.state is InboundState.COMPLETE and not inbound.load and not by_proxy:
                self.end(inbound)
            else:
                self.fail(inbound, error, now, leave_tombstone=by_proxy)
        else:
            if by_proxy:
                self.for_load.put(req_id, error, now)
                self.for_sender.put(req_id, error, now)
            return False
        return True

    def watch_staged(self, on_staged: Callable[[bool], None]) -> None:
        """It is told whether any staged request is arriving or unread: now, and at each change."""
        self._on_staged = on_staged
        on_staged(self._staged_count > 0)

    def _count_staged(self, inbound: Inbound, change: int) -> None:
        if not inbound.streamed:
            self._staged_count += change
            self._on_staged(self._staged_count > 0)

    # ---- loads

    def lookup(self, prompt: Prompt, start: int = 0) -> int:
        return arrived(self._layout, self.ledger, prompt, start)[1]

    def load(self, load: Load, now: float) -> None:
        load.started_at = now
        if load.req_id is None:
            return self._load_arrived(load, now)
        unclaimed = [each for each in self.by_id.get(load.req_id, ()) if not each.load]
        if inbound := next((each for each in unclaimed if agrees(self._layout, load, each)), None):
            self._attach(load, inbound)
            if inbound.state is InboundState.COMPLETE:
                self._deliver(inbound, load, now)
        elif unclaimed:
            self._finish(load, PromptMismatch(_MISMATCH), now)
            if unclaimed[0].streamed:
                self.fail(unclaimed[0], PromptMismatch(_MISMATCH), now, leave_tombstone=False)
            else:
                self.stats.count_failure(PromptMismatch())
        elif error := self.for_load.pop(load.req_id):
            self._finish(load, error, now)
        else:
            self.for_sender.pop(load.req_id)
            self.waiting_loads.setdefault(load.req_id, []).append(load)

    def abandon(self, load: Load, error: PDError, now: float) -> None:
        """Fail a load that still waits for its request to begin."""
        if load in self.waiting_loads.get(load.req_id or "", ()):
            self._stop_waiting(load, error, now)

    def _unpacked(
        self, load: Load, chunks: list[tuple[int, Chunk]], result: list[int] | PDError, now: float
    ) -> None:
        error, damaged = (result, []) if isinstance(result, PDError) else (None, result)
        if damaged:
            error = ChecksumError(f"chunks {damaged} changed after they were packed")
        for index, chunk in chunks:
            chunk.was_read = True
            if index in damaged:
                self.ledger.forget(chunk)
            self.ledger.unpin(chunk)
        load.busy -= len(chunks)
        inbound = load.inbound
        if error and inbound and inbound.state is not InboundState.ENDED:
            self.fail(inbound, error, now)
        elif error and not isinstance(load.outcome, PDError):
            self.stats.count_failure(error)
            self._out.append(Problem(load.req_id or "", error))
            self._finish(load, error, now)
        elif load.outcome is not None:
            self._finish(load, load.outcome, now)
        elif inbound and inbound.state is InboundState.COMPLETE:
            self._deliver(inbound, load, now)
        elif inbound:
            self.admission.offer(inbound)

    def _load_arrived(self, load: Load, now: float) -> None:
        chunks, tokens = arrived(self._layout, self.ledger, load.prompt, load.start)
        load.total_tokens = tokens
        for _, chunk in chunks:
            self.ledger.pin(chunk)
        load.ready, load.busy = chunks, len(chunks)
        self._to_unpack[load] = None
        # A request may end in a chunk before `start`, which the load itself has no use for.
        end = max(tokens, load.start)
        states = self._layout.state_chunks
        keys = load.prompt.keys(0, end, tokens) + load.prompt.state_keys(end, states)
        for key in reversed(keys or [""]):
            if self.end_unread(key):
                break
        self._finish(load, end, now)

    def _attach(self, load: Load, inbound: Inbound) -> None:
        if inbound.state is InboundState.COMPLETE:
            _remove(self._unread, inbound.last_key, inbound)
        load.inbound = inbound
        inbound.load = load
        load.checked = len(inbound.keys)
        load.total_tokens = inbound.total_tokens
        for index in list(inbound.pinned):
            self._hand_over(inbound, index)
        self.admission.offer(inbound)

    def _hand_over(self, inbound: Inbound, index: int) -> None:
        """Pass a readable chunk from the request to its load, if it has one."""
        if load := inbound.load:
            chunk: Chunk = inbound.pinned.pop(index)
            if load.needs(inbound.chunk_end(index)):
                load.ready.append((index, chunk))
                load.busy += 1
                self._to_unpack[load] = None
            else:
                self.ledger.unpin(chunk)

    def _deliver(self, inbound: Inbound, load: Load, now: float) -> None:
        if load.busy:
            return
        self.end(inbound)
        tokens = inbound.end_token or 0
        size = inbound.chunk_tokens
        if tokens > len(load.prompt):
            tokens = len(load.prompt) // size * size
        self._finish(load, max(tokens, load.start), now)

    def _stop_waiting(self, load: Load, error: PDError | None, now: float) -> None:
        _remove(self.waiting_loads, load.req_id or "", load)
        if error:
            self.stats.count_failure(error)
            self._out.append(Problem(load.req_id or "", error))
            self._finish(load, error, now)

    def _finish(self, load: Load, outcome: int | PDError, now: float) -> None:
        """Settle a load's outcome. It is reported when no unpack writes its blocks any more."""
        load.outcome = outcome
        if isinstance(outcome, PDError):
            for _, chunk in load.ready:
                self.ledger.unpin(chunk)
            load.busy -= len(load.ready)
            load.ready = []
        if load.busy:
            return
        if not isinstance(outcome, PDError):
            self.stats.loaded_tokens += outcome - load.start
            self.stats.observe("load", now - load.started_at)
        self._out.append(Resolve(load.future, outcome))
        if load.inbound:
            load.inbound.load = None  # its prompt need not wait for the sender's next heartbeat

    # ---- time

    def advance(self, now: float) -> None:
        """Grant what can be granted, and unpack what is ready."""
        for inbound, first in self.admission.grant() if self.admission else ():
            self.stats.skipped_chunks += inbound.answers[first:].count(SKIP)
            for index in list(inbound.pinned) if inbound.load else ():
                self._hand_over(inbound, index)
            self.settle(inbound, now)
            for leg in inbound.legs:
                if leg.ask and leg.ask[1].first < len(inbound.answers):
                    self.answer(leg, *leg.ask)
                    leg.ask = None
        for load in self._to_unpack:
            if load.ready:
                chunks = sorted(load.ready, key=lambda item: item[0])
                load.ready = []
                runs = runs_of(self._layout, chunks, load.start, load.total_tokens)
                done = functools.partial(self._unpacked, load, chunks)
                # First, since the decoder waits for this and nobody waits for a commit's reply.
                self._out.insert(
                    0, Unpack(tables=load.tables, runs=runs, after=load.after, done=done)
                )
        self._to_unpack.clear()

    def tick(self, now: float) -> None:
        for inbound in self.inbounds():
            if error := self._overdue(inbound, now):
                self.fail(inbound, error, now)
        for load in [load for loads in self.waiting_loads.values() for load in loads]:
            if now >= load.started_at + self._limits.progress_s:
                late = DeadlineExceeded("no sender began it within pd_progress_timeout_sec")
                self._stop_waiting(load, late, now)
        for inbound in self.ledger.overdue(now):
            self.stats.expired_quarantine_pages += self.ledger.clear(inbound)
        for tombstones in (self.for_load, self.for_sender, self.for_other_ranks):
            tombstones.sweep(now)
        self._break_deadlock(now)

    def close(self, error: PDError, now: float) -> None:
        for inbound in self.inbounds():
            if inbound.state is InboundState.OPEN or inbound.load:
                self.fail(inbound, error, now)
        for load in [load for loads in self.waiting_loads.values() for load in loads]:
            self._stop_waiting(load, error, now)

    def reset(self, now: float) -> None:
        """Fail every request, and forget every chunk. A load that waits for a request stays."""
        for inbound in self.inbounds():
            self.fail(inbound, Cancelled("the receiver was reset"), now)
        for chunk in list(self.ledger.chunks.values()):
            self.ledger.forget(chunk)

    def inbounds(self) -> list[Inbound]:
        return [inbound for inbounds in self.by_id.values() for inbound in inbounds]

    def _overdue(self, inbound: Inbound, now: float) -> PDError | None:
        asking = [leg.ask_deadline for leg in inbound.legs if leg.ask]
        if now < min(asking, default=inbound.deadline):
            return None
        if inbound.state is InboundState.COMPLETE:
            return None if inbound.load else DeadlineExceeded("nobody read it within pd_lease_sec")
        if asking and inbound.streamed and not inbound.load:
            return DeadlineExceeded("no load came for it within pd_allocation_timeout_sec")
        if not inbound.all_joined and not (asking and not inbound.filling):
            came = {leg.session.layout.ranks.rank for leg in inbound.legs}
            ranks = set(possible_senders(inbound.legs[0].session.layout, self._layout)) - came
            return DeadlineExceeded(f"nothing came from sender rank {sorted(ranks)} in time")
        if asking:
            return PoolFull(
                "the receiver's pool stayed full for pd_allocation_timeout_sec: of its "
                f"{self.pages.total} pages, {self.admission.available} are available and "
                f"{self.ledger.quarantined} in quarantine. Raise pd_buffer_size, or load sooner."
            )
        return DeadlineExceeded("its sender made no progress for pd_progress_timeout_sec")

    def _break_deadlock(self, now: float) -> None:
        """Requests of unknown length can fill the pool half sent. The youngest starts again."""
        stuck = self.admission.growing
        if len(stuck) < 2 or any(inbound.load or inbound.filling for inbound in stuck):
            return
        if not any(each.pinned or each.filling for each in self.inbounds() if each not in stuck):
            youngest = max(stuck, key=lambda inbound: inbound.started_at)
            self.fail(youngest, AGAIN.error(), now, fault=AGAIN, leave_tombstone=False)


def refusal(ask: AllocRequest, fault: Fault) -> AllocResponse:
    # A page of -1 is how LMCache's own sender learns of a refusal.
    return AllocResponse(
        already_sent_indexes=[],
        remote_indexes=[-1],
        transfer=ask.transfer,
        first=ask.first,
        error=fault,
    )


def _remove(table: dict[str, list[Any]], name: str, item: object) -> None:
    table[name].remove(item)
    if not table[name]:
        del table[name]
