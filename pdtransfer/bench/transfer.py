"""Blocks in one process to blocks in another, with random data, fresh tokens and checked bytes."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch

from pdtransfer.bench.pack import fill
from pdtransfer.bench.pair import ChildObject, pair
from pdtransfer.bench.timing import WARM_UPS, BusyThread
from pdtransfer.config import PDConfig
from pdtransfer.core import messages as wire
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import ChecksumError, DeadlineExceeded
from pdtransfer.memory.devices import resolve
from pdtransfer.memory.paged import PagedKV
from pdtransfer.memory.shapes import LLAMA_8B, Shape
from pdtransfer.receiver import Receiver
from pdtransfer.runtime.network.sockets import PULL, Sockets
from pdtransfer.sender import Sender

_FLUSH_BYTES = 128 << 20
_PATIENCE_S = 120
_seeds = itertools.count(1)


class Setup(NamedTuple):
    device: str
    most_tokens: int
    shape: Shape = Shape(LLAMA_8B, "LBNHC")
    settings: Mapping[str, Any] = {}
    # These bfloat16 values are repeated in the blocks, in place of noise.
    contents: torch.Tensor | None = None


class Times(NamedTuple):
    send_held_ms: float
    load_held_ms: float
    loaded_ms: float


class Blocks:
    """An engine's cache, full of random bytes or of the setup's contents."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.device = resolve(setup.device)
        self.block_size = setup.shape.model.block_size
        self.kv: PagedKV
        self.kv, self.memory = setup.shape.allocate(
            self._blocks(setup.most_tokens) + 8, self.device
        )
        fill(self.memory, setup.contents)
        self._flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=self.device)
        self._busy = BusyThread()
        self._rng = np.random.default_rng()

    def choose(self, seed: int, length: int) -> None:
        """A new prompt, and shuffled blocks for it."""
        self.req_id = str(seed)
        self.tokens: list[int] = np.random.default_rng(seed).integers(128_000, size=length).tolist()
        self.ids: list[int] = self._rng.permutation(self.kv.num_blocks)[
            : self._blocks(length)
        ].tolist()

    def digest(self) -> int:
        """Depends on the bytes of the prompt's whole blocks, and on their order."""
        self._busy.pause()
        whole = len(self.tokens) // self.block_size
        ids = torch.tensor(self.ids[:whole], dtype=torch.int64, device=self.device)
        weights = torch.arange(1, whole + 1, device=self.device)
        total = 0
        axis = self.kv.dims.split().index("block")
        for layer in self.kv.layers:
            blocks = layer.view(torch.int64).index_select(axis, ids).movedim(axis, 0)
            total = total * 31 + int((blocks.flatten(1).sum(1) * weights).sum())
        return total

    def settle(self) -> None:
        """Empty the caches, and wait for the device."""
        self._flush.add_(1)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._busy.resume()

    def timed(self, work: Callable[..., object], *arguments: object) -> float:
        """Return the seconds from empty caches until the device has run the work."""
        self.settle()
        began = monotonic()
        work(*arguments)
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return monotonic() - began

    def keep_busy(self) -> None:
        """From each `settle` to the next `digest`, have a thread hog the GIL."""
        self._busy.start()

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


class Side(Blocks):
    """One process's half of the benchmark. The receiver's also plays the proxy."""

    def __init__(self, role: str, setup: Setup) -> None:
        super().__init__(setup)
        room = 2 * max(setup.most_tokens, 256) * setup.shape.token_bytes
        config = PDConfig(**{"pd_buffer_size": room, **setup.settings})
        if role == "sender":
            self.sender = Sender(config, self.kv, "bench")
        else:
            self.receiver = Receiver(config, self.kv, "bench")
            self._sockets = Sockets(config.pd_secret, config.pd_trusted_network)
            self.proxy = self._sockets.bind(PULL, config.pd_peer_host, 0, "the proxy's port")

    def spec(self, flow: str) -> TransferSpec:
        to = self.receiver
        proxy: dict[str, Any] = {"proxy_host": to.host, "proxy_port": self.proxy.port}
        return TransferSpec(
            req_id="-",
            receiver_host=to.host,
            receiver_init_port=to.init_port,
            receiver_alloc_port=to.alloc_port,
            flow=flow,
            report_failures=True,
            **proxy,
        )

    def prepare(self, seed: int, length: int) -> int:
        self._busy.pause()
        self.choose(seed, length)
        digest = self.digest()
        self.settle()
        return digest

    def send(self, spec: TransferSpec) -> tuple[float, float]:
        """When `send` was called, and for how long it held this thread."""
        spec = dataclasses.replace(spec, req_id=self.req_id)
        began = monotonic()
        future = self.sender.send(spec, self.tokens, self.ids)
        held_s = monotonic() - began
        future.result()
        return began, held_s

    def begin_load(self, by_id: bool) -> None:
        began = monotonic()
        self._loading = self.receiver.load(self.tokens, self.ids, self.req_id if by_id else None)
        self._held_s = monotonic() - began

    def finish_load(self, flow: str) -> tuple[float, float]:
        """When the blocks were ready, and for how long `load` held this thread."""
        if flow == "staged":
            self.notified()
            self.begin_load(by_id=False)
        self._loading.result()
        ended = monotonic()
        if flow != "staged":
            self.notified()
        return ended, self._held_s

    def notified(self) -> str:
        while not (messages := self.proxy.receive(1)):
            if not self.proxy.raw.poll(_PATIENCE_S * 1000):
                raise DeadlineExceeded("the sender never notified")
        report = wire.decode(messages[0][-1])
        if isinstance(report, wire.ProxyFailure):
            raise wire.Fault(report.code, report.message, report.retryable).error()
        assert isinstance(report, wire.ProxyNotif)
        return report.req_id

    def copy_ms(self, tokens: int) -> float:
        """One plain copy of as many bytes, within this process."""
        source = self.memory.flatten()[: tokens * self.setup.shape.token_bytes // 8]
        target = torch.empty_like(source)
        return statistics.median(self.timed(target.copy_, source) for _ in range(5)) * 1e3


def measure(
    sender: ChildObject,
    receiver: ChildObject,
    tokens: int,
    flow: str,
    repeats: int,
    send: str = "send",
) -> list[Times]:
    spec = receiver("spec", flow)
    rows = []
    for _ in range(WARM_UPS + repeats):
        seed = next(_seeds)
        expected = sender("prepare", seed, tokens)
        receiver("prepare", seed, tokens)
        if flow == "streamed":
            receiver("begin_load", True)
        receiver.begin("finish_load", flow)
        began, send_held_s = sender(send, spec)
        ended, load_held_s = receiver.result()
        if receiver("digest") != expected:
            raise ChecksumError("the receiver's blocks differ from the sender's")
        rows.append(Times(send_held_s * 1e3, load_held_s * 1e3, (ended - began) * 1e3))
    return rows[WARM_UPS:]


def report(device: str, tokens: int, repeats: int) -> None:
    setup = Setup(device, tokens)
    nbytes = tokens * setup.shape.token_bytes
    with pair(Side, setup) as (sender, receiver):
        print(f"{setup.shape.name}, {tokens} tokens, {nbytes / 2**20:.0f} MiB on {device}")
        print(f"{'':<12}{'ms':>9}{'GB/s':>9}{'send holds, ms':>17}{'load holds, ms':>17}")
        for flow in ("staged", "streamed"):
            rows = measure(sender, receiver, tokens, flow, repeats)
            send, load, ms = map(statistics.median, zip(*rows, strict=True))
            print(f"{flow:<12}{ms:9.2f}{nbytes / ms / 1e6:9.1f}{send:17.3f}{load:17.3f}")
        ms = sender("copy_ms", tokens)
        print(f"{'plain copy':<12}{ms:9.2f}{nbytes / ms / 1e6:9.1f}")
