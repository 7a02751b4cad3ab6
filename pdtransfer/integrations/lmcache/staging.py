"""The sender's pool, from which LMCache takes the memory that it packs into."""

from __future__ import annotations

import functools
import threading
from typing import Any

from pdtransfer.core.pages import Pages
from pdtransfer.errors import PoolFull, UsageError
from pdtransfer.integrations.lmcache.objects import ChunkObject, Form, Views, outside_pool
from pdtransfer.memory.pool import Pool


class Staging:
    """LMCache takes room for all of a step's chunks before it sends one, and silently drops those
    that get none. So what the pool cannot hold is packed outside it, and passes through it later.
    """

    def __init__(self, pool: Pool, pages: Pages, timeout_s: float) -> None:
        """`pages` are the pool's free ones, of which a sender in place takes none itself."""
        self._pool = pool
        self._timeout_s = timeout_s
        self._views = Views(pool)
        self._pages = pages
        self._changed = threading.Condition()
        # So many steps have pages that will come back without the engine's help.
        self._sending = 0
        # One wait has run out, so the next ones need not be made.
        self._stalled = False
        self._closed = False

    @property
    def free_pages(self) -> int:
        return self._pages.count

    def allocate(self, form: Form) -> ChunkObject:
        # One page is kept back, as the way through for the chunks outside.
        chunk = self._take(form, keep=1)
        return outside_pool(form) if chunk is None else chunk

    def holds(self, chunk: Any) -> bool:
        return 0 <= chunk.data_ptr - self._pool.address < self._pool.nbytes

    def copy_in(self, source: Any) -> ChunkObject:
        """Copy a chunk into the pool, on the current stream."""
        meta = source.meta
        nbytes = source.get_size()
        form = Form(meta.shapes or [meta.shape], meta.dtypes or [meta.dtype], meta.fmt)
        chunk = self._take(form, keep=0)
        if chunk is None:
            raise PoolFull(
                "the sender's pool stayed full for pd_allocation_timeout_sec: raise pd_buffer_size"
            )
        # This blocks, because the source is the engine's again as soon as the put returns.
        chunk.raw_data[:nbytes].copy_(source.raw_data.view(-1).view(chunk.raw_data.dtype)[:nbytes])
        return chunk

    def lend(self) -> None:
        """A step has left, and will end in `take_back`."""
        with self._changed:
            self._sending += 1

    def take_back(self, chunks: list[ChunkObject]) -> None:
        for chunk in chunks:
            chunk.ref_count_down()
        with self._changed:
            self._sending -= 1
            self._stalled = False
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._views.clear()
            self._changed.notify_all()

    def _take(self, form: Form, keep: int) -> ChunkObject | None:
        if form.nbytes > self._pool.page_bytes:
            raise UsageError(
                f"a chunk of {form.nbytes} bytes is larger than the {self._pool.page_bytes} that "
                "LMCache's metadata gave at the start"
            )
        pages = self._pages
        with self._changed:
            if pages.count <= keep and not self._stalled:
                self._stalled = not self._changed.wait_for(
                    lambda: pages.count > keep or not self._sending or self._closed, self._timeout_s
                )
            if pages.count <= keep or self._closed:
                return None
            (page,) = pages.take(1)
            return self._views.wrap(page, form, functools.partial(self._give, page))

    def _give(self, page: int) -> None:
        with self._changed:
            self._pages.give(page)
