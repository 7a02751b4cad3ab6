"""Bounds the memory that bodies and answers take while they are in the proxy."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic

from pdtransfer.proxy.http.json_fields import LARGE_BYTES

# What is no larger is read before it is counted, as a connection's own buffers hold as much.
SMALL_BYTES = 1 << 16
_POLL_S = 0.02


class NoRoom(Exception):
    """The budget has too little left."""


class Budget:
    """Larger bodies may fill less of it, so that they never shut smaller ones out."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    def cost(self, size: int) -> int:
        """Count a body's copies: one for each engine, or of a large one only that for parsing it.

        A body that is too large for the budget passes while it is the only such one.
        """
        return min(2 * size + min(size, LARGE_BYTES), self.limit // 2)

    def ceiling(self, size: int) -> int:
        """Return how full the budget may be with a body of this size in it."""
        if size <= SMALL_BYTES:
            return self.limit
        if size < LARGE_BYTES:
            return self.limit * 7 // 8
        return self.limit * 3 // 4


class Hold:
    """The part of a budget that one body or answer has."""

    def __init__(self, budget: Budget, make_way: Callable[[], object] = lambda: None) -> None:
        """`make_way` may turn away another request, while this one waits for room."""
        self._budget = budget
        self._make_way = make_way
        self._cost = 0
        self.size = 0

    def fits(self, size: int) -> bool:
        budget = self._budget
        return budget.used - self._cost + budget.cost(size) <= budget.ceiling(size)

    def resize(self, size: int) -> None:
        """Count so many bytes from now on, whether or not they fit."""
        cost = self._budget.cost(size)
        self._budget.used += cost - self._cost
        self._cost = cost
        self.size = size

    async def take(self, size: int, wait_s: float) -> None:
        """Resize once the bytes fit. Raise NoRoom if they do not within that time."""
        deadline = monotonic() + wait_s
        while not self.fits(size):
            if monotonic() >= deadline:
                raise NoRoom
            self._make_way()
            await asyncio.sleep(_POLL_S)
        self.resize(size)
