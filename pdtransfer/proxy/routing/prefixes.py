"""Which prefixes an engine probably has."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class PrefixCache:
    """An LRU set of block ids."""

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self._blocks: OrderedDict[Hashable, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def match(self, blocks: Sequence[Hashable]) -> int:
        """Count the leading blocks that are present."""
        held = self._blocks
        for count, block in enumerate(blocks):
            if block not in held:
                return count
        return len(blocks)

    def add(self, blocks: Sequence[Hashable]) -> None:
        held = self._blocks
        for block in reversed(blocks):  # As in engines, a tail is evicted before its head.
            held[block] = None
            held.move_to_end(block)
        while len(held) > self.capacity:
            held.popitem(last=False)
