"""The cache server: its own process, or a thread inside an engine."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import uuid
from collections.abc import Callable

import msgspec

from pdtransfer.cache import messages as wire
from pdtransfer.cache.disk import FOLDER_OVERHEAD_BYTES, Disk
from pdtransfer.cache.machine import CacheMachine, Read, Update
from pdtransfer.cache.tiers import Entry, Tiers
from pdtransfer.config import PDConfig
from pdtransfer.core.messages import ErrorResponse, Fault, Message
from pdtransfer.core.receive.inbound import Caller, Reply
from pdtransfer.errors import ConfigError, NotAllowed, PDError, ProtocolError
from pdtransfer.runtime.agent import HOST, Agent
from pdtransfer.runtime.endpoint import limits_of
from pdtransfer.runtime.huge_pages import HugePages
from pdtransfer.runtime.loop import Loop, log
from pdtransfer.runtime.process import is_gone
from pdtransfer.runtime.shared_memory import SharedMemory, address_of
from pdtransfer.runtime.sockets import advertised, is_loopback

_READERS = 4  # enough to keep an SSD's queue full while others hash
_GIB = 1 << 30


class CacheServer(Loop):
    role = "cache"
    decode = staticmethod(wire.decode)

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
        self._config, self._host, self._boot = config, host, uuid.uuid4().hex
        self._resources = contextlib.ExitStack()
        self._agent: Agent | None = None
        limits = limits_of(config)
        super().__init__(config.pd_secret, limits.tick_s, config.pd_shutdown_timeout_sec)
        with self.starting():
            self.port = self.serve(host, port, "the cache's port")
            self.host = advertised(host, config.pd_advertised_host)
            self._shared = SharedMemory(self._boot, ram_bytes)
            self._resources.callback(self._shared.close)
            self._memory = memoryview(self._shared.memory)
            tiers = Tiers(ram_bytes, max(0, disk_bytes - FOLDER_OVERHEAD_BYTES))
            if disk:
                self._open_disk(disk, tiers)
            self.machine = CacheMachine(self._boot, tiers, limits, time.time() - time.monotonic())
            self.out = self.machine.out

    @classmethod
    def embedded(cls, config: PDConfig) -> CacheServer:
        """The cache that LMCache's keys describe, on a free port."""
        disk_bytes = int(config.max_local_disk_size * _GIB) if config.local_disk else 0
        ram_bytes = int(config.max_local_cpu_size * _GIB)
        return cls(config, ram_bytes, config.local_disk, disk_bytes, host=config.pd_peer_host)

    def stats(self) -> wire.CacheStats:
        with self.machine_lock():
            return msgspec.convert(msgspec.to_builtins(self.machine.stats()), wire.CacheStats)

    def on_request(self, caller: Caller, message: Message | PDError, now: float) -> None:
        machine = self.machine
        if isinstance(message, (wire.CacheLookup, wire.CacheReserve)):
            machine.claim(caller, message, now)
        elif isinstance(message, wire.CacheFinish):
            machine.finish(message, now)
        elif isinstance(message, wire.CachePing):
            machine.reply(caller, message)
        elif isinstance(message, wire.CacheStatsRequest):
            machine.reply(caller, message, stats=machine.stats())
        elif isinstance(message, wire.CacheClear):
            machine.clear(caller, message, now)
        elif isinstance(message, wire.CacheAttach):
            try:
                machine.reply(caller, message, metadata=self._nixl().metadata, address=self._base())
            except PDError as error:
                machine.reply(caller, message, error=Fault.of(error))
        else:
            cause = message if isinstance(message, PDError) else ProtocolError("not a request")
            self.out.append(Reply(caller, ErrorResponse(Fault.of(cause))))

    def on_reply(self, host: str, port: int, message: Message | PDError, now: float) -> None:
        """The server asks nobody anything."""

    def advance(self, now: float) -> None:
        self.machine.advance(now)

    def tick(self, now: float) -> None:
        self.machine.tick(now, is_gone)

    def fail_all(self, error: PDError, now: float) -> None:
        """Clients take silence for a miss."""

    def is_quiet(self, closing_s: float) -> bool:
        return self.machine.disk_is_idle

    def release_resources(self) -> None:
        self._resources.close()

    def _nixl(self) -> Agent:
        """Started for the first client that needs it, since it opens all of the RAM."""
        loopback = is_loopback(self._host)
        if loopback and not self._config.pd_secret:
            raise NotAllowed("with no secret, a cache on loopback serves its own user alone")
        if self._agent is None:
            backends, nbytes = self._config.nixl_backends, len(self._memory)
            self._agent = Agent(
                backends, self._base(), nbytes, HOST, name=self._boot, loopback=loopback
            )
            self._resources.callback(self._agent.close)
        return self._agent

    def _base(self) -> int:
        return address_of(self._shared.memory)

    def _open_disk(self, folder: str, tiers: Tiers) -> None:
        self._disk = Disk(folder)
        self._resources.callback(self._disk.close)
        self._huge_pages = HugePages(self._shared.memory)
        shards: dict[str, str] = {}
        for stamp, shard, key, size in sorted(self._disk.scan()):
            entry = tiers.add(shards.setdefault(shard, shard), key, size)
            entry.stamp = stamp
            tiers.enter_disk(entry)
        tiers.trim_disk()
        while tiers.to_delete:
            entry = tiers.to_delete.pop()
            self._disk.delete(entry.shard, entry.key)
        self.performers[Read] = self._start_workers(_READERS, self._read)
        self.performers[Update] = self._start_workers(1, self._update)

    def _start_workers(self, count: int, work: Callable[..., None]) -> Callable[[object], None]:
        """Daemon threads, unlike an executor's, cannot keep a process alive over a hung disk."""
        jobs: queue.SimpleQueue[object] = queue.SimpleQueue()

        def run() -> None:
            while (job := jobs.get()) is not None and not self.is_stopped:
                work(job)

        for _ in range(count):
            thread = threading.Thread(target=run, name="pd-cache-disk", daemon=True)
            thread.start()
            self._resources.callback(thread.join, 0.04 * self._config.pd_shutdown_timeout_sec)
        for _ in range(count):
            self._resources.callback(jobs.put, None)
        return jobs.put

    def _slot(self, entry: Entry) -> memoryview:
        """An entry's memory, ready for direct I/O."""
        assert entry.slot is not None
        self._huge_pages.cover(entry.slot * entry.size, entry.size)
        return self._memory[entry.slot * entry.size : (entry.slot + 1) * entry.size]

    def _read(self, action: Read) -> None:
        entry = action.entry
        self.call(
            self.machine.was_read, entry, self._disk.read(entry.shard, entry.key, self._slot(entry))
        )

    def _update(self, update: Update) -> None:
        disk, written = self._disk, 0
        for entry in update.delete:
            disk.delete(entry.shard, entry.key)
        try:
            for entry in update.write:
                if self.is_stopped:
                    return
                disk.write(
                    entry.shard, entry.key, self._slot(entry), entry.checksums or b"", entry.stamp
                )
                written += 1
        except OSError as error:
            log.warning("cache: cannot write to %s, so RAM goes on alone: %s", disk.folder, error)
        for entry in update.stamp:
            disk.stamp(entry.shard, entry.key, entry.stamp)
        self.call(self.machine.updated, update, written)
