"""The C++ kernels, which run inside the call."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_uint64
from typing import Any

import numpy as np
import torch

from pdtransfer.errors import UsageError
from pdtransfer.memory.job import Job
from pdtransfer.memory.kernels.backend import Backend, Copy
from pdtransfer.memory.native import host_library
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.scan import KEEP_GIL_BYTES, scan_host


class HostBackend(Backend):
    kernel = "cpp"
    codec_pays_below_bytes_per_s = 1.25e9

    def __init__(self) -> None:
        self._library = host_library()

    def copy(self, copy: Copy) -> Job:
        call = copy.encode(copy.pool.address)
        count = len(copy.chunks)
        region = copy.region
        library = self._library
        tokens = min(count * copy.chunk_tokens, copy.end_token)
        nbytes = tokens * region.layers * region.heads * copy.kv.cell_bytes
        view = library.quick if nbytes <= KEEP_GIL_BYTES else library.slow
        sums = (c_uint64 * copy.results)()
        if status := view.pdt_host_copy(call, sums):
            raise library.error(status)
        return Job(sums[:], count)

    def scan(self, pool: Pool, pages: Sequence[int], lengths: Sequence[int]) -> Job:
        return Job(scan_host(pool.address, pool.page_bytes, pool.pages, pages, lengths))


def checksum_bytes(buffer: Any) -> int:
    """Return the checksum of a contiguous buffer or tensor in host memory."""
    if isinstance(buffer, torch.Tensor):
        if not buffer.is_cpu or not buffer.is_contiguous():
            raise UsageError("checksum_bytes needs a contiguous tensor in host memory")
        address = buffer.data_ptr()
        nbytes = buffer.nbytes
    else:
        try:
            buffer = np.frombuffer(buffer, dtype=np.uint8)
        except (TypeError, ValueError, BufferError) as error:
            raise UsageError(f"checksum_bytes needs a contiguous buffer: {error}") from error
        address = buffer.ctypes.data
        nbytes = buffer.nbytes
    return scan_host(address, nbytes, 1, [0], [nbytes])[0]
