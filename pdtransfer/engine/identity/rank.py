"""The fingerprint under which one rank pairs."""

from __future__ import annotations

import uuid
from collections.abc import Callable

from pdtransfer.engine.identity.names import shown
from pdtransfer.engine.identity.records import TARGET, Identity, Naming, Weights


class RankIdentity:
    """A rank knows weights only by their origin. Any others match nobody's, until the scheduler
    has heard all ranks and names them."""

    own: Identity
    facts: dict[str, str]

    def __init__(self, name: str, rank: int, fingerprint: Callable[[str], dict[str, str]]) -> None:
        self._name = name
        self._rank = rank
        self._fingerprint = fingerprint
        # Once this is set, the scheduler's names for the cache are of these very weights.
        self.is_named = False

    def renew(self, weights: dict[str, Weights], generation: int) -> None:
        unknown = f"unknown, or being replaced ({uuid.uuid4().hex})"
        names = {part: share.origin or unknown for part, share in weights.items()}
        facts = self._fingerprint(names[TARGET])
        facts |= {f"{part}weights": shown(name) for part, name in names.items()}
        self.own = Identity(name=self._name, facts=facts, weights=weights, generation=generation)
        self.facts = facts
        self.is_named = False

    def take(self, naming: Naming) -> bool:
        """Take the scheduler's names, unless they come too late. Return whether `facts` changed."""
        if naming.generations[self._rank] != self.own.generation:
            return False
        before = self.facts
        self.facts = self.own.facts | naming.facts
        self.is_named = True
        return self.facts != before
