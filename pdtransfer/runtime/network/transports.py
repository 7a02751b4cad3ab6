"""Finds out which transport UCX has chosen for each peer. NIXL does not say, but counters do."""

from __future__ import annotations

import ctypes
import os
import socket
import struct
from collections import Counter
from typing import NamedTuple

from pdtransfer.core.base import log
from pdtransfer.runtime.network import rdma

# A smaller write would be lost among other messages.
_LEAST_BYTES = 64 << 10
# Linux's `struct tcp_info` has the bytes that were acknowledged, and then those received, here.
_TCP_BYTES = struct.Struct("120xQQ")
_IN_WORDS = {"tcp": "TCP", "rdma": "RDMA", "local": "shared memory or CUDA IPC"}


class _Trial(NamedTuple):
    peer: str
    nbytes: int
    # The counters stood so before the write.
    tcp_bytes: int
    rdma_bytes: int


class Transports:
    """Each peer's first write that has the link to itself is watched."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self._found: dict[str, str] = {}
        self._trial: _Trial | None = None

    def counts(self) -> dict[str, int]:
        """Count the peers by transport. Any thread may call this."""
        return dict(Counter(list(self._found.values())))

    def has_connected(self, peer: str, label: str) -> None:
        self._labels[peer] = label

    def forget(self, peer: str) -> None:
        self._labels.pop(peer, None)
        self._found.pop(peer, None)
        self.has_ended(peer, is_whole=False)

    def will_write(self, peer: str, nbytes: int, *, is_alone: bool) -> None:
        if self._trial and self._trial.peer != peer:
            self._trial = None
        if is_alone and peer not in self._found and nbytes >= _LEAST_BYTES:
            self._trial = _Trial(
                peer=peer, nbytes=nbytes, tcp_bytes=_tcp_bytes(), rdma_bytes=_rdma_bytes()
            )

    def has_ended(self, peer: str, *, is_whole: bool) -> None:
        """No write to the peer is under way any more."""
        trial = self._trial
        if trial is None or trial.peer != peer:
            return
        self._trial = None
        if not is_whole:
            return
        if _tcp_bytes() - trial.tcp_bytes >= trial.nbytes / 2:
            self._found[peer] = "tcp"
        elif _rdma_bytes() - trial.rdma_bytes >= trial.nbytes / 2:
            self._found[peer] = "rdma"
        else:
            self._found[peer] = "local"
        log.info(
            "KV goes to %s over %s", self._labels.get(peer, peer), _IN_WORDS[self._found[peer]]
        )


def _rdma_bytes() -> int:
    """A card's counters are those of the whole host."""
    return sum(rdma.sent_bytes().values()) if rdma.has_opened_card() else 0


def _tcp_bytes() -> int:
    """Return how many bytes this process's open TCP connections have carried."""
    # A Python socket would make the descriptor block, or not, as `setdefaulttimeout` says.
    getsockopt = ctypes.CDLL(None).getsockopt
    total = 0
    for descriptor in map(int, os.listdir(rdma.PROCESS / "fd")):
        info = ctypes.create_string_buffer(_TCP_BYTES.size)
        size = ctypes.byref(ctypes.c_uint(_TCP_BYTES.size))
        if getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, size) == 0:
            total += sum(_TCP_BYTES.unpack(info.raw))
    return total
