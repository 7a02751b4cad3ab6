"""What both machines need to tell a queue from a fault."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import TypeVar

T = TypeVar("T")


class Pulse:
    """When an engine last showed progress. Our own thread outlives a hung GPU, so that it runs
    proves nothing."""

    def __init__(self) -> None:
        self.at = -inf
        self._steps = 0

    def take(self, steps: int, now: float, *, is_paused: bool) -> None:
        """Look at the engine's count of steps. A pause that it has declared counts as progress."""
        if is_paused or steps != self._steps:
            self.at = now
        self._steps = steps


class Reprieve:
    """Two engines can each hold what the other needs, and then one request's end frees the rest.

    So of the waits that run out together, the youngest ends first. The others end a little later,
    unless progress has renewed them by then.
    """

    def __init__(self, length_s: float) -> None:
        self._length_s = length_s
        self._ends_at = -inf

    def choose(self, overdue: list[T], began_at: Callable[[T], float], now: float) -> list[T]:
        """Return those of the overdue that must end now."""
        if not overdue or now < self._ends_at:
            return []
        if now < self._ends_at + self._length_s:
            return overdue
        self._ends_at = now + self._length_s
        return [max(overdue, key=began_at)]
