"""The life of a request at the receiver: it is open, then complete, and then read or failed."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any, TypeVar

from pdtransfer.core.actions import Problem
from pdtransfer.core.eviction import Ring
from pdtransfer.core.ledger import Ledger
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import AGAIN, SKIP, Fault
from pdtransfer.core.receive.admission import Admission
from pdtransfer.core.receive.claims import Claims
from pdtransfer.core.receive.inbound import Inbound, Load
from pdtransfer.core.receive.turnstile import Turnstile
from pdtransfer.core.receive.unpacks import Unpacks
from pdtransfer.core.states import INBOUND, InboundState
from pdtransfer.core.tombstones import Tombstones
from pdtransfer.core.waiting import Pulse, Reprieve
from pdtransfer.errors import Cancelled, DeadlineExceeded, PDError, PoolFull, Preempted
from pdtransfer.model.layout import Layout
from pdtransfer.model.sharding import possible_senders
from pdtransfer.stats import Stats

T = TypeVar("T")


class Requests:
    def __init__(
        self, *, layout: Layout, pages: int, limits: Limits, out: list[Any], reuse: bool
    ) -> None:
        self._layout = layout
        self._limits = limits
        self._out = out
        self.stats = Stats(total_pages=pages)
        ring = Ring(pages)
        self.pages = ring.pages
        self.ledger = Ledger(ring, reuse=reuse)
        self.admission = Admission(ledger=self.ledger, pages=self.pages, layout=layout)
        self.turnstile = Turnstile(out=out, limits=limits)
        self.claims = Claims(out)
        self.unpacks = Unpacks(layout=layout, ledger=self.ledger, stats=self.stats, out=out)
        # The engine has room in sight while it computes, is paused, or has loads that move.
        self.pulse = Pulse()
        # A load last freed pages at this time.
        self._read_at = -inf
        # A staged request last had pages in sight at this time.
        self.room_at = -inf
        self._reprieve = Reprieve(2 * limits.heartbeat_s)
        # These requests are open or complete. The oldest with an id comes first.
        self.by_id: dict[str, list[Inbound]] = {}
        self.open_count = 0
        # So many of the open and complete requests are in the staged flow.
        self._staged_count = 0
        self._on_staged: Callable[[bool], None] = lambda has_any: None
        # These requests are complete and have no load. The key is that of their last chunk.
        self._unread: dict[str, list[Inbound]] = {}
        # Whoever comes late to a request that has failed should hear so, and not wait.
        self.for_load = Tombstones[PDError](limits.waiting_requests, limits.progress_s)
        self.for_sender = Tombstones[PDError](limits.waiting_requests, limits.lease_s)
        self.for_later_attempts = Tombstones[PDError](limits.waiting_requests, limits.lease_s)
        self.for_other_ranks = Tombstones[Inbound](limits.waiting_requests, limits.lease_s)

    def inbounds(self) -> list[Inbound]:
        return [inbound for inbounds in self.by_id.values() for inbound in inbounds]

    def tombstones(self) -> list[Tombstones[Any]]:
        return [self.for_load, self.for_sender, self.for_later_attempts, self.for_other_ranks]

    def watch_staged(self, on_staged: Callable[[bool], None]) -> None:
        """Tell `on_staged` whether any staged request is arriving or unread: now, and at each
        change."""
        self._on_staged = on_staged
        on_staged(self._staged_count > 0)

    # ---- arriving

    def open(self, inbound: Inbound) -> None:
        self.by_id.setdefault(inbound.req_id, []).append(inbound)
        self.open_count += 1
        self._count_staged(inbound, 1)
        self.for_load.pop(inbound.req_id)
        self.turnstile.arrive(inbound.req_id, inbound.origin)
        self.claims.has_begun(inbound)

    def grant(self, now: float) -> None:
        """Give pages to the requests whose turn it is, and tell their senders."""
        if not self.admission:
            return
        for inbound, first in self.admission.grant():
            self.stats.skipped_chunks += inbound.answers[first:].count(SKIP)
            self.unpacks.hand_over(inbound)
            self.settle(inbound, now)
            for leg in inbound.legs:
                if leg.ask and leg.ask.message.first < len(inbound.answers):
                    self._out.append(leg.answer(leg.ask))
                    leg.ask = None

    def commit(self, inbound: Inbound, index: int) -> None:
        """Make a chunk readable, now that all of its bytes have landed."""
        chunk = self.ledger.commit(inbound.filling.pop(index))
        self.admission.filled(inbound, 1)
        layout = self._layout
        if chunk.tokens:
            self.stats.received_bytes += chunk.tokens * layout.chunk_bytes // layout.chunk_tokens
        else:
            index_in_state = index - layout.chunks(inbound.total_tokens)
            self.stats.received_bytes += layout.state_bytes(index_in_state)
        inbound.pinned[index] = chunk
        self.unpacks.hand_over(inbound)

    def settle(self, inbound: Inbound, now: float) -> None:
        """Note progress, and complete the request if nothing is missing."""
        if inbound.state is not InboundState.OPEN:
            return
        inbound.moved_at = now
        if inbound.end_token is None or inbound.filling or not inbound.all_joined:
            return
        if len(inbound.answers) == len(inbound.keys):
            self._complete(inbound, now)

    def _complete(self, inbound: Inbound, now: float) -> None:
        INBOUND.move(inbound, InboundState.COMPLETE)
        self.open_count -= 1
        self.admission.withdraw(inbound)
        self.stats.completed_requests += 1
        self.stats.observe("arrive", now - inbound.started_at)
        for leg in inbound.legs:
            if leg.waiter:
                self._out.append(leg.answer_waiter(None))
        if inbound.load:
            self.deliver(inbound, inbound.load, now)
            return
        alike = self._unread.setdefault(inbound.last_key, [])
        alike.append(inbound)
        for other in alike[:-1]:
            if other.req_id == inbound.req_id and other.proxy == inbound.proxy:
                # A retry takes the place of its first try.
                self.end(other, unread=False)

    # ---- being read

    def attach(self, inbound: Inbound, load: Load) -> None:
        """Give a request the load whose prompt agrees with its keys."""
        if inbound.state is InboundState.COMPLETE:
            remove_from(self._unread, inbound.last_key, inbound)
        inbound.load = load
        load.inbound = inbound
        load.checked = len(inbound.keys)
        load.total_tokens = inbound.total_tokens
        self.unpacks.hand_over(inbound)
        self.admission.offer(inbound)

    def note_read(self, now: float) -> None:
        """A load has freed pages, so room is in sight both in the pool and in the engine."""
        self._read_at = now
        self.room_at = now
        self.pulse.at = now

    def deliver(self, inbound: Inbound, load: Load, now: float) -> None:
        """End a complete request and its load, unless chunks are still to be unpacked."""
        if load.busy:
            return
        self.end(inbound)
        tokens = inbound.end_token or 0
        if tokens > len(load.prompt):
            # Of a longer prompt, the load could check and use only whole chunks.
            tokens = len(load.prompt) // inbound.chunk_tokens * inbound.chunk_tokens
        self.unpacks.finish(load, max(tokens, load.start), now)

    def end(self, inbound: Inbound, *, unread: bool = True) -> None:
        """Let go of a request's chunks. With `unread`, count those that nobody has read."""
        if inbound.state is InboundState.OPEN:
            self.open_count -= 1
            self.admission.withdraw(inbound)
        elif inbound in self._unread.get(inbound.last_key, ()):
            remove_from(self._unread, inbound.last_key, inbound)
        INBOUND.move(inbound, InboundState.ENDED)
        remove_from(self.by_id, inbound.req_id, inbound)
        self.admission.ended(inbound)
        self._count_staged(inbound, -1)
        self.turnstile.leave(inbound.req_id, inbound.origin)
        for chunk in inbound.pinned.values():
            if unread and not chunk.was_read and chunk.pins == 1:
                self.stats.unread_chunks += 1
            self.ledger.unpin(chunk)
        inbound.pinned.clear()

    def unread(self, last_key: str) -> list[Inbound]:
        """List the complete and unread requests whose prompt ends in this chunk, oldest first."""
        return self._unread.get(last_key, [])

    def end_unread(self, last_key: str) -> bool:
        """End the oldest complete and unread request whose prompt ends in this chunk. Return
        whether there was one."""
        unread = self._unread.get(last_key)
        if unread is None:
            return False
        self.end(unread[0])
        return True

    def _count_staged(self, inbound: Inbound, change: int) -> None:
        if not inbound.streamed:
            self._staged_count += change
            self._on_staged(self._staged_count > 0)

    # ---- failing

    def note_failure(self, req_id: str, error: PDError) -> None:
        """Count a failure, and have it logged."""
        self.stats.count_failure(error)
        self._out.append(Problem(req_id, error))

    def fail(
        self,
        inbound: Inbound,
        error: PDError,
        now: float,
        *,
        fault: Fault | None = None,
        leave_tombstone: bool = True,
    ) -> None:
        """End a request that is not going to be read, and tell everyone who waits for it.

        The senders hear `fault` in place of the error, if it is given.
        """
        if inbound.state is InboundState.ENDED:
            return
        self.note_failure(inbound.req_id, error)
        if inbound.state is InboundState.OPEN:
            self._refuse_later_attempts(inbound, error, now)
            self._refuse_senders(inbound, fault or Fault.of(error), now)
            self._quarantine(inbound, now)
        self.end(inbound)
        self.claims.has_failed(inbound, error)
        will_come_again = isinstance(error, Preempted)
        if inbound.load:
            self.unpacks.finish(inbound.load, error, now)
        elif leave_tombstone and not will_come_again and inbound.req_id not in self.by_id:
            self.for_load.put(inbound.req_id, error, now)

    def cancel(self, req_id: str, error: PDError, now: float, *, by_proxy: bool) -> bool:
        """Drop the oldest request with this id. Return whether there was one."""
        if req_id not in self.by_id:
            if claim := self.claims.by_id.get(req_id):
                self.claims.fail(claim, error)
                self.for_sender.put(req_id, error, now)
                return True
            if by_proxy:
                # The proxy may be earlier than both the load and the sender.
                self.for_load.put(req_id, error, now)
                self.for_sender.put(req_id, error, now)
            return False
        inbound = self.by_id[req_id][0]
        if inbound.state is InboundState.COMPLETE and not inbound.load and not by_proxy:
            self.end(inbound)
        else:
            self.fail(inbound, error, now, leave_tombstone=by_proxy)
        return True

    def review_quarantine(self, inbound: Inbound) -> None:
        """Free a failed request's pages, if all of its senders have stopped writing."""
        if inbound in self.ledger.quarantines and not inbound.may_be_written():
            self.ledger.clear(inbound)

    def close(self, error: PDError, now: float) -> None:
        for inbound in self.inbounds():
            if inbound.state is InboundState.OPEN or inbound.load:
                self.fail(inbound, error, now)

    def reset(self, now: float) -> None:
        """Fail every request, and forget every chunk. A load that waits for a request stays."""
        for inbound in self.inbounds():
            self.fail(inbound, Cancelled("the receiver was reset"), now)
        self.ledger.forget_all()

    def _refuse_later_attempts(self, inbound: Inbound, error: PDError, now: float) -> None:
        """A sender may preempt a request before it hears that nobody would load it any more."""
        if not inbound.streamed:
            return
        if not isinstance(error, Preempted):
            self.for_later_attempts.put(inbound.req_id, error, now)
        elif inbound.load and not self.claims.covers(inbound):
            self.for_later_attempts.put(inbound.req_id, Cancelled("its load has ended"), now)

    def _refuse_senders(self, inbound: Inbound, fault: Fault, now: float) -> None:
        inbound.fault = fault
        for leg in inbound.legs:
            if leg.ask:
                self._out.append(leg.ask.refuse(fault))
                leg.ask = None
            if leg.waiter:
                self._out.append(leg.answer_waiter(fault))
        if not inbound.all_joined:
            self.for_other_ranks.put(inbound.req_id, inbound, now)

    def _quarantine(self, inbound: Inbound, now: float) -> None:
        if not inbound.filling:
            return
        filling = list(inbound.filling.values())
        inbound.filling.clear()
        self.admission.filled(inbound, len(filling))
        self.ledger.quarantine(inbound, filling, now + self._limits.quarantine_s)
        self.review_quarantine(inbound)

    # ---- time

    def fail_overdue(self, now: float) -> None:
        inbounds = self.inbounds()
        for holder in inbounds:
            if holder.admitted:
                self.room_at = max(self.room_at, self._progress_of_staged(holder))
        overdue = [each for each in inbounds if now >= self._deadline(each)]
        queued = [each for each in overdue if self._waits_for_engine(each)]
        others = [each for each in overdue if not self._waits_for_engine(each)]
        for inbound in others + self._reprieve.choose(queued, lambda each: each.started_at, now):
            self.fail(inbound, self._why_overdue(inbound), now)

    def sweep(self, now: float) -> None:
        """End the quarantines and the tombstones whose time is up."""
        for inbound in self.ledger.overdue(now):
            self.stats.expired_quarantine_pages += self.ledger.clear(inbound)
        for tombstones in self.tombstones():
            tombstones.sweep(now)

    def break_deadlock(self, now: float) -> None:
        """Requests of unknown length can fill the pool half sent. The youngest starts again."""
        stuck = self.admission.growing
        if len(stuck) < 2 or any(inbound.load or inbound.filling for inbound in stuck):
            return
        others = [inbound for inbound in self.inbounds() if inbound not in stuck]
        if not any(inbound.pinned or inbound.filling for inbound in others):
            youngest = max(stuck, key=lambda inbound: inbound.started_at)
            self.fail(youngest, AGAIN.error(), now, fault=AGAIN, leave_tombstone=False)

    def _waits_for_engine(self, inbound: Inbound) -> bool:
        """Whether a request lacks only the load of a request that is in the engine's queue."""
        if inbound.load or not self.claims.covers(inbound):
            return False
        if inbound.state is InboundState.COMPLETE:
            return True
        return inbound.streamed and any(leg.ask for leg in inbound.legs)

    def _progress_of_staged(self, inbound: Inbound) -> float:
        """Return when a request that holds pages last came nearer to being read."""
        if inbound.state is InboundState.OPEN:
            return max(inbound.moved_at, inbound.sender_advanced_at())
        return self.pulse.at if self.claims.covers(inbound) else -inf

    def _deadline(self, inbound: Inbound) -> float:
        """Each wait is renewed by progress in what it waits for, and by nothing else."""
        limits = self._limits
        asking = [leg for leg in inbound.legs if leg.ask]
        progress_at = -inf
        if self._waits_for_engine(inbound):
            progress_at = self.pulse.at
        if inbound.state is InboundState.COMPLETE:
            if inbound.load:
                return inf
            return limits.renewed(inbound.moved_at, progress_at, limits.lease_s)
        if not asking:
            return limits.renewed(inbound.moved_at, inbound.sender_advanced_at(), limits.progress_s)
        if self.admission.has_room_in_reach(inbound):
            # A load's blocks may be what a claimed request waits for, so that renews no load.
            progress_at = self._read_at if inbound.load else self.room_at
        if inbound.load:
            # The wait for the load has ended, and that for pages began only then.
            progress_at = max(progress_at, inbound.load.started_at)
        return min(limits.renewed(leg.asked_at, progress_at, leg.patience_s) for leg in asking)

    def _why_overdue(self, inbound: Inbound) -> PDError:
        if self._waits_for_engine(inbound):
            return DeadlineExceeded(
                "its request waited in the decoder's queue with no room in sight, or for too long"
            )
        if inbound.state is InboundState.COMPLETE:
            return DeadlineExceeded("nobody read it within pd_lease_sec")
        is_asking = any(leg.ask for leg in inbound.legs)
        if is_asking and inbound.streamed and not inbound.load:
            return DeadlineExceeded("no load came for it within pd_allocation_timeout_sec")
        waits_only_for_room = is_asking and not inbound.filling
        if not inbound.all_joined and not waits_only_for_room:
            expected = set(possible_senders(inbound.legs[0].session.layout, self._layout))
            missing = expected - {leg.session.layout.ranks.rank for leg in inbound.legs}
            return DeadlineExceeded(f"nothing came from sender rank {sorted(missing)} in time")
        if is_asking:
            return PoolFull(
                "the receiver's pool stayed full for pd_allocation_timeout_sec: of its "
                f"{self.pages.total} pages, {self.admission.available} are available and "
                f"{self.ledger.quarantined} in quarantine. Raise pd_buffer_size, or load sooner."
            )
        return DeadlineExceeded("its sender made no progress for pd_progress_timeout_sec")


def remove_from(table: dict[str, list[T]], name: str, item: T) -> None:
    """Remove an item from its list, and the list from the table if that empties it."""
    table[name].remove(item)
    if not table[name]:
        del table[name]
