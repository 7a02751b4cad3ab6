"""On real vLLM, the time from a prefill's end to the decoder's first token, beside NixlConnector.

    .venv-vllm/bin/python benchmarks/vllm_handoff.py [--json FILE]

One prefiller and one decoder are started for each connector, and each pair runs alone. The clock
starts when the prefiller's reply arrives here, and stops at the decoder's first streamed token.
The last row transfers nothing: it is the decoder's time for a prompt that its prefix cache holds.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import random
import signal
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests
from servers import HOST, Server, add_vllm_arguments, free_port, vllm_command

REQUEST_S = 600
WARM_UPS = 2
OURS, NIXL = "PDTransferConnector", "NixlConnector"


class Engine(Server):
    def __init__(self, args: argparse.Namespace, connector: str, side: str, logs: Path) -> None:
        host, namespace = getattr(args, f"{side}_host"), getattr(args, f"{side}_netns")
        self.session, port = requests.Session(), free_port()
        transfer: dict[str, Any] = {
            "kv_connector": connector,
            "kv_role": "kv_producer" if side == "prefiller" else "kv_consumer",
        }
        if connector == OURS:
            transfer["kv_connector_extra_config"] = {"pd_peer_host": host}
        command = ["ip", "netns", "exec", namespace] if namespace else []
        command += vllm_command(args, host, port, max(args.tokens), transfer)
        environment = {
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "86400",  # connections outlast a pair's pause
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        super().__init__(command, host, port, logs / f"{connector}-{side}.log", environment)

    def prefill(self, prompt: list[int], params: dict[str, Any] | None) -> tuple[float, Any]:
        """When the reply came, and its kv_transfer_params."""
        reply = self._post(prompt, params, stream=False).json()
        return time.perf_counter(), reply.get("kv_transfer_params")

    def first_token(self, prompt: list[int], params: dict[str, Any] | None) -> float:
        with self._post(prompt, params, stream=True) as response:
            events = (line for line in response.iter_lines(None) if line.startswith(b"data:"))
            first, at = next(events), time.perf_counter()
            list(events)
        if b'"choices"' not in first:
            raise SystemExit(f"{self.log.stem} answered {first!r}")
        return at

    def transferred_tokens(self) -> float:
        return self.metric("vllm:external_prefix_cache_hits_total")

    def _post(self, prompt: list[int], params: Any, stream: bool) -> requests.Response:
        body = {"model": "m", "prompt": prompt, "max_tokens": 1, "temperature": 0, "stream": stream}
        response = self.session.post(
            f"{self.url}/v1/completions",
            json=body | {"kv_transfer_params": params},
            stream=stream,
            timeout=REQUEST_S,
        )
        response.raise_for_status()
        return response


Pair = tuple[Engine, Engine]


def held(pair: Pair, prompt: list[int]) -> float:
    ended, params = pair[0].prefill(prompt, {"do_remote_decode": True})
    return pair[1].first_token(prompt, params) - ended


def streamed(pair: Pair, prompt: list[int]) -> float:
    req_id = uuid.uuid4().hex
    ports = pair[1].prefill([1], {"pd_describe": True})[1]["pd_engine"]
    spec = {"req_id": req_id, "flow": "streamed", **ports}
    with ThreadPoolExecutor(1) as pool:
        waiting = {"do_remote_prefill": True, "pd_req_id": req_id}
        first = pool.submit(pair[1].first_token, prompt, waiting)
        ended, _ = pair[0].prefill(prompt, {"disagg_spec": spec})
        return first.result() - ended


def cached(pair: Pair, prompt: list[int]) -> float:
    ended, _ = pair[1].prefill(prompt, None)
    return pair[1].first_token(prompt, None) - ended


ROWS: list[tuple[str, str, Callable[[Pair, list[int]], float]]] = [
    ("pdtransfer, streamed", OURS, streamed),
    ("pdtransfer, held", OURS, held),
    ("NixlConnector", NIXL, held),
    ("no transfer (prefix cache)", OURS, cached),
]


@contextlib.contextmanager
def running(pair: Pair) -> Iterator[None]:
    """Engines are stopped between their turns, since an idle NixlConnector spins on a core."""
    for engine in pair:
        engine.signal(signal.SIGCONT)
    yield
    for engine in pair:
        engine.signal(signal.SIGSTOP)


def measure(pairs: dict[str, Pair], args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for tokens in args.tokens:
        for name, connector, flow in ROWS:
            pair, times = pairs[connector], []
            with running(pair):
                before = pair[1].transferred_tokens()
                for _ in range(WARM_UPS + args.repeats):
                    # A prompt of k blocks and one token leaves each decoder one token to compute.
                    prompt = [rng.randrange(100, 20_000) for _ in range(tokens + 1)]
                    times.append(flow(pair, prompt) * 1e3)
                moved = pair[1].transferred_tokens() - before
            if flow is not cached and moved < tokens * len(times):
                raise SystemExit(f"{name}: only {moved:.0f} tokens were transferred")
            times = sorted(times[WARM_UPS:])
            yield {
                "name": name,
                "tokens": tokens,
                "median_ms": statistics.median(times),
                "p99_ms": times[math.ceil(0.99 * len(times)) - 1],
                "times_ms": times,
            }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_vllm_arguments(parser)
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[1024], help="multiples of the block size"
    )
    parser.add_argument("--repeats", type=int, default=20)
    for side in ("prefiller", "decoder"):
        parser.add_argument(f"--{side}-host", default=HOST, help="reachable from here")
        parser.add_argument(f"--{side}-netns", help="a network namespace to run it in")
    parser.add_argument("--json", type=Path, metavar="FILE")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    pairs, rows = {}, []
    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for connector in (OURS, NIXL):
            prefiller = Engine(args, connector, "prefiller", logs)
            stack.callback(prefiller.close)
            decoder = Engine(args, connector, "decoder", logs)
            stack.callback(decoder.close)
            pairs[connector] = prefiller, decoder
            with running(pairs[connector]):
                prefiller.wait_until_ready()
                decoder.wait_until_ready()
        print("| | Tokens | Median, ms | 99th percentile, ms |\n|---|--:|--:|--:|")
        for row in measure(pairs, args):
            rows.append(row)
            print(
                "| {name} | {tokens} | {median_ms:.1f} | {p99_ms:.1f} |".format(**row), flush=True
            )
    if args.json:
        settings = {name: value for name, value in vars(args).items() if name != "json"}
        args.json.write_text(json.dumps({"settings": settings, "rows": rows}, indent=2))


if __name__ == "__main__":
    main()
