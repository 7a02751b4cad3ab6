"""The scheduler's view of the cache: what all of an engine's ranks could load."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from pdtransfer.cache import messages as wire
from pdtransfer.cache.connection import Connection, Work, keys_of
from pdtransfer.cache.shards import namespace
from pdtransfer.config import PDConfig
from pdtransfer.errors import PDError, UsageError
from pdtransfer.model.keys import KeyExtras, KeySpace, Tokens
from pdtransfer.model.layout import Layout


class Hit(NamedTuple):
    """How many leading tokens can be had. They stay in RAM until `release`, or for one lease."""

    tokens: int
    release: Callable[[], None]
    model: str = ""  # the name under which they were found


class _Name(NamedTuple):
    model: str
    shards: list[str]
    space: KeySpace


class CacheIndex:
    """With no layouts it can only clear everything and read the server's figures."""

    def __init__(self, config: PDConfig, address: str, layouts: Sequence[Layout] = ()) -> None:
        self._layouts = layouts
        self.rename([layouts[0].model] if layouts else [])
        self._connection = Connection(config, address)
        self._connection.start()

    def rename(self, models: Sequence[str]) -> None:
        """Use these names in place of the layouts' own. Each is tried if those before it miss."""
        names = []
        for model in models:
            shards, spaces = zip(*(namespace(each, model) for each in self._layouts), strict=True)
            names.append(_Name(model, list(dict.fromkeys(shards)), spaces[0]))
        self._names = names

    def lookup(
        self, tokens: Tokens, start: int = 0, extras: KeyExtras | None = None
    ) -> Future[Hit]:
        """Ends when the hit is in RAM. A server that is away gives a miss, which is `start`.

        `tokens` must not change until then.
        """
        if not (names := self._names):
            raise UsageError("a lookup needs the layouts of the engine's ranks")
        keys = keys_of(names[0].space, tokens, extras)
        work = self._lookup(names, keys, tokens, int(start), extras)
        return self._connection.run(work)

    def clear(self) -> Future[None]:
        """Drop this engine's chunks from both tiers."""
        return self._connection.run(self._clear())

    def stats(self) -> Future[wire.CacheStats]:
        return self._connection.run(self._stats())

    def close(self) -> None:
        self._connection.close()

    def _lookup(
        self, names: list[_Name], keys: bytes, tokens: Tokens, start: int, extras: KeyExtras | None
    ) -> Work[Hit]:
        """The longest hit under any of the names. `keys` are those of the first."""
        connection, size = self._connection, names[0].space.chunk_tokens
        first, best = start // size, Hit(start, lambda: None)
        for name in names:
            is_fallback = name is not names[0]
            if is_fallback:
                keys = keys_of(name.space, tokens, extras)
            try:
                reply = yield wire.CacheLookup(
                    *connection.names(), name.shards, keys, first, is_fallback=is_fallback
                )
            except PDError:
                break
            if reply.count:
                release = functools.partial(connection.finish, reply)
                hit = Hit((first + reply.count) * size, release, name.model)
                best, shorter = (hit, best) if hit.tokens > best.tokens else (best, hit)
                shorter.release()
            if best.tokens + size > len(tokens):
                break
        return best

    def _clear(self) -> Work[None]:
        every = [shard for name in self._names for shard in name.shards]
        yield wire.CacheClear(*self._connection.names(), every or None)

    def _stats(self) -> Work[wire.CacheStats]:
        reply = yield wire.CacheStatsRequest(*self._connection.names())
        stats: wire.CacheStats = reply.stats
        return stats
