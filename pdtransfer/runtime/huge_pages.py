"""Turns the server's RAM into huge pages, as it comes into use.

Direct I/O hands the disk a list of pieces of memory. With pieces of 4 KiB, a fast disk can fall
to a third of its speed.
"""

from __future__ import annotations

import mmap

from pdtransfer.memory.native import host_library
from pdtransfer.model.layout import ceil_div
from pdtransfer.runtime.shared_memory import address_of

HUGE_PAGE_BYTES = 2 << 20


class HugePages:
    """Each range is tried once. Where the system declines, it stays as it is, and works."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._library = host_library()
        self._tried = bytearray(len(memory) // HUGE_PAGE_BYTES)

    def cover(self, offset: int, nbytes: int) -> int:
        """Allocate the huge pages that these bytes touch, keeping their contents. Any thread may.

        Return how many it got.
        """
        end = min(ceil_div(offset + nbytes, HUGE_PAGE_BYTES), len(self._tried))
        first = self._tried.find(0, offset // HUGE_PAGE_BYTES, end)
        if first < 0:
            return 0
        self._tried[first:end] = b"\1" * (end - first)
        address = address_of(self._memory)
        return int(self._library.slow.pdt_host_huge_pages(address, first, end - first))
