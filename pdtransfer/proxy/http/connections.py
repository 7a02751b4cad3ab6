"""Closes the connections of clients that send no request, or that do not read their answer."""

from __future__ import annotations

import asyncio
import math
import resource
from collections import OrderedDict
from time import monotonic
from typing import Any

from aiohttp import web

# A client has so long for the headers of its first request, and then for those of each next one.
# The second outlasts the minute for which load balancers keep an idle connection.
FIRST_REQUEST_S = 30.0
NEXT_REQUEST_S = 75.0
# A client may go so long without reading any of the bytes that wait for it.
UNREAD_S = 60.0
SWEEP_S = 2.0
_MOST_SILENT = 16_384


class Connections:
    """Makes the server's connections, and keeps their deadlines."""

    def __init__(self, server: web.Server, **settings: Any) -> None:
        """`settings` are those of aiohttp's RequestHandler."""
        self._server = server
        self._settings = settings
        # The proxy waits for each of these to send a whole request. The oldest comes first.
        self._silent_until: OrderedDict[_Connection, float] = OrderedDict()
        # Each of these has had so many unsent bytes since that time.
        self._unsent: dict[web.RequestHandler, tuple[int, float]] = {}
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most_silent = min(descriptors // 3, _MOST_SILENT) if descriptors > 0 else _MOST_SILENT

    def new(self) -> web.RequestHandler:
        return _Connection(self, self._server, loop=asyncio.get_running_loop(), **self._settings)

    def has_unsent_bytes(self) -> bool:
        return any(map(_unsent_bytes, self._server.connections))

    async def sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_S)
            self._close_silent(monotonic())
            self._close_unread(monotonic())

    def expect(self, connection: _Connection, seconds: float) -> None:
        """Wait so long for a client. If too many are waited for, the oldest makes way."""
        self._silent_until[connection] = monotonic() + seconds
        self._silent_until.move_to_end(connection)
        if len(self._silent_until) > self._most_silent:
            oldest, _ = self._silent_until.popitem(last=False)
            _abort(oldest)

    def stop_expecting(self, connection: _Connection) -> None:
        self._silent_until.pop(connection, None)

    def _close_silent(self, now: float) -> None:
        for connection, deadline in list(self._silent_until.items()):
            if now >= deadline:
                _abort(connection)

    def _close_unread(self, now: float) -> None:
        earlier = self._unsent
        self._unsent = {}
        for connection in self._server.connections:
            unsent = _unsent_bytes(connection)
            if not unsent:
                continue
            unsent_before, since = earlier.get(connection, (0, now))
            if unsent != unsent_before:
                since = now
            self._unsent[connection] = unsent, since
            if now - since >= UNREAD_S:
                _abort(connection)


class _Connection(web.RequestHandler):
    def __init__(self, connections: Connections, server: web.Server, **settings: Any) -> None:
        super().__init__(server, **settings)
        self._connections = connections
        self._is_serving = False
        # aiohttp forgets a transport that it closes, which stays open while it has unsent bytes.
        self.open_transport: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.open_transport = self.transport
        self._connections.expect(self, FIRST_REQUEST_S)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.open_transport = None
        self._connections.stop_expecting(self)
        super().connection_lost(exc)

    async def _handle_request(self, request: web.BaseRequest, *args: Any) -> Any:  # type: ignore[override]
        self._is_serving = True
        if request.content.is_eof():
            self._connections.stop_expecting(self)
        else:
            self._connections.expect(self, math.inf)  # A body has a deadline of its own.
            request.content.on_eof(self._on_whole_body)
        try:
            return await super()._handle_request(request, *args)
        finally:
            self._is_serving = False
            if self.open_transport is not None:
                self._connections.expect(self, NEXT_REQUEST_S)

    def _on_whole_body(self) -> None:
        if self._is_serving:  # The rest of a body that was refused is read after its answer.
            self._connections.stop_expecting(self)


def _unsent_bytes(connection: Any) -> int:
    transport = connection.open_transport
    return transport.get_write_buffer_size() if transport else 0


def _abort(connection: Any) -> None:
    if connection.open_transport is not None:
        connection.open_transport.abort()
