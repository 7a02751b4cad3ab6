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

ROOM_WAIT_S = 1.0  # for the other tiers to catch up, while the engine keeps its blocks
READ_WAIT_S = 10.0  # for the next chunk from one of them


@dataclass(eq=False, slots=True)
class Claim:
    """From its request until the client finishes it."""

    caller: Caller
    request: wire.CacheLookup | wire.CacheReserve
    arrived: float
    deadline: float
    state: ClaimState = ClaimState.WAITING
    pinned: dict[Name, Chunk] = field(default_factory=dict)
    prefix: list[Name] = field(default_factory=list)  # all that counts as used by it
    # A lookup's.
    has_asked: bool = False  # the remote store
    in_remote: set[Name] | None = None  # its answer
    is_searched: bool = False
    wanted: list[Name] = field(default_factory=list)  # chunk by chunk, and then by shard
    recipes: dict[Name, Recipe] = field(default_factory=dict)  # for those made of other shards
    ready: int = 0  # how many of the wanted are in RAM
    beyond: int = 0  # how many more there are, for which RAM has no room
    brought_bytes: int = 0
    held: list[int] = field(default_factory=list)  # the chunks that a survey has found
    # A reservation's.
    filling: list[Chunk] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)  # its answer so far
    cleared: bool = False  # what it would save is from before a clear


class Room:
    """As a container, it has the names that should not be evicted yet."""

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
        """Whether it could be brought back if RAM lost it."""
        tiers = self._tiers
        if tiers.has_readable_file(name) and not tiers.is_unwritten(name):
            return True
        return bool(self._remote and self._remote.holds(name, now))

    def pin(self, claim: Claim, names: Iterable[Name]) -> None:
        """Those that are in RAM."""
        for chunk in filter(None, map(self._tiers.ram.chunks.get, names)):
            if chunk.key not in claim.pinned:
                self._tiers.ram.pin(chunk)
                claim.pinned[chunk.key] = chunk

    def unpin(self, claim: Claim, names: Iterable[Name]) -> None:
        for name in names:
            if chunk := claim.pinned.pop(name, None):
                self._tiers.ram.unpin(chunk)

    def take(self, name: Name, nbytes: int, hurry: bool) -> Chunk | None:
        """Only in a hurry may a page cost a chunk that is still to be stored."""
        return self._tiers.reserve(name, nbytes, () if hurry else self)

    def give_way(self, claim: Claim, names: Iterable[Name], now: float) -> bool:
        """A prompt can be longer than RAM, so it unpins its own chunks that can be had again.
        Returns whether there were any."""
        pinned = filter(claim.pinned.__contains__, names)
        resharded = self._tiers.resharded
        stored = [name for name in pinned if name in resharded or self.is_stored(name, now)]
        self.unpin(claim, stored)
        return bool(stored)


def names_of(shard: str, keys: bytes) -> list[Name]:
    prefix = bytes.fromhex(shard)
    ends = range(KEY_BYTES, len(keys) + 1, KEY_BYTES)
    return [prefix + keys[end - KEY_BYTES : end] for end in ends]
