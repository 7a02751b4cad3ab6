"""What the loop needs of a state machine."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any

from pdtransfer.core.actions import Caller
from pdtransfer.core.messages import Message
from pdtransfer.errors import PDError, TransferFailed

log = logging.getLogger("pdtransfer")


class Machine(ABC):
    """An unreadable message, or a socket that could not be opened, comes as a PDError."""

    # These actions wait to be carried out.
    out: list[Any]
    tick_s: float

    def on_request(self, caller: Caller, message: Message | PDError, now: float) -> None:
        """A message has come to a port at which we listen."""
        return None

    def on_reply(self, host: str, port: int, message: Message | PDError, now: float) -> None:
        """A port that we sent a request to has answered."""
        return None

    @abstractmethod
    def advance(self, now: float) -> None:
        """Act on all that has happened since the last call."""

    @abstractmethod
    def tick(self, now: float) -> None:
        """Enforce deadlines. It is called every `tick_s`."""

    @abstractmethod
    def close(self, error: PDError, now: float) -> None:
        """Fail what is unfinished."""

    @abstractmethod
    def is_quiet(self, closing_s: float) -> bool:
        """Whether a machine that was closed that long ago has nothing left to wait for."""


class SendFuture(Future[Any]):
    """This ends when the other side has a step's chunks. `blocks_free` may end sooner, or later."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks_free: Future[None] = Future()


def as_failure(error: Exception) -> PDError:
    """Whatever one request's step raises fails that request, and must not stop the loop."""
    if isinstance(error, PDError):
        return error
    log.error("a request fails after an unexpected error", exc_info=error)
    return TransferFailed(f"an unexpected error: {error!r}")
