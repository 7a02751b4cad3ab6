"""One request's way through the proxy, both schedulers, both workers and the GPU.

    PYTHONPATH=. python benchmarks/vllm_timeline.py --shape 8b --json FILE --plot FILE

Requests go one at a time to idle engines. Each event's time is the median over them, from the
client's first call. Of an event that repeats, such as a long prompt's steps, the last one counts.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import plot
from figures import Row
from marks import WRITE_EVERY_S
from vllm_pairs import Pair, Served
from vllm_rig import REST_S, WARM_UPS, new_gpu_parser, new_prompt, run_and_plot, turns

Span = tuple[float, Served]  # the client's first call, and what came of it


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[Row]:
    marks = args.logs.resolve() / "marks.tsv"
    os.environ["MARKS_FILE"] = str(marks)
    pair = Pair(args, stack, "today", is_marked=True)
    flows = pair.flows()
    for name in args.flows:
        for tokens in args.tokens:
            spans, count = [], turns(args, tokens)
            with pair.decoder.loading(count * (tokens - 1)):
                for _ in range(count):
                    prompt, began = new_prompt(tokens), time.perf_counter()
                    spans.append((began, flows[name](prompt)))
                    time.sleep(REST_S)
            time.sleep(3 * WRITE_EVERY_S)
            for row in _events(marks, spans[WARM_UPS:]):
                yield {"table": f"{name}, {tokens:,} tokens"} | row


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
        "--flows", nargs="+", choices=["proxy", "streamed", "held"], default=["proxy"]
    )
    return parser.parse_args()


if __name__ == "__main__":
    run_and_plot(parse_arguments(), measure, plot.draw_timelines)
