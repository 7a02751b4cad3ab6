"""Names an engine's weights, from what its ranks say of their own shares.

Whenever the weights may have changed, it asks the ranks again, and nothing is shared until all have
answered. Weights are known by the first of these that they have:

1. their origin: a checkpoint's digest, pd_model_id, or "dummy";
2. the version that the engine was given for them, which serves pairing but not the cache;
3. the ranks' checksums, which are equal only between engines that are split alike.
"""

from __future__ import annotations

import uuid
from hashlib import sha256
from time import monotonic
from typing import NamedTuple

from pdtransfer.engine.identity.names import cache_name, shown
from pdtransfer.engine.identity.records import DUMMY, TARGET, Naming, Weights
from pdtransfer.engine.orders import Greeting
from pdtransfer.model.fingerprint import DRAFT

# An idle engine lets calls to its workers die down, since an update may make one for each tensor.
QUIET_S = 0.05


class Named(NamedTuple):
    """An engine whose ranks have all answered, with its names for peers and for the cache."""

    ranks: list[Greeting]
    naming: Naming
    cache_name: str

    @property
    def target_facts(self) -> list[tuple[str, str]]:
        """Return the fingerprint without a draft model, which has no part in what is answered."""
        fingerprint = self.ranks[0].identity.facts | self.naming.facts
        return sorted(fact for fact in fingerprint.items() if not fact[0].startswith(DRAFT))


class Identifier:
    def __init__(self) -> None:
        self._private = uuid.uuid4().hex
        # The next question is due then. With None, none is due.
        self._ask_at: float | None = 0.0
        self._question = 0
        self._greetings: dict[int, Greeting] = {}  # This has each rank's latest greeting.
        self._version: str | None = None
        # The version is of the weights that the ranks have when they answer this question.
        self._version_question = 0
        # This has each rank's count of changes at that answer.
        self._changes_at_version: dict[int, int] = {}

    @property
    def is_sure(self) -> bool:
        greetings = list(self._greetings.values())
        if self._ask_at is not None or not greetings or len(greetings) < greetings[0].world:
            return False
        return all(each.question == self._question for each in greetings)

    def doubt(self, *, may_go_on: bool = False) -> None:
        """The weights may have changed. With `may_go_on`, the workers were called, and may be
        called again."""
        self._ask_at = monotonic() + QUIET_S if may_go_on else 0.0
        if may_go_on and self._version_question > self._question:
            self._version = None  # The ranks could not tell which came first.

    def take_version(self, version: str) -> None:
        """The version stands for the weights as they are now, and for no later ones."""
        self._version = version
        self._version_question = self._question + 1
        self._changes_at_version = {}
        self.doubt()

    def question(self, *, is_urgent: bool) -> int:
        """Return the number of a question for this step to carry, or 0 for none."""
        if self._ask_at is None or (monotonic() < self._ask_at and not is_urgent):
            return 0
        self._ask_at = None
        self._question += 1
        return self._question

    def hear(self, greetings: list[Greeting]) -> Named | None:
        """Return the engine's names, unless some rank has yet to answer."""
        for each in greetings:
            self._greetings[each.rank] = each
            if each.question >= self._version_question:
                changes = each.identity.weights[TARGET].changes
                self._changes_at_version.setdefault(each.rank, changes)
        return self._named() if self.is_sure else None

    def _named(self) -> Named:
        ranks = [self._greetings[rank] for rank in sorted(self._greetings)]
        generations = [each.identity.generation for each in ranks]
        unknown = f"unknown, in engine {self._private} at change {sum(generations)}"
        for_peers = {}
        for_cache = {}
        for part in ranks[0].identity.weights:
            shares = [each.identity.weights[part] for each in ranks]
            origin = _origin(shares)
            checksum = _checksum(shares)
            version = self._version_of(shares) if part == TARGET else None
            for_peers[f"{part}weights"] = shown(origin or version or checksum or unknown)
            for_cache[f"{part}weights"] = shown(origin or checksum or unknown)
        may_last = not {DUMMY, unknown} & set(for_cache.values())
        fingerprints = [each.identity.facts | for_cache for each in ranks]
        return Named(
            ranks=ranks,
            naming=Naming(facts=for_peers, generations=generations),
            cache_name=cache_name(fingerprints, may_last=may_last),
        )

    def _version_of(self, shares: list[Weights]) -> str | None:
        """An update may replace only some tensors, so what it began from counts too."""
        is_current = all(
            share.is_whole and share.changes == self._changes_at_version.get(rank)
            for rank, share in enumerate(shares)
        )
        if self._version is None or not is_current:
            return None
        return f"version {self._version} of {shares[0].began_as or 'unread weights'}"


def _origin(shares: list[Weights]) -> str | None:
    origins = {share.origin for share in shares}
    return origins.pop() if len(origins) == 1 else None


def _checksum(shares: list[Weights]) -> str | None:
    checksums = [share.checksum for share in shares]
    if None in checksums:
        return None
    digest = sha256(repr(checksums).encode()).hexdigest()[:32]
    return (
        f"checksum {digest} over {len(shares)} ranks (a pd_model_id or weight_version replaces it)"
    )
