"""A cache server in a process of its own, and one engine's two clients."""

from __future__ import annotations

import contextlib
import mmap
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from time import monotonic

from pdtransfer.bench.pair import ChildObject
from pdtransfer.cache.client.client import CacheClient
from pdtransfer.cache.client.index import CacheIndex
from pdtransfer.cache.format.messages import CacheStats
from pdtransfer.cache.server.server import CacheServer
from pdtransfer.config import PDConfig
from pdtransfer.errors import DeadlineExceeded
from pdtransfer.memory.paged import PagedKV
from pdtransfer.runtime.engine_kv import EngineKV


def _config(remote: str | None) -> PDConfig:
    """Return the defaults. With a remote store, the user's secret or waiver holds too."""
    if not remote:
        return PDConfig()
    users = PDConfig.load()
    return PDConfig(
        pd_cache_remote=remote,
        pd_secret=users.pd_secret,
        pd_trusted_network=users.pd_trusted_network,
    )


class Host:
    """Runs in a ChildObject, one server after another."""

    def start(
        self, ram_bytes: int, folder: str | None, disk_bytes: int, remote: str | None = None
    ) -> tuple[int, float, int]:
        """Returns the port, how long the start took, and the memory that it took."""
        resident = self.resident_bytes()
        began = monotonic()
        self._server = CacheServer(_config(remote), ram_bytes, folder, disk_bytes)
        return self._server.port, monotonic() - began, self.resident_bytes() - resident

    def stop(self) -> CacheStats:
        stats = self._server.stats()
        self._server.close()
        del self._server
        return stats

    def resident_bytes(self) -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class Bench:
    def __init__(self, client: CacheClient, index: CacheIndex) -> None:
        self.client = client
        self.index = index

    def settle(self) -> CacheStats:
        """Wait until the other tiers have caught up."""
        deadline = monotonic() + 120
        while True:
            stats = self.index.stats().result()
            if not (stats.unwritten_chunks or stats.unsent_chunks or stats.pinned_chunks):
                return stats
            if monotonic() > deadline:
                raise DeadlineExceeded("the cache did not catch up within two minutes")
            time.sleep(0.002)


@contextlib.contextmanager
def serving(
    host: ChildObject,
    kv: PagedKV,
    chunk_size: int,
    ram_bytes: int,
    folder: str | None = None,
    disk_bytes: int = 0,
    remote: str | None = None,
) -> Iterator[Bench]:
    config = replace(_config(remote), chunk_size=chunk_size)
    engine = EngineKV(config=config, kv=kv, model="bench", ranks=None, total_layers=None)
    address = f"127.0.0.1:{host('start', ram_bytes, folder, disk_bytes, remote)[0]}"
    with (
        contextlib.closing(CacheClient(config, address, engine)) as client,
        contextlib.closing(CacheIndex(config, address, [engine.layout])) as index,
    ):
        if remote:
            index.clear().result()  # An earlier run may have left chunks.
        yield Bench(client, index)
        if remote:
            index.clear().result()
    host("stop")
