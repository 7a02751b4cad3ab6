"""The proxy's ZeroMQ side, for asyncio: it hears reports, cancels requests and pings workers."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from pdtransfer.core.messages import (
    CancelRequest,
    Message,
    ProxyFailure,
    ProxyNotif,
    decode,
    encode,
)
from pdtransfer.errors import PDError
from pdtransfer.runtime.network.sockets import DEALER, PULL, Socket, Sockets

log = logging.getLogger(__name__)

_READ_AT_ONCE = 256
_CANCEL_LINGER_S = 2.0


class ProxyLink:
    def __init__(
        self, host: str, port: int, secret: str | None = None, trusted_network: bool = False
    ) -> None:
        self._sockets = Sockets(secret, trusted_network)
        try:
            self._pull = self._sockets.bind(PULL, host, port, "the port for reports")
        except PDError:
            self._sockets.close()
            raise
        self.port = self._pull.port
        self._loop: asyncio.AbstractEventLoop | None = None
        self._decoders: dict[tuple[str, int], tuple[Socket, asyncio.TimerHandle]] = {}

    def start(self, on_report: Callable[[ProxyNotif | ProxyFailure], None]) -> None:
        self._on_report = on_report
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._pull.fd, self._read)
        self._loop.call_soon(self._read)

    def cancel(self, host: str, alloc_port: int, req_id: str) -> None:
        """Tell one decoder rank to drop a request. If this is lost, the lease does the same."""
        if self._loop is None:
            return
        address = (host, alloc_port)
        if address in self._decoders:
            decoder, timer = self._decoders[address]
            timer.cancel()
        else:
            try:
                decoder = self._sockets.connect(DEALER, host, alloc_port)
            except PDError as error:
                log.warning("request %s: cannot cancel: %s", req_id, error)
                return
        decoder.send(b"", encode(CancelRequest(req_id)))
        decoder.receive(_READ_AT_ONCE)  # the replies to earlier ones, which nobody needs
        timer = self._loop.call_later(_CANCEL_LINGER_S, self._hang_up, address)
        self._decoders[address] = decoder, timer

    async def ask(self, host: str, port: int, message: Message, timeout_s: float) -> Message | None:
        """The reply of one of an engine's ports, or None if none comes in time."""
        loop = asyncio.get_running_loop()
        has_news = asyncio.Event()
        try:
            socket = self._sockets.connect(DEALER, host, port)
        except PDError:
            return None
        loop.add_reader(socket.fd, has_news.set)
        try:
            socket.send(b"", encode(message))
            deadline = loop.time() + timeout_s
            while not (replies := socket.receive(1)):
                has_news.clear()
                await asyncio.wait_for(has_news.wait(), deadline - loop.time())
            return decode(replies[0][-1])
        except (asyncio.TimeoutError, PDError):
            return None
        finally:
            loop.remove_reader(socket.fd)
            socket.close()

    def close(self) -> None:
        if self._loop is not None:
            self._loop.remove_reader(self._pull.fd)
            self._loop = None
        for decoder, timer in self._decoders.values():
            timer.cancel()
            decoder.close(linger_s=0.2)
        self._decoders.clear()
        self._sockets.close()

    def _hang_up(self, address: tuple[str, int]) -> None:
        self._decoders.pop(address)[0].close()

    def _read(self) -> None:
        if self._loop is None:
            return
        for frames in self._pull.receive(_READ_AT_ONCE):
            try:
                report = decode(frames[-1])
            except PDError as error:
                log.warning("ignored a report: %s", error)
                continue
            if isinstance(report, (ProxyNotif, ProxyFailure)):
                self._on_report(report)
        if self._pull.readable():
            self._loop.call_soon(self._read)
