"""What each page holds, and who counts on it: in a receiver's pool, and in the cache's RAM.

A chunk that nobody pins stays readable until its page is needed. Which one goes first is up to
the ledger's `Eviction`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pdtransfer.core.states import PAGE, PageState


@dataclass(eq=False, slots=True)
class Chunk:
    key: Any
    page_bytes: int
    tokens: int = 0
    # Each part has a checksum. A receiver keeps a dict by slice, and the cache packed bytes.
    checksums: Any = None
    page: int = -1
    state: PageState = PageState.FILLING
    # The first pin is the writer's.
    pins: int = 1
    committed_bytes: int = 0
    was_read: bool = False
    # At a receiver, the parts of these slices came compressed.
    compressed: tuple[Any, ...] = ()


class Eviction(ABC):
    """Finds pages for new chunks, by choosing which unpinned ones must go."""

    @abstractmethod
    def take(self, chunks: list[Chunk], evict: Callable[[Chunk], None], keep: Container) -> bool:
        """Give each chunk its `page`, after calling `evict` on whatever was there. Return False if
        there is no room, or if it would cost a chunk whose key is in `keep`."""

    @abstractmethod
    def give(self, chunk: Chunk) -> None:
        """The chunk's page is empty now."""

    @abstractmethod
    def unpinned(self, chunk: Chunk) -> None:
        """The chunk has lost its last pin, and stays readable."""

    @abstractmethod
    def pinned(self, chunk: Chunk) -> None:
        """The chunk has a pin again."""


class Quarantine(NamedTuple):
    chunks: list[Chunk]
    until: float


class Ledger:
    def __init__(
        self,
        eviction: Eviction,
        *,
        reuse: bool = True,
        on_evict: Callable[[Chunk], None] = lambda chunk: None,
    ) -> None:
        """A ledger without `reuse` forgets a chunk as soon as nobody pins it."""
        self._eviction = eviction
        self._reuse = reuse
        self._on_evict = on_evict
        # These are the readable chunks, by key.
        self.chunks: dict[Any, Chunk] = {}
        # So many of them have each number of tokens.
        self.lengths: Counter[int] = Counter()
        # The key is the request that was writing the pages.
        self.quarantines: dict[Any, Quarantine] = {}
        # So many pages are in each of these states.
        self.filling = 0
        self.quarantined = 0

    def reserve(self, chunks: list[Chunk], keep: Container = ()) -> bool:
        """Find pages for new chunks, which the caller then pins. Return whether there was room."""
        if not self._eviction.take(chunks, self._evict, keep):
            return False
        self.filling += len(chunks)
        return True

    def commit(self, chunk: Chunk) -> Chunk:
        """Make a key readable. If another writer got there first, the pin moves to their chunk."""
        if chunk.state is PageState.FORGOTTEN:
            return chunk
        if first := self.chunks.get(chunk.key):
            self.pin(first)
            self.unpin(chunk)
            return first
        PAGE.move(chunk, PageState.READABLE)
        self.filling -= 1
        self.chunks[chunk.key] = chunk
        self.lengths[chunk.tokens] += 1
        return chunk

    def pin(self, chunk: Chunk) -> None:
        if not chunk.pins:
            self._eviction.pinned(chunk)
        chunk.pins += 1

    def unpin(self, chunk: Chunk) -> None:
        assert chunk.pins > 0
        chunk.pins -= 1
        if chunk.pins:
            return
        if chunk.state is PageState.READABLE and self._reuse:
            self._eviction.unpinned(chunk)
        else:
            self.forget(chunk)

    def forget(self, chunk: Chunk) -> None:
        """No key will lead to this chunk again. Its page comes back with its last pin."""
        if chunk.state is PageState.READABLE:
            del self.chunks[chunk.key]
            self.lengths[chunk.tokens] -= 1
            if not self.lengths[chunk.tokens]:
                del self.lengths[chunk.tokens]
            PAGE.move(chunk, PageState.FORGOTTEN)
        elif chunk.state is PageState.FILLING:
            self.filling -= 1
            PAGE.move(chunk, PageState.FORGOTTEN)
        if chunk.state is PageState.FORGOTTEN and not chunk.pins:
            self._free(chunk)

    def forget_all(self) -> None:
        for chunk in list(self.chunks.values()):
            self.forget(chunk)

    def quarantine(self, writer: Hashable, chunks: list[Chunk], until: float) -> None:
        """Nothing can cancel a write, so these pages stay out of use until `clear`."""
        for chunk in chunks:
            if chunk.state is PageState.FILLING:
                self.filling -= 1
            PAGE.move(chunk, PageState.QUARANTINED)
        self.quarantines[writer] = Quarantine(chunks, until)
        self.quarantined += len(chunks)

    def clear(self, writer: Hashable) -> int:
        """Let a writer's pages out of quarantine. Return how many there were."""
        chunks = self.quarantines.pop(writer).chunks
        self.quarantined -= len(chunks)
        for chunk in chunks:
            self._free(chunk)
        return len(chunks)

    def overdue(self, now: float) -> list[Any]:
        """List the writers whose time in quarantine is up."""
        return [writer for writer, held in self.quarantines.items() if now >= held.until]

    def _evict(self, chunk: Chunk) -> None:
        assert not chunk.pins
        self._on_evict(chunk)
        self.forget(chunk)

    def _free(self, chunk: Chunk) -> None:
        PAGE.move(chunk, PageState.FREE)
        self._eviction.give(chunk)
