"""A sender of chunks that LMCache has packed into the pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core.base import SendFuture
from pdtransfer.core.messages import MAX_KEY_CHARS
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import PDError, UsageError
from pdtransfer.integrations.lmcache.objects import ChunkObject
from pdtransfer.integrations.lmcache.staging import Staging
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.sending import InPlaceTransfer, Sending

_SPEC_FIELDS = ("req_id", "receiver_host", "receiver_init_port", "receiver_alloc_port")


class Outbox:
    def __init__(
        self, config: PDConfig, layout: Layout, device: torch.device, *, alone: bool
    ) -> None:
        """A rank that is `alone` holds the KV of all, and sends it to the receiver's first rank."""
        self.runtime = Sending(config, layout, device)
        self.staging = Staging(
            pool=self.runtime.pool,
            pages=self.runtime.free_pages,
            timeout_s=config.pd_allocation_timeout_sec,
        )
        self._alone = alone
        self._chunk_bytes = layout.chunk_bytes
        self._token_bytes = layout.token_bytes

    def put(self, disagg_spec: Any, keys: Sequence[str], chunks: Sequence[Any]) -> SendFuture:
        """Send one prefill step's chunks. The current stream must follow their packing."""
        is_last = bool(getattr(disagg_spec, "is_last_prefill", True))
        spec_fields: dict[str, Any] = {
            name: getattr(disagg_spec, name, None) for name in _SPEC_FIELDS
        }
        transfer = self.runtime.in_place(
            TransferSpec(**spec_fields),
            total_chunks=getattr(disagg_spec, "total_chunks", 0) or 0,
            first_rank_only=self._alone,
            is_last_step=is_last,
        )
        # vLLM's workers forget how far they got, and then store a prompt from its start again.
        # A short chunk before the end will come again too, whole and under another key.
        new = [
            (key, chunk)
            for key, chunk in zip(keys, chunks, strict=True)
            if key not in transfer.keys and (is_last or chunk.get_size() == self._chunk_bytes)
        ]
        ready: list[tuple[str, ChunkObject]] = []
        try:
            self._check(new)
            for key, chunk in new:
                if transfer.has_failed:
                    break
                if self.staging.holds(chunk):
                    chunk.ref_count_up()
                else:
                    if ready and not self.staging.free_pages:
                        self._submit(transfer, ready, is_last=False)
                        ready = []
                    chunk = self.staging.copy_in(chunk)
                ready.append((key, chunk))
        except PDError as error:
            # The failure goes first, or the chunks so far would pass for the whole request.
            transfer.fail(error)
        return self._submit(transfer, ready, is_last=is_last)

    def close(self) -> None:
        self.staging.close()
        self.runtime.close()

    def _check(self, new: list[tuple[str, Any]]) -> None:
        for number, (key, chunk) in enumerate(new, 1):
            nbytes = chunk.get_size()
            may_be_short = number == len(new) and nbytes % self._token_bytes == 0
            if nbytes != self._chunk_bytes and not may_be_short:
                raise UsageError(
                    f"a chunk has {nbytes} bytes, where LMCache's metadata gave {self._chunk_bytes}"
                )
            if len(key) > MAX_KEY_CHARS:
                raise UsageError(f"a key has over {MAX_KEY_CHARS} characters: shorten its tags")

    def _submit(
        self, transfer: InPlaceTransfer, ready: list[tuple[str, ChunkObject]], *, is_last: bool
    ) -> SendFuture:
        """Send chunks that are in the pool, and take over one reference to each."""
        chunks = [chunk for _, chunk in ready]
        future = transfer.extend(
            keys=[key for key, _ in ready],
            pages=[chunk.meta.address for chunk in chunks],
            nbytes=sum(chunk.get_size() for chunk in chunks),
            is_last=is_last,
        )
        self.staging.lend()
        future.blocks_free.add_done_callback(lambda _: self.staging.take_back(chunks))
        return future
