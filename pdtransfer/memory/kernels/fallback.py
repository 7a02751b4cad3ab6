"""The torch reference behind a stream, for GPUs on which the CUDA library cannot be used."""

from __future__ import annotations

import select
import time
from collections.abc import Callable, Sequence

import torch

from pdtransfer.errors import TransferFailed
from pdtransfer.memory.job import Job
from pdtransfer.memory.kernels import reference
from pdtransfer.memory.kernels.backend import Backend, Copy
from pdtransfer.memory.native import host_library
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.scan import encode_scan

_NAP_S = 50e-6


class _TorchJob(Job):
    __slots__ = ("_event", "_result", "_uses")

    def __init__(
        self, event: torch.cuda.Event, result: torch.Tensor, count: int, uses: object
    ) -> None:
        super().__init__(None, count)
        self._event = event
        self._result = result
        self._uses = uses

    def done(self) -> bool:
        if self._sums is None:
            try:
                if not self._event.query():
                    return False
            except RuntimeError as error:
                raise TransferFailed(f"a copy on the GPU failed: {error}") from error
            self._sums = reference.unsigned(self._result)
            self._uses = None
        return True

    def wait(self, fd: int, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        poller = select.poll()
        if fd >= 0:
            poller.register(fd, select.POLLIN)
        try:
            while not self.done() and not poller.poll(0) and time.monotonic() < deadline:
                time.sleep(_NAP_S)
        except TransferFailed:
            # The caller's next `done` reports the error.
            return


class TorchBackend(Backend):
    kernel = "torch"

    def __init__(self, device: torch.device, torch_stream: torch.cuda.Stream | None) -> None:
        self._device = device
        self._library = host_library()
        if torch_stream is None and device.type == "cuda":
            torch_stream = torch.cuda.Stream(device)
        self._torch_stream = torch_stream
        # Running jobs are held, so that their memory outlives them.
        self._running: list[_TorchJob] = []

    def copy(self, copy: Copy) -> Job:
        if status := self._library.quick.pdt_check_copy(copy.encode(copy.pool.address)):
            raise self._library.error(status)
        uses = copy.kv, copy.pool.tensor
        return self._run(lambda: reference.copy_chunks(copy), len(copy.chunks), uses)

    def scan(self, pool: Pool, pages: Sequence[int], lengths: Sequence[int]) -> Job:
        call = encode_scan(pool.address, pool.page_bytes, pool.pages, pages, lengths)
        if status := self._library.quick.pdt_check_scan(call):
            raise self._library.error(status)
        memory = pool.tensor
        count = len(pages)
        return self._run(
            lambda: reference.scan(memory, pages, lengths, self._device), count, memory
        )

    def _run(self, work: Callable[[], torch.Tensor], count: int, uses: object) -> Job:
        if self._torch_stream is None:
            return Job(reference.unsigned(work()), count)
        try:
            with torch.cuda.stream(self._torch_stream):
                result = work().to("cpu", non_blocking=True)
                job = _TorchJob(
                    event=self._torch_stream.record_event(), result=result, count=count, uses=uses
                )
        except RuntimeError as error:
            # What was launched before the failure must not write to pages that are given back.
            self.close()
            raise TransferFailed(f"a copy on the GPU failed: {error}") from error
        self._running = [other for other in self._running if not other.done()]
        self._running.append(job)
        return job

    def record_event(self) -> object | None:
        if self._torch_stream is None:
            return None
        return torch.cuda.current_stream(self._device).record_event()

    def wait_event(self, event: object) -> None:
        if self._torch_stream is not None and isinstance(event, torch.cuda.Event):
            self._torch_stream.wait_event(event)
        else:
            super().wait_event(event)

    def fence(self) -> None:
        if self._torch_stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._torch_stream)

    def close(self) -> None:
        if self._torch_stream is not None:
            try:
                self._torch_stream.synchronize()
            except RuntimeError:
                # A device error is each job's to report.
                return
        self._running.clear()
