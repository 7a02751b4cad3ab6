"""Run a trace through a routing policy, against modelled workers that it cannot see into."""

from __future__ import annotations

import codecs
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pdtransfer.errors import UsageError
from pdtransfer.proxy.routing.policies import (
    Assignment,
    CacheAware,
    Policy,
    PrefixCache,
    RoundRobin,
)


class TraceRequest(msgspec.Struct):
    """A line of a Mooncake trace. The lengths that it also holds are not needed."""

    hash_ids: list[int | str]
    timestamp: float | None = None


@dataclass(frozen=True)
class Replay:
    hit_rate: float
    round_robin_hit_rate: float
    ideal_hit_rate: float
    max_load_ratio: float


def read_trace(path: Path) -> list[TraceRequest]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: cannot read it: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    decoder = msgspec.json.Decoder(TraceRequest, strict=False)
    trace = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            trace.append(decoder.decode(line))
        except msgspec.DecodeError as error:
            raise UsageError(
                f"{path}:{number}: {error}; each line must be one JSON object such as "
                '{"timestamp": 0, "hash_ids": [0, 1, 2]}'
            ) from None
    if not any(request.hash_ids for request in trace):
        raise UsageError(f"{path}: no request has any hash_ids, so there is nothing to replay")
    return trace


def replay(trace: Sequence[TraceRequest], workers: int, cache_blocks: int) -> Replay:
    blocks = sum(len(request.hash_ids) for request in trace)
    cache_aware = _run(trace, CacheAware(), workers, cache_blocks)
    round_robin = _run(trace, RoundRobin(), workers, cache_blocks)
    ideal = _run(trace, RoundRobin(), workers=1, cache_blocks=math.inf)
    return Replay(
        hit_rate=1 - sum(cache_aware) / blocks,
        round_robin_hit_rate=1 - sum(round_robin) / blocks,
        ideal_hit_rate=1 - sum(ideal) / blocks,
        max_load_ratio=max(cache_aware) * workers / sum(cache_aware),
    )


def _run(
    trace: Sequence[TraceRequest],
    policy: Policy[int],
    workers: int,
    cache_blocks: float,
) -> list[int]:
    """Return how many blocks each worker computes."""
    times = [request.timestamp for request in trace if request.timestamp is not None]
    span = max(times) - min(times) if times else 0.0
    # Workers run at the speed at which a fleet with no cache would just keep up with the trace.
    time_per_block = span * workers / sum(len(request.hash_ids) for request in trace)

    caches = [PrefixCache(cache_blocks) for _ in range(workers)]
    computed = [0] * workers
    now = min(times, default=0.0)
    free_at = [now] * workers
    # This heap has each prompt's end, its place in the trace to break ties, and its assignment.
    running: list[tuple[float, int, Assignment[int]]] = []
    for order, request in enumerate(trace):
        now = max(now, request.timestamp or now)
        while running and running[0][0] <= now:
            _, _, ended = heapq.heappop(running)
            ended.finish()
        assignment = policy.assign(range(workers), request.hash_ids)
        worker = assignment.worker
        missing = len(request.hash_ids) - caches[worker].match(request.hash_ids)
        caches[worker].add(request.hash_ids)
        computed[worker] += missing
        free_at[worker] = max(now, free_at[worker]) + missing * time_per_block
        heapq.heappush(running, (free_at[worker], order, assignment))
    return computed
