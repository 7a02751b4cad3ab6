"""A cache client's state machine. Each operation is a generator, which reads from top to bottom.

An operation yields a request to the server and is resumed with the reply, or yields an `Until`.
While the server is silent every request fails at once. It is pinged until it is back.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from math import inf
from typing import Any, NamedTuple, TypeVar

from pdtransfer.cache.format import messages as wire
from pdtransfer.core.actions import Resolve, Send
from pdtransfer.core.base import Machine, as_failure, log
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import VERSION, Message
from pdtransfer.errors import (
    Closed,
    DeadlineExceeded,
    IncompatiblePeer,
    NotAllowed,
    PDError,
    PeerLost,
)

T = TypeVar("T")
AnyRequest = TypeVar("AnyRequest", bound=wire.Request)
Operation = Generator[Any, Any, T]

_PING_S = 0.5
_SILENCE_S = 3.0


class Until(NamedTuple):
    condition: Callable[[], bool]
    # The operation is resumed at its deadline too, and must then look at the condition itself.
    deadline: float = inf


class Outcome:
    """An action's `done`, for an operation to wait on."""

    def __init__(self) -> None:
        self._is_set = False
        self.value = None

    def __call__(self, value: Any, now: float) -> None:
        self._is_set = True
        self.value = value

    def has_ended(self) -> bool:
        return self._is_set

    def wait(self) -> Operation[Any]:
        yield Until(self.has_ended)
        if isinstance(self.value, PDError):
            raise type(self.value)(str(self.value))
        return self.value


class _Task(NamedTuple):
    operation: Operation[Any]
    futures: tuple[Future[Any], ...]


class ClientMachine(Machine):
    def __init__(self, name: str, server: tuple[str, int], limits: Limits, now: float) -> None:
        self._name = name
        self._server = server
        self.limits = limits
        self.now = now
        self._silence_s = min(_SILENCE_S, limits.lease_s)
        self._ping_s = min(_PING_S, self._silence_s / 4)
        self.out = []
        self.tick_s = self._ping_s / 2
        # This is the boot id of the server that answered last.
        self.boot = ""
        self.on_new_server: Callable[[str], None] = lambda boot: None
        self._numbers = itertools.count(1)
        # Each of these tasks can be resumed, with the reply or the error beside it.
        self._ready: deque[tuple[_Task, object]] = deque()
        # Each of these waits for the reply to the request with that number, until a deadline.
        self._asked: dict[int, tuple[_Task, float]] = {}
        self._waiting: list[tuple[_Task, Until]] = []
        self._heard_at = now
        self._ping_at = -inf
        # While this is set, every request fails with it.
        self._down: PDError | None = None

    @property
    def is_closed(self) -> bool:
        return isinstance(self._down, Closed)

    def run(self, operation: Operation[Any], futures: tuple[Future[Any], ...], now: float) -> None:
        """Start an operation. Its outcome ends those of the futures that it has not ended."""
        self._ready.append((_Task(operation, futures), None))

    def new_request(self, kind: type[AnyRequest], **fields: Any) -> AnyRequest:
        """Make a request with this client's name and a new number."""
        return kind(client=self._name, number=next(self._numbers), **fields)

    def finish(self, reply: wire.CacheResponse, **fields: Any) -> None:
        """End the claim that this reply opened."""
        message = wire.CacheFinish(
            client=self._name, number=reply.number, boot=reply.boot, **fields
        )
        self._send(message)

    def on_reply(self, host: str, port: int, message: Message | PDError, now: float) -> None:
        if self.is_closed:
            return
        if isinstance(message, wire.OtherVersion):
            message = wire.mismatch(client=VERSION, server=message.version)
        if isinstance(message, (IncompatiblePeer, NotAllowed, PeerLost)):
            # This cause says more than silence would, so silence must not take its place.
            self._heard_at = now
            self._go_down(message)
        elif isinstance(message, wire.CacheResponse):
            self._answered(message, now)
        else:
            self._go_down(PeerLost(f"what answers at {host}:{port} is no cache server"))

    def _answered(self, message: wire.CacheResponse, now: float) -> None:
        if self._down:
            log.warning("the cache server at %s:%d is back", *self._server)
        self._heard_at = now
        self._down = None
        asked = self._asked.pop(message.number, None)
        if message.boot != self.boot:
            if self.boot:
                self._fail_asked(PeerLost("the cache server restarted"))
            self.boot = message.boot
            self.on_new_server(message.boot)
        if asked:
            task, _ = asked
            outcome = message.error.error() if message.error else message
            self._ready.append((task, outcome))
        elif message.count or message.slots:
            # We have given up on this claim, so it should not keep its room.
            self.finish(message)

    def advance(self, now: float) -> None:
        self.now = now
        while True:
            waiting = self._waiting
            self._waiting = []
            for task, until in waiting:
                if until.condition() or now >= until.deadline:
                    self._ready.append((task, None))
                else:
                    self._waiting.append((task, until))
            if not self._ready:
                return
            while self._ready:
                self._resume(*self._ready.popleft())

    def tick(self, now: float) -> None:
        if now >= self._ping_at + self._ping_s:
            if now >= self._ping_at + 3 * self._ping_s:
                # It was we who were away, copying or pinning memory.
                self._heard_at = now
            self._ping_at = now
            self._send(wire.CachePing(client=self._name, number=0))
        if now >= self._heard_at + self._silence_s and not self.is_closed:
            host, port = self._server
            cause = "check that it is up, and that both sides have one secret"
            self._go_down(PeerLost(f"the cache server at {host}:{port} is silent: {cause}"))
        for number, (task, deadline) in list(self._asked.items()):
            if now >= deadline:
                del self._asked[number]
                error = DeadlineExceeded(
                    "the cache gave no answer within pd_allocation_timeout_sec"
                )
                self._ready.append((task, error))

    def close(self, error: PDError, now: float) -> None:
        for number in self._asked:
            self._send(wire.CacheFinish(client=self._name, number=number, boot=self.boot))
        self._down = error
        self._fail_asked(error)

    def is_quiet(self, closing_s: float) -> bool:
        return not (self._waiting or self._asked)

    def _send(self, message: wire.Request) -> None:
        host, port = self._server
        self.out.append(Send(host, port, message))

    def _go_down(self, error: PDError) -> None:
        if type(error) is not type(self._down):
            log.warning("%s. Meanwhile every lookup is a miss.", error)
        self._down = error
        self._fail_asked(error)

    def _fail_asked(self, error: PDError) -> None:
        self._ready.extend((task, error) for task, _ in self._asked.values())
        self._asked.clear()

    def _resume(self, task: _Task, outcome: object) -> None:
        operation = task.operation
        try:
            if isinstance(outcome, PDError):
                wanted = operation.throw(type(outcome)(str(outcome)))
            else:
                wanted = operation.send(outcome)
        except Exception as end:
            result = end.value if isinstance(end, StopIteration) else as_failure(end)
            self.out.extend(Resolve(future, result) for future in task.futures)
            return
        if isinstance(wanted, Until):
            self._waiting.append((task, wanted))
        elif self._down:
            self._ready.append((task, self._down))
        else:
            self._asked[wanted.number] = task, self.now + self.limits.allocation_s
            self._send(wanted)
