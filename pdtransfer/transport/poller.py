"""One thread's descriptors behind one, which another thread can also wake."""

from __future__ import annotations

import ctypes
import os
import platform
import select
import struct
from collections.abc import Callable

# Python's own wrappers give up the GIL even for calls that cannot block, and it can take
# milliseconds to get it back.
keeping_gil = ctypes.PyDLL(None, use_errno=True)
_releasing_gil = ctypes.CDLL(None)
_ONE = ctypes.c_uint64(1)
_ONE_FD = ctypes.c_ulong(1)


class _PollFd(ctypes.Structure):
    _fields_ = (("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short))


# The kernel packs struct epoll_event on x86-64 alone. Python puts the descriptor first in `data`.
_EVENT = struct.Struct("=4xi4x" if platform.machine() == "x86_64" else "=8xi4x")
_EVENTS_AT_ONCE = 64


class Poller:
    def __init__(self) -> None:
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll = select.epoll()
        self._epoll.register(self._wakeup, select.EPOLLIN)
        self.fd = self._epoll.fileno()
        self._poll_fd = ctypes.byref(_PollFd(self.fd, select.POLLIN, 0))
        self._timespec = (ctypes.c_long * 2)()
        self._events = ctypes.create_string_buffer(_EVENT.size * _EVENTS_AT_ONCE)
        self._handlers: dict[int, Callable[[], None]] = {}
        self.due: dict[int, None] = {}  # whose handlers the next `run` calls

    def __del__(self) -> None:
        os.close(self._wakeup)  # only now, since other threads may wake us after `close`

    def wake(self) -> None:
        keeping_gil.eventfd_write(self._wakeup, _ONE)

    def watch(self, fd: int, handler: Callable[[], None]) -> None:
        self._handlers[fd] = handler
        self._epoll.register(fd, select.EPOLLIN)

    def watch_for_room(self, fd: int, wanted: bool) -> None:
        self._epoll.modify(fd, select.EPOLLIN | wanted * select.EPOLLOUT)

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._epoll.unregister(fd)

    def run(self) -> None:
        due, self.due = self.due, {}
        for fd in due:
            if handler := self._handlers.get(fd):
                handler()

    def wait(self, timeout_s: float) -> None:
        """Note what is due. With a timeout, sleep until something is, or until `wake`."""
        if timeout_s > 0 and not self.due:
            # epoll itself would round a short timeout up to a millisecond.
            self._timespec[:] = [*divmod(int(timeout_s * 1e9), 1_000_000_000)]
            _releasing_gil.ppoll(self._poll_fd, _ONE_FD, self._timespec, None)
        for index in range(keeping_gil.epoll_wait(self.fd, self._events, _EVENTS_AT_ONCE, 0)):
            (fd,) = _EVENT.unpack_from(self._events, index * _EVENT.size)
            if fd == self._wakeup:
                keeping_gil.eventfd_read(fd, self._timespec)
            else:
                self.due[fd] = None

    def close(self) -> None:
        self._handlers.clear()
        self._epoll.close()
