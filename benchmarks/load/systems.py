"""The systems that are compared. Each is two engines, and the routers in front of them."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import requests
from servers import HOST, WAIT_S, free_port
from vllm_rig import AIDED, OURS, Api, Engine, wait_until_it_transfers

CONNECTORS = {
    "ours": OURS,
    "pull": "NixlConnector",
    "push": "NixlPushConnector",
    "undivided": None,
}
# A peer with this suffix has engines that refuse a request once their backlog is long.
CAPPED = "-capped"
SYSTEMS = [*CONNECTORS, *(name + CAPPED for name in CONNECTORS if name != "ours")]
_OPENED_BREAKER = re.compile(r"is taken out until|(?<!still) sends no KV to|-> open", re.IGNORECASE)
# Engines that hold more than this share of their blocks, so long after a load, are started again.
_HARMLESS_USAGE = 0.05
_IDLE_WAIT_S = 10


class Counters(NamedTuple):
    """All but the breakers come from vLLM's own metrics."""

    prefilled_tokens: int
    # The decoder computed these prompt tokens, beyond the last of each prompt.
    twice_tokens: int
    preemptions: int
    breakers: int


class System:
    def __init__(self, args: argparse.Namespace, stack: contextlib.ExitStack, name: str) -> None:
        """Start the engines, which `stack` closes."""
        self.name = name
        self._connector = CONNECTORS[name.removesuffix(CAPPED)]
        self.is_divided = self._connector is not None
        self._args = args
        self._secret = uuid.uuid4().hex
        self.engines = [self._start(stack, side) for side in ("producer", "consumer")]

    def wait_until_ready(self) -> None:
        for engine in self.engines:
            engine.wait_until_ready()
        if self._args.pin:
            for engine, core in zip(self.engines, sorted(os.sched_getaffinity(0)), strict=False):
                engine.pin(core)

    @contextlib.contextmanager
    def routers(self, flags: Sequence[str], count: int) -> Iterator[list[Api]]:
        """Start our proxy or vllm-router so many times, and wait until each of them transfers."""
        with contextlib.ExitStack() as stack:
            routers = []
            for _ in range(count):
                routers.append(self._start_router(flags))
                stack.callback(routers[-1].close)
            for router in routers:
                self._wait_until_serving(router)
            yield routers

    def counters(self, routers: Sequence[Api]) -> Counters:
        computed = [
            engine.metric("vllm:prompt_tokens_by_source_total", "local_compute")
            for engine in self.engines
        ]
        twice = 0.0
        if self.is_divided:
            decoder = self.engines[1]
            # A decoder computes a prompt's last token, unless it takes the prefiller's next one.
            last_tokens = decoder.metric("vllm:time_to_first_token_seconds_count")
            last_tokens -= decoder.metric("pdtransfer_first_tokens_total", "taken")
            twice = computed[1] + decoder.metric("pdtransfer_recomputed_tokens_total") - last_tokens
        return Counters(
            prefilled_tokens=round(computed[0] if self.is_divided else sum(computed)),
            twice_tokens=round(twice),
            preemptions=round(sum(x.metric("vllm:num_preemptions_total") for x in self.engines)),
            breakers=sum(len(_OPENED_BREAKER.findall(x.log.read_text())) for x in routers),
        )

    def make_idle(self, routers: Sequence[Api]) -> None:
        """Wait until the engines have no requests.

        Requests that were closed can leave blocks behind, which must not slow a later load.
        """
        deadline = time.monotonic() + _IDLE_WAIT_S
        while not all(map(_is_idle, self.engines)):
            if time.monotonic() > deadline:
                print(f"{self.name} is not idle, so it is started again", flush=True)
                self._restart(routers)
                return
            time.sleep(0.2)

    def _restart(self, routers: Sequence[Api]) -> None:
        for server in (*routers, *self.engines):
            server.close()
        for engine in self.engines:
            engine.start()
        self.wait_until_ready()
        for router in routers:
            router.start()
            self._wait_until_serving(router)

    def _start(self, stack: contextlib.ExitStack, side: str) -> Engine:
        args = self._args
        transfer: dict[str, Any] = {
            "kv_connector": self._connector,
            "kv_role": f"kv_{side}",
            "kv_load_failure_policy": "recompute",
        }
        if self.name == "ours":
            transfer["kv_connector_extra_config"] = {"pd_secret": self._secret}
        else:
            transfer |= AIDED
        flags = [f"--max-num-seqs={args.seats}", f"--max-num-batched-tokens={args.step_tokens}"]
        if self.name.endswith(CAPPED):
            flags.append(f"--max-num-queued-tokens={args.queued_tokens}")
        engine = Engine(
            args,
            args.prompt_tokens[1] + args.output_tokens[1],
            transfer if self.is_divided else None,
            args.logs / f"{self.name}-{side}.log",
            flags=flags,
        )
        stack.callback(engine.close)
        return engine

    def _start_router(self, flags: Sequence[str]) -> Api:
        port = free_port()
        first, second = (engine.url for engine in self.engines)
        if self.name == "ours":
            command = ["pdtransfer", "proxy", "--prefiller", first, "--decoder", second]
        else:
            command = ["vllm_router.launch_router", "--host", HOST, "--log-level", "info"]
            command += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
            command += ["--worker-startup-check-interval", "1"]
            if self.name.endswith(CAPPED):  # An engine's refusal is then no fault.
                command += ["--disable-retries", "--disable-circuit-breaker"]
            if self.is_divided:
                command += ["--vllm-pd-disaggregation", "--prefill", first, "--decode", second]
                command += ["--policy", "round_robin"]  # It has one pair to choose from.
            else:
                command += ["--worker-urls", first, second, "--policy", self._args.policy]
        command = [sys.executable, "-m", *command, "--port", str(port), *flags]
        log = self._args.logs / f"{self.name}-router-{port}.log"
        return Api(command, HOST, port, log, {"PDTRANSFER_PD_SECRET": self._secret})

    def _wait_until_serving(self, router: Api) -> None:
        router.wait_until_ready()
        if self.name == "ours":
            router.wait(lambda: _health(router)["prefillers"], "pair", limit_s=60)
        if self.is_divided:
            wait_until_it_transfers(router, self.engines[1], self._args.prompt_tokens[1])


def _is_idle(engine: Engine) -> bool:
    engine.complete([1])  # vLLM's gauges follow only its steps.
    has_requests = any(engine.metric(f"vllm:num_requests_{x}{{") for x in ("running", "waiting"))
    return not has_requests and engine.metric("vllm:kv_cache_usage_perc") <= _HARMLESS_USAGE


def _health(proxy: Api) -> Any:
    return requests.get(f"{proxy.url}/health", timeout=WAIT_S).json()
