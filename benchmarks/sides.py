"""More things for a benchmark's two processes to do."""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import os
import queue
import time
from time import monotonic
from typing import Any

import numpy as np
import torch

from pdtransfer import TransferSpec
from pdtransfer.bench.transfer import Setup, Side
from tests.namespaces import Host, enter_namespace

STEP_TOKENS = 2048


class Worker(Side):
    def __init__(self, role: str, setup: Setup, hosts: list[Host] | None = None) -> None:
        if hosts:
            host = hosts[role == "receiver"]
            enter_namespace(host.namespace)
            os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES=host.device)
            own = {"pd_peer_host": host.address, "pd_secret": "the benchmark's secret"}
            setup = setup._replace(settings={**setup.settings, **own})
        super().__init__(role, setup)

    def send_in_steps(self, spec: TransferSpec) -> tuple[float, float]:
        """Like `send`, timed from the first step."""
        began = monotonic()
        self._prefill(spec, compute=False)[0].result()
        return began, 0

    def send_at_a_prefills_pace(self, spec: TransferSpec) -> tuple[float, float]:
        """Like `send`, timed from the moment the GPU ends the last step."""
        future, held_s = self._prefill(spec, compute=True)
        ended = monotonic()
        future.result()
        return ended, held_s

    def prefill_ms(self, spec: TransferSpec | None) -> float:
        began = monotonic()
        future, _ = self._prefill(spec, compute=True)
        elapsed_s = monotonic() - began
        if future:
            future.result()
        return elapsed_s * 1e3

    def _prefill(self, spec: TransferSpec | None, compute: bool) -> tuple[Any, float]:
        """As an engine does: launch a step, call `extend`, and then wait for the step."""
        total, transfer, future, held_s = len(self.tokens), None, None, 0.0
        if spec:
            spec = dataclasses.replace(spec, req_id=self.req_id, total_tokens=total)
            transfer = self.sender.open(spec)
        for first in range(0, total, STEP_TOKENS):
            fresh = self.tokens[first : first + STEP_TOKENS]
            ids = self.ids[: self._blocks(first + len(fresh))]
            for inputs, weights in self._products * len(self.kv.layers) if compute else ():
                torch.mm(inputs, weights)
            if transfer:
                began = monotonic()
                future = transfer.extend(fresh, ids)
                held_s = monotonic() - began
            if compute:
                torch.cuda.current_stream().synchronize()
        return future, held_s

    @functools.cached_property
    def _products(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The matrix products of one layer of an 8B model, for one step."""
        sizes = (4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)
        make = functools.partial(torch.randn, device=self.device, dtype=torch.bfloat16)
        return [(make(STEP_TOKENS, n), make(n, m)) for n, m in sizes]

    def load_arrived(self) -> int:
        self.finish_load("staged")
        return self.digest()

    def prepare_many(self, seed: int, count: int, spec: TransferSpec) -> None:
        self._prompts = np.random.default_rng(seed).integers(128_000, size=(count, 256)).tolist()
        self._specs = [dataclasses.replace(spec, req_id=str(number)) for number in range(count)]
        gc.freeze()  # as vLLM does with what it makes at start-up

    def send_many(self, in_flight: int) -> float:
        """One-chunk requests, all from the same blocks. Returns when the first was sent."""
        prompts, specs, ended = self._prompts, self._specs, queue.SimpleQueue()
        began = monotonic()
        for number, tokens in enumerate(prompts):
            if number >= in_flight:
                ended.get().result()
            self.sender.send(specs[number], tokens, self.ids).add_done_callback(ended.put)
        for _ in range(in_flight):
            ended.get().result()
        return began

    def load_many(self) -> float:
        """Load each as the proxy hears of it. Returns when the last was loaded."""
        prompts, loads = self._prompts, collections.deque()
        for left in reversed(range(len(prompts))):
            loads.append(self.receiver.load(prompts[int(self.notified())], self.ids))
            while loads and (loads[0].done() or not left):
                assert loads.popleft().result() == 256
        return monotonic()

    def compression_ratio(self) -> float:
        stats = self.sender.stats()
        return 1 + stats.saved_bytes / stats.sent_bytes

    def idle_percent(self, seconds: float) -> float:
        time.sleep(2)  # for the last heartbeat
        before = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - before) / seconds * 100
