"""What both roles share: a pool, a stream and an agent, on one loop."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable

import torch
from msgspec import structs

from pdtransfer.config import PDConfig
from pdtransfer.core.limits import Limits
from pdtransfer.errors import ConfigError, PDError, UsageError
from pdtransfer.memory.job import Job
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.stream import Stream
from pdtransfer.metrics import LIVE
from pdtransfer.model.fingerprint import Fingerprint
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.agent import HOST, Agent
from pdtransfer.runtime.loop import Loop
from pdtransfer.runtime.sockets import advertised
from pdtransfer.stats import Stats


class Driver(Loop):
    def __init__(
        self, config: PDConfig, layout: Layout, device: torch.device, *, loopback: bool = False
    ) -> None:
        if config.pd_role not in (None, "both", self.role):
            raise ConfigError(
                f"pd_role is {config.pd_role}: a {self.role} needs {self.role} or both"
            )
        self.config, self.layout, self.device = config, layout, device
        self.limits = limits_of(config)
        self.host = advertised(config.pd_peer_host, config.pd_advertised_host)
        pages = config.pages(layout.chunk_bytes)
        self.pool = Pool(pool_device(config, device), layout.chunk_bytes, pages, for_device=device)
        self.pool_index = HOST if self.pool.on_host else self.pool.device.index
        self.stream = Stream(device, layout.chunk_tokens)
        self.agent = Agent(
            config.nixl_backends,
            self.pool.address,
            self.pool.nbytes,
            self.pool_index,
            loopback=loopback,
        )
        super().__init__(config.pd_secret, self.limits.tick_s, config.pd_shutdown_timeout_sec)

    @abstractmethod
    def current_stats(self) -> Stats: ...

    def stats(self) -> Stats:
        with self.machine_lock():
            stats = copy.deepcopy(self.current_stats())
        stats.is_running = not self.is_stopped
        return stats

    def start(self) -> None:
        super().start()
        LIVE.add(self.stats, self.role, self.layout.ranks.rank)

    def close(self) -> None:
        LIVE.remove(self.stats)
        super().close()

    def refingerprint(self, fingerprint: Fingerprint | None) -> Layout:
        """Our layout from now on. None keeps the fingerprint that it has."""
        if fingerprint is not None:
            if bool(fingerprint) != bool(self.layout.fingerprint):
                raise UsageError("reset can only replace a fingerprint: give one from the start")
            self.layout = structs.replace(self.layout, fingerprint=fingerprint)
        return self.layout

    def listen(self, setting: str) -> int:
        port = self.config.port(setting, self.layout.ranks.rank)
        return self.serve(self.config.pd_peer_host, port, setting)

    def barrier(self, stream: Stream) -> Job:
        """A job that ends after all that is on a stream. One without bytes would be born done."""
        return stream.checksum(self.pool, [0], [1])

    def after_stream(self, function: Callable[[float], None]) -> None:
        """Call `function` once all that the stream has launched has run."""
        try:
            self.watch([self.barrier(self.stream)], lambda _, now: function(now))
        except PDError:
            self.call(function)  # the device has failed, so nothing is running

    def spin(self, spin_s: float, timeout_s: float) -> bool:
        return self.stream.spin(self.hub.fd, spin_s, timeout_s)

    def enter_thread(self) -> None:
        use_device(self.device)

    def release_resources(self) -> None:
        self.stream.close()
        self.agent.close()
        self.release_memory()

    def release_memory(self) -> None:
        self.pool.close()


def limits_of(config: PDConfig) -> Limits:
    return Limits(
        config.pd_allocation_timeout_sec,
        config.pd_lease_sec,
        config.pd_progress_timeout_sec,
        config.pd_quarantine_sec,
        config.pd_max_waiting_requests,
    )


def use_device(device: torch.device) -> None:
    """Give this thread the device's context, which UCX takes for granted."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.current_stream().query()


def pool_device(config: PDConfig, device: torch.device) -> torch.device:
    wanted = config.pd_buffer_device
    if wanted == "cpu":
        return torch.device("cpu")
    if wanted not in (None, device.type, str(device)):
        raise ConfigError(
            f"pd_buffer_device is {wanted}, but the KV cache is on {device}: "
            "write cpu, or leave the key out"
        )
    return device
