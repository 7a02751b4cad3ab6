"""The engines of both sides, and the choice among them."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable, Sequence

import aiohttp

from pdtransfer.proxy.discovery import Discovery
from pdtransfer.proxy.engine import Engine
from pdtransfer.proxy.monitor import Monitor
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.routing import POLICIES, Assignment

_SETTLE_S = 5.0
# A decoder's load is its batch, cached or not. Affinity may choose only among the least busy.
_DECODER_SLACK = 1.25


class Fleet:
    def __init__(
        self, options: ProxyOptions, discovery: Discovery, session: aiohttp.ClientSession
    ) -> None:
        self._options = options
        self._discovery = discovery
        self._session = session
        self.prefillers: list[Engine] = []
        self.decoders: list[Engine] = []
        self.engines: dict[str, Engine] = {}
        self._monitors: dict[Engine, Monitor] = {}
        self._prefill_policy = POLICIES[options.routing]()
        self._decode_policy = POLICIES[options.routing]()
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once the engines that are already up can be used."""
        await self.refresh()
        for side in (self.decoders, self.prefillers):
            await self.settle(side)
        self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        tasks = [task for monitor in self._monitors.values() for task in monitor.stop()]
        if self._watcher:
            self._watcher.cancel()
            tasks.append(self._watcher)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._options.health_interval)
            await self.refresh()

    async def refresh(self) -> None:
        prefillers, decoders = await self._discovery.engines()
        wanted = {address.url: address for address in prefillers + decoders}
        for url in self.engines.keys() - wanted.keys():
            engine = self.engines.pop(url)
            self._monitors.pop(engine).stop()
            self._forget(engine)
        for url, address in wanted.items():
            if url not in self.engines:
                engine = self.engines[url] = Engine(address)
                self._monitors[engine] = Monitor(
                    engine, self._session, self._options, self._may_ask, self._forget, self._met
                )
            self.engines[url].address = address
        self.prefillers = list(dict.fromkeys(self.engines[a.url] for a in prefillers))
        self.decoders = list(dict.fromkeys(self.engines[a.url] for a in decoders))

    def _may_ask(self, engine: Engine) -> bool:
        # An LMCache prefiller expects a disagg_spec in every request, so it is left alone.
        return engine in self.decoders or any(decoder.role for decoder in self.decoders)

    def _met(self, engine: Engine) -> None:
        if engine.role and engine in self.decoders:
            for prefiller in self.prefillers:
                if prefiller is not engine:
                    self._monitors[prefiller].ask_if_stale()

    def _forget(self, engine: Engine) -> None:
        self._prefill_policy.forget(engine)
        self._decode_policy.forget(engine)

    async def settle(self, engines: Iterable[Engine]) -> None:
        """Check these engines now, and wait a short while for the verdict."""
        monitors = [self._monitors[engine] for engine in engines if engine in self._monitors]
        waits = [asyncio.create_task(monitor.settle()) for monitor in monitors]
        try:
            if waits:
                await asyncio.wait(waits, timeout=_SETTLE_S)
        finally:
            for wait in waits:
                wait.cancel()

    async def unlock(self, authorization: str) -> None:
        """Try a client's key on the engines that would not tell their ports without one."""
        for side in (self.decoders, self.prefillers):
            locked = [engine for engine in side if engine.healthy and engine.locked]
            if locked:
                asks = [self._monitors[engine].ask(authorization) for engine in locked]
                await asyncio.wait(asks, timeout=_SETTLE_S)
                await self.settle(self.prefillers)

    def suspect(self, engine: Engine) -> None:
        """A call to it broke: do not wait for the next health check."""
        if monitor := self._monitors.get(engine):
            monitor.doubt()
            monitor.check()

    def doubt(self, engine: Engine) -> None:
        if monitor := self._monitors.get(engine):
            monitor.doubt()

    def pick_decoder(
        self, blocks: Sequence[int], tried: Collection[Engine]
    ) -> Assignment[Engine] | None:
        ready = [engine for engine in self.decoders if engine.ready and engine not in tried]
        if not ready:
            return None
        if self._options.routing == "cache-aware":
            most = _DECODER_SLACK * min(engine.requests for engine in ready)
            ready = [engine for engine in ready if engine.requests <= most]
        return self._decode_policy.assign(ready, blocks)

    def pick_prefiller(
        self, blocks: Sequence[int], decoder: Engine, tried: Collection[Engine]
    ) -> Assignment[Engine] | None:
        # Our connector and LMCache name chunks differently, so the two never pair.
        roles = ("sender", "both") if decoder.role else (None,)
        ready = [
            engine
            for engine in self.prefillers
            if engine.ready and engine.role in roles
            if engine is not decoder and engine not in tried
        ]
        return self._prefill_policy.assign(ready, blocks) if ready and decoder.ranks else None
