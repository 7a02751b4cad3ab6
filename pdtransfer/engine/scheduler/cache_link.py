"""A scheduler's connection to the cache: its server, the clears that it owes, and its figures."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from math import inf
from time import monotonic
from typing import TypeVar

import msgspec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from pdtransfer.cache.client.connection import parse_address
from pdtransfer.cache.client.index import CacheIndex, Hit
from pdtransfer.cache.format.messages import CacheStats
from pdtransfer.cache.server import metrics as server_metrics
from pdtransfer.cache.server.server import CacheServer
from pdtransfer.config import PDConfig
from pdtransfer.engine.orders import StoredAs
from pdtransfer.errors import ConfigError, PDError
from pdtransfer.model.keys import KeyExtras
from pdtransfer.model.layout import Layout

log = logging.getLogger("pdtransfer.engine")

T = TypeVar("T")

_STATS_EVERY_S = 1.0
_CLEAR_EVERY_S = 0.5


class CacheFigures(msgspec.Struct):
    """An engine's use of the cache, and the figures of its server, if that answers."""

    loaded_tokens: int
    failed_loads: int
    server: CacheStats | None

    def families(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "pdtransfer_cache_loaded_tokens", "Tokens loaded from it.", value=self.loaded_tokens
        )
        yield CounterMetricFamily(
            "pdtransfer_cache_failed_loads", "Loads that failed.", value=self.failed_loads
        )
        yield GaugeMetricFamily(
            "pdtransfer_cache_up", "Whether the server answers.", value=int(self.server is not None)
        )
        if self.server:
            yield from server_metrics.families(self.server)


class CacheLink:
    """The link runs a server inside the scheduler's process if it is given no address."""

    def __init__(self, config: PDConfig) -> None:
        self._open = contextlib.ExitStack()
        misses = None
        if config.pd_cache_address:
            host, port = parse_address(config.pd_cache_address)
        else:
            server = self._open.enter_context(contextlib.closing(CacheServer.embedded(config)))
            host = server.host
            port = server.port
            misses = server.misses
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        index = CacheIndex(config, self.address, misses=misses)
        self._index = self._open.enter_context(contextlib.closing(index))
        # The engine saves under this name, once its ranks have greeted.
        self.model = ""
        self._earlier_models: Sequence[str] = ()
        # A stale cache may hold KV from before a reset, so it must not be used.
        self.is_stale = False
        self._clearing: Future[None] | None = None
        self._clear_at = 0.0
        self._stats: Future[CacheStats] | None = None
        self._stats_at = 0.0
        self._loaded_tokens = 0
        self._failed_loads = 0
        self._has_news = False
        self._was_saving = False

    @property
    def is_busy(self) -> bool:
        """An idle engine takes no steps, so it stays awake until its figures are out. Between
        attempts to clear it rests: a server that is away should not keep an engine awake."""
        is_clearing = self.is_stale and monotonic() >= self._clear_at
        return is_clearing or self._has_news or self._was_saving or bool(self._stats)

    def connect(self, layouts: list[Layout], model: str, earlier_models: Sequence[str]) -> None:
        """Take the ranks' layouts and the model's name. A clear also covers `earlier_models`."""
        self.model = model
        self._earlier_models = earlier_models
        self._index.describe(layouts, model)
        self._has_news = True
        self._clear_at = 0.0

    def look_up(self, tokens: Sequence[int], start: int, place: StoredAs) -> Future[Hit]:
        return _asked(lambda: self._index.lookup(tokens, start, place.extras, place.model))

    def stored_models(self) -> Future[dict[str, int]]:
        return _asked(self._index.stored_models)

    def keys_of(self, tokens: Sequence[int], extras: KeyExtras | None) -> list[bytes]:
        return self._index.keys_of(tokens, extras) if self.model else []

    def tiers_of(self, keys: Sequence[bytes]) -> Future[bytes]:
        return _asked(lambda: self._index.tiers_of(keys))

    def count_load(self, tokens: int, *, is_whole: bool) -> None:
        self._has_news = True
        if is_whole:
            self._loaded_tokens += tokens
        else:
            self._failed_loads += 1

    def step(self, is_saving: bool) -> None:
        """Note the end of saves, and go on with a clear that was not complete."""
        if self._was_saving and not is_saving:
            self._has_news = True
        self._was_saving = is_saving
        if self._clearing is None:
            if self.is_stale and not is_saving and monotonic() >= self._clear_at:
                self._clearing = self._ask_to_clear()
        elif self._clearing.done():
            self.is_stale = _is_owed(self._clearing.exception())
            self._clearing = None
            self._clear_at = monotonic() + _CLEAR_EVERY_S

    def clear(self, is_saving: bool) -> bool:
        """Return whether the chunks are gone. `step` drops those that a save under way adds."""
        error = self._ask_to_clear().exception() if self.model else "the engine is still starting"
        if error:
            log.warning("the cache was not cleared in full: %s", error)
        self.is_stale = is_saving or _is_owed(error)
        self._has_news = True
        self._clearing = None
        self._clear_at = 0.0 if self.model else inf
        return not error

    def figures(self) -> CacheFigures | None:
        """Return the figures now and then, and after each change."""
        if self._stats is None and (self._has_news or monotonic() >= self._stats_at):
            self._stats = _asked(self._index.stats)
            self._has_news = False
        if self._stats is None or not self._stats.done():
            return None
        server = None if self._stats.exception() else self._stats.result()
        self._stats = None
        self._stats_at = monotonic() + _STATS_EVERY_S
        return CacheFigures(
            loaded_tokens=self._loaded_tokens, failed_loads=self._failed_loads, server=server
        )

    def close(self) -> None:
        self._open.close()

    def _ask_to_clear(self) -> Future[None]:
        """Chunks under an earlier name go too, or the migration would bring them back."""
        return _asked(lambda: self._index.clear(self._earlier_models))


def _is_owed(error: object) -> bool:
    """Tell whether a clear must be tried again before the cache is used. A drive that cannot
    delete serves nothing old while its server runs, and each new try would clear the fleet."""
    return bool(error) and not isinstance(error, ConfigError)


def _asked(question: Callable[[], Future[T]]) -> Future[T]:
    """A client that has stopped costs the engine its cache, and no more."""
    try:
        return question()
    except PDError as error:
        future: Future[T] = Future()
        future.set_exception(error)
        return future
