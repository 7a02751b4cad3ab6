"""vLLM's loader of a model or of its draft, as `LoadedModel` asks about it."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from pdtransfer.engine.identity.checkpoint import Checkpoint
from pdtransfer.engine.identity.parameters import Checksum, Gap, checksum_of
from pdtransfer.integrations.vllm.identity import naming
from pdtransfer.integrations.vllm.identity.weights import find_checkpoint

if TYPE_CHECKING:
    import torch
    from vllm.config import LoadConfig, ModelConfig, VllmConfig


class VllmLoader:
    """Each answer is read from the worker's present settings, which a reload changes."""

    def __init__(self, worker: Any, *, is_draft: bool = False) -> None:
        self._worker = worker
        self._is_draft = is_draft

    @property
    def name(self) -> str:
        return str(self._load_config.load_format)

    @property
    def source(self) -> str:
        return naming.source(self._model_config)

    @property
    def is_dummy(self) -> bool:
        return self.name == "dummy"

    @property
    def reads_other_files(self) -> bool:
        names = ("secondary_weights", "allow_patterns_overrides")
        return any(getattr(self._module, name, None) for name in names)

    def checkpoint(self, path: str | None = None) -> Checkpoint | None:
        model = self._model_config
        if path:
            model = copy.copy(model)
            model.model = path
            model.model_weights = ""
            model.revision = None
        return find_checkpoint(model, self._load_config)

    def checksum(self) -> Checksum:
        """Sum the weights in memory. A draft's leave out those that it shares with its target."""
        return checksum_of(
            self._module,
            shares_with=self._worker.get_model() if self._is_draft else None,
            known_gap=_known_gap(self._worker.vllm_config),
        )

    @property
    def _module(self) -> torch.nn.Module | None:
        return self._worker.get_draft_model() if self._is_draft else self._worker.get_model()

    @property
    def _model_config(self) -> ModelConfig:
        vllm = self._worker.vllm_config
        return vllm.speculative_config.draft_model_config if self._is_draft else vllm.model_config

    @property
    def _load_config(self) -> LoadConfig:
        vllm = self._worker.vllm_config
        if self._is_draft and vllm.speculative_config.draft_load_config:
            return vllm.speculative_config.draft_load_config
        return vllm.load_config


def _known_gap(vllm: VllmConfig) -> Gap | None:
    parallel = vllm.parallel_config
    if vllm.offload_config.prefetch.offload_group_size:
        return Gap("layers take turns in the GPU's memory", moving=["layers."])
    if parallel.enable_eplb or parallel.enable_elastic_ep:
        return Gap("experts move between ranks", moving=["expert"])
    if parallel.is_moe_model and parallel.data_parallel_size > 1:
        return Gap("other data-parallel engines hold some of the experts")
    return None
