"""LMCache's connector in real vLLM on a GPU: over our back end, and over its own.

    PYTHONPATH=. python benchmarks/vllm_lmcache.py --json FILE

Each pair has the settings of examples/, and stands behind our proxy. For its own back end,
LMCache's kernels must be built for the engines' torch, or it falls back on slow copies. It also
gets the aid of lmcache_connector.py.

answers   A pair's tokens and logprobs, beside those of an engine with no connector. That one is
          asked twice, so that it too computes only the last token before it answers.
idle      What a pair adds to that engine's first two tokens, as in vllm_first_token.py.

The decoder's counter must show that each prompt was loaded.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import sys
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import plot
import yaml
from figures import Row
from servers import HOST, free_port
from turns import Timing, Turns, timed
from vllm_rig import (
    PLAIN,
    Api,
    Engine,
    new_prompt,
    new_shape_parser,
    run_and_plot,
    wait_until_it_transfers,
)

EXAMPLES = Path(__file__).parent.parent / "examples"
OVER_OURS = "pdtransfer"
# Each of LMCache's own back ends has its pd_backend_mode here.
STOCK = {"LMCache, async": "async", "LMCache, sync": "sync"}
FLAGS = "--max-num-seqs 8 --gpu-memory-utilization 0.02 --kv-cache-memory-bytes 1342177280"
_POOL_BYTES = 2 << 30  # LMCache's own back ends drop the chunks that do not fit.
_ANSWER_TOKENS = 16
_LOGPROBS = 20


class Pair:
    def __init__(self, args: argparse.Namespace, stack: contextlib.ExitStack, name: str) -> None:
        self.name = name
        self._args = args
        self._stack = stack
        self._report_port = free_port()
        ports = {"pd_peer_init_port": [free_port()], "pd_peer_alloc_port": [free_port()]}
        self.prefiller = self._start("prefiller", "kv_producer", pd_proxy_port=self._report_port)
        self.decoder = self._start("decoder", "kv_consumer", **ports)

    def start_proxy(self) -> None:
        """Call it once. It waits until all is up."""
        self.prefiller.wait_until_ready()
        self.decoder.wait_until_ready()
        port = free_port()
        command = [sys.executable, "-m", "pdtransfer", "proxy", "--port", str(port)]
        command += ["--proxy-port", str(self._report_port), "--min-prefill-tokens", "0"]
        command += ["--canary-tolerance", "inf"]  # A pair that answers wrongly is timed too.
        command += ["--prefiller", self.prefiller.url]
        command += ["--decoder", f"{self.decoder.url}?config={self._file('decoder.yaml')}"]
        self.proxy = Api(command, HOST, port, self._file("proxy.log"))
        self._stack.callback(self.proxy.close)
        self.proxy.wait_until_ready()
        wait_until_it_transfers(self.proxy, self.decoder, min(self._args.tokens))

    def _start(self, side: str, role: str, **ports: object) -> Engine:
        settings = yaml.safe_load((EXAMPLES / f"{side}.yaml").read_text()) | ports
        settings |= {"pd_buffer_device": self._args.device, "local_cpu": False}
        settings["pd_buffer_size"] = _POOL_BYTES
        module = "lmcache.integration.vllm.lmcache_connector_v1"
        if self.name in STOCK:
            settings["pd_backend_mode"] = STOCK[self.name]
            module = "benchmarks.lmcache_connector"
        self._file(f"{side}.yaml").write_text(json.dumps(settings))
        transfer = {
            "kv_connector": "LMCacheConnectorV1Dynamic",
            "kv_connector_module_path": module,
            "kv_role": role,
            "kv_connector_extra_config": {"discard_partial_chunks": False},
        }
        variables = {
            "PDTRANSFER_LMCACHE": "0" if self.name in STOCK else "1",
            "PYTHONHASHSEED": "0",
            "LMCACHE_CONFIG_FILE": str(self._file(f"{side}.yaml")),
        }
        log = self._file(f"{side}.log")
        engine = Engine(self._args, max(self._args.tokens), transfer, log, variables=variables)
        self._stack.callback(engine.close)
        return engine

    def _file(self, name: str) -> Path:
        return self._args.logs.resolve() / f"{STOCK.get(self.name, self.name)}-{name}"


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[Row]:
    plain = Engine(args, max(args.tokens), None, args.logs / f"{PLAIN}.log")
    stack.callback(plain.close)
    names = [OVER_OURS, *(name for name, mode in STOCK.items() if mode in args.beside)]
    pairs = [Pair(args, stack, name) for name in names]
    plain.wait_until_ready()
    for pair in pairs:
        pair.start_proxy()
        for tokens in args.tokens:
            yield _answers(args, plain, pair, tokens)
    for tokens in args.tokens:
        yield from _idle(args, plain, pairs, tokens)


def _answers(args: argparse.Namespace, plain: Engine, pair: Pair, tokens: int) -> Row:
    """A prompt has one token more, so that a hit in vLLM's prefix cache leaves just that one."""
    identical = 0
    for _ in range(args.prompts):
        prompt = new_prompt(tokens + 1)
        plain.complete(prompt)
        with pair.decoder.loading(tokens):
            identical += _answer(pair.proxy, prompt) == _answer(plain, prompt)
    row = {"table": "answers", "name": pair.name, "flow": "proxy", "tokens": tokens + 1}
    return row | {"prompts": args.prompts, "identical": identical}


def _answer(server: Api, prompt: list[int]) -> Any:
    reply = server.post(prompt, None, stream=False, tokens=_ANSWER_TOKENS, logprobs=_LOGPROBS)
    logprobs = reply.json()["choices"][0]["logprobs"]
    return logprobs["tokens"], logprobs["top_logprobs"]


def _idle(args: argparse.Namespace, plain: Engine, pairs: list[Pair], tokens: int) -> Iterator[Row]:
    def ask_alone() -> dict[Hashable, Timing]:
        return {PLAIN: timed(plain.two_tokens, new_prompt(tokens))}

    def ask(pair: Pair) -> dict[Hashable, Timing]:
        with pair.decoder.loading(tokens - 1):
            return {pair.name: timed(pair.proxy.two_tokens, new_prompt(tokens))}

    turns = Turns(args, tokens, baselines={pair.name: PLAIN for pair in pairs})
    turns.take([ask_alone, *(functools.partial(ask, pair) for pair in pairs)])
    row = {"table": "idle", "name": PLAIN, "flow": "one engine", "tokens": tokens}
    yield row | turns.figures(PLAIN)
    for pair in pairs:
        yield row | {"name": pair.name, "flow": "proxy"} | turns.figures(pair.name)


def parse_arguments() -> argparse.Namespace:
    parser = new_shape_parser(__doc__)
    parser.set_defaults(shape="deep", has_weights=True, vllm_flags=FLAGS)
    add = parser.add_argument
    add("--tokens", type=int, nargs="+", default=[512, 2048, 8192])
    add("--prompts", type=int, default=5, help="of each length, whose answers are compared")
    add("--seconds", type=float, nargs="+", default=[15], help="each length's budget for turns")
    add("--beside", nargs="*", choices=STOCK.values(), default=["async"], help="pd_backend_modes")
    add("--device", default="cuda", help="pd_buffer_device")
    return parser.parse_args()


if __name__ == "__main__":
    run_and_plot(parse_arguments(), measure, plot.draw_first_tokens)
