"""Measures how far two engines' greedy answers to one prompt lie apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

# Models whose logprobs are 0.35 apart choose another token one time in five. With this factor
# the default tolerance allows one time in ten.
_NATS_PER_SPLIT = 2.5


def distance_of(ours: Sequence[dict[str, float]], theirs: Sequence[dict[str, float]]) -> float:
    """The mean change in the likeliest tokens' logprobs, as far as both chose the same tokens."""
    changes = []
    for one, other in zip(ours, theirs, strict=False):
        if not one.keys() & other.keys():
            return float("inf")
        for token in one | other:
            if token in one and token in other:
                changes.append(abs(one[token] - other[token]))
            else:  # it lies somewhere below the least likely that the other side shows
                has, lacks = (one, other) if token in one else (other, one)
                changes.append(max(0.0, has[token] - min(lacks.values())))
        if max(one, key=one.__getitem__) != max(other, key=other.__getitem__):
            break
    return fmean(changes) if changes else float("inf")


@dataclass
class TokenTally:
    """Counts the tokens that two engines chose after the same text, and how often they differ."""

    compared: int = 0
    splits: int = 0

    def add(self, ours: str, theirs: str, tokens: int) -> None:
        """`theirs` has so many tokens. Those after a split follow another text, and are left out.

        Not every engine gives its tokens' ids, so a split's place is estimated from the text.
        """
        if not theirs:
            return
        if ours.startswith(theirs):
            self.compared += tokens
        else:
            agreed = next(n for n, letter in enumerate(theirs) if ours[n : n + 1] != letter)
            self.compared += tokens * agreed // len(theirs) + 1
            self.splits += 1

    @property
    def distance(self) -> float:
        """It is on the scale of `distance_of`. One split may be a tie, however few are compared."""
        return _NATS_PER_SPLIT * max(0, self.splits - 1) / self.compared
