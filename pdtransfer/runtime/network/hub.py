"""One thread's ZeroMQ sockets, behind one descriptor to wait on. Other threads can wake it."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Callable

from pdtransfer.runtime.network.sockets import DEALER, PUSH, ROUTER, Frames, Socket, Sockets

Reader = Callable[[Socket, Frames], None]
# A connection's name is a host, a port, and whether it answers.
_Name = tuple[str, int, bool]

_READ_AT_ONCE = 64
_IDLE_S = 120.0
_MOST_CONNECTIONS = 768
_EPOLL_RESOLUTION_S = 0.001


class Hub:
    def __init__(self, secret: str | None, trusted_network: bool = False) -> None:
        """A hub with neither of the two puts a guard on each socket that it reads."""
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._sockets = Sockets(secret, trusted_network)
        self._epoll = select.epoll()
        self._epoll.register(self._wakeup, select.EPOLLIN)
        self.fd = self._epoll.fileno()
        # Each socket that is read is under its descriptor.
        self._readers: dict[int, tuple[Socket, Reader]] = {}
        self._to_read: dict[int, None] = {}
        self._listeners: list[Socket] = []
        self._doorkeeper: Socket | None = None
        self._connections: dict[_Name, Socket] = {}
        self._used_at: dict[_Name, float] = {}

    def __del__(self) -> None:
        if hasattr(self, "_wakeup"):
            # This is closed only now, since other threads may wake us after `close`.
            os.close(self._wakeup)

    def listen(self, host: str, port: int, setting: str, reader: Reader) -> int:
        """Bind a ROUTER, and return its port."""
        is_guarded = self._sockets.is_private
        if is_guarded and self._doorkeeper is None:
            self._doorkeeper = self._sockets.doorkeeper()
            self._watch(self._doorkeeper, self._number_handshake)
        listener = self._sockets.bind(ROUTER, host, port, setting, is_guarded=is_guarded)
        self._listeners.append(listener)
        self._watch(listener, reader)
        return listener.port

    def connection(self, host: str, port: int, now: float, reader: Reader | None = None) -> Socket:
        """Return a DEALER to that address, or with no reader a PUSH. It is kept while in use."""
        name = host, port, reader is not None
        if name not in self._connections:
            if len(self._connections) >= _MOST_CONNECTIONS:
                self._hang_up(min(self._used_at, key=self._used_at.__getitem__))
            kind = DEALER if reader else PUSH
            is_guarded = self._sockets.is_private and kind == DEALER
            self._connections[name] = self._sockets.connect(kind, host, port, is_guarded=is_guarded)
            if reader:
                self._watch(self._connections[name], reader)
        self._used_at[name] = now
        return self._connections[name]

    def send(self, socket: Socket, *frames: bytes) -> None:
        socket.send(*frames)
        if socket.fd in self._readers:
            # A send can swallow the signal of a message's arrival.
            self._to_read[socket.fd] = None

    def wake(self) -> None:
        os.eventfd_write(self._wakeup, 1)

    @property
    def has_input(self) -> bool:
        return bool(self._to_read)

    def wait(self, timeout_s: float) -> None:
        """Sleep until a socket has input, until `wake`, or until the timeout."""
        if self._to_read:
            timeout_s = 0
        elif 0 < timeout_s < _EPOLL_RESOLUTION_S:
            time.sleep(timeout_s)
            timeout_s = 0
        for fd, _ in self._epoll.poll(timeout_s):
            if fd == self._wakeup:
                os.eventfd_read(fd)
            else:
                self._to_read[fd] = None

    def read(self) -> None:
        """Pass the messages that have come to their readers. A busy socket starves no other."""
        to_read = self._to_read
        self._to_read = {}
        # Another thread's `connection` may have hung one up during the wait.
        for fd in filter(self._readers.__contains__, to_read):
            socket, reader = self._readers[fd]
            messages = socket.receive(_READ_AT_ONCE)
            if len(messages) == _READ_AT_ONCE:
                self._to_read[fd] = None
            for frames in messages:
                reader(socket, frames)

    def hang_up_idle(self, now: float) -> None:
        for name, used_at in list(self._used_at.items()):
            if now >= used_at + _IDLE_S:
                self._hang_up(name)
        # Connections that bring no message would otherwise pile up their events.
        for socket, _ in self._readers.values():
            if socket.guard:
                socket.guard.follow()

    def close(self, linger_s: float) -> None:
        """Close all sockets. A question lingers only briefly, since its answer would be late."""
        for socket in (*self._listeners, *self._connections.values()):
            socket.close(linger_s / 10 if socket.fd in self._readers else linger_s)
        self._sockets.close()
        self._epoll.close()

    def _number_handshake(self, doorkeeper: Socket, request: Frames) -> None:
        """Let every handshake end, with its number as the user id that its messages carry."""
        *envelope, version, request_id, domain = request[:5]
        # A guarded listener's ZAP domain is its descriptor.
        listener, _ = self._readers[int(domain)]
        assert listener.guard is not None
        number = b"%d" % listener.guard.number_handshake()
        self.send(doorkeeper, *envelope, version, request_id, b"200", b"", number, b"")

    def _watch(self, socket: Socket, reader: Reader) -> None:
        self._readers[socket.fd] = (socket, reader)
        self._to_read[socket.fd] = None
        self._epoll.register(socket.fd, select.EPOLLIN)

    def _hang_up(self, name: _Name) -> None:
        socket = self._connections.pop(name)
        del self._used_at[name]
        if self._readers.pop(socket.fd, None):
            self._epoll.unregister(socket.fd)
            self._to_read.pop(socket.fd, None)
        socket.close()
