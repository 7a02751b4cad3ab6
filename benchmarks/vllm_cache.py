"""On real vLLM, the time to a long prompt's first token: cold, from RAM and from SSD.

    .venv-vllm/bin/python benchmarks/vllm_cache.py [--json FILE]

Two engines share one cache server. Their prefix caches are off, so only ours can spare a prefill.
Before an SSD row the server is restarted, which empties its RAM. With PD, the clock runs from
asking both engines, in the streamed flow, to the decoder's token. Counters check each row's tier.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from figures import Row, spread
from servers import HOST, Server, free_port
from vllm_rig import OURS, Engine, new_parser, new_prompt, run, streamed_params

CHUNK = 256
HITS = "pdtransfer_cache_hit_chunks_total"
LOADED = "pdtransfer_cache_loaded_tokens_total"


class Site:
    def __init__(self, args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.folder)))
        address, port = f"{HOST}:{free_port()}", free_port()
        command = [sys.executable, "-m", "pdtransfer", "cache", "serve", "--address", address]
        command += ["--ram", args.size, "--disk", str(folder / "store"), "--disk-size", args.size]
        command += ["--metrics-port", str(port)]
        self.cache = Server(command, HOST, port, folder / "cache.log")
        stack.callback(self.cache.close)
        engines = []
        for role in ("kv_producer", "kv_consumer"):
            transfer = {
                "kv_connector": OURS,
                "kv_role": role,
                "kv_connector_extra_config": {
                    "pd_cache_address": address,
                    "chunk_size": CHUNK,
                    # Less than the prompts: a chunk that is still in the pool is not sent again.
                    "pd_buffer_size": args.pool,
                },
            }
            log, flags = folder / f"{role}.log", ["--no-enable-prefix-caching"]
            engines.append(Engine(args, args.tokens, transfer, log, flags=flags))
            stack.callback(engines[-1].close)
        self.prefiller, self.decoder = engines
        for process in (self.cache, *engines):
            process.wait_until_ready()
        self._ports, self._short = self.decoder.ports(), new_prompt(CHUNK + 1)

    def plain(self, prompt: list[int]) -> Any:
        return self.prefiller.complete(prompt)

    def pd(self, prompt: list[int]) -> Any:
        sending, waiting = streamed_params(self._ports)
        with ThreadPoolExecutor(1) as pool:
            prefill = pool.submit(self.prefiller.complete, prompt, sending)
            answer = self.decoder.complete(prompt, waiting)
            prefill.result()
        return answer

    def warm_up(self) -> None:
        """Until the prefiller has found the server, and loads from it."""
        before = self.prefiller.metric(LOADED)
        self.prefiller.wait(
            lambda: self.pd(self._short) and self.prefiller.metric(LOADED) > before, "cache hit"
        )

    def settle(self) -> None:
        busy = [f"pdtransfer_cache_{state}_chunks" for state in ("filling", "unwritten", "pinned")]
        self.cache.wait(lambda: not any(map(self.cache.metric, busy)), "end to its writes")

    def empty_ram(self) -> None:
        self.settle()
        self.cache.close()
        self.cache.start()
        self.cache.wait_until_ready()
        self.warm_up()


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[Row]:
    site = Site(args, stack)
    site.warm_up()
    for name, flow in (("plain", site.plain), ("PD", site.pd)):
        prompts = [new_prompt(args.tokens) for _ in range(args.repeats)]
        answers, cold_ms = [], 0.0
        for tier in ("cold", "ram", "disk"):
            if tier == "disk":
                site.empty_ram()
            label, times = f'tier="{tier}"', []
            hits = site.cache.metric(HITS, label)
            failures = site.prefiller.metric("pdtransfer_cache_failed_loads_total")
            for prompt in prompts:
                site.settle()
                began = time.perf_counter()
                answers.append(flow(prompt)["choices"][0]["text"])
                times.append((time.perf_counter() - began) * 1e3)
            site.settle()
            expected = 0 if tier == "cold" else (args.tokens - 1) // CHUNK * args.repeats
            if site.cache.metric(HITS, label) - hits != expected:
                raise SystemExit(f"{name}: not all chunks came from {tier}; raise --size")
            if site.prefiller.metric("pdtransfer_cache_failed_loads_total") != failures:
                raise SystemExit(f"{name}: a load from {tier} failed")
            figures = spread("ms", times)
            cold_ms = cold_ms or figures["ms"]
            yield {
                "name": name,
                "from": {"ram": "RAM", "disk": "SSD"}.get(tier, tier),
                "tokens": args.tokens,
                **figures,
                "speed_up": round(cold_ms / figures["ms"], 1),
                "same_token": answers[-args.repeats :] == answers[: args.repeats],
                "times_ms": times,
            }


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument(
        "--tokens", type=int, default=3088, help="those after the last whole chunk are computed"
    )
    parser.add_argument("--repeats", type=int, default=3, help="prompts in each row")
    parser.add_argument("--size", default="2GiB", help="of each tier")
    parser.add_argument("--pool", default="128MiB", help="pd_buffer_size")
    parser.add_argument("--folder", help="on the SSD (default: the temporary folder)")
    return parser.parse_args()


if __name__ == "__main__":
    run(parse_arguments(), measure)
