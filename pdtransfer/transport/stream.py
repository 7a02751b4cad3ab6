"""One TCP connection that carries ZeroMQ messages, and never blocks."""

from __future__ import annotations

import ctypes
import errno
import socket
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

from pdtransfer.errors import ProtocolError
from pdtransfer.transport import zmtp
from pdtransfer.transport.poller import Poller, keeping_gil
from pdtransfer.transport.sockets import DROPPED_BYTES, KEEPALIVE, QUEUE_MESSAGES, UNANSWERED_MS

_READ_BYTES = 64 << 10
_PING = zmtp.ping()
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_send, _recv = keeping_gil.send, keeping_gil.recv
for _function in (_send, _recv):
    _function.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int
    _function.restype = ctypes.c_ssize_t


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(_READ_BYTES)


_scratch = _Scratch()


class Queue(deque[bytes]):
    """Encoded messages that no connection has begun to send."""

    def put(self, frames: tuple[bytes, ...]) -> None:
        """When it is full a message is dropped, as the network could drop it."""
        if len(self) < QUEUE_MESSAGES:
            self.append(zmtp.encode(frames))


class Stream:
    def __init__(
        self,
        poller: Poller,
        raw: socket.socket,
        kind: bytes,
        queue: Queue,
        reader: Callable[[list[bytes]], None],
    ) -> None:
        """`raw` may still be connecting. `queue` waits for the peer's hello."""
        self.queue, self.began_at, self.is_closed = queue, monotonic(), False
        self._poller, self._raw, self._fd, self._reader = poller, raw, raw.fileno(), reader
        self._parser = zmtp.Parser(kind, DROPPED_BYTES)
        self._unsent = zmtp.hello(kind)
        self._is_full = False
        poller.watch(self._fd, self._on_ready)
        self.flush()

    @property
    def is_ready(self) -> bool:
        return self._parser.is_ready

    @property
    def has_unsent(self) -> bool:
        return not self.is_closed and bool(self._unsent or self.queue)

    def flush(self) -> None:
        if not (self._is_full or self.is_closed):
            self._write()

    def knock(self) -> None:
        if self._parser.is_ready and not (self._unsent or self.is_closed):
            self._unsent = _PING
            self._write()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._poller.forget(self._fd)
            self._raw.close()

    def _write(self) -> None:
        queue = self.queue
        while self._unsent or (queue and self._parser.is_ready):
            data = self._unsent or queue.popleft()
            sent = _send(self._fd, data, len(data), _NO_SIGNAL)
            if sent < 0 and _is_fatal():
                if not self._unsent:
                    queue.appendleft(data)  # none of it has left, so the next connection can
                return self.close()
            self._unsent = data[max(sent, 0) :]
            if self._unsent:
                break
        if self._is_full != bool(self._unsent):
            self._is_full = not self._is_full
            self._poller.watch_for_room(self._fd, self._is_full)

    def _on_ready(self) -> None:
        parser, buffer = self._parser, _scratch.buffer
        size = _recv(self._fd, buffer, _READ_BYTES, 0)
        if size == 0 or (size < 0 and _is_fatal()):
            return self.close()
        try:
            messages = parser.feed(ctypes.string_at(buffer, size)) if size > 0 else []
        except ProtocolError:
            return self.close()
        if parser.pong and not self._unsent:
            self._unsent, parser.pong = parser.pong, b""
        if self._unsent or self.queue:
            self._write()
        for frames in messages:
            self._reader(frames)


def configure(raw: socket.socket) -> None:
    """Connections that a listener accepts inherit these options."""
    raw.setblocking(False)
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    names = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
    options = (socket.TCP_NODELAY, 1), (socket.TCP_USER_TIMEOUT, UNANSWERED_MS)
    for name, value in (*options, *zip(names, KEEPALIVE, strict=True)):
        raw.setsockopt(socket.IPPROTO_TCP, name, value)


def _is_fatal() -> bool:
    return ctypes.get_errno() not in (errno.EAGAIN, errno.EINTR)
