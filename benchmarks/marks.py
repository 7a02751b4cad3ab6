"""Notes when things happen in a process, in the file that $MARKS_FILE names.

A line is a time on the host's monotonic clock, who did it, and what. Run as a program, this is
`pdtransfer` with the proxy's events noted.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

WRITE_EVERY_S = 0.5  # Not at each mark: a write would hand the GIL to another thread.

_marks: deque[tuple[float | Callable[[], float], str, str]] = deque()


def mark(who: str, what: str, when: Callable[[], float] | None = None) -> None:
    """`when` is for a time that is known only later."""
    _marks.append((when or time.monotonic(), who, what))
    _start_writer(os.getpid())


def before(owner: type, method: str, note: Callable[..., object]) -> None:
    """Have `note` called with the arguments of each call of that method."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def noted(*arguments: Any, **options: Any) -> Any:
        note(*arguments)
        return original(*arguments, **options)

    setattr(owner, method, noted)


def after(owner: type, method: str, note: Callable[..., object]) -> None:
    """The same, with its object and its result."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def noted(self: object, *arguments: Any, **options: Any) -> Any:
        result = original(self, *arguments, **options)
        note(self, result)
        return result

    setattr(owner, method, noted)


def saying(who: str, what: str) -> Callable[..., None]:
    return lambda *_: mark(who, what)


@functools.cache
def _start_writer(pid: int) -> None:
    threading.Thread(target=_write, daemon=True).start()


def _write() -> None:
    while True:
        time.sleep(WRITE_EVERY_S)
        taken = [_marks.popleft() for _ in range(len(_marks))]
        lines = [f"{at() if callable(at) else at}\t{who}\t{what}\n" for at, who, what in taken]
        with open(os.environ["MARKS_FILE"], "ab", buffering=0) as file:
            file.write("".join(lines).encode())


if __name__ == "__main__":
    from pdtransfer.cli import main
    from pdtransfer.proxy.request.exchange import Exchange
    from pdtransfer.proxy.request.forwarded import Forwarded
    from pdtransfer.proxy.request.timeline import Timeline

    before(Exchange, "run", saying("proxy", "has read the request"))
    before(Forwarded, "to", saying("proxy", "asks the last engine"))
    before(Timeline, "server_timing", saying("proxy", "begins its answer"))
    main()
