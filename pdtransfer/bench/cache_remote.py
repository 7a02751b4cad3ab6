"""Mooncake's own get, as the ceiling of a remote hit. It runs in a ChildObject."""

from __future__ import annotations

import mmap
import os
import socket
import uuid
from importlib import import_module
from time import monotonic

from pdtransfer.config.store_address import StoreAddress
from pdtransfer.errors import PDError
from pdtransfer.runtime.shared_memory import address_of


class BareStore:
    def __init__(self, remote: str, count: int, nbytes: int) -> None:
        """Puts so many values of that size, which `get_s` then reads in one batch."""
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        mooncake = import_module("mooncake.store")
        at = StoreAddress.parse(remote)
        with socket.create_connection((at.host, at.port), 5) as probe:
            host = probe.getsockname()[0]
        self._store = mooncake.MooncakeDistributedStore()
        self._store.setup(host, "P2PHANDSHAKE", 0, 0, at.protocol, at.devices, at.master)
        self._memory = mmap.mmap(-1, count * nbytes, mmap.MAP_PRIVATE)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        noise = os.urandom(nbytes)  # Our chunks hold noise too.
        for _ in range(count):
            self._memory.write(noise)
        self._store.register_buffer(base := address_of(self._memory), count * nbytes)
        self._keys = [f"pdtransfer-bench/{uuid.uuid4().hex}" for _ in range(count)]
        self._places = self._keys, [base + n * nbytes for n in range(count)], [nbytes] * count
        if any(self._store.batch_put_from(*self._places, mooncake.ReplicateConfig())):
            raise PDError("the store has no room: it needs four times the prompt's KV")

    def get_s(self) -> float:
        began = monotonic()
        lengths = self._store.batch_get_into(*self._places)
        seconds = monotonic() - began
        if lengths != self._places[2]:
            raise PDError(f"Mooncake's own get failed with code {min(lengths)}")
        return seconds

    def remove(self) -> None:
        self._store.batch_remove(self._keys, True)
