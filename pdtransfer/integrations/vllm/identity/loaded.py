"""What one worker has in memory: its weights, its LoRA adapters, and room for our pools."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, Any

from pdtransfer.integrations.vllm.identity.facts import draft_of
from pdtransfer.integrations.vllm.identity.models import LoadedModel
from pdtransfer.integrations.vllm.identity.parameters import Checksum, checksum_of
from pdtransfer.integrations.vllm.identity.weights import adapter_digest, adapter_files
from pdtransfer.integrations.vllm.orders import TARGET, RequestPrompt, Weights
from pdtransfer.integrations.vllm.settings import gpu_bytes
from pdtransfer.memory.pool import Pool
from pdtransfer.model.fingerprint import DRAFT

if TYPE_CHECKING:
    import torch
    from vllm.config import LoadConfig, ModelConfig
    from vllm.lora.request import LoRARequest

    from pdtransfer.config import PDConfig

log = logging.getLogger("pdtransfer.vllm")


class Loaded:
    """hooks.py reports the changes. Each begins a generation, and the `listeners` are called."""

    def __init__(self, worker: Any, configs: Sequence[PDConfig]) -> None:
        """`configs` are those of each of our connectors in the engine."""
        self.generation = 0
        self.listeners: list[Callable[[], None]] = []
        self.adapter_ids: Callable[[], Container[int]] = frozenset  # It lists those in memory.
        self._worker = worker
        self._adapters: dict[int, str] = {}  # By id, it has each one's digest.
        self._adapter_files: object = None  # These are of the adapter that is being loaded.
        self._has_started = False
        self._is_updating = False
        self._is_asleep = False
        model_id = next(filter(None, (config.pd_model_id for config in configs)), None)
        self._models = {TARGET: LoadedModel(self._target_configs, model_id, prefers_files=False)}
        if draft_of(worker.vllm_config):
            self._models[DRAFT] = LoadedModel(self._draft_configs, model_id, prefers_files=True)
        # This takes as much as the pools will, so that vLLM measures it as in use.
        nbytes = sum(map(gpu_bytes, configs)) if worker.device.type == "cuda" else 0
        self._room = Pool(worker.device, nbytes, 1) if nbytes else None

    def make_room(self) -> None:
        self._room = None

    # ---- weights

    def weights(self) -> dict[str, Weights]:
        """By the prefix of its facts, return what each model's weights are."""
        known = {part: model.weights for part, model in self._models.items()}
        if self._can_sum:
            return known
        return {part: weights.unknown() for part, weights in known.items()}

    def will_load(self, path: str | None = None) -> None:
        for model in self._models.values():
            model.will_load(path)

    def has_loaded(self) -> None:
        for part, model in self._models.items():
            model.has_loaded(self._module(part))

    def has_warmed_up(self) -> None:
        """Warming up may repack weights, so their first checksum follows it."""
        if self._has_started:
            return
        began = monotonic()
        for part, model in self._models.items():
            model.has_started(self._checksum(part))
        self._has_started = True
        self._changed()
        log.info("identifying the weights held up the start by %.3f s", monotonic() - began)

    def begin_update(self) -> None:
        """Weights that are half replaced match nobody's, and stay so if the update fails."""
        self._is_updating = True
        self._changed()

    def end_update(self, *, from_files: bool) -> None:
        self._is_updating = False
        for part, model in self._models.items():
            checksum = self._checksum(part)
            if not from_files:
                model.was_updated(checksum)
            # vLLM reloads a draft only if it lies in the model's own checkpoint.
            elif part == TARGET or model.has_changed(checksum):
                model.has_reloaded(self._module(part), checksum)
        self._changed()

    def verify(self) -> None:
        """Look for a change that came by a way which vLLM does not offer."""
        if self._can_sum and self._finds_changes():
            self._changed()

    def will_sleep(self) -> None:
        self.verify()
        self._is_asleep = True
        self._changed()

    def has_woken(self, tags: Sequence[str] | None) -> None:
        if self._is_asleep and (tags is None or "weights" in tags):
            self._is_asleep = False
            self._finds_changes()
            self._changed()

    @property
    def _can_sum(self) -> bool:
        return self._has_started and not (self._is_updating or self._is_asleep)

    def _finds_changes(self) -> bool:
        found = [model.has_changed(self._checksum(part)) for part, model in self._models.items()]
        return any(found)

    def _module(self, part: str) -> torch.nn.Module | None:
        return self._worker.get_model() if part == TARGET else self._worker.get_draft_model()

    def _checksum(self, part: str) -> Checksum:
        target = None if part == TARGET else self._module(TARGET)
        return checksum_of(self._worker.vllm_config, self._module(part), shares_with=target)

    def _target_configs(self) -> tuple[ModelConfig, LoadConfig]:
        vllm = self._worker.vllm_config
        return vllm.model_config, vllm.load_config

    def _draft_configs(self) -> tuple[ModelConfig, LoadConfig]:
        vllm = self._worker.vllm_config
        speculation = vllm.speculative_config
        return speculation.draft_model_config, speculation.draft_load_config or vllm.load_config

    # ---- adapters

    def will_load_adapter(self, lora: LoRARequest) -> None:
        self._adapter_files = adapter_files(lora)

    def has_loaded_adapter(self, lora: LoRARequest) -> None:
        digest = adapter_digest(lora, trusts_stamps=False)
        # A download brings the first files, but any other change may have come during the load.
        if self._adapter_files and self._adapter_files != adapter_files(lora):
            digest = None
        digest = digest or f"unknown {uuid.uuid4().hex}"
        earlier = self._adapters.get(lora.lora_int_id, digest)
        self._adapters[lora.lora_int_id] = digest
        if digest != earlier:
            self._changed()

    def as_loaded(self, prompt: RequestPrompt) -> RequestPrompt:
        """Give a prompt the digest of the adapter in memory, whose files may have changed since."""
        if prompt.extras is None or prompt.extras.lora_digest is None:
            return prompt
        # If an adapter that is loaded later turns out to be another, that counts as a change.
        digest = self._adapters.setdefault(prompt.adapter, prompt.extras.lora_digest)
        if digest == prompt.extras.lora_digest or prompt.adapter not in self.adapter_ids():
            return prompt
        return prompt._replace(extras=replace(prompt.extras, lora_digest=digest))

    def _changed(self) -> None:
        self.generation += 1
        for listener in self.listeners:
            listener()
