"""The cache server: its own process, or a thread inside an engine."""

from __future__ import annotations

import ctypes
import mmap
import queue
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import msgspec

from pdtransfer.cache import messages as wire
from pdtransfer.cache.disk import FOLDER_OVERHEAD_BYTES, folders_in
from pdtransfer.cache.drives import ReadFile, UpdateFiles
from pdtransfer.cache.machine import CacheMachine, Expose
from pdtransfer.cache.recovery import open_disks, recall
from pdtransfer.cache.remote import RemoteCall
from pdtransfer.cache.resharding import Memory, Reshard, reshard
from pdtransfer.cache.store_process import StoreProcess
from pdtransfer.cache.tiers import Tiers
from pdtransfer.config import PDConfig
from pdtransfer.config.store_address import StoreAddress
from pdtransfer.core.base import as_failure, log
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.messages import HOST
from pdtransfer.errors import ConfigError, NotAllowed
from pdtransfer.memory.scan import decompress_host, scan_host
from pdtransfer.runtime.access import is_private
from pdtransfer.runtime.agent import Agent
from pdtransfer.runtime.huge_pages import HugePages
from pdtransfer.runtime.loop import Loop, Performers, limits_of
from pdtransfer.runtime.process import is_gone
from pdtransfer.runtime.shared_memory import SharedMemory, address_of
from pdtransfer.runtime.sockets import advertised, is_loopback

_READERS = 4  # enough to keep an SSD's queue full while others hash
_GIB = 1 << 30


class CacheServer:
    def __init__(
        self,
        config: PDConfig,
        ram_bytes: int,
        disk: str | None = None,
        disk_bytes: int = 0,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
    ) -> None:
        if bool(disk) != bool(disk_bytes):
            raise ConfigError(
                "the SSD tier needs both a folder and a size: --disk and --disk-size, "
                "or local_disk and max_local_disk_size"
            )
        self._config, self._host, self.boot = config, host, uuid.uuid4().hex
        self._agent: Agent | None = None
        self.loop = Loop("cache", config, wire.decode)
        self._resources = self.loop.resources
        with self.loop.setting_up():
            self.port = self.loop.listen(host, port, "the cache's port")
            self.host = advertised(host, config.pd_advertised_host)
            self._shared = SharedMemory(self.boot, ram_bytes)
            self._resources.callback(self._shared.close)
            self.memory = memoryview(self._shared.memory)
            self._huge_pages = HugePages(self._shared.memory)
            folders = folders_in(disk) if disk else []
            self._disks = open_disks(folders, self._resources)
            share = max(0, disk_bytes // (len(folders) or 1) - FOLDER_OVERHEAD_BYTES)
            tiers = Tiers(ram_bytes, {each.folder: share for each in self._disks})
            recall(tiers, self._disks)
            self.machine = CacheMachine(
                self.boot,
                tiers,
                limits_of(config),
                time.time() - time.monotonic(),
                is_gone,
                has_remote=bool(config.pd_cache_remote),
                lost_drives=sorted(set(folders) - {each.folder for each in self._disks}),
            )
            self.loop.start(self.machine, performers=self._performers())

    @classmethod
    def embedded(cls, config: PDConfig) -> CacheServer:
        """The cache that LMCache's keys describe, on a free port."""
        disk_bytes = int(config.max_local_disk_size * _GIB) if config.local_disk else 0
        ram_bytes = int(config.max_local_cpu_size * _GIB)
        return cls(config, ram_bytes, config.local_disk, disk_bytes, host=config.pd_peer_host)

    def stats(self) -> wire.CacheStats:
        with self.loop.machine_lock():
            return msgspec.convert(msgspec.to_builtins(self.machine.stats()), wire.CacheStats)

    def close(self) -> None:
        self.loop.close()

    def _expose(self, action: Expose) -> None:
        """NIXL is started for the first client that needs it, since it opens all of the RAM."""
        address = address_of(self._shared.memory)
        try:
            if is_loopback(self._host) and is_private(self._config):
                raise NotAllowed(
                    "with no secret, a cache on loopback serves its own user alone: set "
                    "pd_secret_file or pd_trusted_network on both sides"
                )
            if self._agent is None:
                ram = address, len(self.memory), HOST
                backends = self._config.nixl_backends
                self._agent = Agent(backends, *ram, name=self.boot, host=self._host)
                self._resources.callback(self._agent.close)
        except Exception as error:
            return self.loop.call(action.done, as_failure(error))
        self.loop.call(action.done, (self._agent.metadata, address))

    def _performers(self) -> Performers:
        """Each drive has threads of its own, so one that hangs holds up no other."""
        readers = [self._start_workers(_READERS, self._read) for _ in self._disks]
        writers = [self._start_workers(1, self._update) for _ in self._disks]
        performers: dict[type, Callable[[Any], None]] = {
            Expose: self._expose,
            ReadFile: lambda action: readers[action.drive](action),
            UpdateFiles: lambda action: writers[action.drive](action),
            Reshard: self._start_workers(_READERS, self._reshard),
        }
        if remote := self._config.pd_cache_remote:
            address, host = StoreAddress.parse(remote), self._config.pd_advertised_host
            self.store = StoreProcess(address, host, self.boot, self.loop.call)
            performers[RemoteCall] = self._start_workers(1, self.store.call)
            self._resources.callback(self.store.close)
        return performers

    def _start_workers(self, count: int, work: Callable[..., None]) -> Callable[[object], None]:
        """Daemon threads, unlike an executor's, cannot keep a process alive over a hung disk."""
        jobs: queue.SimpleQueue[object] = queue.SimpleQueue()

        def run() -> None:
            while (job := jobs.get()) is not None and not self.loop.is_stopped:
                work(job)

        for _ in range(count):
            thread = threading.Thread(target=run, name="pd-cache-worker", daemon=True)
            thread.start()
            self._resources.callback(thread.join, 0.04 * self._config.pd_shutdown_timeout_sec)
        for _ in range(count):
            self._resources.callback(jobs.put, None)
        return jobs.put

    def _page(self, chunk: Chunk) -> memoryview:
        """A chunk's memory, ready for direct I/O."""
        offset = chunk.page * chunk.page_bytes
        self._huge_pages.cover(offset, chunk.page_bytes)
        return self.memory[offset : offset + chunk.page_bytes]

    def _read(self, action: ReadFile) -> None:
        disk = self._disks[action.drive]
        self.loop.call(action.done, disk.read(action.label, self._page(action.chunk)))

    def _update(self, update: UpdateFiles) -> None:
        disk, written = self._disks[update.drive], 0
        undeleted = [name for name in update.delete if not disk.delete(name)]
        if undeleted:
            log.warning("cache: cannot delete %d files in %s", len(undeleted), disk.folder)
        try:
            for file, chunk, label in update.write:
                if self.loop.is_stopped:
                    return
                disk.write(label, self._page(chunk), file.stamp)
                written += 1
        except OSError as error:
            log.warning(
                "cache: cannot write to %s, so it is left out for now: %s", disk.folder, error
            )
        for file in update.stamp:
            disk.stamp(file.name, file.stamp)
        self.loop.call(update.done, (written, undeleted))

    def _reshard(self, action: Reshard) -> None:
        buffers: list[mmap.mmap] = []

        def allocate(nbytes: int) -> int:
            buffers.append(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
            return address_of(buffers[-1])

        def checksum(address: int, nbytes: int) -> int:
            return scan_host(address, nbytes, 1, [0], [nbytes])[0]

        ram = address_of(self._shared.memory)
        try:
            result = reshard(
                action, Memory(ram, allocate, ctypes.memmove, decompress_host, checksum)
            )
        except OSError as error:
            log.warning("cache: no memory to decompress a chunk for another split: %s", error)
            result = []
        self.loop.call(action.done, result)
