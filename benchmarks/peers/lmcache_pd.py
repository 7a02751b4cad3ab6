"""Paged blocks in one process to paged blocks in another, through real LMCache engines.

    python benchmarks/peers/lmcache_pd.py --device cuda --backend sync --tokens 512 8192

The backend is one of LMCache's two, or pdtransfer in their place. Each time runs from the call of
`store`: until it returns (held), until the ProxyNotif is in (notified), and until the blocks are
filled (loaded). Needs LMCache; on a GPU, with its kernels.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import threading
import traceback
from importlib import metadata, util
from multiprocessing.connection import Connection, wait
from pathlib import Path
from time import monotonic
from types import SimpleNamespace
from typing import Any

import torch
import zmq

# LMCache's Python may not have pdtransfer installed. These two modules need only torch.
sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks.servers import HOST, free_port
from pdtransfer.bench.cache_peer_script import (
    BLOCK,
    CHUNK,
    DIM,
    HEADS,
    LAYERS,
    TOKEN_BYTES,
    HostConnector,
    lm,
)

CHUNK_BYTES = CHUNK * TOKEN_BYTES
WARM_UPS = 3
DEADLINE_S = 180
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # LMCache's keys come from Python's own hash
    "LMCACHE_TRACK_USAGE": "false",
    "DO_NOT_TRACK": "1",
    "LMCACHE_LOG_LEVEL": "ERROR",
    "NIXL_LOG_LEVEL": "ERROR",
    "UCX_NET_DEVICES": "lo",
}


class Side:
    """One engine and its paged cache."""

    def __init__(self, options: argparse.Namespace, **settings: Any) -> None:
        self.device, most = torch.device(options.device), max(options.tokens)
        shape = LAYERS, 2, 2 * most // BLOCK, BLOCK, HEADS, DIM
        bits = torch.empty(shape, dtype=torch.int16, device=self.device)
        bits.view(torch.int64).random_(-(1 << 63), None)
        self._bits, cache = bits, bits.view(torch.bfloat16)
        self.layers = list(cache)
        if options.backend == "pdtransfer":
            from pdtransfer.integrations.lmcache import register

            register()
        bind = zmq.Socket.bind  # LMCache's async receiver would listen on every interface
        zmq.Socket.bind = lambda self, url: bind(self, url.replace("//*:", f"//{HOST}:"))
        defaults = dict(
            chunk_size=CHUNK,
            local_cpu=False,
            enable_pd=True,
            transfer_channel="nixl",
            pd_buffer_device=options.device,
            pd_buffer_size=2 * -(-most // CHUNK) * CHUNK_BYTES,
            pd_backend_mode="sync" if options.backend == "sync" else "async",
        )
        config = lm("config").LMCacheEngineConfig.from_defaults(**defaults | settings)
        config.validate()
        facts = lm("metadata").LMCacheMetadata(
            "org/8b", 1, 1, 0, 0, torch.bfloat16, (LAYERS, 2, CHUNK, HEADS, DIM)
        )
        if options.device == "cuda":
            kernels = lm("gpu_connector.gpu_connectors").VLLMPagedMemGPUConnectorV2
            connector = kernels.from_metadata(facts, device=cache.device)
        else:
            connector = HostConnector(cache)
        self.engine = lm("cache_engine").LMCacheEngineBuilder.get_or_create(
            "benchmark", config, facts, connector, lambda *_: None, lambda *_: None
        )
        self.engine.post_init()
        self._busy = threading.Event()
        self._wants_busy = options.busy
        threading.Thread(target=self._spin, daemon=True).start()

    def choose(self, tokens: int) -> tuple[torch.Tensor, dict[str, Any]]:
        """Shuffled blocks, and the arguments that name them to the engine."""
        blocks = torch.randperm(self._bits.shape[2], device=self.device)[: tokens // BLOCK]
        slots = blocks.view(-1, 1) * BLOCK + torch.arange(BLOCK, device=self.device)
        return blocks, {"kvcaches": self.layers, "slot_mapping": slots.flatten()}

    def digest(self, blocks: torch.Tensor) -> list[int]:
        """For each layer, a sum in which every 8 bytes have an odd weight that is their own."""
        sums, weights = [], None
        for layer in self._bits:
            words = layer[:, blocks].view(torch.int64).flatten()
            if weights is None:
                weights = 2 * torch.arange(len(words), device=self.device) + 1
            sums.append((words * weights).sum())
        return torch.stack(sums).tolist()

    def finish(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def set_busy(self, busy: bool) -> None:
        """Only while the clock runs, or the checks would take minutes."""
        if busy and self._wants_busy:
            self._busy.set()
        else:
            self._busy.clear()

    def _spin(self) -> None:
        while self._busy.wait():
            while self._busy.is_set():
                pass


def take(pipe: Connection) -> Any:
    if not pipe.poll(DEADLINE_S):
        raise TimeoutError(f"the other process said nothing for {DEADLINE_S} s")
    return pipe.recv()


def rounds(options: argparse.Namespace) -> Any:
    """Both sides draw the same prompts. None is used twice, so no chunk is ever skipped."""
    rng = random.Random(0)
    for count in options.tokens:
        for repeat in range(-WARM_UPS, options.repeats):
            yield count, repeat >= 0, rng.choices(range(128_000), k=count)


def decode(options: argparse.Namespace, ports: list[int], peer: Connection) -> None:
    side = Side(
        options,
        pd_role="receiver",
        pd_peer_host=HOST,
        pd_peer_init_port=ports[:1],
        pd_peer_alloc_port=ports[1:2],
    )
    proxy = zmq.Context.instance().socket(zmq.PULL)
    proxy.rcvtimeo = DEADLINE_S * 1000
    proxy.bind(f"tcp://{HOST}:{ports[2]}")
    for count, _, tokens in rounds(options):
        blocks, where = side.choose(count)
        side.finish()
        take(peer)
        side.set_busy(True)
        peer.send("ready")
        proxy.recv()
        notified_at = monotonic()
        loaded = side.engine.retrieve(tokens, **where)
        side.finish()
        loaded_at = monotonic()
        side.set_busy(False)
        peer.send((notified_at, loaded_at, side.digest(blocks) if loaded.all() else None))
    take(peer)


def prefill(options: argparse.Namespace, ports: list[int], peer: Connection) -> dict[int, Any]:
    side = Side(options, pd_role="sender", pd_proxy_host=HOST, pd_proxy_port=ports[2])
    sizes = {
        count: {"held_ms": [], "notified_ms": [], "loaded_ms": [], "wrong": 0}
        for count in options.tokens
    }
    for number, (count, timed, tokens) in enumerate(rounds(options)):
        blocks, where = side.choose(count)
        expected = side.digest(blocks)
        spec = SimpleNamespace(
            req_id=str(number),
            receiver_host=HOST,
            receiver_init_port=ports[:1],
            receiver_alloc_port=ports[1:2],
            is_last_prefill=True,
            total_chunks=-(-count // CHUNK),
        )
        peer.send("ready")
        take(peer)
        side.set_busy(True)
        started_at = monotonic()
        side.engine.store(tokens, transfer_spec=spec, **where)
        returned_at = monotonic()
        notified_at, loaded_at, digest = take(peer)
        side.set_busy(False)
        sizes[count]["wrong"] += digest != expected
        if timed:
            ends = {"held_ms": returned_at, "notified_ms": notified_at, "loaded_ms": loaded_at}
            for name, end in ends.items():
                sizes[count][name].append((end - started_at) * 1e3)
    peer.send("done")
    return sizes


def run(role: Any, report: Connection, *arguments: Any) -> None:
    """The process is killed afterwards, since LMCache's own backends never finish closing."""
    try:
        report.send(role(*arguments))
    except Exception:
        report.send(RuntimeError(traceback.format_exc()))


def measure(options: argparse.Namespace) -> dict[int, Any]:
    context, ports = multiprocessing.get_context("spawn"), [free_port() for _ in range(3)]
    reports, processes = [], []
    try:
        for role, peer in zip((prefill, decode), context.Pipe(), strict=True):
            ours, theirs = context.Pipe()
            process = context.Process(target=run, args=(role, theirs, options, ports, peer))
            process.start()
            theirs.close()
            reports.append(ours)
            processes.append(process)
        # Each side's waits have deadlines, and a side that dies closes its pipe.
        while True:
            for report in wait(reports):
                if isinstance(result := report.recv(), Exception):
                    raise result
                if result is not None:
                    return result
                reports.remove(report)
    finally:
        for process in processes:
            process.kill()
            process.join(DEADLINE_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backend", choices=["sync", "async", "pdtransfer"], default="sync")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512], metavar="N")
    parser.add_argument("--repeats", type=int, default=9, metavar="N")
    parser.add_argument("--busy", action="store_true", help="a busy Python thread on both sides")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every time here")
    options = parser.parse_args()
    if options.repeats < 1 or any(count < 1 or count % BLOCK for count in options.tokens):
        parser.error(f"--repeats must be positive, and --tokens positive multiples of {BLOCK}")
    if util.find_spec("lmcache") is None:
        parser.error("LMCache is not installed")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU: use --device cpu")
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)

    sizes = measure(options)
    for count, size in sizes.items():
        medians = "  ".join(
            f"{name} {statistics.median(size[f'{name}_ms']):8.2f}"
            for name in ("held", "notified", "loaded")
        )
        print(f"{options.backend:10} {count:6} tokens  median ms: {medians}  wrong {size['wrong']}")
    if options.json:
        facts = {name: getattr(options, name) for name in ("backend", "device", "busy")}
        report = {**facts, "lmcache": metadata.version("lmcache"), "sizes": sizes}
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if any(size["wrong"] for size in sizes.values()):
        sys.exit("some requests were loaded in part, or with wrong bytes")


if __name__ == "__main__":
    main()
