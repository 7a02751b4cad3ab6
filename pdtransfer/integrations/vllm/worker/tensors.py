"""One rank's KV tensors as PagedKV groups, and the scheduler's block ids as their tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from pdtransfer.core.actions import Tables
from pdtransfer.errors import ConfigError
from pdtransfer.integrations.vllm import compat
from pdtransfer.integrations.vllm.compat import KVQuantMode, MLAAttentionSpec
from pdtransfer.integrations.vllm.identity.naming import model_name
from pdtransfer.integrations.vllm.orders import Blocks
from pdtransfer.integrations.vllm.worker.layers import number_layers
from pdtransfer.memory.paged import PagedKV
from pdtransfer.model.layout import Ranks

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

_PLAIN_MODES = (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)


class _Kind(NamedTuple):
    """Layers that agree in all of this make one PagedKV."""

    group: int  # vLLM's, whose block table they use
    split: int  # the tensor's blocks in one of the scheduler's
    shape: tuple[int, ...]
    dtype: torch.dtype
    total_heads: int
    window: int | None
    opaque: bool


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
        # A layer that shares another's KV is among the tensors, but has no memory of its own.
        owners = {name for tensor in cache.kv_cache_tensors for name in tensor.layers}
        built = vllm.compilation_config.static_forward_context
        model_layers = vllm.model_config.get_total_num_hidden_layers()
        draft = vllm.speculative_config and vllm.speculative_config.draft_model_config
        names, marked = [x for x in built if x in owners], compat.marked_draft_layers(built)
        layers = number_layers(names, model_layers, bool(draft), marked)
        self.layer_names = sorted(layers, key=layers.__getitem__)
        self.target_layers = sum(layer.number < model_layers for layer in layers.values())
        simple = not draft and self.target_layers == len(layers)
        self.total_layers = model_layers if simple else None

        group_of = {
            x: i for i, group in enumerate(cache.kv_cache_groups) for x in group.layer_names
        }
        kinds: dict[_Kind, list[str]] = {}
        traits, backends = set(), set()
        for name in self.layer_names:
            group = cache.kv_cache_groups[group_of[name]]
            spec, tensor = compat.layer_spec(group, name), tensors[name]
            if tensor.dim() != 4 or spec.block_size % tensor.shape[2]:
                raise ConfigError(
                    f"PDTransferConnector cannot read {name}: {tuple(tensor.shape)} is not "
                    "[blocks, heads, tokens, content]"
                )
            model = draft if layers[name].is_draft else vllm.model_config
            total_heads = _total_heads(spec, tensor.shape[1], model, ranks.tp_size)
            by_head = tensor.shape[1] == spec.num_kv_heads
            if not by_head:
                traits.add(f"tp={ranks.tp_size}")  # K and V lie along the head axis
            if isa := getattr(built[name], "isa", None):
                traits.add(f"isa={isa}")  # each of the CPU's kernels orders a page its own way
            kind = _Kind(
                group_of[name],
                spec.block_size // tensor.shape[2],
                tuple(tensor.shape),
                tensor.dtype,
                total_heads,
                compat.window(group),
                not (plain_pages and by_head and spec.kv_quant_mode in _PLAIN_MODES),
            )
            kinds.setdefault(kind, []).append(name)
            backend = getattr(built[name], "attn_backend", None)
            if kind.opaque and backend and not layers[name].is_draft:
                backends.add(backend.get_name())
        self.model = model_name(vllm, sorted(traits))
        # For the fingerprint: what decides the order of bytes within a page.
        self.traits = {"page order": sorted(traits), "attention backend": sorted(backends)}
        self._kinds = list(kinds)
        self.groups = [
            PagedKV(
                [tensors[name] for name in names],
                "block head token dim",
                layer_ids=[layers[name].number for name in names],
                total_heads=kind.total_heads,
                window=kind.window,
                opaque=kind.opaque,
            )
            for kind, names in kinds.items()
        ]

    def tables(self, blocks: Blocks) -> Tables:
        tables = []
        for kind in self._kinds:
            ids: np.ndarray = np.array(blocks[kind.group], np.int32)
            if kind.split > 1:
                ids = (ids[:, None] * kind.split + np.arange(kind.split, dtype=np.int32)).ravel()
            tables.append(ids)
        return tables

    def no_tables(self, tokens: int) -> Tables:
        """For a load that writes nothing. Block 0 is vLLM's null block."""
        return [np.zeros(-(-tokens // kv.block_size), np.int32) for kv in self.groups]


def _total_heads(spec: AttentionSpec, heads: int, model: ModelConfig, tp_size: int) -> int:
    """A rank with one head may hold a copy of its neighbour's."""
    if heads > 1:
        return heads * tp_size
    if isinstance(spec, MLAAttentionSpec):
        return 1
    return min(tp_size, spec.max_tp_shards or model.get_total_num_kv_heads())
