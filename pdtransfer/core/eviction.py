"""Which unpinned chunk gives up its page first."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container

from pdtransfer.core.arena import Arena
from pdtransfer.core.ledger import Chunk, Eviction
from pdtransfer.core.pages import Pages


class Ring(Eviction):
    """For a receiver's pool. Pages are taken round a ring, so that a request's are adjacent and
    NIXL writes them as one piece. An unpinned chunk's page counts as free."""

    def __init__(self, pages: int) -> None:
        self.pages = Pages(pages, rotate=True)
        self._unpinned: dict[int, Chunk] = {}  # by page

    def take(self, chunks: list[Chunk], evict: Callable[[Chunk], None], keep: Container) -> bool:
        if len(chunks) > self.pages.count:
            return False
        for chunk, page in zip(chunks, self.pages.take(len(chunks)), strict=True):
            if page in self._unpinned:
                evict(self._unpinned[page])
            chunk.page = page
        return True

    def give(self, chunk: Chunk) -> None:
        if self._unpinned.pop(chunk.page, None) is None:
            self.pages.give(chunk.page)

    def unpinned(self, chunk: Chunk) -> None:
        self._unpinned[chunk.page] = chunk
        self.pages.give(chunk.page)

    def pinned(self, chunk: Chunk) -> None:
        del self._unpinned[chunk.page]
        self.pages.take_page(chunk.page)


class LeastRecentlyUsed(Eviction):
    """For the cache's RAM, where the pages of different models differ in size."""

    def __init__(self, nbytes: int) -> None:
        self.arena: Arena[Chunk] = Arena(nbytes)
        self._order: OrderedDict[Chunk, None] = OrderedDict()

    def touch(self, chunk: Chunk) -> None:
        self._order[chunk] = None
        self._order.move_to_end(chunk)

    def take(self, chunks: list[Chunk], evict: Callable[[Chunk], None], keep: Container) -> bool:
        (chunk,) = chunks
        size = chunk.page_bytes
        page = self.arena.take(size, chunk) if size <= self.arena.nbytes else None
        if page is None and size <= self.arena.nbytes:
            for victim in self._victims(size, keep):
                evict(victim)
            page = self.arena.take(size, chunk)
        if page is not None:
            chunk.page = page
        return page is not None

    def give(self, chunk: Chunk) -> None:
        self._order.pop(chunk, None)
        self.arena.give(chunk.page_bytes, chunk.page)

    def unpinned(self, chunk: Chunk) -> None:
        self._order.setdefault(chunk)

    def pinned(self, chunk: Chunk) -> None:
        """It keeps its place in the order, and is passed over."""

    def _victims(self, size: int, keep: Container) -> list[Chunk]:
        """The oldest chunk that can go, with any neighbours that a larger page would cover."""
        for oldest in self._order:
            if oldest.key in keep:
                break  # better to wait for it than to evict something newer
            if not oldest.pins:
                victims = self.arena.in_the_way(size, oldest.page * oldest.page_bytes)
                if not any(each.pins or each.key in keep for each in victims):
                    return victims
        return []
