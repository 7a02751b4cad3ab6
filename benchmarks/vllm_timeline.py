"""One request's way to its second token: through the proxy, both schedulers, both workers and the
GPU. With `--flows miss hit`, through one engine and its cache.

    PYTHONPATH=. python benchmarks/vllm_timeline.py --shape 8b --json FILE --plot FILE

Requests go one at a time to idle engines. `ms` is an event's median time from the client's first
call, and `wait_ms` its median time from the event above. Of an event that repeats, the last one
counts. Of a long prompt's steps, only the first and the last are shown.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import plot
from figures import Row
from marks import WRITE_EVERY_S
from vllm_hits import hit, our_cache, wait_until_it_hits
from vllm_pairs import Flow, Pair
from vllm_rig import (
    MARKED,
    REST_S,
    WARM_UPS,
    Engine,
    Served,
    new_gpu_parser,
    new_prompt,
    run_and_plot,
)

Span = tuple[float, Served]  # the client's first call, and what came of it
Event = tuple[str, str]  # who did what
CACHE_FLOWS = "miss", "hit"


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[Row]:
    marks = args.logs.resolve() / "marks.tsv"
    os.environ["MARKS_FILE"] = str(marks)
    for title, spans in itertools.chain(_transfers(args), _cached(args)):
        time.sleep(3 * WRITE_EVERY_S)
        for row in _events(marks, spans[WARM_UPS:]):
            yield {"table": title} | row


def _transfers(args: argparse.Namespace) -> Iterator[tuple[str, list[Span]]]:
    if not (names := [name for name in args.flows if name not in CACHE_FLOWS]):
        return
    with contextlib.ExitStack() as stack:
        pair = Pair(args, stack, "today", is_marked=True)
        flows = pair.flows()
        for name, tokens in itertools.product(names, args.tokens):
            count = _count(args, tokens)
            before = pair.decoder.counts()
            spans = [_timed(flows[name], new_prompt(tokens)) for _ in range(count)]
            pair.decoder.prove_transfers(before, count, tokens - 1)
            yield f"{name}, {tokens:,} tokens", spans


def _cached(args: argparse.Namespace) -> Iterator[tuple[str, list[Span]]]:
    """A hit is shown beside one in the engine's own prefix cache, which loads nothing."""
    if not set(CACHE_FLOWS) & set(args.flows):
        return
    transfer, log = our_cache(args) | MARKED, args.logs / "cache.log"
    with contextlib.closing(Engine(args, max(args.tokens), transfer, log)) as engine:
        wait_until_it_hits(engine, min(args.tokens))
        for tokens in args.tokens:
            misses, hits, own_hits = [], [], []
            for _ in range(_count(args, tokens)):
                prompt = new_prompt(tokens + 1)
                misses.append(_timed(engine.two_tokens, prompt))
                with hit(engine, tokens):
                    hits.append(_timed(engine.two_tokens, prompt))
                own_hits.append(_timed(engine.two_tokens, prompt))
            if "miss" in args.flows:
                yield f"a miss, {tokens:,} tokens", misses
            if "hit" in args.flows:
                yield f"a hit in RAM, {tokens:,} tokens", hits
                yield f"a hit in vLLM's prefix cache, {tokens:,} tokens", own_hits


def _count(args: argparse.Namespace, tokens: int) -> int:
    """How many requests of that length to send, with the warm-ups."""
    return WARM_UPS + max(min(5, args.repeats), args.repeats * 2048 // max(tokens, 2048))


def _timed(flow: Flow, prompt: list[int]) -> Span:
    time.sleep(REST_S)
    return time.perf_counter(), flow(prompt)


def _events(marks: Path, spans: list[Span]) -> Iterator[Row]:
    lines = (line.split("\t") for line in marks.read_text().splitlines())
    noted = sorted((float(at), who, what) for at, who, what in lines)
    requests = [_times(noted, span) for span in spans]
    # Any two events that most requests have are both in some request.
    usual = [
        x for x, count in Counter(itertools.chain(*requests)).items() if 2 * count > len(spans)
    ]
    medians = {
        event: statistics.median(x[event] for x in requests if event in x) for event in usual
    }
    for above, event in itertools.pairwise(sorted(usual, key=medians.get)):
        wait_ms = statistics.median(
            x[event] - x[above] for x in requests if event in x and above in x
        )
        who, what = event
        yield {
            "ms": round(medians[event], 2),
            "wait_ms": round(wait_ms, 2),
            "who": who,
            "what": what,
        }


def _times(noted: list[tuple[float, str, str]], span: Span) -> dict[Event, float]:
    """Return the ms from the client's first call to each event of one request."""
    began, served = span
    times = {("client", "asks"): began}
    times |= {(who, what): at for at, who, what in noted if began <= at <= served.second}
    times["client", "has the first token"] = served.first
    times["client", "has the second token"] = served.second
    if served.prefilled:
        times["client", "has the prefiller's reply"] = served.prefilled
    return {event: (at - began) * 1e3 for event, at in times.items()}


def parse_arguments() -> argparse.Namespace:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048])
    parser.add_argument(
        "--flows", nargs="+", choices=["proxy", "streamed", "held", *CACHE_FLOWS], default=["proxy"]
    )
    parser.add_argument("--repeats", type=int, default=20, help="fewer above 2,048 tokens")
    return parser.parse_args()


if __name__ == "__main__":
    run_and_plot(parse_arguments(), measure, plot.draw_timelines)
