"""The fingerprint under which one rank pairs."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING

from pdtransfer.integrations.vllm.identity.facts import fingerprint, shown
from pdtransfer.integrations.vllm.orders import TARGET, Identity, Naming

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from pdtransfer.integrations.vllm.identity.loaded import Loaded
    from pdtransfer.integrations.vllm.worker.tensors import KVTensors


class RankIdentity:
    """A rank knows weights only by their origin. Any others match nobody's, until the scheduler
    has heard all ranks and names them."""

    def __init__(self, vllm: VllmConfig, tensors: KVTensors, loaded: Loaded) -> None:
        self._vllm = vllm
        self._tensors = tensors
        self._loaded = loaded
        self.renew()

    def renew(self) -> None:
        weights = self._loaded.weights()
        unknown = f"unknown, or being replaced ({uuid.uuid4().hex})"
        names = {part: share.origin or unknown for part, share in weights.items()}
        facts = fingerprint(self._vllm, names[TARGET], self._tensors.traits)
        facts |= {f"{part}weights": shown(name) for part, name in names.items()}
        self.own = Identity(
            name=self._tensors.model,
            facts=facts,
            weights=weights,
            generation=self._loaded.generation,
        )
        self.facts = facts
        self.is_named = False  # The scheduler's names for the cache are of these very weights.

    def take(self, naming: Naming) -> bool:
        """Take the scheduler's names, unless they come too late. Return whether `facts` changed."""
        if naming.generations[self._tensors.ranks.rank] != self.own.generation:
            return False
        before = self.facts
        self.facts = self.own.facts | naming.facts
        self.is_named = True
        return self.facts != before
