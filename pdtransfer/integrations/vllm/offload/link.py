"""The scheduler's line to the cache server, which it runs itself if it is given no address."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from time import monotonic
from typing import TypeVar

from pdtransfer.cache.connection import parse_address
from pdtransfer.cache.index import CacheIndex, Hit
from pdtransfer.cache.messages import CacheStats
from pdtransfer.cache.server import CacheServer
from pdtransfer.config import PDConfig
from pdtransfer.errors import PDError
from pdtransfer.integrations.vllm.orders import Prompt
from pdtransfer.model.layout import Layout

log = logging.getLogger("pdtransfer.vllm")

T = TypeVar("T")

_CLEAR_EVERY_S = 0.5


class Link:
    """The client gives each of its Futures a deadline."""

    def __init__(self, config: PDConfig) -> None:
        self._config, self._open = config, ExitStack()
        if config.pd_cache_address:
            host, port = parse_address(config.pd_cache_address)
        else:
            server = CacheServer.embedded(config)
            self._open.callback(server.close)
            host, port = server.host, server.port
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._index: CacheIndex | None = None
        # The cache may hold KV from before a reset, so nothing is loaded or saved.
        self.is_stale = False
        self._clearing: Future[None] | None = None
        self._clear_at = 0.0

    def connect(self, layouts: Sequence[Layout], models: Sequence[str]) -> None:
        """Call it again when the model's names change."""
        if self._index is None:
            self._index = CacheIndex(self._config, self.address, layouts)
            self._open.callback(self._index.close)
        self._index.rename(models)

    def lookup(self, prompt: Prompt, start: int) -> Future[Hit]:
        try:
            return self._connected().lookup(prompt.tokens, start, prompt.extras)
        except PDError as error:
            return _failed(error)

    def stats(self) -> Future[CacheStats]:
        try:
            return self._connected().stats()
        except PDError as error:
            return _failed(error)

    def reset(self, saving: bool) -> bool:
        """Whether the chunks are gone. A save under way may yet add some, which `heal` drops."""
        error = self._clear().exception()
        if error:
            log.warning("the cache is unused until it can be cleared: %s", error)
        self.is_stale, self._clearing = saving or bool(error), None
        self._clear_at = 0.0
        return not error

    def heal(self) -> None:
        """Go on with a reset that was not complete. No save may be under way."""
        if self._clearing is None and self.is_stale and monotonic() >= self._clear_at:
            self._clearing = self._clear()
        elif self._clearing and self._clearing.done():
            self.is_stale, self._clearing = bool(self._clearing.exception()), None
            self._clear_at = monotonic() + _CLEAR_EVERY_S

    @property
    def is_healing(self) -> bool:
        """False between attempts: a server that is away should not keep an engine awake."""
        return self.is_stale and monotonic() >= self._clear_at

    def close(self) -> None:
        self._open.close()

    def _clear(self) -> Future[None]:
        try:
            return self._connected().clear()
        except PDError as error:
            return _failed(error)

    def _connected(self) -> CacheIndex:
        if self._index is None:
            raise PDError("the engine has not taken its first step")
        return self._index


def _failed(error: PDError) -> Future[T]:
    future: Future[T] = Future()
    future.set_exception(error)
    return future
