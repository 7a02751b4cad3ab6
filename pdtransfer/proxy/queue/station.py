"""What the queue believes of one engine's room.

The queue knows its own requests exactly. The engine's reports add its limits, what others have
sent it, and how far it has come. An engine that makes none always has room.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pdtransfer.core.messages import Room, Tally
from pdtransfer.proxy.routing.policies import INDEX_BLOCKS
from pdtransfer.proxy.routing.prefixes import PrefixCache
from pdtransfer.proxy.routing.prompts import BLOCK_TOKENS, Outline

# A request waits for no more than this share of a decoder to be free, and for the rest in the
# engine. Otherwise one that is huge, or too long to be served at all, would empty the whole fleet.
_LARGEST_SHARE = 0.125
# A decoder is counted on to have kept the prompts that fill this share of its KV cache. The rest
# is for what the queue does not see, such as other proxies' answers.
_SURE_SHARE = 0.5
# Prompts that skip the prefiller may take this share of a busy decoder's time, over so long.
_SHORTCUT_SHARE = 0.1
_SHORTCUT_WINDOW_S = 2.0


@dataclass(kw_only=True, slots=True)
class Stay:
    """What one request asks of one engine."""

    seats: int
    # The request's KV takes so many tokens of the engine's cache.
    tokens: int
    # The engine has so many tokens of its prompt to compute.
    work: int


class Outlook(NamedTuple):
    """How a decoder's room will change while a new request's prompt is computed."""

    # This share of its requests will end.
    turnover: float
    # Each of the others will take so many more tokens before it ends.
    growth: float


class Station:
    def __init__(self) -> None:
        self.room: Room | None = None
        # The room is the engine's own word, and no guess.
        self.has_reported = False
        # These are our own requests there, the oldest first, and their sums.
        self._stays: dict[Hashable, Stay] = {}
        self._seats = 0
        self._tokens = 0
        self._work = 0
        self._prompts_to_compute = 0
        # So many of them have begun since the last report.
        self._unreported = 0
        # By that report, no more than this is left of our work.
        self._most_work = 0
        self._free_tokens = 0
        # The requests of other proxies and clients add up to this, and come from so many origins.
        self._others = Tally()
        self._rivals = 0
        # A wrong guess here would have a decoder compute a whole history, unlike a policy's.
        self._surely_kept = PrefixCache(0)
        # The shortcuts so far have used their share of the decoder's time up to this moment.
        self._shortcuts_paid_at = -math.inf

    @property
    def requests(self) -> int:
        return len(self._stays) + self._others.requests

    @property
    def backlog(self) -> int:
        """Return the tokens that the engine must compute before those of a new request."""
        return self._own_backlog + self._others.backlog

    @property
    def is_paused(self) -> bool:
        return self.room is not None and self.room.is_paused

    @property
    def is_shared(self) -> bool:
        return self._rivals > 0

    def needs_work(self, *, steps: int, lookahead: float) -> bool:
        """Tell whether the engine would soon run short of prompts to compute.

        It should have work for so many `steps`. Within that, it always has a second prompt, and
        further ones up to `lookahead` tokens for each step.
        """
        if self.room is None:
            return True
        if self.room.is_paused:
            return False
        enough: float = self.room.step_tokens
        if self._prompts_to_compute > 1 or self._others.backlog:
            enough = min(enough, lookahead)
        enough *= steps
        return self.backlog < enough or self._is_below_share(self._own_backlog, enough)

    def will_have_room(self, stay: Stay, outlook: Outlook) -> bool:
        """Tell whether a decoder will have seats and blocks for a request, after its prefill."""
        room = self.room
        if room is None:
            return True
        if room.is_paused:
            return False
        if not self._seats:
            return True
        return self._has_seats(room, stay, outlook) and self._has_blocks(room, stay, outlook)

    def new_tokens(self, prompt: Outline) -> int:
        """Estimate how many of a prompt's tokens a decoder would have to compute."""
        blocks = self._surely_kept.match(prompt.blocks)
        if blocks and blocks == prompt.last_answer.start:  # This decoder has written the answer.
            blocks = prompt.last_answer.stop
        return prompt.tokens_after(blocks)

    def has_time_for_shortcut(self, now: float) -> bool:
        return not self.requests or self._shortcuts_paid_at < now + _SHORTCUT_WINDOW_S

    def take_shortcut(self, seconds: float, now: float) -> None:
        """Note that a prompt holds the decoder's answers up. Each proxy has an equal share."""
        if self.requests:
            its_turn_s = seconds * (1 + self._rivals) / _SHORTCUT_SHARE
            self._shortcuts_paid_at = max(self._shortcuts_paid_at, now) + its_turn_s

    def keep(self, blocks: Sequence[Hashable]) -> None:
        """Note that a decoder is given these blocks, by any proxy."""
        if self._surely_kept.capacity:
            self._surely_kept.add(blocks)

    def keep_answer(self, tokens: int) -> None:
        self.keep([object() for _ in range(min(tokens // BLOCK_TOKENS, INDEX_BLOCKS))])

    def add(self, request: Hashable, stay: Stay) -> None:
        self._stays[request] = stay
        self._seats += stay.seats
        self._tokens += stay.tokens
        self._work += stay.work
        self._prompts_to_compute += bool(stay.work)
        self._unreported += 1
        self._most_work += stay.work
        self._free_tokens -= stay.tokens

    def computed(self, request: Hashable) -> None:
        """Note that a request's prompt is done. The request may stay, to be decoded."""
        if stay := self._stays.get(request):
            self._work -= stay.work
            self._prompts_to_compute -= bool(stay.work)
            stay.work = 0

    def remove(self, request: Hashable) -> None:
        self.computed(request)
        if stay := self._stays.pop(request, None):
            self._seats -= stay.seats
            self._tokens -= stay.tokens
            self._free_tokens += stay.tokens

    def hear(self, room: Room | None, origin: str) -> None:
        """Take the engine's report, in which our own requests stand under `origin`."""
        self.room = room
        # A pause may end in a reset of the prefix cache.
        if room and room.caches_prefixes and not room.is_paused:
            blocks = _SURE_SHARE * room.kv_tokens / BLOCK_TOKENS
            self._surely_kept.capacity = min(blocks, INDEX_BLOCKS)
        else:
            self._surely_kept = PrefixCache(0)
        tallies = room.tallies if room else {}
        ours = tallies.get(origin, Tally())
        others = [tally for name, tally in tallies.items() if name != origin and tally.requests]
        self._rivals = len(others)
        self._others = Tally(
            requests=sum(tally.requests for tally in others),
            backlog=sum(tally.backlog for tally in others),
        )
        unseen = self._newest(seats=self._seats - ours.requests, requests=self._unreported)
        self._most_work = ours.backlog + sum(stay.work for stay in unseen)
        self._free_tokens = (room.free_tokens if room else 0) - sum(stay.tokens for stay in unseen)
        self._unreported = 0

    @property
    def _own_backlog(self) -> int:
        return min(self._work, self._most_work)

    def _has_seats(self, room: Room, stay: Stay, outlook: Outlook) -> bool:
        seats = room.seats * (1 + outlook.turnover)
        free = seats - self._seats - self._others.requests
        wanted = min(stay.seats, max(1, _LARGEST_SHARE * room.seats))
        return wanted <= free or self._is_below_share(self._seats, seats)

    def _has_blocks(self, room: Room, stay: Stay, outlook: Outlook) -> bool:
        growth = (self._seats + self._others.requests) * outlook.growth
        free = self._free_tokens + room.kv_tokens * outlook.turnover - growth
        wanted = min(stay.tokens, _LARGEST_SHARE * room.kv_tokens)
        return wanted <= free or self._is_below_share(self._tokens + wanted, room.kv_tokens)

    def _is_below_share(self, own: float, whole: float) -> bool:
        """A proxy sees its own requests end before others do, so it could keep an engine for good.

        So each may take an equal share of a full engine. The one that is over its share then waits.
        """
        return self.is_shared and own < whole / (1 + self._rivals)

    def _newest(self, *, seats: int, requests: int) -> list[Stay]:
        """Return our newest requests, at least so many and with at least so many seats."""
        newest: list[Stay] = []
        for stay in reversed(self._stays.values()):
            if seats <= 0 and len(newest) >= requests:
                break
            newest.append(stay)
            seats -= stay.seats
        return newest
