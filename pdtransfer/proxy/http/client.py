"""aiohttp's client, as the proxy calls engines with it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

import aiohttp

from pdtransfer.proxy.http import headers
from pdtransfer.proxy.http.json_fields import Pieces

_CONNECT_TIMEOUT_S = 5.0
_SLICE_BYTES = 1 << 18
_KEEPALIVE_S = 4.0  # vLLM closes an idle connection after 5 s, so we close it sooner.


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),
        # Engine.call holds the deadline of the whole call.
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),  # One client's cookies are not another's.
        skip_auto_headers=["Accept", "Accept-Encoding", "User-Agent"],
        **headers.LIMITS,
    )


async def in_slices(pieces: Pieces) -> AsyncIterator[memoryview]:
    """Yield a large body bit by bit, since aiohttp and the transport copy what they are given."""
    for piece in pieces:
        view = memoryview(piece)
        for start in range(0, len(view), _SLICE_BYTES):
            yield view[start : start + _SLICE_BYTES]


@contextlib.contextmanager
def failing_when_closed(response: aiohttp.ClientResponse) -> Iterator[None]:
    """Make a read of the response raise an error if its connection closes before its end.

    At a malformed chunk aiohttp closes the connection, but leaves its reader waiting.
    """

    def fail_the_reader() -> None:
        if not response.content.is_eof() and not response.content.exception():
            response.content.set_exception(aiohttp.ClientPayloadError("its answer is malformed"))

    def on_closed(closed: asyncio.Future[None]) -> None:
        _mark_as_seen(closed)
        fail_the_reader()

    connection = response.connection
    if connection is None or connection.protocol is None:  # All of the answer is here already.
        yield
        return
    closed = connection.protocol.closed
    if closed is None:  # The connection has closed already.
        fail_the_reader()
        yield
        return
    closed.add_done_callback(on_closed)
    try:
        yield
    finally:
        closed.remove_done_callback(on_closed)
        # A connection serves many responses, and needs this callback only once.
        closed.remove_done_callback(_mark_as_seen)
        closed.add_done_callback(_mark_as_seen)


def _mark_as_seen(closed: asyncio.Future[None]) -> None:
    """Keep asyncio from logging a connection that is reset, as an idle one may be."""
    if not closed.cancelled():
        closed.exception()
