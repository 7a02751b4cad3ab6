"""LMCache's allocator interface, over the sender's pool."""

from __future__ import annotations

from typing import Any

from pdtransfer.integrations.lmcache import objects
from pdtransfer.integrations.lmcache.compat import Allocator, MemoryFormat
from pdtransfer.integrations.lmcache.objects import ChunkObject, Form
from pdtransfer.integrations.lmcache.staging import Staging


class ChunkAllocator(Allocator):
    def __init__(self, staging: Staging | None, default_format: Any) -> None:
        """An engine that does not send has no `staging`, but may store for its other backends."""
        self._allocate = staging.allocate if staging else objects.outside_pool
        self._default_format = default_format

    def allocate(
        self, shapes: Any, dtypes: Any, fmt: Any = None, allocator_type: str | None = None
    ) -> ChunkObject:
        if fmt is None or fmt is MemoryFormat.UNDEFINED:
            fmt = self._default_format
        shapes, dtypes = self._adapt_shapes_and_dtypes(shapes, dtypes)
        return self._allocate(Form(shapes, dtypes, fmt))

    def batched_allocate(
        self,
        shapes: Any,
        dtypes: Any,
        batch_size: int,
        fmt: Any = None,
        allocator_type: str | None = None,
    ) -> list[ChunkObject]:
        return [self.allocate(shapes, dtypes, fmt) for _ in range(batch_size)]

    def free(self, memory_obj: ChunkObject, allocator_type: str | None = None) -> None:
        objects.free(memory_obj)

    def batched_free(
        self,
        memory_objs: list[ChunkObject],
        allocator_type: str | None = None,
        update_stats: bool = True,
    ) -> None:
        for memory_obj in memory_objs:
            objects.free(memory_obj)
