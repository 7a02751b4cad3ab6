"""An administrative request, such as a LoRA load or a cache reset, which every engine must get."""

from __future__ import annotations

import asyncio

from aiohttp import web

from pdtransfer.proxy.fleet.description import excerpt
from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.fleet.fleet import Fleet
from pdtransfer.proxy.http.headers import end_to_end
from pdtransfer.proxy.http.json_fields import Node
from pdtransfer.proxy.request.forwarded import Forwarded
from pdtransfer.proxy.request.relay import error_response


async def broadcast(fleet: Fleet, forwarded: Forwarded, body: bytes | None) -> web.Response:
    """An engine's own answer if all agree, and otherwise an error that names those that failed."""

    async def post(engine: Engine) -> web.Response:
        async with forwarded.to(engine, body) as reply:
            headers = end_to_end(reply.headers)
            return web.Response(status=reply.status, body=await reply.read(), headers=headers)

    async def guarded(engine: Engine) -> web.Response:
        # Not as the engine's own call: one that loads or sleeps takes no steps, yet is not frozen.
        try:
            return await Engine(engine.address).call(post(engine), fleet.options.prefill_timeout)
        except EngineFailed as failure:
            return error_response(502, str(failure))

    servers = {engine.url: engine for engine in fleet.engines.values()}  # not once for each rank
    if not servers:
        return error_response(503, "no engine is known yet; retry shortly")
    answers = dict(zip(servers, await asyncio.gather(*map(guarded, servers.values())), strict=True))
    bodies = {url: x.body if isinstance(x.body, bytes) else b"" for url, x in answers.items()}
    # A reset that fails has status 200, and says so in its body.
    failed = [
        url
        for url, answer in answers.items()
        if answer.status >= 300 or Node(bodies[url])["success"].value is False
    ]
    if len({(x.status, url in failed) for url, x in answers.items()}) == 1:
        return next(iter(answers.values()))
    reasons = [f"{url} answered {answers[url].status}: {excerpt(bodies[url])}" for url in failed]
    return error_response(502, f"not all of the {len(servers)} engines did: {'; '.join(reasons)}")
