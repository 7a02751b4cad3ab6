"""Copies between vLLM's blocks and LMCache's chunks, in the place of LMCache's "GPU connector".

vLLM keeps a token's K and V side by side. LMCache 0.5.7 takes such a row for half as wide as it is,
so it moves half of the KV, to the wrong tokens, and says nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pdtransfer.errors import ConfigError
from pdtransfer.integrations.lmcache.objects import ChunkObject, Form
from pdtransfer.memory.job import Job
from pdtransfer.memory.paged import PagedKV
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.stream import Stream
from pdtransfer.model.parts import Region

# A chunk's bytes are in this order, whatever its shape says. Engines that share it must agree.
CHUNK_ORDER = "layer, head, token"
_WAY_OUT = "use PDTransferConnector"


class _Prompt(NamedTuple):
    block_ids: np.ndarray
    end_token: int
    # Other requests may be reading the blocks before this token.
    first_token: int


class Copier:
    """Each call returns when its copies have ended, since LMCache then passes its chunks on."""

    def __init__(self, layers: Sequence[torch.Tensor], metadata: Any) -> None:
        """Each of the `layers` is [blocks, heads, tokens, content], with any strides."""
        if len({(layer.shape, layer.dtype) for layer in layers}) != 1 or layers[0].dim() != 4:
            raise ConfigError(f"LMCache's chunks cannot hold layers of several kinds: {_WAY_OUT}")
        self._kv = kv = PagedKV(layers, "block head token dim")
        token_bytes = len(layers) * kv.heads * kv.cell_bytes
        room = Form(metadata.get_shapes(1), metadata.get_dtypes(), fmt=None).nbytes
        if token_bytes != room:
            raise ConfigError(
                f"a token's KV has {token_bytes} bytes, where LMCache expects {room}: {_WAY_OUT}"
            )
        self._all = Region(
            first_layer=0, layers=len(layers), first_head=0, heads=kv.heads, offset=0
        )
        self._stream = Stream(kv.device, metadata.chunk_size)
        # A chunk that is in no pool of ours passes through this page.
        page_bytes = metadata.chunk_size * token_bytes
        self._scratch = Pool.of(torch.empty(page_bytes, dtype=torch.uint8, device=kv.device))

    def batched_from_gpu(
        self,
        chunks: Sequence[Any],
        starts: Sequence[int],
        ends: Sequence[int],
        *,
        slot_mapping: torch.Tensor,
        **_: object,
    ) -> None:
        prompt = self._prompt(slot_mapping, max(ends), first_token=0)
        for start, memory in self._copy_pooled(self._stream.pack, prompt, chunks, starts):
            self._copy(self._stream.pack, prompt, self._scratch, {start: 0})
            memory.copy_(self._scratch.tensor[0, : len(memory)])
        self._wait()

    def batched_to_gpu(
        self,
        chunks: Sequence[Any],
        starts: Sequence[int],
        ends: Sequence[int],
        *,
        slot_mapping: torch.Tensor,
        vllm_cached_tokens: int = 0,
        **_: object,
    ) -> None:
        prompt = self._prompt(slot_mapping, max(ends), first_token=vllm_cached_tokens)
        for start, memory in self._copy_pooled(self._stream.unpack, prompt, chunks, starts):
            self._scratch.tensor[0, : len(memory)].copy_(memory)
            self._copy(self._stream.unpack, prompt, self._scratch, {start: 0})
        self._wait()

    def _prompt(self, slot_mapping: torch.Tensor, end_token: int, first_token: int) -> _Prompt:
        block_size = self._kv.block_size
        first_slots = slot_mapping.cpu().numpy()[:end_token:block_size]
        block_ids = (first_slots // block_size).astype(np.int32)
        return _Prompt(block_ids=block_ids, end_token=end_token, first_token=first_token)

    def _copy_pooled(
        self,
        copy: Callable[..., Job],
        prompt: _Prompt,
        chunks: Sequence[Any],
        starts: Sequence[int],
    ) -> list[tuple[int, torch.Tensor]]:
        """Take one launch for each pool. Return the other chunks' first tokens and bytes."""
        pages_by_pool: dict[Pool, dict[int, int]] = defaultdict(dict)
        others = []
        for chunk, start in zip(chunks, starts, strict=True):
            if isinstance(chunk, ChunkObject) and chunk.pool:
                pages_by_pool[chunk.pool][start] = chunk.meta.address
            else:
                others.append((start, chunk.tensor.view(-1).view(torch.uint8)))
        for pool, pages in pages_by_pool.items():
            self._copy(copy, prompt, pool, pages)
        return others

    def _copy(
        self, copy: Callable[..., Job], prompt: _Prompt, pool: Pool, pages: dict[int, int]
    ) -> None:
        """`pages` are by their chunks' first tokens. The copy takes its turn on torch's stream."""
        stream = self._stream
        stream.wait_event(stream.record_event())
        copy(
            kv=self._kv,
            pool=pool,
            region=self._all,
            block_ids=prompt.block_ids,
            chunks=[start // stream.chunk_tokens for start in pages],
            pages=list(pages.values()),
            end_token=prompt.end_token,
            first_token=prompt.first_token,
        )
        stream.fence()

    def _wait(self) -> None:
        if self._kv.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
