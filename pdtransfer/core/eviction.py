"""Which unpinned chunk gives up its page first."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container

from pdtransfer.core.arena import Arena
from pdtransfer.core.ledger import Chunk, Eviction
from pdtransfer.core.pages import Pages


class Ring(Eviction):
    """A receiver's pages are taken round a ring, so that a request's are adjacent and NIXL writes
    them as one piece. An unpinned chunk's page counts as free."""

    def __init__(self, pages: int) -> None:
        self.pages = Pages(pages, rotate=True)
        self._unpinned_by_page: dict[int, Chunk] = {}

    def take(self, chunks: list[Chunk], evict: Callable[[Chunk], None], keep: Container) -> bool:
        if len(chunks) > self.pages.count:
            return False
        for chunk, page in zip(chunks, self.pages.take(len(chunks)), strict=True):
            if page in self._unpinned_by_page:
                self._vacate(page, evict)
            chunk.page = page
        return True

    def give(self, chunk: Chunk) -> None:
        if self._unpinned_by_page.pop(chunk.page, None) is None:
            self.pages.give(chunk.page)

    def unpinned(self, chunk: Chunk) -> None:
        self._unpinned_by_page[chunk.page] = chunk
        self.pages.give(chunk.page)

    def pinned(self, chunk: Chunk) -> None:
        del self._unpinned_by_page[chunk.page]
        self.pages.take_page(chunk.page)

    def _vacate(self, page: int, evict: Callable[[Chunk], None]) -> None:
        """No key may lead to a page that is about to be written."""
        evict(self._unpinned_by_page[page])


class LeastRecentlyUsed(Eviction):
    """The cache's RAM evicts in this order. The pages of different models differ in size."""

    def __init__(self, nbytes: int) -> None:
        self.arena: Arena[Chunk] = Arena(nbytes)
        self._order: OrderedDict[Chunk, None] = OrderedDict()

    def touch(self, chunk: Chunk) -> None:
        self._order[chunk] = None
        self._order.move_to_end(chunk)

    def take(self, chunks: list[Chunk], evict: Callable[[Chunk], None], keep: Container) -> bool:
        (chunk,) = chunks
        size = chunk.page_bytes
        if size > self.arena.nbytes:
            return False
        page = self.arena.take(size, chunk)
        if page is None:
            for victim in self._victims(size, keep):
                evict(victim)
            page = self.arena.take(size, chunk)
        if page is None:
            return False
        chunk.page = page
        return True

    def give(self, chunk: Chunk) -> None:
        self._order.pop(chunk, None)
        self.arena.give(chunk.page_bytes, chunk.page)

    def unpinned(self, chunk: Chunk) -> None:
        self._order.setdefault(chunk)

    def pinned(self, chunk: Chunk) -> None:
        """The chunk keeps its place in the order, and is passed over."""

    def _victims(self, size: int, keep: Container) -> list[Chunk]:
        """Find the oldest chunk that can go, and any neighbours that a larger page would cover."""
        for oldest in self._order:
            if oldest.key in keep:
                # It is better to wait for this chunk than to evict a newer one.
                break
            if not oldest.pins:
                victims = self.arena.in_the_way(size, oldest.page * oldest.page_bytes)
                if not any(each.pins or each.key in keep for each in victims):
                    return victims
        return []
