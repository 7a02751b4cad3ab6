"""Keeps the roster of engines up to date, with a monitor for each."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from time import monotonic

import aiohttp

from pdtransfer.proxy.fleet.address import EngineUrl
from pdtransfer.proxy.fleet.canary import Canary
from pdtransfer.proxy.fleet.chooser import Chooser
from pdtransfer.proxy.fleet.discovery import Discovery, Sides
from pdtransfer.proxy.fleet.engine import Complaint, Engine
from pdtransfer.proxy.fleet.monitor import Monitor
from pdtransfer.proxy.fleet.pairing import Pairing
from pdtransfer.proxy.fleet.reports import Reports
from pdtransfer.proxy.fleet.roster import Roster
from pdtransfer.proxy.metrics import Metrics
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.runtime.network.proxy_link import ProxyLink

logger = logging.getLogger(__name__)

_SETTLE_S = 5.0


class Fleet:
    def __init__(
        self,
        *,
        options: ProxyOptions,
        discovery: Discovery,
        session: aiohttp.ClientSession,
        link: ProxyLink,
        reports: Reports,
        metrics: Metrics,
        can_pair: Callable[[Engine, Engine], bool],
    ) -> None:
        """`can_pair` tells whether a prefiller and a decoder have a flow in common."""
        self._options = options
        self._discovery = discovery
        self._session = session
        self._link = link
        self.roster = Roster()
        self.pairing = Pairing(
            roster=self.roster,
            canary=Canary(session, link, reports, options.canary_tolerance),
            metrics=metrics,
            can_pair=can_pair,
            doubt=self.doubt,
        )
        self.chooser = Chooser(self.roster, self.pairing)
        # These hear of each engine that has left, gone down or restarted.
        self.on_changed: list[Callable[[Engine], None]] = []
        self._monitors: dict[Engine, Monitor] = {}
        self._listed = Sides(prefillers=[], decoders=[])
        # The server at each of these URLs has so many data-parallel ranks.
        self._dp_sizes: dict[str, int] = {}
        self._misplaced: list[str] = []
        self._refreshing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once the engines that are already up can be used."""
        await self.refresh()
        for side in (self.roster.decoders, self.roster.prefillers):
            await self.settle(side)
        await self.await_canaries()
        self._refreshing = asyncio.create_task(self._refresh_forever())

    async def close(self) -> None:
        tasks = list(self.pairing.running.values())
        if self._refreshing is not None:
            tasks.append(self._refreshing)
        for task in tasks:
            task.cancel()
        for monitor in self._monitors.values():
            tasks += monitor.stop()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def refresh(self) -> None:
        """Read the list of engines again."""
        self._listed = await self._discovery.engines()
        self._arrange()

    async def settle(self, engines: Iterable[Engine]) -> None:
        """Check these engines now, and wait a short while for the verdict."""
        monitors = [self._monitors[engine] for engine in engines if engine in self._monitors]
        if not monitors:
            return
        waits = [asyncio.create_task(monitor.settle()) for monitor in monitors]
        try:
            await asyncio.wait(waits, timeout=_SETTLE_S)
        finally:
            for wait in waits:
                wait.cancel()

    async def await_canaries(self) -> None:
        """Wait a short while for the canaries that are running, and for those that follow them."""
        deadline = monotonic() + _SETTLE_S
        while self.pairing.running and monotonic() < deadline:
            await asyncio.wait(list(self.pairing.running.values()), timeout=deadline - monotonic())

    async def unlock(self, authorization: str) -> None:
        """Try a client's key on the engines that would not tell their ports without one."""
        for side in (self.roster.decoders, self.roster.prefillers):
            locked = [engine for engine in side if engine.is_healthy and engine.is_locked]
            if not locked:
                continue
            asks = [self._monitors[engine].ask(authorization) for engine in locked]
            await asyncio.wait(asks, timeout=_SETTLE_S)
            await self.settle(self.roster.prefillers)
            if not all(engine.is_locked for engine in locked):
                await self.await_canaries()

    # ---- What requests say of an engine. It may have left by then, and so have no monitor.

    def doubt(self, engine: Engine) -> None:
        """Have the engine asked again who it is, at its next health check."""
        if monitor := self._monitors.get(engine):
            monitor.doubt()

    def suspect(self, engine: Engine) -> None:
        """Check the engine at once, since a call to it broke."""
        if monitor := self._monitors.get(engine):
            monitor.doubt()
            monitor.check()

    def complain(self, engine: Engine, status_or_cause: int | str) -> Complaint:
        """Note that a client's request has failed at the engine, and have that probed."""
        complaint = Complaint(engine, f"requests fail there ({status_or_cause})")
        if monitor := self._monitors.get(engine):
            monitor.investigate(complaint)
        return complaint

    # ---- What /health says

    def health(self) -> dict[str, object]:
        decoders = self.chooser.usable_decoders()
        prefillers = [engine for engine in self.roster.prefillers if engine.is_ready]
        if decoders:  # Then a prefiller counts only once it may send to one of them.
            prefillers = [
                prefiller
                for prefiller in prefillers
                if any(self.pairing.allows(prefiller, decoder) for decoder in decoders)
            ]
        health: dict[str, object] = {"prefillers": len(prefillers), "decoders": len(decoders)}
        if problems := self._problems():
            health["problems"] = problems
        return health

    def _problems(self) -> list[str]:
        problems = list(self._misplaced)
        for engine in self.roster.engines.values():
            if engine.breaker.is_open:
                problems.append(f"{engine.name}: {engine.breaker.reason}")
        for pair, breaker in self.pairing.open_breakers().items():
            problems.append(f"{pair.prefiller.name} to {pair.decoder.name}: {breaker.reason}")
        return problems

    # ---- Who is there

    async def _refresh_forever(self) -> None:
        while True:
            await asyncio.sleep(self._options.health_interval)
            await self.refresh()

    def _arrange(self) -> None:
        """Make the roster match the addresses that are listed."""
        engines = self.roster.engines
        prefillers = self._dp_ranks_at(self._listed.prefillers)
        decoders = self._dp_ranks_at(self._listed.decoders)
        wanted = prefillers | decoders
        self._dp_sizes = {url: size for url, size in self._dp_sizes.items() if url in wanted}
        for key in engines.keys() - wanted.keys():
            engine = engines.pop(key)
            self._monitors.pop(engine).stop()
            self._forget(engine)
        for key, (address, dp_rank) in wanted.items():
            if key in engines:
                engines[key].address = address
            else:
                engines[key] = self._enlist(address, dp_rank)
        self.roster.prefillers = [engines[key] for key in prefillers]
        self.roster.decoders = [engines[key] for key in decoders]
        self._review()

    def _dp_ranks_at(self, addresses: list[EngineUrl]) -> dict[str, tuple[EngineUrl, int | None]]:
        """Return the address and the rank of each engine at these addresses, by its key.

        A server's first engine has no rank here. Its monitor finds out whether it is rank 0.
        """
        found: dict[str, tuple[EngineUrl, int | None]] = {}
        for address in addresses:
            found[address.url] = (address, None)
            for rank in range(1, self._dp_sizes.get(address.url, 1)):
                found[f"{address.url}#{rank}"] = (address, rank)
        return found

    def _enlist(self, address: EngineUrl, dp_rank: int | None) -> Engine:
        engine = Engine(address, dp_rank=dp_rank, api_key=self._options.api_key)
        self._monitors[engine] = Monitor(
            engine,
            roster=self.roster,
            options=self._options,
            session=self._session,
            link=self._link,
            on_asked=self._on_asked,
            on_changed=self._forget,
            on_data_parallel=self._add_dp_ranks,
        )
        return engine

    async def _add_dp_ranks(self, first: Engine, count: int) -> None:
        """Add the other engines of a server that has turned out to have `count` ranks."""
        self._dp_sizes[first.url] = count
        self._arrange()
        others = [
            engine
            for engine in self.roster.engines.values()
            if engine.url == first.url and engine is not first
        ]
        for engine in others:
            engine.authorization = first.authorization
        await self.settle(others)

    def _on_asked(self, engine: Engine) -> None:
        if engine.runs_connector and engine in self.roster.decoders:
            # The prefillers may now be asked who they are.
            for prefiller in self.roster.prefillers:
                if prefiller is not engine:
                    self._monitors[prefiller].ask_if_due()
        self._review()

    def _forget(self, engine: Engine) -> None:
        for listener in self.on_changed:
            listener(engine)
        self.pairing.forget(engine)

    def _review(self) -> None:
        """Start the canaries that are due, and log the engines that are newly on the wrong side."""
        self.pairing.review()
        misplaced = self.roster.misplaced()
        for problem in misplaced:
            if problem not in self._misplaced:
                logger.error("%s", problem)
        self._misplaced = misplaced
