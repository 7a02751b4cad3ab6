"""Loads the native libraries. csrc/api.h is the other half of this file."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_double, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from pdtransfer.errors import ConfigError, PDError, TransferFailed, UsageError

ABI = 6
PENDING = 1
_USAGE = -1

# A signature has the type of the result, and then those of the arguments.
_Signatures = dict[str, tuple[Any, ...]]
_HOST: _Signatures = {
    "pdt_host_copy": (c_int, c_char_p, c_void_p),
    "pdt_host_scan": (c_int, c_char_p, c_void_p),
    "pdt_host_decompress": (c_int, c_void_p, c_int64, c_void_p, c_int64),
    "pdt_check_copy": (c_int, c_char_p),
    "pdt_check_scan": (c_int, c_char_p),
    "pdt_host_limit_width": (c_int, c_int),
    "pdt_host_huge_pages": (c_int64, c_void_p, c_int64, c_int64),
}
_CUDA: _Signatures = {
    "pdt_cuda_probe": (c_int,),
    "pdt_stream_open": (c_int, c_int, c_int, c_void_p, c_void_p),
    "pdt_stream_drain": (c_int, c_void_p),
    "pdt_stream_free": (None, c_void_p),
    "pdt_stream_record_event": (c_int, c_void_p, c_void_p, c_void_p),
    "pdt_stream_wait_event": (c_int, c_void_p, c_void_p),
    "pdt_stream_fence": (c_int, c_void_p, c_void_p),
    "pdt_stream_copy": (c_int, c_void_p, c_char_p, c_int, c_void_p),
    "pdt_stream_scan": (c_int, c_void_p, c_char_p, c_int, c_void_p),
    "pdt_event_free": (None, c_int, c_void_p),
    "pdt_job_poll": (c_int, c_void_p, c_void_p),
    "pdt_job_wait": (None, c_void_p, c_int, c_double),
    "pdt_job_free": (None, c_void_p),
    "pdt_wait": (None, c_int, c_double, c_double),
}


class Library:
    """One library, seen twice: calls through `quick` keep the GIL, those through `slow` free it.

    Beside a busy Python thread, getting the GIL back takes 5 ms, so short calls never let it go.
    """

    def __init__(self, path: Path, signatures: _Signatures) -> None:
        try:
            self.quick = ctypes.PyDLL(str(path))
            self.slow = ctypes.CDLL(str(path))
        except OSError as error:
            raise ConfigError(f"cannot load {path.name} ({error}); reinstall pdtransfer") from error
        if self.quick.pdt_abi() != ABI:
            raise ConfigError(f"{path} was built from other sources; reinstall pdtransfer")
        self.quick.pdt_error.restype = c_char_p
        for view in (self.quick, self.slow):
            for name, (result, *arguments) in signatures.items():
                function = getattr(view, name)
                function.restype = result
                function.argtypes = arguments

    def error(self, status: int) -> PDError:
        """Return the error behind a negative status that this thread has just been given."""
        kind = UsageError if status == _USAGE else TransferFailed
        return kind(self.quick.pdt_error().decode(errors="replace"))


@cache
def host_library() -> Library:
    return Library(Path(__file__).with_name("libpdt_host.so"), _HOST)


@cache
def cuda_library() -> Library:
    path = Path(__file__).with_name("libpdt_cuda.so")
    if not path.exists():
        raise ConfigError("not built; reinstall pdtransfer with nvcc on the PATH or CUDA_HOME set")
    library = Library(path, _CUDA)
    if status := library.slow.pdt_cuda_probe():
        raise ConfigError(f"built, but {library.error(status)}")
    return library


def kernels() -> dict[str, str]:
    """Say of "cuda" and of "cpp" that it is "usable", or else "unusable: " and the reason."""
    report = {}
    for name, load in (("cuda", cuda_library), ("cpp", host_library)):
        try:
            load()
            report[name] = "usable"
        except ConfigError as error:
            report[name] = f"unusable: {error}"
    return report
