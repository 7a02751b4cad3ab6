"""The first two tokens in real vLLM on a GPU, beside vLLM's own connectors.

    PYTHONPATH=. python benchmarks/vllm_first_token.py --shape 8b --json FILE --plot FILE

idle      What disaggregation adds to the times of one undivided engine, which has no connector.
loaded    The times from the prefiller's reply, while the decoder streams other answers.
cache     What a miss adds to that engine's times, and a hit in RAM to OffloadingConnector's.

`ms` is the first token's time, and `gap_ms` the time from that to the second token. Each figure
is a median, and the column that ends in `_95` is its confidence interval of 95%.

All engines share the GPU, five at a time. Contenders take turns, and what one adds is the median
of its differences within a turn. Turns go on until each first token's interval is within 1 ms of
that median, or 3 ms from 32,768 tokens on, or until the length's --seconds are spent.

The engines' counters must show that every timed prompt was loaded. A decoder that counts first
tokens must have taken each one from its prefiller, and its rows then say `handed_over`.
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

import plot
import vllm_hits
import vllm_transfers
from figures import Row
from vllm_pairs import Pair
from vllm_rig import PLAIN, Engine, new_gpu_parser, run_and_plot

TABLES = "idle", "loaded", "cache"


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[Row]:
    plain = Engine(args, max(args.tokens), None, args.logs / f"{PLAIN}.log")
    stack.callback(plain.close)
    if {"idle", "loaded"} & set(args.only):
        with contextlib.ExitStack() as engines:
            names = [name for name in ("today", *args.beside) if name != "offloading"]
            pairs = [Pair(args, engines, name) for name in names]
            flows = {(pair, name): flow for pair in pairs for name, flow in pair.flows().items()}
            plain.wait_until_ready()
            if "idle" in args.only:
                yield from vllm_transfers.idle(args, plain, flows)
            if "loaded" in args.only:
                yield from vllm_transfers.loaded(args, flows)
    if "cache" in args.only:
        yield from vllm_hits.measure(args, plain)


def parse_arguments() -> argparse.Namespace:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 2048, 8192, 32768])
    parser.add_argument(
        "--seconds",
        type=float,
        nargs="+",
        default=[20, 20, 40, 90],
        help="a table's budget for each length, of which the last holds for the rest too; "
        "six turns are taken in any case (default: %(default)s)",
    )
    parser.add_argument(
        "--blocks",
        nargs="+",
        choices=["new", "scattered"],
        default=["new"],
        help="the idle table's passes: with blocks in order, and after traffic has scattered them",
    )
    parser.add_argument(
        "--beside",
        nargs="*",
        default=["push", "offloading"],
        help="push and offloading, for vLLM's connectors, and folders that have another pdtransfer",
    )
    parser.add_argument("--answers", type=int, default=32, help="that a loaded decoder streams")
    parser.add_argument("--rate", type=float, default=10, help="of its arrivals, each second")
    parser.add_argument("--rounds", type=int, default=4, help="of ten arrivals, for each flow")
    parser.add_argument("--raw", action="store_true", help="a cache without compression too")
    return parser.parse_args()


if __name__ == "__main__":
    run_and_plot(parse_arguments(), measure, plot.draw_first_tokens)
