"""The requests of a load, which depend only on the arguments and the seed."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import random
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

TRACE_BLOCK_TOKENS = 512
TOKEN_IDS = range(100, 8000)


class Request(NamedTuple):
    # It is sent so many seconds after the load's start.
    at_s: float
    prompt: list[int]
    output_tokens: int
    priority: int = 0
    tenant: str = ""


def arrivals(
    args: argparse.Namespace, rate: float, seconds: float, *, start_s: float = 0, name: str = ""
) -> list[Request]:
    """Draw Poisson arrivals, given that their count is its mean. Another `name` draws others.

    A short run then offers the rate that it names, and the same mix of lengths as any other.
    """
    draws = random.Random(f"{args.seed} {name} {rate:.3f}")
    count = max(1, round(rate * seconds))
    times = sorted(start_s + draws.uniform(0, seconds) for _ in range(count))
    prompts = _lengths(draws, count, *args.prompt_tokens)
    outputs = _lengths(draws, count, *args.output_tokens)
    return [
        Request(at_s=at_s, prompt=draws.choices(TOKEN_IDS, k=prompt), output_tokens=output)
        for at_s, prompt, output in zip(times, prompts, outputs, strict=True)
    ]


def merged(*loads: Iterable[Request]) -> list[Request]:
    return sorted(itertools.chain(*loads), key=lambda request: request.at_s)


def salted(requests: Iterable[Request], turn: int) -> list[Request]:
    """Begin each prompt with that turn's own token, so that no cache has it from another turn."""
    first = TOKEN_IDS[turn]
    return [request._replace(prompt=[first, *request.prompt[1:]]) for request in requests]


def mean_length(shortest: int, longest: int) -> int:
    lengths = _lengths(random.Random(0), 1000, shortest, longest)
    return sum(lengths) // len(lengths)


def write_trace(requests: Iterable[Request], path: Path) -> None:
    """Write Mooncake's format. No two prompts share a block."""
    block_ids = itertools.count()
    with path.open("w") as trace:
        for request in requests:
            blocks = math.ceil(len(request.prompt) / TRACE_BLOCK_TOKENS)
            line = {
                "timestamp": round(1e3 * request.at_s),
                "input_length": len(request.prompt),
                "output_length": request.output_tokens,
                "hash_ids": list(itertools.islice(block_ids, blocks)),
            }
            print(json.dumps(line), file=trace)


def _lengths(draws: random.Random, count: int, shortest: int, longest: int) -> list[int]:
    """Spread the lengths evenly on a log scale, and shuffle them."""
    ratio = longest / shortest
    lengths = [round(shortest * ratio ** ((place + 0.5) / count)) for place in range(count)]
    draws.shuffle(lengths)
    return lengths
