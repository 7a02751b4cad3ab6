"""Reads of plain host memory. They need no torch, so the cache server can use them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from ctypes import c_uint64

from pdtransfer.errors import UsageError
from pdtransfer.memory.native import host_library

# This is about 0.1 ms of copying, which is less than handing the GIL over and back can cost.
KEEP_GIL_BYTES = 1 << 20
# A PdtScan has so many fields before its pages and their lengths.
_SCAN_FIELDS = 4


def scan_host(
    address: int, page_bytes: int, num_pages: int, pages: Sequence[int], lengths: Sequence[int]
) -> list[int]:
    call = encode_scan(address, page_bytes, num_pages, pages, lengths)
    library = host_library()
    view = library.quick if sum(lengths) <= KEEP_GIL_BYTES else library.slow
    sums = (c_uint64 * len(pages))()
    if status := view.pdt_host_scan(call, sums):
        raise library.error(status)
    return sums[:]


def decompress_host(target: int, nbytes: int, source: int, room: int) -> None:
    """Decompress one slice, from one address to another."""
    library = host_library()
    if status := library.slow.pdt_host_decompress(target, nbytes, source, room):
        raise library.error(status)


def encode_scan(
    address: int, page_bytes: int, num_pages: int, pages: Sequence[int], lengths: Sequence[int]
) -> bytes:
    """Lay out a PdtScan of csrc/api.h."""
    count = len(pages)
    if len(lengths) != count:
        raise UsageError(f"{count} pages need {count} lengths, not {len(lengths)}")
    return int64s(_SCAN_FIELDS + 2 * count, address, page_bytes, num_pages, count, *pages, *lengths)


def int64s(count: int, *values: int) -> bytes:
    """Pack exactly `count` integers, since the native code reads that many."""
    try:
        return struct.pack(f"{count}q", *values)
    except struct.error as error:
        raise UsageError(f"regions, chunks, pages and counts are integers: {error}") from error
