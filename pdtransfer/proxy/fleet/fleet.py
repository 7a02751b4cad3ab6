"""Keeps the roster of engines up to date, with a monitor for each."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, NamedTuple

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
# One review serves all the changes of so long a time, as a large fleet has many at once.
_REVIEW_S = 0.02
# A client's key is tried on locked engines at this interval, and only so many keys at once.
KEY_INTERVAL_S = 5.0
_MOST_KEYS_AT_ONCE = 16
_REMEMBERED_KEYS = 4096


class _KeyTrial(NamedTuple):
    task: asyncio.Task[None]
    began: float
    # A request waits for the trial until this time, which does not move when it is repeated.
    awaited_until: float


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
            on_canary_end=self._review_soon,
        )
        self.chooser = Chooser(self.roster, self.pairing)
        # These hear of each engine that has left, gone down or restarted.
        self.on_changed: list[Callable[[Engine], None]] = []
        # These hear of each reading of an engine's adapters.
        self.on_adapters: list[Callable[[Engine], None]] = []
        self._monitors: dict[Engine, Monitor] = {}
        # These watch the engines that have left the list, until their last call has ended.
        self._leaving: dict[Engine, Monitor] = {}
        self._listed = Sides(prefillers=[], decoders=[])
        # The server at each of these URLs has so many data-parallel ranks.
        self._dp_sizes: dict[str, int] = {}
        self._misplaced: list[str] = []
        self._refreshing: asyncio.Task[None] | None = None
        self._due_review: asyncio.TimerHandle | None = None
        # These are by a hash of their key, the oldest first.
        self._key_trials: dict[int, _KeyTrial] = {}
        self._trying_keys: set[asyncio.Task[None]] = set()
        # Each of these tries one key on one engine, and may outlast its trial.
        self._opening: set[asyncio.Task[bool]] = set()

    async def start(self) -> None:
        """Return once the engines that are already up can be used."""
        await self.refresh()
        for side in (self.roster.decoders, self.roster.prefillers):
            await self.settle(side)
        await self.await_canaries()
        self._refreshing = asyncio.create_task(self._refresh_forever())

    async def close(self) -> None:
        if self._due_review is not None:
            self._due_review.cancel()
        tasks: list[asyncio.Task[Any]] = [*self._trying_keys, *self._opening]
        tasks += self.pairing.running.values()
        if self._refreshing is not None:
            tasks.append(self._refreshing)
        for task in tasks:
            task.cancel()
        for monitor in (self._monitors | self._leaving).values():
            tasks += monitor.stop()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def refresh(self) -> None:
        """Read the list of engines again."""
        self._listed = await self._discovery.engines()
        for engine in [engine for engine in self._leaving if not engine.is_in_use]:
            self._leaving.pop(engine).stop()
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
        self._review()
        while self.pairing.running and monotonic() < deadline:
            await asyncio.wait(list(self.pairing.running.values()), timeout=deadline - monotonic())
            self._review()

    # ---- Engines that would not tell their ports without an API key

    async def unlock(self, authorization: str) -> None:
        """Have a client's key tried on them. Wait a short while, only if a side has no other."""
        if not any(map(_wants_key, self.roster.engines.values())):
            return
        trial = self._key_trial(authorization)
        if trial is None or monotonic() >= trial.awaited_until:
            return
        if any(map(_is_locked_out, (self.roster.decoders, self.roster.prefillers))):
            await asyncio.wait([trial.task], timeout=trial.awaited_until - monotonic())

    def _key_trial(self, authorization: str) -> _KeyTrial | None:
        """Return the key's latest trial, which is begun if one is due and there is room for it."""
        now = monotonic()
        last = self._key_trials.get(hash(authorization))
        is_due = last is None or (last.task.done() and now >= last.began + KEY_INTERVAL_S)
        if not is_due or len(self._trying_keys) >= _MOST_KEYS_AT_ONCE:
            return last
        task = asyncio.create_task(self._try_key(authorization))
        self._trying_keys.add(task)
        task.add_done_callback(self._trying_keys.discard)
        awaited_until = last.awaited_until if last else now + _SETTLE_S
        trial = _KeyTrial(task=task, began=now, awaited_until=awaited_until)
        self._key_trials[hash(authorization)] = trial
        if len(self._key_trials) > _REMEMBERED_KEYS:
            del self._key_trials[next(iter(self._key_trials))]
        return trial

    async def _try_key(self, authorization: str) -> None:
        """Try the key on each locked engine, and end once it has opened one of each side."""
        has_opened = False
        for is_decoder in (True, False):
            tries = [
                asyncio.create_task(monitor.try_key(authorization))
                for engine, monitor in self._monitors.items()
                if engine.is_decoder == is_decoder and _wants_key(engine)
            ]
            self._opening.update(tries)
            for each in tries:
                each.add_done_callback(self._opening.discard)
            for result in asyncio.as_completed(tries):
                if await result:
                    has_opened = True
                    break
        if has_opened:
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

    async def read_adapters(self, engines: Iterable[Engine]) -> None:
        monitors = [self._monitors[engine] for engine in engines if engine in self._monitors]
        await asyncio.gather(*(monitor.read_adapters() for monitor in monitors))

    async def is_stopping(self, engine: Engine) -> bool:
        """Tell an engine that has aborted a request as it stops from one that was told to."""
        monitor = self._monitors.get(engine) or self._leaving.get(engine)
        return monitor is None or await monitor.is_stopping()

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
            prefillers = self.pairing.senders(prefillers, decoders)
        health: dict[str, object] = {"prefillers": len(prefillers), "decoders": len(decoders)}
        if problems := self._problems():
            health["problems"] = problems
        return health

    def _problems(self) -> list[str]:
        problems = list(self._misplaced)
        served = {name for each in self.roster.decoders if each.is_up for name in each.models}
        listed = {name for each in self.roster.decoders for name in each.models}
        if served:  # Otherwise the status says it all.
            problems += [f"no decoder of {name} is up" for name in sorted(listed - served)]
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
            self._leaving[engine] = self._monitors.pop(engine)
            self._leaving[engine].leave()
            self._forget(engine)
        for key, (address, dp_rank) in wanted.items():
            if key in engines:
                engines[key].address = address
            else:
                engines[key] = self._enlist(address, dp_rank)
            engines[key].is_decoder = key in decoders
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
            on_adapters=self._tell_adapters,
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
        if engine.runs_connector and engine.is_decoder and not self.roster.has_connector:
            self.roster.has_connector = True
            for prefiller in self.roster.prefillers:  # They may now be asked who they are.
                if prefiller is not engine:
                    self._monitors[prefiller].ask_if_due()
        elif (monitor := self._monitors.get(engine)) and monitor.may_learn_more:
            asyncio.get_running_loop().call_soon(monitor.ask_if_due)  # Its last ask ends first.
        self._review_soon()

    def _forget(self, engine: Engine) -> None:
        for listener in self.on_changed:
            listener(engine)
        self.pairing.forget(engine)

    def _tell_adapters(self, engine: Engine) -> None:
        for listener in self.on_adapters:
            listener(engine)

    def _review_soon(self) -> None:
        if self._due_review is None:
            self._due_review = asyncio.get_running_loop().call_later(_REVIEW_S, self._review)

    def _review(self) -> None:
        """Start the canaries that are due, and log the engines that are newly on the wrong side."""
        if self._due_review is not None:
            self._due_review.cancel()
            self._due_review = None
        self.roster.has_connector = any(decoder.runs_connector for decoder in self.roster.decoders)
        self.pairing.review()
        logged = set(self._misplaced)
        misplaced = self.roster.misplaced()
        for problem in misplaced:
            if problem not in logged:
                logger.error("%s", problem)
        self._misplaced = misplaced


def _wants_key(engine: Engine) -> bool:
    return engine.is_locked and engine.is_healthy


def _is_locked_out(side: list[Engine]) -> bool:
    has_open_engine = any(engine.is_up and not engine.is_locked for engine in side)
    return not has_open_engine and any(map(_wants_key, side))
