"""Lets the proxy's own requests wait in the queue of an engine that is full, but sound."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Coroutine
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import aiohttp

from pdtransfer.proxy.fleet import watchdog
from pdtransfer.proxy.fleet.description import Refused
from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.http import descriptors
from pdtransfer.runtime.network.proxy_link import ProxyLink

T = TypeVar("T")

LONGEST_S = 3600.0
# This is the cause of a call that has waited that long in an engine that advances.
_BUSY = "busy"
_METRICS_TIMEOUT = aiohttp.ClientTimeout(total=5.0)
_STEP_COUNT = re.compile(rb"^vllm:iteration_tokens_total_count\b.*", re.MULTILINE)


class _Progress(NamedTuple):
    # This changes with each of the engine's steps. It is empty if they are unknown.
    steps: list[object]
    is_paused: bool = False


def is_only_busy(failure: EngineFailed | Refused) -> bool:
    """Tell a failure that shows nothing wrong with the engine."""
    if isinstance(failure, Refused):
        return failure.status in (429, 503)
    return failure.cause in (_BUSY, descriptors.SHORTAGE)


class Patience:
    def __init__(self, session: aiohttp.ClientSession, link: ProxyLink) -> None:
        self._session = session
        self._link = link

    async def call(self, engine: Engine, work: Coroutine[Any, Any, T], stall_s: float) -> T:
        """Run `work` until it ends, or until the engine has taken no step for `stall_s`."""
        task = asyncio.ensure_future(work)
        watching = asyncio.create_task(self._end_at_a_stall(engine, task, stall_s))
        try:
            return await engine.call(task, LONGEST_S)
        except EngineFailed as failure:
            if failure.cause == "timeout" and not watching.done():
                raise EngineFailed(_BUSY, str(failure)) from None
            raise
        finally:
            watching.cancel()

    async def is_full(self, engine: Engine) -> bool:
        """Tell whether the engine reports a sound reason to keep KV waiting."""
        statuses = await watchdog.ping(engine, self._link)
        room = statuses[0].room if statuses and statuses[0] else None
        if room is None:
            return False
        requests = sum(tally.requests for tally in room.tallies.values())
        return room.is_paused or room.free_tokens <= 0 or requests >= room.seats

    async def _end_at_a_stall(
        self, engine: Engine, task: asyncio.Future[T], stall_s: float
    ) -> None:
        deadline = monotonic() + stall_s
        await asyncio.sleep(min(watchdog.CHECK_S, stall_s / 4))  # Most calls have ended by then.
        before = await self._progress(engine)
        while True:
            await asyncio.sleep(deadline - monotonic())
            after = await self._progress(engine)
            has_stepped = after.steps and after.steps != before.steps
            if not (has_stepped or after.is_paused):
                engine.give_up(task, EngineFailed("timeout", f"no answer in {stall_s:.3g} s"))
                return
            before = after
            deadline = monotonic() + stall_s

    async def _progress(self, engine: Engine) -> _Progress:
        """Ping the workers. Without their ports, vLLM's metrics may show the steps."""
        statuses = [status for status in await watchdog.ping(engine, self._link) if status]
        if statuses:
            is_paused = any(status.room and status.room.is_paused for status in statuses)
            return _Progress([status.steps for status in statuses], is_paused=is_paused)
        with contextlib.suppress(aiohttp.ClientError, OSError, asyncio.TimeoutError):
            async with self._session.get(f"{engine.url}/metrics", timeout=_METRICS_TIMEOUT) as page:
                return _Progress(_STEP_COUNT.findall(await page.read()))
        return _Progress([])
