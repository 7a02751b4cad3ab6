"""The CUDA kernels, and the streams, events and jobs that order them."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import byref, c_uint64, c_void_p

import torch

from pdtransfer.errors import ConfigError, TransferFailed, UsageError
from pdtransfer.memory.job import Job
from pdtransfer.memory.kernels.backend import Backend, Copy
from pdtransfer.memory.native import PENDING, Library, cuda_library
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.scan import encode_scan, scan_host

# A launch blocks once the driver's queue is full, and must not hold the GIL then.
_DEEP_QUEUE = 64

# The private call, which Triton relies on too, builds no Stream object and is far quicker.
_current_stream: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)


class _NativeStream:
    """Each job holds its stream too, so that freeing that, which waits for the device, happens
    without the GIL."""

    def __init__(
        self, library: Library, index: int, torch_stream: torch.cuda.Stream | None
    ) -> None:
        self.library = library
        self.torch_stream = torch_stream
        self.handle = c_void_p()
        raw = None if torch_stream is None else torch_stream.cuda_stream
        has_stream = torch_stream is not None
        if status := library.slow.pdt_stream_open(index, has_stream, raw, byref(self.handle)):
            raise ConfigError(str(library.error(status)))

    def __del__(self) -> None:
        self.library.slow.pdt_stream_free(self.handle)


class _Event:
    __slots__ = ("_free", "_index", "handle")

    def __init__(self, library: Library, index: int, handle: c_void_p) -> None:
        self._free = library.quick.pdt_event_free
        self._index = index
        self.handle = handle

    def __del__(self) -> None:
        self._free(self._index, self.handle)


class _CudaJob(Job):
    __slots__ = ("_buffer", "_handle", "_stream", "_uses")

    def __init__(
        self, stream: _NativeStream, handle: c_void_p, count: int, results: int, uses: object
    ) -> None:
        super().__init__(None, count)
        self._stream = stream
        self._handle = handle
        self._buffer = (c_uint64 * results)()
        # This keeps the memory that the kernel touches alive.
        self._uses = uses

    def done(self) -> bool:
        if self._sums is None:
            library = self._stream.library
            status = library.quick.pdt_job_poll(self._handle, self._buffer)
            if status == PENDING:
                return False
            if status:
                raise library.error(status)
            self._sums = self._buffer[:]
            self._uses = None
        return True

    def wait(self, fd: int, timeout_s: float) -> None:
        library = self._stream.library
        if self._sums is None and library.quick.pdt_job_poll(self._handle, None) == PENDING:
            library.slow.pdt_job_wait(self._handle, fd, timeout_s)

    def __del__(self) -> None:
        self._stream.library.quick.pdt_job_free(self._handle)


class CudaBackend(Backend):
    kernel = "cuda"
    # On faster links a kernel's time and the uncombined writes would eat much of the gain.
    codec_pays_below_bytes_per_s = 12.5e9

    def __init__(self, device: torch.device, torch_stream: torch.cuda.Stream | None) -> None:
        # A job is held until it is done, so dropping it frees neither its scratch nor its memory.
        self._running: deque[_CudaJob] = deque()
        self._index = device.index
        self._library = cuda_library()
        self._quick = self._library.quick
        self._stream = _NativeStream(self._library, self._index, torch_stream)
        self._handle = self._stream.handle
        # Unlike __del__, this keeps the running jobs alive while a cycle around us is collected.
        weakref.finalize(self, _drain, self._stream, self._running).atexit = False

    def copy(self, copy: Copy) -> Job:
        pool = copy.pool
        if pool.gpu_address is None:
            raise UsageError("the GPU cannot reach this host pool; make it with for_device")
        call = copy.encode(pool.gpu_address)
        return self._launch(
            "pdt_stream_copy", call, pool, count=len(copy.chunks), results=copy.results, kv=copy.kv
        )

    def scan(self, pool: Pool, pages: Sequence[int], lengths: Sequence[int]) -> Job:
        if pool.gpu_address is None:
            # No earlier work of this stream can have touched a pool that the GPU cannot reach.
            return Job(scan_host(pool.address, pool.page_bytes, pool.pages, pages, lengths))
        call = encode_scan(pool.gpu_address, pool.page_bytes, pool.pages, pages, lengths)
        return self._launch(
            "pdt_stream_scan", call, pool, count=len(pages), results=len(pages), kv=None
        )

    def _launch(
        self, function: str, call: bytes, pool: Pool, *, count: int, results: int, kv: object
    ) -> Job:
        running = self._running
        handle = c_void_p()
        uses = (kv, pool.tensor)
        while running and _over(running[0]):
            running.popleft()
        view = self._quick if len(running) < _DEEP_QUEUE else self._library.slow
        if status := getattr(view, function)(self._handle, call, pool.on_host, byref(handle)):
            raise self._library.error(status)
        job = _CudaJob(stream=self._stream, handle=handle, count=count, results=results, uses=uses)
        running.append(job)
        return job

    def record_event(self) -> object:
        handle = c_void_p()
        torch_stream = _current_stream(self._index)
        if status := self._quick.pdt_stream_record_event(self._handle, torch_stream, byref(handle)):
            raise self._library.error(status)
        return _Event(self._library, self._index, handle)

    def wait_event(self, event: object) -> None:
        if not isinstance(event, _Event):
            super().wait_event(event)
        elif status := self._quick.pdt_stream_wait_event(self._handle, event.handle):
            raise self._library.error(status)

    def spin(self, fd: int, spin_s: float, timeout_s: float) -> bool:
        self._library.slow.pdt_wait(fd, spin_s, timeout_s)
        return True

    def fence(self) -> None:
        if status := self._quick.pdt_stream_fence(self._handle, _current_stream(self._index)):
            raise self._library.error(status)

    def close(self) -> None:
        _drain(self._stream, self._running)


def _drain(stream: _NativeStream, running: deque[_CudaJob]) -> None:
    if running:
        # A device error is each job's to report.
        stream.library.slow.pdt_stream_drain(stream.handle)
    while running:
        _over(running.popleft())


def _over(job: Job) -> bool:
    try:
        return job.done()
    except TransferFailed:
        return True
