"""Pass a decoder's answer to the client. Nothing goes out before the first byte of the body is
in hand, because until then another decoder can take over."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Mapping

import aiohttp
import msgspec
from aiohttp import web

from pdtransfer.proxy import usage
from pdtransfer.proxy.metrics import Metrics
from pdtransfer.proxy.prefill import Prefill

_HOP_HEADERS = frozenset(
    {
        "accept-encoding",
        "connection",
        "content-encoding",
        "content-length",
        "date",
        "expect",
        "host",
        "keep-alive",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# An engine that breaks after its status line has gone out says so in its first event.
_SERVER_ERROR_EVENT = re.compile(rb'data: ?\{"error": ?\{.*"code": ?5\d\d\b')


class ClientLeft(Exception):
    """Apart from the engine's connection errors, which aiohttp gives the same types."""


def end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.title(): v for name, v in headers.items() if name.lower() not in _HOP_HEADERS}


def error_body(status: int, message: str) -> bytes:
    kind = {429: "rate_limit_error"}.get(status, "invalid_request_error")
    error = {"message": message, "type": "server_error" if status >= 500 else kind}
    return msgspec.json.encode({"error": error | {"param": None, "code": status}})


def error_response(status: int, message: str) -> web.Response:
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    body = error_body(status, message)
    return web.Response(status=status, body=body, headers=headers, content_type="application/json")


class Relay:
    def __init__(self, request: web.Request, metrics: Metrics) -> None:
        self._request = request
        self._metrics = metrics
        self.arrived = time.monotonic()
        self.stream: web.StreamResponse | None = None  # Set once there is no going back.
        self.worth_retrying = False  # Of the last answer that `run` returned.

    async def run(
        self, upstream: aiohttp.ClientResponse, prefill: Prefill | None
    ) -> web.StreamResponse:
        """Return a response that is yet to be sent, or a stream that has been."""
        status, headers = upstream.status, end_to_end(upstream.headers)
        self.worth_retrying = status >= 500 or status == 429
        if status != 200 or upstream.content_type != "text/event-stream":
            body = await _corrected(await upstream.read(), prefill)
            if status == 200:
                self._metrics.first_byte.observe(time.monotonic() - self.arrived)
            return web.Response(status=status, body=body, headers=headers)

        read, held = upstream.content.readany, b""
        while data := await read():
            if held or data[-1:] != b"\n":  # Whole lines only, to edit them or to follow them.
                lines, newline, held = (held + data).rpartition(b"\n")
                if not (data := lines + newline):
                    continue
            if usage.MARK in data:
                data = await _corrected(data, prefill)
            if self.stream is None and _SERVER_ERROR_EVENT.match(data):
                self.worth_retrying = True
                return web.Response(body=data + held + await upstream.read(), headers=headers)
            await self._write(data, headers)
        await self._write(held, headers)
        assert self.stream is not None
        return self.stream

    async def _write(self, data: bytes, headers: Mapping[str, str]) -> None:
        try:
            if self.stream is None:
                self.stream = web.StreamResponse(headers=headers)
                await self.stream.prepare(self._request)
                await self.stream.write(data)
                self._metrics.first_byte.observe(time.monotonic() - self.arrived)
            elif data:
                await self.stream.write(data)
        except ConnectionError:
            raise ClientLeft from None

    async def fail(self, status: int, message: str) -> web.StreamResponse:
        """An error, as a response or as the last event of the stream."""
        if self.stream is None:
            return error_response(status, message)
        transport = self._request.transport
        if transport is not None and transport.get_write_buffer_size():
            transport.abort()  # The client is not reading, and writing would wait for it.
        else:
            with contextlib.suppress(ConnectionError):
                await self.stream.write(b"\ndata: " + error_body(status, message) + b"\n\n")
        return self.stream


async def _corrected(data: bytes, prefill: Prefill | None) -> bytes:
    if prefill is None or usage.MARK not in data:
        return data
    most = await prefill.cached_tokens()
    return data if most is None else usage.cap_cached_tokens(data, most)
