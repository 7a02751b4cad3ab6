"""Runs the receiver's state machine: its two ports, its pool and its deadlines."""

from __future__ import annotations

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core import messages as wire
from pdtransfer.core.receive.inbound import Caller
from pdtransfer.core.receive.machine import ReceiverMachine
from pdtransfer.core.send.held import Puller
from pdtransfer.errors import ConfigError, PDError
from pdtransfer.memory.pool import Pool
from pdtransfer.model.fingerprint import Fingerprint
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.endpoint import Driver
from pdtransfer.runtime.process import is_gone
from pdtransfer.runtime.sockets import is_loopback
from pdtransfer.stats import Stats

# Nothing can stop a sender's write. Were such a pool unmapped, the write would land in whatever
# took its addresses, so it stays for the life of the process.
_STILL_WRITTEN: list[Pool] = []


class Receiving(Driver):
    role = "receiver"

    def __init__(
        self, config: PDConfig, layout: Layout, device: torch.device, reuse: bool = True
    ) -> None:
        needed = layout.chunks(config.pd_max_prefill_len) * layout.chunk_bytes
        if config.pd_buffer_size < needed:
            raise ConfigError(
                f"pd_max_prefill_len is {config.pd_max_prefill_len} tokens, which do not fit: "
                f"raise pd_buffer_size to {needed}"
            )
        super().__init__(config, layout, device, loopback=is_loopback(config.pd_peer_host))
        pool = self.pool
        welcome = wire.Welcome(
            wire.VERSION,
            self.agent.name,
            layout,
            pool.pages,
            pool.address,
            self.pool_index,
            self.limits.heartbeat_s,
        )
        self.machine = ReceiverMachine(welcome, self.agent.metadata, self.limits, reuse)
        self.requests, self.out = self.machine.requests, self.machine.out

    def start_listening(self) -> None:
        with self.starting():
            ports = self.listen("pd_peer_init_port"), self.listen("pd_peer_alloc_port")
            self.address = wire.Address(self.host, *ports)
            self.puller = Puller(self.machine, self.address, self.limits)

    def reset(self, fingerprint: Fingerprint | None) -> None:
        with self.machine_lock() as now:
            self.machine.reset(self.refingerprint(fingerprint), now)

    def advance(self, now: float) -> None:
        self.requests.advance(now)

    def tick(self, now: float) -> None:
        self.machine.tick(now, is_gone)
        self.puller.tick(now)

    def current_stats(self) -> Stats:
        return self.machine.stats()

    def on_request(self, caller: Caller, message: wire.Message | PDError, now: float) -> None:
        if isinstance(message, PDError):
            self.machine.reject(caller, message)
        else:
            self.machine.receive(caller, message, now)

    def on_reply(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        self.puller.receive(host, port, message, now)

    def fail_all(self, error: PDError, now: float) -> None:
        self.machine.close(error, now)

    def is_quiet(self, closing_s: float) -> bool:
        # One heartbeat is enough for a live sender to hear of the failure and confirm.
        return not self.requests.quarantine or closing_s >= 2 * self.limits.heartbeat_s

    def release_memory(self) -> None:
        if self.requests.ledger.filling or self.requests.ledger.quarantined:
            _STILL_WRITTEN.append(self.pool)
        else:
            super().release_memory()
