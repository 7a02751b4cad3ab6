"""GPU memory and pinning, straight from the driver, so pools work without our CUDA library."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

from pdtransfer.errors import ConfigError

_PORTABLE_AND_MAPPED = 0x01 | 0x02


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise ConfigError(f"cannot load NVIDIA's driver: {error}") from error


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise ConfigError(text.value.decode() if text.value else f"CUDA error {status}")


@cache
def _primary_context(index: int) -> c_void_p:
    device = c_int()
    context = c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextmanager
def _on(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def allocate(index: int, nbytes: int) -> int:
    """Do what cudaMalloc does: make one allocation, which one IPC handle covers."""
    address = c_uint64()
    with _on(index):
        _call("cuMemAlloc_v2", byref(address), c_size_t(nbytes))
    return address.value


def pin(index: int, address: int, nbytes: int) -> int:
    """Do what cudaHostRegister does. Return the address at which kernels see the memory."""
    mapped = c_uint64()
    with _on(index):
        _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(nbytes), _PORTABLE_AND_MAPPED)
        _call("cuMemHostGetDevicePointer_v2", byref(mapped), c_void_p(address), 0)
    return mapped.value


# After a device error nothing can be given back, and a finalizer has nobody to tell.
def free(index: int, address: int) -> None:
    with suppress(ConfigError), _on(index):
        _call("cuMemFree_v2", c_uint64(address))


def unpin(index: int, address: int) -> None:
    with suppress(ConfigError), _on(index):
        # torch may still be copying through a view that has just been dropped.
        _call("cuCtxSynchronize")
        _call("cuMemHostUnregister", c_void_p(address))
