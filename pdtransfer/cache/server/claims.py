"""The cache server's record of a lookup or a reservation, and how either gets room in RAM."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format.entry import Name
from pdtransfer.cache.tiers.remote import RemoteTier
from pdtransfer.cache.tiers.resharding import Recipe
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.core.actions import Caller
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.states import ClaimState
from pdtransfer.model.keys import KEY_BYTES

# A claim waits so long for the other tiers to catch up, while the engine keeps its blocks.
ROOM_WAIT_S = 1.0
# A lookup waits so long for the next chunk from one of them.
READ_WAIT_S = 10.0


@dataclass(eq=False, slots=True)
class Claim:
    """A lookup or a reservation, from its request until the client finishes it."""

    caller: Caller
    request: wire.CacheLookup | wire.CacheReserve
    arrived: float
    deadline: float
    state: ClaimState = ClaimState.WAITING
    pinned: dict[Name, Chunk] = field(default_factory=dict)
    # All of these chunks count as used by the claim.
    prefix: list[Name] = field(default_factory=list)

    # ---- a lookup's fields

    # The remote store has been asked about these chunks, and has some of them.
    asked: set[Name] = field(default_factory=set)
    in_remote: set[Name] = field(default_factory=set)
    is_asking: bool = False
    is_searched: bool = False
    # The search has found these. They are in the order of chunks, and then of shards.
    wanted: list[Name] = field(default_factory=list)
    # Those of the wanted that must be built from other shards have a recipe.
    recipes: dict[Name, Recipe] = field(default_factory=dict)
    # So many of the wanted are in RAM.
    ready: int = 0
    # So many more were found, for which RAM has no room.
    beyond: int = 0
    brought_bytes: int = 0
    # A survey has found the chunks with these indexes.
    held: list[int] = field(default_factory=list)

    # ---- a reservation's fields

    filling: list[Chunk] = field(default_factory=list)
    # The answer so far has a page or SKIP for each chunk.
    pages: list[int] = field(default_factory=list)
    # What the client would save is from before a clear.
    cleared: bool = False


@dataclass(slots=True)
class Answer:
    """The fields of a `CacheResponse` that answer a claim."""

    count: int = 0
    slots: list[int] = field(default_factory=list)
    checksums: list[bytes] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    held: list[int] = field(default_factory=list)


class Room:
    """Gives claims their pages and pins. As a container, a Room has the names that should not be
    evicted yet, because they are still to be stored."""

    def __init__(self, tiers: Tiers, remote: RemoteTier | None) -> None:
        self._tiers = tiers
        self._remote = remote

    def __contains__(self, name: object) -> bool:
        assert isinstance(name, bytes)
        return self._tiers.is_unwritten(name) or bool(self._remote and name in self._remote.unsent)

    @property
    def is_writing(self) -> bool:
        has_unsent = self._remote and self._remote.unsent_chunks
        return bool(has_unsent or any(drive.unwritten for drive in self._tiers.drives))

    def is_stored(self, name: Name, now: float) -> bool:
        """Whether a chunk could be brought back if RAM lost it."""
        tiers = self._tiers
        if tiers.has_readable_file(name) and not tiers.is_unwritten(name):
            return True
        return bool(self._remote and self._remote.holds(name, now))

    def pin(self, claim: Claim, names: Iterable[Name]) -> None:
        """Pin those of these chunks that are in RAM."""
        for chunk in filter(None, map(self._tiers.ram.chunks.get, names)):
            if chunk.key not in claim.pinned:
                self._tiers.ram.pin(chunk)
                claim.pinned[chunk.key] = chunk

    def unpin(self, claim: Claim, names: Iterable[Name]) -> None:
        for name in names:
            if chunk := claim.pinned.pop(name, None):
                self._tiers.ram.unpin(chunk)

    def take(self, name: Name, nbytes: int, hurry: bool) -> Chunk | None:
        """Find a page. Only in a hurry may that cost a chunk which is still to be stored."""
        return self._tiers.reserve(name, nbytes, keep=() if hurry else self)

    def give_way(self, claim: Claim, names: Iterable[Name], now: float) -> bool:
        """A prompt can be longer than RAM, so its claim unpins chunks that can be had again.
        Return whether there were any."""
        pinned = filter(claim.pinned.__contains__, names)
        resharded = self._tiers.resharded
        stored = [name for name in pinned if name in resharded or self.is_stored(name, now)]
        self.unpin(claim, stored)
        return bool(stored)


def names_of(shard: str, keys: bytes) -> list[Name]:
    prefix = bytes.fromhex(shard)
    ends = range(KEY_BYTES, len(keys) + 1, KEY_BYTES)
    return [prefix + keys[end - KEY_BYTES : end] for end in ends]
