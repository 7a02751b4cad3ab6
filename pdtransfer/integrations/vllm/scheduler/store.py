"""A store, as the planner sees it: somewhere that KV is loaded from and saved to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from pdtransfer.core.spec import TransferSpec
from pdtransfer.engine.orders import Blocks, LoadOrder, Orders
from pdtransfer.engine.scheduler.identifier import Named
from pdtransfer.integrations.vllm.compat import CacheHitSource

if TYPE_CHECKING:
    from vllm.v1.request import Request


class LoadEnd(Enum):
    WHOLE = auto()
    FAILED = auto()
    # The prefiller has preempted the request, and will send it again.
    PREEMPTED = auto()


class NextSave(NamedTuple):
    """How far a save should come in this step, in tokens."""

    target: TransferSpec | str
    end: int
    # The save ends at this many tokens. With None it goes on for as long as the request runs.
    total: int | None
    # The request has loaded a state after this many tokens, which is to be saved too.
    loaded_state_at: int = 0


class Store(ABC):
    """A store's other half, in each worker, is an `Access` under the same name."""

    name: str
    hit_source: CacheHitSource  # vLLM's metrics count the store's hits under this source.
    # If so, a step's blocks are unpinned as soon as they are read, as for the cache. If not, all
    # are kept until the last step is read, since a decoder may ask for any of them late.
    saves_each_step_alone: bool
    # If so, a request that runs alone is saved only after its first token.
    saves_may_wait = False

    @abstractmethod
    def connect(self, named: Named) -> None:
        """Take the engine's names, at the start and whenever the weights have changed."""

    @abstractmethod
    def add(self, request: Request, orders: Orders) -> bool:
        """Take note of a new request. Return whether it is to be saved here."""

    @abstractmethod
    def finished(self, request: Request, orders: Orders) -> None: ...

    # ---- loading

    @abstractmethod
    def may_load(self, request: Request) -> bool: ...

    @abstractmethod
    def offer(self, request: Request, computed: int, orders: Orders) -> int | None:
        """Return how many tokens after `computed` can be loaded, or None for "ask again"."""

    def is_unbeatable(self, request: Request, offered: int | None) -> bool:
        """Tell whether the stores after this one need not be asked."""
        return False

    def loads_by_layer(self, tokens_left: int) -> bool:
        """Tell whether a hit that leaves so many tokens to compute can run while it is loading."""
        return False

    @abstractmethod
    def load(self, request: Request, tokens: int, blocks: Blocks, by_layer: bool) -> LoadOrder:
        """Order the load of so many tokens, since vLLM has taken the store's last offer."""

    @abstractmethod
    def decline(self, request: Request, orders: Orders) -> None:
        """The request runs without what this store has."""

    @abstractmethod
    def load_ended(
        self, request_id: str, order: LoadOrder, end: LoadEnd, orders: Orders
    ) -> None: ...

    # ---- saving

    @abstractmethod
    def next_save(self, request: Request, computed: int) -> NextSave | None:
        """Say what to save of a request that will have KV for so many tokens after this step."""

    def decoder_of(self, request: Request) -> TransferSpec | None:
        """Return where a request that is saved here goes, if that is another engine."""
        return None
