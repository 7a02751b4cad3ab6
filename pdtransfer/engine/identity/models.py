"""What one rank knows of the weights that it has in memory, for one model or for its draft."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from pdtransfer.engine.identity.checkpoint import Checkpoint
from pdtransfer.engine.identity.digests import UNREADABLE
from pdtransfer.engine.identity.parameters import Checksum
from pdtransfer.engine.identity.records import DUMMY, Weights
from pdtransfer.errors import ConfigError

_VOUCHED = "pd_model_id "


class Loader(Protocol):
    """Where an engine takes one model's weights from, as of now. A reload changes the answers."""

    @property
    def name(self) -> str:
        """Return the loader's own name, for an error."""

    @property
    def source(self) -> str:
        """Return the path, URL or hub name of the weights, for an error."""

    @property
    def is_dummy(self) -> bool:
        """Tell whether it makes up random weights."""

    @property
    def reads_other_files(self) -> bool:
        """Tell whether the loaded model has also read files outside its checkpoint."""

    def checkpoint(self, path: str | None = None) -> Checkpoint | None:
        """Return what it reads, or would read from `path`, or None if there is no telling."""


class LoadedModel:
    """Weights have the name of their origin for as long as their checksum stays what it was."""

    def __init__(self, loader: Loader, model_id: str | None, *, prefers_files: bool) -> None:
        """With `prefers_files`, pd_model_id stands in only for weights that cannot be read."""
        self._loader = loader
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
        """Note the files before the engine reads them, so that a change under its hands is seen."""
        self._before = self._loader.checkpoint(path)

    def has_loaded(self) -> None:
        """Begin to read the files, while Linux still has them cached and the engine warms up."""
        if self._vouched and not self._prefers_files:
            return
        reader = ThreadPoolExecutor(1, "pd-checkpoint")
        self._reading = reader.submit(self._read_origin)
        reader.shutdown(wait=False)

    def has_started(self, checksum: Checksum) -> None:
        """Raise if nothing identifies the weights that the engine starts with."""
        origin = self._reading.result() if self._reading else None
        self._begin(origin or self._vouched, checksum)
        if self._origin is None and checksum.gap:
            raise ConfigError(
                f"the weights of {self._loader.source} cannot be identified: the loader "
                f"{self._loader.name!r} did not take them from files that can be read here, and a "
                f"checksum cannot cover them, since {checksum.gap}. Set pd_model_id to one value "
                "wherever they are served, and change it when they change."
            )

    def has_reloaded(self, checksum: Checksum) -> None:
        if checksum.gap or checksum.value != self._checksum_at_origin:
            self._begin(self._read_origin(), checksum)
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

    def _read_origin(self) -> str | None:
        if self._loader.is_dummy:
            return DUMMY
        if self._loader.reads_other_files:
            return None
        loaded = self._loader.checkpoint()
        if loaded is None or (self._before and loaded.has_overwritten(self._before)):
            return None
        try:
            names = loaded.tensor_names()
        except UNREADABLE:
            return None
        # A checkpoint with fewer tensors than the last leaves some of the last one's in place.
        if names and not names >= self._tensor_names:
            return None
        self._tensor_names = names
        digest = loaded.digest()
        return digest if self._loader.checkpoint() == loaded else None
