"""One byte of shared memory: whether a staged transfer lies in a decoder's pool.

Its request has no params, so it looks like any plain one. To ask the workers about each of those
would cost it a step, and an idle engine takes no steps in which they could say so unasked.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable


class StagedFlag:
    """The scheduler's end. It stays set unless rank 0 runs on this host and clears it."""

    def __init__(self) -> None:
        fd, self.path = tempfile.mkstemp(prefix="pdtransfer-", dir="/dev/shm")
        with open(fd, "r+b", buffering=0) as file:
            file.write(b"\1")
            self._byte = mmap.mmap(fd, 1)
        # For when the workers have had their chance to open it. Both ends keep their mappings.
        self.unlink = weakref.finalize(self, os.unlink, self.path)

    def __bool__(self) -> bool:
        return bool(self._byte[0])


def flag_writer(path: str) -> Callable[[bool], None] | None:
    """The worker's end, or None on another host than the scheduler's."""
    try:
        with open(path, "r+b") as file:
            byte = mmap.mmap(file.fileno(), 1)
    except FileNotFoundError:
        return None
    return lambda is_set: byte.__setitem__(0, is_set)
