"""Chained SHA-256 over token ids: native where it can be, and the same where it cannot."""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_int64
from hashlib import sha256

from pdtransfer import native

DIGEST_BYTES = 32
TOKEN_BYTES = 4
_SAMPLES = [0, 1, (1 << 30) - 1]


def _lists_are_readable() -> bool:
    """Whether lists and ints are laid out as csrc/host_list.h has them. Without a GIL, none is."""
    sizes = object.__basicsize__, int.__basicsize__, int.__itemsize__, list.__basicsize__
    if (sys.implementation.name, sys.byteorder, sizes) != ("cpython", "little", (16, 24, 4, 40)):
        return False
    items = [*_SAMPLES, -1, -1000, 1 << 30]
    length, array = (c_int64 * 2).from_address(id(items) + 16)
    if length != len(items) or (c_int64 * length).from_address(array)[:] != [*map(id, items)]:
        return False
    zero, one, most, *others = (c_int64.from_address(id(x) + 16).value for x in items)
    digit = ctypes.c_uint32.from_address(id(items[2]) + 24).value
    return not {one, most} & {zero, *others} and digit == items[2]


_reads_lists = _lists_are_readable()


def chain(seed: bytes, data: bytes | bytearray, size: int, keep: int = DIGEST_BYTES) -> bytes:
    """The first `keep` bytes of a digest for each whole chunk of `size` tokens in `data`.

    Each is the SHA-256 of the digest before it, or of `seed`, followed by the chunk.
    """
    step = size * TOKEN_BYTES
    chunks = len(data) // step
    if native.library and chunks > 1:
        out = bytearray(chunks * keep)
        tokens = data if isinstance(data, bytes) else native.address(data)
        if native.library.pdt_chain(seed, tokens, size, chunks, keep, native.address(out)):
            return bytes(out)
    digests = []
    for start in range(0, chunks * step, step):
        seed = sha256(seed + data[start : start + step]).digest()
        digests.append(seed[:keep])
    return b"".join(digests)


def chain_list(seed: bytes, tokens: object, size: int, keep: int) -> bytes | None:
    """`chain`, straight from a list of ordinary token ids. None for anything else."""
    library = native.library if _reads_lists else None
    if not (library and type(tokens) is list and (count := len(tokens)) >= size):
        return None
    out = bytearray(count // size * keep)
    done = library.pdt_chain_tokens(seed, tokens, _SAMPLES, size, keep, native.address(out), count)
    return bytes(out) if done else None


def int32s(tokens: object) -> bytearray | None:
    """A list of ordinary token ids as 32-bit integers. None for anything else."""
    library = native.library if _reads_lists else None
    if not (library and type(tokens) is list and (count := len(tokens))):
        return None
    out = bytearray(count * TOKEN_BYTES)
    return out if library.pdt_read_tokens(tokens, _SAMPLES, native.address(out), count) else None
