"""Gives an engine that starts the adapters that were loaded through this proxy."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

import aiohttp

from pdtransfer.errors import UsageError
from pdtransfer.proxy.fleet.breaker import Breaker
from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.fleet.fleet import Fleet
from pdtransfer.proxy.http.errors import excerpt

logger = logging.getLogger(__name__)

LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
MOST_ADAPTERS = 4096
MOST_BODY_BYTES = 1 << 14


class Load(NamedTuple):
    """A client's request to load an adapter."""

    name: str
    # The adapter is for the engines that serve this model, or with None for all.
    model: str | None
    body: bytes


@dataclass
class _Run:
    """One engine, from its start until it goes down."""

    # The engine has listed these adapters.
    seen: set[str] = field(default_factory=set)
    loading: asyncio.Task[None] | None = None
    # This spaces out the tries after a load has failed.
    breaker: Breaker = field(default_factory=Breaker)


class Adapters:
    def __init__(self, fleet: Fleet, session: aiohttp.ClientSession, timeout_s: float) -> None:
        self._fleet = fleet
        self._session = session
        self._timeout_s = timeout_s
        self._loads: dict[str, Load] = {}
        self._runs: dict[Engine, _Run] = {}

    def close(self) -> None:
        for engine in list(self._runs):
            self.on_changed(engine)

    def check(self, name: str, base_model: object, body: bytes) -> Load:
        """An engine takes any adapter of the right shape, so it must not get another model's."""
        if len(body) > MOST_BODY_BYTES:
            raise UsageError(f"a request to load an adapter may have {MOST_BODY_BYTES} bytes")
        if len(self._loads) >= MOST_ADAPTERS and name not in self._loads:
            raise UsageError(f"the proxy keeps {MOST_ADAPTERS} adapters; unload one first")
        kinds = {engine.description.names for engine in self._fleet.roster.decoders} - {frozenset()}
        names = sorted(frozenset().union(*kinds))
        if isinstance(base_model, str) and base_model in names:
            return Load(name=name, model=base_model, body=body)
        common = [each for each in names if all(each in kind for kind in kinds)]
        if base_model is None and (common or not names):
            return Load(name=name, model=min(common, default=None), body=body)
        raise UsageError(
            f"say which model the adapter is for: set base_model_name to one of {names}"
        )

    def remember(self, load: Load) -> None:
        self.forget(load.name)
        self._loads[load.name] = load

    def forget(self, name: str) -> None:
        self._loads.pop(name, None)
        for run in self._runs.values():
            run.seen.discard(name)

    def on_changed(self, engine: Engine) -> None:
        run = self._runs.pop(engine, None)
        if run and run.loading:
            run.loading.cancel()

    def review(self, engine: Engine) -> None:
        """Load what an engine lacks. What it has lost without a restart was unloaded on purpose."""
        if not self._loads or engine.dp_rank:  # A server's first rank stands for all of them.
            return
        run = self._runs.setdefault(engine, _Run())
        for name in run.seen - engine.models:
            self.forget(name)
        run.seen = self._loads.keys() & engine.models
        is_due = not run.breaker.is_open or run.breaker.wants_probe(monotonic())
        if is_due and self._lacking(engine) and (run.loading is None or run.loading.done()):
            run.loading = asyncio.create_task(self._restore(engine, run))

    def _lacking(self, engine: Engine) -> list[Load]:
        lacking = [load for load in self._loads.values() if not engine.lists(load.name)]
        return [
            load for load in lacking if engine.description.names and engine.may_serve(load.model)
        ]

    async def _restore(self, engine: Engine, run: _Run) -> None:
        # This holds off the next try, unless the adapters turn up in the engine's list.
        if not run.breaker.failed("it lacks adapters", monotonic(), at_once=True):
            run.breaker.postpone(monotonic())
        for load in self._lacking(engine):
            if self._loads.get(load.name) is load:
                await self._load(engine, load)
        await self._fleet.read_adapters([engine])
        if not self._lacking(engine):
            run.breaker = Breaker()

    async def _load(self, engine: Engine, load: Load) -> None:
        async def post() -> str | None:
            headers = engine.own_headers | {"Content-Type": "application/json"}
            async with self._session.post(
                engine.url + LOAD, data=load.body, headers=headers, allow_redirects=False
            ) as reply:
                return None if reply.ok else excerpt(await reply.read())

        try:
            problem = await engine.call_unwatched(post(), self._timeout_s)
        except EngineFailed as failure:
            problem = str(failure)
        if problem is None:
            logger.info("%s has loaded the adapter %r", engine.url, load.name)
        else:
            logger.warning("%s cannot load the adapter %r: %s", engine.url, load.name, problem)
