"""A stopwatch and a busy thread. They need only the standard library, so peers use them too."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

WARM_UPS = 3  # So many transfers come before the first that is timed.


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


class BusyThread:
    """Once started, it never gives up the GIL of its own accord between `resume` and `pause`.

    Pause it when the clock stops, or checking the bytes takes minutes.
    """

    def __init__(self) -> None:
        self._is_on = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._spin, daemon=True).start()

    def resume(self) -> None:
        self._is_on.set()

    def pause(self) -> None:
        self._is_on.clear()

    def _spin(self) -> None:
        while self._is_on.wait():
            while self._is_on.is_set():
                pass
