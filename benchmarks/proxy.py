"""The proxy's own cost, against instant fake engines, beside vllm-router in the same run.

    python benchmarks/proxy.py [--vllm-router PATH] [--beside FOLDER ...] [--json FILE]

Each router runs on one core, and the engines and the client on the others. The routers take turns,
and each calls a prefiller and a decoder for each request; "direct" calls only the decoder.
"""

from __future__ import annotations

import argparse
import asyncio
import collections
import contextlib
import json
import multiprocessing
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import uvloop
import zmq
from aiohttp import web
from rich.console import Console
from rich.table import Table
from servers import HOST, free_port

from pdtransfer.core.messages import ProxyNotif, encode

ROOT = Path(__file__).resolve().parents[1]
CHOICE = {"index": 0, "text": " word", "finish_reason": None}
EVENT = f"data: {json.dumps({'id': 'cmpl-' + '0' * 32, 'choices': [CHOICE]})}\n\n".encode()
CANARY_REPLY = {
    "choices": [CHOICE | {"logprobs": {"top_logprobs": [{" word": 0.0}]}}],
    "kv_transfer_params": {"pd_loaded_tokens": 1},
}


class Target(NamedTuple):
    url: str
    # The router is this process. The direct way has none.
    pid: int | None = None
    is_ours: bool = False

    def cpu_seconds(self) -> float:
        if self.pid is None:
            return 0.0
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        user_ticks = int(fields[11])
        system_ticks = int(fields[12])
        return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


class Crowd(NamedTuple):
    """What came of holding many streams open at once."""

    whole_streams: int
    events: int
    seconds: float
    cpu_seconds: float


class Engines:
    """A prefiller and a decoder that compute nothing."""

    def __init__(self) -> None:
        self._proxies: dict[int, zmq.Socket] = {}
        self._prefilled: dict[str, asyncio.Event] = collections.defaultdict(asyncio.Event)
        self._crowd: list[tuple[web.StreamResponse, asyncio.Event]] = []

    async def serve(self, ports: list[int]) -> None:
        app = web.Application()
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_get("/{any:.*}", self._models)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        for port in ports:
            await web.TCPSite(runner, HOST, port, backlog=4096).start()
        await asyncio.Event().wait()

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "m"}]})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        params = body.get("kv_transfer_params") or {}
        if params.get("pd_describe"):
            port = [request.url.port]
            engine = {"receiver_host": [HOST], "receiver_init_port": port}
            engine |= {"receiver_alloc_port": port, "role": "both"}
            return web.json_response({"kv_transfer_params": {"pd_engine": engine}})
        if spec := params.get("disagg_spec"):
            self._notify(spec)
        if "logprobs" in body:
            return web.json_response(CANARY_REPLY)
        if not body.get("stream"):
            reply = {"choices": [CHOICE], "kv_transfer_params": {"do_remote_prefill": True}}
            return web.json_response(reply)
        if req_id := params.get("pd_req_id"):  # As a real decoder, wait for the prefiller.
            await self._prefilled[req_id].wait()
            del self._prefilled[req_id]

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(EVENT)
        if crowd := body.get("user"):
            await self._join(response, body["max_tokens"] - 1, *map(int, crowd.split()))
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    def _notify(self, spec: dict[str, Any]) -> None:
        port = spec["proxy_port"]
        if port not in self._proxies:
            self._proxies[port] = zmq.Context.instance().socket(zmq.PUSH)
            self._proxies[port].connect(f"tcp://{HOST}:{port}")
        self._proxies[port].send(encode(ProxyNotif(spec["req_id"])))
        self._prefilled[spec["req_id"]].set()

    async def _join(self, response: web.StreamResponse, steps: int, size: int, rate: int) -> None:
        """Wait until all streams are open, and then step them as a batch, one write an event."""
        done = asyncio.Event()
        self._crowd.append((response, done))
        if len(self._crowd) < size:
            await done.wait()
            return
        crowd = self._crowd
        self._crowd = []
        start = time.perf_counter()
        for step in range(steps):
            for stream, _ in crowd:
                await stream.write(EVENT)
            await asyncio.sleep(start + (step + 1) * size / rate - time.perf_counter())
        for _, finished in crowd:
            finished.set()


def run_engines(ports: list[int]) -> None:
    uvloop.run(Engines().serve(ports))


@contextlib.contextmanager
def on_core(core: int, command: list[Any], cwd: Path | None = None) -> Iterator[int]:
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,  # The access log is written, as by default, and is not shown.
        preexec_fn=lambda: os.sched_setaffinity(0, {core}),
    )
    try:
        yield process.pid
    finally:
        process.kill()
        process.wait()


def request_body(number: int, prompt_bytes: int, **more: Any) -> dict[str, Any]:
    prompt = f"{number} ".ljust(prompt_bytes, "x")
    return {"model": "m", "prompt": prompt, "max_tokens": 1, "stream": True} | more


async def first_token_ms(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> float:
    start = time.perf_counter()
    async with session.post(f"{url}/v1/completions", json=body) as response:
        response.raise_for_status()
        await response.content.readuntil(b"\n\n")
        elapsed = time.perf_counter() - start
        await response.read()
    return 1e3 * elapsed


async def wait_until_serving(session: aiohttp.ClientSession, url: str) -> None:
    for _ in range(600):
        with contextlib.suppress(aiohttp.ClientError):
            await first_token_ms(session, url, request_body(0, 1))
            return
        await asyncio.sleep(0.1)
    sys.exit(f"{url} did not start")


async def wait_until_paired(session: aiohttp.ClientSession, url: str) -> None:
    """Wait for the canary, since our proxy calls no prefiller before that has passed."""
    for _ in range(600):
        async with session.get(f"{url}/health") as response:
            if (await response.json())["prefillers"]:
                return
        await asyncio.sleep(0.1)
    sys.exit(f"{url} did not pair its engines")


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
        cpu_seconds = sum(each.cpu_seconds for each in rounds)  # A short run may take no tick.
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
    engine_ports = [free_port(), free_port()]
    prefiller, decoder = (f"http://{HOST}:{port}" for port in engine_ports)
    engines = multiprocessing.Process(target=run_engines, args=(engine_ports,), daemon=True)
    engines.start()

    with contextlib.ExitStack() as stack:
        stack.callback(engines.kill)
        targets = {"direct": Target(decoder)}
        checkouts = {"pdtransfer": ROOT} | {str(folder): folder for folder in args.beside}
        for name, folder in checkouts.items():
            port = free_port()
            # With -m, Python takes the pdtransfer in the working folder.
            command = [sys.executable, "-m", "pdtransfer", "proxy", "--port", port]
            command += ["--prefiller", prefiller, "--decoder", decoder]
            command += ["--max-requests", 2 * args.streams]
            pid = stack.enter_context(on_core(core, command, cwd=folder))
            targets[name] = Target(f"http://{HOST}:{port}", pid, is_ours=True)
        if args.vllm_router:
            port = free_port()
            command = [args.vllm_router, "--host", HOST, "--port", port, "--log-level", "error"]
            command += ["--vllm-pd-disaggregation", "--prefill", prefiller, "--decode", decoder]
            command += ["--prometheus-host", HOST, "--prometheus-port", free_port()]
            command += ["--worker-startup-check-interval", 1]
            pid = stack.enter_context(on_core(core, command))
            targets["vllm-router"] = Target(f"http://{HOST}:{port}", pid)
        results = uvloop.run(measure(targets, args))

    show(results)
    if not args.vllm_router:
        print("vllm-router was not found: pip install it, or pass --vllm-router PATH.")
    if args.json:
        settings = {name: value for name, value in vars(args).items() if isinstance(value, int)}
        args.json.write_text(json.dumps({"settings": settings, "results": results}, indent=2))


if __name__ == "__main__":
    main()
