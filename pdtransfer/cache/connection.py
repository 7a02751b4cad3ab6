"""A client's line to the cache server. Each operation is a generator, run on the loop's thread.

It yields what it waits for, and is resumed with the outcome, or has a PDError thrown into it.
"""

from __future__ import annotations

import contextlib
import itertools
import uuid
from collections.abc import Callable, Generator
from concurrent.futures import Future
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pdtransfer.cache import messages as wire
from pdtransfer.config import PDConfig
from pdtransfer.core.messages import Message
from pdtransfer.core.receive.inbound import Caller
from pdtransfer.core.send.outbound import Send
from pdtransfer.core.spec import check_id, check_port
from pdtransfer.errors import Closed, ConfigError, DeadlineExceeded, PDError, PeerLost
from pdtransfer.memory.job import Job
from pdtransfer.model.keys import KEY_BYTES, KeyExtras, KeySpace, Tokens
from pdtransfer.runtime.engine_kv import snapshot
from pdtransfer.runtime.loop import Loop, as_failure, log

T = TypeVar("T")
Work = Generator[Any, Any, T]

_PING_S = 0.5
_SILENCE_S = 3.0
_POLL_S = 0.0002


class Until(NamedTuple):
    """Wait until `done()`. `job` can be slept on; `polled` is for what gives no signal at all."""

    done: Callable[[], bool]
    job: Job | None = None
    polled: bool = False


class _Task(NamedTuple):
    work: Work[Any]
    future: Future[Any]


class _Resume(NamedTuple):
    task: _Task
    outcome: object


def parse_address(address: str) -> tuple[str, int]:
    text = address.strip().removeprefix("tcp://")
    host, colon, port = text.rpartition(":")
    if not colon or (":" in host and not host.endswith("]")):
        host, port = text, str(wire.DEFAULT_PORT)
    try:
        return check_id("its host", host.strip("[]")), check_port("its port", port)
    except PDError as error:
        raise ConfigError(f"pd_cache_address: {error}; write host:port") from None


def keys_of(space: KeySpace, tokens: Tokens, extras: KeyExtras | None) -> bytes:
    """Hashed on the caller's thread, which takes little longer than copying a list for another."""
    flat = tokens if isinstance(tokens, (list, np.ndarray)) else snapshot(tokens)
    return space.prompt(flat, extras).packed_keys()[: wire.MAX_KEYS * KEY_BYTES]


class Connection(Loop):
    """While the server is silent every operation fails at once. It is pinged until it is back."""

    role = "cache client"
    decode = staticmethod(wire.decode)

    def __init__(self, config: PDConfig, address: str) -> None:
        self.config = config
        self._server = parse_address(address)
        self._silence_s = min(_SILENCE_S, config.pd_lease_sec)
        self._ping_s = min(_PING_S, self._silence_s / 4)
        super().__init__(config.pd_secret, self._ping_s / 2, config.pd_shutdown_timeout_sec)
        self.out = []
        self.performers[_Resume] = self._resume
        self.boot = ""  # of the server that answered last
        self._name, self._numbers = uuid.uuid4().hex, itertools.count(1)
        self._asked: dict[int, tuple[_Task, float]] = {}
        self._waits: list[tuple[_Task, Until]] = []
        self._heard_at, self._ping_at = monotonic(), 0.0
        self._down: PDError | None = None
        self.call(self.tick)

    def run(self, work: Work[T], future: Future[T] | None = None) -> Future[T]:
        """Start an operation. Any thread may."""
        future = future or Future()
        self.track(future)
        self.call(lambda now: self.out.append(_Resume(_Task(work, future), None)))
        return future

    def names(self) -> tuple[str, int]:
        """The first two fields of a new request."""
        return self._name, next(self._numbers)

    def finish(self, reply: wire.CacheResponse, **fields: Any) -> None:
        """End the claim that this reply opened. Any thread may."""
        message = wire.CacheFinish(self._name, reply.number, reply.boot, **fields)
        self.call(lambda now: self.out.append(Send(*self._server, message)))

    def finish_and_wait(self, reply: wire.CacheResponse, **fields: Any) -> Work[None]:
        """Like `finish`, and then all of the server's other clients see its effect."""
        message = wire.CacheFinish(self._name, reply.number, reply.boot, **fields)
        self.performers[Send](Send(*self._server, message))
        with contextlib.suppress(PDError):
            yield wire.CachePing(*self.names())

    def on_new_server(self, boot: str) -> None:
        return None

    # ---- the loop

    def on_reply(self, host: str, port: int, message: Message | PDError, now: float) -> None:
        if not isinstance(message, wire.CacheResponse):
            return self._go_down(PeerLost(f"what answers at {host}:{port} is no cache server"))
        if isinstance(self._down, Closed):
            return
        if self._down:
            log.warning("the cache server at %s:%d is back", host, port)
        self._heard_at, self._down = now, None
        asked = self._asked.pop(message.number, None)
        if message.boot != self.boot:
            if self.boot:
                self._fail_asked(PeerLost("the cache server restarted"))
            self.boot = message.boot
            self.on_new_server(message.boot)
        if asked:
            self.out.append(_Resume(asked[0], message.error.error() if message.error else message))
        elif message.count or message.slots:
            self.finish(message)  # we gave up on it, so it should not keep its room

    def on_request(self, caller: Caller, message: Message | PDError, now: float) -> None:
        """A client listens nowhere."""

    def advance(self, now: float) -> None:
        waits, self._waits = self._waits, []
        for task, until in waits:
            try:
                if until.done():
                    self.out.append(_Resume(task, None))
                else:
                    self._waits.append((task, until))
            except PDError as error:
                self.out.append(_Resume(task, error))

    def poll(self, now: float) -> tuple[float, Job | None]:
        jobs = [until.job for _, until in self._waits if until.job]
        polled = len(jobs) > 1 or any(until.polled for _, until in self._waits)
        return _POLL_S if polled else self.tick_s, jobs[0] if jobs else None

    def tick(self, now: float) -> None:
        if now >= self._ping_at + self._ping_s:
            if now >= self._ping_at + 3 * self._ping_s:
                self._heard_at = now  # it was we who were away, copying or pinning memory
            self._ping_at = now
            self.out.append(Send(*self._server, wire.CachePing(self._name, 0)))
        if now >= self._heard_at + self._silence_s:
            host, port = self._server
            cause = "check that it is up, and that both sides have one secret"
            self._go_down(PeerLost(f"the cache server at {host}:{port} is silent: {cause}"))
        for number in [n for n, (_, deadline) in self._asked.items() if now >= deadline]:
            error = DeadlineExceeded("the cache gave no answer within pd_allocation_timeout_sec")
            self.out.append(_Resume(self._asked.pop(number)[0], error))

    def fail_all(self, error: PDError, now: float) -> None:
        for number in self._asked:
            self.out.append(Send(*self._server, wire.CacheFinish(self._name, number, self.boot)))
        self._down = error
        self._fail_asked(error)

    def is_quiet(self, closing_s: float) -> bool:
        return not self._waits and not self.out

    def release_resources(self) -> None:
        return None

    def _go_down(self, error: PDError) -> None:
        if not self._down:
            log.warning("%s. Until it answers, every lookup is a miss.", error)
        self._down = error
        self._fail_asked(error)

    def _fail_asked(self, error: PDError) -> None:
        self.out.extend(_Resume(task, error) for task, _ in self._asked.values())
        self._asked.clear()

    def _resume(self, action: _Resume) -> None:
        task, outcome = action
        try:
            work = task.work
            wanted = work.throw(outcome) if isinstance(outcome, PDError) else work.send(outcome)
        except StopIteration as stop:
            return self.resolve(task.future, stop.value)
        except Exception as error:
            return self.resolve(task.future, as_failure(error))
        if isinstance(wanted, Until):
            self._waits.append((task, wanted))
        elif self._down:
            self.out.append(_Resume(task, type(self._down)(str(self._down))))
        else:
            self._asked[wanted.number] = task, monotonic() + self.config.pd_allocation_timeout_sec
            self.performers[Send](Send(*self._server, wanted))
