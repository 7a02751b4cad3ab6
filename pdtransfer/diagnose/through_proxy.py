"""Examines a fleet through its proxy, for which no engine need be within reach."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Callable

import aiohttp
import msgspec

from pdtransfer.proxy.fleet.address import EngineUrl
from pdtransfer.proxy.http.client import open_session
from pdtransfer.proxy.http.errors import excerpt
from pdtransfer.proxy.survey import EngineRow, Survey

_SURVEY_S = 20.0
_ANSWER_S = 60.0
_OUTCOME = re.compile(r"outcome;desc=(\w+)")
_UNANSWERED = (aiohttp.ClientError, OSError, asyncio.TimeoutError)


async def examine_fleet(proxy: str, api_key: str | None, say: Callable[[str], None]) -> list[str]:
    """Say what the proxy knows of each engine, ask each model, and return what is wrong."""
    url = EngineUrl.parse(proxy).url
    async with open_session() as session:
        try:
            timeout = aiohttp.ClientTimeout(total=_SURVEY_S)
            async with session.get(f"{url}/health?engines", timeout=timeout) as reply:
                survey = msgspec.json.decode(await reply.read(), type=Survey)
        except _UNANSWERED as error:
            return [f"the proxy {url} does not answer: {error!r}. Check the URL."]
        except msgspec.MsgspecError:
            return [f"{url} is no pdtransfer proxy, or one of an earlier release."]
        problems = list(survey.problems)
        for row in survey.engines:
            models = ", ".join(row.models) or "no known model"
            say(f"{row.side} {row.name}: {row.state}; serves {models}; partners: {row.partners}")
            if problem := _problem_of(row):
                problems.append(problem)
        decoders = [row for row in survey.engines if row.side == "decoder" and row.state == "ready"]
        for model in sorted({name for row in decoders for name in row.models}):
            if problem := await _ask(session, url, model, api_key, say):
                problems.append(problem)
    return problems if survey.engines else [f"the proxy {url} knows no engine. See its log."]


def _problem_of(row: EngineRow) -> str | None:
    who = f"the {row.side} {row.name}"
    if row.state not in ("ready", "paused"):
        return f"{who} is {row.state}. The proxy's log says why."
    if not row.partners:
        return f"{who} has passed a canary with no engine of the other side."
    return None


async def _ask(
    session: aiohttp.ClientSession,
    url: str,
    model: str,
    api_key: str | None,
    say: Callable[[str], None],
) -> str | None:
    """Send one completion, as a client would."""
    body = {"model": model, "prompt": f"doctor {os.urandom(4).hex()}", "max_tokens": 1}
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    timeout = aiohttp.ClientTimeout(total=_ANSWER_S)
    try:
        async with session.post(
            f"{url}/v1/completions", json=body, headers=headers, timeout=timeout
        ) as reply:
            answer = await reply.read()
    except _UNANSWERED as error:
        return f"a request for {model} gets no answer: {error!r}."
    if reply.status != 200:
        fix = " Set OPENAI_API_KEY." if reply.status in (401, 403) else ""
        return f"a request for {model} gets {reply.status}: {excerpt(answer)}.{fix}"
    outcome = _OUTCOME.search(reply.headers.get("Server-Timing", ""))
    if outcome and outcome[1] == "failed":
        return f"a request for {model} is answered, but its transfer fails. See the proxy's log."
    say(f"model {model}: answers")
    return None
