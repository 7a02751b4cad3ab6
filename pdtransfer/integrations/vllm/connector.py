"""PDTransferConnector: vLLM's hooks, each passed to the scheduler's side or to the worker's."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.platforms import current_platform
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from pdtransfer.config import PDConfig
from pdtransfer.integrations.vllm import support
from pdtransfer.integrations.vllm.caches import Caches
from pdtransfer.integrations.vllm.metrics import Exporter, Snapshots
from pdtransfer.integrations.vllm.offload.worker import OffloadWorker
from pdtransfer.integrations.vllm.orders import Blocks, Greeting, Orders, Report
from pdtransfer.integrations.vllm.peers import Peers
from pdtransfer.integrations.vllm.scheduler import Scheduler
from pdtransfer.integrations.vllm.settings import load_config, uses_cache
from pdtransfer.integrations.vllm.worker import Worker
from pdtransfer.layout import Ranks

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")


class PDTransferConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_through_vllm()
        support.check(vllm_config, kv_cache_config)
        self._vllm, self._cache = vllm_config, kv_cache_config
        self._config = load_config(vllm_config)
        if uses_cache(self._config):
            support.check_offload(kv_cache_config)
        self._has_worker = self._has_scheduler = False
        self._offload: OffloadWorker | None = None
        self._greetings: list[Greeting] = []

    # ---- the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler = Scheduler(self._vllm, self._cache, self._config, kv_cache_manager)
        self._has_scheduler = True

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        """We send none, so it is that of a PD connector beside us in MultiConnector."""
        self._scheduler.cedes_held_flow = bool(metadata)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self._scheduler.offer(request, num_computed_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        offload = self._scheduler.offload
        cached = offload and offload.loads.is_loading(request.request_id)
        source = CacheHitSource.HOST if cached else CacheHitSource.P2P
        return {source: num_external_tokens} if num_external_tokens else {}

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        return self._scheduler.step(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.update(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: Blocks
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finished(request)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finished(request)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.is_busy

    def has_pending_block_frees(self) -> bool:
        offload = self._scheduler.offload
        return offload is not None and offload.saves.pinning > 0

    def reset_cache(self) -> bool:
        return self._scheduler.reset()

    # ---- a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, tp, pp = self._config, get_tp_group(), get_pp_group()
        ranks = Ranks(tp.rank_in_group, tp.world_size, pp.rank_in_group, pp.world_size)
        caches = Caches(self._vllm, self._cache, kv_caches, ranks, current_platform.is_cuda())
        peers = Peers(config, caches)
        self._worker = Worker(peers, caches, config.pd_layer_groups if config.use_layerwise else 1)
        self._caches, self._ports, self._has_worker = caches, peers.ports, True
        log.info("rank %d of %r listens at %s", ranks.rank, caches.model, peers.ports)

    def handle_preemptions(self, kv_connector_metadata: Orders) -> None:
        self._worker.cancel(kv_connector_metadata)
        if self._offload:
            self._offload.cancel(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        if site := connector_metadata.cache_site:
            self._offload = OffloadWorker(self._config, self._caches, site)
        if connector_metadata.greet:
            ranks, layout = self._caches.ranks, self._offload.layout if self._offload else None
            self._greetings = [Greeting(ranks.rank, ranks.world, self._ports, layout)]
        self._worker.begin_step(connector_metadata)
        if self._offload:
            self._offload.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """vLLM calls this after the forward pass. Our loads began before it."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._offload:
            self._offload.await_layer(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        self._worker.layer_done(layer_name)
        if self._offload:
            self._offload.layer_done(layer_name)

    def wait_for_save(self) -> None:
        self._worker.end_step()
        if self._offload:
            self._offload.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results = self._worker.results(bool(finished_req_ids))
        if self._offload:
            results.finished_recving.update(self._offload.ended_loads())
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._offload.invalid_blocks() if self._offload else set()

    def build_connector_worker_meta(self) -> Report | None:
        report = self._worker.report()
        report.greetings, self._greetings = self._greetings, []
        if self._offload:
            self._offload.report(report)
        return None if report == Report() else report

    # ---- either

    def get_kv_connector_stats(self) -> Snapshots | None:
        if self._has_worker and (stats := self._worker.stats()):
            return Snapshots.of(self._caches.ranks.rank, stats)
        offload = self._scheduler.offload if self._has_scheduler else None
        figures = offload.figures() if offload else None
        return Snapshots.of_cache(figures) if figures else None

    def shutdown(self) -> None:
        if self._offload:
            self._offload.close()
        if self._has_worker:
            self._worker.close()
        if self._has_scheduler and self._scheduler.offload:
            self._scheduler.offload.close()

    # ---- the API server

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        config = PDConfig.load(**extra_config)
        return config.use_layerwise and (config.pd_role != "receiver" or uses_cache(config))

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Snapshots:
        return Snapshots(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Exporter:
        return Exporter(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _log_through_vllm() -> None:
    """vLLM sets up only its own logger, so ours would have no time, no level and no INFO."""
    ours, theirs = logging.getLogger("pdtransfer"), logging.getLogger("vllm")
    if not ours.hasHandlers():
        ours.handlers = list(theirs.handlers)
        ours.setLevel(theirs.level)
