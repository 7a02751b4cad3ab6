"""The cache's side in vLLM's scheduler: its loads, its saves, its reset and its figures."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from time import monotonic
from typing import TYPE_CHECKING

from pdtransfer.cache.messages import CacheStats
from pdtransfer.config import PDConfig
from pdtransfer.integrations.vllm import compat
from pdtransfer.integrations.vllm.metrics import CacheFigures
from pdtransfer.integrations.vllm.offload.link import Link
from pdtransfer.integrations.vllm.offload.loads import CacheLoads
from pdtransfer.integrations.vllm.offload.names import CacheNames
from pdtransfer.integrations.vllm.offload.saves import CacheSaves
from pdtransfer.integrations.vllm.orders import Greeting, Orders, Report
from pdtransfer.integrations.vllm.pins import Pins

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig

log = logging.getLogger("pdtransfer.vllm")

_STATS_EVERY_S = 1.0


class Offload:
    def __init__(
        self,
        vllm: VllmConfig,
        cache: KVCacheConfig,
        config: PDConfig,
        manager: KVCacheManager,
        pins: Pins,
    ) -> None:
        self._names, self._link = CacheNames(vllm), Link(config)
        self.address = self._link.address
        block_size = compat.block_size(cache.kv_cache_groups[0])
        self.loads = CacheLoads(config, self._link, manager, block_size)
        self.saves = CacheSaves(config.chunk_size, pins)
        self.layerwise = config.use_layerwise
        # In each of these cases vLLM cannot take back a step that ran on a failed load.
        if vllm.kv_transfer_config.kv_load_failure_policy != "recompute":
            self._load_whole("kv_load_failure_policy is not 'recompute'")
        elif vllm.max_concurrent_batches > 1:
            self._load_whole("steps overlap, under asynchronous scheduling or pipeline stages")
        elif len(cache.kv_cache_groups) > 1:
            self._load_whole("the model has several KV cache groups")
        # A whole CUDA graph calls no layer's hook. By default vLLM uses one only for steps as
        # short as a decode.
        graphs = vllm.compilation_config.cudagraph_mode
        if graphs.mixed_mode().has_full_cudagraphs():
            self._load_whole("prefills run as whole CUDA graphs")
        self._graph_tokens = 1 + vllm.num_speculative_tokens if graphs.has_full_cudagraphs() else 0
        self._stats: Future[CacheStats] | None = None
        self._stats_due = 0.0
        self._changed = False

    @property
    def is_busy(self) -> bool:
        """An idle engine takes no steps, so it stays awake until its figures are out."""
        return self.saves.is_busy or self._link.is_healing or self._changed or bool(self._stats)

    def loads_by_layer(self, tokens_left: int) -> bool:
        """For a hit that leaves so many tokens to compute."""
        return self.layerwise and tokens_left > self._graph_tokens

    def connect(self, ranks: Sequence[Greeting]) -> None:
        """At the start, and whenever the weights have changed."""
        layouts = [each.layout for each in ranks if each.layout]
        models = self._names.of([each.identity for each in ranks])
        self._link.connect(layouts, models)
        self.loads.reset()
        self.saves.reset()
        self.saves.ranks, self.saves.model, self._changed = len(layouts), models[0], True
        if any(layout.total_layers is None for layout in layouts):
            self._load_whole("the model has a draft's or an indexer's KV")

    def step(self, output: SchedulerOutput, orders: Orders) -> None:
        self.saves.step(output, self.loads.unverified, self._link.is_stale, orders)
        if not self.saves.is_busy:
            self._link.heal()

    def update(self, report: Report, loads_ended: set[str]) -> None:
        self._changed |= bool(report.saved or loads_ended or self.loads.unverified)
        self.loads.update(loads_ended, report.failed_loads)
        self.saves.update(report.saved, report.failed_loads)

    def finished(self, name: str) -> None:
        self.loads.finished(name)
        self.saves.finished(name)

    def reset(self) -> bool:
        self.loads.reset()
        self.saves.reset()
        self._changed = True
        return self._link.reset(self.saves.is_busy)

    def figures(self) -> CacheFigures | None:
        """Now and then, and after each change."""
        if self._stats is None and (self._changed or monotonic() >= self._stats_due):
            self._stats, self._changed = self._link.stats(), False
        if self._stats is None or not self._stats.done():
            return None
        server = None if self._stats.exception() else self._stats.result()
        self._stats, self._stats_due = None, monotonic() + _STATS_EVERY_S
        return CacheFigures(self.loads.loaded_tokens, self.loads.failed_loads, server)

    def close(self) -> None:
        self._link.close()

    def _load_whole(self, reason: str) -> None:
        if self.layerwise:
            log.info("the cache's loads are asynchronous, not layer-wise: %s", reason)
        self.layerwise = False
