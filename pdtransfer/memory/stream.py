"""An ordered queue of copies between paged blocks and the pages of a pool."""

from __future__ import annotations

import warnings
from array import array
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch

from pdtransfer.errors import ConfigError, UsageError
from pdtransfer.memory.devices import CPU, resolve
from pdtransfer.memory.job import Job
from pdtransfer.memory.kernels.backend import Backend, Copy
from pdtransfer.memory.kernels.cuda import CudaBackend
from pdtransfer.memory.kernels.fallback import TorchBackend
from pdtransfer.memory.kernels.host import HostBackend
from pdtransfer.memory.paged import PagedKV
from pdtransfer.memory.pool import Pool
from pdtransfer.model.parts import Region

_INT32 = np.dtype(np.int32)


class Stream:
    """One background thread uses a stream. The engine's calls only `record_event` and `fence`.

    On a GPU it runs on `torch_stream`, or on a CUDA stream of its own. `reference` picks the
    torch reference in place of the native kernels.
    """

    def __init__(
        self,
        device: torch.device,
        chunk_tokens: int,
        *,
        torch_stream: torch.cuda.Stream | None = None,
        reference: bool = False,
    ) -> None:
        if not isinstance(chunk_tokens, Integral) or chunk_tokens < 1:
            raise UsageError(f"chunk_tokens must be a positive integer, not {chunk_tokens!r}")
        self.device: torch.device = resolve(device)
        self.chunk_tokens: int = int(chunk_tokens)
        if torch_stream is not None and torch_stream.device != self.device:
            raise UsageError(f"torch_stream is on {torch_stream.device}, not on {self.device}")
        backend = _choose_backend(self.device, torch_stream, reference)
        self._backend: Backend | None = backend
        self.kernel: str = backend.kernel
        self.codec_pays_below_bytes_per_s: float = backend.codec_pays_below_bytes_per_s

    def enter_thread(self) -> None:
        """Give the calling thread the device's context, which UCX takes for granted."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.cuda.current_stream().query()

    def record_event(self) -> object | None:
        """Note how far the calling thread's current stream has got. Return None on the host."""
        return self._open().record_event()

    def wait_event(self, event: object | None) -> None:
        """Make the stream's later work wait for an event."""
        if event is not None:
            self._open().wait_event(event)

    def spin(self, fd: int, spin_s: float, timeout_s: float) -> bool:
        """Wait for `fd` without the GIL, at first awake. Return False at once where that does not
        pay: on the host, the copies need the cores.
        """
        return self._open().spin(fd, spin_s, timeout_s)

    def fence(self) -> None:
        """Make the calling thread's current stream wait for all that the stream has launched."""
        # A closed stream has nothing left to wait for.
        if backend := self._backend:
            backend.fence()

    def pack(
        self,
        kv: PagedKV,
        pool: Pool,
        region: Region,
        block_ids: np.ndarray | array[int],
        chunks: Sequence[int],
        pages: Sequence[int],
        end_token: int,
        first_token: int = 0,
        chunk_rows: int | None = None,
        codec_room: int = 0,
    ) -> Job:
        """Copy chunks[j] to pages[j]. Blocks wholly before `first_token` are packed as zeros.

        Where a cache's rows are not tokens, all is counted in rows, and a chunk has `chunk_rows`.

        With `codec_room`, each slice is compressed into less than that, and the job has `lengths`.
        One that does not fit has its raw length, and is packed raw if the room is that large.
        """
        copy = Copy(
            kv=kv,
            pool=pool,
            region=region,
            block_ids=block_ids,
            chunks=chunks,
            pages=pages,
            chunk_tokens=chunk_rows or self.chunk_tokens,
            first_token=first_token,
            end_token=end_token,
            unpack=False,
            codec_room=codec_room,
        )
        return self._copy(copy)

    def unpack(
        self,
        kv: PagedKV,
        pool: Pool,
        region: Region,
        block_ids: np.ndarray | array[int],
        chunks: Sequence[int],
        pages: Sequence[int],
        end_token: int,
        first_token: int = 0,
        chunk_rows: int | None = None,
        codec_room: int = 0,
    ) -> Job:
        """Copy pages[j] to chunks[j]. Blocks wholly before `first_token` are left as they are.

        `codec_room` is for slices that a pack has shrunk, and not for those that stayed raw.
        """
        copy = Copy(
            kv=kv,
            pool=pool,
            region=region,
            block_ids=block_ids,
            chunks=chunks,
            pages=pages,
            chunk_tokens=chunk_rows or self.chunk_tokens,
            first_token=first_token,
            end_token=end_token,
            unpack=True,
            codec_room=codec_room,
        )
        return self._copy(copy)

    def checksum(self, pool: Pool, pages: Sequence[int], lengths: Sequence[int]) -> Job:
        """Make the checksum of the first lengths[j] bytes of pages[j]."""
        _memory = self._hold(pool)
        return self._open().scan(pool, pages, lengths)

    def close(self) -> None:
        """Wait for what was launched. Its jobs can still be asked afterwards."""
        if backend := self._backend:
            backend.close()
            self._backend = None

    def _copy(self, copy: Copy) -> Job:
        if copy.kv.device != self.device:
            raise UsageError(f"the cache is on {copy.kv.device}, but the stream on {self.device}")
        ids = copy.block_ids
        if not (isinstance(ids, array) and ids.typecode == "i"):
            if not isinstance(ids, np.ndarray) or ids.dtype != _INT32 or ids.ndim != 1:
                raise UsageError("block_ids must be an array of int32 with one axis")
            copy = copy._replace(block_ids=np.ascontiguousarray(ids))
        _memory = self._hold(copy.pool)
        return self._open().copy(copy)

    def _hold(self, pool: Pool) -> torch.Tensor:
        """Return the pool's memory, to be held in case another thread closes the pool meanwhile."""
        if not pool.on_host and pool.device != self.device:
            raise UsageError(
                f"a stream on {self.device} cannot reach a pool on {pool.device}; "
                "put the pool on the cache's device or in host memory"
            )
        return pool.tensor

    def _open(self) -> Backend:
        backend = self._backend
        if backend is None:
            raise UsageError("the stream is closed")
        return backend


def _choose_backend(
    device: torch.device, torch_stream: torch.cuda.Stream | None, reference: bool
) -> Backend:
    if reference:
        return TorchBackend(device, torch_stream)
    if device == CPU:
        return HostBackend()
    try:
        return CudaBackend(device, torch_stream)
    except ConfigError as error:
        warnings.warn(
            f"pdtransfer copies KV on {device} with torch, which is many times slower, "
            f"because its CUDA kernels are unusable: {error}",
            RuntimeWarning,
            stacklevel=3,
        )
        return TorchBackend(device, torch_stream)
