"""The deadlines and bounds that both state machines obey."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    allocation_s: float
    lease_s: float
    progress_s: float
    quarantine_s: float
    waiting_requests: int

    @property
    def heartbeat_s(self) -> float:
        """The time between heartbeats, and before an unanswered message is sent again."""
        return min(1.0, self.lease_s / 4)

    @property
    def tick_s(self) -> float:
        """How often deadlines are looked at, and so how late one can fire."""
        return min(self.heartbeat_s, self.allocation_s, self.progress_s) / 4

    def allocation_wait_s(self, senders_timeout_s: float | None) -> float:
        """How long a sender may wait for pages, which is the shorter of its limit and ours."""
        if senders_timeout_s is None:
            return self.allocation_s
        return min(self.allocation_s, senders_timeout_s)


def share(pages: int) -> int:
    """The most that one streamed request or one peer may take, so a stalled one leaves room."""
    return (pages + 1) // 2
