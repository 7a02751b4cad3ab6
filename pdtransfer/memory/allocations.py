"""The memory behind a pool. Each tensor holds its allocation, which is freed with the last view."""

from __future__ import annotations

import mmap
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pdtransfer.errors import ConfigError
from pdtransfer.memory import cuda_driver

_HUGE_PAGE = 2 << 20


class _Owner:
    """Offers memory to numpy or torch, which keep their source alive."""

    def __init__(self, protocol: str, address: int, nbytes: int) -> None:
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 3}
        setattr(self, protocol, interface)

    def on_release(self, action: Any, *arguments: object) -> None:
        # At exit a transport's thread may still use the memory, and the system takes it anyway.
        weakref.finalize(self, action, *arguments).atexit = False


def allocate_gpu(device: torch.device, nbytes: int) -> torch.Tensor:
    try:
        address = cuda_driver.allocate(device.index, nbytes)
    except ConfigError as error:
        raise ConfigError(
            f"cannot allocate a pool of {nbytes:,} bytes on {device} ({error}); "
            "make the pool smaller, or have the engine leave more memory free"
        ) from error
    owner = _Owner("__cuda_array_interface__", address, nbytes)
    owner.on_release(cuda_driver.free, device.index, address)
    return torch.as_tensor(owner, device=device)


def allocate_host(nbytes: int) -> np.ndarray:
    """Allocate in huge pages where the system gives them: NIXL pins every page that it writes."""
    problem = f"cannot allocate a pool of {nbytes:,} bytes in host memory"
    available = _available_bytes()
    if available is not None and nbytes > available:
        # The mapping would succeed, and touching it would get the process killed.
        raise ConfigError(f"{problem}: {available:,} are available; make the pool smaller")
    try:
        mapping = mmap.mmap(-1, nbytes + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"{problem} ({error}); make the pool smaller") from error
    # A kernel without transparent huge pages refuses this.
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, dtype=np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    memory = whole[start : start + nbytes]
    # Each page is touched now, so that the first transfer meets no page faults.
    memory[:: mmap.PAGESIZE] = 0
    return memory


def pin(memory: np.ndarray, device: torch.device) -> tuple[torch.Tensor, int]:
    """Return a tensor that keeps the memory pinned, and its address as the GPU sees it."""
    address = memory.ctypes.data
    try:
        mapped = cuda_driver.pin(device.index, address, memory.nbytes)
    except ConfigError as error:
        raise ConfigError(
            f"cannot pin {memory.nbytes:,} bytes of host memory for {device} ({error}); "
            "make the pool smaller, or put it on the GPU"
        ) from error
    owner = _Owner("__array_interface__", address, memory.nbytes)
    owner.on_release(_unpin, device.index, memory)
    return torch.from_numpy(np.asarray(owner)), mapped


def _unpin(index: int, memory: np.ndarray) -> None:
    # Taking the array, not its address, keeps it mapped until it is unpinned.
    cuda_driver.unpin(index, memory.ctypes.data)


def _available_bytes() -> int | None:
    with suppress(OSError):
        for line in Path("/proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                return int(line.split()[1]) * 1024
    return None
