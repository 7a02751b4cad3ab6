"""The scheduler's view of the cache: what all of an engine's ranks could load."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from pdtransfer.cache import messages as wire
from pdtransfer.cache.connection import Connection
from pdtransfer.cache.session import Operation
from pdtransfer.cache.shards import Shard, described, keys_of, namespace
from pdtransfer.config import PDConfig
from pdtransfer.errors import PDError, UsageError
from pdtransfer.model.keys import KeyExtras, KeySpace, Tokens
from pdtransfer.model.layout import Layout


class Hit(NamedTuple):
    """How many leading tokens can be had. They stay in RAM until `release`, or for one lease,
    unless they are more than it holds."""

    tokens: int
    release: Callable[[], None]
    model: str = ""  # the name under which they were found


class _Namespace(NamedTuple):
    model: str
    shards: list[Shard]
    space: KeySpace


class CacheIndex(Connection):
    """Until it has layouts, it can only clear everything and read the server's figures."""

    def __init__(self, config: PDConfig, address: str, layouts: Sequence[Layout] = ()) -> None:
        self.describe(layouts, [layouts[0].model] if layouts else [])
        super().__init__(config, address)
        self.loop.start(self.machine)

    def describe(self, layouts: Sequence[Layout], models: Sequence[str]) -> None:
        """Take the ranks' layouts, and names to use in place of theirs. Each name is tried if
        those before it miss."""
        names = []
        for model in models:
            shards, spaces = zip(*(namespace(each, model) for each in layouts), strict=True)
            names.append(_Namespace(model, list(dict.fromkeys(shards)), spaces[0]))
        self._names = names

    def lookup(
        self, tokens: Tokens, start: int = 0, extras: KeyExtras | None = None
    ) -> Future[Hit]:
        """Ends when the hit is in RAM. A server that is away gives a miss, which is `start`.

        `tokens` must not change until then.
        """
        if not (names := self._names):
            raise UsageError("a lookup needs the layouts of the engine's ranks")
        return self.run(self._lookup(names, tokens, int(start), extras))

    def clear(self) -> Future[None]:
        """Drop this model's chunks from every tier, however they are sharded."""
        return self.run(self._clear())

    def stats(self) -> Future[wire.CacheStats]:
        return self.run(self._stats())

    def _lookup(
        self, names: list[_Namespace], tokens: Tokens, start: int, extras: KeyExtras | None
    ) -> Operation[Hit]:
        """The longest hit under any of the names."""
        size = names[0].space.chunk_tokens
        first, best = start // size, Hit(start, lambda: None)
        for name in names:
            keys, is_fallback = keys_of(name.space.prompt(tokens, extras)), name is not names[0]
            try:
                reply = yield wire.CacheLookup(
                    *self.machine.next_id(),
                    [shard.id.hex() for shard in name.shards],
                    keys,
                    first,
                    is_fallback=is_fallback,
                    in_spans=True,
                    described=described(name.shards),
                )
            except PDError:
                break
            if reply.count:
                release = functools.partial(self.loop.call, self._release, reply)
                hit = Hit((first + reply.count) * size, release, name.model)
                best, shorter = (hit, best) if hit.tokens > best.tokens else (best, hit)
                shorter.release()
            if best.tokens + size > len(tokens):
                break
        return best

    def _release(self, reply: wire.CacheResponse, now: float) -> None:
        self.machine.finish(reply)

    def _clear(self) -> Operation[None]:
        every = [shard for name in self._names for shard in name.shards]
        ids = [shard.id.hex() for shard in every]
        yield wire.CacheClear(*self.machine.next_id(), ids or None, described(every))

    def _stats(self) -> Operation[wire.CacheStats]:
        reply = yield wire.CacheStatsRequest(*self.machine.next_id())
        stats: wire.CacheStats = reply.stats
        return stats
