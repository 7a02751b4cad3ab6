"""One function for each table. Each returns its rows."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import direct
from benchmarks.figures import Row, spread
from benchmarks.sides import Worker
from pdtransfer.bench import cache as cache_bench
from pdtransfer.bench import pack
from pdtransfer.bench.pair import ChildObject, pair
from pdtransfer.bench.transfer import Setup, Times, measure
from pdtransfer.memory.shapes import Model, Shape
from tests.namespaces import Host, two_hosts

HERE = Path(__file__).parent
SMALL = Shape(Model("small", layers=2, heads=2, head_size=32, parts=2, block_size=16), "LBNHC")
SMALL_CHUNK_BYTES = 256 * SMALL.token_bytes
LINK_BITS_PER_S = 1e9

Options = argparse.Namespace


def kernels(options: Options) -> list[Row]:
    return [
        {
            "shape": row.shape,
            "MiB": row.nbytes >> 20,
            "copy_ms": round(row.copy_ms, 3),
            "pack_percent": round(100 * row.copy_ms / row.pack_ms, 1),
            "unpack_percent": round(100 * row.copy_ms / row.unpack_ms, 1),
        }
        for row in pack.measure(options.device)
    ]


def handoff(options: Options) -> Iterator[Row]:
    """Blocks to blocks, beside LMCache and a plain copy."""
    return _handoff(options, options.repeats, is_busy=False)


def busy(options: Options) -> Iterator[Row]:
    """The same beside a busy Python thread."""
    return _handoff(options, max(3, options.repeats // 4), is_busy=True)


def nixl(options: Options) -> list[Row]:
    times = direct.measure(options.device, _sizes(options), 7)
    return [{"what": name, "tokens": n} | spread("ms", ms) for (name, n), ms in times.items()]


def exposed(options: Options) -> list[Row]:
    setup = Setup(options.device, 32_768, settings={"pd_buffer_size": "512MiB"})
    rows = []
    with pair(Worker, setup) as (sender, receiver):
        for busy in (False, True):
            for side in (sender, receiver) if busy else ():
                side("keep_busy")
            repeats = 3 if busy else max(3, options.repeats // 4)
            times = measure(
                sender, receiver, 32_768, "streamed", repeats, "send_at_a_prefills_pace"
            )
            rows.append({"tokens": 32_768, "busy": busy} | _timed(times))
    return rows


def matmul(options: Options) -> list[Row]:
    """Alternates prefills with and without a transfer, so that the GPU's drift falls on both."""
    alone, sending = [], []
    with pair(Worker, Setup(options.device, 8192)) as (sender, receiver):
        spec = receiver("spec", "staged")
        for seed in range(14):
            for with_spec in (None, spec) if seed % 2 else (spec, None):
                expected = sender("prepare", seed, 8192)
                receiver("prepare", seed, 8192)
                (sending if with_spec else alone).append(sender("prefill_ms", with_spec))
                assert not with_spec or receiver("load_arrived") == expected
    slower = statistics.median(sending[2:]) / statistics.median(alone[2:]) - 1
    return [
        spread("alone_ms", alone[2:])
        | spread("sending_ms", sending[2:])
        | {"slower_percent": round(100 * slower, 2)}
    ]


def cache(options: Options) -> list[Row]:
    found = cache_bench.measure(options.device, 8192, options.out, 5, options.lmcache_python)
    return [
        {name: x if name == "what" else round(x, 2) for name, x in row._asdict().items() if x}
        for row in found
    ]


def link(options: Options) -> list[Row]:
    with shaped_link() as hosts:
        setup = Setup("cpu", 1024)
        with pair(Worker, setup, hosts) as (sender, receiver):
            times = measure(sender, receiver, 1024, "streamed", 5)
    row = spread("ms", (each.loaded_ms for each in times))
    nbytes = 1024 * setup.shape.token_bytes
    percent = 100 * 8 * nbytes / (row["ms"] / 1e3) / LINK_BITS_PER_S
    return [{"MiB": nbytes >> 20, **row, "percent_of_link": round(percent, 1)}]


def rate(options: Options) -> list[Row]:
    """One-chunk requests from `send` to loaded, in small and in large pools; then the idle cost."""
    rows = []
    for pages, busy in ((1000, False), (10_000, False), (1000, True)):
        setup = Setup("cpu", 256, SMALL, {"pd_buffer_size": pages * SMALL_CHUNK_BYTES})
        with pair(Worker, setup) as (sender, receiver):
            for side in (sender, receiver) if busy else ():
                side("keep_busy")
            count = 128 if busy else 5000
            rates = [
                _requests_per_s(sender, receiver, run, count) for run in range(3 if busy else 8)
            ]
            row = {
                "pages": pages,
                "busy": busy,
                "requests_per_s": round(statistics.median(rates[2:])),
            }
            row["slowest_run"] = round(min(rates[2:]))
            if not busy:
                receiver.begin("idle_percent", 5)
                row["idle_percent"] = round(max(sender("idle_percent", 5), receiver.result()), 2)
        rows.append(row)
    return rows


def length(options: Options) -> list[Row]:
    """The cost of a token in a short and in a long prompt, sent in steps."""
    rows = []
    setup = Setup("cpu", 120_000, SMALL, {"pd_buffer_size": 1000 * SMALL_CHUNK_BYTES})
    with pair(Worker, setup) as (sender, receiver):
        for tokens in (12_000, 120_000):
            times = measure(sender, receiver, tokens, "streamed", options.repeats, "send_in_steps")
            costs = (each.loaded_ms * 1e3 / tokens for each in times)
            rows.append({"tokens": tokens} | spread("us_a_token", costs))
    return rows


def vllm(options: Options) -> list[Row]:
    """Real servers beside NixlConnector: on loopback, and as root across the shaped link too."""
    script, arguments = "vllm_handoff.py", ["--repeats", max(3, options.repeats // 2)]
    found = {"loopback": run_script(script, arguments, options.vllm_python)}
    with shaped_link() if os.geteuid() == 0 else contextlib.nullcontext(()) as hosts:
        if hosts:
            near, far = hosts
            arguments += ["--prefiller-host", near.address, "--decoder-host", far.address]
            arguments += ["--decoder-netns", far.namespace]
            inside = ["ip", "netns", "exec", near.namespace, "env", "HF_HUB_OFFLINE=1"]
            inside.append("PDTRANSFER_PD_TRUSTED_NETWORK=1")  # the two hosts have only each other
            inside += ["UCX_TLS=tcp", "UCX_NET_DEVICES=all"]
            found["1 Gbit/s"] = run_script(script, arguments, options.vllm_python, inside)
            arguments.append("--compression")
            found["1 Gbit/s, bfloat16"] = run_script(script, arguments, options.vllm_python, inside)
    return [
        {"link": link, "what": row["name"]} | spread("ms", row["times_ms"])
        for link, result in found.items()
        for row in result["rows"]
    ]


@contextlib.contextmanager
def shaped_link(rate: str = "1gbit") -> Iterator[list[Host]]:
    with two_hosts() as hosts:
        for host in hosts:
            host.shape("tbf", "rate", rate, "burst", "256k", "latency", "50ms")
        yield hosts


def _handoff(options: Options, repeats: int, is_busy: bool) -> Iterator[Row]:
    sizes = _sizes(options)
    with pair(Worker, Setup(options.device, max(sizes))) as (sender, receiver):
        for tokens in () if is_busy else sizes:
            copy_ms = round(sender("copy_ms", tokens), 3)
            yield {"what": "plain copy", "tokens": tokens, "ms": copy_ms}
        for side in (sender, receiver) if is_busy else ():
            side("keep_busy")
        for tokens in sizes:
            for flow in ("streamed", "staged"):
                times = measure(sender, receiver, tokens, flow, repeats)
                yield {"what": f"pdtransfer, {flow}", "tokens": tokens} | _timed(times)
    for mode in ("sync", "async", "pdtransfer") if options.lmcache_python else ():
        yield from _lmcache(options, mode, sizes, repeats, is_busy)


def _requests_per_s(sender: ChildObject, receiver: ChildObject, run: int, count: int) -> float:
    for side in (sender, receiver):
        side("prepare_many", run, count, receiver("spec", "staged"))
    expected = sender("prepare", run, 256)
    receiver("prepare", run, 256)
    receiver.begin("load_many")
    began = sender("send_many", 64)
    ended = receiver.result()
    assert receiver("digest") == expected
    return count / (ended - began)


def _sizes(options: Options) -> list[int]:
    return [2048] if options.device == "cpu" else [512, 8192]


def _timed(times: list[Times]) -> Row:
    send, load, loaded = zip(*times, strict=True)
    return spread("ms", loaded) | spread("send_holds_ms", send) | spread("load_holds_ms", load)


def _lmcache(options: Options, mode: str, sizes: list[int], repeats: int, busy: bool) -> list[Row]:
    arguments = ["--device", options.device, "--backend", mode, "--repeats", repeats]
    arguments += ["--tokens", *sizes, *["--busy"] * busy]
    what = "LMCache over pdtransfer" if mode == "pdtransfer" else f"LMCache, {mode}"
    results = run_script("peers/lmcache_pd.py", arguments, options.lmcache_python)
    return [
        {"what": what, "tokens": int(tokens)}
        | spread("ms", times["loaded_ms"])
        | spread("send_holds_ms", times["held_ms"])
        for tokens, times in results["sizes"].items()
    ]


def run_script(name: str, arguments: list[Any], python: str, prefix: Sequence[str] = ()) -> Any:
    """Run a benchmark that needs its own environment, and return the JSON that it writes."""
    path = os.pathsep.join(filter(None, (str(HERE.parent), os.environ.get("PYTHONPATH"))))
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        command = [*prefix, python, HERE / name, *map(str, arguments), "--json", file.name]
        subprocess.run(command, check=True, timeout=1800, env=os.environ | {"PYTHONPATH": path})
        return json.loads(Path(file.name).read_text())
