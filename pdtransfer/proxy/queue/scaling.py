"""How many engines the load on one model needs.

The figures go by what is offered, and not by what is served, so they rise in an overload too.
They are fractions of engines, so that those of several proxies add up.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from pdtransfer.core.messages import Room

# The engines are planned to be so busy. Prompts come in bursts, which a prefiller cannot spread.
_PREFILLER_USE = 0.7
_DECODER_USE = 0.8
# The load is a mean over about so long.
_MEMORY_S = 30.0
# An emptier decoder is faster. To go by that speed would shrink a fleet until it had to grow again.
# So the speed is a mean over this long, where an answer counts by this power of its batch's fill.
_SPEED_MEMORY_S = 3600.0
_FILL_POWER = 6
# A figure rises at once. It falls once the need has been under this share of it for so long.
_LOW_SHARE = 0.7
_HOLD_S = 120.0
_USUAL_S = 120.0
# It then falls in steps, since the speed of a full decoder may not be known yet.
_STEP_SHARE = 0.85
_STEP_S = 30.0


class Needed(NamedTuple):
    """A side has None until its speed is known, and the load has been watched for a minute."""

    prefillers: float | None
    decoders: float | None


class _Rate:
    """An amount for each second, of late."""

    def __init__(self, memory_s: float = _MEMORY_S) -> None:
        self._memory_s = memory_s
        self._rate = 0.0
        self._at = -math.inf

    def add(self, amount: float, now: float) -> None:
        self._rate = self.at(now) + amount / self._memory_s
        self._at = now

    def at(self, now: float) -> float:
        return self._rate * math.exp((self._at - now) / self._memory_s)


class _Ratio:
    """One recent sum over another. It is None until the second has anything in it."""

    def __init__(self, memory_s: float = _MEMORY_S) -> None:
        self._above = _Rate(memory_s)
        self._below = _Rate(memory_s)
        self.value: float | None = None

    def add(self, above: float, below: float, now: float) -> None:
        self._above.add(above, now)
        self._below.add(below, now)
        if self._below.at(now):
            self.value = self._above.at(now) / self._below.at(now)


class _Steady:
    """Follows a need, without its noise."""

    def __init__(self) -> None:
        self._value = 0.0
        self._falls_at = -math.inf
        self._usual = 0.0
        self._followed_at = -math.inf

    def follow(self, need: float, now: float) -> float:
        self._value = max(self._value, need)
        # A lull does not count, unless the need over a longer time bears it out.
        self._usual = need + (self._usual - need) * math.exp((self._followed_at - now) / _USUAL_S)
        self._followed_at = now
        need = max(need, self._usual)
        # Several steps may be due, if nobody has asked for long.
        while need < _LOW_SHARE * self._value and self._falls_at <= now:
            self._value *= _STEP_SHARE
            self._falls_at += _STEP_S
        if need >= _LOW_SHARE * self._value:
            self._falls_at = now + _HOLD_S
        return self._value


class Demand:
    def __init__(self, token_target_s: float | None) -> None:
        self._token_target_s = token_target_s or math.inf
        self._seats = _Rate()
        self._tokens = _Rate()
        # The first is the share of the prompts' tokens that a prefiller has to compute.
        self._uncached = _Ratio()
        self._prefill_s_per_token = _Ratio()
        # A step of a busy decoder takes so many seconds, and has a batch of so many requests.
        self._step_s = _Ratio(_SPEED_MEMORY_S)
        self._batch = _Ratio(_SPEED_MEMORY_S)
        # One answer takes so many steps of a whole decoder.
        self._steps = _Ratio()
        self._first_at = math.inf
        self._prefillers = _Steady()
        self._decoders = _Steady()

    def arrived(self, *, seats: int, tokens: int, now: float) -> None:
        self._first_at = min(self._first_at, now)
        self._seats.add(seats, now)
        self._tokens.add(tokens, now)

    def started(self, *, tokens: int, work: int, seconds_per_token: float, now: float) -> None:
        """A prefiller has so much `work` with a prompt, or would have if there were one."""
        self._uncached.add(work, tokens, now)
        if seconds_per_token:
            self._prefill_s_per_token.add(seconds_per_token, 1, now)
        self.needed(now)

    def answered(
        self,
        *,
        prompt_tokens: float,
        output_tokens: float,
        decode_s: float,
        batch: int,
        room: Room | None,
        now: float,
    ) -> None:
        """Learn from one sample's answer, which has ended in a `batch` of so many requests."""
        steps = output_tokens - 1
        if steps <= 0 or decode_s <= 0:
            return
        step_s = decode_s / steps
        # The request has taken this share of its decoder's seats or blocks, whichever is larger.
        share = 0.0
        if room and room.seats and room.kv_tokens:
            share = max(1 / room.seats, (prompt_tokens + output_tokens / 2) / room.kv_tokens)
        fill = max(batch * share, step_s / self._token_target_s)
        if not fill:
            return
        weight = steps * min(fill, 1.0) ** _FILL_POWER
        self._step_s.add(weight * step_s, weight, now)
        self._batch.add(weight * batch, weight, now)
        if self._step_s.value and self._batch.value:
            share_of_target = self._step_s.value / self._token_target_s / self._batch.value
            self._steps.add(steps * max(share, share_of_target), 1, now)

    def needed(self, now: float) -> Needed:
        prefillers = None
        decoders = None
        if now < self._first_at + 2 * _MEMORY_S:
            return Needed(prefillers=None, decoders=None)
        # A rate's memory has filled to this share since the first request.
        filled = 1 - math.exp((self._first_at - now) / _MEMORY_S)
        if self._uncached.value is not None and self._prefill_s_per_token.value is not None:
            busy = self._tokens.at(now) * self._uncached.value * self._prefill_s_per_token.value
            prefillers = self._prefillers.follow(busy / filled / _PREFILLER_USE, now)
        if self._steps.value is not None and self._step_s.value is not None:
            busy = self._seats.at(now) * self._steps.value * self._step_s.value
            decoders = self._decoders.follow(busy / filled / _DECODER_USE, now)
        return Needed(prefillers=prefillers, decoders=decoders)
