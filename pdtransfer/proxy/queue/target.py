"""Judges whether a request can still meet the target for its first token."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator

from pdtransfer.proxy.queue.forecast import FirstToken, Pace
from pdtransfer.proxy.queue.line import Ahead, AnyTicket
from pdtransfer.proxy.queue.ticket import State

# A step's worth of prompts that wait inside an engine takes at most this share of the target.
_LOOKAHEAD_OF_TARGET = 0.125
# A stall teaches nothing of the usual times, so none counts as more than so many targets.
_LONGEST_SAMPLE = 2


class Target:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds or math.inf
        self._first_token = FirstToken()
        self._pace = Pace()
        # The line last moved at this time.
        self._moved_at = 0.0
        # This heap has the last moment at which each waiting request could start in time.
        self._last_starts: list[tuple[float, int, AnyTicket]] = []
        self._orders = itertools.count()

    # ---- What it learns from

    def line_begins(self, now: float) -> None:
        self._moved_at = now
        self._last_starts.clear()

    def line_moves(self, ticket: AnyTicket, now: float) -> None:
        """A request that had to wait has started."""
        self._pace.add(ticket.tokens, self._as_sample(now - self._moved_at))
        self._moved_at = now

    def first_token(self, *, tokens_to_compute: int, seconds: float) -> None:
        self._first_token.add(tokens_to_compute, self._as_sample(seconds))

    # ---- What it says

    @property
    def seconds_per_token(self) -> float:
        """Return what one more token of a prompt costs, or 0 if that is not known yet."""
        return self._first_token.seconds_per_token

    @property
    def lookahead(self) -> float:
        """Return how many tokens of prompts may wait inside an engine, for each step."""
        if not self.seconds_per_token:
            return math.inf
        return _LOOKAHEAD_OF_TARGET * self._seconds / self.seconds_per_token

    def binds(self, ticket: AnyTicket) -> bool:
        return self._seconds < math.inf and not ticket.is_retry

    def is_met(self, *, waited_s: float, tokens_to_compute: int) -> bool:
        # After a long wait, others stand ready to use the time that a near miss would waste.
        margin_s = min(self._first_token.margin_s, waited_s)
        return waited_s + self._first_token.seconds(tokens_to_compute) + margin_s <= self._seconds

    def wait_s(self, ahead: Ahead) -> float:
        return self._pace.seconds(requests=ahead.requests, tokens=ahead.tokens)

    def watch(self, ticket: AnyTicket, work: int) -> None:
        """Have `too_late` return the request, once even an idle engine could not serve it."""
        last_start = ticket.arrived + self._seconds - self._first_token.seconds(work)
        heapq.heappush(self._last_starts, (last_start, next(self._orders), ticket))

    def too_late(self, now: float) -> Iterator[AnyTicket]:
        while self._last_starts and self._last_starts[0][0] <= now:
            _, _, ticket = heapq.heappop(self._last_starts)
            if ticket.state is State.WAITING:
                yield ticket

    def _as_sample(self, seconds: float) -> float:
        return min(seconds, _LONGEST_SAMPLE * self._seconds)
