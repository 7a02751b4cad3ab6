"""Relays a WebSocket between a client and one decoder."""

from __future__ import annotations

import asyncio

import aiohttp
from aiohttp import web

from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.fleet.fleet import Fleet
from pdtransfer.proxy.request.forwarded import Forwarded
from pdtransfer.proxy.request.relay import error_response

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay_socket(fleet: Fleet, forwarded: Forwarded) -> web.StreamResponse:
    if (assignment := fleet.pick_decoder([], ())) is None:
        return error_response(503, "no decoder is ready; retry shortly")
    assignment.finish()
    decoder = assignment.worker
    limit = fleet.options.max_body_size
    client = web.WebSocketResponse(max_msg_size=limit)
    if not client.can_prepare(forwarded.request):
        return error_response(400, "this route is a WebSocket")
    forwarded.timeline.begin_attempt(decoder.name)
    decoder.requests += 1
    try:
        await decoder.call(_join(fleet, forwarded, decoder, client), fleet.options.request_timeout)
    except EngineFailed as failure:
        if not client.prepared:
            return error_response(502, f"the engine took no WebSocket: {failure}")
        await client.close(code=aiohttp.WSCloseCode.INTERNAL_ERROR)
    finally:
        decoder.requests -= 1
    return client


async def _join(
    fleet: Fleet, forwarded: Forwarded, decoder: Engine, client: web.WebSocketResponse
) -> None:
    headers = [x for x in forwarded.headers.items() if not x[0].lower().startswith("sec-websocket")]
    url = forwarded.url_at(decoder)
    limit = fleet.options.max_body_size
    async with fleet.session.ws_connect(url, headers=headers, max_msg_size=limit) as engine:
        await client.prepare(forwarded.request)
        await asyncio.gather(_pass_on(client, engine), _pass_on(engine, client))


async def _pass_on(source: _Socket, target: _Socket) -> None:
    async for message in source:
        if message.type is aiohttp.WSMsgType.TEXT:
            await target.send_str(message.data)
        elif message.type is aiohttp.WSMsgType.BINARY:
            await target.send_bytes(message.data)
    await target.close()
