"""The proxy's own cost, against instant fake engines, beside vllm-router in the same run.

    python benchmarks/proxy.py [--vllm-router PATH] [--beside FOLDER ...] [--json FILE]

Each router runs on one core, and the engines and the client on the others. The routers take turns,
and each calls a prefiller and a decoder for each request; "direct" calls only the decoder.

cost    What a router adds to an idle fleet's first token, and its CPU for requests and events.
growth  Our proxy's CPU for ten times the requests at once, and for ten times the engines.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import os
import random
import resource
import shutil
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import figures
import proxy_growth
import uvloop
from proxy_rig import (
    EVENT,
    Target,
    first_token_ms,
    on_core,
    our_proxy,
    request_body,
    stand_ins,
    wait_until_paired,
    wait_until_serving,
)
from rich.console import Console
from rich.table import Table
from servers import HOST, free_port

ROOT = Path(__file__).resolve().parents[1]
TABLES = "cost", "growth"


class Crowd(NamedTuple):
    """What came of holding many streams open at once."""

    whole_streams: int
    events: int
    seconds: float
    cpu_seconds: float


async def crowd(session: aiohttp.ClientSession, target: Target, args: argparse.Namespace) -> Crowd:
    """Hold every stream open at once, then time the events that follow."""
    steps = args.seconds * args.rate // args.streams
    opened = 0
    began = 0.0
    cpu_before = 0.0

    async def is_whole(number: int) -> bool:
        nonlocal opened, began, cpu_before
        size_and_rate = f"{args.streams} {args.rate}"
        body = request_body(number, args.prompt_bytes, max_tokens=steps + 1, user=size_and_rate)
        async with session.post(f"{target.url}/v1/completions", json=body) as response:
            response.raise_for_status()
            first = await response.content.readuntil(b"\n\n")
            opened += 1
            if opened == args.streams:
                began = time.perf_counter()
                cpu_before = target.cpu_seconds()
            return (first + await response.content.read()).count(EVENT) == steps + 1

    whole_streams = sum(await asyncio.gather(*map(is_whole, range(args.streams))))
    return Crowd(
        whole_streams=whole_streams,
        events=whole_streams * steps,
        seconds=time.perf_counter() - began,
        cpu_seconds=target.cpu_seconds() - cpu_before,
    )


def in_turns(targets: dict[str, Target], turn: int) -> list[tuple[str, Target]]:
    """Shuffle the targets for one turn, since what ran just before decides what the CPU caches."""
    return random.Random(turn).sample(list(targets.items()), len(targets))


async def measure_requests(
    session: aiohttp.ClientSession, targets: dict[str, Target], args: argparse.Namespace
) -> dict[str, dict[str, Any]]:
    """Time one-token requests, one at a time."""
    times: dict[str, list[float]] = {name: [] for name in targets}
    cpu_before = {name: target.cpu_seconds() for name, target in targets.items()}
    for number in range(args.requests):
        body = request_body(number, args.prompt_bytes)
        for name, target in in_turns(targets, number):
            times[name].append(await first_token_ms(session, target.url, body))
    results = {}
    for name, target in targets.items():
        median = statistics.median(times[name])
        cpu_seconds = target.cpu_seconds() - cpu_before[name]
        results[name] = {
            "ttft_p50_ms": median,
            "ttft_p99_ms": statistics.quantiles(times[name], n=100)[98],
            "added_p50_ms": median - statistics.median(times["direct"]),
            "cpu_ms_per_request": 1e3 * cpu_seconds / args.requests if cpu_seconds else None,
        }
    return results


async def measure_streams(
    session: aiohttp.ClientSession, targets: dict[str, Target], args: argparse.Namespace
) -> dict[str, dict[str, Any]]:
    crowds: dict[str, list[Crowd]] = {name: [] for name in targets}
    for turn in range(args.rounds):
        for name, target in in_turns(targets, turn):
            crowds[name].append(await crowd(session, target, args))
    results = {}
    for name, rounds in crowds.items():
        events = sum(each.events for each in rounds)
        cpu_seconds = sum(each.cpu_seconds for each in rounds)
        results[name] = {
            "whole_streams": min(each.whole_streams for each in rounds),
            "events_per_sec": events / sum(each.seconds for each in rounds),
            "events_per_cpu_sec": events / cpu_seconds if cpu_seconds else None,
        }
    return results


async def measure(
    targets: dict[str, Target], args: argparse.Namespace
) -> dict[str, dict[str, Any]]:
    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(total=120)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        for target in targets.values():
            await wait_until_serving(session, target.url)
            if target.is_ours:
                await wait_until_paired(session, target.url)
        requests = await measure_requests(session, targets, args)
        streams = await measure_streams(session, targets, args)
    return {name: requests[name] | streams[name] for name in targets}


def measure_costs(
    args: argparse.Namespace, core: int, checkouts: dict[str, Path]
) -> dict[str, dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        prefiller, decoder = stack.enter_context(stand_ins(2, seats=2 * args.streams))
        targets = {"direct": Target(decoder)}
        flags = ["--prefiller", prefiller, "--decoder", decoder, "--max-requests", 2 * args.streams]
        for name, folder in checkouts.items():
            targets[name] = stack.enter_context(our_proxy(core, folder, flags))
        if args.vllm_router:
            port = free_port()
            command = [args.vllm_router, "--host", HOST, "--port", port, "--log-level", "error"]
            command += ["--vllm-pd-disaggregation", "--prefill", prefiller, "--decode", decoder]
            command += ["--prometheus-host", HOST, "--prometheus-port", free_port()]
            command += ["--worker-startup-check-interval", 1]
            pid = stack.enter_context(on_core(core, command))
            targets["vllm-router"] = Target(f"http://{HOST}:{port}", pid)
        return uvloop.run(measure(targets, args))


def show(results: dict[str, dict[str, Any]]) -> None:
    columns = {
        "ttft_p50_ms": ("first token p50, ms", ".2f"),
        "ttft_p99_ms": ("p99, ms", ".2f"),
        "added_p50_ms": ("added, ms", ".2f"),
        "cpu_ms_per_request": ("CPU a request, ms", ".3f"),
        "whole_streams": ("streams at once", ","),
        "events_per_sec": ("events/s", ",.0f"),
        "events_per_cpu_sec": ("events a CPU second", ",.0f"),
    }
    table = Table("", *(title for title, _ in columns.values()))
    for name, row in results.items():
        cells = [
            "" if row[key] is None else format(row[key], spec) for key, (_, spec) in columns.items()
        ]
        table.add_row(name, *cells)
    Console(width=140).print(table)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--vllm-router", default=shutil.which("vllm-router"), metavar="PATH")
    parser.add_argument(
        "--beside",
        type=Path,
        nargs="*",
        default=[],
        metavar="FOLDER",
        help="folders that have another pdtransfer, whose proxy runs too",
    )
    parser.add_argument("--requests", type=int, default=1000, help="for the time to first token")
    parser.add_argument("--prompt-bytes", type=int, default=4096)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--rate", type=int, default=20_000, help="events a second to offer")
    parser.add_argument("--seconds", type=int, default=5, help="that the streams run in a round")
    parser.add_argument("--rounds", type=int, default=1, help="of streams, for each router")
    parser.add_argument("--burst", type=int, default=400, help="requests at once, for growth")
    parser.add_argument("--engines", type=int, default=20, help="in the smaller fleet, for growth")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    for folder in args.beside:
        # Python would otherwise take the installed pdtransfer, and compare it with itself.
        if not (folder / "pdtransfer" / "__main__.py").is_file():
            parser.error(f"--beside: {folder} has no pdtransfer")
    return args


def main() -> None:
    args = parse_arguments()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    core, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or {core})
    checkouts = {"pdtransfer": ROOT} | {str(folder): folder for folder in args.beside}
    results = {}
    growth = []
    if "cost" in args.only:
        results = measure_costs(args, core, checkouts)
        show(results)
        if not args.vllm_router:
            print("vllm-router was not found: pip install it, or pass --vllm-router PATH.")
    if "growth" in args.only:
        growth = uvloop.run(proxy_growth.measure(args, core, ROOT))
        figures.show("growth, in seconds of the proxy's CPU", growth)
    if args.json:
        settings = {name: value for name, value in vars(args).items() if isinstance(value, int)}
        saved = {"settings": settings, "results": results, "growth": growth}
        args.json.write_text(json.dumps(saved, indent=2))


if __name__ == "__main__":
    main()
