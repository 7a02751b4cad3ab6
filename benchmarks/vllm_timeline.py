"""One request's way through the proxy, both schedulers, both workers and the GPU.
With `--flows hit`, through one engine and its cache.

    PYTHONPATH=. python benchmarks/vllm_timeline.py --shape 8b --json FILE --plot FILE

Requests go one at a time to idle engines. Each event's time is the median over them, from the
client's first call. Of an event that repeats, such as a long prompt's steps, the last one counts.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import plot
from figures import Row
from marks import WRITE_EVERY_S
from vllm_hits import hit, our_cache
from vllm_pairs import Flow, Pair, Served
from vllm_rig import (
    MARKED,
    REST_S,
    WARM_UPS,
    Engine,
    new_gpu_parser,
    new_prompt,
    run_and_plot,
    turns,
)

Span = tuple[float, Served]  # the client's first call, and what came of it


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[Row]:
    marks = args.logs.resolve() / "marks.tsv"
    os.environ["MARKS_FILE"] = str(marks)
    for title, spans in itertools.chain(_transfers(args), _hits(args)):
        time.sleep(3 * WRITE_EVERY_S)
        for row in _events(marks, spans[WARM_UPS:]):
            yield {"table": title} | row


def _transfers(args: argparse.Namespace) -> Iterator[tuple[str, list[Span]]]:
    if not (names := [name for name in args.flows if name != "hit"]):
        return
    with contextlib.ExitStack() as stack:
        pair = Pair(args, stack, "today", is_marked=True)
        flows = pair.flows()
        for name, tokens in itertools.product(names, args.tokens):
            count = turns(args, tokens)
            with pair.decoder.loading(count * (tokens - 1)):
                spans = [_timed(flows[name], new_prompt(tokens)) for _ in range(count)]
            yield f"{name}, {tokens:,} tokens", spans


def _hits(args: argparse.Namespace) -> Iterator[tuple[str, list[Span]]]:
    """One engine's: from our cache, and then from its own prefix cache, which loads nothing."""
    if "hit" not in args.flows:
        return
    transfer, log = our_cache(args) | MARKED, args.logs / "cache.log"
    with contextlib.closing(Engine(args, max(args.tokens), transfer, log)) as engine:
        engine.wait_until_ready()

        def ask(prompt: list[int]) -> Served:
            return Served(engine.first_token(prompt))

        for tokens in args.tokens:
            ours, own = [], []
            for turn in range(turns(args, tokens)):
                ask(prompt := new_prompt(tokens + 1))
                with hit(engine, tokens, turn):
                    ours.append(_timed(ask, prompt))
                own.append(_timed(ask, prompt))
            yield f"a hit in RAM, {tokens:,} tokens", ours
            yield f"a hit in vLLM's prefix cache, {tokens:,} tokens", own


def _timed(flow: Flow, prompt: list[int]) -> Span:
    time.sleep(REST_S)
    return time.perf_counter(), flow(prompt)


def _events(marks: Path, spans: list[Span]) -> Iterator[Row]:
    lines = (line.split("\t") for line in marks.read_text().splitlines())
    noted = sorted((float(at), who, what) for at, who, what in lines)
    times = defaultdict(list)
    for began, (ended, prefilled) in spans:
        last = {(who, what): at for at, who, what in noted if began <= at <= ended}
        last["client", "has the first token"] = ended
        if prefilled:
            last["client", "has the prefiller's reply"] = prefilled
        for event, at in last.items():
            times[event].append((at - began) * 1e3)
    earlier = 0.0
    for ms, (who, what) in sorted((statistics.median(x), event) for event, x in times.items()):
        yield {"ms": round(ms, 2), "wait_ms": round(ms - earlier, 2), "who": who, "what": what}
        earlier = ms


def parse_arguments() -> argparse.Namespace:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048])
    parser.add_argument(
        "--flows", nargs="+", choices=["proxy", "streamed", "held", "hit"], default=["proxy"]
    )
    return parser.parse_args()


if __name__ == "__main__":
    run_and_plot(parse_arguments(), measure, plot.draw_timelines)
