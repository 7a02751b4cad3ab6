"""How the proxy's CPU grows with the requests at once, and with the engines.

The engines have few seats, so most of a burst waits in the proxy's queue.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import statistics
import tempfile
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path

import aiohttp
from figures import Row
from proxy_rig import Target, first_token_ms, our_proxy, request_body, stand_ins, wait_until_serving

FACTOR = 10
_SEATS = 16
_ROUNDS = 3
_IDLE_S = 4


class _Fleet:
    """A proxy in front of engines, which it is told of by a file."""

    def __init__(self, http: aiohttp.ClientSession, proxy: Target, urls: list[str], path: Path):
        self._http = http
        self._proxy = proxy
        self._urls = urls
        self._path = path

    async def cpu_seconds(self, work: Awaitable[object]) -> float:
        before = self._proxy.cpu_seconds()
        await work
        return self._proxy.cpu_seconds() - before

    async def enlist(self) -> None:
        """List all engines, half on each side, and wait until canaries have joined them all."""
        half = len(self._urls) // 2
        sides = {"decoders": self._urls[:half], "prefillers": self._urls[half:]}
        self._path.write_text(json.dumps(sides))
        passed = f'canaries_total{{result="passed"}} {len(self._urls) - 1}.0'
        for _ in range(60):
            await asyncio.sleep(1)
            if passed in await self._page("metrics"):
                return
        raise SystemExit("the canaries did not pass")

    async def idle(self) -> None:
        for _ in range(_IDLE_S):
            await asyncio.sleep(1)
            await self._page("health")
            await self._page("metrics")

    async def burst_cpu_seconds(self, requests: int, prompt_bytes: int) -> float:
        async def burst(first: int) -> None:
            bodies = [request_body(first + number, prompt_bytes) for number in range(requests)]
            await asyncio.gather(*(first_token_ms(self._http, self._proxy.url, x) for x in bodies))

        rounds = [await self.cpu_seconds(burst(turn * requests)) for turn in range(_ROUNDS)]
        return statistics.median(rounds)

    async def _page(self, name: str) -> str:
        async with self._http.get(f"{self._proxy.url}/{name}") as response:
            return await response.text()


async def measure(args: argparse.Namespace, core: int, checkout: Path) -> list[Row]:
    # Each measure has its CPU at the smaller and at the larger size.
    seconds: dict[str, dict[int, float]] = {}

    def note(what: str, size: int, cpu_seconds: float) -> None:
        seconds.setdefault(what, {})[size] = cpu_seconds

    for requests in (args.burst, FACTOR * args.burst):
        async with _fleet(args, core, checkout, 2) as fleet:
            await fleet.enlist()
            burst = await fleet.burst_cpu_seconds(requests, args.prompt_bytes)
            note("requests at once", requests, burst)
    for engines in (args.engines, FACTOR * args.engines):
        async with _fleet(args, core, checkout, engines) as fleet:
            note("engines, to start", engines, await fleet.cpu_seconds(fleet.enlist()))
            note(f"engines, idle for {_IDLE_S} s", engines, await fleet.cpu_seconds(fleet.idle()))
            burst = await fleet.burst_cpu_seconds(args.burst, args.prompt_bytes)
            note(f"engines, with {args.burst} requests at once", engines, burst)
    return [_row(what, by_size) for what, by_size in seconds.items()]


def _row(what: str, by_size: dict[int, float]) -> Row:
    few, many = sorted(by_size)
    return {
        "what": what,
        "few": few,
        "many": many,
        "few_s": round(by_size[few], 3),
        "many_s": round(by_size[many], 3),
        "ratio": round(by_size[many] / by_size[few], 1),
    }


@contextlib.asynccontextmanager
async def _fleet(
    args: argparse.Namespace, core: int, checkout: Path, engines: int
) -> AsyncIterator[_Fleet]:
    """The proxy starts with one decoder, so that its imports are not counted."""
    async with contextlib.AsyncExitStack() as stack:
        urls = stack.enter_context(stand_ins(engines, seats=_SEATS))
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "engines.yaml")
        path.write_text(json.dumps({"decoders": urls[:1]}))
        flags = ["--engines", path, "--max-requests", 2 * FACTOR * args.burst]
        proxy = stack.enter_context(our_proxy(core, checkout, flags))
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        await stack.enter_async_context(http)
        await wait_until_serving(http, proxy.url)
        yield _Fleet(http, proxy, urls, path)
