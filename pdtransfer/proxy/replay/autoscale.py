"""Runs a trace against a fleet that an autoscaler sizes, by the proxies' own figures."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from pdtransfer.proxy.replay.engine import Engine, Speeds
from pdtransfer.proxy.replay.run import Fleet, Run, Targets
from pdtransfer.proxy.replay.sizing import MOST_ENGINES, Split, checked_speeds
from pdtransfer.proxy.replay.trace import TraceRequest, arrivals

# Kubernetes' autoscaler looks so often, and leaves a fleet its first size for so long.
_LOOK_S = 15.0
_FIRST_SIZE_S = 300.0
# A longer trace is looked at less often, so that there are at most so many looks.
_MOST_LOOKS = 100_000


@dataclass(frozen=True, kw_only=True)
class Change:
    """The autoscaler has asked for this fleet, so many seconds into the trace."""

    at: float
    # So many requests a second have come since its last look.
    offered: float
    prefillers: int
    decoders: int


@dataclass(frozen=True, kw_only=True)
class Scaling:
    changes: list[Change]
    # This share of the requests has met both targets.
    within_targets: float


class _Side:
    def __init__(self, speeds: Speeds, count: int, start_s: float) -> None:
        self._speeds = speeds
        self._start_s = start_s
        self.engines = [Engine(speeds) for _ in range(count)]
        # Further engines will be ready at these times.
        self._starting: deque[float] = deque()

    def __len__(self) -> int:
        return len(self.engines) + len(self._starting)

    def follow(self, needs: list[float | None], now: float) -> list[Engine]:
        """Take each proxy's figure, and return the engines that have become ready."""
        known = [need for need in needs if need is not None]
        wanted = min(max(1, math.ceil(sum(known))), MOST_ENGINES) if known else len(self)
        while len(self) < wanted:
            self._starting.append(now + self._start_s)
        # An engine that leaves the list finishes its requests.
        while len(self) > wanted and now >= _FIRST_SIZE_S:
            (self._starting or self.engines).pop()
        ready = []
        while self._starting and self._starting[0] <= now:
            self._starting.popleft()
            ready.append(Engine(self._speeds))
        self.engines += ready
        return ready


def autoscale(
    trace: Sequence[TraceRequest],
    speeds: Speeds,
    targets: Targets,
    *,
    first: Split,
    start_s: float,
    proxies: int = 1,
) -> Scaling:
    """The fleet begins as `first`, and a new engine takes `start_s` to be ready."""
    speeds = checked_speeds(trace, speeds, targets)
    prefillers = _Side(speeds, first.prefillers, start_s)
    decoders = _Side(speeds, first.decoders, start_s)
    run = Run(
        Fleet(prefillers.engines, decoders.engines),
        target_s=targets.first_token,
        token_target_s=targets.token,
        proxies=proxies,
    )
    times = arrivals(trace)
    look_s = max(_LOOK_S, times[-1] / _MOST_LOOKS)
    look_at = look_s
    offered = 0
    changes = []
    for request, at in zip(trace, times, strict=True):
        while look_at <= at:
            run.run_until(look_at)
            before = Split(len(prefillers), len(decoders))
            needed = run.needed()
            ready = prefillers.follow([each.prefillers for each in needed], look_at)
            ready += decoders.follow([each.decoders for each in needed], look_at)
            for engine in ready:
                run.report(engine)
            after = Split(len(prefillers), len(decoders))
            if after != before:
                changes.append(Change(at=look_at, offered=offered / look_s, **after._asdict()))
            offered = 0
            look_at += look_s
        offered += 1
        run.submit(request, at)
    good = sum(outcome.meets(targets) for outcome in run.finish())
    return Scaling(changes=changes, within_targets=good / len(trace))
