"""The proxy's ZeroMQ side, for asyncio: it hears reports, cancels requests and pings workers.

Its sockets have the limits and the CURVE of all others. They have no guard, because the proxy may
run as another user than the engines.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import zmq
import zmq.asyncio

from pdtransfer.core.messages import (
    CancelRequest,
    Message,
    ProxyFailure,
    ProxyNotif,
    decode,
    encode,
)
from pdtransfer.errors import PDError
from pdtransfer.runtime.network.sockets import DEALER, PULL, Sockets

log = logging.getLogger(__name__)

OnReport = Callable[[ProxyNotif | ProxyFailure], None]
OnReply = Callable[[Message], None]

_READ_AT_ONCE = 256
_HANG_UP_S = 10.0  # A socket for cancels and polls stays open so long after the last one.
_CLOSE_LINGER_MS = 200  # When the link closes, its last cancels get so long to leave.


@dataclass
class _Line:
    """An open socket to one rank, for messages that are not repeated if they are lost."""

    socket: zmq.asyncio.Socket
    reading: asyncio.Task[None] = field(init=False)
    on_reply: OnReply | None = None
    hang_up: asyncio.TimerHandle | None = None

    def __post_init__(self) -> None:
        self.reading = asyncio.create_task(self._read())

    async def _read(self) -> None:
        while True:
            frames = await self.socket.recv_multipart()
            with contextlib.suppress(PDError):
                reply = decode(frames[-1])
                if self.on_reply:
                    self.on_reply(reply)

    def close(self, linger_ms: int) -> None:
        if self.hang_up is not None:
            self.hang_up.cancel()
        self.reading.cancel()
        self.socket.close(linger=linger_ms)


class ProxyLink:
    def __init__(
        self, host: str, port: int, secret: str | None = None, trusted_network: bool = False
    ) -> None:
        self._sockets = Sockets(secret, trusted_network, context_type=zmq.asyncio.Context)
        try:
            bound = self._sockets.bind(PULL, host, port, "the port for reports")
        except PDError:
            self._sockets.close()
            raise
        self.port = bound.port
        self._reports = cast(zmq.asyncio.Socket, bound.raw)
        self._listening: asyncio.Task[None] | None = None
        self._lines: dict[tuple[str, int], _Line] = {}

    def start(self, on_report: OnReport) -> None:
        self._listening = asyncio.create_task(self._listen(on_report))

    def cancel(self, host: str, alloc_port: int, req_id: str) -> None:
        """Tell one decoder rank to drop a request. If this is lost, the lease does the same."""
        try:
            self._send((host, alloc_port), CancelRequest(req_id))
        except PDError as error:
            log.warning("request %s: cannot cancel: %s", req_id, error)

    def poll(self, host: str, port: int, request: Message, on_reply: OnReply) -> None:
        """Send one rank a request. `on_reply` gets each of that rank's replies from now on."""
        with contextlib.suppress(PDError):
            if line := self._send((host, port), request):
                line.on_reply = on_reply

    async def ask(self, host: str, port: int, message: Message, timeout_s: float) -> Message | None:
        """Return the reply of one of an engine's ports, or None if none comes in time."""
        try:
            with self._connect(host, port) as socket:
                socket.rcvtimeo = round(timeout_s * 1000)
                _send_or_drop(socket, message)
                frames = await socket.recv_multipart()
            return decode(frames[-1])
        except (zmq.Again, PDError):
            return None

    def close(self) -> None:
        if self._listening is not None:
            self._listening.cancel()
            self._listening = None
        for line in self._lines.values():
            line.close(_CLOSE_LINGER_MS)
        self._lines.clear()
        self._sockets.close()

    async def _listen(self, on_report: OnReport) -> None:
        while True:
            for _ in range(_READ_AT_ONCE):
                frames = await self._reports.recv_multipart()
                try:
                    report = decode(frames[-1])
                except PDError as error:
                    log.warning("ignored a report: %s", error)
                    continue
                if isinstance(report, (ProxyNotif, ProxyFailure)):
                    try:
                        on_report(report)
                    except Exception:  # One report's fault must not cost all later ones.
                        log.exception("request %s: its report could not be handled", report.req_id)
            # To await a message that is already there lets no other task run, so a flood would
            # stop the proxy.
            await asyncio.sleep(0)

    def _connect(self, host: str, port: int) -> zmq.asyncio.Socket:
        return cast(zmq.asyncio.Socket, self._sockets.connect(DEALER, host, port).raw)

    def _send(self, address: tuple[str, int], message: Message) -> _Line | None:
        if self._listening is None:  # The link has closed, or has not started.
            return None
        if address not in self._lines:
            self._lines[address] = _Line(self._connect(*address))
        line = self._lines[address]
        _send_or_drop(line.socket, message)
        if line.hang_up is not None:
            line.hang_up.cancel()
        line.hang_up = asyncio.get_running_loop().call_later(_HANG_UP_S, self._hang_up, address)
        return line

    def _hang_up(self, address: tuple[str, int]) -> None:
        self._lines.pop(address).close(linger_ms=0)


def _send_or_drop(socket: zmq.asyncio.Socket, message: Message) -> None:
    """Send a request at once. If the socket's queue is full drop it, as the network could."""
    sent = socket.send_multipart([b"", encode(message)], zmq.DONTWAIT)
    # With DONTWAIT the future has ended already.
    with contextlib.suppress(zmq.Again):
        cast(asyncio.Future[None], sent).result()
