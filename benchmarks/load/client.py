"""Sends requests at their times, whatever has become of the earlier ones, and times the answers."""

from __future__ import annotations

import asyncio
import dataclasses
import random
import re
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import aiohttp
import msgspec
import uvloop
from load.workload import Request

PRIORITY_HEADER = "X-Priority"
TENANT_HEADER = "X-Tenant"
# A connection or a stream that breaks counts as this status.
BROKEN = 599
_POLL_S = 0.1
# Answers that have missed get so long to end, which spares the engines their aborts.
_GRACE_S = 2.0


class Targets(NamedTuple):
    first_token_s: float
    # This bounds the mean time of the tokens after the first.
    per_token_s: float


@dataclasses.dataclass
class Answer:
    """What came of a request. Its times are seconds from when the request was due."""

    request: Request
    # The client itself sent the request so much too late.
    late_s: float = 0.0
    # An answer that was still under way at the end of its load has no status.
    status: int | None = None
    first_token_s: float | None = None
    second_token_s: float | None = None
    ended_s: float = 0.0
    # Our proxy sent the request straight to its decoder.
    has_skipped_prefiller: bool = False

    @property
    def per_token_s(self) -> float | None:
        if self.status != 200 or self.first_token_s is None:
            return None
        return (self.ended_s - self.first_token_s) / (self.request.output_tokens - 1)

    def is_good(self, targets: Targets) -> bool:
        if self.first_token_s is None or self.per_token_s is None:
            return False
        is_prompt = self.first_token_s <= targets.first_token_s
        return is_prompt and self.per_token_s <= targets.per_token_s

    def may_yet_be_good(self, targets: Targets, load_s: float) -> bool:
        """Tell whether it is under way and within the targets, so far into the load."""
        age_s = load_s - self.request.at_s
        if self.status is not None:
            return False
        if self.first_token_s is None:
            return age_s <= targets.first_token_s
        allowance_s = targets.per_token_s * (self.request.output_tokens - 1)
        is_prompt = self.first_token_s <= targets.first_token_s
        return is_prompt and age_s <= self.first_token_s + allowance_s


def offer(urls: Sequence[str], requests: Sequence[Request], targets: Targets) -> list[Answer]:
    """Send each request to any of the URLs. Close what is left once all of that has missed."""
    return uvloop.run(_offer(urls, requests, targets))


async def _offer(
    urls: Sequence[str], requests: Sequence[Request], targets: Targets
) -> list[Answer]:
    answers = [Answer(request) for request in requests]
    bodies = [_body(request) for request in requests]
    draws = random.Random(0)
    # No connection is used twice, so none is found closed by a server's idle timer.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
        calls = []
        start = perf_counter()
        for answer, body in zip(answers, bodies, strict=True):
            due = start + answer.request.at_s
            await asyncio.sleep(due - perf_counter())
            calls.append(asyncio.create_task(_ask(http, draws.choice(urls), body, answer, due)))
        while any(answer.may_yet_be_good(targets, perf_counter() - start) for answer in answers):
            await asyncio.sleep(_POLL_S)
        await asyncio.wait(calls, timeout=_GRACE_S)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
    return answers


def _body(request: Request) -> bytes:
    body = {"model": "m", "prompt": request.prompt, "max_tokens": request.output_tokens}
    return msgspec.json.encode(body | {"temperature": 0, "ignore_eos": True, "stream": True})


async def _ask(
    http: aiohttp.ClientSession, url: str, body: bytes, answer: Answer, due: float
) -> None:
    headers = {
        "Content-Type": "application/json",
        PRIORITY_HEADER: str(answer.request.priority),
        TENANT_HEADER: answer.request.tenant or "all",
    }
    answer.late_s = perf_counter() - due
    try:
        async with http.post(f"{url}/v1/completions", data=body, headers=headers) as response:
            if response.status == 200:
                timing = response.headers.get("Server-Timing", "")
                answer.has_skipped_prefiller = bool(re.search("desc=(short|cached)", timing))
                await _read_tokens(response, answer, due)
            else:
                answer.status = response.status
    except (aiohttp.ClientError, OSError):
        answer.status = BROKEN
    finally:
        answer.ended_s = perf_counter() - due


async def _read_tokens(response: aiohttp.ClientResponse, answer: Answer, due: float) -> None:
    is_whole = False
    async for line in response.content:
        if b'"choices"' not in line:
            continue
        if answer.first_token_s is None:
            answer.first_token_s = perf_counter() - due
        elif answer.second_token_s is None:
            answer.second_token_s = perf_counter() - due
        is_whole = b'"length"' in line
    answer.status = 200 if is_whole else BROKEN
