"""Keeps one engine's health and description up to date."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from time import monotonic

import aiohttp

from pdtransfer.proxy.fleet.address import WILDCARDS, facing_host
from pdtransfer.proxy.fleet.description import (
    Description,
    Refused,
    count_dp_ranks,
    describe,
    is_paused,
    read_card,
)
from pdtransfer.proxy.fleet.engine import Complaint, Engine, EngineFailed
from pdtransfer.proxy.fleet.patience import Patience, is_only_busy
from pdtransfer.proxy.fleet.roster import Roster
from pdtransfer.proxy.fleet.watchdog import Watchdog, ping
from pdtransfer.proxy.http import descriptors
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.runtime.network.proxy_link import ProxyLink

logger = logging.getLogger(__name__)

CHECK_TIMEOUT_S = 5.0
_SILENT_CHECKS = 3  # A busy engine misses one now and then.
DESCRIBE_S = 60.0  # It may be the engine's first request.
_ALIVE_S = 1.0
_UNANSWERED = (aiohttp.ClientError, OSError, asyncio.TimeoutError)


class Monitor:
    """Checks an engine's /health at intervals, and asks who it is whenever that is in doubt."""

    def __init__(
        self,
        engine: Engine,
        *,
        roster: Roster,
        options: ProxyOptions,
        session: aiohttp.ClientSession,
        link: ProxyLink,
        on_asked: Callable[[Engine], None],
        on_changed: Callable[[Engine], None],
        on_adapters: Callable[[Engine], None],
        on_data_parallel: Callable[[Engine, int], Awaitable[None]],
    ) -> None:
        """Start to check the engine.

        `on_asked` follows each time that the engine was asked who it is, whatever came of it.
        `on_changed` says that it went down or restarted, so that what was learned of it is void.
        `on_adapters` follows each reading of its adapters that is surely of the same run.
        `on_data_parallel` says that its server has so many ranks.
        """
        self._engine = engine
        self._roster = roster
        self._options = options
        self._session = session
        self._on_asked = on_asked
        self._on_changed = on_changed
        self._on_adapters = on_adapters
        self._link = link
        self._on_data_parallel = on_data_parallel
        self._patience = Patience(session, link)
        self._watchdog = Watchdog(
            engine,
            link,
            probe=self._describe,
            # A decoder that is paused or asleep keeps its requests, since they cannot be redone.
            may_idle=lambda: engine.is_decoder,
            warn=self._warn,
        )
        # The description may be out of date.
        self._is_stale = True
        # The engine might run LMCache, so only its /v1/models was read.
        self._has_only_card = False
        # The engine may have routes that tell of a pause.
        self._tells_pauses = True
        # One reading of the adapters runs at a time, so that no older one overwrites a newer.
        self._reading = asyncio.Lock()
        # So many health checks in a row have timed out.
        self._silences = 0
        self._last_logged = ""
        self._has_left = False
        # These await the end of a probe.
        self._complaints: list[Complaint] = []
        self._checking: asyncio.Task[None] | None = None
        self._asking: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        self._running = asyncio.create_task(self._check_forever())

    def stop(self) -> list[asyncio.Task[None]]:
        """Cancel the monitor's tasks, and return them for a caller that awaits their end."""
        tasks = (self._running, self._checking, self._asking, self._watching)
        started = [task for task in tasks if task is not None]
        for task in started:
            task.cancel()
        return started

    def leave(self) -> None:
        """Stop asking, but watch on for the sake of the calls that an unlisted engine still has."""
        self._has_left = True
        if self._asking is not None:
            self._asking.cancel()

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
        if not engine.is_healthy or self._has_left:
            return
        if self._is_stale or self.may_learn_more or engine.breaker.wants_probe(monotonic()):
            self.ask()

    @property
    def may_learn_more(self) -> bool:
        return self._has_only_card and self._roster.may_describe(self._engine)

    async def try_key(self, authorization: str) -> bool:
        """Try a client's key on a locked engine. Return whether that is open now.

        The key is first tried by itself, so that wrong keys keep no right one waiting.
        """
        engine = self._engine
        headers = engine.own_headers | {"Authorization": authorization}
        with contextlib.suppress(EngineFailed, Refused):
            await engine.call(read_card(self._session, engine.address, headers), CHECK_TIMEOUT_S)
            if self._asking is not None:
                await asyncio.wait([self._asking])
            if engine.is_locked and not self._has_left:
                await asyncio.wait([self.ask(authorization)])
        return not engine.is_locked

    def doubt(self) -> None:
        """Ask again at the next check: the engine may have restarted unseen, on other ports."""
        self._is_stale = True

    def investigate(self, complaint: Complaint) -> None:
        """Probe the engine now. The complaint is upheld if the probe fails too."""
        self._complaints.append(complaint)
        self.ask()

    async def settle(self) -> None:
        """Check now, and wait for the check and for any question that it leads to."""
        await asyncio.wait([self.check()])
        if self._asking is not None:
            await asyncio.wait([self._asking])

    async def read_adapters(self) -> None:
        """Read /v1/models again. A lost adapter or a new name may be the sign of a restart."""
        engine = self._engine
        with contextlib.suppress(Refused, *_UNANSWERED):
            async with self._reading:
                reading = read_card(self._session, engine.address, engine.own_headers)
                card = await asyncio.wait_for(reading, CHECK_TIMEOUT_S)
            if not card.names:
                return
            if card.names != engine.description.names or engine.adapters - card.adapters:
                self.doubt()
            if not engine.description.names:  # Its first answer may wait in a long queue.
                engine.description = replace(engine.description, model=card.model, names=card.names)
            engine.adapters = card.adapters
            if not (self._is_stale or self._has_left):
                self._on_adapters(engine)

    async def is_stopping(self) -> bool:
        """Tell why an engine has aborted a request. One that stops passes /health for a while."""
        try:
            await self._engine.call(self._describe(), _ALIVE_S)
        except Refused as refusal:
            return refusal.status == 500
        except EngineFailed as failure:
            return failure.cause != "timeout" or not all(await ping(self._engine, self._link))
        return False

    # ---- Whether the engine is up

    async def _check_forever(self) -> None:
        while True:
            await asyncio.wait([self.check()])
            await asyncio.sleep(self._options.health_interval)

    async def _check(self) -> None:
        engine = self._engine
        try:
            problem = await self._health_problem()
        except asyncio.TimeoutError:
            self._silences += 1
            if self._silences >= _SILENT_CHECKS:
                self._take_down("it is silent", abort_everything=True)
            return
        self._silences = 0
        if problem == descriptors.ADVICE:
            self._warn("not checked", problem)
            return
        if problem:
            self._take_down(problem, abort_everything=False)
            return
        if not engine.facing_host:
            host = self._options.proxy_host
            engine.facing_host = await facing_host(engine.address) if host in WILDCARDS else host
        engine.is_healthy = True
        if engine.is_introduced and not engine.is_locked:
            await self.read_adapters()
            await self._read_pause()
        self.ask_if_due()

    async def _read_pause(self) -> None:
        engine = self._engine
        if engine.runs_connector or not self._tells_pauses:
            return
        with contextlib.suppress(*_UNANSWERED):
            reading = is_paused(self._session, engine.address, engine.own_headers)
            state = await asyncio.wait_for(reading, CHECK_TIMEOUT_S)
            engine.is_paused = bool(state)
            self._tells_pauses = state is not None

    async def _health_problem(self) -> str | None:
        """Return why /health fails, or None if it passes. A timeout is raised."""
        timeout = aiohttp.ClientTimeout(total=CHECK_TIMEOUT_S)
        try:
            async with self._session.get(f"{self._engine.url}/health", timeout=timeout) as response:
                await response.read()
        except asyncio.TimeoutError:  # It can be one of the errors below too.
            raise
        except (aiohttp.ClientError, OSError) as error:
            if descriptors.explain(error):
                return descriptors.ADVICE
            return str(error) or type(error).__name__
        return None if response.status == 200 else f"/health answers {response.status}"

    def _take_down(self, problem: str, *, abort_everything: bool) -> None:
        engine = self._engine
        self._warn("down", problem)
        engine.is_healthy = False
        engine.is_introduced = False
        self._is_stale = True
        engine.abort("unhealthy", "it failed its health checks", everything=abort_everything)
        self._on_changed(engine)

    # ---- Who the engine is

    async def _ask(self, authorization: str | None) -> None:
        """Ask the engine who it is. That is also the probe for an open breaker, or a complaint."""
        # The question keeps its place in a long queue, but the engine is not left unused for that.
        overdue = asyncio.get_running_loop().call_later(DESCRIBE_S, self._put_to_use)
        try:
            await self._patience.call(self._engine, self._introduce(authorization), DESCRIBE_S)
        except (EngineFailed, Refused) as failure:
            self._probe_failed(failure)
        else:
            self._probe_passed()
        finally:
            overdue.cancel()
        self._complaints.clear()
        self._put_to_use()

    def _put_to_use(self) -> None:
        self._engine.is_introduced = self._engine.is_healthy
        self._on_asked(self._engine)

    def _probe_passed(self) -> None:
        engine = self._engine
        engine.is_frozen = False
        if engine.breaker.wants_probe(monotonic()):
            engine.breaker.probe_passed()
            logger.info("%s is given requests again", engine.name)

    def _probe_failed(self, failure: EngineFailed | Refused) -> None:
        breaker = self._engine.breaker
        is_late = isinstance(failure, EngineFailed) and failure.cause == "timeout"
        if not (is_late or is_only_busy(failure)):
            for complaint in self._complaints:
                complaint.uphold()
        if not breaker.is_open:
            self._warn("up, but has not told its ports", str(failure))
        if breaker.wants_probe(monotonic()) and not is_only_busy(failure):
            breaker.postpone(monotonic())

    async def _introduce(self, authorization: str | None) -> None:
        engine = self._engine
        self._has_only_card = not self._roster.may_describe(engine)
        try:
            description = await self._describe(authorization)
        except Refused as refusal:
            if refusal.status >= 500 or refusal.status == 429:
                raise
            self._note_refusal(refusal)
            return
        engine.authorization = authorization or engine.authorization
        engine.is_locked = False
        is_known_later_rank = bool(engine.dp_rank) and engine.is_introduced
        if description.is_data_parallel and not is_known_later_rank:
            if not engine.dp_rank:  # The first rank finds the others.
                engine.dp_rank = 0
                count = await count_dp_ranks(self._session, engine.address, engine.own_headers)
                await self._on_data_parallel(engine, count)
            # Any rank may have answered a request that named none.
            description = await self._describe()
        self._is_stale = False
        if description != engine.description or not engine.is_introduced:
            self._adopt(description)
        self._on_adapters(engine)

    async def _describe(self, authorization: str | None = None) -> Description:
        engine = self._engine
        headers = engine.own_headers
        if authorization:
            headers["Authorization"] = authorization
        if self._has_only_card:
            return await read_card(self._session, engine.address, headers)
        return await describe(self._session, engine.address, headers)

    def _note_refusal(self, refusal: Refused) -> None:
        self._engine.is_locked = refusal.needs_key
        # A locked engine waits for a key. Any other refusal may pass, so the engine is asked again.
        self._is_stale = not refusal.needs_key
        if refusal.needs_key:
            self._warn("up, but needs an API key", "set OPENAI_API_KEY")
        else:
            self._warn("up, but has not told its ports", str(refusal))

    def _adopt(self, description: Description) -> None:
        """Take the description of an engine that is new, or has restarted."""
        engine = self._engine
        engine.description = description
        engine.adapters = description.adapters
        engine.is_paused = False
        self._tells_pauses = True
        self._on_changed(engine)
        if self._watching is not None:
            self._watching.cancel()
            self._watching = None
        if description.ping_ports:
            self._watching = asyncio.create_task(self._watchdog.watch())
        self._log_who()

    # ---- The log

    def _log_who(self) -> None:
        engine = self._engine
        if engine.runs_connector:
            self._log(logging.INFO, "up", f"role {engine.description.role}, for the streamed flow")
        elif engine.ranks:
            self._log(logging.INFO, "up", "for the staged flow")
        elif self._has_only_card:
            self._log(logging.INFO, "up", "healthy")
        else:
            self._warn(
                "up, but not running pdtransfer's connector",
                "if it is an LMCache decoder, add ?config=FILE to its URL, or it will get no KV",
            )

    def _warn(self, state: str, detail: str) -> None:
        self._log(logging.WARNING, state, detail)

    def _log(self, level: int, state: str, detail: str) -> None:
        """Log the engine's state if it has changed. Another reason for being down is no change."""
        news = state if state == "down" else state + detail
        if news != self._last_logged:
            self._last_logged = news
            logger.log(level, "%s is %s: %s", self._engine.name, state, detail)
