"""A circuit breaker, for an engine or for a pair. It has no I/O and no clock."""

from __future__ import annotations

FAILURES_TO_OPEN = 3
FIRST_PROBE_S = 2.0
_LONGEST_WAIT_S = 60.0


class Breaker:
    """An open breaker lets nothing go its way, except a probe at ever longer intervals.

    A probe that passes lets traffic through on trial: one more failure opens the breaker again.
    """

    def __init__(self) -> None:
        # The breaker is open for this reason. It is closed while there is none.
        self.reason: str | None = None
        self._failures = 0
        self._wait_s = 0.0
        self._probe_at = 0.0

    @property
    def is_open(self) -> bool:
        return self.reason is not None

    def failed(self, reason: str, now: float, *, at_once: bool = False) -> bool:
        """Count a failure. Return whether it has opened the breaker."""
        self._failures += 1
        if self.is_open:
            return False
        if self._failures < FAILURES_TO_OPEN and not at_once:
            return False
        self.reason = reason
        self.postpone(now)
        return True

    def succeeded(self) -> None:
        """Clear the failures. A call that began before the breaker opened does not close it."""
        if not self.is_open:
            self._failures = 0
            self._wait_s = 0.0

    def wants_probe(self, now: float) -> bool:
        return self.is_open and now >= self._probe_at

    def postpone(self, now: float) -> None:
        """Set the time of the next probe, after twice the last wait."""
        wait_s = 2 * self._wait_s if self._wait_s else FIRST_PROBE_S
        self._wait_s = min(wait_s, _LONGEST_WAIT_S)
        self._probe_at = now + self._wait_s

    def probe_passed(self) -> None:
        self.reason = None
        self._failures = FAILURES_TO_OPEN - 1
