"""Follows which of an engine's chunks the cache has in RAM and on SSD, so that routers can be told.

The server is asked about a few of them at a time, in rounds. So it keeps nothing for any engine,
and an eviction, a clear, a restart and another engine's save all show in the same way.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic
from typing import Generic, NamedTuple, TypeVar

from pdtransfer.cache.format.messages import Tier

About = TypeVar("About")

# At most so many chunks are followed, which is eight million tokens. The least recent are dropped.
MOST_CHUNKS = 1 << 15
_ASKED_AT_ONCE = 2048
ASK_EVERY_S = 0.2
_NOWHERE = Tier(0)


@dataclass(slots=True)
class _Chunk(Generic[About]):
    # This is its place in its prompt.
    index: int
    parent: bytes | None
    about: About
    # It has been told to be in these tiers.
    tiers: Tier = _NOWHERE


class Move(NamedTuple):
    """A chunk has entered a tier, or has left it."""

    about: object
    tier: Tier
    is_stored: bool


class Whereabouts(Generic[About]):
    def __init__(self, ask: Callable[[list[bytes]], Future[bytes]]) -> None:
        """`ask` gives a byte of `Tier` flags for each key."""
        self._ask = ask
        self._chunks: OrderedDict[bytes, _Chunk[About]] = OrderedDict()
        self._moves: list[Move] = []
        # This round has yet to ask about these. The last come first.
        self._round: list[bytes] = []
        self._asked: list[bytes] = []
        self._answer: Future[bytes] | None = None
        self._ask_at = 0.0
        # An idle engine takes steps until a whole round has followed the last change.
        self._has_changed = False
        self._owes_round = False

    @property
    def is_busy(self) -> bool:
        return self._has_changed or self._owes_round or bool(self._moves)

    def follow(self, keys: Sequence[bytes], describe: Callable[[int], About]) -> None:
        """Follow a prompt's chunks. `describe` is given the index of each that is new."""
        for index, key in reversed(list(enumerate(keys))):  # A head is dropped after its tail.
            if key not in self._chunks:
                parent = keys[index - 1] if index else None
                self._chunks[key] = _Chunk(index=index, parent=parent, about=describe(index))
            self._chunks.move_to_end(key)
        while len(self._chunks) > MOST_CHUNKS:
            _, oldest = self._chunks.popitem(last=False)
            self._move(oldest, _NOWHERE)
        self.doubt()

    def doubt(self) -> None:
        """The cache may have changed."""
        self._has_changed = bool(self._chunks)

    def begin_anew(self) -> None:
        """The routers have forgotten all that they were told."""
        for chunk in self._chunks.values():
            chunk.tiers = _NOWHERE
        self._moves.clear()
        self._round.clear()
        self._answer = None
        self.doubt()

    def drop_all(self) -> None:
        """The engine has no more use for any of these chunks."""
        while self._chunks:
            _, chunk = self._chunks.popitem()
            self._move(chunk, _NOWHERE)

    def take_moves(self) -> Iterator[Move]:
        """Call this at each step. A chunk is told of after those that precede it in its prompt."""
        if self._answer is not None and self._answer.done():
            self._hear(b"" if self._answer.exception() else self._answer.result())
            self._answer = None
        if self._answer is None and monotonic() >= self._ask_at:
            self._ask_next()
        moves = self._moves
        self._moves = []
        return iter(moves)

    def _hear(self, answer: bytes) -> None:
        """A server that is away has nothing."""
        for key, tiers in zip(self._asked, answer.ljust(len(self._asked), b"\0"), strict=False):
            chunk = self._chunks.get(key)
            if chunk is None or chunk.tiers == tiers:
                continue
            # A router drops a block whose parent it does not know.
            parent = self._chunks.get(chunk.parent) if chunk.parent else None
            if chunk.tiers or parent is None or parent.tiers:
                self._move(chunk, Tier(tiers))
        if not self._round:
            self._owes_round = False

    def _ask_next(self) -> None:
        if not self._round:
            self._round = sorted(self._chunks, key=lambda key: -self._chunks[key].index)
            self._owes_round = self._has_changed and bool(self._round)
            self._has_changed = False
        self._asked = self._round[: -_ASKED_AT_ONCE - 1 : -1]
        del self._round[-_ASKED_AT_ONCE:]
        self._ask_at = monotonic() + ASK_EVERY_S
        if self._asked:
            self._answer = self._ask(self._asked)

    def _move(self, chunk: _Chunk[About], tiers: Tier) -> None:
        for tier in Tier:
            if (tier in tiers) != (tier in chunk.tiers):
                self._moves.append(Move(about=chunk.about, tier=tier, is_stored=tier in tiers))
        chunk.tiers = tiers
