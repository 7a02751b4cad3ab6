"""One rank's KV tensors as PagedKV groups, and the scheduler's block ids as their tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import lcm
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from pdtransfer.core.actions import Tables
from pdtransfer.engine.orders import Blocks
from pdtransfer.errors import ConfigError
from pdtransfer.integrations.vllm import compat
from pdtransfer.integrations.vllm.compat import KVQuantMode
from pdtransfer.integrations.vllm.groups import NULL_BLOCK, groups_of
from pdtransfer.integrations.vllm.identity.naming import model_name
from pdtransfer.integrations.vllm.worker.layers import number_layers
from pdtransfer.integrations.vllm.worker.states import Piece, pieces_of
from pdtransfer.memory.paged import PagedKV, PagedState
from pdtransfer.model.layout import Ranks

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

_PLAIN_MODES = (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)


class _Kind(NamedTuple):
    """Attention layers that agree in all of this make one PagedKV."""

    group: int  # The layers use the block table of this group of vLLM's.
    split: int  # One of the scheduler's blocks is so many of the tensor's.
    shape: tuple[int, ...]
    dtype: torch.dtype
    total_heads: int
    window: int | None
    tokens_per_entry: int
    opaque: bool
    # An indexer's scales lie at the end of a block, so only a full block is as it seems.
    is_indexer: bool


class KVTensors:
    """`plain_pages` says that the platform's kernels keep a page as its shape says. On CUDA
    they do. On the CPU, K is transposed inside it."""

    def __init__(
        self,
        vllm: VllmConfig,
        cache: KVCacheConfig,
        tensors: Mapping[str, torch.Tensor],
        ranks: Ranks,
        plain_pages: bool,
    ) -> None:
        self.ranks = ranks
        self._vllm = vllm
        self._plain_pages = plain_pages
        self._cache = cache
        self._tensors = tensors
        self._groups = groups_of(vllm, cache)
        self._built = built = vllm.compilation_config.static_forward_context
        self._group_of = {x: i for i, y in enumerate(cache.kv_cache_groups) for x in y.layer_names}
        # A layer that shares another's KV is among the tensors, but has no memory of its own.
        owners = {name for tensor in cache.kv_cache_tensors for name in tensor.layers}
        names = [name for name in built if name in owners]
        states = {name for name in names if self._groups[self._group_of[name]].is_state}
        model_layers = vllm.model_config.get_total_num_hidden_layers()
        self._draft = draft = vllm.speculative_config and vllm.speculative_config.draft_model_config
        marked = compat.marked_draft_layers(built)
        self._layers = layers = number_layers(names, model_layers, bool(draft), marked, states)
        in_order = sorted(layers, key=layers.__getitem__)
        # Only the layers with attention call the connector's hooks.
        self.layer_names = [name for name in in_order if name not in states]
        self.target_layers = sum(layers[x].number < model_layers for x in self.layer_names)
        simple = not draft and all(layer.number < model_layers for layer in layers.values())
        self.total_layers = model_layers if simple else None

        self._kinds: dict[_Kind, list[str]] = {}
        for name in self.layer_names:
            self._kinds.setdefault(self._kind_of(name), []).append(name)
        self._states = self._states_of([name for name in in_order if name in states])
        self.traits = self._traits()  # These count in the fingerprint.
        self.model = model_name(vllm, self.traits["page order"])
        self.groups = self._paged(whole_blocks=False)

    @property
    def cached_groups(self) -> list[PagedKV]:
        """Return `groups` for the cache, which moves only full blocks."""
        return self._paged(whole_blocks=True)

    def chunk_size(self, wanted: int) -> int:
        """Round up to whole blocks, where blocks move whole. The result is the same on
        every pipeline stage, whether or not that has attention layers."""
        blocks = [kv.block_size * kv.tokens_per_entry for kv in self.groups if kv.opaque]
        if not self._plain_pages and any(group.is_state for group in self._groups):
            blocks += [group.block_tokens for group in self._groups if not group.is_state]
        return -(-wanted // lcm(*blocks)) * lcm(*blocks)

    def cached_chunk_size(self, wanted: int) -> int:
        """vLLM keeps a state only at the end of a block, so that is where a chunk must end."""
        if any(group.is_state for group in self._groups):
            return lcm(*(group.block_tokens for group in self._groups))
        return self.chunk_size(wanted)

    def tables(self, blocks: Blocks) -> Tables:
        tables = []
        for kind in self._kinds:
            ids: np.ndarray = np.array(blocks[kind.group], np.int32)
            if kind.split > 1:
                ids = (ids[:, None] * kind.split + np.arange(kind.split, dtype=np.int32)).ravel()
            tables.append(ids)
        return [*tables, *([blocks[group][0] for group in groups] for _, groups in self._states)]

    def no_tables(self, tokens: int) -> Tables:
        """Return the tables for a load that writes nothing."""
        return [
            np.full(1 if kv.state else -(-tokens // kv.block_size), NULL_BLOCK, np.int32)
            for kv in self.groups
        ]

    def for_each_kind(self, by_group: Sequence[int]) -> list[int]:
        """Turn a value for each of vLLM's groups into one for each of ours that has attention."""
        return [by_group[kind.group] for kind in self._kinds]

    def _paged(self, whole_blocks: bool) -> list[PagedKV]:
        attention = [
            PagedKV(
                [self._tensors[name] for name in names],
                "block head token dim",
                layer_ids=[self._layers[name].number for name in names],
                total_heads=kind.total_heads,
                window=kind.window,
                opaque=kind.opaque or (kind.is_indexer and not whole_blocks),
                tokens_per_entry=kind.tokens_per_entry,
            )
            for kind, names in self._kinds.items()
        ]
        return [*attention, *(state for state, _ in self._states)]

    def _spec(self, name: str) -> Any:
        return compat.layer_spec(self._cache.kv_cache_groups[self._group_of[name]], name)

    def _kind_of(self, name: str) -> _Kind:
        spec = self._spec(name)
        tensor = self._tensors[name]
        group = self._groups[self._group_of[name]]
        tokens_per_entry = int(spec.tokens_per_state) * group.context_ranks
        if tensor.dim() != 4 or group.block_tokens % (tensor.shape[2] * tokens_per_entry):
            raise ConfigError(
                f"PDTransferConnector cannot read {name}: {tuple(tensor.shape)} is not "
                "[blocks, heads, tokens, content]"
            )
        heads = tensor.shape[1]
        tp_size = self.ranks.tp_size
        if group.context_ranks > 1:
            # Ranks that have the same head have other tokens of it.
            total_heads = heads * tp_size
            interleave = self._vllm.parallel_config.cp_kv_cache_interleave_size
            if tensor.shape[2] * spec.tokens_per_state % interleave:
                raise ConfigError(
                    f"PDTransferConnector cannot serve {name}, whose kernel has blocks of "
                    f"{tensor.shape[2]}: set --cp-kv-cache-interleave-size to a divisor of that"
                )
        else:
            model = self._draft if self._layers[name].is_draft else self._vllm.model_config
            total_heads = _total_heads(spec, heads, model, tp_size)
        is_plain = heads == spec.num_kv_heads and spec.kv_quant_mode in _PLAIN_MODES
        return _Kind(
            group=self._group_of[name],
            split=group.block_tokens // (tensor.shape[2] * tokens_per_entry),
            shape=tuple(tensor.shape),
            dtype=tensor.dtype,
            total_heads=total_heads,
            window=group.window,
            tokens_per_entry=tokens_per_entry,
            opaque=not (self._plain_pages and is_plain and tokens_per_entry == 1),
            is_indexer=compat.is_indexer(spec),
        )

    def _states_of(self, names: list[str]) -> list[tuple[PagedState, list[int]]]:
        """Return each state, with vLLM's group for each layer. It spans those, for few launches."""
        alike: dict[object, dict[str, Piece]] = {}
        for name in names:
            page = self._built[name], self._spec(name), self._tensors[name]
            for piece in pieces_of(*page, self.ranks.tp_size):
                kind = piece.name, piece.tensor.shape, piece.tensor.dtype, piece.total_heads
                alike.setdefault(kind, {})[name] = piece
        states = []
        for by_layer in alike.values():
            title, _, total_heads = next(iter(by_layer.values()))
            state = PagedState(
                [piece.tensor for piece in by_layer.values()],
                "block head row dim",
                title,
                layer_ids=[self._layers[name].number for name in by_layer],
                total_heads=total_heads,
            )
            states.append((state, [self._group_of[name] for name in by_layer]))
        return states

    def _traits(self) -> dict[str, list[str]]:
        """What decides the order of bytes within a page."""
        order = set()
        backends = set()
        packed_orders = set()
        parallel = self._vllm.parallel_config
        if (ranks := parallel.decode_context_parallel_size) > 1:
            interleave = parallel.cp_kv_cache_interleave_size
            order |= {f"tp={self.ranks.tp_size}", f"dcp={ranks}", f"interleave={interleave}"}
        for kind, names in self._kinds.items():
            for name in names:
                if kind.shape[1] != self._spec(name).num_kv_heads:
                    order.add(f"tp={self.ranks.tp_size}")  # K and V lie along the head axis.
                    # Values and scales then fill a page in the order of memory, not of its axes.
                    _, head_stride, token_stride, _ = self._tensors[name].stride()
                    packed_orders.add("by head" if head_stride > token_stride else "by token")
                if isa := getattr(self._built[name], "isa", None):
                    order.add(f"isa={isa}")  # Each of the CPU's kernels has an order of its own.
                backend = getattr(self._built[name], "attn_backend", None)
                if kind.opaque and backend and not self._layers[name].is_draft:
                    backends.add(backend.get_name())
        return {
            "page order": sorted(order),
            "attention backend": sorted(backends),
            "packed pages": sorted(packed_orders),
        }


def _total_heads(spec: AttentionSpec, heads: int, model: ModelConfig, tp_size: int) -> int:
    """A rank with one head may hold a copy of its neighbour's."""
    if heads > 1:
        return heads * tp_size
    if compat.is_latent(spec):
        return 1
    return min(tp_size, spec.max_tp_shards or model.get_total_num_kv_heads())
