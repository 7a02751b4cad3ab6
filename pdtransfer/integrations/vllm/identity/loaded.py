"""What one worker has in memory: its weights, its LoRA adapters, and room for our pools."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, Any

from pdtransfer.engine.identity.models import LoadedModel
from pdtransfer.engine.identity.parameters import Checksum
from pdtransfer.engine.identity.records import TARGET, Weights
from pdtransfer.engine.orders import RequestPrompt
from pdtransfer.engine.roles import gpu_bytes
from pdtransfer.integrations.vllm.identity.facts import draft_of
from pdtransfer.integrations.vllm.identity.loader import VllmLoader
from pdtransfer.integrations.vllm.identity.weights import adapter_digest, adapter_files
from pdtransfer.memory.pool import Pool
from pdtransfer.model.fingerprint import DRAFT

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest

    from pdtransfer.config import PDConfig

log = logging.getLogger("pdtransfer.vllm")


class Loaded:
    """hooks.py reports the changes. Each begins a generation, and the `listeners` are called."""

    def __init__(self, worker: Any, configs: Sequence[PDConfig]) -> None:
        """`configs` are those of each of our connectors in the engine."""
        self.generation = 0
        self.listeners: list[Callable[[], None]] = []
        # This lists the ids of the adapters in memory.
        self.adapter_ids: Callable[[], Container[int]] = frozenset
        self._adapters: dict[int, str] = {}  # This has each adapter's digest, by its id.
        self._adapter_files: object = None  # These are of the adapter that is being loaded.
        self._has_started = False
        self._is_updating = False
        self._is_asleep = False
        model_id = next(filter(None, (config.pd_model_id for config in configs)), None)
        self._loaders = {TARGET: VllmLoader(worker)}
        if draft_of(worker.vllm_config):
            self._loaders[DRAFT] = VllmLoader(worker, is_draft=True)
        self._models = {
            part: LoadedModel(loader, model_id, prefers_files=part == DRAFT)
            for part, loader in self._loaders.items()
        }
        # This room takes as much as the pools will, so that vLLM measures it as in use.
        nbytes = sum(map(gpu_bytes, configs)) if worker.device.type == "cuda" else 0
        self._room = Pool(worker.device, nbytes, 1) if nbytes else None

    def make_room(self) -> None:
        self._room = None

    # ---- weights

    def weights(self) -> dict[str, Weights]:
        """Return what is known of each model's weights, by the prefix of its facts."""
        known = {part: model.weights for part, model in self._models.items()}
        if self._can_sum:
            return known
        return {part: weights.unknown() for part, weights in known.items()}

    def will_load(self, path: str | None = None) -> None:
        for model in self._models.values():
            model.will_load(path)

    def has_loaded(self) -> None:
        for model in self._models.values():
            model.has_loaded()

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
                model.has_reloaded(checksum)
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

    def _checksum(self, part: str) -> Checksum:
        return self._loaders[part].checksum()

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
