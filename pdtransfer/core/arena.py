"""Room in one block of memory for chunks of several sizes, since models share a server.

A chunk of S bytes lies at a multiple of S. A client therefore sees the whole block as an ordinary
pool of its own pages, and the kernels need know nothing of other models.
"""

from __future__ import annotations

from array import array
from typing import Generic, TypeVar

from pdtransfer.core.pages import Pages
from pdtransfer.model.layout import ceil_div

T = TypeVar("T")


class _Grid(Generic[T]):
    """The whole block, seen as pages of one size."""

    def __init__(self, pages: int) -> None:
        self.free = Pages(pages, rotate=True)
        # So many chunks, of any size, touch each page.
        self.overlaps = array("I", bytes(4 * pages))
        self.owners: dict[int, T] = {}


class Arena(Generic[T]):
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.used_bytes = 0
        self._grids: dict[int, _Grid[T]] = {}

    def take(self, size: int, owner: T) -> int | None:
        """Take a free page for a chunk of that size. Return None if there is none."""
        grid = self._grids.get(size) or self._add_grid(size)
        if not grid.free.count:
            return None
        (page,) = grid.free.take(1)
        # The page is only chosen here. `_mark` takes it, in every grid.
        grid.free.give(page)
        grid.owners[page] = owner
        self._mark(size, page, 1)
        return page

    def give(self, size: int, page: int) -> None:
        del self._grids[size].owners[page]
        self._mark(size, page, -1)

    def in_the_way(self, size: int, offset: int) -> list[T]:
        """List who must go to free the page of that size at, or just before, a byte offset."""
        page = min(offset // size, self.nbytes // size - 1)
        return [
            grid.owners[other]
            for other_size, grid in self._grids.items()
            for other in self._touched(size, page, other_size)
            if other in grid.owners
        ]

    def drop_unused_sizes(self) -> None:
        self._grids = {size: grid for size, grid in self._grids.items() if grid.owners}

    def _add_grid(self, size: int) -> _Grid[T]:
        grid = _Grid[T](self.nbytes // size)
        for other_size, other in self._grids.items():
            for page in other.owners:
                self._count(grid, self._touched(other_size, page, size), 1)
        self._grids[size] = grid
        return grid

    def _mark(self, size: int, page: int, change: int) -> None:
        self.used_bytes += change * size
        for other_size, grid in self._grids.items():
            self._count(grid, self._touched(size, page, other_size), change)

    def _touched(self, size: int, page: int, other_size: int) -> range:
        """Return the pages of another size that overlap a page."""
        end = ceil_div((page + 1) * size, other_size)
        return range(page * size // other_size, min(end, self.nbytes // other_size))

    @staticmethod
    def _count(grid: _Grid[T], pages: range, change: int) -> None:
        for page in pages:
            if not grid.overlaps[page]:
                grid.free.take_page(page)
            grid.overlaps[page] += change
            if not grid.overlaps[page]:
                grid.free.give(page)
