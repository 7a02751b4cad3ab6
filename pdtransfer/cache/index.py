"""The scheduler's view of the cache: what all of an engine's ranks could load."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from pdtransfer.cache import messages as wire
from pdtransfer.cache.connection import Connection
from pdtransfer.cache.sections import FULL, Reach, sections_of
from pdtransfer.cache.session import ClientMachine, Operation
from pdtransfer.cache.shards import Shard, described, keys_of
from pdtransfer.config import PDConfig
from pdtransfer.core.messages import CODEC
from pdtransfer.errors import PDError, UsageError
from pdtransfer.model.keys import KEY_BYTES, KeyExtras, KeySpace, Tokens
from pdtransfer.model.layout import Layout


class Hit(NamedTuple):
    """How many leading tokens can be had. They stay in RAM until `release`, or for one lease,
    unless they are more than it holds."""

    tokens: int
    release: Callable[[], None]
    model: str = ""  # the name under which they were found


class _Shards(NamedTuple):
    """One section, on all the ranks that have it."""

    shards: dict[Shard, None]
    space: KeySpace


class _Namespace(NamedTuple):
    model: str
    chunk_tokens: int
    sections: dict[Reach, _Shards]


class _Search:
    """One lookup under one name."""

    def __init__(
        self,
        machine: ClientMachine,
        name: _Namespace,
        tokens: Tokens,
        extras: KeyExtras | None,
        is_fallback: bool,
    ) -> None:
        self._machine, self._name, self._is_fallback = machine, name, is_fallback
        prompt, self._keys = next(iter(name.sections.values())).space.prompt(tokens, extras), {}
        for reach, section in name.sections.items():
            prompt = prompt.in_space(section.space)
            self._keys[reach] = keys_of(prompt)
        self._chunks = len(self._keys[reach]) // KEY_BYTES
        self._pins: list[wire.CacheResponse] = []

    def pin_longest(self, start: int) -> Operation[int]:
        """The longest prefix at which every section has what it needs, or 0.

        Windows and states are surveyed first, so that no chunk is read from a drive in vain.
        """
        size = self._name.chunk_tokens
        first, sparse = start // size, [x for x in self._name.sections if x != FULL]
        ends: Sequence[int] = range(first + 1, self._chunks + 1)  # in chunks
        for reach in sparse if ends else ():
            reply = yield self._request(reach, range(first, self._chunks), survey=True)
            if reply.count:  # a server that knows no survey has pinned a leading run instead
                self._machine.finish(reply)
            held = {first + place for place in (*reply.held, *range(reply.count))}
            ends = [n for n in ends if held.issuperset(reach.chunks(start, n * size, size))]
        if FULL in self._name.sections and (ends or not sparse):
            count = yield from self._pin(FULL, range(first, ends[-1] if ends else first))
            ends = ends[: bisect_right(ends, first + count)]
        for reach in sparse if ends else ():
            chunks = reach.chunks(start, ends[-1] * size, size)
            if (yield from self._pin(reach, chunks)) < len(chunks):
                return 0
        return ends[-1] * size if ends else 0

    def release(self, now: float = 0) -> None:
        while self._pins:
            self._machine.finish(self._pins.pop())

    def _pin(self, reach: Reach, chunks: range) -> Operation[int]:
        reply: wire.CacheResponse = yield self._request(reach, chunks)
        if reply.count:
            self._pins.append(reply)
        return reply.count

    def _request(self, reach: Reach, chunks: range, survey: bool = False) -> wire.CacheLookup:
        shards = self._name.sections[reach].shards
        return wire.CacheLookup(
            *self._machine.next_id(),
            [shard.id.hex() for shard in shards],
            *reach.in_use(self._keys[reach][: chunks.stop * KEY_BYTES], chunks.start),
            is_fallback=self._is_fallback,
            in_spans=True,
            described=described(shards),
            survey=survey,
            codec=CODEC,
        )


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
            sections: dict[Reach, _Shards] = {}
            for each in [x for layout in layouts for x in sections_of(layout, model)]:
                sections.setdefault(each.reach, _Shards({}, each.space)).shards[each.shard] = None
            names.append(_Namespace(model, layouts[0].chunk_tokens, sections))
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
        best = Hit(start, lambda: None)
        for name in names:
            search = _Search(self.machine, name, tokens, extras, name is not names[0])
            release = functools.partial(self.loop.call, search.release)
            try:
                hit = Hit((yield from search.pin_longest(start)), release, name.model)
            except PDError:
                search.release()
                break
            if hit.tokens > best.tokens:
                best.release()
                best = hit
            else:
                search.release()
            if best.tokens + name.chunk_tokens > len(tokens):
                break
        return best

    def _clear(self) -> Operation[None]:
        every = [
            shard for name in self._names for x in name.sections.values() for shard in x.shards
        ]
        ids = [shard.id.hex() for shard in every]
        yield wire.CacheClear(*self.machine.next_id(), ids or None, described(every))

    def _stats(self) -> Operation[wire.CacheStats]:
        reply = yield wire.CacheStatsRequest(*self.machine.next_id())
        stats: wire.CacheStats = reply.stats
        return stats
