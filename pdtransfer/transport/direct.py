"""ROUTER, DEALER and PUSH sockets that the calling thread serves itself.

libzmq passes each message through an I/O thread at both ends, and waking those two costs more
than all else in a hop. These speak its wire, so any ZeroMQ socket can be the peer. They have no
CURVE and resolve no names: that is left to libzmq.
"""

from __future__ import annotations

import functools
import ipaddress
import itertools
import os
import socket
from collections.abc import Callable
from time import monotonic
from typing import Any

from pdtransfer.transport.poller import Poller
from pdtransfer.transport.sockets import RECONNECT_MS, cannot_listen, resolve, warn_open
from pdtransfer.transport.stream import Queue, Stream, configure

Reader = Callable[[Any, list[bytes]], None]

_HELLO_S = 30.0


class Listener:
    """A ROUTER: the first frame of each message names its connection."""

    def __init__(self, poller: Poller, host: str, port: int, setting: str, reader: Reader) -> None:
        address = resolve(host, setting)
        try:
            self._raw = socket.create_server(
                (str(address), port),
                family=_family(address.version),
                backlog=socket.SOMAXCONN,
                dualstack_ipv6=address.version == 6,
            )
        except (OSError, ValueError) as error:
            cause = os.strerror(error.errno or 0) if isinstance(error, OSError) else error
            raise cannot_listen(host, port, setting, cause) from None
        configure(self._raw)
        self.port: int = self._raw.getsockname()[1]
        warn_open(address, host, self.port, setting)
        self._poller, self._reader = poller, reader
        self._streams: dict[bytes, Stream] = {}
        self._names = (b"%d" % number for number in itertools.count())
        self._is_deaf = True
        self.sweep(0.0)

    @property
    def has_unsent(self) -> bool:
        return any(stream.is_ready and stream.has_unsent for stream in self._streams.values())

    def send(self, name: bytes, *frames: bytes) -> None:
        if stream := self._streams.get(name):
            stream.queue.put(frames)
            stream.flush()

    def sweep(self, now: float) -> None:
        if self._is_deaf:
            self._is_deaf = False
            self._poller.watch(self._raw.fileno(), self._accept)
        for name, stream in list(self._streams.items()):
            if stream.is_closed or (not stream.is_ready and now >= stream.began_at + _HELLO_S):
                self._streams.pop(name).close()

    def stop_reading(self) -> None:
        self._reader = _ignore

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()
        self._poller.forget(self._raw.fileno())
        self._raw.close()

    def _accept(self) -> None:
        try:
            raw, _ = self._raw.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors: rest until the next sweep, or this would spin
            self._is_deaf = True
            return self._poller.forget(self._raw.fileno())
        raw.setblocking(False)
        name = next(self._names)
        reader = functools.partial(self._read, name)
        self._streams[name] = Stream(self._poller, raw, b"ROUTER", Queue(), reader)

    def _read(self, name: bytes, frames: list[bytes]) -> None:
        self._reader(self, [name, *frames])


class Dialer:
    """A DEALER, or without a reader a PUSH. Messages wait for a peer that is not up."""

    def __init__(self, poller: Poller, host: str, port: int, reader: Reader | None) -> None:
        self._poller, self._address, self._reader = poller, (host, port), reader or _ignore
        self._kind = b"DEALER" if reader else b"PUSH"
        self._queue = Queue()
        self._stream: Stream | None = None
        self._dial_at = 0.0

    @property
    def has_unsent(self) -> bool:
        return self._stream is not None and self._stream.has_unsent

    def send(self, *frames: bytes) -> None:
        self._queue.put(frames)
        if self._stream:
            self._stream.flush()
        if self._stream is None or self._stream.is_closed:
            self.sweep(monotonic())

    def knock(self) -> None:
        if self._stream:
            self._stream.knock()

    def sweep(self, now: float) -> None:
        if stream := self._stream:
            if not stream.is_ready and now >= stream.began_at + _HELLO_S:
                stream.close()
            if not stream.is_closed:
                return
        if self._queue and now >= self._dial_at:
            self._dial_at = now + RECONNECT_MS / 1000
            self._stream = self._dial()

    def stop_reading(self) -> None:
        self._reader = _ignore

    def close(self) -> None:
        if self._stream:
            self._stream.close()

    def _dial(self) -> Stream | None:
        try:
            raw = socket.socket(_family(6 if ":" in self._address[0] else 4))
        except OSError:
            return None
        configure(raw)
        raw.connect_ex(self._address)  # a failure shows at the stream's first write
        return Stream(self._poller, raw, self._kind, self._queue, self._read)

    def _read(self, frames: list[bytes]) -> None:
        self._reader(self, frames)


def numeric(host: str) -> str | None:
    """The address that a host stands for, if no resolver is needed to tell."""
    try:
        return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]")))
    except ValueError:
        return None


def _ignore(socket: object, frames: list[bytes]) -> None:
    pass


def _family(version: int) -> int:
    return socket.AF_INET6 if version == 6 else socket.AF_INET
