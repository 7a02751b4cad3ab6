"""On real vLLM on a GPU, what disaggregation adds to one engine's first token.

    PYTHONPATH=. python benchmarks/vllm_first_token.py [--shape 8b] [--beside push FOLDER]

Each contender has a prefiller and a decoder, and all share the GPU. They take turns request by
request, so that the GPU's drift falls on all alike. The clock runs from the first request to the
first streamed token. vLLM's counters must show that the decoder took every prompt.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from figures import Row, spread
from servers import HOST, free_port
from vllm_rig import (
    OURS,
    TRANSFERRED,
    Api,
    Engine,
    Params,
    new_parser,
    new_prompt,
    run,
    streamed_params,
)

from tests.gpu.models import SHAPES, make_model

WARM_UPS = 3
REST_S = 0.02  # after each request, for its engines to go idle
ALONE = "one engine"
PUSH = "NixlPushConnector"

Flow = Callable[[list[int]], float]  # returns when the first token came


class Pair:
    def __init__(
        self, args: argparse.Namespace, stack: contextlib.ExitStack, name: str, logs: Path
    ) -> None:
        """`name` is "today", "push", or the folder of another pdtransfer."""
        self._stack, self._logs, self._id = stack, logs, uuid.uuid4().hex
        self._cwd = None if name in ("today", "push") else Path(name).resolve()
        self.name = {"today": "pdtransfer", "push": PUSH}.get(name, f"pdtransfer {Path(name).name}")
        self._pool = stack.enter_context(ThreadPoolExecutor(1))
        self.prefiller, self.decoder = (self._start(args, x) for x in ("producer", "consumer"))

    def _start(self, args: argparse.Namespace, side: str) -> Engine:
        transfer = {"kv_connector": PUSH, "kv_role": f"kv_{side}", "engine_id": side + self._id}
        if self.name != PUSH:
            transfer |= {"kv_connector": OURS, "kv_connector_extra_config": {"pd_secret": self._id}}
        log = self._logs / f"{self.name}-{side}.log"
        engine = Engine(args, max(args.tokens), transfer, log, cwd=self._cwd)
        self._stack.callback(engine.close)
        return engine

    def flows(self) -> dict[str, Flow]:
        self.prefiller.wait_until_ready()
        self.decoder.wait_until_ready()
        if self.name == PUSH:
            return {"pushed": self._pushed}
        self._ports = self.decoder.ports()
        return {"streamed": self._streamed, "proxy": self._proxy().first_token, "held": self._held}

    def _proxy(self) -> Api:
        port, log = free_port(), self._logs / f"{self.name}-proxy.log"
        command = [sys.executable, "-m", "pdtransfer", "proxy", "--port", str(port)]
        command += ["--prefiller", self.prefiller.url, "--decoder", self.decoder.url]
        proxy = Api(command, HOST, port, log, {"PDTRANSFER_PD_SECRET": self._id}, self._cwd)
        self._stack.callback(proxy.close)
        proxy.wait_until_ready()

        def transfers() -> bool:
            before = self.decoder.metric(TRANSFERRED)
            proxy.first_token(new_prompt(300))
            return self.decoder.metric(TRANSFERRED) >= before + 299

        proxy.wait(transfers, "transfer")
        return proxy

    def _streamed(self, prompt: list[int]) -> float:
        return self._at_once(prompt, uuid.uuid4().hex, *streamed_params(self._ports))

    def _pushed(self, prompt: list[int]) -> float:
        name = uuid.uuid4().hex
        waiting = {"do_remote_prefill": True, "remote_request_id": name, "tp_size": 1}
        waiting |= {"remote_engine_id": f"producer{self._id}", "remote_host": HOST}
        waiting |= {"remote_port": self.prefiller.nixl_port}
        sending = {"do_remote_decode": True, "do_remote_prefill": False}
        return self._at_once(prompt, name, sending, waiting)

    def _held(self, prompt: list[int]) -> float:
        reply = self.prefiller.complete(prompt, {"do_remote_decode": True})
        return self.decoder.first_token(prompt, reply["kv_transfer_params"])

    def _at_once(self, prompt: list[int], name: str, sending: Params, waiting: Params) -> float:
        first = self._pool.submit(self.decoder.first_token, prompt, waiting, name)
        self.prefiller.complete(prompt, sending, name)
        return first.result()


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[Row]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    if args.shape:
        args.model = str(make_model(folder / args.shape, args.shape, has_weights=False))
        args.vllm_flags += " --load-format dummy"
    pairs = [Pair(args, stack, name, args.logs or folder) for name in ("today", *args.beside)]
    flows = {(pair, name): flow for pair in pairs for name, flow in pair.flows().items()}
    flows = {(pairs[0], ALONE): pairs[0].prefiller.first_token, **flows}
    for tokens in args.tokens:
        times = defaultdict(list)
        before = [pair.decoder.metric(TRANSFERRED) for pair in pairs]
        repeats = WARM_UPS + max(5, args.repeats * 2048 // max(tokens, 2048))
        for turn in range(repeats):
            for key, flow in list(flows.items())[:: 1 if turn % 2 else -1]:
                prompt, began = new_prompt(tokens), time.perf_counter()
                times[key].append((flow(prompt) - began) * 1e3)
                time.sleep(REST_S)
        for pair, earlier in zip(pairs, before, strict=True):
            due = repeats * (tokens - 1) * sum(x is pair and y != ALONE for x, y in flows)
            if (moved := pair.decoder.metric(TRANSFERRED) - earlier) < due:
                raise SystemExit(f"{pair.name}: {moved:.0f} of {due} tokens were transferred")
        alone = statistics.median(times[pairs[0], ALONE][WARM_UPS:])
        for pair, name in flows:
            timed = times[pair, name][WARM_UPS:]
            row = {"name": pair.name, "flow": name, "tokens": tokens, **spread("ms", timed)}
            yield row | {"added_ms": round(row["ms"] - alone, 1), "times_ms": timed}


def parse_arguments() -> argparse.Namespace:
    flags = "--max-num-seqs 64 --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 1610612736"
    parser = new_parser(__doc__, flags)
    parser.add_argument("--shape", choices=SHAPES, help="in place of --model: dummy weights")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 2048, 8192])
    parser.add_argument("--repeats", type=int, default=40, help="fewer above 2,048 tokens")
    parser.add_argument(
        "--beside",
        nargs="*",
        default=["push"],
        help="push, for vLLM's NixlPushConnector, or a folder that has another pdtransfer",
    )
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep the servers' logs there")
    return parser.parse_args()


if __name__ == "__main__":
    run(parse_arguments(), measure)
