"""A prefiller and a decoder on real vLLM, and the ways in which a request goes through them."""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

from servers import HOST, free_port
from vllm_rig import (
    AIDED,
    MARKED,
    OURS,
    Api,
    Engine,
    Params,
    Served,
    streamed_params,
    wait_until_it_transfers,
)

PUSH = "NixlPushConnector"
Flow = Callable[[list[int]], Served]


def held(prefiller: Engine, decoder: Engine, prompt: list[int]) -> Served:
    reply = prefiller.complete(prompt, {"do_remote_decode": True})
    prefilled = time.perf_counter()
    return decoder.two_tokens(prompt, reply["kv_transfer_params"])._replace(prefilled=prefilled)


def at_once(
    pool: Executor,
    prefiller: Engine,
    decoder: Engine,
    prompt: list[int],
    name: str,
    sending: Params,
    waiting: Params,
) -> Served:
    """Ask both engines, the decoder from a thread of `pool`. `name` is the request's id."""
    served = pool.submit(decoder.two_tokens, prompt, waiting, name)
    prefiller.complete(prompt, sending, name)
    prefilled = time.perf_counter()
    return served.result()._replace(prefilled=prefilled)


class Pair:
    def __init__(
        self,
        args: argparse.Namespace,
        stack: contextlib.ExitStack,
        name: str,
        is_marked: bool = False,
    ) -> None:
        """`name` is "today", "push", or the folder of another pdtransfer. If it `is_marked`, its
        processes note the time of each event, as marks.py describes."""
        self._stack, self._logs, self._id = stack, args.logs, uuid.uuid4().hex
        self._is_marked = is_marked
        self._cwd = None if name in ("today", "push") else Path(name).resolve()
        self.name = {"today": "pdtransfer", "push": PUSH}.get(name, f"pdtransfer {Path(name).name}")
        pool = stack.enter_context(ThreadPoolExecutor(1))
        self.prefiller, self.decoder = (self._start(args, x) for x in ("producer", "consumer"))
        self._at_once = functools.partial(at_once, pool, self.prefiller, self.decoder)

    def _start(self, args: argparse.Namespace, side: str) -> Engine:
        transfer = {"kv_connector": PUSH, "kv_role": f"kv_{side}", "engine_id": side + self._id}
        if self.name == PUSH:
            transfer |= AIDED
        else:
            settings = {"pd_secret": self._id}
            settings |= {"pd_buffer_size": args.pool} if args.pool else {}
            transfer |= {"kv_connector": OURS, "kv_connector_extra_config": settings}
        if self._is_marked:
            transfer |= MARKED
        log = self._logs / f"{self.name}-{side}.log"
        engine = Engine(args, max(args.tokens), transfer, log, cwd=self._cwd)
        self._stack.callback(engine.close)
        return engine

    def flows(self) -> dict[str, Flow]:
        """Call it once. It waits until all is up."""
        self.prefiller.wait_until_ready()
        self.decoder.wait_until_ready()
        if self.name == PUSH:
            return {"pushed": self._pushed}
        self._ports, proxy = self.decoder.ports(), self._proxy()
        return {
            "streamed": self._streamed,
            "proxy": proxy.two_tokens,
            "held": functools.partial(held, self.prefiller, self.decoder),
        }

    def order_blocks(self) -> None:
        """Give the next request a new engine's blocks. Only NIXL's times swing with their order."""
        if self.name == PUSH:
            for engine in (self.prefiller, self.decoder):
                engine.complete([1], {"order_blocks": True})

    def _proxy(self) -> Api:
        port, log = free_port(), self._logs / f"{self.name}-proxy.log"
        program = "benchmarks.marks" if self._is_marked else "pdtransfer"
        command = [sys.executable, "-m", program, "proxy", "--port", str(port)]
        command += ["--min-prefill-tokens", "0"]  # A short prompt might skip the transfer.
        command += ["--prefiller", self.prefiller.url, "--decoder", self.decoder.url]
        proxy = Api(command, HOST, port, log, {"PDTRANSFER_PD_SECRET": self._id}, self._cwd)
        self._stack.callback(proxy.close)
        proxy.wait_until_ready()
        wait_until_it_transfers(proxy, self.decoder, 300)
        return proxy

    def _streamed(self, prompt: list[int]) -> Served:
        return self._at_once(prompt, uuid.uuid4().hex, *streamed_params(self._ports))

    def _pushed(self, prompt: list[int]) -> Served:
        name = uuid.uuid4().hex
        waiting = {"do_remote_prefill": True, "remote_request_id": name, "tp_size": 1}
        waiting |= {"remote_engine_id": f"producer{self._id}", "remote_host": HOST}
        waiting |= {"remote_port": self.prefiller.nixl_port}
        waiting |= {"transfer_id": name}
        sending = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": name}
        return self._at_once(prompt, name, sending, waiting)
