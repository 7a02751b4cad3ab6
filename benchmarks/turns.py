"""Contenders take turns, until the medians of their differences are known well enough."""

from __future__ import annotations

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from figures import FEWEST_VALUES, Row, estimate, median_interval
from vllm_rig import REST_S, WARM_UPS, Served

_WARM_UP_S = 2  # No further warm-up begins after this time.
_FEWEST_TO_SETTLE = 12  # A few turns can agree by chance.
_LONG_TOKENS = 32768
_WITHIN_MS = 1
_LONG_WITHIN_MS = 3


class Timing(NamedTuple):
    first_ms: float
    second_ms: float


# A contender makes its requests of one turn, and returns their timings by name.
Contender = Callable[[], Mapping[Hashable, Timing]]


def since(began: float, served: Served) -> Timing:
    return Timing((served.first - began) * 1e3, (served.second - began) * 1e3)


def timed(flow: Callable[[list[int]], Served], prompt: list[int]) -> Timing:
    time.sleep(REST_S)
    return since(time.perf_counter(), flow(prompt))


def figures_of(timings: Sequence[Timing]) -> Row:
    row = estimate("ms", (x.first_ms for x in timings))
    row |= estimate("second_ms", (x.second_ms for x in timings))
    row["gap_ms"] = round(statistics.median(x.second_ms - x.first_ms for x in timings), 2)
    return row | {"runs": len(timings), "times_ms": timings}


class Turns:
    """The turns at one length. `baselines` says with which timing of the same turn each one is
    compared."""

    def __init__(
        self, args: argparse.Namespace, tokens: int, baselines: Mapping[Hashable, Hashable]
    ) -> None:
        self._budget_s = args.seconds[min(args.tokens.index(tokens), len(args.seconds) - 1)]
        self._within_ms = _LONG_WITHIN_MS if tokens >= _LONG_TOKENS else _WITHIN_MS
        self._baselines = baselines
        self._random = random.Random(tokens)
        self.timings: dict[Hashable, list[Timing]] = defaultdict(list)
        self.count = 0  # The warm-ups count too.

    def take(self, contenders: Sequence[Contender]) -> None:
        began = time.monotonic()
        while self.count < WARM_UPS and time.monotonic() < began + _WARM_UP_S:
            self._take_one(contenders)
        self.timings.clear()
        warm_ups = self.count
        while True:
            self._take_one(contenders)
            kept = self.count - warm_ups
            if kept >= FEWEST_VALUES and time.monotonic() >= began + self._budget_s:
                return
            if kept >= _FEWEST_TO_SETTLE and all(map(self._is_settled, self._baselines)):
                return

    def figures(self, name: Hashable) -> Row:
        row = figures_of(self.timings[name])
        if name in self._baselines:
            added = self._added(name)
            row |= estimate("added_ms", (x.first_ms for x in added))
            row |= estimate("second_added_ms", (x.second_ms for x in added))
        return row

    def _take_one(self, contenders: Sequence[Contender]) -> None:
        """The order is random, since a GPU is slower just after other work."""
        for contender in self._random.sample(contenders, len(contenders)):
            for name, timing in contender().items():
                self.timings[name].append(timing)
        self.count += 1

    def _added(self, name: Hashable) -> list[Timing]:
        pairs = zip(self.timings[name], self.timings[self._baselines[name]], strict=True)
        return [Timing(x.first_ms - y.first_ms, x.second_ms - y.second_ms) for x, y in pairs]

    def _is_settled(self, name: Hashable) -> bool:
        median, low, high = median_interval(x.first_ms for x in self._added(name))
        return max(median - low, high - median) <= self._within_ms
