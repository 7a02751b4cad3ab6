"""How often a trace's prompts find their prefix, under each routing policy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pdtransfer.proxy.replay.engine import Engine, Speeds
from pdtransfer.proxy.replay.run import Fleet, Run
from pdtransfer.proxy.replay.trace import TraceRequest, arrivals
from pdtransfer.proxy.routing.policies import CacheAware, Policy, RoundRobin

_NO_LIMIT = 1 << 40
_STEP_TOKENS = 8192


@dataclass(frozen=True)
class Hits:
    hit_rate: float
    round_robin_hit_rate: float
    ideal_hit_rate: float
    max_load_ratio: float


def count_hits(
    trace: Sequence[TraceRequest], workers: int, cache_blocks: int, proxies: int = 1
) -> Hits:
    blocks = sum(len(request.hash_ids) for request in trace)
    cache_aware = _computed_blocks(trace, CacheAware, workers, cache_blocks, proxies)
    round_robin = _computed_blocks(trace, RoundRobin, workers, cache_blocks, proxies)
    distinct = len({block for request in trace for block in request.hash_ids})
    return Hits(
        hit_rate=1 - sum(cache_aware) / blocks,
        round_robin_hit_rate=1 - sum(round_robin) / blocks,
        ideal_hit_rate=1 - distinct / blocks,
        max_load_ratio=max(cache_aware) * workers / sum(cache_aware),
    )


def _computed_blocks(
    trace: Sequence[TraceRequest],
    policy: type[Policy[Any]],
    workers: int,
    cache_blocks: int,
    proxies: int,
) -> list[int]:
    """Return how many blocks each prefiller computes."""
    times = arrivals(trace)
    tokens = sum(request.prompt_tokens for request in trace)
    speeds = Speeds(
        # A fleet with no cache would just keep up with the trace.
        prefill_rate=tokens / (times[-1] * workers) if times[-1] else math.inf,
        step_time=0.0,
        full_step_time=0.0,
        seats=_NO_LIMIT,
        step_tokens=_STEP_TOKENS,
        kv_tokens=_NO_LIMIT,
        cache_blocks=cache_blocks,
    )
    prefillers = [Engine(speeds) for _ in range(workers)]
    decoder = Engine(replace(speeds, prefill_rate=math.inf))
    run = Run(Fleet(prefillers, [decoder]), target_s=None, policy=policy, proxies=proxies)
    for request, at in zip(trace, times, strict=True):
        run.submit(request, at)
    run.finish()
    return [prefiller.computed_blocks for prefiller in prefillers]
