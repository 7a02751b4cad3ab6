"""What a running sender and a running receiver share: a machine, a mover, and their loop."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

import torch
from msgspec import structs

from pdtransfer.config import PDConfig
from pdtransfer.core import messages as wire
from pdtransfer.core.receive.machine import ReceiverMachine
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.errors import ConfigError, UsageError
from pdtransfer.memory.paged import PagedKV
from pdtransfer.metrics import LIVE
from pdtransfer.model.fingerprint import checked
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.hardware import open_mover
from pdtransfer.runtime.loop import Loop, limits_of
from pdtransfer.runtime.mover import Mover
from pdtransfer.runtime.network.access import Dialling
from pdtransfer.runtime.network.sockets import advertised, check_peer_host, is_loopback
from pdtransfer.stats import Stats

RoleMachine = TypeVar("RoleMachine", SenderMachine, ReceiverMachine)


class Endpoint(Generic[RoleMachine]):
    role: str
    machine: RoleMachine

    def __init__(
        self, config: PDConfig, layout: Layout, device: torch.device, kv: Sequence[PagedKV]
    ) -> None:
        """A subclass makes its machine and calls `_start`, inside `loop.setting_up()`."""
        if config.pd_role not in (None, "both", self.role):
            raise ConfigError(
                f"pd_role is {config.pd_role}: a {self.role} needs {self.role} or both"
            )
        check_peer_host(config)
        self._dialling = Dialling(config)
        self.config = config
        self.layout = layout
        self.limits = limits_of(config)
        self.host = advertised(config.pd_peer_host, config.pd_advertised_host)
        # A sender's host says only where it listens for pulls, and not where it may write.
        may_leave_host = self.role == "sender" and self._dialling.writes_to_other_hosts
        self.mover = open_mover(
            config=config,
            kv=kv,
            device=device,
            page_bytes=layout.page_bytes,
            pages=config.pages(layout.page_bytes),
            loopback=is_loopback(config.pd_peer_host) and not may_leave_host,
        )
        self.pool = self.mover.pool
        # An engine that gives us no KV tensors reads and writes the pool itself, so that stays raw.
        self._compression = _compression_of(config, self.mover) if kv else None
        self.loop = Loop(self.role, config)
        self.loop.resources.callback(self._release_pool)
        self.loop.resources.callback(self.mover.close)

    @property
    def kernel(self) -> str:
        """What packs or unpacks the chunks: "cuda", "cpp" or "torch"."""
        return self.mover.kernel

    def stats(self) -> Stats:
        with self.loop.machine_lock():
            stats = copy.deepcopy(self.machine.stats())
        if self.mover.has_link:
            stats.peers = self.mover.link.transports.counts()
        stats.is_running = not self.loop.is_stopped
        return stats

    def reset(self, fingerprint: Mapping[str, str] | None = None) -> None:
        """Fail every request, as after a change of weights, and take a new `fingerprint` if one is
        given. A receiver also forgets all KV that has arrived."""
        facts = checked(fingerprint)
        if fingerprint is not None and bool(facts) != bool(self.layout.fingerprint):
            raise UsageError("reset can only replace a fingerprint: give one from the start")
        with self.loop.machine_lock() as now:
            if fingerprint is not None:
                self.layout = structs.replace(self.layout, fingerprint=facts)
            self.machine.reset(self.layout, now)
        self.mover.fence()

    def note_step(
        self, has_work: bool, room: wire.Room | None = None, *, computes: bool = False
    ) -> None:
        """The engine has begun a step. A proxy that pings us can then tell slow from frozen, and
        its queue goes by the `room`. Steps that compute tokens renew the engine's claims."""
        earlier = self.machine.status
        self.machine.status = wire.StatusResponse(
            steps=earlier.steps + 1,
            has_work=has_work,
            room=room,
            computing_steps=earlier.computing_steps + computes,
        )

    def close(self) -> None:
        """Fail what is unfinished, and return within pd_shutdown_timeout_sec."""
        LIVE.remove(self.stats)
        self.loop.close()

    def _start(self, machine: RoleMachine) -> None:
        self.machine = machine
        self.loop.start(machine, self.mover)
        LIVE.add(self.stats, self.role, self.layout.ranks.rank)

    def _open_port(self, setting: str) -> int:
        port = self.config.port(setting, self.layout.ranks.rank)
        return self.loop.listen(self.config.pd_peer_host, port, setting)

    def _release_pool(self) -> None:
        self.pool.close()


def _compression_of(config: PDConfig, mover: Mover) -> wire.Compression | None:
    if config.pd_compression == "off":
        return None
    return wire.Compression(
        codec=wire.CODEC,
        always=config.pd_compression == "on",
        below_bytes_per_s=mover.codec_pays_below_bytes_per_s,
    )
