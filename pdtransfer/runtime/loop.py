"""One thread that runs a state machine, its sockets and its mover.

Everything happens on that thread, because each hand-off between threads costs tens of
microseconds and a fight for the GIL. Other threads have three ways in: `call`, which does not wait,
`machine_lock`, for a question whose answer is needed at once, and `send_at_once`.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from time import monotonic
from typing import Any, TypeVar

from pdtransfer.config import PDConfig
from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Problem, Push, Reply, Resolve, Send
from pdtransfer.core.base import Machine, SendFuture, as_failure, log
from pdtransfer.core.limits import Limits
from pdtransfer.errors import Closed, NotAllowed, PDError, ProtocolError, UsageError
from pdtransfer.runtime.mover import Mover
from pdtransfer.runtime.network.hub import Hub
from pdtransfer.runtime.network.sockets import Frames, Socket

AnyFuture = TypeVar("AnyFuture", bound=Future[Any])
Performers = Mapping[type, Callable[[Any], None]]

_MOST_ENVELOPE_FRAMES = 4
# A proxy may run as another user. Its pings and cancels give nothing away.
_FROM_ANY_USER = (wire.StatusRequest, wire.CancelRequest)
_LOGS_PER_TICK = 20
# One event soon follows another, and a core that sleeps is slow to wake and comes back cold.
_AWAKE_S = 0.002


def limits_of(config: PDConfig) -> Limits:
    return Limits(
        allocation_s=config.pd_allocation_timeout_sec,
        lease_s=config.pd_lease_sec,
        progress_s=config.pd_progress_timeout_sec,
        quarantine_s=config.pd_quarantine_sec,
        waiting_requests=config.pd_max_waiting_requests,
    )


class Loop:
    def __init__(
        self, role: str, config: PDConfig, decode: Callable[[bytes], wire.Message] = wire.decode
    ) -> None:
        self.role = role
        self._decoder = decode
        self._shutdown_s = config.pd_shutdown_timeout_sec
        self.hub = Hub(config.pd_secret, config.pd_trusted_network)
        # These are released when the loop has stopped.
        self.resources = contextlib.ExitStack()
        self.is_stopped = False
        # This lock guards the machine, and the sockets that `_send` uses. It is never held
        # across a wait or a copy.
        self._lock = threading.RLock()
        self._calls: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._futures: dict[Future[Any], None] = {}
        self._sleeping = False
        self._closing = False
        self._closed_at: float | None = None
        self._logs_left = _LOGS_PER_TICK
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name=f"pd-{role}", daemon=True)

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Wrap the code before `start`. If that fails, ports and resources are given back."""
        try:
            yield
        except BaseException:
            self._tear_down()
            raise

    def listen(self, host: str, port: int, setting: str) -> int:
        """Open a port for the machine's `on_request`. After `start`, this needs the lock."""
        return self.hub.listen(host, port, setting, self._read_request)

    def start(
        self, machine: Machine, mover: Mover | None = None, performers: Performers | None = None
    ) -> None:
        """`performers` carry out the actions that are neither the loop's nor the mover's."""
        self._machine = machine
        self._mover = mover
        self._performers: Performers = {
            Send: self._send,
            Reply: self._reply,
            Push: self._push,
            Resolve: lambda action: self._resolve(*action),
            Problem: self._log,
            **(mover.performers if mover else {}),
            **(performers or {}),
        }
        self._thread.start()
        atexit.register(self.close)

    # ---- for other threads

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Have function(*arguments, now) run on the machine soon."""
        self._calls.append((function, arguments))
        if self._sleeping:
            self._sleeping = False
            self.hub.wake()

    def send_at_once(self, function: Callable[..., None], *arguments: Any) -> None:
        """Do as `call`, but on this thread, and send the messages from here too.

        That saves the wait for the GIL. Each action of the `function` must be a Send, and its
        machine must have no Reply and no Push, whose sockets the lock does not guard.
        """
        with self.machine_lock() as now:
            if self.is_stopped:
                return
            out = self._machine.out
            earlier = len(out)
            function(*arguments, now)
            for action in out[earlier:]:
                self._send(action)
            del out[earlier:]
        # A send can swallow the signal of a reply.
        self.wake()

    def wake(self) -> None:
        self.call(lambda now: None)

    @contextlib.contextmanager
    def machine_lock(self) -> Iterator[float]:
        """Use the machine from this thread, after all earlier calls. Yield the time."""
        self._check_process()
        with self._lock:
            now = monotonic()
            changed = self._run_calls(now)
            yield now
            if changed or self._machine.out:
                self.wake()

    def track(self, future: AnyFuture) -> AnyFuture:
        """Make sure that a future ends, even if the loop stops first."""
        self.check_open()
        futures: list[Future[Any]] = [future]
        if isinstance(future, SendFuture):
            futures.append(future.blocks_free)
        for each in futures:
            each.set_running_or_notify_cancel()
            self._futures[each] = None
            if self.is_stopped:
                self._resolve(each, self._closed())
        return future

    def check_open(self) -> None:
        self._check_process()
        if self._closing or self.is_stopped:
            raise self._closed()

    def close(self) -> None:
        if os.getpid() != self._pid:
            # A forked child has the objects, but not the thread.
            return
        if not self._closing:
            self._closing = True
            atexit.unregister(self.close)
            self.call(self._begin_to_close)
        if threading.current_thread() is not self._thread:
            self._thread.join(0.95 * self._shutdown_s)
            self._end_futures(self._closed())

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError(
                f"this {self.role} was made before a fork, and its thread is in the parent: make "
                "a new one in this process, or use multiprocessing's spawn method"
            )

    # ---- the loop's own thread

    def _run(self) -> None:
        error: PDError = self._closed()
        try:
            if self._mover:
                self._mover.enter_thread()
            self._loop()
        except Exception as cause:
            log.exception("the %s stopped", self.role)
            error = PDError(f"the {self.role} stopped after an internal error: {cause!r}")
        finally:
            with self._lock:
                self.is_stopped = True
            try:
                self._tear_down()
            finally:
                self._end_futures(error)

    def _loop(self) -> None:
        hub = self.hub
        machine = self._machine
        mover = self._mover
        tick_at = 0.0
        awake_until = 0.0
        while True:
            ended = mover.poll(monotonic()) if mover else []
            # The time is read anew, since NIXL may do all of a write inside a poll.
            now = monotonic()
            is_due = now >= tick_at
            if is_due:
                tick_at = now + machine.tick_s
                self._logs_left = _LOGS_PER_TICK
            with self._lock:
                for done, result in ended:
                    done(result, now)
                if self._run_calls(now) or hub.has_input or ended:
                    awake_until = now + _AWAKE_S
                hub.read()
                if is_due:
                    machine.tick(now)
                    hub.hang_up_idle(now)
                machine.advance(now)
                actions = machine.out[:]
                machine.out.clear()
            for action in actions:
                self._performers[type(action)](action)
            if mover:
                mover.flush(now)
                if is_due:
                    mover.tick()
            self._sleeping = True
            if actions or self._calls or hub.has_input:
                hub.wait(0)
            elif self._closed_at is None:
                self._rest(awake_until - now, tick_at - now, now)
            elif self._may_stop(now - self._closed_at):
                return
            else:
                self._rest(0, 0.01, now)
            self._sleeping = False

    def _rest(self, awake_s: float, timeout_s: float, now: float) -> None:
        """Sleep until a message, a call or the end of a kernel, or until a write needs a look."""
        if mover := self._mover:
            timeout_s = min(timeout_s, mover.poll_within_s(now))
            if mover.running_job:
                mover.running_job.wait(self.hub.fd, timeout_s)
                timeout_s = 0
            elif timeout_s and awake_s > 0 and mover.spin(self.hub.fd, awake_s, timeout_s):
                timeout_s = 0
        self.hub.wait(timeout_s)

    def _begin_to_close(self, now: float) -> None:
        self._closed_at = now
        self._machine.close(self._closed(), now)

    def _may_stop(self, closing_s: float) -> bool:
        is_idle = self._mover is None or self._mover.is_idle
        is_late = closing_s >= 0.7 * self._shutdown_s
        return is_late or (is_idle and self._machine.is_quiet(closing_s))

    def _run_calls(self, now: float) -> bool:
        count = len(self._calls)
        for _ in range(count):
            function, arguments = self._calls.popleft()
            function(*arguments, now)
        return count > 0

    def _read_request(self, socket: Socket, frames: Frames) -> None:
        # A peer may be acting on a call that has returned to its caller, but has not run yet.
        self._run_calls(monotonic())
        message = self._decode(frames[-1])
        envelope = frames[:-1]
        if len(frames) > _MOST_ENVELOPE_FRAMES:
            envelope = frames[:2]
            message = ProtocolError("a message must be one frame")
        elif not isinstance(message, _FROM_ANY_USER):
            message = socket.refusal(frames) or message
        self._machine.on_request((socket, envelope), message, monotonic())

    def _read_reply(self, host: str, port: int, socket: Socket, frames: Frames) -> None:
        message = socket.refusal(frames) or self._decode(frames[-1])
        if isinstance(message, wire.ErrorResponse) and message.error.code == NotAllowed.code:
            message = message.error.error()
        if isinstance(message, NotAllowed):
            message = NotAllowed(f"{host}:{port}: {message}")
        self._machine.on_reply(host, port, message, monotonic())

    def _decode(self, data: bytes) -> wire.Message | PDError:
        try:
            return self._decoder(data)
        except PDError as error:
            return error

    def _tear_down(self) -> None:
        self.hub.close(linger_s=min(0.25, 0.1 * self._shutdown_s))
        self.resources.close()

    def _end_futures(self, error: PDError) -> None:
        for future in list(self._futures):
            self._resolve(future, error)

    def _closed(self) -> Closed:
        return Closed(f"the {self.role} is closed")

    # ---- actions

    def _send(self, action: Send) -> None:
        host, port, message = action
        reader = functools.partial(self._read_reply, host, port)
        with self._lock:
            try:
                socket = self.hub.connection(host, port, monotonic(), reader)
            except Exception as error:
                self.call(self._machine.on_reply, host, port, as_failure(error))
            else:
                self.hub.send(socket, b"", wire.encode(message))

    def _reply(self, action: Reply) -> None:
        socket, envelope = action.caller
        self.hub.send(socket, *envelope, wire.encode(action.message))

    def _push(self, action: Push) -> None:
        host, port, message = action
        try:
            self.hub.send(self.hub.connection(host, port, monotonic()), wire.encode(message))
        except Exception as error:
            log.warning("%s: cannot tell the proxy of %s: %s", self.role, message, error)

    def _resolve(self, future: Future[Any], outcome: object) -> None:
        # Two threads may get here at a close, and the one that removes the future ends it.
        try:
            del self._futures[future]
        except KeyError:
            return
        if isinstance(outcome, PDError):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

    def _log(self, problem: Problem) -> None:
        req_id, error = problem
        self._logs_left -= 1
        is_routine = error.code in ("cancelled", "closed") or self._logs_left < 0
        who = f"request {req_id!r}" if req_id else "a peer's message"
        level = logging.DEBUG if is_routine else logging.WARNING
        log.log(level, "%s: %s failed (%s): %s", self.role, who, error.code, error)
