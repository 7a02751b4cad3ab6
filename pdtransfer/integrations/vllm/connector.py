"""PDTransferConnector: vLLM's hooks, each passed to the scheduler's side or to the worker's."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import torch

from pdtransfer.engine.orders import Blocks, Orders, WorkerReport
from pdtransfer.engine.rank.worker import Worker
from pdtransfer.engine.roles import uses_cache
from pdtransfer.errors import ConfigError
from pdtransfer.integrations.vllm import compat, hooks, seams, support
from pdtransfer.integrations.vllm.compat import (
    CacheHitSource,
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
    current_platform,
    get_pp_group,
    get_tp_group,
)
from pdtransfer.integrations.vllm.identity.facts import fingerprint
from pdtransfer.integrations.vllm.identity.migration import earlier_fingerprints
from pdtransfer.integrations.vllm.metrics import Exporter, Snapshots
from pdtransfer.integrations.vllm.scheduler.planner import Planner
from pdtransfer.integrations.vllm.settings import load_config
from pdtransfer.integrations.vllm.worker.tensors import KVTensors
from pdtransfer.model.layout import Ranks

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")

# vLLM carries these between its scheduler and its workers.
KVConnectorMetadata.register(Orders)
KVConnectorWorkerMetadata.register(WorkerReport)


class PDTransferConnector(KVConnectorBase_V1, SupportsHMA):
    @compat.starting()
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_through_vllm()
        compat.warn_if_untested()
        support.check(vllm_config, kv_cache_config)
        self._vllm = vllm_config
        self._kv_cache = kv_cache_config
        self._config = load_config(vllm_config)
        support.check_transfer(vllm_config.kv_transfer_config, self._config)
        if uses_cache(self._config):
            support.check_cacheable(vllm_config, kv_cache_config)

    # ---- the scheduler

    @compat.starting()
    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self.planner = Planner(self._vllm, self._kv_cache, self._config, kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        """Our workers give no handshake metadata. If there is some, MultiConnector holds another
        PD connector beside us, and routers' held requests are left to that one."""
        self.planner.peers.cedes_held_flow = bool(metadata)

    def on_new_request(self, request: Request) -> None:
        self.planner.add(request)

    def may_load_async(self, request: Request) -> bool:
        return self.planner.may_load(request)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """vLLM must zero the new blocks of every group. A load may end within a block, and old
        bytes of another dtype in the rest of it could read as NaN."""
        return ()

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self.planner.offer(request, num_computed_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        source = self.planner.hit_source(request)
        return {source: num_external_tokens} if num_external_tokens else {}

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self.planner.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        return self.planner.step(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self.planner.update(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: Blocks
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self.planner.finished(request, block_ids)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self.planner.finished(request, (block_ids,))

    def take_events(self) -> list[Any]:
        announcer = self.planner.cache and self.planner.cache.announcer
        return announcer.take_events() if announcer else []

    def has_pending_push_work(self) -> bool:
        return self.planner.is_busy

    def has_pending_block_frees(self) -> bool:
        return self.planner.pins.frees_soon

    def reset_cache(self) -> bool:
        return self.planner.reset()

    # ---- a worker

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def has_unordered_loads(self) -> bool:
        """Each of our loads waits for an event on the engine's stream."""
        return False

    @compat.starting()
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config = self._config
        tp = get_tp_group()
        pp = get_pp_group()
        ranks = Ranks(
            tp_rank=tp.rank_in_group,
            tp_size=tp.world_size,
            pp_rank=pp.rank_in_group,
            pp_size=pp.world_size,
        )
        tensors = KVTensors(
            vllm=self._vllm,
            cache=self._kv_cache,
            tensors=kv_caches,
            ranks=ranks,
            plain_pages=current_platform.is_cuda(),
        )
        if hooks.loaded is None:
            hooks.install()  # If vLLM lacks something that the plugin needs, this names it.
            raise ConfigError(
                "pdtransfer's plugin did not run in this worker, so a change of weights would go "
                "unseen: install pdtransfer with pip, and list it in VLLM_PLUGINS if that is set"
            )
        earlier = []
        if config.pd_cache_migrate and uses_cache(config):
            earlier = earlier_fingerprints(self._vllm, config.pd_model_id, tensors.traits)
        hooks.loaded.make_room()
        self._rank = ranks.rank
        self.worker = Worker(
            config,
            tensors,
            hooks.loaded,
            fingerprint=lambda weights: fingerprint(self._vllm, weights, tensors.traits),
            # Who turns prefix caching off wants no KV reused, so the pool keeps none either.
            reuse=self._vllm.cache_config.enable_prefix_caching,
            earlier_fingerprints=earlier,
            wake=seams.wake,
        )
        log.info("rank %d of %r listens at %s", ranks.rank, tensors.model, self.worker.peers.ports)

    def handle_preemptions(self, kv_connector_metadata: Orders) -> None:
        self.worker.saves.cancel(kv_connector_metadata)
        seams.tell_old_runner(kv_connector_metadata.first_tokens)

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        self.worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """vLLM calls this after the forward pass. Our loads began before it."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        self.worker.loads.await_layer(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        self.worker.saves.layer_done(layer_name)

    def wait_for_save(self) -> None:
        self.worker.saves.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        """vLLM hears only that a load has ended. Told of a failure, it would by default fail the
        request, and otherwise take no more KV for it, so the planner has it computed."""
        if finished_req_ids:
            self.worker.note_news()
        return KVConnectorTransferResults(finished_recving=self.worker.loads.end_step())

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self.worker.loads.take_invalid_blocks()

    def build_connector_worker_meta(self) -> WorkerReport | None:
        report = self.worker.report()
        return None if report == WorkerReport() else report

    # ---- either

    def get_kv_connector_stats(self) -> Snapshots | None:
        if hasattr(self, "worker") and (stats := self.worker.stats()):
            return Snapshots.of(self._rank, stats)
        if not hasattr(self, "planner"):
            return None
        cache = self.planner.cache
        snapshots = Snapshots.of_scheduler(
            cache=cache.figures() if cache else None, first_tokens=self.planner.hand_over.news()
        )
        return None if snapshots.is_empty() else snapshots

    def shutdown(self) -> None:
        if hasattr(self, "worker"):
            self.worker.close()
        if hasattr(self, "planner"):
            self.planner.close()

    # ---- the API server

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


compat.check_interface(PDTransferConnector)


def _log_through_vllm() -> None:
    """vLLM sets up only its own logger, so ours would have no time, no level and no INFO."""
    ours = logging.getLogger("pdtransfer")
    theirs = logging.getLogger("vllm")
    if not ours.hasHandlers():
        ours.handlers = list(theirs.handlers)
        ours.setLevel(theirs.level)
