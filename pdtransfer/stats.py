"""What a sender or a receiver has counted. Plain numbers, so counting costs next to nothing."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field

from pdtransfer.errors import PDError

BUCKETS_S = (
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05,
    0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
)  # fmt: skip


@dataclass(slots=True)
class Latency:
    """A histogram: one count for each of BUCKETS_S, and one for all above."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS_S) + 1))
    total_s: float = 0.0


@dataclass(slots=True)
class Stats:
    total_pages: int = 0
    # A page is available if it is free, or holds a chunk that no request counts on.
    available_pages: int = 0
    reserved_pages: int = 0
    filling_pages: int = 0
    held_pages: int = 0
    quarantined_pages: int = 0
    active_requests: int = 0
    waiting_requests: int = 0

    completed_requests: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0
    loaded_tokens: int = 0
    skipped_chunks: int = 0
    unread_chunks: int = 0
    expired_quarantine_pages: int = 0
    failures: dict[str, int] = field(default_factory=dict)
    latency: dict[str, Latency] = field(default_factory=dict)
    is_running: bool = True  # This turns False at a close, or after an internal error.
    saved_bytes: int = 0  # Compression has kept these bytes off the link, and so out of sent_bytes.
    # A sender writes to so many peers by each of `rdma`, `tcp` and `local`.
    peers: dict[str, int] = field(default_factory=dict)

    def observe(self, stage: str, seconds: float) -> None:
        latency = self.latency.get(stage) or self.latency.setdefault(stage, Latency())
        latency.counts[bisect_left(BUCKETS_S, seconds)] += 1
        latency.total_s += seconds

    def count_failure(self, error: PDError) -> None:
        self.failures[error.code] = self.failures.get(error.code, 0) + 1
