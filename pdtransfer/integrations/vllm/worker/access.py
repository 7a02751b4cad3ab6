"""A worker's half of each store. No call waits for the network or the device."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace

from pdtransfer.cache.client.client import CacheClient, CacheTransfer
from pdtransfer.config import PDConfig
from pdtransfer.core.base import SendFuture
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import Cancelled, PDError
from pdtransfer.integrations.vllm.identity.loaded import Loaded
from pdtransfer.integrations.vllm.identity.rank import RankIdentity
from pdtransfer.integrations.vllm.orders import (
    AwaitedTransfer,
    LoadOrder,
    Orders,
    Ports,
    RequestPrompt,
    SaveOrder,
    StoredAs,
    WorkerReport,
)
from pdtransfer.integrations.vllm.settings import sides
from pdtransfer.integrations.vllm.staged_flag import flag_writer
from pdtransfer.integrations.vllm.worker.tensors import KVTensors
from pdtransfer.receiver import Receiver
from pdtransfer.runtime.engine_kv import EngineKV
from pdtransfer.sender import Sender, Transfer
from pdtransfer.stats import Stats

log = logging.getLogger("pdtransfer.vllm")

Handle = Transfer | CacheTransfer


class Access(ABC):
    """`load`, `open` and `extend` may raise a PDError."""

    layer_groups: int  # a step is saved in so many pieces, each as soon as it is computed

    @abstractmethod
    def load(self, order: LoadOrder) -> Future[int]:
        """Ends, when nothing writes the blocks any more, with the leading tokens in place."""

    @abstractmethod
    def open(self, order: SaveOrder) -> Handle:
        """The handle for the save whose first step this is."""

    @abstractmethod
    def extend(
        self, handle: Handle, order: SaveOrder, tokens: Sequence[int], layers_done: int | None
    ) -> SendFuture:
        """Pass a step's new tokens, or more of its layers, to a handle from `open`."""

    @abstractmethod
    def close(self) -> None: ...


class PeerAccess(Access):
    """A Sender, a Receiver, both or neither. The scheduler orders only what they can do."""

    def __init__(
        self,
        config: PDConfig,
        tensors: KVTensors,
        loaded: Loaded,
        facts: Mapping[str, str],
        reuse: bool,
    ) -> None:
        self._tensors = tensors
        self._as_loaded = loaded.as_loaded
        self.layer_groups = config.pd_layer_groups if config.use_layerwise else 1
        self.ports = Ports(None, None)
        self.ends: dict[str, Sender | Receiver] = {}
        config = replace(config, chunk_size=tensors.chunk_size(config.chunk_size))
        common = config, tensors.groups, tensors.model
        ranks = tensors.ranks
        layers = tensors.total_layers
        sends, receives = sides(config)
        with ExitStack() as stack:
            if sends:
                sender = Sender(*common, ranks=ranks, total_layers=layers, fingerprint=facts)
                self.ends["sender"] = self._sender = stack.enter_context(sender)
                self.ports.sender = sender.listen()
            if receives:
                receiver = Receiver(*common, ranks=ranks, fingerprint=facts, reuse=reuse)
                self.ends["receiver"] = self._receiver = stack.enter_context(receiver)
                self.ports.receiver = receiver.host, receiver.init_port, receiver.alloc_port
            self._open = stack.pop_all()

    def begin_step(self, orders: Orders) -> None:
        for end in self.ends.values():
            end.runtime.note_step(orders.has_work)
        # Each transfer comes to every rank, so one can speak for all.
        name = orders.staged_flag if self._tensors.ranks.rank == 0 else None
        if name and (writer := flag_writer(name)):
            self._receiver.runtime.watch_staged(writer)

    def tend_pool(self, orders: Orders, report: WorkerReport) -> None:
        """After the step's loads, which may need chunks that this unpins."""
        try:
            for prompt, awaited in orders.declines:
                # A load of nothing unpins the chunks, and tells the sender to skip the rest.
                count = len(prompt.tokens)
                self._load(prompt, awaited, count, self._tensors.no_tables(count))
            for req_id, sources in orders.releases:
                self._receiver.release(req_id, sources=sources)
        except PDError as error:
            log.warning("KV that no request needs stays until its lease ends: %s", error)
        for name, prompt in orders.lookups.items():
            tokens, extras, _ = self._as_loaded(prompt)
            try:
                report.found[name] = [self._receiver.lookup(tokens, extras=extras)]
            except PDError as error:
                log.warning("request %r: a lookup failed: %s", name, error)
                report.found[name] = [0]

    def load(self, order: LoadOrder) -> Future[int]:
        assert not isinstance(order.source, StoredAs)
        return self._load(
            order.prompt, order.source, order.start, self._tensors.tables(order.blocks)
        )

    def open(self, order: SaveOrder) -> Handle:
        assert isinstance(order.target, TransferSpec)
        return self._sender.open(order.target, extras=self._as_loaded(order.fresh).extras)

    def extend(
        self, handle: Handle, order: SaveOrder, tokens: Sequence[int], layers_done: int | None
    ) -> SendFuture:
        return handle.extend(tokens, self._tensors.tables(order.blocks), layers_done=layers_done)

    def reset(self, facts: Mapping[str, str] | None) -> None:
        """Forget all KV and fail its transfers. `facts` are a new fingerprint."""
        for end in self.ends.values():
            end.reset(facts)

    def stats(self) -> dict[str, Stats]:
        return {role: end.stats() for role, end in self.ends.items()}

    def close(self) -> None:
        self._open.close()

    def _load(
        self, prompt: RequestPrompt, awaited: AwaitedTransfer | None, start: int, tables: object
    ) -> Future[int]:
        (tokens, extras, _) = self._as_loaded(prompt)
        (req_id, sources) = awaited or (None, ())
        return self._receiver.load(tokens, tables, req_id, start, extras=extras, sources=sources)


class CacheAccess(Access):
    def __init__(
        self,
        config: PDConfig,
        tensors: KVTensors,
        loaded: Loaded,
        identity: RankIdentity,
        address: str,
    ) -> None:
        config = replace(config, chunk_size=tensors.cached_chunk_size(config.chunk_size))
        engine = EngineKV(
            config=config,
            kv=tensors.cached_groups,
            model=tensors.model,
            ranks=tensors.ranks,
            total_layers=tensors.total_layers,
        )
        self.client = CacheClient(config, address, engine)
        self.layer_groups = self.client.copies.layer_groups if config.use_layerwise else 1
        self._tensors = tensors
        self._loaded = loaded
        self._identity = identity

    def load(self, order: LoadOrder) -> Future[int]:
        assert isinstance(order.source, StoredAs)
        return self.client.load(
            self._current(order.prompt).tokens,
            self._tensors.tables(order.blocks),
            order.start,
            order.source.extras,
            order.source.model,
            by_layer=bool(order.by_layer_blocks),
        )

    def open(self, order: SaveOrder) -> Handle:
        return self.client.open(self._current(order.fresh).extras, str(order.target))

    def extend(
        self, handle: Handle, order: SaveOrder, tokens: Sequence[int], layers_done: int | None
    ) -> SendFuture:
        assert isinstance(handle, CacheTransfer)
        return handle.extend(
            tokens,
            self._tensors.tables(order.blocks),
            layers_done=layers_done,
            kept_from=self._tensors.for_each_kind(order.kept_from),
            state_at=order.state_at,
        )

    def close(self) -> None:
        self.client.close()

    def _current(self, prompt: RequestPrompt) -> RequestPrompt:
        """The scheduler hears of a change a step late, and may have named what is gone."""
        if not self._identity.is_named or self._loaded.as_loaded(prompt) is not prompt:
            raise Cancelled("its weights or its adapter's files have changed")
        return prompt
