"""Passes a decoder's answer to the client.

Nothing goes out before the first byte of the body is in hand, because until then the request can
be tried again. After that, an answer can only go on from where it was, as `resume/` says.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Awaitable, Callable
from time import monotonic

import aiohttp
from aiohttp import web

from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.http import events
from pdtransfer.proxy.http.budget import SMALL_BYTES
from pdtransfer.proxy.http.client import failing_when_closed
from pdtransfer.proxy.http.errors import Refusal, error_body, error_response, excerpt
from pdtransfer.proxy.http.headers import end_to_end
from pdtransfer.proxy.http.json_fields import Node
from pdtransfer.proxy.request import usage
from pdtransfer.proxy.request.forwarded import Forwarded
from pdtransfer.proxy.request.prefill import Prefill
from pdtransfer.proxy.request.resume.resumer import Resumer

# This is told that a decoder has accepted the request. It gets the answer, or its first event.
OnAccepted = Callable[[Node, Engine], None]

_STOPPED = "it has aborted the request, and is stopping"


class ClientLeft(Exception):
    """The client's connection is lost. aiohttp's own errors are the same for an engine's."""


class _Stream(web.StreamResponse):
    """A stream whose headers leave in one write with its first event, which saves a system call."""

    _send_headers_immediately = False


class Relay:
    """The way back to one client, through all of its request's attempts."""

    def __init__(
        self,
        forwarded: Forwarded,
        *,
        names_events: bool,
        is_stopping: Callable[[Engine], Awaitable[bool]],
    ) -> None:
        self._forwarded = forwarded
        self._names_events = names_events
        self._is_stopping = is_stopping
        self._stream: web.StreamResponse | None = None
        self._last_written = b""
        # The answer could go on elsewhere while this is set.
        self.resumer: Resumer | None = None
        # This prefill led to the first token, so its use of the cache is the request's.
        self._first_prefill: Prefill | None = None
        # The last answer was this error, which another decoder might not give.
        self.refusal: Refusal | None = None
        # The last decoder has given about so many tokens. A stream's event counts as one.
        self.output_tokens = 0

    @property
    def has_begun(self) -> bool:
        """Tell whether part of an answer has gone out, so that there is no going back."""
        return self._stream is not None and self._stream.prepared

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
        self.output_tokens = 0
        if not self.has_begun:
            self._first_prefill = prefill
        with failing_when_closed(upstream):
            if status == 200 and upstream.content_type == "text/event-stream":
                return await self._relay_events(upstream, decoder, prefill, on_accepted)
            body = await self._read_whole(upstream)
        if status == 200 and not self.has_begun:
            if events.ABORTED in body and await self._is_stopping(decoder):
                raise EngineFailed("stopped", _STOPPED)
            self._forwarded.timeline.answered = monotonic()
            self.output_tokens = usage.output_tokens(body)
            self._forwarded.timeline.output_tokens = self.output_tokens
            on_accepted(Node(body), decoder)
            if prefill and usage.MARK in body:
                body = await prefill.correct_usage(body, is_stream=False)
        elif status >= 500 or status == 429:
            self.refusal = Refusal(status, excerpt(body))
        return web.Response(status=status, body=body, headers=end_to_end(upstream.headers))

    async def fail(self, status: int, message: str) -> web.StreamResponse:
        """Answer with an error, as a response or as the last event of the stream."""
        if self._stream is None or not self.has_begun:
            return error_response(status, message)
        self._forwarded.timeline.failed_with = status
        transport = self._forwarded.request.transport
        if transport is not None and transport.get_write_buffer_size():
            transport.abort()  # The client is not reading, and writing would wait for it.
        else:
            start = b"\nevent: error\ndata: " if self._names_events else b"\ndata: "
            with contextlib.suppress(ConnectionError):
                await self._stream.write(start + error_body(status, message) + b"\n\n")
        return self._stream

    async def finish(self, last_events: bytes) -> web.StreamResponse:
        """End a stream whose decoder was lost after its last token."""
        await self.end_event()
        return await self._write(last_events)

    async def end_event(self) -> None:
        """A decoder may be lost between an event's line and the blank one that ends it."""
        if self._last_written not in (b"\n\n", b"\n"):
            await self._write(b"\n")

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
        resumer = self.resumer
        is_accepted = False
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
            lost = None
            if failure := events.find_failure(data):
                if not self.has_begun and events.is_server_error(data):
                    self.refusal = Refusal(500, excerpt(data))
                    timeline.failed_with = 502
                    body = b"".join([opening, data, partial, await self._read_whole(upstream)])
                    return web.Response(body=body, headers=end_to_end(upstream.headers))
                if lost := await self._judge(failure, decoder):
                    data = data[: failure.start]
            if resumer:
                data = resumer.note(data)
            if not is_accepted:
                has_no_token = (lost or (prefill and not prefill.has_arrived)) and events.only_open(
                    data
                )
                if has_no_token and lost:
                    raise lost
                if has_no_token or not data:
                    # There is no token yet, so the request could still begin again elsewhere.
                    opening += data
                    continue
                data = b"".join([opening, data])
                opening.clear()
                is_accepted = True
                self._begin(upstream)
                on_accepted(next(events.payloads(data), Node(b"")), decoder)
            decoder.answered_at = monotonic()
            tokens = data.count(b"data:")
            self.output_tokens += tokens
            timeline.streamed(tokens, decoder.answered_at)
            if usage.MARK in data:
                data = await self._correct_usage(data, prefill)
            await self._write(data)
            if hold.size:
                hold.resize(0)
            if lost:
                raise lost
        self._begin(upstream)
        return await self._write(bytes(opening + partial))

    async def _judge(self, failure: events.Failure, decoder: Engine) -> EngineFailed | None:
        """Return the decoder's loss, or None if its event is for the client to see."""
        if failure.is_abort:
            return EngineFailed("stopped", _STOPPED) if await self._is_stopping(decoder) else None
        if self.resumer:
            return EngineFailed("error", "it has ended its stream with an error")
        self._forwarded.timeline.failed_with = 502
        return None

    async def _correct_usage(self, data: bytes, prefill: Prefill | None) -> bytes:
        for each in filter(None, dict.fromkeys([prefill, self._first_prefill])):
            data = await each.correct_usage(data, is_stream=True)
        return data

    def _begin(self, upstream: aiohttp.ClientResponse) -> None:
        """Make the client's stream, if there is none. Its headers leave with the first write."""
        if not self.has_begun:
            timeline = self._forwarded.timeline
            timeline.is_stream = True
            timeline.answered = monotonic()
            self._stream = _Stream(headers=end_to_end(upstream.headers))

    async def _write(self, data: bytes) -> web.StreamResponse:
        """Write to the client's stream, and return that."""
        stream = self._stream
        assert stream is not None
        try:
            if not self._last_written and not stream.prepared:
                self._forwarded.stamp(stream)
                await stream.prepare(self._forwarded.request)
            if data:
                await stream.write(data)
                self._last_written = data[-2:]
        except ConnectionError:
            raise ClientLeft from None
        return stream


def _whole_lines(partial: bytearray, data: bytes) -> bytes:
    """Return the lines that `data` completes. `partial` keeps the start of the next one."""
    end = data.rfind(b"\n") + 1
    lines = b""
    if end:
        lines = b"".join([partial, data[:end]])
        partial.clear()
    partial += data[end:]
    return lines
