"""A rank's access to the RAM and SSD cache."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import replace

from pdtransfer.cache.client.client import CacheClient, CacheTransfer
from pdtransfer.config import PDConfig
from pdtransfer.core.base import SendFuture
from pdtransfer.engine.identity.rank import RankIdentity
from pdtransfer.engine.orders import LoadOrder, RequestPrompt, SaveOrder, StoredAs
from pdtransfer.engine.rank.base import Access, Handle, RankTensors, RankWeights
from pdtransfer.errors import Cancelled
from pdtransfer.runtime.engine_kv import EngineKV


class CacheAccess(Access):
    def __init__(
        self,
        config: PDConfig,
        tensors: RankTensors,
        weights: RankWeights,
        *,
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
        self.layer_groups = self.client.layer_groups if config.use_layerwise else 1
        self._tensors = tensors
        self._weights = weights
        self._identity = identity

    def load(self, order: LoadOrder) -> Future[int]:
        assert isinstance(order.source, StoredAs)
        self._check_current(order.prompt)
        return self.client.load(
            order.prompt.tokens,
            self._tensors.tables(order.blocks),
            order.start,
            order.source.extras,
            order.source.model,
            by_layer=bool(order.by_layer_blocks),
        )

    def open(self, order: SaveOrder) -> Handle:
        self._check_current(order.fresh)
        return self.client.open(order.fresh.extras, str(order.target))

    def extend(self, handle: Handle, order: SaveOrder, layers_done: int | None) -> SendFuture:
        assert isinstance(handle, CacheTransfer)
        return handle.extend(
            order.fresh.tokens,
            self._tensors.tables(order.blocks),
            layers_done=layers_done,
            kept_from=self._tensors.for_each_kind(order.kept_from),
            state_at=order.state_at,
        )

    def close(self) -> None:
        self.client.close()

    def _check_current(self, prompt: RequestPrompt) -> None:
        """The scheduler hears of a change a step late, and may have named what is gone."""
        if not self._identity.is_named or self._weights.as_loaded(prompt) is not prompt:
            raise Cancelled("its weights or its adapter's files have changed")
