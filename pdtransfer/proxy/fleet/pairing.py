"""Which prefiller may send to which decoder.

Only kin do. A canary that passes makes its two engines kin, and kin of kin are kin. So a fleet
needs about one canary for each engine, not one for each pair. Each pair also has a breaker.
"""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from time import monotonic

from pdtransfer.proxy.fleet.breaker import Breaker
from pdtransfer.proxy.fleet.canary import Canary, CanaryFailed
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.metrics import Metrics

logger = logging.getLogger(__name__)

Pair = tuple[Engine, Engine]  # a prefiller and a decoder

_PARTNERS_TO_TRY = 3  # after so many have failed, an engine waits for others to try it


class Pairing:
    def __init__(self, canary: Canary, metrics: Metrics, doubt: Callable[[Engine], None]) -> None:
        """`doubt` has an engine asked again who it is."""
        self._canary = canary
        self._metrics = metrics
        self._doubt = doubt
        self.breakers: dict[Pair, Breaker] = {}
        self.running: dict[Pair, asyncio.Task[None]] = {}
        self._families: dict[Engine, object] = {}
        self._failed_partners: Counter[Engine] = Counter()
        self._sides: tuple[Sequence[Engine], Sequence[Engine]] = (), ()

    def allows(self, prefiller: Engine, decoder: Engine) -> bool:
        pair = prefiller, decoder
        if not _fits(*pair) or (pair in self.breakers and self.breakers[pair].reason):
            return False
        return self._family(prefiller) is self._family(decoder)

    def is_on_trial(self, engine: Engine) -> bool:
        """Its first canary is under way."""
        is_alone = sum(x is self._family(engine) for x in self._families.values()) == 1
        is_tried = any(engine in pair for pair in self.running)
        return is_tried and is_alone and not self._failed_partners[engine]

    def failed(self, pair: Pair, reason: str, *, at_once: bool) -> None:
        if self.breakers.setdefault(pair, Breaker()).failed(reason, monotonic(), at_once=at_once):
            logger.error("%s sends no KV to %s: %s", pair[0].name, pair[1].name, reason)

    def succeeded(self, pair: Pair) -> None:
        if pair in self.breakers:
            self.breakers[pair].succeeded()

    def forget(self, engine: Engine) -> None:
        """It has left, or may have restarted as another model."""
        self._families.pop(engine, None)
        self._failed_partners.pop(engine, None)
        self.breakers = {pair: x for pair, x in self.breakers.items() if engine not in pair}
        for pair in [pair for pair in self.running if engine in pair]:
            self.running.pop(pair).cancel()

    def review(self, prefillers: Sequence[Engine], decoders: Sequence[Engine]) -> None:
        """Start the canaries that are due. An engine takes part in one at a time."""
        self._sides, now = (prefillers, decoders), monotonic()
        busy = {engine for pair in self.running for engine in pair}
        joining = {(self._family(x), self._family(y)) for x, y in self.running}
        senders = [x for x in prefillers if x.ready and not x.locked]
        receivers = [x for x in decoders if x.ready and not x.locked]
        pairs = [(x, y) for x in senders for y in receivers if _fits(x, y)]
        # Those that have failed least are likeliest to pass.
        for pair in sorted(pairs, key=lambda pair: sum(self._failed_partners[x] for x in pair)):
            breaker = self.breakers.get(pair)
            families = tuple(map(self._family, pair))
            if breaker and breaker.reason:
                is_due = breaker.wants_probe(now)
            else:
                has_tries = min(self._failed_partners[x] for x in pair) < _PARTNERS_TO_TRY
                is_due = has_tries and families[0] is not families[1] and families not in joining
            if is_due and busy.isdisjoint(pair):
                busy.update(pair)
                joining.add((families[0], families[1]))
                self.running[pair] = asyncio.create_task(self._try(pair))

    async def _try(self, pair: Pair) -> None:
        try:
            agreement = await self._canary.try_pair(*pair)
        except CanaryFailed as failure:
            self._metrics.canaries.labels("failed").inc()
            self._failed_partners.update(pair)
            self._canary_failed(pair, f"its canary failed: {failure}")
        else:
            names = pair[0].name, pair[1].name
            self._metrics.canaries.labels("passed").inc()
            logger.info("%s sends KV to %s: its canary passed; %s", *names, agreement)
            if pair in self.breakers:
                self.breakers[pair].probe_passed()
            kept, merged = map(self._family, pair)
            self._families = {x: kept if y is merged else y for x, y in self._families.items()}
        del self.running[pair]
        self.review(*self._sides)

    def _canary_failed(self, pair: Pair, reason: str) -> None:
        for engine in pair:
            self._doubt(engine)  # It may have other ports by now, or another API key.
        breaker = self.breakers.get(pair)
        if breaker is None or not breaker.reason:
            return self.failed(pair, reason, at_once=True)
        breaker.postpone(monotonic())
        if reason != breaker.reason:
            breaker.reason = reason
            logger.error("%s still sends no KV to %s: %s", pair[0].name, pair[1].name, reason)

    def _family(self, engine: Engine) -> object:
        return self._families.setdefault(engine, object())


def _fits(prefiller: Engine, decoder: Engine) -> bool:
    # Our connector and LMCache name chunks differently, so the two never pair.
    roles = ("sender", "both") if decoder.role else (None,)
    return prefiller is not decoder and prefiller.role in roles and bool(decoder.ranks)
