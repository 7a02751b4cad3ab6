"""Runs Mooncake's client in a child process that maps the cache's RAM, and restarts it if it ends.

While its master is away, that client can keep Python's lock for minutes. Inside the server, or
inside an engine, it would stop everything else.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from pdtransfer.cache.format.seal import Seal
from pdtransfer.cache.tiers.store import RemoteCall
from pdtransfer.config.store_address import StoreAddress
from pdtransfer.core.actions import Done
from pdtransfer.errors import ConfigError, PDError, PeerLost

_FIRST_START_S = 15.0
_RESTART_S = 1.0


class StoreProcess:
    def __init__(
        self,
        address: StoreAddress,
        host: str | None,
        seal: Seal,
        boot: str,
        deliver: Callable[[Done, object], None],
    ) -> None:
        """Wait for the first start, and raise if no later one could succeed either."""
        self._master = address.master
        self._settings = address, host, seal, boot
        self._deliver = deliver
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._pending: dict[int, Done] = {}
        # There is a pipe only while the child takes calls.
        self._pipe: Connection | None = None
        self._door: socket.socket | None = None
        # While there is no child, calls fail with this error.
        self._trouble: PDError = PeerLost(f"no answer yet from the master at {address.master}")
        self._was_tried = threading.Event()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="pd-cache-store", daemon=True)
        self._thread.start()
        self._was_tried.wait(_FIRST_START_S)
        if isinstance(self._trouble, ConfigError):
            self.close()
            raise self._trouble

    def call(self, action: RemoteCall) -> None:
        """Pass a call to the child. This blocks while the child is busy, so the loop must not."""
        with self._lock:
            number = next(self._numbers)
            pipe = self._pipe
            if pipe is None:
                self._deliver(action.done, self._trouble)
                return
            self._pending[number] = action.done
            # If the send fails the child has ended, which `_keep` is about to see.
            with contextlib.suppress(OSError):
                pipe.send((number, action.method, action.arguments))

    def close(self) -> None:
        self._is_closed.set()
        if door := self._door:
            with contextlib.suppress(OSError):
                door.shutdown(socket.SHUT_RDWR)
        self._thread.join(2)

    def _keep(self) -> None:
        """Run one child after another, and fail the calls that each leaves unanswered."""
        while not self._is_closed.is_set():
            with contextlib.suppress(OSError):
                self._run_child()
            self._was_tried.set()
            # Only now that the child is dead can it no longer touch the calls' pages.
            with self._lock:
                pending = self._pending
                self._pending = {}
            for done in pending.values():
                self._deliver(done, self._trouble)
            self._is_closed.wait(_RESTART_S)

    def _run_child(self) -> None:
        self._door, theirs = socket.socketpair()
        output = None if "MC_LOG_LEVEL" in os.environ else subprocess.DEVNULL
        with self._door, Connection(os.dup(self._door.fileno())) as pipe:
            with theirs:
                child = subprocess.Popen(
                    [sys.executable, "-m", "pdtransfer.cache.tiers.mooncake", str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                )
            try:
                self._serve(pipe)
            except (EOFError, OSError):
                self._trouble = PeerLost(
                    f"Mooncake's client ended, or {self._master} never answered it"
                )
            finally:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(1)
                child.kill()
                child.wait()
                with self._lock:
                    self._pipe = None

    def _serve(self, pipe: Connection) -> None:
        pipe.send(self._settings)
        _, failure = pipe.recv()
        if failure:
            self._trouble = failure
            return
        self._pipe = pipe
        self._was_tried.set()
        while not self._is_closed.is_set():
            number, result = pipe.recv()
            self._deliver(self._pending.pop(number), result)
