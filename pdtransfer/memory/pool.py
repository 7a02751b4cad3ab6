"""Pages of equal size, back to back in one allocation."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
import torch

from pdtransfer.errors import UsageError
from pdtransfer.memory import allocations
from pdtransfer.memory.devices import CPU, resolve


class Pool:
    """Room for `pages` chunks. A host pool that a GPU will use names that GPU in `for_device`."""

    def __init__(
        self,
        device: torch.device,
        page_bytes: int,
        pages: int,
        *,
        for_device: torch.device | None = None,
    ) -> None:
        self._set_size(resolve(device), page_bytes, pages)
        if self.device == CPU:
            self._adopt_host(allocations.allocate_host(self.nbytes), for_device)
        else:
            memory = allocations.allocate_gpu(self.device, self.nbytes)
            self._adopt(memory, memory.data_ptr())

    @classmethod
    def over(cls, buffer: Any, page_bytes: int, for_device: torch.device | None = None) -> Pool:
        """Make a pool of a writable host buffer, which stays exported while a view lives."""
        try:
            memory = np.frombuffer(memoryview(buffer).cast("B"), dtype=np.uint8)
        except (TypeError, ValueError) as error:
            raise UsageError(f"a pool needs a contiguous buffer, like an mmap: {error}") from error
        if not memory.flags.writeable:
            raise UsageError("the buffer is read-only; map it for writing")
        if memory.nbytes < _positive("page_bytes", page_bytes):
            raise UsageError(f"a buffer of {memory.nbytes} bytes holds no page of {page_bytes}")
        pool = cls.__new__(cls)
        pool._set_size(CPU, page_bytes, memory.nbytes // page_bytes)
        pool._adopt_host(memory[: pool.nbytes], for_device)
        return pool

    @classmethod
    def of(cls, memory: torch.Tensor) -> Pool:
        """Make one page of a contiguous tensor of bytes, on its own device."""
        pool = cls.__new__(cls)
        pool._set_size(resolve(memory.device), memory.numel(), 1)
        pool._adopt(memory, None if pool.on_host else memory.data_ptr())
        return pool

    def in_pages_of(self, page_bytes: int) -> Pool:
        """View the same memory as the whole pages of another size that it holds."""
        if page_bytes not in self._views:
            pool = Pool.__new__(Pool)
            pool._set_size(self.device, page_bytes, self.nbytes // page_bytes)
            pool._adopt(self.tensor.view(-1)[: pool.nbytes], self.gpu_address)
            self._views[page_bytes] = pool
        return self._views[page_bytes]

    def _set_size(self, device: torch.device, page_bytes: int, pages: int) -> None:
        self.device = device
        self.on_host = device == CPU
        self.page_bytes = _positive("page_bytes", page_bytes)
        self.pages = _positive("pages", pages)
        self.nbytes = self.page_bytes * self.pages

    def _adopt_host(self, memory: np.ndarray, for_device: torch.device | None) -> None:
        user = CPU if for_device is None else resolve(for_device)
        if user == CPU:
            self._adopt(torch.from_numpy(memory), None)
        else:
            self._adopt(*allocations.pin(memory, user))

    def _adopt(self, memory: torch.Tensor, gpu_address: int | None) -> None:
        self._tensor: torch.Tensor | None = memory.view(self.pages, self.page_bytes)
        self._views: dict[int, Pool] = {}
        self.address = memory.data_ptr()
        # CUDA kernels see the pool at this address, if they can reach it.
        self.gpu_address = gpu_address

    @property
    def tensor(self) -> torch.Tensor:
        """The pool as uint8 [pages, page_bytes]."""
        tensor = self._tensor
        if tensor is None:
            raise UsageError("the pool is closed")
        return tensor

    def close(self) -> None:
        """Let go of the memory. It is freed once no view and no job uses it."""
        self._tensor = None
        self._views = {}


def _positive(name: str, value: int) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise UsageError(f"{name} must be a positive integer, not {value!r}")
    return int(value)
