"""The host library's functions on keys, for code that runs without torch. See csrc/api.h.

Their calls keep the GIL. Whoever uses them also works without them, where `library` is None.
"""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_void_p, py_object
from mmap import mmap
from pathlib import Path
from typing import Any

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "pdt_chain": (c_int, c_char_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "pdt_chain_tokens": (
        c_int,
        c_char_p,
        py_object,
        py_object,
        c_int64,
        c_int64,
        c_void_p,
        c_int64,
    ),
    "pdt_read_tokens": (c_int, py_object, py_object, c_void_p, c_int64),
    "pdt_leading_keys": (c_int64, c_void_p, c_int64, c_char_p, c_int64),
}


def _load() -> ctypes.PyDLL | None:
    try:
        loaded = ctypes.PyDLL(str(Path(__file__).parent / "memory" / "libpdt_host.so"))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (AttributeError, OSError):
        return None
    return loaded


library = _load()


def address(buffer: bytearray | mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
