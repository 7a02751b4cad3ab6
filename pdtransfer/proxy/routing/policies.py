"""Which worker should take a prompt. No I/O and no clock: the proxy and `replay` share this.

A prompt is a list of chained block ids, so equal ids mean equal prefixes. All costs are in
blocks, and every constant is a ratio, so the policy does not depend on the traffic's scale.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Worker = TypeVar("Worker", bound=Hashable)

INDEX_BLOCKS = 1 << 16  # For each worker: 8 million tokens, in under 10 MB.
# Queues always differ by a few prompts, as work arrives a prompt at a time. New prompts even
# that out for free, so no hit is given up for it.
_QUEUE_SLACK_PROMPTS = 8
_MEMORY_PROMPTS = 64  # A worker's past counts for about this many prompts' worth of work.
# Recent work within these multiples of the mean counts for nothing. The busiest worker bounds
# the fleet, so the top is tight. The bottom makes it worth teaching an idle worker a long prefix.
_FAIR_SHARE = (0.75, 1.05)


class PrefixCache:
    """An LRU set of block ids."""

    def __init__(self, capacity: float) -> None:
        self._capacity = capacity
        self._blocks: OrderedDict[Hashable, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def match(self, blocks: Sequence[Hashable]) -> int:
        """How many leading blocks are present."""
        held = self._blocks
        for count, block in enumerate(blocks):
            if block not in held:
                return count
        return len(blocks)

    def add(self, blocks: Sequence[Hashable]) -> None:
        held = self._blocks
        for block in reversed(blocks):  # As in engines, a tail is evicted before its head.
            held[block] = None
            held.move_to_end(block)
        while len(held) > self._capacity:
            held.popitem(last=False)


@dataclass
class _Belief:
    index: PrefixCache = field(default_factory=lambda: PrefixCache(INDEX_BLOCKS))
    queued: int = 0
    recent: float = 0.0


@dataclass
class Assignment(Generic[Worker]):
    worker: Worker
    _belief: _Belief | None = None
    _work: int = 0

    def finish(self) -> None:
        """The worker has computed the prompt, or never will. Repeats are harmless."""
        if self._belief is not None:
            self._belief.queued -= self._work
            self._belief = None


class RoundRobin(Generic[Worker]):
    def __init__(self) -> None:
        self._turn = -1

    def assign(self, workers: Sequence[Worker], blocks: Sequence[Hashable]) -> Assignment[Worker]:
        self._turn += 1
        return Assignment(workers[self._turn % len(workers)])

    def forget(self, worker: Worker) -> None:
        """Round robin knows nothing of a worker."""


class CacheAware(Generic[Worker]):
    def __init__(self) -> None:
        self._beliefs: dict[Worker, _Belief] = {}
        self._prompts = 0
        self._mean_blocks = 0.0

    def assign(self, workers: Sequence[Worker], blocks: Sequence[Hashable]) -> Assignment[Worker]:
        beliefs = [self._belief(worker) for worker in workers]
        mean = sum(belief.recent for belief in beliefs) / len(beliefs)
        least, most = (mean * share for share in _FAIR_SHARE)
        # Even a full hit computes its last token.
        work = [max(1, len(blocks) - belief.index.match(blocks)) for belief in beliefs]

        usual = min(belief.queued for belief in beliefs) + _QUEUE_SLACK_PROMPTS * self._mean_blocks

        def cost(i: int) -> tuple[float, int, float]:
            belief = beliefs[i]
            unfair = belief.recent - min(max(belief.recent, least), most)
            return work[i] + unfair + max(0.0, belief.queued - usual), belief.queued, belief.recent

        best = min(range(len(workers)), key=cost)
        self._age(len(blocks), work[best])
        beliefs[best].index.add(blocks)
        beliefs[best].queued += work[best]
        beliefs[best].recent += work[best]
        return Assignment(workers[best], beliefs[best], work[best])

    def forget(self, worker: Worker) -> None:
        """The worker left or restarted, and its cache is gone."""
        self._beliefs.pop(worker, None)

    def _belief(self, worker: Worker) -> _Belief:
        if worker not in self._beliefs:
            # Level with the least busy, or it would get every new prompt until it caught up.
            recent = min((belief.recent for belief in self._beliefs.values()), default=0.0)
            self._beliefs[worker] = _Belief(recent=recent)
        return self._beliefs[worker]

    def _age(self, blocks: int, work: int) -> None:
        """The past fades as work is done, so cheap hits do not erase an imbalance."""
        window = _MEMORY_PROMPTS * len(self._beliefs)
        self._prompts = min(self._prompts + 1, window)
        self._mean_blocks += (max(1, blocks) - self._mean_blocks) / self._prompts
        kept = 1 / (1 + work / (self._mean_blocks * window))
        for belief in self._beliefs.values():
            belief.recent *= kept


POLICIES: dict[str, type[CacheAware] | type[RoundRobin]] = {
    "cache-aware": CacheAware,
    "round-robin": RoundRobin,
}
