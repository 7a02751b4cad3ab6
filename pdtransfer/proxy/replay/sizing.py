"""Finds the smallest fleet that serves a trace within its targets, and that fleet's goodput."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pdtransfer.errors import UsageError
from pdtransfer.proxy.replay.engine import Engine, Speeds
from pdtransfer.proxy.replay.run import Fleet, Run, Targets
from pdtransfer.proxy.replay.trace import TraceRequest, arrivals

# A fleet is large enough if it serves this share of the requests that an idle one could.
ENOUGH = 0.95
MOST_ENGINES = 1024
# A decoder gets only so many seats that a full step takes this share of the target for a token.
_STEP_OF_TARGET = 0.95
# The curve has a point at each of these multiples of the trace's rate.
_LOADS = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0)


class Split(NamedTuple):
    """The decoders are undivided engines if there are no prefillers."""

    prefillers: int
    decoders: int


class _Good(NamedTuple):
    """The requests of one run that have met both targets."""

    requests: int
    per_second: float


@dataclass(frozen=True, kw_only=True)
class Point:
    """All three are in requests a second. Both fleets have the same number of engines."""

    offered: float
    goodput: float
    undivided_goodput: float


@dataclass(frozen=True, kw_only=True)
class Sizing:
    prefillers: int
    decoders: int
    # An engine that runs more requests than this misses the target for each token.
    seats: int
    # This share of the requests meets both targets.
    within_targets: float
    # No fleet could serve this share in time, unless their prompts were cached.
    out_of_reach: float
    # So many undivided engines are needed instead. With None, no number is enough.
    undivided_engines: int | None
    # This is the curve's highest goodput.
    capacity: float
    curve: list[Point]


class Sizer:
    def __init__(self, trace: Sequence[TraceRequest], speeds: Speeds, targets: Targets) -> None:
        self._trace = trace
        self._speeds = checked_speeds(trace, speeds, targets)
        self._targets = targets
        self._times = arrivals(trace)
        self._in_reach = sum(map(self._is_in_reach, trace))
        if not self._in_reach:
            raise UsageError("no prompt can meet --first-token-target, even at an idle engine")
        self._good = functools.cache(self._run)

    def size(self, split: Split | None = None) -> Sizing:
        """Judge the fleet `split`, or else the smallest that is enough."""
        split = split or self._smallest_split()
        as_undivided = Split(prefillers=0, decoders=sum(split))
        curve = [
            Point(
                offered=load * len(self._trace) / self._times[-1],
                goodput=self._good(split, load).per_second,
                undivided_goodput=self._good(as_undivided, load).per_second,
            )
            for load in _LOADS
        ]
        return Sizing(
            prefillers=split.prefillers,
            decoders=split.decoders,
            seats=self._speeds.seats,
            within_targets=self._good(split, 1.0).requests / len(self._trace),
            out_of_reach=1 - self._in_reach / len(self._trace),
            undivided_engines=self._fewest(lambda count: Split(0, count)),
            capacity=max(point.goodput for point in curve),
            curve=curve,
        )

    def _smallest_split(self) -> Split:
        each = self._fewest(lambda count: Split(count, count))
        if each is None:
            raise UsageError(f"{MOST_ENGINES} engines on each side would not meet these targets")
        # One side needs about that many. One more there may save several on the other side.
        splits = []
        for plenty in (each, each + 1):
            prefillers = self._fewest(functools.partial(Split, decoders=plenty), most=each)
            decoders = self._fewest(functools.partial(Split, plenty), most=each)
            splits += [Split(prefillers or each, plenty), Split(plenty, decoders or each)]
        return min(filter(self._is_enough, splits), key=sum)

    def _fewest(self, split_of: Callable[[int], Split], most: int = MOST_ENGINES) -> int | None:
        """Return the least count whose fleet is enough, or None if `most` is too few."""
        too_few = 0
        count = 1
        while not self._is_enough(split_of(count)):
            if count == most:
                return None
            too_few = count
            count = min(2 * count, most)
        counts = range(count)
        return bisect.bisect(counts, False, too_few + 1, key=lambda x: self._is_enough(split_of(x)))

    def _is_enough(self, split: Split) -> bool:
        return self._good(split, 1.0).requests >= ENOUGH * self._in_reach

    def _is_in_reach(self, request: TraceRequest) -> bool:
        speeds = self._speeds
        steps = math.ceil(request.prompt_tokens / speeds.step_tokens) + 1
        seconds = steps * speeds.step_time + request.prompt_tokens / speeds.prefill_rate
        return seconds <= self._targets.first_token

    def _run(self, split: Split, load: float) -> _Good:
        """Count the requests that meet both targets, when they come `load` times as fast."""
        fleet = Fleet(
            prefill_engines=[Engine(self._speeds) for _ in range(split.prefillers)],
            decode_engines=[Engine(self._speeds) for _ in range(split.decoders)],
        )
        run = Run(fleet, target_s=self._targets.first_token)
        for request, at in zip(self._trace, self._times, strict=True):
            run.submit(request, at / load)
        good = [outcome for outcome in run.finish() if outcome.meets(self._targets)]
        # The requests that still wait at the trace's end take time too.
        seconds = max(self._times[-1] / load, 0.0, *(each.first_token_at or 0.0 for each in good))
        return _Good(requests=len(good), per_second=len(good) / seconds)


def checked_speeds(trace: Sequence[TraceRequest], speeds: Speeds, targets: Targets) -> Speeds:
    """Check what was given, and return the engine with only the seats that meet the target."""
    if not arrivals(trace)[-1]:
        raise UsageError("to size a fleet, the trace's requests need a rising `timestamp`, in ms")
    if not any(request.output_length for request in trace):
        raise UsageError("to size a fleet, the trace's requests need an `output_length`")
    if not all(0 < seconds < math.inf for seconds in targets):
        raise UsageError("write --first-token-target and --token-target in seconds, above 0")
    if targets.token < speeds.step_time:
        raise UsageError("--token-target is under --step-time, so no answer could meet it")
    return speeds.within(_STEP_OF_TARGET * targets.token)
