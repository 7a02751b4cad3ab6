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

from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format.entry import Flaw
from pdtransfer.cache.format.seal import Seal
from pdtransfer.cache.server.machine import CacheMachine, Expose
from pdtransfer.cache.tiers.disk import FOLDER_OVERHEAD_BYTES
from pdtransfer.cache.tiers.drive_worker import DriveWorker, open_drives
from pdtransfer.cache.tiers.drives import OpenDrive, ReadFile, UpdateFiles
from pdtransfer.cache.tiers.folder import folders_in
from pdtransfer.cache.tiers.mooncake_process import StoreProcess
from pdtransfer.cache.tiers.resharding import Memory, Reshard, Verify, reshard, verify
from pdtransfer.cache.tiers.store import RemoteCall
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.config import PDConfig
from pdtransfer.config.store_address import StoreAddress
from pdtransfer.core.base import as_failure, log
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.messages import HOST
from pdtransfer.errors import ConfigError, NotAllowed, PDError
from pdtransfer.memory.scan import decompress_host, scan_host
from pdtransfer.runtime.agent import Agent
from pdtransfer.runtime.huge_pages import HugePages
from pdtransfer.runtime.loop import Loop, limits_of
from pdtransfer.runtime.network import rdma
from pdtransfer.runtime.network.access import is_private
from pdtransfer.runtime.network.sockets import advertised, is_loopback
from pdtransfer.runtime.process import is_gone
from pdtransfer.runtime.shared_memory import SharedMemory, address_of

# So many threads keep an SSD's queue full while some of them hash.
_READERS = 4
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
        is_embedded: bool = False,
    ) -> None:
        if bool(disk) != bool(disk_bytes):
            raise ConfigError(
                "the SSD tier needs both a folder and a size: --disk and --disk-size, "
                "or local_disk and max_local_disk_size"
            )
        remote = StoreAddress.parse(config.pd_cache_remote) if config.pd_cache_remote else None
        seal = Seal.of(config, remote) if remote else None
        self._config = config
        self._host = host
        self.boot = uuid.uuid4().hex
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
            self._drives = list(map(self._new_drive, folders))
            tiers = Tiers(
                ram_bytes=ram_bytes,
                folders=folders,
                disk_bytes=disk_bytes,
                folder_bytes=FOLDER_OVERHEAD_BYTES,
                fleet=seal.root if seal else None,
                started=time.time_ns(),
            )
            day_s = time.time() - time.monotonic()
            self.machine = CacheMachine(
                boot=self.boot, tiers=tiers, limits=limits_of(config), day_s=day_s, is_gone=is_gone
            )
            self.machine.start(open_drives(self._drives), time.monotonic())
            performers = self._performers()
            if remote and seal:
                performers[RemoteCall] = self._start_store(remote, seal)
            # Files are deleted only now, when nothing else can refuse the start.
            self._delete_files(disk_bytes)
            if not is_embedded and not is_loopback(host) and rdma.has_usable_card():
                self._register_early()
            self.loop.start(self.machine, performers=performers)

    @classmethod
    def embedded(cls, config: PDConfig) -> CacheServer:
        """Start the cache that LMCache's keys describe, on a free port."""
        disk_bytes = int(config.max_local_disk_size * _GIB) if config.local_disk else 0
        ram_bytes = int(config.max_local_cpu_size * _GIB)
        return cls(
            config,
            ram_bytes,
            config.local_disk,
            disk_bytes,
            host=config.pd_peer_host,
            is_embedded=True,
        )

    def stats(self) -> wire.CacheStats:
        with self.loop.machine_lock():
            # This makes a deep copy.
            return msgspec.convert(msgspec.to_builtins(self.machine.stats()), wire.CacheStats)

    def misses(self, shards: list[bytes], key: bytes, chunks: int) -> bool:
        """Ask `Search.misses` from any thread of the server's process."""
        with self.loop.machine_lock():
            return self.machine.search.misses(shards, key, chunks)

    def close(self) -> None:
        self.loop.close()

    def _expose(self, action: Expose) -> None:
        """NIXL is started for the first client that needs it, since it opens all of the RAM."""
        result: object
        try:
            result = self._open_agent().metadata, address_of(self._shared.memory)
        except Exception as error:
            result = as_failure(error)
        self.loop.call(action.done, result)

    def _register_early(self) -> None:
        """A card pins every page of the RAM, and the server would answer nobody meanwhile."""
        try:
            self._open_agent()
        except PDError as error:
            log.warning("cache: only engines on this host can use it: %s", error)

    def _open_agent(self) -> Agent:
        if is_loopback(self._host) and is_private(self._config):
            raise NotAllowed(
                "with no secret, a cache on loopback serves its own user alone: set "
                "pd_secret_file or pd_trusted_network on both sides"
            )
        if self._agent is None:
            self._agent = Agent(
                self._config.nixl_backends,
                address_of(self._shared.memory),
                len(self.memory),
                HOST,
                name=self.boot,
                host=self._host,
            )
            self._resources.callback(self._agent.close)
        return self._agent

    def _new_drive(self, folder: str) -> DriveWorker:
        worker = DriveWorker(
            folder=folder, page=self._page, is_stopped=lambda: self.loop.is_stopped
        )
        self._resources.callback(worker.close)
        return worker

    def _delete_files(self, disk_bytes: int) -> None:
        """Delete what the start has found damaged, cleared, or over the size."""
        stats = self.machine.stats().disk
        if stats.evicted_chunks and not stats.chunks:
            raise ConfigError(
                f"the SSD tier's size of {disk_bytes} bytes holds none of its stored chunks. They "
                "were left alone: raise --disk-size or max_local_disk_size."
            )
        if stats.evicted_chunks:
            log.warning(
                "cache: the SSD tier holds more than its size, so the %d chunks that were used "
                "longest ago are evicted",
                stats.evicted_chunks,
            )
        for drive, worker in zip(self.machine.tiers.drives, self._drives, strict=True):
            drive.undeleted.update(worker.delete(drive.to_delete))
            drive.to_delete.clear()

    def _performers(self) -> dict[type, Callable[[Any], None]]:
        """Each drive has threads of its own, so one that hangs holds up no other."""
        readers = [self._start_workers(_READERS, self._use_drive) for _ in self._drives]
        writers = [self._start_workers(1, self._use_drive) for _ in self._drives]
        builders = self._start_workers(_READERS, self._use_ram)
        return {
            Expose: self._expose,
            OpenDrive: lambda action: writers[action.drive](action),
            ReadFile: lambda action: readers[action.drive](action),
            UpdateFiles: lambda action: writers[action.drive](action),
            Reshard: builders,
            Verify: builders,
        }

    def _start_store(self, address: StoreAddress, seal: Seal) -> Callable[[object], None]:
        """Start the remote store's client, and return what carries out a `RemoteCall`."""
        self.store = StoreProcess(
            address=address,
            host=self._config.pd_advertised_host,
            seal=seal,
            boot=self.boot,
            deliver=self.loop.call,
        )
        call = self._start_workers(1, self.store.call)
        self._resources.callback(self.store.close)
        return call

    def _start_workers(self, count: int, work: Callable[..., None]) -> Callable[[object], None]:
        """Start threads that do `work`, and return what gives them a job.

        They are daemons, which unlike an executor's cannot keep a process alive over a hung disk.
        """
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
        """Return a chunk's memory, ready for direct I/O."""
        offset = chunk.page * chunk.page_bytes
        self._huge_pages.cover(offset, chunk.page_bytes)
        return self.memory[offset : offset + chunk.page_bytes]

    def _use_drive(self, action: OpenDrive | ReadFile | UpdateFiles) -> None:
        worker = self._drives[action.drive]
        if isinstance(action, ReadFile):
            self.loop.call(action.done, worker.read(action))
        elif isinstance(action, UpdateFiles):
            self.loop.call(action.done, worker.update(action))
        else:
            self.loop.call(action.done, worker.check())

    def _use_ram(self, action: Reshard | Verify) -> None:
        buffers: list[mmap.mmap] = []

        def allocate(nbytes: int) -> int:
            buffers.append(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
            return address_of(buffers[-1])

        def checksum(address: int, nbytes: int) -> int:
            return scan_host(address, nbytes, 1, [0], [nbytes])[0]

        memory = Memory(
            ram=address_of(self._shared.memory),
            allocate=allocate,
            copy=ctypes.memmove,
            decompress=decompress_host,
            checksum=checksum,
        )
        result: object
        try:
            if isinstance(action, Verify):
                result = verify(action, memory)
            else:
                result = reshard(action, memory)
        except OSError as error:
            log.warning("cache: no memory to decompress a chunk: %s", error)
            # Neither result blames a chunk.
            result = Flaw.UNREAD if isinstance(action, Verify) else []
        self.loop.call(action.done, result)
