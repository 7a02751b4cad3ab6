"""The policies that say which worker should take a prompt. The queue asks them.

A prompt is a list of chained block ids, so equal ids mean equal prefixes. All costs are in
blocks, and every constant is a ratio, so the policy does not depend on the traffic's scale.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from pdtransfer.proxy.routing.homes import Homes, Worker
from pdtransfer.proxy.routing.prefixes import PrefixCache
from pdtransfer.proxy.routing.prompts import Outline

# Each worker's index holds so many blocks. That is 8 million tokens, in under 10 MB.
INDEX_BLOCKS = 1 << 16
# Queues always differ by a few prompts, as work arrives a prompt at a time. New prompts even
# that out for free, so no hit is given up for it.
_QUEUE_SLACK_PROMPTS = 8
_MEMORY_PROMPTS = 64  # A worker's past counts for about this many prompts' worth of work.
# Recent work within these multiples of the mean counts for nothing. The busiest worker bounds
# the fleet, so the top is tight. The bottom makes it worth teaching an idle worker a long prefix.
_LEAST_FAIR_SHARE = 0.75
_MOST_FAIR_SHARE = 1.1


@dataclass
class Assignment(Generic[Worker]):
    """A prompt that a policy has given to a worker."""

    worker: Worker
    # The policy learns from this call that the prompt has left the worker's queue.
    on_finish: Callable[[], None] | None = None

    def finish(self) -> None:
        """Say that the worker has computed the prompt, or never will. Repeats are harmless."""
        if self.on_finish is not None:
            self.on_finish()
            self.on_finish = None


class Policy(ABC, Generic[Worker]):
    """A way to choose among workers. The proxy builds one for each side, with no arguments."""

    @abstractmethod
    def assign(self, workers: Sequence[Worker], blocks: Sequence[Hashable]) -> Assignment[Worker]:
        """Give a prompt to one of `workers`, of which there is at least one."""

    def cached_blocks(self, worker: Worker, blocks: Sequence[Hashable]) -> int:
        """Count the leading blocks that the worker probably has, and so need not compute."""
        return 0

    def assign_decoder(
        self, running: Mapping[Worker, int], prompt: Outline, *, hears_others: bool
    ) -> Worker:
        """Give a prompt to one of the decoders, each of which is `running` so many requests.

        The policy `hears_others` if these decoders pass on what other proxies give them.
        """
        assignment = self.assign(list(running), prompt.blocks)
        assignment.finish()
        return assignment.worker

    def hear(self, worker: Worker, blocks: Sequence[Hashable]) -> None:
        """Another proxy has given a prompt to the worker."""

    def forget(self, worker: Worker) -> None:
        """Drop what is known of a worker that has left or restarted, since its cache is gone."""


class RoundRobin(Policy[Worker]):
    """Gives prompts to the workers in turn."""

    def __init__(self) -> None:
        self._turn = -1

    def assign(self, workers: Sequence[Worker], blocks: Sequence[Hashable]) -> Assignment[Worker]:
        self._turn += 1
        return Assignment(workers[self._turn % len(workers)])


@dataclass
class _Belief:
    """What the policy believes of one worker, from the prompts that it has sent there."""

    # The worker's cache probably holds these blocks.
    index: PrefixCache = field(default_factory=lambda: PrefixCache(INDEX_BLOCKS))
    # The worker has so many blocks left to compute.
    queued: int = 0
    # The worker has lately been given so many blocks to compute.
    recent: float = 0.0


class CacheAware(Policy[Worker]):
    """Gives a prompt to the worker that has most of it, unless that one has too much work."""

    def __init__(self) -> None:
        self._beliefs: dict[Worker, _Belief] = {}
        # The mean length of a prompt is taken over so many recent ones.
        self._prompts = 0
        self._mean_blocks = 0.0
        self._homes: Homes[Worker] = Homes()

    def assign(self, workers: Sequence[Worker], blocks: Sequence[Hashable]) -> Assignment[Worker]:
        beliefs = [self._belief(worker) for worker in workers]
        # Even a full hit computes its last token.
        work = [max(1, len(blocks) - belief.index.match(blocks)) for belief in beliefs]
        best = self._cheapest(beliefs, work) if len(workers) > 1 else 0
        belief = beliefs[best]
        self._add(belief, blocks, work=work[best])
        belief.queued += work[best]

        def leave_queue() -> None:
            belief.queued -= work[best]

        return Assignment(worker=workers[best], on_finish=leave_queue)

    def cached_blocks(self, worker: Worker, blocks: Sequence[Hashable]) -> int:
        belief = self._beliefs.get(worker)
        return belief.index.match(blocks) if belief else 0

    def assign_decoder(
        self, running: Mapping[Worker, int], prompt: Outline, *, hears_others: bool
    ) -> Worker:
        """A decoder's load is its batch, whether the prompts in that were cached or not."""
        cached = {worker: self.cached_blocks(worker, prompt.blocks) for worker in running}
        decoder = self._homes.choose(running, cached, prompt, hears_others=hears_others)
        self._belief(decoder).index.add(prompt.blocks)
        return decoder

    def hear(self, worker: Worker, blocks: Sequence[Hashable]) -> None:
        belief = self._belief(worker)
        self._add(belief, blocks, work=max(1, len(blocks) - belief.index.match(blocks)))

    def forget(self, worker: Worker) -> None:
        self._beliefs.pop(worker, None)
        self._homes.forget(worker)

    def _add(self, belief: _Belief, blocks: Sequence[Hashable], *, work: int) -> None:
        self._age(len(blocks), work)
        belief.index.add(blocks)
        belief.recent += work

    def _cheapest(self, beliefs: list[_Belief], work: list[int]) -> int:
        """Return the index of the worker that costs least. Ties go to the shortest queue."""
        mean_recent = sum(belief.recent for belief in beliefs) / len(beliefs)
        least_fair = _LEAST_FAIR_SHARE * mean_recent
        most_fair = _MOST_FAIR_SHARE * mean_recent
        shortest_queue = min(belief.queued for belief in beliefs)
        usual_queue = shortest_queue + _QUEUE_SLACK_PROMPTS * self._mean_blocks

        def cost(index: int) -> tuple[float, int, float]:
            belief = beliefs[index]
            nearest_fair = min(max(belief.recent, least_fair), most_fair)
            unfairness = belief.recent - nearest_fair  # It is negative for an idle worker.
            backlog = max(0.0, belief.queued - usual_queue)
            return work[index] + unfairness + backlog, belief.queued, belief.recent

        return min(range(len(beliefs)), key=cost)

    def _belief(self, worker: Worker) -> _Belief:
        if worker not in self._beliefs:
            # A newcomer starts level with the least busy, or it would get every new prompt until
            # it caught up.
            recent = min((belief.recent for belief in self._beliefs.values()), default=0.0)
            self._beliefs[worker] = _Belief(recent=recent)
        return self._beliefs[worker]

    def _age(self, blocks: int, work: int) -> None:
        """Fade the past in step with the work done, so that cheap hits erase no imbalance."""
        window = _MEMORY_PROMPTS * len(self._beliefs)
        self._prompts = min(self._prompts + 1, window)
        self._mean_blocks += (max(1, blocks) - self._mean_blocks) / self._prompts
        kept = 1 / (1 + work / (self._mean_blocks * window))
        for belief in self._beliefs.values():
            belief.recent *= kept


# These are the names that --routing takes.
POLICIES: dict[str, type[Policy[Any]]] = {
    "cache-aware": CacheAware,
    "round-robin": RoundRobin,
}
