"""Runs two objects in two fresh processes, and calls their methods."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from pdtransfer.errors import DeadlineExceeded, PDError

_PATIENCE_S = 180


class ChildObject:
    """make(*arguments), in a process of its own."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, arguments), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, method: str, *arguments: Any) -> None:
        self._pipe.send((method, arguments))

    def result(self) -> Any:
        if not self._pipe.poll(_PATIENCE_S):
            raise DeadlineExceeded(f"a benchmark's process said nothing for {_PATIENCE_S} s")
        try:
            value = self._pipe.recv()
        except (EOFError, OSError):
            raise PDError("a benchmark's process died; its output is above") from None
        if isinstance(value, PDError):
            raise value
        return value

    def __call__(self, method: str, *arguments: Any) -> Any:
        self.begin(method, *arguments)
        return self.result()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._pipe.close()
        self._process.join(10)
        self.kill()


@contextlib.contextmanager
def pair(make: Callable[..., Any], *arguments: Any) -> Iterator[tuple[ChildObject, ChildObject]]:
    """A child with make("sender", *arguments), and one with make("receiver", *arguments)."""
    with (
        contextlib.closing(ChildObject(make, "sender", *arguments)) as sender,
        contextlib.closing(ChildObject(make, "receiver", *arguments)) as receiver,
    ):
        yield sender, receiver


def _serve(pipe: Connection, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        try:
            subject = make(*arguments)
            while True:
                method, arguments = pipe.recv()
                pipe.send(getattr(subject, method)(*arguments))
        except PDError as error:
            pipe.send(error)
