"""Keeps a forked child, such as a pool's worker, from holding on to our ports.

A child has a copy of each descriptor. A port would then stay taken after we close it or die, and
its peers would stay connected to nobody.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import select
import socket
import stat
import threading
import weakref
from typing import NamedTuple

import zmq

_CHILD_MS = 1000


class _Port(NamedTuple):
    listener: weakref.ref[zmq.Socket[bytes]]
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    number: int

    @property
    def is_open(self) -> bool:
        listener = self.listener()
        return listener is not None and not listener.closed

    def is_end_of(self, connection: socket.socket) -> bool:
        if connection.type != socket.SOCK_STREAM or connection.family == socket.AF_UNIX:
            return False
        host, number = connection.getsockname()[:2]
        if number != self.number:
            return False
        return self.address.is_unspecified or self.address == ipaddress.ip_address(host)


class _Fork(threading.local):
    """The child of this thread's fork writes to the pipe once it has let go."""

    pipe: tuple[int, int] | None = None


_ports: list[_Port] = []
_fork = _Fork()


def keep_from_children(
    listener: zmq.Socket[bytes], address: ipaddress.IPv4Address | ipaddress.IPv6Address, port: int
) -> None:
    """Let no child keep the listener, or a connection to it."""
    for closed in [each for each in _ports if not each.is_open]:
        with contextlib.suppress(ValueError):  # Another thread may have removed it.
            _ports.remove(closed)
    _ports.append(_Port(listener=weakref.ref(listener), address=address, number=port))


def _before_fork() -> None:
    _fork.pipe = None
    if any(port.is_open for port in _ports):
        with contextlib.suppress(OSError):
            _fork.pipe = os.pipe()


def _in_parent() -> None:
    """Wait for the child, so that a port which is closed next is free at once."""
    if _fork.pipe is None:
        return
    reading, writing = _fork.pipe
    os.close(writing)
    poller = select.poll()
    poller.register(reading)
    poller.poll(_CHILD_MS)
    os.close(reading)


def _in_child() -> None:
    ports = [port for port in _ports if port.is_open]
    _ports.clear()
    if ports:
        with contextlib.suppress(OSError):
            _let_go(ports)
    if _fork.pipe is not None:
        reading, writing = _fork.pipe
        os.write(writing, b"x")
        os.close(reading)
        os.close(writing)


def _let_go(ports: list[_Port]) -> None:
    """Put /dev/null in each descriptor's place, since ZeroMQ's objects still have its number."""
    # With a default timeout, wrapping a socket would make it non-blocking for the parent too.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        with open(os.devnull) as nothing:
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                if _belongs_to(ports, descriptor):
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    finally:
        socket.setdefaulttimeout(timeout)


def _belongs_to(ports: list[_Port], descriptor: int) -> bool:
    try:
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return False
        connection = socket.socket(fileno=descriptor)
        try:
            return any(port.is_end_of(connection) for port in ports)
        finally:
            connection.detach()
    except (OSError, ValueError):
        return False


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
