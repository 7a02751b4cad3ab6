"""On real vLLM, the time to a long prompt's first token: cold, from RAM and from SSD.

    .venv-vllm/bin/python benchmarks/vllm_cache.py [--json FILE]

Two engines share one cache server. Their prefix caches are off, so only ours can spare a prefill.
Before an SSD row the server is restarted, which empties its RAM. With PD, the clock runs from
asking both engines, in the streamed flow, to the decoder's token. Counters check each row's tier.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import signal
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests
from servers import HOST, WAIT_S, Server, add_vllm_arguments, free_port, vllm_command

CHUNK = 256
HITS = "pdtransfer_cache_hit_chunks_total"
LOADED = "pdtransfer_cache_loaded_tokens_total"


class Engine(Server):
    def complete(self, prompt: list[int], params: dict[str, Any] | None = None) -> Any:
        body = {"model": "m", "prompt": prompt, "max_tokens": 1, "temperature": 0}
        url, body["kv_transfer_params"] = f"{self.url}/v1/completions", params
        response = requests.post(url, json=body, timeout=WAIT_S)
        if not response.ok:
            raise SystemExit(f"{self.log.stem} answered {response.status_code}: {response.text}")
        return response.json()


class Site:
    def __init__(self, args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.folder)))
        self._random = random.Random(0)
        address, port = f"{HOST}:{free_port()}", free_port()
        command = [sys.executable, "-m", "pdtransfer", "cache", "serve", "--address", address]
        command += ["--ram", args.size, "--disk", str(folder / "store"), "--disk-size", args.size]
        command += ["--metrics-port", str(port)]
        self.cache = Server(command, HOST, port, folder / "cache.log")
        stack.callback(self.cache.close)
        engines = []
        for role in ("kv_producer", "kv_consumer"):
            transfer = {
                "kv_connector": "PDTransferConnector",
                "kv_role": role,
                "kv_connector_extra_config": {
                    "pd_cache_address": address,
                    "chunk_size": CHUNK,
                    # Less than the prompts: a chunk that is still in the pool is not sent again.
                    "pd_buffer_size": args.pool,
                },
            }
            port = free_port()
            command = vllm_command(args, HOST, port, args.tokens, transfer)
            command += ["--no-enable-prefix-caching"]
            engines.append(Engine(command, HOST, port, folder / f"{role}.log"))
            stack.callback(engines[-1].close)
        self.prefiller, self.decoder = engines
        for process in (self.cache, *engines):
            process.wait_until_ready()
        reply = self.decoder.complete([1], {"pd_describe": True})
        self._ports, self._short = reply["kv_transfer_params"]["pd_engine"], self.prompt(CHUNK + 1)

    def prompt(self, tokens: int) -> list[int]:
        return [self._random.randrange(100, 20_000) for _ in range(tokens)]

    def plain(self, prompt: list[int]) -> Any:
        return self.prefiller.complete(prompt)

    def pd(self, prompt: list[int]) -> Any:
        req_id = uuid.uuid4().hex
        spec = {"req_id": req_id, "flow": "streamed", **self._ports}
        with ThreadPoolExecutor(1) as pool:
            prefill = pool.submit(self.prefiller.complete, prompt, {"disagg_spec": spec})
            answer = self.decoder.complete(prompt, {"do_remote_prefill": True, "pd_req_id": req_id})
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


def measure(site: Site, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    site.warm_up()
    for name, flow in (("plain", site.plain), ("PD", site.pd)):
        prompts = [site.prompt(args.tokens) for _ in range(args.repeats)]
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
            median_ms = statistics.median(times)
            cold_ms = cold_ms or median_ms
            yield {
                "name": name,
                "from": {"ram": "RAM", "disk": "SSD"}.get(tier, tier),
                "tokens": args.tokens,
                "median_ms": median_ms,
                "speed_up": cold_ms / median_ms,
                "same_token": answers[-args.repeats :] == answers[: args.repeats],
                "times_ms": times,
            }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_vllm_arguments(parser)
    parser.add_argument(
        "--tokens", type=int, default=3088, help="those after the last whole chunk are computed"
    )
    parser.add_argument("--repeats", type=int, default=3, help="prompts in each row")
    parser.add_argument("--size", default="2GiB", help="of each tier")
    parser.add_argument("--pool", default="128MiB", help="pd_buffer_size")
    parser.add_argument("--folder", help="on the SSD (default: the temporary folder)")
    parser.add_argument("--json", type=Path, metavar="FILE")
    return parser.parse_args()


def main() -> None:
    args, rows = parse_arguments(), []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.ExitStack() as stack:
        site = Site(args, stack)
        print("| | From | Tokens | Median, ms | Times sooner | Same token |")
        print("|---|---|--:|--:|--:|---|")
        line = "| {name} | {from} | {tokens} | {median_ms:.0f} | {speed_up:.1f} | {same_token} |"
        for row in measure(site, args):
            rows.append(row)
            print(line.format(**row), flush=True)
    if args.json:
        settings = {name: value for name, value in vars(args).items() if name != "json"}
        args.json.write_text(json.dumps({"settings": settings, "rows": rows}, indent=2))


if __name__ == "__main__":
    main()
