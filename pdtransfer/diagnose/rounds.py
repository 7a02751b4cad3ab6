"""Examines several engines and cache servers, and goes on past each that has a fault."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Sequence

from pdtransfer.cache.client.index import CacheIndex
from pdtransfer.config import PDConfig
from pdtransfer.diagnose.doctor import Diagnosis, Doctor
from pdtransfer.diagnose.engines import meet, summary
from pdtransfer.errors import PDError
from pdtransfer.proxy.fleet.address import EngineUrl
from pdtransfer.proxy.fleet.discovery import resolve
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.fleet.pairing import orphans_of
from pdtransfer.proxy.http.client import open_session

_DNS_S = 5.0


class Rounds:
    def __init__(
        self,
        say: Callable[[str], None],
        *,
        secret: str | None,
        api_key: str | None,
        trusted_network: bool,
    ) -> None:
        self._say = say
        self._secret = secret
        self._api_key = api_key
        self._trusted_network = trusted_network
        self.problems: list[str] = []

    async def examine_engines(self, prefillers: Sequence[str], decoders: Sequence[str]) -> None:
        """Try each pair that a proxy would use. They take turns, so that each can be timed."""
        senders, receivers = await self._engines_at(prefillers), await self._engines_at(decoders)
        if len(senders) == len(receivers) == 1:
            await self._examine_pair(senders[0], receivers[0], label="")
            return
        senders, receivers = await asyncio.gather(
            self._sound(senders, "prefiller"), self._sound(receivers, "decoder")
        )
        orphans = orphans_of(senders, receivers)
        paired = set()
        for prefiller, decoder in itertools.product(senders, receivers):
            is_same_kind = prefiller.description.is_same_kind(decoder.description)
            if prefiller.url != decoder.url and (is_same_kind or orphans >= {prefiller, decoder}):
                label = f"{prefiller.name} to {decoder.name}: "
                self._say(f"\n{label.rstrip()}")
                await self._examine_pair(prefiller, decoder, label=label)
                paired |= {prefiller, decoder}
        for engine in [each for each in senders + receivers if each not in paired]:
            self._say(f"{engine.name}: {summary(engine.description)}")
            if prefillers and decoders:
                self.problems.append(
                    f"{engine.name} has no sound partner with its model, weights and settings."
                )

    def examine_cache(self, address: str) -> None:
        config = PDConfig(pd_secret=self._secret, pd_trusted_network=self._trusted_network)
        who = f"the cache server {address}"
        try:
            with contextlib.closing(CacheIndex(config, address)) as index:
                stats = index.stats().result()
        except PDError as error:
            self.problems.append(f"{who} fails: {error}")
            return
        self._say(
            f"cache {address}: {stats.ram.chunks:,} chunks in RAM, {stats.disk.chunks:,} on disk"
        )
        if stats.remote and not stats.remote_up:
            self.problems.append(f"{who} cannot reach its remote store. Its log says why.")
        if errors := stats.ram.errors + stats.disk.errors:
            self._say(f"cache {address}: {errors:,} errors since its start. Its log has them.")

    async def _engines_at(self, urls: Sequence[str]) -> list[Engine]:
        addresses = []
        for address in map(EngineUrl.parse, dict.fromkeys(urls)):
            if not address.dns:
                addresses.append(address)
                continue
            try:
                hosts = await asyncio.wait_for(resolve(address.host), _DNS_S)
            except (OSError, UnicodeError, asyncio.TimeoutError):
                self.problems.append(f"{address.host} does not resolve.")
            else:
                addresses += map(address.at, hosts)
        return [Engine(address, api_key=self._api_key) for address in addresses]

    async def _sound(self, engines: list[Engine], side: str) -> list[Engine]:
        async with open_session() as session:
            findings = await asyncio.gather(*(meet(session, each, side) for each in engines))
        self.problems += filter(None, findings)
        return [engine for engine, problem in zip(engines, findings, strict=True) if not problem]

    async def _examine_pair(self, prefiller: Engine, decoder: Engine, *, label: str) -> None:
        doctor = Doctor(
            prefiller.url, decoder.url, self._secret, self._api_key, self._trusted_network
        )
        try:
            await doctor.examine(self._say)
        except Diagnosis as diagnosis:
            self.problems.append(f"{label}{diagnosis}")
