"""Receives a client's body, within the limits on its size and time, and within the budget."""

from __future__ import annotations

import asyncio

from aiohttp import web

from pdtransfer.proxy.http.budget import SMALL_BYTES, Hold

TIMEOUT_S = 60.0
# Room is kept for so long for the part of a body that has not come. A slow one then has only
# what it has sent.
RESERVED_S = 2.0
# A body waits so long for room, which outlasts what is only reserved.
WAIT_S = 3.0


class TooLarge(Exception):
    """The body is over the limit."""


async def receive(request: web.Request, hold: Hold, limit: int) -> bytes:
    """Return the body, which `hold` then counts. Raise TooLarge, NoRoom or a timeout."""
    declared = request.content_length or 0
    if declared > limit:
        raise TooLarge
    if not request.content.is_eof():
        return await asyncio.wait_for(_read(request, hold, declared, limit), TIMEOUT_S)
    # The whole body is usually here already, and needs no timer.
    data = await request.content.read()
    if len(data) > limit:
        raise TooLarge
    await hold.take(len(data), WAIT_S)
    return data


async def _read(request: web.Request, hold: Hold, declared: int, limit: int) -> bytes:
    """Read in small pieces, since aiohttp's own read would unpack a limit's worth at a time."""
    if declared > SMALL_BYTES:
        await hold.take(declared, WAIT_S)
    body = bytearray()
    lapse = asyncio.get_running_loop().call_later(RESERVED_S, lambda: hold.resize(len(body)))
    try:
        while piece := await request.content.readany():
            size = len(body) + len(piece)
            if size > limit:
                raise TooLarge
            if size > hold.size:
                # Large bodies that are half read would wait for each other's room.
                await hold.take(size, WAIT_S if hold.size <= SMALL_BYTES else 0)
            body += piece
        hold.resize(len(body))
        return bytes(body)
    finally:
        lapse.cancel()
        body.clear()  # An error's traceback would keep it.
