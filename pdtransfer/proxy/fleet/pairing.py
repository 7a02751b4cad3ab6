"""Which prefiller may send to which decoder.

Only engines of one family do. A canary that passes merges its two engines' families, so a fleet
needs about one canary for each engine, not one for each pair. Each pair also has a breaker.
"""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from pdtransfer.proxy.fleet.breaker import Breaker
from pdtransfer.proxy.fleet.canary import Canary, CanaryFailed
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.fleet.roster import Roster
from pdtransfer.proxy.metrics import Metrics

logger = logging.getLogger(__name__)

# A new pair gets no canary once each of its engines has failed so many.
_CANARIES_TO_FAIL = 3


class Pair(NamedTuple):
    prefiller: Engine
    decoder: Engine

    @property
    def names(self) -> tuple[str, str]:
        return self.prefiller.name, self.decoder.name


class _Family:
    """The engines that share one of these are joined by a chain of passed canaries."""


class Pairing:
    def __init__(
        self,
        *,
        roster: Roster,
        canary: Canary,
        metrics: Metrics,
        can_pair: Callable[[Engine, Engine], bool],
        doubt: Callable[[Engine], None],
    ) -> None:
        """`can_pair` tells whether a prefiller and a decoder have a flow in common.

        `doubt` has an engine asked again who it is.
        """
        self._roster = roster
        self._canary = canary
        self._metrics = metrics
        self._can_pair = can_pair
        self._doubt = doubt
        # These canaries are under way.
        self.running: dict[Pair, asyncio.Task[None]] = {}
        # A pair has a breaker from its first failure on.
        self._breakers: dict[Pair, Breaker] = {}
        self._families: dict[Engine, _Family] = {}
        self._failed_canaries: Counter[Engine] = Counter()

    def allows(self, prefiller: Engine, decoder: Engine) -> bool:
        if not self._can_pair(prefiller, decoder):
            return False
        if self._breakers and self._open_breaker(Pair(prefiller, decoder)):
            return False
        return self._family(prefiller) is self._family(decoder)

    def is_on_trial(self, engine: Engine) -> bool:
        """Tell whether the engine's first canary is under way."""
        family = self._family(engine)
        is_alone = list(self._families.values()).count(family) == 1
        is_being_tried = any(engine in pair for pair in self.running)
        return is_being_tried and is_alone and not self._failed_canaries[engine]

    def open_breakers(self) -> dict[Pair, Breaker]:
        return {pair: breaker for pair, breaker in self._breakers.items() if breaker.is_open}

    def failed(self, pair: Pair, reason: str, *, at_once: bool) -> None:
        breaker = self._breakers.setdefault(pair, Breaker())
        if breaker.failed(reason, monotonic(), at_once=at_once):
            logger.error("%s sends no KV to %s: %s", *pair.names, reason)

    def succeeded(self, pair: Pair) -> None:
        if pair in self._breakers:
            self._breakers[pair].succeeded()

    def forget(self, engine: Engine) -> None:
        """Drop what is known of an engine that has left, or may have restarted as another model."""
        self._families.pop(engine, None)
        self._failed_canaries.pop(engine, None)
        for pair in list(self._breakers):
            if engine in pair:
                del self._breakers[pair]
        for pair in list(self.running):
            if engine in pair:
                self.running.pop(pair).cancel()

    def review(self) -> None:
        """Start the canaries that are due. An engine takes part in one at a time."""
        now = monotonic()
        busy = {engine for pair in self.running for engine in pair}
        merging = {self._families_of(pair) for pair in self.running}
        for pair in self._candidates():
            if busy.isdisjoint(pair) and self._is_due(pair, merging, now):
                busy.update(pair)
                merging.add(self._families_of(pair))
                self.running[pair] = asyncio.create_task(self._try(pair))

    def _candidates(self) -> list[Pair]:
        """Return the pairs that could be tried. Those that have failed least come first."""
        prefillers = [engine for engine in self._roster.prefillers if _can_be_tried(engine)]
        decoders = [engine for engine in self._roster.decoders if _can_be_tried(engine)]
        pairs = [
            Pair(prefiller, decoder)
            for prefiller in prefillers
            for decoder in decoders
            if self._can_pair(prefiller, decoder)
        ]
        return sorted(pairs, key=lambda pair: sum(self._failed_canaries[engine] for engine in pair))

    def _is_due(self, pair: Pair, merging: set[tuple[_Family, _Family]], now: float) -> bool:
        """Tell whether a pair needs a canary. Others are under way for the families `merging`."""
        if breaker := self._open_breaker(pair):
            return breaker.wants_probe(now)
        if all(self._failed_canaries[engine] >= _CANARIES_TO_FAIL for engine in pair):
            return False
        one, other = self._families_of(pair)
        return one is not other and (one, other) not in merging

    async def _try(self, pair: Pair) -> None:
        try:
            agreement = await self._canary.try_pair(pair.prefiller, pair.decoder)
        except CanaryFailed as failure:
            self._canary_failed(pair, f"its canary failed: {failure}")
        else:
            self._canary_passed(pair, agreement)
        del self.running[pair]
        self.review()

    def _canary_passed(self, pair: Pair, agreement: str) -> None:
        self._metrics.canaries.labels("passed").inc()
        logger.info("%s sends KV to %s: its canary passed; %s", *pair.names, agreement)
        if pair in self._breakers:
            self._breakers[pair].probe_passed()
        kept, merged = self._families_of(pair)
        for engine, family in self._families.items():
            if family is merged:
                self._families[engine] = kept

    def _canary_failed(self, pair: Pair, reason: str) -> None:
        self._metrics.canaries.labels("failed").inc()
        for engine in pair:
            self._failed_canaries[engine] += 1
            self._doubt(engine)  # It may have other ports by now, or another API key.
        breaker = self._open_breaker(pair)
        if breaker is None:
            self.failed(pair, reason, at_once=True)
            return
        breaker.postpone(monotonic())
        if reason != breaker.reason:
            breaker.reason = reason
            logger.error("%s still sends no KV to %s: %s", *pair.names, reason)

    def _open_breaker(self, pair: Pair) -> Breaker | None:
        breaker = self._breakers.get(pair)
        return breaker if breaker and breaker.is_open else None

    def _family(self, engine: Engine) -> _Family:
        if engine not in self._families:
            self._families[engine] = _Family()
        return self._families[engine]

    def _families_of(self, pair: Pair) -> tuple[_Family, _Family]:
        return self._family(pair.prefiller), self._family(pair.decoder)


def _can_be_tried(engine: Engine) -> bool:
    return engine.is_ready and not engine.is_locked
