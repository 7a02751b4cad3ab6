"""A circuit breaker, for an engine or for a pair. It has no I/O and no clock."""

from __future__ import annotations

FAILURES_TO_OPEN = 3
FIRST_PROBE_S = 2.0
_LONGEST_WAIT_S = 60.0


class Breaker:
    """While it is open nothing is sent that way, except a probe at ever longer intervals. A probe
    that succeeds lets traffic through on trial: one more failure opens it again."""

    def __init__(self) -> None:
        self.reason: str | None = None  # why it is open
        self._failures = 0
        self._wait_s = 0.0
        self._probe_at = 0.0

    def failed(self, reason: str, now: float, *, at_once: bool = False) -> bool:
        """Returns whether this opened it."""
        self._failures += 1
        if self.reason or not (at_once or self._failures >= FAILURES_TO_OPEN):
            return False
        self.reason = reason
        self.postpone(now)
        return True

    def succeeded(self) -> None:
        if not self.reason:  # or it is a straggler from before
            self._failures = 0
            self._wait_s = 0.0

    def wants_probe(self, now: float) -> bool:
        return bool(self.reason) and now >= self._probe_at

    def postpone(self, now: float) -> None:
        self._wait_s = min(2 * self._wait_s or FIRST_PROBE_S, _LONGEST_WAIT_S)
        self._probe_at = now + self._wait_s

    def probe_passed(self) -> None:
        self.reason = None
        self._failures = FAILURES_TO_OPEN - 1
