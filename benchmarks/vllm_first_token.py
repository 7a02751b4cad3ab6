"""The first token in real vLLM on a GPU, beside vLLM's own connectors.

    PYTHONPATH=. python benchmarks/vllm_first_token.py --shape 8b --json FILE --plot FILE

idle      What disaggregation adds to one engine's first token, on a new and on a scattered cache.
loaded    From the prefiller's reply to the first token, while the decoder streams other answers.
cache     A hit in RAM, and what a miss or a plain request pays for the connector.
library   With no engine, beside a busy Python thread.

All engines share the GPU. Contenders take turns, so that its drift falls on all alike. vLLM's
counters must show that every timed prompt was loaded.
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
from vllm_rig import new_gpu_parser, run_and_plot

TABLES = "idle", "loaded", "cache", "library"


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[Row]:
    if {"idle", "loaded"} & set(args.only):
        with contextlib.ExitStack() as engines:
            names = [name for name in ("today", *args.beside) if name != "offloading"]
            pairs = [Pair(args, engines, name) for name in names]
            flows = {(pair, name): flow for pair in pairs for name, flow in pair.flows().items()}
            if "idle" in args.only:
                yield from vllm_transfers.idle(args, flows)
            if "loaded" in args.only:
                yield from vllm_transfers.loaded(args, flows)
    if "cache" in args.only:
        yield from vllm_hits.measure(args)
    if "library" in args.only:
        yield from library(args)


def library(args: argparse.Namespace) -> Iterator[Row]:
    import torch

    from benchmarks import tables

    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = argparse.Namespace(device=device, repeats=args.repeats, lmcache_python=None)
    return ({"table": "library"} | row for row in tables.busy(options))


def parse_arguments() -> argparse.Namespace:
    parser = new_gpu_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 2048, 8192, 32768])
    parser.add_argument(
        "--beside",
        nargs="*",
        default=["push", "offloading"],
        help="push and offloading, for vLLM's connectors, and folders that have another pdtransfer",
    )
    parser.add_argument("--answers", type=int, default=32, help="that a loaded decoder streams")
    parser.add_argument("--rate", type=float, default=10, help="of its arrivals, each second")
    parser.add_argument("--raw", action="store_true", help="a cache without compression too")
    return parser.parse_args()


if __name__ == "__main__":
    run_and_plot(parse_arguments(), measure, plot.draw_first_tokens)
