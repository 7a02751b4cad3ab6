"""A set of keys that is searched with a whole packed prompt at once, and makes no Python objects.

It may lack a key that was added, and never has one that was not. So the index stays the truth.
"""

from __future__ import annotations

import mmap
import sys

from pdtransfer import native
from pdtransfer.keys import KEY_BYTES

_BUCKET_BYTES = 64  # four keys, in one cache line
_MOST_BUCKETS = 1 << 18
_EMPTY = bytes(KEY_BYTES)


class KeyTable:
    def __init__(self, most_keys: int) -> None:
        # With four buckets for each key, about one key in 10,000 finds its own full.
        self._buckets = min(1 << (4 * most_keys - 1).bit_length(), _MOST_BUCKETS)
        self._table = mmap.mmap(-1, self._buckets * _BUCKET_BYTES, mmap.MAP_PRIVATE)
        self._address = native.address(self._table)

    def add(self, key: bytes) -> None:
        self._replace(key, (key, _EMPTY), key)

    def discard(self, key: bytes) -> None:
        self._replace(key, (key,), _EMPTY)

    def leading(self, packed: bytes) -> int:
        """How many of the first keys it has."""
        library, count = native.library, len(packed) // KEY_BYTES
        return (
            library.pdt_leading_keys(self._address, self._buckets, packed, count) if library else 0
        )

    def _replace(self, key: bytes, choices: tuple[bytes, ...], new: bytes) -> None:
        first = int.from_bytes(key[:4], sys.byteorder) % self._buckets * _BUCKET_BYTES
        for old in choices:
            for at in range(first, first + _BUCKET_BYTES, KEY_BYTES):
                if self._table[at : at + KEY_BYTES] == old:
                    self._table[at : at + KEY_BYTES] = new
                    return
