"""How a client reaches the server's slots: by mapping them, or through NIXL and its own pool."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from time import monotonic
from typing import Protocol

import torch

from pdtransfer.cache.connection import Until, Work
from pdtransfer.config import PDConfig
from pdtransfer.core.pages import Pages
from pdtransfer.errors import DeadlineExceeded, PDError, PoolFull
from pdtransfer.memory.pool import Pool
from pdtransfer.runtime.agent import HOST, Agent, merged
from pdtransfer.runtime.endpoint import pool_device
from pdtransfer.runtime.huge_pages import HugePages

STAGING_BYTES = 512 << 20


class Access(Protocol):
    pool: Pool
    most_pages: int  # in one `borrow`

    def borrow(self, slots: list[int], *, saving: bool) -> Work[list[int]]:
        """The pages of `pool` that stand for these slots."""

    def exchange(self, pages: list[int], slots: list[int], *, read: bool) -> Work[None]: ...

    def give_back(self, pages: list[int]) -> None: ...


class Mapped:
    """The kernels pack into the server's memory, and unpack out of it."""

    def __init__(self, memory: mmap.mmap, slot_bytes: int, device: torch.device) -> None:
        if device.type != "cpu":
            HugePages(memory).cover(0, len(memory))  # once pinned, its pages can never change
        self.pool = Pool.over(memory, slot_bytes, device)
        self.most_pages = self.pool.pages

    def borrow(self, slots: list[int], *, saving: bool) -> Work[list[int]]:
        yield from ()
        return slots

    def exchange(self, pages: list[int], slots: list[int], *, read: bool) -> Work[None]:
        yield from ()

    def give_back(self, pages: list[int]) -> None:
        pass


class Remote:
    def __init__(self, config: PDConfig, slot_bytes: int, device: torch.device) -> None:
        self._timeout_s = config.pd_allocation_timeout_sec
        pages = max(2, min(config.pages(slot_bytes), STAGING_BYTES // slot_bytes))
        self.pool = pool = Pool(pool_device(config, device), slot_bytes, pages, for_device=device)
        self.most_pages = pages // 2
        index = HOST if pool.on_host else pool.device.index
        self.agent = Agent(config.nixl_backends, pool.address, pool.nbytes, index)
        self._pages = Pages(pages, rotate=False)
        self._server: tuple[str, bytes, int] = "", b"", 0
        # Nothing cancels a copy, so the pages of one that we gave up on wait until it ends.
        self._overdue: dict[int, tuple[str, list[int]]] = {}

    def point_at(self, boot: str, metadata: bytes, address: int) -> None:
        self.agent.disconnect(self._server[0])
        self._server = boot, metadata, address

    def borrow(self, slots: list[int], *, saving: bool) -> Work[list[int]]:
        deadline = monotonic() + self._timeout_s
        # A save can wait for layers that the engine computes only after a load, so it leaves room.
        needed = len(slots) + self.most_pages * saving
        while self._pages.count < needed:
            if monotonic() >= deadline:
                raise PoolFull("earlier copies to or from the cache have not ended")
            yield Until(lambda: self._reap() >= needed or monotonic() >= deadline, polled=True)
        return self._pages.take(len(slots))

    def exchange(self, pages: list[int], slots: list[int], *, read: bool) -> Work[None]:
        """Failing with a copy under way, it empties `pages`: they are no longer the caller's."""
        (boot, metadata, base), size, agent = self._server, self.pool.page_bytes, self.agent
        agent.connect(boot, metadata)
        pairs = zip(pages, slots, strict=True)
        ranges = merged([(self.pool.address + a * size, base + b * size, size) for a, b in pairs])
        handle = agent.post(boot, HOST, ranges, read=read)
        if handle is None:
            return
        deadline = monotonic() + self._timeout_s

        def done() -> bool:
            if agent.poll(boot, handle):
                return True
            if monotonic() >= deadline:
                self._overdue[handle] = boot, pages[:]
                pages.clear()
                raise DeadlineExceeded("a copy to or from the cache did not end in time")
            return False

        yield Until(done, polled=True)

    def give_back(self, pages: list[int]) -> None:
        for page in pages:
            self._pages.give(page)

    def _reap(self) -> int:
        for handle, (boot, pages) in list(self._overdue.items()):
            try:
                ended = self.agent.poll(boot, handle)
            except PDError:
                ended = True
            if ended:
                del self._overdue[handle]
                self.give_back(pages)
        return self._pages.count


def batches(count: int, most: int) -> Iterator[slice]:
    return (slice(first, first + most) for first in range(0, count, most))
