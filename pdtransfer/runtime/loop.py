"""One thread that runs a state machine, its sockets and its kernel jobs.

Everything happens on that thread, because each hand-off between threads costs tens of
microseconds and a fight for the GIL.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from time import monotonic
from typing import Any

from pdtransfer.core import messages as wire
from pdtransfer.core.receive.inbound import Caller, Problem, Reply
from pdtransfer.core.send.outbound import Send
from pdtransfer.errors import Closed, PDError, ProtocolError, TransferFailed, UsageError
from pdtransfer.memory.job import Job
from pdtransfer.runtime.hub import Hub
from pdtransfer.runtime.sockets import Socket

log = logging.getLogger("pdtransfer")

JobsDone = Callable[[list[list[int]] | PDError, float], None]

_MOST_ENVELOPE_FRAMES = 4
_LOGS_PER_TICK = 20
# One event soon follows another, and a core that sleeps is slow to wake and comes back cold.
AWAKE_S = 0.002


def as_failure(error: Exception) -> PDError:
    """Whatever one request's step raises fails that request, and must not stop the loop."""
    if isinstance(error, PDError):
        return error
    log.error("a request fails after an unexpected error", exc_info=error)
    return TransferFailed(f"an unexpected error: {error!r}")


class Loop(ABC):
    role: str
    out: list[Any]  # the machine's actions
    decode: Callable[[bytes], wire.Message] = staticmethod(wire.decode)

    def __init__(self, secret: str | None, tick_s: float, shutdown_s: float) -> None:
        self.tick_s, self._shutdown_s = tick_s, shutdown_s
        self.hub = Hub(secret)
        self.performers: dict[type, Callable[[Any], None]] = {
            Reply: self._reply,
            Send: self._send,
            Problem: self._log,
        }
        self._lock = threading.RLock()  # guards the machine; never held across a wait or a copy
        self._calls: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._jobs: deque[tuple[list[Job], JobsDone]] = deque()
        self._futures: dict[Future[Any], None] = {}
        self._sleeping = False
        self._closing = False
        self._close_by: float | None = None
        self.is_stopped = False
        self._logs_left = _LOGS_PER_TICK
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name=f"pd-{self.role}", daemon=True)

    # ---- for a subclass to fill in

    @abstractmethod
    def advance(self, now: float) -> None: ...

    @abstractmethod
    def tick(self, now: float) -> None: ...

    @abstractmethod
    def on_request(self, caller: Caller, message: wire.Message | PDError, now: float) -> None: ...

    @abstractmethod
    def on_reply(
        self, host: str, port: int, message: wire.Message | PDError, now: float
    ) -> None: ...

    @abstractmethod
    def fail_all(self, error: PDError, now: float) -> None: ...

    @abstractmethod
    def is_quiet(self, closing_s: float) -> bool:
        """Whether a loop that began to close that long ago has nothing left to wait for."""

    def poll(self, now: float) -> tuple[float, Job | None]:
        """Look at what gives no signal. Returns how soon to look again, and a job to wait for."""
        return self.tick_s, None

    def flush(self) -> None:
        """Called after each round of actions, for those that are better done together."""
        return None

    def spin(self, spin_s: float, timeout_s: float) -> bool:
        """Wait for the hub, at first without sleeping. False if that is not to be done here."""
        return False

    def enter_thread(self) -> None:
        return None

    @abstractmethod
    def release_resources(self) -> None: ...

    # ---- for other threads

    def start(self) -> None:
        self._thread.start()
        atexit.register(self.close)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Start once a subclass is set up. If that fails, give back its ports and memory."""
        try:
            yield
        except BaseException:
            self._tear_down()
            raise
        self.start()

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Have function(*arguments, now) run on the machine soon. This does not wait."""
        self._calls.append((function, arguments))
        if self._sleeping:
            self._sleeping = False
            self.hub.wake()

    @contextlib.contextmanager
    def machine_lock(self) -> Iterator[float]:
        """Use the machine from this thread, after all earlier calls. Yields the time."""
        self._check_process()
        with self._lock:
            now = monotonic()
            changed = self._run_calls(now)
            yield now
            if changed or self.out:
                self.call(_nothing)

    def track(self, future: Future[Any]) -> None:
        """Make sure that a future ends, even if the loop stops first."""
        self.check_open()
        future.set_running_or_notify_cancel()
        self._futures[future] = None
        if self.is_stopped:
            self.resolve(future, self._closed())

    def check_open(self) -> None:
        self._check_process()
        if self._closing or self.is_stopped:
            raise self._closed()

    def resolve(self, future: Future[Any], outcome: object) -> None:
        if self._futures.pop(future, True) is None:
            if isinstance(outcome, PDError):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child has the objects, but not the thread
        timeout_s = self._shutdown_s
        if not self._closing:
            self._closing = True
            atexit.unregister(self.close)
            self.call(self._begin_to_close)
        if threading.current_thread() is not self._thread:
            self._thread.join(0.95 * timeout_s)
            self._end_futures(self._closed())

    # ---- for the loop's own thread

    def serve(self, host: str, port: int, setting: str) -> int:
        return self.hub.listen(host, port, setting, self._read_request)

    def watch(self, jobs: list[Job], done: JobsDone) -> None:
        """Call `done` with the checksums once these jobs, the stream's latest, have run."""
        self._jobs.append((jobs, done))

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError(
                f"this {self.role} was made before a fork, and its thread is in the parent: make "
                "a new one in this process, or use multiprocessing's spawn method"
            )

    def _run(self) -> None:
        error: PDError = self._closed()
        try:
            self.enter_thread()
            self._loop()
        except Exception as cause:
            log.exception("the %s stopped", self.role)
            error = PDError(f"the {self.role} stopped after an internal error: {cause!r}")
        finally:
            self.is_stopped = True
            try:
                self._tear_down()
            finally:
                self._end_futures(error)

    def _loop(self) -> None:
        hub, out, performers, tick_s = self.hub, self.out, self.performers, self.tick_s
        tick_at = monotonic() + tick_s
        closing_at, awake_until = None, 0.0
        while True:
            now = monotonic()
            patience_s, job = self.poll(now)
            with self._lock:
                job = self._collect_jobs(now) or job
                if self._run_calls(now) or hub.has_input:
                    awake_until = now + AWAKE_S
                hub.read()
                if now >= tick_at:
                    tick_at, self._logs_left = now + tick_s, _LOGS_PER_TICK
                    self.tick(now)
                    hub.hang_up_idle(now)
                self.advance(now)
                actions = out[:]
                out.clear()
            for action in actions:
                performers[type(action)](action)
            self.flush()
            if self._close_by is not None and not self._calls and not actions:
                closing_at = closing_at or now
                if now >= self._close_by or (not self._jobs and self.is_quiet(now - closing_at)):
                    return
                patience_s = min(patience_s, 0.01)
            self._sleeping = True
            if actions or self._calls or hub.has_input:
                hub.wait(0)
            else:
                self._rest(job, awake_until - now, max(0.0, min(patience_s, tick_at - now)))
            self._sleeping = False

    def _rest(self, job: Job | None, awake_s: float, timeout_s: float) -> None:
        if job:
            job.wait(self.hub.fd, timeout_s)
            timeout_s = 0
        elif timeout_s and awake_s > 0 and self.spin(awake_s, timeout_s):
            timeout_s = 0
        self.hub.wait(timeout_s)

    def _begin_to_close(self, now: float) -> None:
        self._close_by = now + 0.7 * self._shutdown_s
        self.fail_all(self._closed(), now)

    def _run_calls(self, now: float) -> bool:
        count = len(self._calls)
        for _ in range(count):
            function, arguments = self._calls.popleft()
            function(*arguments, now)
        return count > 0

    def _collect_jobs(self, now: float) -> Job | None:
        """Returns the job to wait for next."""
        while self._jobs:
            jobs, done = self._jobs[0]
            result: list[list[int]] | PDError
            try:
                # A job without bytes is born done, so the last says nothing of the others.
                if running := [job for job in jobs if not job.done()]:
                    return running[-1]
                result = [job.checksums() for job in jobs]
            except Exception as error:
                result = as_failure(error)
            self._jobs.popleft()
            done(result, now)
        return None

    def _read_request(self, socket: Socket, frames: list[bytes]) -> None:
        self._run_calls(monotonic())  # a peer may have heard that such a call has returned
        message = self._decode(frames[-1])
        if len(frames) > _MOST_ENVELOPE_FRAMES:
            frames, message = [*frames[:2], b""], ProtocolError("a message must be one frame")
        self.on_request((socket, frames[:-1]), message, monotonic())

    def _read_reply(self, host: str, port: int, socket: Socket, frames: list[bytes]) -> None:
        self.on_reply(host, port, self._decode(frames[-1]), monotonic())

    def _reply(self, action: Reply) -> None:
        socket, envelope = action.caller
        self.hub.send(socket, *envelope, wire.encode(action.message))

    def _send(self, action: Send) -> None:
        host, port, message = action
        reader = functools.partial(self._read_reply, host, port)
        try:
            socket = self.hub.connection(host, port, monotonic(), reader)
        except Exception as error:
            return self.call(self.on_reply, host, port, as_failure(error))
        self.hub.send(socket, b"", wire.encode(message))

    def _log(self, problem: Problem) -> None:
        req_id, error = problem
        self._logs_left -= 1
        routine = error.code in ("cancelled", "closed") or self._logs_left < 0
        who = f"request {req_id!r}" if req_id else "a peer's message"
        level = logging.DEBUG if routine else logging.WARNING
        log.log(level, "%s: %s failed (%s): %s", self.role, who, error.code, error)

    def _tear_down(self) -> None:
        self.hub.close(linger_s=min(0.25, 0.1 * self._shutdown_s))
        self.release_resources()

    def _end_futures(self, error: PDError) -> None:
        for future in list(self._futures):
            self.resolve(future, error)

    def _closed(self) -> Closed:
        return Closed(f"the {self.role} is closed")

    def _decode(self, data: bytes) -> wire.Message | PDError:
        try:
            return self.decode(data)
        except PDError as error:
            return error


def _nothing(now: float) -> None:
    pass
