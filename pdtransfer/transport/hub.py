"""One thread's sockets behind one descriptor, which another thread can also wake."""

from __future__ import annotations

import ctypes
import os
import platform
import select
import struct
from collections.abc import Callable

from pdtransfer.transport.sockets import Socket, Sockets

Reader = Callable[[Socket, list[bytes]], None]

_READ_AT_ONCE = 64
_IDLE_S = 120.0
_MOST_CONNECTIONS = 768  # a ZeroMQ context holds 1,023 sockets

# Python's own wrappers give up the GIL even for calls that cannot block, and it can take
# milliseconds to get it back.
_keeping_gil, _releasing_gil = ctypes.PyDLL(None), ctypes.CDLL(None)
_ONE = ctypes.c_uint64(1)
_ONE_FD = ctypes.c_ulong(1)


class _PollFd(ctypes.Structure):
    _fields_ = (("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short))


# The kernel packs struct epoll_event on x86-64 alone. Python puts the descriptor first in `data`.
_EVENT = struct.Struct("=4xi4x" if platform.machine() == "x86_64" else "=8xi4x")
_EVENTS_AT_ONCE = 64


class Hub:
    def __init__(self, secret: str | None) -> None:
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll = select.epoll()
        self._epoll.register(self._wakeup, select.EPOLLIN)
        self.fd = self._epoll.fileno()
        self._poll_fd = ctypes.byref(_PollFd(self.fd, select.POLLIN, 0))
        self._timespec = (ctypes.c_long * 2)()
        self._events = ctypes.create_string_buffer(_EVENT.size * _EVENTS_AT_ONCE)
        self._sockets = Sockets(secret)
        self._readers: dict[int, tuple[Socket, Reader]] = {}
        self._to_read: dict[int, None] = {}
        self._connections: dict[tuple[int, str, int], Socket] = {}
        self._used_at: dict[tuple[int, str, int], float] = {}

    def __del__(self) -> None:
        os.close(self._wakeup)  # only now, since other threads may wake us after `close`

    def wake(self) -> None:
        _keeping_gil.eventfd_write(self._wakeup, _ONE)

    def listen(self, kind: int, host: str, port: int, setting: str, reader: Reader) -> int:
        socket = self._sockets.bind(kind, host, port, setting)
        self._watch(socket, reader)
        return socket.port

    def connection(
        self, kind: int, host: str, port: int, now: float, reader: Reader | None = None
    ) -> Socket:
        """A socket to that address. It is kept for as long as it is in use."""
        name = kind, host, port
        socket = self._connections.get(name)
        if socket is None:
            if len(self._connections) >= _MOST_CONNECTIONS:
                self._hang_up(min(self._used_at, key=self._used_at.__getitem__))
            socket = self._connections[name] = self._sockets.connect(kind, host, port)
            if reader:
                self._watch(socket, reader)
        self._used_at[name] = now
        return socket

    def send(self, socket: Socket, *frames: bytes) -> None:
        socket.send(*frames)
        if socket.fd in self._readers:
            self._to_read[socket.fd] = None

    def read(self) -> None:
        """Pass what has come to the readers, a bounded amount from each socket."""
        to_read, self._to_read = self._to_read, {}
        for fd in to_read:
            socket, reader = self._readers[fd]
            count = 0
            for frames in socket.receive(_READ_AT_ONCE):
                count += 1
                reader(socket, frames)
            if count == _READ_AT_ONCE:
                self._to_read[fd] = None

    def wait(self, timeout_s: float) -> None:
        """Note which sockets have input. With a timeout, sleep until one has, or until `wake`."""
        if timeout_s > 0 and not self._to_read:
            # epoll itself would round a short timeout up to a millisecond.
            self._timespec[:] = [*divmod(int(timeout_s * 1e9), 1_000_000_000)]
            _releasing_gil.ppoll(self._poll_fd, _ONE_FD, self._timespec, None)
        for index in range(_keeping_gil.epoll_wait(self.fd, self._events, _EVENTS_AT_ONCE, 0)):
            (fd,) = _EVENT.unpack_from(self._events, index * _EVENT.size)
            if fd == self._wakeup:
                _keeping_gil.eventfd_read(fd, self._timespec)
            else:
                self._to_read[fd] = None

    @property
    def has_input(self) -> bool:
        return bool(self._to_read)

    def sweep(self, now: float) -> None:
        for name in [name for name, at in self._used_at.items() if now >= at + _IDLE_S]:
            self._hang_up(name)

    def close(self, linger_s: float) -> None:
        """Only what expects no reply lingers long: a question's answer would come too late."""
        for socket, _ in self._readers.values():
            socket.close(linger_s / 10)
        for socket in self._connections.values():
            socket.close(linger_s)
        self._sockets.close()
        self._epoll.close()

    def _watch(self, socket: Socket, reader: Reader) -> None:
        self._readers[socket.fd] = socket, reader
        self._to_read[socket.fd] = None
        self._epoll.register(socket.fd, select.EPOLLIN)

    def _hang_up(self, name: tuple[int, str, int]) -> None:
        socket = self._connections.pop(name)
        del self._used_at[name]
        if self._readers.pop(socket.fd, None):
            self._to_read.pop(socket.fd, None)
            self._epoll.unregister(socket.fd)
        socket.close()
