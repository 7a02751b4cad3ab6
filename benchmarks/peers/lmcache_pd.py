"""Paged blocks in one process to paged blocks in another, through real LMCache engines.

    python benchmarks/peers/lmcache_pd.py --device cuda --backend sync --tokens 512 8192

The backend is one of LMCache's two, or pdtransfer in their place. Each time runs from the call of
`store`: until it returns (held), until the ProxyNotif is in (notified), and until the blocks are
filled (loaded). Needs LMCache; on a GPU, with its kernels.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import sys
from importlib import metadata, util
from pathlib import Path
from time import monotonic
from types import SimpleNamespace
from typing import Any

import torch
import zmq

# LMCache's Python may not have pdtransfer installed. These modules need only torch.
sys.path.append(str(Path(__file__).resolve().parents[2]))

from benchmarks.servers import HOST, free_port
from pdtransfer.bench import cache_peer
from pdtransfer.bench.cache_peer_script import BLOCK, CHUNK, TOKEN_BYTES, PagedCache
from pdtransfer.bench.pair import ChildObject, pair
from pdtransfer.bench.timing import WARM_UPS, BusyThread

ENVIRONMENT = cache_peer.ENVIRONMENT | {
    "LMCACHE_LOG_LEVEL": "ERROR",
    "NIXL_LOG_LEVEL": "ERROR",
    "UCX_NET_DEVICES": "lo",
}


class Side:
    """One engine and its paged cache. The receiver's side also plays the proxy."""

    def __init__(self, role: str, options: argparse.Namespace, ports: list[int]) -> None:
        most, self._ports = max(options.tokens), ports
        self._cache = PagedCache(2 * most // BLOCK, torch.device(options.device))
        if options.backend == "pdtransfer":
            from pdtransfer.integrations.lmcache import register

            register()
        bind = zmq.Socket.bind  # LMCache's async receiver would listen on every interface
        zmq.Socket.bind = lambda self, url: bind(self, url.replace("//*:", f"//{HOST}:"))
        settings = dict(
            local_cpu=False,
            enable_pd=True,
            transfer_channel="nixl",
            pd_role=role,
            pd_buffer_device=options.device,
            pd_buffer_size=2 * -(-most // CHUNK) * CHUNK * TOKEN_BYTES,
            pd_backend_mode="sync" if options.backend == "sync" else "async",
        )
        if role == "sender":
            settings.update(pd_proxy_host=HOST, pd_proxy_port=ports[2])
        else:
            settings.update(
                pd_peer_host=HOST, pd_peer_init_port=ports[:1], pd_peer_alloc_port=ports[1:2]
            )
            self._proxy = zmq.Context.instance().socket(zmq.PULL)
            self._proxy.bind(f"tcp://{HOST}:{ports[2]}")
        self._engine, self._busy = self._cache.engine(settings), BusyThread()
        if options.busy:
            self._busy.start()

    def prepare(self, tokens: list[int]) -> list[int]:
        """Take a prompt, and shuffled blocks for it. Returns their digest."""
        self._tokens = tokens
        self._blocks, self._where = self._cache.shuffled(len(tokens))
        return self.digest()

    def digest(self) -> list[int]:
        """For each layer, a sum in which every 8 bytes have an odd weight that is their own."""
        sums, weights = [], None
        for layer in self._cache.bits:
            words = layer[:, self._blocks].flatten()
            if weights is None:
                weights = 2 * torch.arange(len(words), device=words.device) + 1
            sums.append((words * weights).sum())
        return torch.stack(sums).tolist()

    def resume(self) -> None:
        self._busy.resume()

    def pause(self) -> None:
        self._busy.pause()

    def store(self, req_id: str) -> tuple[float, float]:
        """When `store` was called, and when it returned."""
        spec = SimpleNamespace(
            req_id=req_id,
            receiver_host=HOST,
            receiver_init_port=self._ports[:1],
            receiver_alloc_port=self._ports[1:2],
            is_last_prefill=True,
            total_chunks=-(-len(self._tokens) // CHUNK),
        )
        began = monotonic()
        self._engine.store(self._tokens, transfer_spec=spec, **self._where)
        return began, monotonic()

    def retrieve(self) -> tuple[float, float, bool]:
        """When the proxy was told, when the blocks were filled, and whether all of them were."""
        self._proxy.recv()
        notified_at = monotonic()
        loaded = self._engine.retrieve(self._tokens, **self._where)
        self._cache.wait_for_device()
        return notified_at, monotonic(), bool(loaded.all())


def measure_size(
    sender: ChildObject, receiver: ChildObject, count: int, repeats: int
) -> dict[str, Any]:
    size: dict[str, Any] = {"held_ms": [], "notified_ms": [], "loaded_ms": [], "wrong": 0}
    rng = random.Random(count)  # no prompt is used twice, so no chunk is ever skipped
    for repeat in range(-WARM_UPS, repeats):
        tokens = rng.choices(range(128_000), k=count)
        expected = sender("prepare", tokens)
        receiver("prepare", tokens)
        for side in (sender, receiver):
            side("resume")
        receiver.begin("retrieve")
        began, returned_at = sender("store", f"{count}-{repeat + WARM_UPS}")
        notified_at, loaded_at, is_whole = receiver.result()
        for side in (sender, receiver):
            side("pause")
        size["wrong"] += not is_whole or receiver("digest") != expected
        if repeat >= 0:
            ends = {"held_ms": returned_at, "notified_ms": notified_at, "loaded_ms": loaded_at}
            for name, end in ends.items():
                size[name].append((end - began) * 1e3)
    return size


def measure(options: argparse.Namespace) -> dict[int, Any]:
    with pair(Side, options, [free_port() for _ in range(3)]) as sides:
        try:
            counts = dict.fromkeys(options.tokens)
            return {count: measure_size(*sides, count, options.repeats) for count in counts}
        finally:
            for side in sides:
                side.kill()  # LMCache's own backends never finish closing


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
