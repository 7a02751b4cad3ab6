"""The scheduler's view of the cache: what all of an engine's ranks could load."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from pdtransfer.cache import messages as wire
from pdtransfer.cache.connection import Connection, Work, keys_of
from pdtransfer.cache.shards import shard_id
from pdtransfer.config import PDConfig
from pdtransfer.errors import PDError, UsageError
from pdtransfer.keys import KeyExtras, KeySpace, Tokens
from pdtransfer.layout import Layout


class Hit(NamedTuple):
    """How many leading tokens can be had. They stay in RAM until `release`, or for one lease."""

    tokens: int
    release: Callable[[], None]


class CacheIndex:
    """With no layouts it can only clear everything and read the server's figures."""

    def __init__(self, config: PDConfig, address: str, layouts: Sequence[Layout] = ()) -> None:
        self._shards = list(dict.fromkeys(map(shard_id, layouts)))
        self._space = KeySpace(layouts[0]) if layouts else None
        self._connection = Connection(config, address)
        self._connection.start()

    def lookup(
        self, tokens: Tokens, start: int = 0, extras: KeyExtras | None = None
    ) -> Future[Hit]:
        """Ends when the hit is in RAM. A server that is away gives a miss, which is `start`."""
        if self._space is None:
            raise UsageError("a lookup needs the layouts of the engine's ranks")
        keys = keys_of(self._space, tokens, extras)
        work = self._lookup(keys, int(start), self._space.chunk_tokens)
        return self._connection.ask(work, Future())

    def clear(self) -> Future[None]:
        """Drop this engine's chunks from both tiers."""
        return self._connection.run(self._clear())

    def stats(self) -> Future[wire.CacheStats]:
        return self._connection.run(self._stats())

    def close(self) -> None:
        self._connection.close()

    def _lookup(self, keys: bytes, start: int, size: int) -> Work[Hit]:
        connection, first = self._connection, start // size
        try:
            reply = yield wire.CacheLookup(*connection.names(), self._shards, keys, first)
        except PDError:
            return Hit(start, lambda: None)
        if not reply.count:
            return Hit(start, lambda: None)
        return Hit((first + reply.count) * size, lambda: connection.finish(reply))

    def _clear(self) -> Work[None]:
        yield wire.CacheClear(*self._connection.names(), self._shards or None)

    def _stats(self) -> Work[wire.CacheStats]:
        reply = yield wire.CacheStatsRequest(*self._connection.names())
        stats: wire.CacheStats = reply.stats
        return stats
