"""Keeps a conversation on the decoder that has its KV, and the decoders' batches even."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from xxhash import xxh3_64_intdigest

from pdtransfer.proxy.routing.prompts import Outline

Worker = TypeVar("Worker", bound=Hashable)

# A decoder's usual batch is a mean over about so many lifetimes of a request.
_MEMORY_REQUESTS = 3
# A decoder sheds conversations while its usual batch is this multiple of the mean.
_MOST_FAIR_SHARE = 1.12
# To move a conversation evens nothing out unless two usual batches are so far apart.
_LEAST_GAP = 1.25
# A batch varies by about its square root, so only an excess of so many roots is a burst.
_BURST_ROOTS = 2
# A new conversation may go to a decoder with this multiple of the least load, for a shared prefix.
_SLACK_FOR_A_PREFIX = 1.1
# A prefix that more prompts than this have gone on from is shared, as a system prompt is.
_MOST_SEQUELS = 2
_MOST_FORKS = 1 << 14
# The share of turns that follow one we never saw is a mean over so many. Above the first of the
# two shares another proxy must be at work, and below the second none is.
_MEMORY_TURNS = 16
_UNSEEN_WITH_OTHERS = 0.15
_UNSEEN_ALONE = 0.01


class Homes(Generic[Worker]):
    """Conversations pause between turns, so a batch of the moment says little of a decoder's load.

    To go by that would move most of them. This goes by each decoder's usual batch instead.
    """

    def __init__(self) -> None:
        self._usual: dict[Worker, float] = {}
        # So many prompts have had their longest known prefix end at each of these blocks.
        self._sequels: OrderedDict[Hashable, int] = OrderedDict()
        self._unseen_share = 0.0
        self._has_unheard_others = False

    def choose(
        self,
        running: Mapping[Worker, int],
        cached: Mapping[Worker, int],
        prompt: Outline,
        *,
        hears_others: bool,
    ) -> Worker:
        """Choose a decoder. Each has so many requests `running`, and `cached` leading blocks."""
        usual = self._note_batches(running)
        longest = max(cached.values())
        if prompt.last_answer and not hears_others:
            self._note_turn(is_unseen=longest < prompt.last_answer.start)
        if self._has_unheard_others and not hears_others and prompt.opening is not None:
            return _by_hash(running, prompt.opening)
        load = {worker: usual[worker] + requests for worker, requests in running.items()}

        def best_within(most_load: float) -> Worker:
            among = [worker for worker in running if load[worker] <= most_load]
            return min(among, key=lambda worker: (-cached[worker], load[worker]))

        least_busy = best_within(_SLACK_FOR_A_PREFIX * min(load.values()))
        if not longest or self._is_shared(prompt.blocks[longest - 1]):
            # This spreads the conversations that begin in an idle fleet.
            self._usual[least_busy] += 1 / len(running)
            return least_busy
        home = best_within(math.inf)
        if home == least_busy or not _is_too_busy(home, running, usual):
            return home
        # A mean follows slowly, and would have many more conversations move meanwhile.
        self._usual[home] = max(0.0, usual[home] - 1)
        self._usual[least_busy] += 1
        return least_busy

    def forget(self, worker: Worker) -> None:
        self._usual.pop(worker, None)

    def _note_batches(self, running: Mapping[Worker, int]) -> dict[Worker, float]:
        """Take a sample. In one request's lifetime, about as many begin as are running."""
        samples = _MEMORY_REQUESTS * max(sum(running.values()), len(running))
        usual = {}
        for worker, requests in running.items():
            before = self._usual.get(worker, requests)
            usual[worker] = before + (requests - before) / samples
        self._usual.update(usual)
        return usual

    def _note_turn(self, *, is_unseen: bool) -> None:
        self._unseen_share += (is_unseen - self._unseen_share) / _MEMORY_TURNS
        least = _UNSEEN_ALONE if self._has_unheard_others else _UNSEEN_WITH_OTHERS
        self._has_unheard_others = self._unseen_share > least

    def _is_shared(self, last_block: Hashable) -> bool:
        """Count one more prompt that goes on from this block."""
        sequels = self._sequels.pop(last_block, 0) + 1
        self._sequels[last_block] = sequels
        if len(self._sequels) > _MOST_FORKS:
            self._sequels.popitem(last=False)
        return sequels > _MOST_SEQUELS


def _is_too_busy(home: Worker, running: Mapping[Worker, int], usual: dict[Worker, float]) -> bool:
    mean = sum(usual.values()) / len(usual)
    most = max(_MOST_FAIR_SHARE * mean, min(usual.values()) + _LEAST_GAP)
    return usual[home] > most or running[home] > _burst(running)


def _burst(running: Mapping[Worker, int]) -> float:
    """Return the batch beyond which a decoder is too busy, whatever its usual one."""
    mean = sum(running.values()) / len(running)
    return _MOST_FAIR_SHARE * mean + _BURST_ROOTS * math.sqrt(mean + 1)


def _by_hash(running: Mapping[Worker, int], opening: int) -> Worker:
    """Choose as every proxy does for this conversation. All know a decoder by the same `str`."""
    most = _burst(running)
    among = [worker for worker, requests in running.items() if requests <= most]
    return max(among, key=lambda worker: xxh3_64_intdigest(str(worker).encode(), seed=opening))
