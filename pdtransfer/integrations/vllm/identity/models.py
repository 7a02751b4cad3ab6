"""What one rank knows of the weights that it has in memory, for the model and for its draft."""

from __future__ import annotations

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from pdtransfer.errors import ConfigError
from pdtransfer.integrations.vllm.identity.naming import source
from pdtransfer.integrations.vllm.identity.parameters import Checksum
from pdtransfer.integrations.vllm.identity.weights import UNREADABLE, Checkpoint, checkpoint_digest
from pdtransfer.integrations.vllm.orders import DUMMY, Weights

if TYPE_CHECKING:
    import torch
    from vllm.config import LoadConfig, ModelConfig

_VOUCHED = "pd_model_id "


class LoadedModel:
    """Weights have the name of their origin for as long as their checksum stays what it was.

    `configs` gives vLLM's present settings, which a reload changes.
    """

    def __init__(
        self,
        configs: Callable[[], tuple[ModelConfig, LoadConfig]],
        model_id: str | None,
        *,
        prefers_files: bool,
    ) -> None:
        """With `prefers_files`, pd_model_id stands in only for weights that cannot be read."""
        self._configs = configs
        self._vouched = _VOUCHED + model_id if model_id else None
        self._prefers_files = prefers_files
        self._before: Checkpoint | None = None
        self._reading: Future[str | None] | None = None
        self._tensor_names: set[str] = set()
        self._origin: str | None = None
        self._checksum_at_origin: str | None = None
        self._checksum = Checksum(value="", gap="they have not been loaded yet")
        self._changes = 0

    @property
    def weights(self) -> Weights:
        is_at_origin = self._checksum.value == self._checksum_at_origin
        return Weights(
            origin=self._origin if is_at_origin else None,
            checksum=None if self._checksum.gap else self._checksum.value,
            began_as=self._origin,
            changes=self._changes,
            is_whole=True,
        )

    def will_load(self, path: str | None = None) -> None:
        """Note the files before vLLM reads them, so that a change under its hands is seen."""
        model, load = self._configs()
        if path:
            model = copy.copy(model)
            model.model = path
            model.model_weights = ""
            model.revision = None
        self._before = Checkpoint.find(model, load)

    def has_loaded(self, module: torch.nn.Module | None) -> None:
        """Begin to read the files, while Linux still has them cached and vLLM warms up."""
        if self._vouched and not self._prefers_files:
            return
        reader = ThreadPoolExecutor(1, "pd-checkpoint")
        self._reading = reader.submit(self._read_origin, module)
        reader.shutdown(wait=False)

    def has_started(self, checksum: Checksum) -> None:
        """Raise if nothing identifies the weights that the engine starts with."""
        origin = self._reading.result() if self._reading else None
        self._begin(origin or self._vouched, checksum)
        if self._origin is None and checksum.gap:
            model, load = self._configs()
            raise ConfigError(
                f"the weights of {source(model)} cannot be identified: the loader "
                f"{load.load_format!r} did not take them from files that can be read here, and a "
                f"checksum cannot cover them, since {checksum.gap}. Set pd_model_id to one value "
                "wherever they are served, and change it when they change."
            )

    def has_reloaded(self, module: torch.nn.Module | None, checksum: Checksum) -> None:
        if checksum.gap or checksum.value != self._checksum_at_origin:
            self._begin(self._read_origin(module), checksum)
        self._checksum = checksum
        self._changes += 1

    def was_updated(self, checksum: Checksum) -> None:
        if checksum.gap:  # The update may have changed only what the checksum misses.
            self._checksum_at_origin = None
        self._checksum = checksum
        self._changes += 1

    def has_changed(self, checksum: Checksum) -> bool:
        """Take a new checksum, and return whether it differs from the last."""
        differs = checksum.value != self._checksum.value
        if differs:
            self.was_updated(checksum)
        return differs

    def _begin(self, origin: str | None, checksum: Checksum) -> None:
        self._origin = origin
        self._checksum = checksum
        self._checksum_at_origin = checksum.value

    def _read_origin(self, module: torch.nn.Module | None) -> str | None:
        model, load = self._configs()
        if load.load_format == "dummy":
            return DUMMY
        # Such a model has vLLM load other files than those of its checkpoint.
        if any(getattr(module, x, None) for x in ("secondary_weights", "allow_patterns_overrides")):
            return None
        loaded = Checkpoint.find(model, load)
        if loaded is None or (self._before and _was_overwritten(self._before, loaded)):
            return None
        try:
            names = loaded.tensor_names()
        except UNREADABLE:
            return None
        # A checkpoint with fewer tensors than the last leaves some of the last one's in place.
        if names and not names >= self._tensor_names:
            return None
        self._tensor_names = names
        digest = checkpoint_digest(model, load)
        return digest if Checkpoint.find(model, load) == loaded else None


def _was_overwritten(before: Checkpoint, after: Checkpoint) -> bool:
    """A download adds files, or a folder of another revision, but leaves the old ones alone."""
    if before.objects:
        return before != after
    folders = {file.parent for file in before.files}
    is_same_folder = any(file.parent in folders for file in after.files)
    return is_same_folder and not before.files.items() <= after.files.items()
