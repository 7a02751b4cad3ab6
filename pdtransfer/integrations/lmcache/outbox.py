"""A sender of chunks that LMCache has packed into the pool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core.base import SendFuture
from pdtransfer.core.send.outbound import Outbound
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import PDError, UsageError
from pdtransfer.integrations.lmcache.objects import ChunkObject
from pdtransfer.integrations.lmcache.staging import Staging
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.sending import Sending

_SPEC_FIELDS = ("req_id", "receiver_host", "receiver_init_port", "receiver_alloc_port")
_MOST_KEY_CHARS = 448  # the wire's limit


@dataclass(eq=False, slots=True)
class _Sent:
    """What a request's steps so far have brought."""

    request: Outbound
    keys: set[str] = field(default_factory=set)
    nbytes: int = 0


class Outbox:
    def __init__(
        self, config: PDConfig, layout: Layout, device: torch.device, *, alone: bool
    ) -> None:
        """`alone`: this rank holds the KV of all, and sends it to the receiver's first rank."""
        self.runtime = runtime = Sending(config, layout, device)
        pages = runtime.machine.batcher.pages
        self.staging = Staging(runtime.pool, pages, config.pd_allocation_timeout_sec)
        self._alone = alone
        self._chunk_bytes = layout.chunk_bytes
        self._token_bytes = layout.token_bytes

    def put(self, disagg_spec: Any, keys: Sequence[str], chunks: Sequence[Any]) -> SendFuture:
        """Send one prefill step's chunks. The current stream must follow their packing."""
        is_last = bool(getattr(disagg_spec, "is_last_prefill", True))
        sent = self._so_far(disagg_spec, is_last)
        # vLLM's workers forget how far they got, and then store a prompt from its start again.
        # A short chunk before the end will come again too, whole and under another key.
        new = [
            (key, chunk)
            for key, chunk in zip(keys, chunks, strict=True)
            if key not in sent.keys and (is_last or chunk.get_size() == self._chunk_bytes)
        ]
        ready: list[tuple[str, ChunkObject]] = []
        try:
            self._check(new)
            for key, chunk in new:
                if sent.request.error:
                    break
                if self.staging.holds(chunk):
                    chunk.ref_count_up()
                else:
                    if ready and not self.staging.free_pages:
                        self._submit(sent, ready, False)
                        ready = []
                    chunk = self.staging.copy_in(chunk)
                ready.append((key, chunk))
        except PDError as error:
            # The failure goes first, or the chunks so far would pass for the whole request.
            self.runtime.loop.call(self.runtime.machine.fail, sent.request, error)
        return self._submit(sent, ready, is_last)

    def cancel(self, req_id: str) -> None:
        self.runtime.cancel(req_id)

    def close(self) -> None:
        self.staging.close()
        self.runtime.close()

    def _so_far(self, disagg_spec: Any, is_last: bool) -> _Sent:
        fields: list[Any] = [getattr(disagg_spec, name, None) for name in _SPEC_FIELDS]
        spec = TransferSpec(*fields)
        runtime = self.runtime
        total_chunks = getattr(disagg_spec, "total_chunks", 0) or 0
        name = spec.identity, total_chunks
        sent: _Sent | None = runtime.recall(name)
        if sent is None:
            request = runtime.new_request(spec, None)
            request.total_tokens = total_chunks * runtime.layout.chunk_tokens
            if self._alone:
                request.idle_ranks = len(request.addresses) - 1
                del request.addresses[1:]
            sent = _Sent(request)
        runtime.remember(name, sent.request, None if is_last else sent)
        return sent

    def _check(self, new: list[tuple[str, Any]]) -> None:
        for number, (key, chunk) in enumerate(new, 1):
            nbytes = chunk.get_size()
            if nbytes != self._chunk_bytes and (number < len(new) or nbytes % self._token_bytes):
                raise UsageError(
                    f"a chunk has {nbytes} bytes, where LMCache's metadata gave {self._chunk_bytes}"
                )
            if len(key) > _MOST_KEY_CHARS:
                raise UsageError(f"a key has over {_MOST_KEY_CHARS} characters: shorten its tags")

    def _submit(
        self, sent: _Sent, ready: list[tuple[str, ChunkObject]], is_last: bool
    ) -> SendFuture:
        """Takes over one reference to each chunk."""
        runtime = self.runtime
        keys = [key for key, _ in ready]
        chunks = [chunk for _, chunk in ready]
        sent.keys.update(keys)
        sent.nbytes += sum(chunk.get_size() for chunk in chunks)
        step = runtime.new_step(sent.nbytes // self._token_bytes, is_last, runtime.layer_groups)
        self.staging.lend()
        step.future.blocks_free.add_done_callback(lambda _: self.staging.take_back(chunks))
        pages = [chunk.meta.address for chunk in chunks]
        runtime.loop.call(runtime.machine.extend_in_place, sent.request, step, keys, pages)
        return step.future
