"""Goodput under open arrivals on real vLLM, beside NIXL behind vllm-router and undivided engines.

    PYTHONPATH=. python benchmarks/vllm_load.py cpu --json FILE --plot FILE     # or gpu

Goodput is the requests a second, over the window of arrivals, that meet both targets. The per-token
target bounds the mean time of the tokens after the first, so the second is included. A refusal is
a miss. Every system has two engines with the same flags, and gets the same requests.

sweep        A steady load at each of --rates.
burst        Ten times --capacity for a few seconds, within a load of 0.8 times. Its rush lasts
             until the target for the first token has passed after those seconds.
two-proxies  The sweep and the burst, split at random between two of our proxies.
priorities   Half and twice the capacity. A tenth of the requests have a high priority.
tenants      One tenant offers twice the capacity, and the other 0.75 times.
no-target    Twice the capacity, with a proxy that is told no target.

The peers run only the first two. nixl_connectors.py says how they are helped. Two variants
refuse load: a "-capped" system's engines answer 503 beyond --queued-tokens, and under each of
--router-limits vllm-router answers 429.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import json
import shlex
from collections.abc import Iterator

import plot
from figures import Row
from load import client, rows, scenarios, speeds, workload
from load.systems import SYSTEMS, Counters, System
from vllm_rig import CPU_FLAGS, Api, new_shape_parser, run_and_plot

PRESETS = {
    # Each engine has one core.
    "cpu": {
        "shape": "llama",
        "vllm_flags": f"{CPU_FLAGS} --block-size 32",
        "systems": ["ours", "pull", "pull-capped", "undivided-capped"],
        "seats": 8,
        "step_tokens": 256,
        "prompt_tokens": [32, 512],
        "output_tokens": [8, 64],
        "first_token_target": 2.0,
        "per_token_target": 0.1,
        "capacity": 7.0,
        "rates": [3.0, 4.5, 7.0, 14.0],
        "queued_tokens": 1300,
        "pin": True,
        "side_by_side": False,
    },
    # All engines share one GPU, on which these six take about 130 GB.
    "gpu": {
        "shape": "8b",
        "vllm_flags": "--gpu-memory-utilization 0.05 --kv-cache-memory-bytes 5368709120"
        " -cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY",
        "systems": ["ours", "push", "undivided"],
        "scenarios": ["sweep"],
        "seats": 24,
        "step_tokens": 2048,
        "prompt_tokens": [128, 4096],
        "output_tokens": [16, 256],
        "first_token_target": 1.0,
        "per_token_target": 0.05,
        "capacity": 16.0,
        "rates": [10.0, 16.0, 32.0],
        "queued_tokens": 8000,
        "pin": False,
        "side_by_side": True,
    },
}
WARM_UP_S = 3


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[Row]:
    for rate in args.rates:
        workload.write_trace(scenarios.steady(args, rate), args.logs / f"trace-{rate:g}.jsonl")
    groups = [args.systems] if args.side_by_side else [[name] for name in args.systems]
    failed = []
    for names in groups:
        with contextlib.ExitStack() as engines:
            systems = [System(args, engines, name) for name in names]
            for system in systems:
                with contextlib.suppress(SystemExit):  # Its own turn tells of the failure.
                    system.wait_until_ready()
            for system in systems:
                try:
                    yield from _printed(measure_system(args, system))
                except (SystemExit, OSError) as error:
                    print(f"{system.name} failed: {error}", flush=True)
                    failed.append(system.name)
    if failed:
        raise SystemExit(f"These systems failed: {', '.join(failed)}")


def measure_system(args: argparse.Namespace, system: System) -> Iterator[Row]:
    system.wait_until_ready()
    if system.name in args.speeds_of:
        for row in speeds.measure(args, *system.engines):
            yield {"table": "speeds", "system": system.name} | row
    targets = client.Targets(args.first_token_target, args.per_token_target)
    warm_up = workload.arrivals(args, args.capacity / 2, WARM_UP_S, name="warm-up")
    turns = itertools.count()
    for setup in scenarios.setups(args, system.name):
        name = f"{system.name}, {setup.variant}" if setup.variant else system.name
        system.make_idle(routers=[])
        with system.routers(setup.flags, setup.routers) as routers:
            urls = [router.url for router in routers]
            client.offer(urls, workload.salted(warm_up, next(turns)), targets)
            for load in setup.loads:
                system.make_idle(routers)
                fresh = load._replace(requests=workload.salted(load.requests, next(turns)))
                head = {"table": load.scenario, "system": name}
                yield head | measure_load(args, system, routers, fresh, targets)


def measure_load(
    args: argparse.Namespace,
    system: System,
    routers: list[Api],
    load: scenarios.Load,
    targets: client.Targets,
) -> Row:
    before = system.counters(routers)
    answers = client.offer([router.url for router in routers], load.requests, targets)
    after = system.counters(routers)
    with (args.logs / "answers.jsonl").open("a") as log:
        line = {"system": system.name, "scenario": load.scenario, "answers": rows.details(answers)}
        print(json.dumps(line), file=log)
    row = rows.summary(answers, targets, args.seconds)
    if load.rush_s:
        row |= rows.of_rush(answers, targets, *load.rush_s)
    for name, earlier, later in zip(Counters._fields, before, after, strict=True):
        # NIXL loads a prompt's last token too, so its `twice_tokens` falls by one for each.
        row[name] = max(0, later - earlier)
    skipped = [answer.request.prompt for answer in answers if answer.has_skipped_prefiller]
    row["skipped_prefiller"] = len(skipped)
    # No two prompts share a block, so a decoder computes all of one that skips the prefiller.
    row["twice_tokens"] = max(0, row["twice_tokens"] - sum(len(each) - 1 for each in skipped))
    return row


def _printed(measured: Iterator[Row]) -> Iterator[Row]:
    for row in measured:
        print(" ".join(f"{name}={value}" for name, value in row.items()), flush=True)
        yield row


def parse_arguments() -> argparse.Namespace:
    parser = new_shape_parser(__doc__)
    add = parser.add_argument
    add("preset", choices=PRESETS, help="the defaults of all that follows")
    add("--systems", nargs="+", choices=SYSTEMS, help="pull and push are NIXL's modes")
    add("--scenarios", nargs="+", choices=scenarios.SCENARIOS, default=scenarios.SCENARIOS)
    add("--speeds-of", nargs="*", choices=SYSTEMS, default=["ours"], help="systems to time")
    add("--rates", type=float, nargs="+", help="of the sweep, in requests a second")
    add("--capacity", type=float, help="in requests a second, for the other scenarios")
    add("--seconds", type=float, default=30, help="that requests arrive for, in each load")
    add("--burst-seconds", type=float, default=3)
    add("--first-token-target", type=float, metavar="SECONDS")
    add("--per-token-target", type=float, metavar="SECONDS")
    add("--prompt-tokens", type=int, nargs=2, metavar=("LEAST", "MOST"), help="on a log scale")
    add("--output-tokens", type=int, nargs=2, metavar=("LEAST", "MOST"), help="on a log scale")
    add("--seed", type=int, default=0)
    add("--seats", type=int, help="each engine's --max-num-seqs")
    add("--step-tokens", type=int, help="each engine's --max-num-batched-tokens")
    add("--proxy-flags", type=shlex.split, default=[], help="for our proxy")
    add("--policy", default="power_of_two", help="vllm-router's, between undivided engines")
    add("--queued-tokens", type=int, help="a capped engine's --max-num-queued-tokens")
    add("--router-limits", type=int, nargs="*", default=[], help="each a --max-concurrent-requests")
    add("--pin", action=argparse.BooleanOptionalAction, help="give each engine one core")
    add("--side-by-side", action=argparse.BooleanOptionalAction, help="start all engines at once")
    parser.set_defaults(**PRESETS[parser.parse_args().preset])
    args = parser.parse_args()
    if args.output_tokens[0] < 2:
        parser.error("--output-tokens: an answer needs two tokens to have a time for each")
    if args.systems != ["ours"] and not importlib.util.find_spec("vllm_router"):
        parser.error("the peers need vllm-router: pip install it, or pass --systems ours")
    return args


if __name__ == "__main__":
    run_and_plot(parse_arguments(), measure, plot.draw_loads)
