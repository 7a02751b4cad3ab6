"""What one worker has in memory: its weights, its LoRA adapters, and room for our pools."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from pdtransfer.integrations.vllm.identity.facts import UNREAD, VOUCHED
from pdtransfer.integrations.vllm.identity.weights import adapter_digest
from pdtransfer.integrations.vllm.orders import Identity, RequestPrompt
from pdtransfer.integrations.vllm.settings import gpu_bytes, read_config
from pdtransfer.memory.pool import Pool
from pdtransfer.model.fingerprint import DRAFT

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig
    from vllm.lora.request import LoRARequest


class Loaded:
    """hooks.py reports the changes. Each begins a generation, and the `listeners` are called."""

    def __init__(self) -> None:
        self.generation = 0
        self.reloads = 0  # of the weights, from files
        self.listeners: list[Callable[[], None]] = []
        self.adapter_ids: Callable[[], Container[int]] = frozenset  # those in memory now
        self._adapters: dict[int, str | None] = {}  # by id, the digest of what was loaded
        self._room: Pool | None = None
        # The following go by the prefix of their facts: DRAFT for the draft model, or none.
        self._updating: dict[str, str] = {}  # weights that are half replaced match nobody's
        self._updates: Counter[str] = Counter()  # since the weights last came from files
        self._target = ""

    # ---- memory

    def reserve(self, device: torch.device, settings: Iterable[KVTransferConfig]) -> None:
        """Take as much as the pools will, so that vLLM measures it as in use."""
        nbytes = sum(gpu_bytes(read_config(each)) for each in settings)
        if nbytes and device.type == "cuda":
            self._room = Pool(device, nbytes, 1)

    def make_room(self) -> None:
        self._room = None

    # ---- changes

    def begin_update(self, draft: bool = False) -> None:
        self._target = DRAFT if draft else ""
        self._updating[self._target] = uuid.uuid4().hex
        self._changed()

    def end_update(self, from_files: bool) -> None:
        self._updating.pop(self._target, None)
        self._updates[self._target] = 0 if from_files else self._updates[self._target] + 1
        self.reloads += from_files
        self._changed()

    def adapter_loaded(self, lora: LoRARequest) -> None:
        digest = adapter_digest(lora)
        earlier = self._adapters.get(lora.lora_int_id, digest)
        self._adapters[lora.lora_int_id] = digest
        if digest != earlier:
            self._changed()

    def _changed(self) -> None:
        self.generation += 1
        for listener in self.listeners:
            listener()

    # ---- what follows from them

    def identity(self, name: str, facts: Mapping[str, str]) -> Identity:
        """`facts` are those of the files. Weights that came otherwise can only be counted."""
        updates = self._updates.copy()
        if facts["weights"].startswith((VOUCHED, UNREAD)):
            updates[""] += self.reloads
        changes = {f"{part}weight updates": str(count) for part, count in updates.items() if count}
        changes |= {f"{part}unfinished update": mark for part, mark in self._updating.items()}
        is_new = bool(changes or self.reloads)
        return Identity(name, {**changes, **facts}, self.generation, is_new, not changes)

    def as_loaded(self, prompt: RequestPrompt) -> RequestPrompt:
        """With the digest of the adapter that is in memory, whose files may have changed since."""
        if prompt.extras is None or prompt.adapter not in self._adapters:
            return prompt
        digest = self._adapters[prompt.adapter]
        if digest == prompt.extras.lora_digest or prompt.adapter not in self.adapter_ids():
            return prompt
        return prompt._replace(extras=replace(prompt.extras, lora_digest=digest))
