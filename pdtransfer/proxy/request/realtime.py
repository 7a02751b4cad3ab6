"""Relays a WebSocket between a client and one decoder."""

from __future__ import annotations

import asyncio

import aiohttp
from aiohttp import web

from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.http.errors import error_response
from pdtransfer.proxy.request.context import Context
from pdtransfer.proxy.request.forwarded import Forwarded

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay_socket(context: Context, forwarded: Forwarded) -> web.StreamResponse:
    options = context.options
    decoder = context.fleet.chooser.pick_decoder(blocks=[])
    if decoder is None:
        return error_response(503, "no decoder is ready; retry shortly")
    client = web.WebSocketResponse(max_msg_size=options.max_body_size)
    if not client.can_prepare(forwarded.request):
        return error_response(400, "this route is a WebSocket")
    forwarded.timeline.begin_attempt(decoder.name)
    decoder.requests += 1
    try:
        await decoder.call(_join(context, forwarded, decoder, client), options.request_timeout)
    except EngineFailed as failure:
        if not client.prepared:
            return error_response(502, f"the engine took no WebSocket: {failure}")
        await client.close(code=aiohttp.WSCloseCode.INTERNAL_ERROR)
    finally:
        decoder.requests -= 1
    return client


async def _join(
    context: Context, forwarded: Forwarded, decoder: Engine, client: web.WebSocketResponse
) -> None:
    """Open the decoder's socket and then the client's, and pass messages both ways."""
    # The proxy makes a handshake of its own with the decoder.
    headers = [
        (name, value)
        for name, value in forwarded.headers.items()
        if not name.lower().startswith("sec-websocket")
    ]
    url = forwarded.url_at(decoder)
    limit = context.options.max_body_size
    async with context.session.ws_connect(url, headers=headers, max_msg_size=limit) as engine:
        await client.prepare(forwarded.request)
        await asyncio.gather(_pass_on(client, engine), _pass_on(engine, client))


async def _pass_on(source: _Socket, target: _Socket) -> None:
    async for message in source:
        if message.type is aiohttp.WSMsgType.TEXT:
            await target.send_str(message.data)
        elif message.type is aiohttp.WSMsgType.BINARY:
            await target.send_bytes(message.data)
    await target.close()
