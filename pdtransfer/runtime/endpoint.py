"""A running sender or receiver: a state machine, a mover, and the loop that joins them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from msgspec import structs

from pdtransfer.config import PDConfig
from pdtransfer.core import messages as wire
from pdtransfer.core.receive.machine import ReceiverMachine
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.errors import ConfigError, UsageError
from pdtransfer.memory.paged import PagedKV
from pdtransfer.memory.pool import Pool
from pdtransfer.metrics import LIVE
from pdtransfer.model.fingerprint import Fingerprint
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.hardware import device_index, open_mover
from pdtransfer.runtime.loop import Loop, limits_of
from pdtransfer.runtime.mover import Mover
from pdtransfer.runtime.network.access import Dialling
from pdtransfer.runtime.network.sockets import advertised, check_peer_host, is_loopback
from pdtransfer.runtime.process import is_gone
from pdtransfer.stats import Stats

RoleMachine = TypeVar("RoleMachine", SenderMachine, ReceiverMachine)

# Nothing can stop a sender's write. Were such a pool unmapped, the write would land in whatever
# took its addresses, so it stays for the life of the process.
_STILL_WRITTEN: list[Pool] = []


def compression_of(config: PDConfig, mover: Mover) -> wire.Compression | None:
    if config.pd_compression == "off":
        return None
    is_always = config.pd_compression == "on"
    return wire.Compression(wire.CODEC, is_always, mover.codec_pays_below_bytes_per_s)


class Endpoint(Generic[RoleMachine]):
    role: str
    machine: RoleMachine

    def __init__(
        self, config: PDConfig, layout: Layout, device: torch.device, kv: Sequence[PagedKV]
    ) -> None:
        """A subclass makes its machine and calls `start`, inside `loop.setting_up()`."""
        if config.pd_role not in (None, "both", self.role):
            raise ConfigError(
                f"pd_role is {config.pd_role}: a {self.role} needs {self.role} or both"
            )
        check_peer_host(config)
        self.dialling = Dialling(config)
        self.config = config
        self.layout = layout
        self.limits = limits_of(config)
        self.host = advertised(config.pd_peer_host, config.pd_advertised_host)
        size = layout.page_bytes
        # A sender's host says only where it listens for pulls, and not where it may write.
        may_leave = self.role == "sender" and self.dialling.writes_to_other_hosts
        loopback = is_loopback(config.pd_peer_host) and not may_leave
        self.mover = open_mover(config, kv, device, size, config.pages(size), loopback=loopback)
        self.pool = self.mover.pool
        # An engine that gives us no KV tensors reads and writes the pool itself, so that stays raw.
        self.compression = compression_of(config, self.mover) if kv else None
        self.loop = Loop(self.role, config)
        self.loop.resources.callback(self.release_pool)
        self.loop.resources.callback(self.mover.close)

    def start(self, machine: RoleMachine) -> None:
        self.machine = machine
        self.loop.start(machine, self.mover)
        LIVE.add(self.stats, self.role, self.layout.ranks.rank)

    def listen(self, setting: str) -> int:
        port = self.config.port(setting, self.layout.ranks.rank)
        return self.loop.listen(self.config.pd_peer_host, port, setting)

    def stats(self) -> Stats:
        with self.loop.machine_lock():
            stats = copy.deepcopy(self.machine.stats())
        stats.is_running = not self.loop.is_stopped
        return stats

    def reset(self, fingerprint: Fingerprint | None) -> None:
        """None keeps the fingerprint that it has."""
        if fingerprint is not None and bool(fingerprint) != bool(self.layout.fingerprint):
            raise UsageError("reset can only replace a fingerprint: give one from the start")
        with self.loop.machine_lock() as now:
            if fingerprint is not None:
                self.layout = structs.replace(self.layout, fingerprint=fingerprint)
            self.machine.reset(self.layout, now)
        self.mover.fence()

    def note_step(self, has_work: bool) -> None:
        """The engine has begun a step. A proxy that pings us can then tell slow from frozen."""
        self.machine.status = wire.StatusResponse(self.machine.status.steps + 1, has_work)

    def close(self) -> None:
        LIVE.remove(self.stats)
        self.loop.close()

    def release_pool(self) -> None:
        self.pool.close()


class Receiving(Endpoint[ReceiverMachine]):
    role = "receiver"

    def __init__(
        self,
        config: PDConfig,
        layout: Layout,
        device: torch.device,
        kv: Sequence[PagedKV] = (),
        *,
        reuse: bool = True,
    ) -> None:
        needed = layout.pages_for(layout.chunks(config.pd_max_prefill_len)) * layout.page_bytes
        if config.pd_buffer_size < needed:
            raise ConfigError(
                f"pd_max_prefill_len is {config.pd_max_prefill_len} tokens, which do not fit: "
                f"raise pd_buffer_size to {needed}"
            )
        super().__init__(config, layout, device, kv)
        pool = self.pool
        link = self.mover.link
        limits = self.limits
        with self.loop.setting_up():
            ports = self.listen("pd_peer_init_port"), self.listen("pd_peer_alloc_port")
            self.address = wire.Address(self.host, *ports)
            where = pool.pages, pool.address, device_index(pool)
            terms = limits.heartbeat_s, self.compression
            welcome = wire.Welcome(wire.VERSION, link.name, layout, *where, *terms)
            machine = ReceiverMachine(
                welcome,
                link.metadata,
                self.address,
                limits,
                is_gone=is_gone,
                reuse=reuse,
                source_refusal=self.dialling.source_refusal,
            )
            self.start(machine)

    def watch_staged(self, on_staged: Callable[[bool], None]) -> None:
        with self.loop.machine_lock():
            self.machine.requests.watch_staged(on_staged)

    def release_pool(self) -> None:
        ledger = self.machine.requests.ledger if hasattr(self, "machine") else None
        if ledger and (ledger.filling or ledger.quarantined):
            _STILL_WRITTEN.append(self.pool)
        else:
            super().release_pool()
