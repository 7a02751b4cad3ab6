"""An administrative request, such as a LoRA load or a cache reset, which every engine must get."""

from __future__ import annotations

import asyncio

from aiohttp import web

from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.http.errors import error_response, excerpt
from pdtransfer.proxy.http.headers import end_to_end
from pdtransfer.proxy.http.json_fields import Node, Pieces
from pdtransfer.proxy.request.context import Context
from pdtransfer.proxy.request.forwarded import Forwarded


async def broadcast(
    context: Context, forwarded: Forwarded, body: bytes | Pieces | None
) -> web.Response:
    """Return an engine's own answer if all agree, or else an error that names those that failed."""
    # A server is asked once, however many data-parallel ranks it has.
    servers = {engine.url: engine for engine in context.fleet.roster.engines.values()}
    if not servers:
        return error_response(503, "no engine is known yet; retry shortly")
    timeout = context.options.prefill_timeout
    calls = [_ask(engine, forwarded, body, timeout) for engine in servers.values()]
    answers = await asyncio.gather(*calls)
    outcomes = {(answer.status, _has_failed(answer)) for answer in answers}
    if len(outcomes) == 1:
        return answers[0]
    reasons = [
        f"{url} answered {answer.status}: {excerpt(_body_of(answer))}"
        for url, answer in zip(servers, answers, strict=True)
        if _has_failed(answer)
    ]
    return error_response(502, f"not all of the {len(servers)} engines did: {'; '.join(reasons)}")


async def _ask(
    engine: Engine, forwarded: Forwarded, body: bytes | Pieces | None, timeout: float
) -> web.Response:
    async def post() -> web.Response:
        async with forwarded.to(engine, body) as reply:
            headers = end_to_end(reply.headers)
            return web.Response(status=reply.status, body=await reply.read(), headers=headers)

    # An engine that loads or sleeps takes no steps, yet is not frozen. So the call is made through
    # a stand-in, which no watchdog sees.
    stand_in = Engine(engine.address)
    try:
        return await stand_in.call(post(), timeout)
    except EngineFailed as failure:
        return error_response(502, str(failure))


def _has_failed(answer: web.Response) -> bool:
    # A reset that fails has status 200, and says so in its body.
    return answer.status >= 300 or Node(_body_of(answer))["success"].value is False


def _body_of(answer: web.Response) -> bytes:
    return answer.body if isinstance(answer.body, bytes) else b""
