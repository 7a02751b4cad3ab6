"""The cache's side in each of vLLM's workers. No PDError reaches vLLM, which would stop."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future

from pdtransfer.cache.client import CacheClient, Loading, Saving
from pdtransfer.config import PDConfig
from pdtransfer.errors import Cancelled, PDError
from pdtransfer.integrations.vllm.caches import Caches
from pdtransfer.integrations.vllm.loaded import Loaded
from pdtransfer.integrations.vllm.orders import CacheLoad, CacheSave, Orders, Prompt, Report
from pdtransfer.runtime.engine_kv import EngineKV

log = logging.getLogger("pdtransfer.vllm")


class OffloadWorker:
    def __init__(
        self,
        config: PDConfig,
        caches: Caches,
        address: str,
        facts: Mapping[str, str],
        loaded: Loaded,
    ) -> None:
        engine = EngineKV(
            config, caches.groups, caches.model, caches.ranks, caches.total_layers, facts
        )
        self._client, self.layout = CacheClient(config, address, engine), engine.layout
        self._weights, self._generation = loaded, 0  # which this step's orders take for granted
        self._caches, self._layerwise = caches, config.use_layerwise
        # This step's work.
        self._loads: list[tuple[str, CacheLoad, Loading]] = []
        self._saves: list[CacheSave] = []
        self._begun: list[Saving] = []
        self._layers_loaded = self._layers_done = 0
        # The client's thread appends to these.
        self._loaded: deque[tuple[str, bool]] = deque()
        self._saved: deque[int] = deque()
        self._failed: set[str] = set()
        self._invalid: set[int] = set()

    def cancel(self, orders: Orders) -> None:
        for name in orders.cache_cancels:
            self._client.cancel(name)

    def begin_step(self, orders: Orders) -> None:
        self._layers_loaded = self._layers_done = 0
        self._generation = orders.generation
        for name, load in orders.cache_loads.items():
            self._load(name, load)
        for save in orders.cache_saves:
            if save.is_computed or self._layerwise:
                self._save(save, layerwise=not save.is_computed)
            else:
                self._saves.append(save)

    def await_layer(self, name: str) -> None:
        """The client ends every band, verified or failed, within its own deadlines."""
        index = self._layers_loaded
        if self._loads and self._caches.layer_names[index : index + 1] == [name]:
            self._layers_loaded += 1
            for _, _, loading in self._loads:
                loading.bands[self._client.band_count(index)].exception()

    def layer_done(self, name: str) -> None:
        """Layers count only in order. Those that come otherwise, or never, wait for the end."""
        done, caches = self._layers_done, self._caches
        if self._begun and done < caches.target_layers and name == caches.layer_names[done]:
            self._layers_done += 1
            for saving in self._begun:
                self._client.layers_done(saving, done + 1)

    def end_step(self) -> None:
        for saving in self._begun:
            self._client.layers_done(saving, len(self._caches.layer_names))
        for save in self._saves:
            self._save(save, layerwise=False)
        self._begun, self._saves = [], []

    def ended_loads(self) -> set[str]:
        """The asynchronous ones. Those that failed are in the next report."""
        for name, load, loading in self._loads:
            error: object = loading.exception()
            if self._layers_loaded < len(self._caches.layer_names):
                error = error or "the model did not wait for each of its layers"
            if error:
                self._fail(name, load, error)
        self._loads, ended = [], set()
        while self._loaded:
            name, whole = self._loaded.popleft()
            ended.add(name)
            if not whole:
                self._failed.add(name)
        return ended

    def invalid_blocks(self) -> set[int]:
        blocks, self._invalid = self._invalid, set()
        return blocks

    def report(self, report: Report) -> None:
        report.failed_loads, self._failed = self._failed, set()
        while self._saved:
            report.saved.append(self._saved.popleft())

    def close(self) -> None:
        self._client.close()

    def _is_current(self, prompt: Prompt) -> bool:
        """Whether the scheduler named what is in memory. It hears of a change a step late."""
        weights = self._weights
        return self._generation == weights.generation and weights.as_loaded(prompt) is prompt

    def _load(self, name: str, load: CacheLoad) -> None:
        def ended(future: Future[int]) -> None:
            if error := future.exception():
                _warn(name, error)
            self._loaded.append((name, not error))

        (tokens, extras, _), tables = load.prompt, self._caches.tables(load.blocks)
        try:
            if not self._is_current(load.prompt):
                raise Cancelled("its weights or its adapter's files have changed")
            loading = self._client.load(tokens, tables, load.start, extras, load.model)
        except PDError as error:
            self._fail(name, load, error)
            if not load.at_stake:
                self._loaded.append((name, False))
            return
        if load.at_stake:
            self._loads.append((name, load, loading))
        else:
            loading.add_done_callback(ended)

    def _fail(self, name: str, load: CacheLoad, error: object) -> None:
        _warn(name, error)
        self._failed.add(name)
        self._invalid.update(load.at_stake)

    def _save(self, save: CacheSave, layerwise: bool) -> None:
        def ended(future: Future[int]) -> None:
            error = future.exception()
            # The client itself tells of a server that is away, once.
            if isinstance(error, PDError) and not error.retryable and error.code != "cancelled":
                log.warning("request %r was not saved to the cache: %s", save.name, error)
            self._saved.append(save.number)

        if not self._is_current(save.prompt):
            return self._saved.append(save.number)
        (tokens, extras, _), tables = save.prompt, self._caches.tables(save.blocks)
        try:
            saving = self._client.save(
                save.name, tokens, tables, 0, extras, save.model, layerwise=layerwise
            )
        except PDError as error:
            log.warning("request %r cannot be saved to the cache: %s", save.name, error)
            return self._saved.append(save.number)
        saving.add_done_callback(ended)
        if layerwise:
            self._begun.append(saving)


def _warn(name: str, error: object) -> None:
    log.warning("request %r is computed, since its load from the cache failed: %s", name, error)
