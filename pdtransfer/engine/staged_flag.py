"""One byte of shared memory: whether a staged transfer lies in a decoder's pool.

Its request has no params, so it looks like any plain one. To ask the workers about each of those
would cost it a step, and an idle engine takes no steps in which they could say so unasked.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable

from pdtransfer.runtime.shared_memory import SharedMemory, attach


class StagedFlag:
    """The scheduler's end. It stays set unless rank 0 runs on this host and clears it."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        shared = SharedMemory(self.name, 1)
        self._byte = shared.memory
        self._byte[0] = True
        # Call this once the workers have had their chance to attach. Both ends keep their mappings.
        self.stop_sharing = weakref.finalize(self, shared.close)

    @property
    def is_set(self) -> bool:
        return bool(self._byte[0])


def flag_writer(name: str) -> Callable[[bool], None] | None:
    """Return the worker's end, or None on another host than the scheduler's."""
    byte = attach(name)
    if byte is None:
        return None

    def write(is_set: bool) -> None:
        byte[0] = is_set

    return write
