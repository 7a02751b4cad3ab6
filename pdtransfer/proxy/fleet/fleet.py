"""The engines of both sides, and the choice among them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection, Iterable, Sequence
from time import monotonic

import aiohttp

from pdtransfer.proxy.fleet.address import EngineUrl
from pdtransfer.proxy.fleet.canary import Canary
from pdtransfer.proxy.fleet.discovery import Discovery, Sides
from pdtransfer.proxy.fleet.engine import Complaint, Engine
from pdtransfer.proxy.fleet.monitor import Monitor
from pdtransfer.proxy.fleet.pairing import Pairing
from pdtransfer.proxy.fleet.reports import Reports
from pdtransfer.proxy.metrics import Metrics
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.routing.policies import POLICIES, Assignment
from pdtransfer.runtime.network.proxy_link import ProxyLink

logger = logging.getLogger(__name__)

_SETTLE_S = 5.0
# A decoder's load is its batch, cached or not. Affinity may choose only among the least busy.
_DECODER_SLACK = 1.25


class Fleet:
    def __init__(
        self,
        options: ProxyOptions,
        discovery: Discovery,
        session: aiohttp.ClientSession,
        link: ProxyLink,
    ) -> None:
        self.options = options
        self._discovery = discovery
        self.session = session
        self.link = link
        self.reports = Reports()
        self.metrics = Metrics()
        canary = Canary(session, link, self.reports, options.canary_tolerance)
        self.pairing = Pairing(canary, self.metrics, self.doubt)
        self.prefillers: list[Engine] = []
        self.decoders: list[Engine] = []
        self.engines: dict[str, Engine] = {}  # by URL, with a suffix from data-parallel rank 1 on
        self._monitors: dict[Engine, Monitor] = {}
        self._listed: Sides = [], []
        self._dp_sizes: dict[str, int] = {}
        self._misplaced: list[str] = []
        self._prefill_policy = POLICIES[options.routing]()
        self._decode_policy = POLICIES[options.routing]()
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once the engines that are already up can be used."""
        await self.refresh()
        for side in (self.decoders, self.prefillers):
            await self.settle(side)
        await self.await_canaries()
        self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        tasks = [task for monitor in self._monitors.values() for task in monitor.stop()]
        for task in filter(None, (self._watcher, *self.pairing.running.values())):
            task.cancel()
            tasks.append(task)
        await asyncio.gather(*tasks, return_exceptions=True)

    # ---- who is there

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self.options.health_interval)
            await self.refresh()

    async def refresh(self) -> None:
        self._listed = await self._discovery.engines()
        self._arrange()

    async def expand(self, first: Engine, ranks: int) -> None:
        """A server has turned out to have so many data-parallel ranks."""
        self._dp_sizes[first.url] = ranks
        self._arrange()
        others = [x for x in self.engines.values() if x.url == first.url and x is not first]
        for engine in others:
            engine.authorization = first.authorization
        await self.settle(others)

    def _arrange(self) -> None:
        def ranks(addresses: list[EngineUrl]) -> dict[str, tuple[EngineUrl, int]]:
            return {
                f"{x.url}#{rank}" if rank else x.url: (x, rank)
                for x in addresses
                for rank in range(self._dp_sizes.get(x.url, 1))
            }

        prefillers, decoders = map(ranks, self._listed)
        wanted = prefillers | decoders
        self._dp_sizes = {url: size for url, size in self._dp_sizes.items() if url in wanted}
        for name in self.engines.keys() - wanted.keys():
            engine = self.engines.pop(name)
            self._monitors.pop(engine).stop()
            self.forget(engine)
        for name, (address, rank) in wanted.items():
            if name not in self.engines:
                engine = self.engines[name] = Engine(address, rank or None)
                key = self.options.api_key
                engine.authorization = f"Bearer {key}" if key else None
                self._monitors[engine] = Monitor(engine, self)
            self.engines[name].address = address
        self.prefillers = [self.engines[name] for name in prefillers]
        self.decoders = [self.engines[name] for name in decoders]
        self._review()

    def may_ask(self, engine: Engine) -> bool:
        # An LMCache prefiller expects a disagg_spec in every request, so it is left alone.
        return engine in self.decoders or any(decoder.role for decoder in self.decoders)

    def met(self, engine: Engine) -> None:
        if engine.role and engine in self.decoders:
            for prefiller in self.prefillers:
                if prefiller is not engine:
                    self._monitors[prefiller].ask_if_due()
        self._review()

    def forget(self, engine: Engine) -> None:
        self._prefill_policy.forget(engine)
        self._decode_policy.forget(engine)
        self.pairing.forget(engine)

    def _review(self) -> None:
        self.pairing.review(self.prefillers, self.decoders)
        misplaced = [
            *(wrong_role(x, "prefiller") for x in self.prefillers if x.is_up),
            *(wrong_role(x, "decoder") for x in self.decoders if x.is_up),
        ]
        for problem in misplaced:
            if problem and problem not in self._misplaced:
                logger.error("%s", problem)
        self._misplaced = list(filter(None, misplaced))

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

    async def await_canaries(self) -> None:
        deadline = monotonic() + _SETTLE_S
        while self.pairing.running and monotonic() < deadline:
            await asyncio.wait(list(self.pairing.running.values()), timeout=deadline - monotonic())

    async def unlock(self, authorization: str) -> None:
        """Try a client's key on the engines that would not tell their ports without one."""
        for side in (self.decoders, self.prefillers):
            locked = [engine for engine in side if engine.healthy and engine.locked]
            if locked:
                asks = [self._monitors[engine].ask(authorization) for engine in locked]
                await asyncio.wait(asks, timeout=_SETTLE_S)
                await self.settle(self.prefillers)
                if not all(engine.locked for engine in locked):
                    await self.await_canaries()

    # ---- how they fare

    def suspect(self, engine: Engine) -> None:
        """A call to it broke: do not wait for the next health check."""
        if monitor := self._monitors.get(engine):
            monitor.doubt()
            monitor.check()

    def doubt(self, engine: Engine) -> None:
        if monitor := self._monitors.get(engine):
            monitor.doubt()

    def complain(self, engine: Engine, how: int | str) -> Complaint:
        """A client's request has failed there, with this status or cause."""
        complaint = Complaint(engine, f"requests fail there ({how})")
        if monitor := self._monitors.get(engine):
            monitor.investigate(complaint)
        return complaint

    def uphold(self, complaint: Complaint) -> None:
        if not complaint.is_upheld:
            complaint.is_upheld = True
            self.failed(complaint.engine, complaint.reason)

    def failed(self, engine: Engine, reason: str, *, at_once: bool = False) -> None:
        """/health shows `reason` to anyone, so it must hold nothing of a client's request."""
        if engine.breaker.failed(reason, monotonic(), at_once=at_once):
            logger.error("%s is taken out until a probe passes: %s", engine.name, reason)

    def health(self) -> dict[str, object]:
        """A prefiller counts once it may send to a decoder."""
        decoders = self._usable_decoders()
        prefillers = [
            prefiller
            for prefiller in self.prefillers
            if prefiller.ready
            if not decoders or any(self.pairing.allows(prefiller, x) for x in decoders)
        ]
        broken = [
            f"{x.name}: {x.breaker.reason}" for x in self.engines.values() if x.breaker.reason
        ]
        for (prefiller, decoder), breaker in self.pairing.breakers.items():
            if breaker.reason:
                broken.append(f"{prefiller.name} to {decoder.name}: {breaker.reason}")
        counts: dict[str, object] = {"prefillers": len(prefillers), "decoders": len(decoders)}
        return counts | ({"problems": problems} if (problems := self._misplaced + broken) else {})

    # ---- the choice

    def pick_decoder(
        self, blocks: Sequence[int], tried: Collection[Engine], among: Collection[Engine] = ()
    ) -> Assignment[Engine] | None:
        ready = self._usable_decoders(tried, among)
        if not ready:
            return None
        if self.options.routing == "cache-aware":
            most = _DECODER_SLACK * min(engine.requests for engine in ready)
            ready = [engine for engine in ready if engine.requests <= most]
        return self._decode_policy.assign(ready, blocks)

    def pick_prefiller(
        self, blocks: Sequence[int], decoder: Engine, tried: Collection[Engine], needs: str | None
    ) -> Assignment[Engine] | None:
        ready = [
            engine
            for engine in self.prefillers
            if engine.ready and engine not in tried and self.pairing.allows(engine, decoder)
            if needs is None or needs in engine.description.features
        ]
        return self._prefill_policy.assign(ready, blocks) if ready else None

    def _usable_decoders(
        self, tried: Collection[Engine] = (), among: Collection[Engine] = ()
    ) -> list[Engine]:
        """If all have been failing they are used anyway, since nothing else could serve. One whose
        first canary is under way is used only if there is no other."""
        up = [x for x in among or self.decoders if x.is_up and x not in tried]
        ready = [x for x in up if x.ready] or up
        if self.pairing.running:
            return [x for x in ready if not self.pairing.is_on_trial(x)] or ready
        return ready


def wrong_role(engine: Engine, side: str) -> str | None:
    role, does, kv_role = {
        "prefiller": ("receiver", "only receives", "kv_producer"),
        "decoder": ("sender", "only sends", "kv_consumer"),
    }[side]
    if engine.role != role:
        return None
    return (
        f"{engine.name} is named as a {side}, but it {does} KV. Are --prefiller and --decoder "
        f"swapped? If not, start it with kv_role {kv_role}."
    )
