"""What each page of the receiver's pool holds, and who counts on it.

A page is filling, sealed, quarantined or empty. A sealed chunk that nobody holds stays readable,
so that a repeated prefix is not sent again, but its page counts as available. Without `reuse`
such a chunk is forgotten at once.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from pdtransfer.core.pages import Pages
from pdtransfer.model.sharding import Slice


@dataclass(eq=False, slots=True)
class Filling:
    """A page that senders may be writing. No key leads to it."""

    key: str
    page: int
    tokens: int
    missing: int  # bytes for each token that no commit has covered yet
    checksums: dict[Slice, int] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Chunk:
    """A page whose bytes have all landed."""

    key: str
    page: int
    tokens: int
    checksums: dict[Slice, int]
    holders: int = 1
    read: bool = False


class Ledger:
    def __init__(self, pages: int, reuse: bool = True) -> None:
        self._reuse = reuse
        self.pages = Pages(pages, rotate=True)
        self.reserved = 0  # promised to admitted requests, but not yet taken
        self.filling = 0
        self.quarantined = 0
        self.held = 0
        self.chunks: dict[str, Chunk] = {}
        self._by_page: list[Chunk | None] = [None] * pages
        self._lengths: dict[int, int] = {}

    @property
    def available(self) -> int:
        # A reader may hold an idle chunk whose page a reservation was counting on.
        return max(0, self.pages.count - self.reserved)

    def lengths(self) -> list[int]:
        """The token counts that chunks here have, longest first."""
        return sorted(self._lengths, reverse=True)

    def is_held(self, key: str) -> bool:
        chunk = self.chunks.get(key)
        return chunk is not None and chunk.holders > 0

    def hold(self, chunk: Chunk) -> None:
        if not chunk.holders:
            self.pages.take_page(chunk.page)
            self.held += 1
        chunk.holders += 1

    def release(self, chunk: Chunk) -> None:
        assert chunk.holders > 0
        chunk.holders -= 1
        if not chunk.holders:
            self.held -= 1
            self.pages.give(chunk.page)
            if not self._reuse:
                self.forget(chunk)

    def take(self, count: int) -> list[int]:
        """Pages to fill. The idle chunks in them are forgotten."""
        pages = self.pages.take(count)
        for page in pages:
            if chunk := self._by_page[page]:
                self.forget(chunk)
        self.filling += count
        return pages

    def seal(self, filling: Filling) -> Chunk:
        """Make a key readable, and hold it. If another request got there first, share theirs."""
        self.filling -= 1
        if chunk := self.chunks.get(filling.key):
            self.pages.give(filling.page)
            self.hold(chunk)
            return chunk
        chunk = Chunk(filling.key, filling.page, filling.tokens, filling.checksums)
        self.chunks[chunk.key] = self._by_page[chunk.page] = chunk
        self._lengths[chunk.tokens] = self._lengths.get(chunk.tokens, 0) + 1
        self.held += 1
        return chunk

    def forget(self, chunk: Chunk) -> None:
        """Make a key unreadable. Its page comes back when its holders let go."""
        if self._by_page[chunk.page] is not chunk:
            return
        self._by_page[chunk.page] = None
        del self.chunks[chunk.key]
        self._lengths[chunk.tokens] -= 1
        if not self._lengths[chunk.tokens]:
            del self._lengths[chunk.tokens]

    def forget_all(self) -> None:
        for chunk in list(self.chunks.values()):
            self.forget(chunk)

    def quarantine(self, filling: Filling) -> None:
        self.filling -= 1
        self.quarantined += 1

    def clear(self, page: int) -> None:
        """Let a page out of quarantine."""
        self.quarantined -= 1
        self.pages.give(page)

    def check(self) -> None:
        """Assert that the pages add up."""
        assert min(self.reserved, self.filling, self.quarantined, self.held) >= 0
        assert self.pages.count + self.filling + self.quarantined + self.held == self.pages.total
        assert sum(self._lengths.values()) == len(self.chunks)
        for chunk in self.chunks.values():
            assert self._by_page[chunk.page] is chunk
            assert (chunk.page in self.pages) == (chunk.holders == 0)
