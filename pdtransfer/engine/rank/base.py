"""The interfaces of a rank: two that an integration supplies, and one that each store does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from pdtransfer.cache.client.client import CacheTransfer
from pdtransfer.core.actions import Tables
from pdtransfer.core.base import SendFuture
from pdtransfer.engine.identity.records import Weights
from pdtransfer.engine.orders import Blocks, LoadOrder, RequestPrompt, SaveOrder
from pdtransfer.memory.paged import PagedKV
from pdtransfer.model.layout import Ranks
from pdtransfer.sender import Transfer

Handle = Transfer | CacheTransfer


class RankTensors(Protocol):
    """One rank's KV tensors as our groups, and the scheduler's block ids as their tables."""

    ranks: Ranks
    # The model's plain name is for the log.
    model: str
    groups: list[PagedKV]
    # This counts the layers of all pipeline stages. It is None where they are not all numbered so.
    total_layers: int | None
    # These layers have attention, and are listed in the order in which they run.
    layer_names: list[str]
    # So many of them are the model's own. A draft's follow.
    target_layers: int

    @property
    def cached_groups(self) -> list[PagedKV]:
        """Return `groups` as the cache takes them, which moves only full blocks."""

    def chunk_size(self, wanted: int) -> int:
        """Round the tokens of a transfer's chunk up to what the blocks allow."""

    def cached_chunk_size(self, wanted: int) -> int:
        """Round the tokens of a cached chunk to what the blocks allow."""

    def tables(self, blocks: Blocks) -> Tables:
        """Return a block table for each of our groups."""

    def no_tables(self, tokens: int) -> Tables:
        """Return the tables for a load that writes nothing."""

    def for_each_kind(self, by_group: Sequence[int]) -> list[int]:
        """Turn a value for each of the engine's groups into one for each of ours with attention."""


class RankWeights(Protocol):
    """The weights and the adapters that one rank has in memory."""

    # Each change begins a generation, and the listeners are called.
    generation: int
    listeners: list[Callable[[], None]]

    def weights(self) -> dict[str, Weights]:
        """Return what is known of each model's weights, by the prefix of its facts."""

    def verify(self) -> None:
        """Look for a change that the engine has not announced."""

    def as_loaded(self, prompt: RequestPrompt) -> RequestPrompt:
        """Give a prompt the digest of the adapter in memory. Return it as is if it has that."""


class Access(ABC):
    """A rank's half of one store. No call waits for the network or the device.

    `load`, `open` and `extend` may raise a PDError.
    """

    # A step is saved in so many pieces, each as soon as it is computed.
    layer_groups: int

    @abstractmethod
    def load(self, order: LoadOrder) -> Future[int]:
        """Start a load. It ends once nothing writes the blocks, with the tokens now in place."""

    @abstractmethod
    def open(self, order: SaveOrder) -> Handle:
        """Return the handle for the save whose first step this is."""

    @abstractmethod
    def extend(self, handle: Handle, order: SaveOrder, layers_done: int | None) -> SendFuture:
        """Pass a step's new tokens, or more of its layers, to a handle from `open`."""

    @abstractmethod
    def close(self) -> None: ...
