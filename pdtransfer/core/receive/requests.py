"""The life of requests and loads at the receiver: open, complete, read or failed."""

from __future__ import annotations

from typing import Any

from pdtransfer.core.ledger import Chunk, Ledger
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import AGAIN, AllocRequest, AllocResponse, CommitResponse, Fault
from pdtransfer.core.receive.admission import Admission
from pdtransfer.core.receive.inbound import (
    SKIP,
    Caller,
    Inbound,
    IncomingLeg,
    Load,
    LoadEnded,
    Phase,
    Problem,
    Reply,
    Unpack,
)
from pdtransfer.core.receive.matching import agrees, arrived, keyings
from pdtransfer.core.receive.notes import Notes
from pdtransfer.core.receive.turnstile import Turnstile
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
from pdtransfer.model.sharding import possible_feeders
from pdtransfer.stats import Stats

_MISMATCH = "the sender's prompt is not this load's: give each request its own req_id"


class Requests:
    def __init__(
        self, layout: Layout, pages: int, limits: Limits, out: list[Any], reuse: bool = True
    ) -> None:
        self._layout, self._limits, self._out = layout, limits, out
        self.stats = Stats(total_pages=pages)
        self.ledger = Ledger(pages, reuse)
        self.quarantine: dict[Inbound, float] = {}  # failed with pages filling, and until when
        self.admission = Admission(self.ledger, layout.token_bytes, self.quarantine)
        self.turnstile = Turnstile(out, limits.waiting_requests)
        self.by_id: dict[str, list[Inbound]] = {}  # open or complete, oldest first
        self.open_count = 0
        self.waiting_loads: dict[str, list[Load]] = {}
        self._holds: dict[str, list[Inbound]] = {}  # complete and unread, by last key
        self._to_unpack: dict[Load, None] = {}
        # Whoever comes late to a request that has failed should hear so, and not wait.
        self.for_load: Notes[PDError] = Notes(limits.waiting_requests, limits.progress_s)
        self.for_sender: Notes[PDError] = Notes(limits.waiting_requests, limits.lease_s)
        self.for_other_ranks: Notes[Inbound] = Notes(limits.waiting_requests, limits.lease_s)

    # ---- requests

    def open(self, inbound: Inbound) -> None:
        self.by_id.setdefault(inbound.req_id, []).append(inbound)
        self.open_count += 1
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
                self.fail(inbound, PromptMismatch(_MISMATCH), now, leave_note=False)

    def answer(self, feed: IncomingLeg, caller: Caller, ask: AllocRequest) -> None:
        inbound = feed.inbound
        response = AllocResponse([], [], ask.transfer, ask.first, self.notifies(feed))
        for offset, page in enumerate(inbound.answers[ask.first : ask.first + len(ask.keys)]):
            if page == SKIP:
                response.already_sent_indexes.append(offset)
            else:
                response.remote_indexes.append(page)
        self._out.append(Reply(caller, response))

    def notifies(self, feed: IncomingLeg) -> bool:
        inbound = feed.inbound
        return inbound.phase is not Phase.OPEN and not inbound.fault and feed.session.plan.notifies

    def seal(self, inbound: Inbound, index: int) -> None:
        chunk = self.ledger.seal(inbound.filling.pop(index))
        self.admission.filled(inbound, 1)
        self.stats.received_bytes += chunk.tokens * self._layout.token_bytes
        inbound.held[index] = chunk
        self._hand_over(inbound, index)

    def settle(self, inbound: Inbound, now: float) -> None:
        """Note progress, and complete the request if nothing is missing."""
        if inbound.phase is not Phase.OPEN:
            return
        inbound.deadline = now + self._limits.progress_s
        if inbound.end_token is None or inbound.filling or not inbound.all_joined:
            return
        if len(inbound.answers) < len(inbound.keys):
            return
        inbound.phase, inbound.deadline = Phase.COMPLETE, now + self._limits.lease_s
        self.open_count -= 1
        self.admission.withdraw(inbound)
        self.stats.completed_requests += 1
        self.stats.observe("arrive", now - inbound.started_at)
        for feed in inbound.feeds:
            if feed.waiter:
                caller, batch = feed.waiter
                feed.waiter = None
                self._out.append(Reply(caller, CommitResponse(feed.transfer, batch, notify=True)))
        if inbound.load:
            self._deliver(inbound, inbound.load, now)
        else:
            holds = self._holds.setdefault(inbound.last_key, [])
            holds.append(inbound)
            for other in holds[:-1]:
                if (other.req_id, other.proxy) == (inbound.req_id, inbound.proxy):
                    self.end(other, unread=False)  # a retry takes over its first try's hold

    def fail(
        self,
        inbound: Inbound,
        error: PDError,
        now: float,
        *,
        fault: Fault | None = None,
        leave_note: bool = True,
    ) -> None:
        """End a request that is not going to be read, and tell everyone who waits for it."""
        if inbound.phase is Phase.ENDED:
            return
        self.stats.count_failure(error)
        self._out.append(Problem(inbound.req_id, error))
        if inbound.phase is Phase.OPEN:
            inbound.fault = fault = fault or Fault.of(error)
            for feed in inbound.feeds:
                if feed.ask:
                    self._out.append(Reply(feed.ask[0], refusal(feed.ask[1], fault)))
                if feed.waiter:
                    caller, batch = feed.waiter
                    response = CommitResponse(feed.transfer, batch, error=fault)
                    self._out.append(Reply(caller, response))
                feed.ask = feed.waiter = None
            for filling in inbound.filling.values():
                self.ledger.quarantine(filling)
            if inbound.filling:
                self.admission.filled(inbound, len(inbound.filling))
                self.quarantine[inbound] = now + self._limits.quarantine_s
                self.review_quarantine(inbound)
            if not inbound.all_joined:
                self.for_other_ranks.put(inbound.req_id, inbound, now)
        self.end(inbound)
        if inbound.load:
            self._finish(inbound.load, error, now)
        elif leave_note and inbound.req_id not in self.by_id:
            self.for_load.put(inbound.req_id, error, now)

    def end(self, inbound: Inbound, *, unread: bool = True) -> None:
        if inbound.phase is Phase.OPEN:
            self.open_count -= 1
            self.admission.withdraw(inbound)
        elif inbound in self._holds.get(inbound.last_key, ()):
            _remove(self._holds, inbound.last_key, inbound)
        inbound.phase = Phase.ENDED
        _remove(self.by_id, inbound.req_id, inbound)
        self.turnstile.leave(inbound.req_id, inbound.origin)
        for chunk in inbound.held.values():
            self.stats.unread_chunks += unread and not chunk.read and chunk.holders == 1
            self.ledger.release(chunk)
        inbound.held.clear()

    def end_hold(self, last_key: str) -> bool:
        """End the oldest hold whose prompt ends in this chunk."""
        holds = self._holds.get(last_key)
        if holds:
            self.end(holds[0])
        return holds is not None

    def review_quarantine(self, inbound: Inbound, *, force: bool = False) -> None:
        if inbound in self.quarantine and (force or all(feed.stopped for feed in inbound.feeds)):
            del self.quarantine[inbound]
            self.stats.expired_quarantine_pages += force * len(inbound.filling)
            for filling in inbound.filling.values():
                self.ledger.clear(filling.page)
            inbound.filling.clear()

    def cancel(self, req_id: str, now: float, *, by_proxy: bool) -> bool:
        """Drop the oldest request with this id. The proxy may be early, so it leaves notes."""
        error = Cancelled(f"cancelled by the {'proxy' if by_proxy else 'receiver'}")
        if loads := self.waiting_loads.get(req_id):
            self._stop_waiting(loads[0], error, now)
            self.for_sender.put(req_id, error, now)
        elif req_id in self.by_id:
            inbound = self.by_id[req_id][0]
            if inbound.phase is Phase.COMPLETE and not inbound.load and not by_proxy:
                self.end(inbound)
            else:
                self.fail(inbound, error, now, leave_note=by_proxy)
        else:
            if by_proxy:
                self.for_load.put(req_id, error, now)
                self.for_sender.put(req_id, error, now)
            return False
        return True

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
            if inbound.phase is Phase.COMPLETE:
                self._deliver(inbound, load, now)
        elif unclaimed:
            self._finish(load, PromptMismatch(_MISMATCH), now)
            if unclaimed[0].streamed:
                self.fail(unclaimed[0], PromptMismatch(_MISMATCH), now, leave_note=False)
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

    def unpacked(self, action: Unpack, error: PDError | None, now: float) -> None:
        load = action.load
        for _, chunk in action.chunks:
            chunk.read = True
            if isinstance(error, ChecksumError):
                self.ledger.forget(chunk)
            self.ledger.release(chunk)
        load.busy -= len(action.chunks)
        inbound = load.inbound
        if error and inbound and inbound.phase is not Phase.ENDED:
            self.fail(inbound, error, now)
        elif error and not isinstance(load.outcome, PDError):
            self.stats.count_failure(error)
            self._out.append(Problem(load.req_id or "", error))
            self._finish(load, error, now)
        elif load.outcome is not None:
            self._finish(load, load.outcome, now)
        elif inbound and inbound.phase is Phase.COMPLETE:
            self._deliver(inbound, load, now)
        elif inbound:
            self.admission.offer(inbound)

    def _load_arrived(self, load: Load, now: float) -> None:
        chunks, tokens = arrived(self._layout, self.ledger, load.prompt, load.start)
        load.total_tokens = tokens
        for _, chunk in chunks:
            self.ledger.hold(chunk)
        load.ready, load.busy = chunks, len(chunks)
        self._to_unpack[load] = None
        # A hold may end in a chunk before `start`, which the load itself has no use for.
        end = max(tokens, load.start)
        keys = [key for each in keyings(load.prompt) for key in each.keys(0, end, tokens)[::-1]]
        for key in keys or [""]:
            if self.end_hold(key):
                break
        self._finish(load, end, now)

    def _attach(self, load: Load, inbound: Inbound) -> None:
        if inbound.phase is Phase.COMPLETE:
            _remove(self._holds, inbound.last_key, inbound)
        load.inbound, inbound.load = inbound, load
        load.checked, load.total_tokens = len(inbound.keys), inbound.total_tokens
        for index in list(inbound.held):
            self._hand_over(inbound, index)
        self.admission.offer(inbound)

    def _hand_over(self, inbound: Inbound, index: int) -> None:
        """Pass a readable chunk from the request to its load, if it has one."""
        if load := inbound.load:
            chunk: Chunk = inbound.held.pop(index)
            if load.needs(inbound.chunk_end(index)):
                load.ready.append((index, chunk))
                load.busy += 1
                self._to_unpack[load] = None
            else:
                self.ledger.release(chunk)

    def _deliver(self, inbound: Inbound, load: Load, now: float) -> None:
        if load.busy:
            return
        self.end(inbound)
        tokens, size = inbound.end_token or 0, inbound.chunk_tokens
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
                self.ledger.release(chunk)
            load.busy -= len(load.ready)
            load.ready = []
        if load.busy:
            return
        if not isinstance(outcome, PDError):
            self.stats.loaded_tokens += outcome - load.start
            self.stats.observe("load", now - load.started_at)
        self._out.append(LoadEnded(load, outcome))
        if load.inbound:
            load.inbound.load = None  # its prompt need not wait for the sender's next heartbeat

    # ---- time

    def advance(self, now: float) -> None:
        """Grant what can be granted, and unpack what is ready."""
        for inbound, first in self.admission.grant() if self.admission else ():
            self.stats.skipped_chunks += inbound.answers[first:].count(SKIP)
            for index in list(inbound.held) if inbound.load else ():
                self._hand_over(inbound, index)
            self.settle(inbound, now)
            for feed in inbound.feeds:
                if feed.ask and feed.ask[1].first < len(inbound.answers):
                    self.answer(feed, *feed.ask)
                    feed.ask = None
        for load in self._to_unpack:
            if load.ready:
                # First, since the decoder waits for this and nobody waits for a commit's reply.
                self._out.insert(0, Unpack(load, sorted(load.ready, key=lambda item: item[0])))
                load.ready = []
        self._to_unpack.clear()

    def tick(self, now: float) -> None:
        for inbound in self.inbounds():
            if error := self._overdue(inbound, now):
                self.fail(inbound, error, now)
        for load in [load for loads in self.waiting_loads.values() for load in loads]:
            if now >= load.started_at + self._limits.progress_s:
                late = DeadlineExceeded("no sender began it within pd_progress_timeout_sec")
                self._stop_waiting(load, late, now)
        for inbound, deadline in list(self.quarantine.items()):
            if now >= deadline:
                self.review_quarantine(inbound, force=True)
        for notes in (self.for_load, self.for_sender, self.for_other_ranks):
            notes.sweep(now)
        self._break_deadlock(now)

    def close(self, error: PDError, now: float) -> None:
        for inbound in self.inbounds():
            if inbound.phase is Phase.OPEN or inbound.load:
                self.fail(inbound, error, now)
        for load in [load for loads in self.waiting_loads.values() for load in loads]:
            self._stop_waiting(load, error, now)

    def reset(self, now: float) -> None:
        """Fail every request, and forget every chunk. A load that waits for a request stays."""
        for inbound in self.inbounds():
            self.fail(inbound, Cancelled("the receiver was reset"), now)
        self.ledger.forget_all()

    def inbounds(self) -> list[Inbound]:
        return [inbound for inbounds in self.by_id.values() for inbound in inbounds]

    def _overdue(self, inbound: Inbound, now: float) -> PDError | None:
        ledger = self.ledger
        asking = [feed.ask_deadline for feed in inbound.feeds if feed.ask]
        if now < min(asking, default=inbound.deadline):
            return None
        if inbound.phase is Phase.COMPLETE:
            return None if inbound.load else DeadlineExceeded("nobody read it within pd_lease_sec")
        if asking and inbound.streamed and not inbound.load:
            return DeadlineExceeded("no load came for it within pd_allocation_timeout_sec")
        if not inbound.all_joined and not (asking and not inbound.filling):
            came = {feed.session.layout.ranks.rank for feed in inbound.feeds}
            ranks = set(possible_feeders(inbound.feeds[0].session.layout, self._layout)) - came
            return DeadlineExceeded(f"nothing came from sender rank {sorted(ranks)} in time")
        if asking:
            return PoolFull(
                "the receiver's pool stayed full for pd_allocation_timeout_sec: of its "
                f"{ledger.pages.total} pages, {ledger.available} are available and "
                f"{ledger.quarantined} in quarantine. Raise pd_buffer_size, or load sooner."
            )
        return DeadlineExceeded("its sender made no progress for pd_progress_timeout_sec")

    def _break_deadlock(self, now: float) -> None:
        """Requests of unknown length can fill the pool half sent. The youngest starts again."""
        stuck = self.admission.growing
        if len(stuck) < 2 or any(inbound.load or inbound.filling for inbound in stuck):
            return
        if not any(each.held or each.filling for each in self.inbounds() if each not in stuck):
            youngest = max(stuck, key=lambda inbound: inbound.started_at)
            self.fail(youngest, AGAIN.error(), now, fault=AGAIN, leave_note=False)


def refusal(ask: AllocRequest, fault: Fault) -> AllocResponse:
    # A page of -1 is how LMCache's own sender learns of a refusal.
    return AllocResponse([], [-1], ask.transfer, ask.first, error=fault)


def _remove(table: dict[str, list[Any]], name: str, item: object) -> None:
    table[name].remove(item)
    if not table[name]:
        del table[name]
