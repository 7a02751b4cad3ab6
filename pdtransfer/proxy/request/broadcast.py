"""The requests that several engines must get: administrative ones, and the list of models."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

import msgspec
from aiohttp import web

from pdtransfer.errors import UsageError
from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.http.bodies import Body
from pdtransfer.proxy.http.errors import error_response, excerpt
from pdtransfer.proxy.http.headers import end_to_end
from pdtransfer.proxy.http.json_fields import Node, Pieces, join, setting
from pdtransfer.proxy.models import adapters
from pdtransfer.proxy.request.context import Context
from pdtransfer.proxy.request.forwarded import Forwarded

_LIST_S = 5.0


class _List(msgspec.Struct):
    data: list[dict[str, Any]]


async def broadcast(context: Context, forwarded: Forwarded, body: Body | None) -> web.Response:
    """Return an engine's own answer if all agree, or else an error that names those that failed."""
    engines = list(context.fleet.roster.engines.values())
    if not engines:
        return error_response(503, "no engine is known yet; retry shortly")
    path = forwarded.request.path
    name = setting(body.fields, "lora_name") if body else None
    if body and isinstance(name, str) and path == adapters.LOAD:
        return await _load_adapter(context, forwarded, body, name)
    if body and isinstance(name, str) and path == adapters.UNLOAD:
        return await _unload_adapter(context, forwarded, body, name)
    return _as_one(await _ask_all(context, forwarded, engines, body))


def listers_of_all_models(context: Context) -> list[Engine]:
    """Return one decoder for each list of models that any has."""
    return list({each.models: each for each in context.fleet.chooser.usable_decoders()}.values())


async def list_models(forwarded: Forwarded, decoders: list[Engine]) -> web.Response:
    """Join the engines' lists. They are asked with the client's key, which they may refuse."""
    answers = await asyncio.gather(*(_ask(each, forwarded, None, _LIST_S) for each in decoders))
    cards: dict[str, object] = {}
    for answer in answers:
        with contextlib.suppress(msgspec.MsgspecError):
            for card in msgspec.json.decode(_body_of(answer), type=_List).data:
                cards.setdefault(str(card.get("id")), card)
    if not cards:
        return answers[0]
    return web.json_response({"object": "list", "data": list(cards.values())})


async def _load_adapter(
    context: Context, forwarded: Forwarded, body: Body, name: str
) -> web.Response:
    try:
        base_model = setting(body.fields, "base_model_name")
        load = context.adapters.check(name, base_model, join(body.fields))
    except UsageError as error:
        return error_response(400, str(error))
    engines = [each for each in context.fleet.roster.engines.values() if each.may_serve(load.model)]
    answers = await _ask_all(context, forwarded, engines, body)
    await context.fleet.read_adapters(engines)
    if not all(map(_has_failed, answers.values())):
        context.adapters.remember(load)
        for engine in filter(lambda each: each.is_up, engines):
            context.adapters.review(engine)
    return _as_one(answers)


async def _unload_adapter(
    context: Context, forwarded: Forwarded, body: Body, name: str
) -> web.Response:
    everyone = list(context.fleet.roster.engines.values())
    engines = [each for each in everyone if each.lists(name)] or everyone
    answers = await _ask_all(context, forwarded, engines, body)
    if any(answer.status not in (401, 403) for answer in answers.values()):
        context.adapters.forget(name)
    await context.fleet.read_adapters(engines)
    return _as_one(answers)


async def _ask_all(
    context: Context, forwarded: Forwarded, engines: Iterable[Engine], body: Body | None
) -> dict[str, web.Response]:
    """Return each server's answer by its URL. It is asked once, however many ranks it has."""
    servers = {engine.url: engine for engine in engines}
    data = body.encode() if body else None
    timeout = context.options.prefill_timeout
    calls = [_ask(engine, forwarded, data, timeout) for engine in servers.values()]
    return dict(zip(servers, await asyncio.gather(*calls), strict=True))


def _as_one(answers: dict[str, web.Response]) -> web.Response:
    outcomes = {(answer.status, _has_failed(answer)) for answer in answers.values()}
    if len(outcomes) == 1:
        return next(iter(answers.values()))
    reasons = [
        f"{url} answered {answer.status}: {excerpt(_body_of(answer))}"
        for url, answer in answers.items()
        if _has_failed(answer)
    ]
    return error_response(502, f"not all of the {len(answers)} engines did: {'; '.join(reasons)}")


async def _ask(
    engine: Engine, forwarded: Forwarded, body: bytes | Pieces | None, timeout: float
) -> web.Response:
    async def post() -> web.Response:
        async with forwarded.to(engine, body) as reply:
            headers = end_to_end(reply.headers)
            return web.Response(status=reply.status, body=await reply.read(), headers=headers)

    try:
        return await engine.call_unwatched(post(), timeout)
    except EngineFailed as failure:
        return error_response(502, str(failure))


def _has_failed(answer: web.Response) -> bool:
    # A reset that fails has status 200, and says so in its body.
    return answer.status >= 300 or Node(_body_of(answer))["success"].value is False


def _body_of(answer: web.Response) -> bytes:
    return answer.body if isinstance(answer.body, bytes) else b""
