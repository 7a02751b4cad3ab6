"""How many of a prefiller's blocks the requests for one decoder may hold.

A request keeps its blocks until its decoder has loaded it. So that a full or paused decoder starves
no other, it may hold half of the blocks that the others leave, or else just one request.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from pdtransfer.core.limits import share
from pdtransfer.core.messages import Address

# A decoder is known by its ranks' addresses. A held request's is not known yet, and has none.
Decoder = tuple[Address, ...]


class Shares:
    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._taken: dict[Hashable, tuple[Decoder, int]] = {}
        self._by_decoder: Counter[Decoder] = Counter()
        self._in_all = 0
        # A request for each of these has had to wait in this step.
        self._refused: set[Decoder] = set()

    def may_take(self, decoder: Decoder, blocks: int) -> bool:
        """Tell whether a request may begin. None overtakes an earlier one for its decoder."""
        own = self._by_decoder[decoder]
        others = self._in_all - own
        if decoder and own and own + blocks > share(self._blocks - others):
            self._refused.add(decoder)
        return decoder not in self._refused

    def take(self, save: Hashable, decoder: Decoder, blocks: int) -> None:
        if save not in self._taken:
            self._taken[save] = decoder, blocks
            self._by_decoder[decoder] += blocks
            self._in_all += blocks

    def give_back(self, save: Hashable) -> None:
        if save not in self._taken:
            return
        decoder, blocks = self._taken.pop(save)
        self._in_all -= blocks
        self._by_decoder[decoder] -= blocks
        if not self._by_decoder[decoder]:
            del self._by_decoder[decoder]

    def end_step(self) -> None:
        self._refused.clear()
