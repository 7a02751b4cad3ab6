"""One thread's sockets: its own where they will do, and libzmq's for a secret or a host's name."""

from __future__ import annotations

import functools
from time import monotonic

from pdtransfer.transport.direct import Dialer, Listener, Reader, numeric
from pdtransfer.transport.poller import Poller
from pdtransfer.transport.sockets import DEALER, PUSH, ROUTER, Socket, Sockets

Endpoint = Socket | Listener | Dialer
_Name = tuple[str, int, bool]  # a host, a port, and whether it answers

_READ_AT_ONCE = 64
_IDLE_S = 120.0
_MOST_CONNECTIONS = 768  # a ZeroMQ context holds 1,023 sockets


class Hub:
    def __init__(self, secret: str | None) -> None:
        self._poller = poller = Poller()
        self.fd, self.wake, self.wait, self.read = poller.fd, poller.wake, poller.wait, poller.run
        self._is_plain = not secret
        self._sockets = Sockets(secret)
        self._listeners: list[Socket | Listener] = []
        self._connections: dict[_Name, Socket | Dialer] = {}
        self._used_at: dict[_Name, float] = {}

    def listen(self, host: str, port: int, setting: str, reader: Reader) -> int:
        """Bind a ROUTER, and return its port."""
        listener: Socket | Listener
        if self._is_plain:
            listener = Listener(self._poller, host, port, setting, reader)
        else:
            listener = self._sockets.bind(ROUTER, host, port, setting)
            self._watch(listener, reader)
        self._listeners.append(listener)
        return listener.port

    def connection(
        self, host: str, port: int, now: float, reader: Reader | None = None
    ) -> Socket | Dialer:
        """A DEALER to that address, or without a reader a PUSH. It is kept while it is in use."""
        name = host, port, reader is not None
        socket = self._connections.get(name)
        if socket is None:
            if len(self._connections) >= _MOST_CONNECTIONS:
                self._hang_up(min(self._used_at, key=self._used_at.__getitem__))
            socket = self._connections[name] = self._connect(host, port, reader)
        self._used_at[name] = now
        return socket

    def send(self, socket: Endpoint, *frames: bytes) -> None:
        socket.send(*frames)
        if type(socket) is Socket:
            self._poller.due[socket.fd] = None  # a send can swallow its signal

    def knock(self, host: str, port: int) -> None:
        """A request will follow: ping that peer, so that its thread is awake by then.

        Only on a connection that is up. libzmq offers no such call.
        """
        if isinstance(socket := self._connections.get((host, port, True)), Dialer):
            socket.knock()

    @property
    def has_input(self) -> bool:
        return bool(self._poller.due)

    def sweep(self, now: float) -> None:
        for name in [name for name, at in self._used_at.items() if now >= at + _IDLE_S]:
            self._hang_up(name)
        for socket in self._direct():
            socket.sweep(now)

    def close(self, linger_s: float) -> None:
        """Only what expects no reply lingers long: a question's answer would come too late."""
        began = monotonic()
        pushes = [socket for name, socket in self._connections.items() if not name[2]]
        lingers = {
            socket: linger_s if socket in pushes else linger_s / 10
            for socket in (*self._listeners, *self._connections.values())
        }
        for socket, patience_s in lingers.items():
            if isinstance(socket, Socket):
                self._poller.forget(socket.fd)
                socket.close(patience_s)
        for socket in self._direct():
            socket.stop_reading()
        for socket in self._direct():
            while socket.has_unsent and (left_s := began + lingers[socket] - monotonic()) > 0:
                self.wait(left_s)
                self.read()
            socket.close()
        self._sockets.close()
        self._poller.close()

    def _direct(self) -> list[Listener | Dialer]:
        sockets = (*self._listeners, *self._connections.values())
        return [socket for socket in sockets if not isinstance(socket, Socket)]

    def _connect(self, host: str, port: int, reader: Reader | None) -> Socket | Dialer:
        if self._is_plain and (address := numeric(host)):
            return Dialer(self._poller, address, port, reader)
        socket = self._sockets.connect(DEALER if reader else PUSH, host, port)
        if reader:
            self._watch(socket, reader)
        return socket

    def _watch(self, socket: Socket, reader: Reader) -> None:
        self._poller.watch(socket.fd, functools.partial(self._read, socket, reader))
        self._poller.due[socket.fd] = None

    def _read(self, socket: Socket, reader: Reader) -> None:
        count = 0
        for frames in socket.receive(_READ_AT_ONCE):
            count += 1
            reader(socket, frames)
        if count == _READ_AT_ONCE:
            self._poller.due[socket.fd] = None

    def _hang_up(self, name: _Name) -> None:
        socket = self._connections.pop(name)
        del self._used_at[name]
        if isinstance(socket, Socket):
            self._poller.forget(socket.fd)
        socket.close()
