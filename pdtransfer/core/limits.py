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

    @property
    def longest_wait_s(self) -> float:
        """No wait is renewed for longer than this, which is an hour by default."""
        return 30 * max(self.allocation_s, self.lease_s, self.progress_s)

    def renewed(self, since: float, progress_at: float, wait_s: float) -> float:
        """Return the end of a wait that began at `since`, and that starts afresh at each sign of
        progress. The latest sign came at `progress_at`."""
        return min(max(since, progress_at) + wait_s, since + self.longest_wait_s)

    def allocation_wait_s(self, senders_timeout_s: float | None) -> float:
        """How long a sender may wait for pages, which is the shorter of its limit and ours."""
        if senders_timeout_s is None:
            return self.allocation_s
        return min(self.allocation_s, senders_timeout_s)


def share(pages: int) -> int:
    """The most that one streamed request or one peer may take, so a stalled one leaves room."""
    return (pages + 1) // 2


def stageable(pages: int) -> int:
    """The most that several staged requests may take where loads stream through the pool too.

    A staged request has its pages and waits for blocks, while a streamed one has its blocks and
    waits for pages. With no page left, each would wait for the other.
    """
    return pages * 7 // 8
