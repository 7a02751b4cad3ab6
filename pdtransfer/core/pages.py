"""Hands out page numbers, adjacent ones where it can, since NIXL charges by the descriptor."""

from __future__ import annotations


class Pages:
    def __init__(self, total: int, *, rotate: bool) -> None:
        """Pages that `rotate` are taken round the ring, so the longest unused goes first.

        Otherwise the lowest go first, and stay warm in the processor's cache.
        """
        self.total = total
        # So many pages are free.
        self.count = total
        self._rotate = rotate
        # Each page has one byte, which is 1 while it is free.
        self._open = bytearray(b"\1" * total)
        self._cursor = 0

    def __contains__(self, page: int) -> bool:
        return bool(self._open[page])

    def take(self, count: int) -> list[int]:
        assert 0 < count <= self.count
        first = self._find(b"\1" * count, self._cursor)
        if first >= 0:
            pages = list(range(first, first + count))
            self._open[first : first + count] = bytes(count)
        else:
            pages = []
            page = self._cursor
            for _ in range(count):
                page = self._find(b"\1", page)
                self._open[page] = 0
                pages.append(page)
        self.count -= count
        if self._rotate:
            self._cursor = pages[-1] + 1
        return pages

    def take_page(self, page: int) -> None:
        assert self._open[page]
        self._open[page] = 0
        self.count -= 1

    def give(self, page: int) -> None:
        assert not self._open[page]
        self._open[page] = 1
        self.count += 1

    def _find(self, run: bytes, start: int) -> int:
        found = self._open.find(run, start)
        return found if found >= 0 else self._open.find(run)
