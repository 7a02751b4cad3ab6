"""LMCache's memory objects, as views of a pool's pages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pdtransfer.integrations.lmcache.compat import MemoryObjMetadata, TensorMemoryObj
from pdtransfer.memory.pool import Pool


class Form(NamedTuple):
    """A chunk's shape and dtype for each group of layers, and its MemoryFormat."""

    shapes: list[torch.Size]
    dtypes: list[torch.dtype]
    fmt: Any

    @property
    def nbytes(self) -> int:
        parts = zip(self.shapes, self.dtypes, strict=True)
        return sum(shape.numel() * dtype.itemsize for shape, dtype in parts)


class ChunkObject(TensorMemoryObj):
    """`on_free` is called once, when the last reference has gone."""

    def __init__(
        self,
        memory: torch.Tensor,
        form: Form,
        pool: Pool | None = None,
        page: int = -1,
        view: torch.Tensor | None = None,
        on_free: Callable[[], None] | None = None,
    ) -> None:
        shapes, dtypes, fmt = form
        metadata = MemoryObjMetadata(
            shapes[0], dtypes[0], page, memory.nbytes, 1, fmt=fmt, shapes=shapes, dtypes=dtypes
        )
        super().__init__(memory, metadata, _Freer)
        self.pool = pool
        self._view = view
        self.on_free = on_free

    @property
    def tensor(self) -> torch.Tensor | None:
        # LMCache asks several times for each chunk, and its own property makes three views a time.
        return self._view if self.valid and self._view is not None else super().tensor


class _Freer:
    """All that LMCache asks of an object's parent allocator."""

    @staticmethod
    def free(chunk: ChunkObject, allocator_type: str | None = None) -> None:
        on_free = chunk.on_free
        chunk.on_free = None
        chunk.invalidate()
        if on_free:
            on_free()


class Views:
    """Makes objects over one pool. A page keeps its view for as long as its form stays."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._pages: dict[int, tuple[Form, torch.Tensor, torch.Tensor | None]] = {}

    def wrap(self, page: int, form: Form, on_free: Callable[[], None]) -> ChunkObject:
        known_form, memory, view = self._pages.get(page) or self._new_views(page, form)
        if known_form != form:
            _, memory, view = self._new_views(page, form)
        return ChunkObject(
            memory=memory, form=form, pool=self._pool, page=page, view=view, on_free=on_free
        )

    def _new_views(self, page: int, form: Form) -> tuple[Form, torch.Tensor, torch.Tensor | None]:
        # With MLA, LMCache broadcasts this memory to ranks that expect just the chunk's bytes.
        memory = self._pool.tensor[page, : form.nbytes]
        view = None
        if len(form.shapes) == 1:
            view = memory.view(form.dtypes[0]).view(form.shapes[0])
        self._pages[page] = form, memory, view
        return form, memory, view

    def clear(self) -> None:
        self._pages.clear()


def free(chunk: ChunkObject) -> None:
    _Freer.free(chunk)


def outside_pool(form: Form) -> ChunkObject:
    """Make a chunk in host memory, since the engine leaves none free on the GPU."""
    # LMCache's kernels need host memory to be pinned.
    pinned = torch.cuda.is_available()
    return ChunkObject(torch.empty(form.nbytes, dtype=torch.uint8, pin_memory=pinned), form)
