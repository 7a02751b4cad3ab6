"""Which prefiller may send to which decoder.

Only engines of one family do. A canary that passes merges its two engines' families, so a fleet
needs about one canary for each engine, not one for each pair. Each pair also has a breaker.
"""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from time import monotonic
from typing import NamedTuple

from pdtransfer.proxy.fleet.breaker import Breaker
from pdtransfer.proxy.fleet.canary import BUSY_PAUSE_S, Canary, CanaryFailed, TooBusy
from pdtransfer.proxy.fleet.description import NO_HAND_OVER
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.fleet.roster import Roster
from pdtransfer.proxy.http import descriptors
from pdtransfer.proxy.metrics import Metrics

logger = logging.getLogger(__name__)

# A new pair gets no canary once each of its engines has failed so many.
_CANARIES_TO_FAIL = 3
# A canary that has waited so long in a queue no longer keeps its engines from other partners.
OVERDUE_S = 60.0
_MOST_CANARIES_AT_ONCE = 3


class Pair(NamedTuple):
    prefiller: Engine
    decoder: Engine

    @property
    def names(self) -> tuple[str, str]:
        return self.prefiller.name, self.decoder.name


class _Family:
    """The engines that share one of these are joined by a chain of passed canaries."""

    def __init__(self, engine: Engine) -> None:
        self.members = {engine}


class _Forecast:
    """Which families will be one, if the canaries that are under way pass."""

    def __init__(self) -> None:
        self._parents: dict[_Family, _Family] = {}

    def root(self, family: _Family) -> _Family:
        while parent := self._parents.get(family):
            # Each lookup halves the way for the next.
            self._parents[family] = self._parents.get(parent, parent)
            family = self._parents[family]
        return family

    def join(self, one: _Family, other: _Family) -> None:
        if self.root(one) is not self.root(other):
            self._parents[self.root(other)] = self.root(one)


class Pairing:
    def __init__(
        self,
        *,
        roster: Roster,
        canary: Canary,
        metrics: Metrics,
        can_pair: Callable[[Engine, Engine], bool],
        doubt: Callable[[Engine], None],
        on_canary_end: Callable[[], None],
    ) -> None:
        """`can_pair` tells whether a prefiller and a decoder have a flow in common.

        `doubt` has an engine asked again who it is. A `review` is due after `on_canary_end`.
        """
        self._roster = roster
        self._canary = canary
        self._metrics = metrics
        self._can_pair = can_pair
        self._doubt = doubt
        self._on_canary_end = on_canary_end
        # These canaries are under way.
        self.running: dict[Pair, asyncio.Task[None]] = {}
        # Each engine takes part in these of them, which began at those times.
        self._trials: dict[Engine, dict[Pair, float]] = {}
        # A pair has a breaker from its first failure on.
        self._breakers: dict[Pair, Breaker] = {}
        self._families: dict[Engine, _Family] = {}
        self._failed_canaries: Counter[Engine] = Counter()
        # So many of an engine's canaries have not passed, whether they failed or met load.
        self._setbacks: Counter[Engine] = Counter()
        # The log has said of these pairs that they hand no first token over.
        self._without_hand_over: set[Pair] = set()
        # No engine of the other side is of the same kind as one of these.
        self._orphans: set[Engine] = set()

    def allows(self, prefiller: Engine, decoder: Engine) -> bool:
        if not self._can_pair(prefiller, decoder):
            return False
        if self._breakers and self._open_breaker(Pair(prefiller, decoder)):
            return False
        return self._family(prefiller) is self._family(decoder)

    def senders(self, prefillers: Iterable[Engine], decoders: Iterable[Engine]) -> list[Engine]:
        """Return the prefillers that may send to any of these decoders."""
        by_family: dict[_Family, list[Engine]] = {}
        for decoder in decoders:
            by_family.setdefault(self._family(decoder), []).append(decoder)
        return [
            prefiller
            for prefiller in prefillers
            if any(self.allows(prefiller, x) for x in by_family.get(self._family(prefiller), ()))
        ]

    def is_on_trial(self, engine: Engine) -> bool:
        """Tell whether the engine's first canary is under way, and not overdue."""
        if engine not in self._trials or self._setbacks[engine]:
            return False
        is_alone = len(self._family(engine).members) == 1
        return is_alone and not _is_overdue(min(self._trials[engine].values()))

    def open_breakers(self) -> dict[Pair, Breaker]:
        return {pair: breaker for pair, breaker in self._breakers.items() if breaker.is_open}

    def failed(self, pair: Pair, reason: str, *, at_once: bool) -> None:
        if descriptors.are_short():  # Then the proxy may not have heard the prefiller's report.
            return
        breaker = self._breakers.setdefault(pair, Breaker())
        if breaker.failed(reason, monotonic(), at_once=at_once):
            logger.error("%s sends no KV to %s: %s", *pair.names, reason)

    def succeeded(self, pair: Pair) -> None:
        if pair in self._breakers:
            self._breakers[pair].succeeded()

    def forget(self, engine: Engine) -> None:
        """Drop what is known of an engine that has left, or may have restarted as another model."""
        if family := self._families.pop(engine, None):
            family.members.discard(engine)
        self._setbacks.pop(engine, None)
        self._failed_canaries.pop(engine, None)
        self._without_hand_over = {pair for pair in self._without_hand_over if engine not in pair}
        for pair in list(self._breakers):
            if engine in pair:
                del self._breakers[pair]
        for pair in list(self._trials.get(engine, ())):
            self._end(pair).cancel()

    # ---- Which canaries are due

    def review(self) -> None:
        """Start the canaries that are due, in time that is linear in the engines."""
        prefillers = self._free(self._roster.prefillers)
        decoders = self._free(decoder for decoder in self._roster.decoders if decoder.ranks)
        self._orphans = orphans_of(self._roster.prefillers, self._roster.decoders)
        for pair, breaker in list(self._breakers.items()):
            if breaker.is_open and not self._is_worth_trying(pair):
                del self._breakers[pair]
        self._join_families(prefillers, decoders)
        now = monotonic()
        for pair, breaker in self._breakers.items():
            is_listed = pair.prefiller in prefillers and pair.decoder in decoders
            if is_listed and breaker.wants_probe(now) and self._may_begin(pair):
                self._begin(pair)

    def _free(self, engines: Iterable[Engine]) -> dict[Engine, None]:
        """Return those that could be tried now. Those that have fared best come first."""

        def troubles(engine: Engine) -> int:
            return self._setbacks[engine] + len(self._trials.get(engine, ()))

        return dict.fromkeys(sorted(filter(self._is_free, engines), key=troubles))

    def _is_free(self, engine: Engine) -> bool:
        """An engine takes part in one canary at a time, but for those that are overdue."""
        if not engine.is_ready or engine.is_locked:
            return False
        trials = self._trials.get(engine, {})
        return len(trials) < _MOST_CANARIES_AT_ONCE and all(map(_is_overdue, trials.values()))

    def _may_begin(self, pair: Pair) -> bool:
        return pair not in self.running and all(map(self._is_free, pair)) and self._can_pair(*pair)

    def _join_families(self, prefillers: Iterable[Engine], decoders: Iterable[Engine]) -> None:
        forecast = _Forecast()
        for pair in self.running:
            if not _is_overdue(self._trials[pair.decoder][pair]):
                forecast.join(*self._families_of(pair))
        groups: dict[_Family, list[Engine]] = {}
        for decoder in decoders:
            groups.setdefault(forecast.root(self._family(decoder)), []).append(decoder)
        for prefiller in filter(self._is_free, self._with_a_chance(prefillers, decoders)):
            own = forecast.root(self._family(prefiller))
            used_up = []
            for family, group in groups.items():
                partner = forecast.root(family) is not own and self._partner(prefiller, group)
                if partner:
                    self._begin(Pair(prefiller, partner))
                    forecast.join(own, family)
                if not any(map(self._is_free, group)):
                    used_up.append(family)
                if partner:
                    break
            for family in used_up:
                del groups[family]

    def _with_a_chance(
        self, prefillers: Iterable[Engine], decoders: Iterable[Engine]
    ) -> list[Engine]:
        """Leave out the prefillers that would search all decoders in vain."""
        kinds: dict[object, list[Engine]] = {}
        for decoder in decoders:
            kind = (decoder.runs_connector, self._is_hopeless(decoder), _kind(decoder))
            kinds.setdefault(kind, []).append(decoder)
        # Two stand for each kind, since one of them may be the prefiller itself.
        samples = [decoder for alike in kinds.values() for decoder in alike[:2]]
        return [x for x in prefillers if any(self._may_pass(Pair(x, y)) for y in samples)]

    def _may_pass(self, pair: Pair) -> bool:
        is_possible = self._can_pair(*pair) and self._is_worth_trying(pair)
        return is_possible and not all(map(self._is_hopeless, pair))

    def _is_worth_trying(self, pair: Pair) -> bool:
        """Two that have no partner were probably meant to pair, and a canary says what differs."""
        is_same_kind = pair.prefiller.description.is_same_kind(pair.decoder.description)
        return is_same_kind or self._orphans.issuperset(pair)

    def _partner(self, prefiller: Engine, decoders: list[Engine]) -> Engine | None:
        for decoder in decoders:
            pair = Pair(prefiller, decoder)
            if self._may_pass(pair) and not self._open_breaker(pair) and self._may_begin(pair):
                return decoder
        return None

    def _is_hopeless(self, engine: Engine) -> bool:
        return self._failed_canaries[engine] >= _CANARIES_TO_FAIL

    # ---- One canary

    def _begin(self, pair: Pair) -> None:
        self.running[pair] = asyncio.create_task(self._try(pair))
        for engine in pair:
            self._trials.setdefault(engine, {})[pair] = monotonic()

    def _end(self, pair: Pair) -> asyncio.Task[None]:
        for engine in pair:
            del self._trials[engine][pair]
            if not self._trials[engine]:
                del self._trials[engine]
        return self.running.pop(pair)

    async def _try(self, pair: Pair) -> None:
        try:
            agreement = await self._canary.try_pair(pair.prefiller, pair.decoder)
        except TooBusy as reason:
            logger.info("the canary from %s to %s is put off: %s", *pair.names, reason)
            self._setbacks.update(pair)
            await asyncio.sleep(BUSY_PAUSE_S)
        except CanaryFailed as failure:
            self._canary_failed(pair, f"its canary failed: {failure}")
        else:
            self._canary_passed(pair, agreement)
        self._end(pair)
        self._on_canary_end()

    def _canary_passed(self, pair: Pair, agreement: str) -> None:
        self._metrics.canaries.labels("passed").inc()
        logger.info("%s sends KV to %s: its canary passed; %s", *pair.names, agreement)
        self._warn_of_no_hand_over(pair)
        if pair in self._breakers:
            self._breakers[pair].probe_passed()
        merged, kept = sorted(self._families_of(pair), key=lambda family: len(family.members))
        if merged is not kept:
            kept.members |= merged.members
            self._families.update(dict.fromkeys(merged.members, kept))

    def _warn_of_no_hand_over(self, pair: Pair) -> None:
        if pair in self._without_hand_over or not all(engine.runs_connector for engine in pair):
            return
        if not pair.prefiller.description.hands_over_to(pair.decoder.description):
            self._without_hand_over.add(pair)
            logger.warning("from %s to %s, %s", *pair.names, NO_HAND_OVER)

    def _canary_failed(self, pair: Pair, reason: str) -> None:
        self._metrics.canaries.labels("failed").inc()
        for engine in pair:
            self._failed_canaries[engine] += 1
            self._setbacks[engine] += 1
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
            self._families[engine] = _Family(engine)
        return self._families[engine]

    def _families_of(self, pair: Pair) -> tuple[_Family, _Family]:
        return self._family(pair.prefiller), self._family(pair.decoder)


def _kind(engine: Engine) -> object:
    return engine.description.names, engine.description.version


def orphans_of(prefillers: list[Engine], decoders: list[Engine]) -> set[Engine]:
    """Return the engines for which the other side has none of the same kind."""
    orphans = set()
    for side, other_side in ((prefillers, decoders), (decoders, prefillers)):
        kinds = {_kind(each): each.description for each in other_side if each.description.names}
        for engine in side:
            if not any(map(engine.description.is_same_kind, kinds.values())):
                orphans.add(engine)
    return orphans


def _is_overdue(began: float) -> bool:
    return monotonic() - began > OVERDUE_S
