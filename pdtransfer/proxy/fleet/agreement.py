"""Measures how far two engines' greedy answers to one prompt lie apart."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import msgspec

# Models whose logprobs are 0.35 apart choose another token one time in five. With this factor
# the default tolerance allows one time in ten.
_NATS_PER_SPLIT = 2.5


def top_logprobs(reply: Any) -> list[dict[str, float]]:
    """Return the likeliest tokens at each place of a completion, or nothing if a place has none."""
    try:
        rows = reply["choices"][0]["logprobs"]["top_logprobs"]
        rows = msgspec.convert(rows, list[dict[str, float]])
    except (msgspec.MsgspecError, LookupError, TypeError):
        return []
    return rows if all(rows) else []


def distance_of(ours: Sequence[dict[str, float]], theirs: Sequence[dict[str, float]]) -> float:
    """Return the mean change in the likeliest tokens' logprobs, until the answers part."""
    changes = []
    for one, other in zip(ours, theirs, strict=False):
        if one.keys().isdisjoint(other):
            return math.inf
        changes += [_change(token, one, other) for token in one | other]
        if _likeliest(one) != _likeliest(other):
            break
    return fmean(changes) if changes else math.inf


def _change(token: str, one: dict[str, float], other: dict[str, float]) -> float:
    """Return how far a token's logprob differs, at least.

    On a side that does not show the token, it lies somewhere below the least likely one shown.
    """
    if token not in other:
        return max(0.0, one[token] - min(other.values()))
    if token not in one:
        return max(0.0, other[token] - min(one.values()))
    return abs(one[token] - other[token])


def _likeliest(logprobs: dict[str, float]) -> str:
    return max(logprobs, key=lambda token: logprobs[token])


@dataclass
class TokenTally:
    """Counts the tokens that two engines chose after the same text, and how often they differ."""

    compared: int = 0
    splits: int = 0

    def add(self, ours: str, theirs: str, tokens: int) -> None:
        """Compare two answers, of which `theirs` has so many tokens.

        The tokens after a split follow another text, and are left out. Not every engine gives its
        tokens' ids, so a split's place is estimated from the text.
        """
        if not theirs:
            return
        if ours.startswith(theirs):
            self.compared += tokens
        else:
            agreed_letters = next(n for n in range(len(theirs)) if ours[n : n + 1] != theirs[n])
            agreed_tokens = tokens * agreed_letters // len(theirs)
            self.compared += agreed_tokens + 1
            self.splits += 1

    @property
    def distance(self) -> float:
        """Return a figure on the scale of `distance_of`. One split may be a tie, and is free."""
        return _NATS_PER_SPLIT * max(0, self.splits - 1) / self.compared
