"""Decides whether to compress for one receiver, from both sides' settings, and the link's speed."""

from __future__ import annotations

from collections import deque

from pdtransfer.core.messages import Compression

# Delays only ever make a link look slower, so it counts as fast as the best of its last samples.
_SAMPLES = 8
_FEWEST_SAMPLES = 2
# A write that takes less than this at the speed in question shows latency, and not speed.
_SHORTEST_SAMPLE_S = 0.002


class CompressionChoice:
    def __init__(self, ours: Compression | None, theirs: Compression | None) -> None:
        self._is_forced = False
        self._below_bytes_per_s = 0.0
        if ours and theirs and ours.codec == theirs.codec:
            self._is_forced = ours.always or theirs.always
            self._below_bytes_per_s = min(ours.below_bytes_per_s, theirs.below_bytes_per_s)
        self._speeds: deque[float] = deque(maxlen=_SAMPLES)
        self._busy_since = 0.0
        self._written_bytes = 0

    @property
    def is_on(self) -> bool:
        is_known = len(self._speeds) >= _FEWEST_SAMPLES
        return self._is_forced or (is_known and max(self._speeds) < self._below_bytes_per_s)

    def link_busy(self, now: float) -> None:
        """A write begins while no other is under way."""
        self._busy_since = now
        self._written_bytes = 0

    def written(self, nbytes: int, now: float) -> None:
        """Writes overlap, so a sample covers all that has landed since the link was last idle."""
        self._written_bytes += nbytes
        if self._written_bytes >= self._below_bytes_per_s * _SHORTEST_SAMPLE_S:
            self._speeds.append(self._written_bytes / max(now - self._busy_since, 1e-9))
