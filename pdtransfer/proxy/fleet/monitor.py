"""Keeps one engine's health and description up to date."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine
from time import monotonic
from typing import TYPE_CHECKING, Any

import aiohttp

from pdtransfer.proxy.fleet import watchdog
from pdtransfer.proxy.fleet.address import WILDCARDS, facing_host
from pdtransfer.proxy.fleet.description import NEEDS_KEY, Description, Refused, describe, read_card
from pdtransfer.proxy.fleet.engine import Complaint, Engine, EngineFailed

if TYPE_CHECKING:
    from pdtransfer.proxy.fleet.fleet import Fleet

logger = logging.getLogger(__name__)

CHECK_TIMEOUT_S = 5.0
_SILENT_CHECKS = 3  # A busy engine misses one now and then.
_DESCRIBE_TIMEOUT_S = 60.0  # It may be the engine's first request, or wait in its queue.
_MOST_DP_RANKS = 256


class Monitor:
    def __init__(self, engine: Engine, fleet: Fleet) -> None:
        self._engine = engine
        self._fleet = fleet
        self._options = fleet.options
        self._stale = True
        self._has_only_card = False  # It was not asked for more, since it might run LMCache.
        self._silences = 0
        self._state = ""
        self._complaints: list[Complaint] = []  # They await the end of a probe.
        self._checking: asyncio.Task[None] | None = None
        self._asking: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        self._loop = asyncio.create_task(self._run())

    def stop(self) -> list[asyncio.Task[None]]:
        tasks = [x for x in (self._loop, self._checking, self._asking, self._watching) if x]
        for task in tasks:
            task.cancel()
        return tasks

    def check(self) -> asyncio.Task[None]:
        """Check now. Callers share one check, so they must not cancel it."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check())
        return self._checking

    def ask(self, authorization: str | None = None) -> asyncio.Task[None]:
        """Ask the engine who it is, if that is not under way."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask(authorization))
        return self._asking

    def ask_if_due(self) -> None:
        engine = self._engine
        is_stale = self._stale or (self._has_only_card and self._fleet.may_ask(engine))
        if engine.healthy and (is_stale or engine.breaker.wants_probe(monotonic())):
            self.ask()

    def doubt(self) -> None:
        """Ask again at the next check: the engine may have restarted unseen, on other ports."""
        self._stale = True

    def investigate(self, complaint: Complaint) -> None:
        """Probe the engine now. The complaint is upheld if the probe fails too."""
        self._complaints.append(complaint)
        self.ask()

    async def settle(self) -> None:
        await asyncio.wait([self.check()])
        if self._asking:
            await asyncio.wait([self._asking])

    # ---- health

    async def _run(self) -> None:
        while True:
            await asyncio.wait([self.check()])
            await asyncio.sleep(self._options.health_interval)

    async def _check(self) -> None:
        engine = self._engine
        host = self._options.proxy_host
        try:
            timeout = aiohttp.ClientTimeout(total=CHECK_TIMEOUT_S)
            async with self._fleet.session.get(f"{engine.url}/health", timeout=timeout) as response:
                await response.read()
            problem = "" if response.status == 200 else f"/health answers {response.status}"
        except asyncio.TimeoutError:
            self._silences += 1
            if self._silences >= _SILENT_CHECKS:
                self._down("it is silent", everything=True)
            return
        except (aiohttp.ClientError, OSError) as error:
            problem = str(error) or type(error).__name__
        self._silences = 0
        if problem:
            self._down(problem, everything=False)
            return
        if not engine.facing_host:
            is_wild = host in WILDCARDS
            engine.facing_host = await facing_host(engine.address) if is_wild else host
        engine.healthy = True
        self.ask_if_due()

    def _down(self, problem: str, everything: bool) -> None:
        engine = self._engine
        self._say(logging.WARNING, "down", problem)
        engine.healthy = engine.introduced = False
        self._stale = True
        engine.abort("unhealthy", "it failed its health checks", everything=everything)
        self._fleet.forget(engine)

    async def _watch(self) -> None:
        """Only an engine that has answered pings can be found frozen."""
        engine = self._engine
        fleet = self._fleet
        while not all(await watchdog.ping(engine, fleet.link)):
            host, port = engine.description.ping_ports[0]
            self._say(
                logging.WARNING,
                "up, but its workers answer no ping, so a freeze would go unnoticed",
                f"check that {host}:{port} is open to the proxy, and that both have one secret",
            )
            await asyncio.sleep(10 * watchdog.CHECK_S)
        while True:
            await asyncio.sleep(watchdog.CHECK_S / 2)
            if engine.waited_s < watchdog.CHECK_S:
                continue
            # A decoder that is paused or asleep keeps its requests, since they cannot be redone.
            may_idle = engine in fleet.decoders
            if reason := await watchdog.why_frozen(engine, fleet.link, self._describe, may_idle):
                engine.frozen = True
                fleet.failed(engine, f"it is frozen: {reason}. Restart it", at_once=True)
                engine.abort("frozen", reason, everything=True)

    # ---- who it is

    async def _ask(self, authorization: str | None) -> None:
        """This is also the probe of an open breaker, and of a complaint."""
        engine = self._engine
        fleet = self._fleet
        has_passed = True
        try:
            await engine.call(self._introduce(authorization), _DESCRIBE_TIMEOUT_S)
        except (EngineFailed, Refused) as failure:
            has_passed = False
            if not _is_only_busy(failure):
                for complaint in self._complaints:
                    fleet.uphold(complaint)
            if not engine.breaker.reason:
                self._say(logging.WARNING, "up, but has not told its ports", str(failure))
        self._complaints.clear()
        if has_passed:
            engine.frozen = False
        if engine.breaker.wants_probe(monotonic()):
            if has_passed:
                engine.breaker.probe_passed()
                logger.info("%s is given requests again", engine.name)
            else:
                engine.breaker.postpone(monotonic())
        engine.introduced = engine.healthy
        fleet.met(engine)

    def _describe(self, **headers: str) -> Coroutine[Any, Any, Description]:
        engine = self._engine
        ask = read_card if self._has_only_card else describe
        return ask(self._fleet.session, engine.address, engine.own_headers | headers)

    async def _introduce(self, authorization: str | None) -> None:
        engine = self._engine
        key = {"Authorization": authorization} if authorization else {}
        self._has_only_card = not self._fleet.may_ask(engine)
        try:
            description = await self._describe(**key)
        except Refused as refusal:
            if refusal.status >= 500 or refusal.status == 429:
                raise
            engine.locked = refusal.status in NEEDS_KEY
            self._stale = not engine.locked  # Any other refusal may pass, so it is asked again.
            if engine.locked:
                return self._say(logging.WARNING, "up, but needs an API key", "set OPENAI_API_KEY")
            return self._say(logging.WARNING, "up, but has not told its ports", str(refusal))
        engine.authorization = authorization or engine.authorization
        engine.locked = False
        if description.is_data_parallel and not (engine.dp_rank and engine.introduced):
            if not engine.dp_rank:
                engine.dp_rank = 0
                await self._fleet.expand(engine, await self._count_ranks())
            description = await self._describe()
        self._stale = False
        if description != engine.description or not engine.introduced:
            engine.description = description
            self._fleet.forget(engine)
            if self._watching:
                self._watching.cancel()
            self._watching = asyncio.create_task(self._watch()) if description.ping_ports else None
            self._say_who()

    async def _count_ranks(self) -> int:
        """No rank knows how many there are, but the server refuses one that it lacks."""
        for count in range(1, _MOST_DP_RANKS):
            try:
                await self._describe(**Engine(self._engine.address, count).rank_header)
            except Refused as refusal:
                if refusal.status != 400:
                    raise
                break
        return count

    def _say_who(self) -> None:
        engine = self._engine
        if engine.role:
            self._say(logging.INFO, "up", f"role {engine.role}, for the streamed flow")
        elif engine.ranks:
            self._say(logging.INFO, "up", "for the staged flow")
        elif self._has_only_card:
            self._say(logging.INFO, "up", "healthy")
        else:
            self._say(
                logging.WARNING,
                "up, but not running pdtransfer's connector",
                "if it is an LMCache decoder, add ?config=FILE to its URL, or it will get no KV",
            )

    def _say(self, level: int, state: str, detail: str) -> None:
        """Log changes only."""
        key = state if state == "down" else state + detail
        if key != self._state:
            self._state = key
            logger.log(level, "%s is %s: %s", self._engine.name, state, detail)


def _is_only_busy(failure: EngineFailed | Refused) -> bool:
    return failure.status == 429 if isinstance(failure, Refused) else failure.cause == "timeout"
