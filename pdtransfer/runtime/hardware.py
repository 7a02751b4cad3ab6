"""Puts a mover on a real device, a real NIXL agent and real shared memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core.messages import HOST
from pdtransfer.errors import ConfigError
from pdtransfer.memory.paged import PagedKV
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.stream import Stream
from pdtransfer.runtime import shared_memory
from pdtransfer.runtime.agent import Agent
from pdtransfer.runtime.huge_pages import HugePages
from pdtransfer.runtime.mover import Mover
from pdtransfer.runtime.network.sockets import is_loopback


def open_mover(
    config: PDConfig,
    kv: Sequence[PagedKV],
    device: torch.device,
    page_bytes: int,
    pages: int,
    *,
    loopback: bool = False,
) -> Mover:
    """Make a mover. With `loopback` every peer is on this host, so NIXL listens nowhere else."""

    def tcp_host() -> str:
        if loopback:
            return "127.0.0.1"
        # A host of loopback names no way to the other hosts, so any interface may be the one.
        return "0.0.0.0" if is_loopback(config.pd_peer_host) else config.pd_peer_host

    def open_link() -> tuple[Pool, Agent]:
        pool = Pool(_pool_device(config, device), page_bytes, pages, for_device=device)
        agent = Agent(
            backends=config.nixl_backends,
            address=pool.address,
            nbytes=pool.nbytes,
            device=device_index(pool),
            host=tcp_host(),
        )
        return pool, agent

    def map_pool(peer: str) -> Pool | None:
        memory = shared_memory.attach(peer)
        if memory is None:
            return None
        if device.type != "cpu":
            # This must come first: once memory is pinned, its pages can never change.
            HugePages(memory).cover(0, len(memory))
        return Pool.over(memory, 1, device)

    return Mover(
        kv=kv,
        packs=Stream(device, config.chunk_size),
        side=Stream(device, config.chunk_size),
        open_link=open_link,
        map_pool=map_pool,
        patience_s=config.pd_quarantine_sec,
    )


def device_index(pool: Pool) -> int:
    return HOST if pool.on_host else int(pool.device.index)


def _pool_device(config: PDConfig, device: torch.device) -> torch.device:
    wanted = config.pd_buffer_device
    if wanted == "cpu":
        return torch.device("cpu")
    if wanted not in (None, device.type, str(device)):
        raise ConfigError(
            f"pd_buffer_device is {wanted}, but the KV cache is on {device}: "
            "write cpu, or leave the key out"
        )
    return device
