"""More things for a benchmark's two processes to do."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from time import monotonic

import numpy as np
import torch

from pdtransfer import TransferSpec
from pdtransfer.bench.transfer import Setup, Side
from tests.namespaces import Host, enter_namespace

STEP_TOKENS = 2048
STEP_S = 0.05  # what an H100 needs for that many tokens of an 8B model


class Worker(Side):
    def __init__(self, role: str, setup: Setup, hosts: list[Host] | None = None) -> None:
        if hosts:
            host = hosts[role == "receiver"]
            enter_namespace(host.namespace)
            os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES=host.device)
            own = {"pd_peer_host": host.address, "pd_secret": "the benchmark's secret"}
            setup = setup._replace(settings={**setup.settings, **own})
        super().__init__(role, setup)

    def send_in_steps(self, spec: TransferSpec, step_s: float = 0) -> tuple[float, float]:
        """Like `send`, timed from the first step."""
        began = monotonic()
        self._steps(spec, step_s)
        return began, 0

    def send_at_a_prefills_pace(self, spec: TransferSpec) -> tuple[float, float]:
        """Like `send`, timed from the last step."""
        return self._steps(spec, STEP_S)

    def _steps(self, spec: TransferSpec, step_s: float) -> tuple[float, float]:
        total = len(self.tokens)
        spec, so_far = dataclasses.replace(spec, req_id=self.req_id, total_tokens=total), []
        for first in range(0, total, STEP_TOKENS):
            so_far += self.tokens[first : first + STEP_TOKENS]
            ids = self.ids[: -(-len(so_far) // self.block_size)]
            if step_s:
                time.sleep(step_s)
            began = monotonic()
            future = self.sender.send(spec, so_far, ids, len(so_far) == total)
            held_s = monotonic() - began
        future.result()
        return began, held_s

    def prefill_ms(self, spec: TransferSpec | None) -> float:
        """An 8B prefill's matrix products in steps, with each step's KV sent or not."""
        if not hasattr(self, "_weights"):
            sizes = (4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)
            make = {"device": self.device, "dtype": torch.bfloat16}
            self._weights = [
                (torch.randn(STEP_TOKENS, n, **make), torch.randn(n, m, **make)) for n, m in sizes
            ]
        total = len(self.tokens)
        spec = spec and dataclasses.replace(spec, req_id=self.req_id, total_tokens=total)
        began = monotonic()
        for end in range(STEP_TOKENS, total + 1, STEP_TOKENS):
            for _ in range(self.setup.shape.model.layers):
                for inputs, weights in self._weights:
                    torch.mm(inputs, weights)
            future = spec and self.sender.send(spec, self.tokens[:end], self.ids, end == total)
        torch.cuda.current_stream().synchronize()
        elapsed_s = monotonic() - began
        if future:
            future.result()
        return elapsed_s * 1e3

    def load_arrived(self) -> int:
        self.finish_load("staged")
        return self.digest()

    def _short_prompts(self, first: int, count: int) -> list[list[int]]:
        return np.random.default_rng(first).integers(128_000, size=(count, 256)).tolist()

    def send_many(self, spec: TransferSpec, first: int, count: int, in_flight: int) -> float:
        """One-chunk requests, all from the same blocks. Returns when the first was sent."""
        prompts, room = self._short_prompts(first, count), threading.Semaphore(in_flight)
        specs = [dataclasses.replace(spec, req_id=str(number)) for number in range(count)]
        began = monotonic()
        for each, tokens in zip(specs, prompts, strict=True):
            room.acquire()
            self.sender.send(each, tokens, self.ids).add_done_callback(lambda _: room.release())
        for _ in range(in_flight):
            room.acquire()
        return began

    def load_many(self, first: int, count: int) -> float:
        """Load each as the proxy hears of it. Returns when the last was loaded."""
        prompts = self._short_prompts(first, count)
        loads = [self.receiver.load(prompts[int(self.notified())], self.ids) for _ in prompts]
        assert all(load.result() == 256 for load in loads)
        return monotonic()

    def idle_percent(self, seconds: float) -> float:
        time.sleep(2)  # for the last heartbeat
        before = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - before) / seconds * 100
