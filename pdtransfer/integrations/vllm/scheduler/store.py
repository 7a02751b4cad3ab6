"""A store, as the planner sees it: somewhere that KV is loaded from and saved to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from pdtransfer.core.spec import TransferSpec
from pdtransfer.integrations.vllm.compat import CacheHitSource
from pdtransfer.integrations.vllm.orders import Blocks, LoadOrder, Orders
from pdtransfer.integrations.vllm.scheduler.identifier import Named

if TYPE_CHECKING:
    from vllm.v1.request import Request


class NextSave(NamedTuple):
    target: TransferSpec | str
    end: int  # in tokens
    total: int | None  # at which the save will end, if it is not for every step
    loaded_state_at: int = 0  # The request has loaded a state there, which is to be saved too.


class Store(ABC):
    """Its other half, in each worker, is an `Access` with the same name."""

    name: str
    hit_source: CacheHitSource  # for vLLM's metrics
    # If so, a step's blocks are unpinned as soon as they are read, as for the cache. If not, all
    # are kept until the last step is read, since a decoder may ask for any of them late.
    saves_each_step_alone: bool

    @abstractmethod
    def connect(self, named: Named) -> None:
        """At the start, and whenever the weights have changed."""

    @abstractmethod
    def add(self, request: Request) -> bool:
        """Take note of a new request. Returns whether it is to be saved here."""

    @abstractmethod
    def finished(self, request: Request, orders: Orders) -> None: ...

    # ---- loading

    @abstractmethod
    def may_load(self, request: Request) -> bool: ...

    @abstractmethod
    def offer(self, request: Request, computed: int, orders: Orders) -> int | None:
        """How many tokens after `computed` can be loaded. None is "ask again"."""

    def is_unbeatable(self, request: Request, offered: int | None) -> bool:
        """Whether the stores after this one need not be asked."""
        return False

    def loads_by_layer(self, tokens_left: int) -> bool:
        """Whether a hit that leaves so many tokens to compute can run while it is loading."""
        return False

    @abstractmethod
    def load(self, request: Request, tokens: int, blocks: Blocks, by_layer: bool) -> LoadOrder:
        """Its last offer was taken, for so many tokens."""

    @abstractmethod
    def decline(self, request: Request, orders: Orders) -> None:
        """The request runs without what this store has."""

    @abstractmethod
    def load_ended(self, name: str, order: LoadOrder, is_whole: bool) -> None: ...

    # ---- saving

    @abstractmethod
    def next_save(self, request: Request, computed: int) -> NextSave | None:
        """What to save of a request that will have KV for so many tokens after this step."""

    @abstractmethod
    def saves_again(self, request: Request) -> bool:
        """Whether a save that was called off starts again when its request is recomputed."""
