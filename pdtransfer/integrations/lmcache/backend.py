"""LMCache's storage backend interface, over an Outbox and an Inbox."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import torch

from pdtransfer.core.base import log
from pdtransfer.errors import ConfigError, PDError, UsageError
from pdtransfer.integrations.lmcache import compat
from pdtransfer.integrations.lmcache.allocator import ChunkAllocator
from pdtransfer.integrations.lmcache.inbox import Inbox
from pdtransfer.integrations.lmcache.keys import Identity, is_shared
from pdtransfer.integrations.lmcache.objects import ChunkObject, Form
from pdtransfer.integrations.lmcache.outbox import Outbox
from pdtransfer.integrations.lmcache.settings import (
    describe,
    engine_device,
    fingerprint_of,
    read_config,
)
from pdtransfer.memory.stream import Stream
from pdtransfer.runtime.receiving import Receiving
from pdtransfer.runtime.sending import Sending
from pdtransfer.stats import Stats

# A key is LMCache's CacheEngineKey.
Key = Any


class PDBackend(compat.Backend):
    """LMCache builds this, with the keyword arguments if it is one of `storage_plugins`."""

    def __init__(
        self,
        config: Any,
        metadata: Any,
        *,
        dst_device: str | None = None,
        local_cpu_backend: Any = None,
        loop: Any = None,
    ) -> None:
        try:
            self._start(config, metadata, dst_device, local_cpu_backend, as_plugin=loop is not None)
        except PDError as error:
            if not compat.is_under_vllm(metadata):
                raise
            compat.stop_engine(error)

    def _start(
        self, config: Any, metadata: Any, dst_device: str | None, local: Any, *, as_plugin: bool
    ) -> None:
        settings = read_config(config, as_plugin=as_plugin)
        identity = Identity.of(metadata)
        if identity is None and compat.is_under_vllm(metadata) and metadata.role != "scheduler":
            raise ConfigError(
                "LMCache's keys hold no cache_salt, LoRA adapter or digest of the weights, so one "
                "request could get another's KV. Set PDTRANSFER_LMCACHE=1 in each of vLLM's "
                "processes, which adds them, and list pdtransfer in VLLM_PLUGINS if that is set"
            )
        device = engine_device(settings)
        super().__init__(dst_device or str(device))
        # LMCache's storage manager reads this.
        self.pd_config = SimpleNamespace(role=settings.pd_role)
        self._metadata = metadata
        self._device = device
        self._local = local
        formats = compat.MemoryFormat
        self._format = formats.KV_MLA_FMT if metadata.use_mla else formats.KV_2LTD
        # LMCache keeps what a plugin hands over in its CPU cache, which must not tie up our pages.
        self._hands_over_copies = local is not None and config.local_cpu
        self._remove_drops_reference = compat.remove_drops_reference(config)
        self._handed_over: WeakValueDictionary[tuple[int, str], ChunkObject] = WeakValueDictionary()
        self._puts: dict[Future[None], Sequence[Key]] = {}
        # This wraps the CUDA stream on which LMCache packs.
        self._packing: Stream | None = None
        self.outbox: Outbox | None = None
        self.inbox: Inbox | None = None
        alone = compat.first_rank_only(config, metadata)
        if metadata.role != "scheduler" and (metadata.is_first_rank() or not alone):
            layout = describe(settings, metadata, alone=alone)
            # Keys that we have not made may not tell one tenant's chunks from another's.
            reuse = identity is not None and identity.reuse
            try:
                if settings.pd_role != "sender":
                    self.inbox = Inbox(settings, layout, device, self._form, reuse=reuse)
                if settings.pd_role != "receiver":
                    self.outbox = Outbox(settings, layout, device, alone=alone)
            except BaseException:
                self.close()
                raise
        if identity:
            identity.listeners.append(functools.partial(self._take_fingerprint, identity))
        staging = self.outbox.staging if self.outbox else None
        self._allocator = ChunkAllocator(staging, self._format)
        log.info("pdtransfer is LMCache's PD backend, as %s", settings.pd_role)

    def _take_fingerprint(self, identity: Identity) -> None:
        for runtime in self._runtimes():
            runtime.reset(fingerprint_of(runtime.layout, identity))

    def _runtimes(self) -> list[Sending | Receiving]:
        return [box.runtime for box in (self.outbox, self.inbox) if box]

    def __str__(self) -> str:
        return "PDBackend"

    # ---- memory

    def initialize_allocator(self, config: Any, metadata: Any) -> ChunkAllocator:
        return self._allocator

    def get_memory_allocator(self) -> ChunkAllocator:
        return self._allocator

    def get_allocator_backend(self) -> Any:
        return self if self._local is None else self._local

    def allocate(
        self,
        shapes: Any,
        dtypes: Any,
        fmt: Any = None,
        eviction: bool = True,
        busy_loop: bool = True,
    ) -> ChunkObject:
        return self._allocator.allocate(shapes, dtypes, fmt)

    def batched_allocate(
        self,
        shapes: Any,
        dtypes: Any,
        batch_size: int,
        fmt: Any = None,
        eviction: bool = True,
        busy_loop: bool = True,
    ) -> list[ChunkObject]:
        return self._allocator.batched_allocate(shapes, dtypes, batch_size, fmt)

    def calculate_chunk_budget(self) -> int:
        box = self.outbox or self.inbox
        return box.runtime.pool.pages if box else 0

    # ---- sending

    def batched_submit_put_task(
        self,
        keys: Sequence[Key],
        memory_objs: Sequence[Any],
        transfer_spec: Any = None,
        on_complete_callback: Callable[[Key], None] | None = None,
    ) -> list[Future[None]] | None:
        """The one Future ends when the receiver has the chunks, or fails with a PDError."""
        self._follow_packing()
        if transfer_spec is None:
            return None
        if not all(map(is_shared, keys)):
            # The request is sent all the same, with no chunks, since a proxy waits to hear of it.
            keys = []
            memory_objs = []
        future: Future[None]
        try:
            if self.outbox is None:
                raise UsageError("it has a disagg_spec, but pd_role is not sender or both")
            names = [key.to_string() for key in keys]
            future = self.outbox.put(transfer_spec, names, memory_objs)
        except PDError as error:
            # The spec comes from a client, and an exception here would end the whole engine.
            log.error("request %.80r is not sent: %s", getattr(transfer_spec, "req_id", ""), error)
            future = Future()
            future.set_exception(error)
        self._puts[future] = keys
        future.add_done_callback(functools.partial(self._put_ended, on_complete_callback))
        return [future]

    async def async_batched_submit_put_task(
        self,
        keys: Sequence[Key],
        memory_objs: Sequence[Any],
        transfer_spec: Any = None,
        on_complete_callback: Callable[[Key], None] | None = None,
    ) -> None:
        self.batched_submit_put_task(keys, memory_objs, transfer_spec, on_complete_callback)

    def exists_in_put_tasks(self, key: Key) -> bool:
        return any(key in keys for keys in list(self._puts.values()))

    def _follow_packing(self) -> None:
        """LMCache packs on a stream of its own, and does not wait for it."""
        if self._device.type != "cuda":
            return
        if self._packing is None:
            stream = compat.store_stream(self._metadata)
            if stream is not None:
                self._packing = Stream(self._device, 1, torch_stream=stream)
        if self._packing:
            self._packing.fence()
        else:
            torch.cuda.synchronize(self._device)

    def _put_ended(self, callback: Callable[[Key], None] | None, future: Future[None]) -> None:
        keys = self._puts.pop(future)
        if callback is None or future.exception():
            return
        for key in keys:
            try:
                callback(key)
            except Exception:
                log.exception("on_complete_callback failed")

    # ---- receiving

    def contains(self, key: Key, pin: bool = False) -> bool:
        return self.batched_contains([key], pin) == 1

    def batched_contains(self, keys: Sequence[Key], pin: bool = False) -> int:
        if self.inbox is None:
            return 0
        if keys and not is_shared(keys[0]):
            # This request's prefiller has sent no chunks either.
            self.inbox.runtime.end_empty_request()
            return 0
        return self.inbox.runtime.count_keys([key.to_string() for key in keys], pin=pin)

    def pin(self, key: Key) -> bool:
        return self.contains(key, pin=True)

    def unpin(self, key: Key) -> bool:
        return self.inbox is not None and self.inbox.runtime.unpin_key(key.to_string())

    def get_blocking(self, key: Key) -> Any:
        return self._get([key], whole_prompt=False)[0]

    def batched_get_blocking(self, keys: Sequence[Key]) -> list[Any]:
        """Return the chunks. None stands for the first chunk that is missing or damaged, and for
        all after it."""
        return self._get(keys, whole_prompt=True)

    def remove(self, key: Key, force: bool = True) -> bool:
        """The engine removes what it has read. That ends its own use, and no other request's."""
        chunk = self._handed_over.pop((threading.get_ident(), key.to_string()), None)
        if chunk is None or not chunk.is_valid():
            return self.inbox is not None and bool(self.inbox.runtime.drop_keys([key.to_string()]))
        if self._remove_drops_reference:
            chunk.ref_count_down()
        return True

    def clear(self) -> int:
        """Forget the chunks that no request counts on. Return how many tokens they held."""
        return sum(self.inbox.runtime.drop_keys()) if self.inbox else 0

    def touch_cache(self) -> None:
        """Pages are reused in the order of their arrival, whatever has been looked up."""

    def _get(self, keys: Sequence[Key], whole_prompt: bool) -> list[Any]:
        names = [key.to_string() for key in keys]
        chunks = self.inbox.read(names, whole_prompt=whole_prompt) if self.inbox else []
        if self._hands_over_copies:
            chunks = [self._local_copy(chunk) for chunk in chunks]
        else:
            thread = threading.get_ident()
            for name, chunk in zip(names, chunks, strict=False):
                self._handed_over[thread, name] = chunk
        return chunks + [None] * (len(keys) - len(chunks))

    def _local_copy(self, chunk: ChunkObject) -> Any:
        meta = chunk.meta
        nbytes = chunk.get_size()
        copy = self._local.allocate(meta.shapes, meta.dtypes, meta.fmt, busy_loop=False)
        if copy is not None:
            copy.raw_data[:nbytes].copy_(chunk.raw_data[:nbytes])
        chunk.ref_count_down()
        return copy

    def _form(self, tokens: int) -> Form:
        return Form(self._metadata.get_shapes(tokens), self._metadata.get_dtypes(), self._format)

    # ---- both

    def cancel_request(self, req_id: str) -> None:
        if self.outbox:
            self.outbox.runtime.cancel(req_id)
        if self.inbox:
            self.inbox.runtime.drop_request(req_id)

    def stats(self) -> dict[str, Stats]:
        """Return the figures of each role that this rank has, under "sender" and "receiver"."""
        return {runtime.role: runtime.stats() for runtime in self._runtimes()}

    def close(self) -> None:
        """Fail what is unfinished, and return within pd_shutdown_timeout_sec."""
        # The two roles close side by side, so that they share one timeout.
        closing = threading.Thread(target=self.inbox.close if self.inbox else None, daemon=True)
        closing.start()
        if self.outbox:
            self.outbox.close()
        # The inbox's `close` has its own deadline.
        closing.join()
