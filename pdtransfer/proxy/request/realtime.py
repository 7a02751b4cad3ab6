"""Relays a WebSocket between a client and one decoder."""

from __future__ import annotations

import asyncio
from time import monotonic

import aiohttp
from aiohttp import web

from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.http.errors import error_response
from pdtransfer.proxy.models.targets import find_model
from pdtransfer.proxy.queue.ticket import Ticket
from pdtransfer.proxy.request.context import Context
from pdtransfer.proxy.request.forwarded import Forwarded
from pdtransfer.proxy.request.needs import Needs

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay_socket(context: Context, forwarded: Forwarded) -> web.StreamResponse:
    asked = forwarded.request.query.get("model")
    model = find_model(asked, context.fleet.roster.decoders)
    ticket = Ticket(needs=Needs(context.fleet.chooser, model.name), arrived=monotonic(), prompts=0)
    await context.dispatcher.wait_for_turn(ticket, timeout=0)
    if ticket.decoder is None:
        return error_response(503, "no decoder is ready; retry shortly")
    try:
        return await _relay(context, forwarded, ticket.decoder)
    finally:
        context.dispatcher.end(ticket)


async def _relay(context: Context, forwarded: Forwarded, decoder: Engine) -> web.StreamResponse:
    options = context.options
    client = web.WebSocketResponse(max_msg_size=options.max_body_size)
    if not client.can_prepare(forwarded.request):
        return error_response(400, "this route is a WebSocket")
    forwarded.timeline.begin_attempt(decoder.name)
    try:
        await decoder.call(_join(context, forwarded, decoder, client), options.request_timeout)
    except EngineFailed as failure:
        if not client.prepared:
            return error_response(502, f"the engine took no WebSocket: {failure}")
        await client.close(code=aiohttp.WSCloseCode.INTERNAL_ERROR)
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
