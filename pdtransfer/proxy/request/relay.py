"""Passes a decoder's answer to the client.

Nothing goes out before the first byte of the body is in hand, because until then the request can
be tried again.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from time import monotonic

import aiohttp
from aiohttp import web

from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.http import events
from pdtransfer.proxy.http.budget import SMALL_BYTES
from pdtransfer.proxy.http.client import failing_when_closed
from pdtransfer.proxy.http.errors import Refusal, error_body, error_response, excerpt
from pdtransfer.proxy.http.headers import end_to_end
from pdtransfer.proxy.http.json_fields import Node
from pdtransfer.proxy.request import usage
from pdtransfer.proxy.request.forwarded import Forwarded
from pdtransfer.proxy.request.prefill import Prefill

# This is told that a decoder has accepted the request. It gets the answer, or its first event.
OnAccepted = Callable[[Node, Engine], None]


class ClientLeft(Exception):
    """The client's connection is lost. aiohttp's own errors are the same for an engine's."""


class _Stream(web.StreamResponse):
    """A stream whose headers leave in one write with its first event, which saves a system call."""

    _send_headers_immediately = False


class Relay:
    """The way back to one client, through all of its request's attempts."""

    def __init__(self, forwarded: Forwarded, *, names_events: bool) -> None:
        self._forwarded = forwarded
        self._names_events = names_events
        self._stream: web.StreamResponse | None = None
        # The last answer was this error, which another decoder might not give.
        self.refusal: Refusal | None = None
        # The answer has about so many tokens so far. A stream's event counts as one.
        self.output_tokens = 0

    @property
    def has_begun(self) -> bool:
        """Tell whether part of an answer has gone out, so that there is no going back."""
        return self._stream is not None

    async def run(
        self,
        upstream: aiohttp.ClientResponse,
        decoder: Engine,
        prefill: Prefill | None,
        on_accepted: OnAccepted,
    ) -> web.StreamResponse:
        """Return a response that is yet to be sent, or a stream that has been."""
        status = upstream.status
        self.refusal = None
        with failing_when_closed(upstream):
            if status == 200 and upstream.content_type == "text/event-stream":
                return await self._relay_events(upstream, decoder, prefill, on_accepted)
            body = await self._read_whole(upstream)
        if status == 200:
            self._forwarded.timeline.answered = monotonic()
            self.output_tokens = usage.output_tokens(body)
            on_accepted(Node(body), decoder)
            if prefill and usage.MARK in body:
                body = await prefill.correct_usage(body, is_stream=False)
        elif status >= 500 or status == 429:
            self.refusal = Refusal(status, excerpt(body))
        return web.Response(status=status, body=body, headers=end_to_end(upstream.headers))

    async def fail(self, status: int, message: str) -> web.StreamResponse:
        """Answer with an error, as a response or as the last event of the stream."""
        if self._stream is None:
            return error_response(status, message)
        transport = self._forwarded.request.transport
        if transport is not None and transport.get_write_buffer_size():
            transport.abort()  # The client is not reading, and writing would wait for it.
        else:
            start = b"\nevent: error\ndata: " if self._names_events else b"\ndata: "
            with contextlib.suppress(ConnectionError):
                await self._stream.write(start + error_body(status, message) + b"\n\n")
        return self._stream

    async def _read_whole(self, upstream: aiohttp.ClientResponse) -> bytes:
        """Read an answer. A large one stays with the engine until the budget has room for it."""
        declared = upstream.content_length
        if declared is not None and declared <= SMALL_BYTES:
            return await upstream.read()
        await self._count(declared or 0)
        body = bytearray()
        while piece := await upstream.content.readany():
            body += piece
            await self._count(len(body))
        return bytes(body)

    async def _count(self, size: int) -> None:
        """Wait for room only while holding none, so that no two answers wait for each other."""
        hold = self._forwarded.answer_hold
        if size <= max(SMALL_BYTES, hold.size):
            return
        if hold.size:
            hold.resize(size)
        else:
            await hold.take(size, math.inf)  # The request's own deadline ends the wait.

    async def _relay_events(
        self,
        upstream: aiohttp.ClientResponse,
        decoder: Engine,
        prefill: Prefill | None,
        on_accepted: OnAccepted,
    ) -> web.StreamResponse:
        """Pass a stream on as it comes. This loop runs once for each token."""
        timeline = self._forwarded.timeline
        read = upstream.content.readany
        hold = self._forwarded.answer_hold
        # These have been read, and not yet written: the lines before any token, and part of a line.
        opening = bytearray()
        partial = bytearray()
        while data := await read():
            if partial or data[-1:] != b"\n":
                # Only whole lines go out, so that they can be edited, or followed by an error.
                await self._count(len(opening) + len(partial) + len(data))
                data = _whole_lines(partial, data)
                if not data:
                    continue
            if self._stream is None:
                if events.is_server_error(data):
                    self.refusal = Refusal(500, excerpt(data))
                    body = b"".join([opening, data, partial, await self._read_whole(upstream)])
                    return web.Response(body=body, headers=end_to_end(upstream.headers))
                if prefill and not prefill.has_arrived and events.only_open(data):
                    # There is no token yet, so the request could still begin again elsewhere.
                    opening += data
                    continue
                if opening:
                    data = b"".join([opening, data])
                    opening.clear()
                timeline.is_stream = True
                timeline.answered = monotonic()
                on_accepted(next(events.payloads(data), Node(b"")), decoder)
            decoder.answered_at = monotonic()
            self.output_tokens += data.count(b"data:")
            if prefill and usage.MARK in data:
                data = await prefill.correct_usage(data, is_stream=True)
            await self._write(data, upstream)
            if hold.size:
                hold.resize(0)
        return await self._write(bytes(opening + partial), upstream)

    async def _write(self, data: bytes, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        """Write to the client's stream, and return that. The first write begins it."""
        try:
            if self._stream is None:
                self._stream = _Stream(headers=end_to_end(upstream.headers))
                self._forwarded.stamp(self._stream)
                await self._stream.prepare(self._forwarded.request)
            if data:
                await self._stream.write(data)
        except ConnectionError:
            raise ClientLeft from None
        return self._stream


def _whole_lines(partial: bytearray, data: bytes) -> bytes:
    """Return the lines that `data` completes. `partial` keeps the start of the next one."""
    end = data.rfind(b"\n") + 1
    lines = b""
    if end:
        lines = b"".join([partial, data[:end]])
        partial.clear()
    partial += data[end:]
    return lines
