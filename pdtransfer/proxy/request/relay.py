"""Passes a decoder's answer to the client. Nothing goes out before the first byte of the body is
in hand, because until then the request can be tried again."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from time import monotonic

import aiohttp
import msgspec
from aiohttp import web
from multidict import CIMultiDict

from pdtransfer.proxy.fleet.description import excerpt
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.http import events
from pdtransfer.proxy.http.headers import REQUEST_ID, end_to_end
from pdtransfer.proxy.http.json_fields import Node
from pdtransfer.proxy.request import usage
from pdtransfer.proxy.request.forwarded import Forwarded
from pdtransfer.proxy.request.prefill import Prefill

# It is told that a decoder has accepted the request, with its answer or that answer's first event.
OnAnswer = Callable[[Node, Engine], None]


class ClientLeft(Exception):
    """Apart from the engine's connection errors, which aiohttp gives the same types."""


def error_body(status: int, message: str) -> bytes:
    """Both OpenAI's and Anthropic's clients read it."""
    kind = {429: "rate_limit_error"}.get(status, "invalid_request_error")
    error = {"message": message, "type": "server_error" if status >= 500 else kind}
    return msgspec.json.encode({"error": error | {"param": None, "code": status}, "type": "error"})


def error_response(status: int, message: str) -> web.Response:
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    body = error_body(status, message)
    return web.Response(status=status, body=body, headers=headers, content_type="application/json")


class Relay:
    def __init__(self, forwarded: Forwarded) -> None:
        self._request = forwarded.request
        self._timeline = forwarded.timeline
        self.names_events = False
        self.stream: web.StreamResponse | None = None  # Set once there is no going back.
        self.failure: int | None = None  # The last answer's status, if it is worth a retry.
        self.failure_text = ""  # And its text.

    async def run(
        self,
        upstream: aiohttp.ClientResponse,
        decoder: Engine,
        prefill: Prefill | None,
        on_answer: OnAnswer,
    ) -> web.StreamResponse:
        """Return a response that is yet to be sent, or a stream that has been."""
        status = upstream.status
        headers = end_to_end(upstream.headers)
        self.failure = status if status >= 500 or status == 429 else None
        with _failing_when_closed(upstream):
            if status == 200 and upstream.content_type == "text/event-stream":
                return await self._relay_events(upstream, headers, decoder, prefill, on_answer)
            body = await upstream.read()
        if status == 200:
            self._timeline.answered = monotonic()
            on_answer(Node(body), decoder)
            if prefill and usage.MARK in body:
                body = await prefill.corrected(body, is_stream=False)
        elif self.failure:
            self.failure_text = excerpt(body)
        return web.Response(status=status, body=body, headers=headers)

    def stamp(self, response: web.StreamResponse) -> None:
        response.headers[REQUEST_ID] = self._timeline.request_id
        if self._timeline.decoder:
            response.headers.add("Server-Timing", self._timeline.server_timing())

    async def fail(self, status: int, message: str) -> web.StreamResponse:
        """An error, as a response or as the last event of the stream."""
        if self.stream is None:
            return error_response(status, message)
        transport = self._request.transport
        if transport is not None and transport.get_write_buffer_size():
            transport.abort()  # The client is not reading, and writing would wait for it.
        else:
            start = b"\nevent: error\ndata: " if self.names_events else b"\ndata: "
            with contextlib.suppress(ConnectionError):
                await self.stream.write(start + error_body(status, message) + b"\n\n")
        return self.stream

    async def _relay_events(
        self,
        upstream: aiohttp.ClientResponse,
        headers: CIMultiDict[str],
        decoder: Engine,
        prefill: Prefill | None,
        on_answer: OnAnswer,
    ) -> web.StreamResponse:
        read = upstream.content.readany
        held = b""
        while data := await read():
            if held or data[-1:] != b"\n":  # Whole lines only, to edit them or to follow them.
                lines, newline, held = (held + data).rpartition(b"\n")
                if not (data := lines + newline):
                    continue
            if self.stream is None:
                start = events.start_of(data)
                if start is events.Start.SERVER_ERROR:
                    self.failure = 500
                    self.failure_text = excerpt(data)
                    return web.Response(body=data + held + await upstream.read(), headers=headers)
                if prefill and not prefill.has_arrived and start is events.Start.OPENING:
                    held = data + held
                    continue
                self._timeline.is_stream = True
                self._timeline.answered = monotonic()
                on_answer(next(events.payloads(data), Node(b"")), decoder)
            decoder.answered_at = monotonic()
            if prefill and usage.MARK in data:
                data = await prefill.corrected(data, is_stream=True)
            await self._write(data, headers)
        await self._write(held, headers)
        assert self.stream is not None
        return self.stream

    async def _write(self, data: bytes, headers: CIMultiDict[str]) -> None:
        try:
            if self.stream is None:
                self.stream = web.StreamResponse(headers=headers)
                self.stamp(self.stream)
                await self.stream.prepare(self._request)
            if data:
                await self.stream.write(data)
        except ConnectionError:
            raise ClientLeft from None


@contextlib.contextmanager
def _failing_when_closed(upstream: aiohttp.ClientResponse) -> Iterator[None]:
    """At a malformed chunk aiohttp closes the connection, but leaves its reader waiting."""

    def on_closed(closed: asyncio.Future[None] | None) -> None:
        if closed and not closed.cancelled():
            closed.exception()
        if not upstream.content.is_eof() and not upstream.content.exception():
            upstream.content.set_exception(aiohttp.ClientPayloadError("its answer is malformed"))

    protocol = upstream.connection and upstream.connection.protocol
    if protocol is None:  # all of the answer is here already
        yield
    elif (closed := protocol.closed) is None:
        on_closed(None)
        yield
    else:
        closed.add_done_callback(on_closed)
        try:
            yield
        finally:
            closed.remove_done_callback(on_closed)
            closed.remove_done_callback(_seen)
            closed.add_done_callback(_seen)


def _seen(closed: asyncio.Future[None]) -> None:
    """Or asyncio would log a connection that is reset later, while it is idle."""
    if not closed.cancelled():
        closed.exception()
