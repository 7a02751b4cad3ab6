"""The scheduler's view of the cache: what all of an engine's ranks could load."""

from __future__ import annotations

import contextlib
import functools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from pdtransfer.cache.client.connection import Connection
from pdtransfer.cache.client.session import ClientMachine, Operation
from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format.sections import FULL, Reach, sections_of
from pdtransfer.cache.format.shards import Shard, described, keys_of
from pdtransfer.config import PDConfig
from pdtransfer.errors import PDError, UsageError
from pdtransfer.model.keys import KEY_BYTES, KeyExtras, KeySpace, Tokens
from pdtransfer.model.layout import Layout

# This is a server's `misses`. It takes the shards' ids, a chunk's key and a number of chunks.
Misses = Callable[[list[bytes], bytes, int], bool]


class Hit(NamedTuple):
    """How many leading tokens can be had. They stay in RAM until `release`, or for one lease,
    unless they are more than it holds."""

    tokens: int
    release: Callable[[], None]
    # The tokens were found under this name.
    model: str = ""


def _miss(start: int) -> Hit:
    return Hit(tokens=start, release=lambda: None)


class _Shards(NamedTuple):
    """One section, on all the ranks that have it."""

    shards: dict[Shard, None]
    space: KeySpace


class _Namespace(NamedTuple):
    model: str
    chunk_tokens: int
    sections: dict[Reach, _Shards]


def _namespace_of(layouts: Sequence[Layout], model: str) -> _Namespace:
    sections: dict[Reach, _Shards] = {}
    for layout in layouts:
        for section in sections_of(layout, model):
            of_reach = sections.setdefault(section.reach, _Shards(shards={}, space=section.space))
            of_reach.shards[section.shard] = None
    return _Namespace(model=model, chunk_tokens=layouts[0].chunk_tokens, sections=sections)


class _Search:
    """One lookup under one name."""

    def __init__(
        self, machine: ClientMachine, name: _Namespace, tokens: Tokens, extras: KeyExtras | None
    ) -> None:
        self._machine = machine
        self._name = name
        prompt = next(iter(name.sections.values())).space.prompt(tokens, extras)
        self._keys = {}
        for reach, section in name.sections.items():
            prompt = prompt.in_space(section.space)
            self._keys[reach] = keys_of(prompt)
        # Every section has a key for each whole chunk.
        self._chunks = len(self._keys[reach]) // KEY_BYTES
        self._pins: list[wire.CacheResponse] = []

    def pin_longest(self, start: int) -> Operation[int]:
        """Pin the longest prefix at which every section has what it needs. Return its tokens.

        Windows and states are surveyed first, so that no chunk is read from a drive in vain.
        """
        size = self._name.chunk_tokens
        first = start // size
        sparse = [reach for reach in self._name.sections if reach != FULL]
        # A hit could end after any of these numbers of chunks.
        ends: Sequence[int] = range(first + 1, self._chunks + 1)
        if ends:
            for reach in sparse:
                ends = yield from self._survey(reach, start, ends)
        if FULL in self._name.sections and (ends or not sparse):
            end = ends[-1] if ends else first
            count = yield from self._pin(FULL, range(first, end))
            ends = ends[: bisect_right(ends, first + count)]
        if not ends:
            return 0
        tokens = ends[-1] * size
        for reach in sparse:
            chunks = reach.chunks(start, tokens, size)
            count = yield from self._pin(reach, chunks)
            if count < len(chunks):
                return 0
        return tokens

    def _survey(self, reach: Reach, start: int, ends: Sequence[int]) -> Operation[list[int]]:
        """Return those of the ends at which this section has what it needs."""
        size = self._name.chunk_tokens
        first = start // size
        reply = yield self._request(reach, range(first, self._chunks), survey=True)
        held = {first + place for place in reply.held}
        return [end for end in ends if held.issuperset(reach.chunks(start, end * size, size))]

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
        keys, first = reach.in_use(self._keys[reach][: chunks.stop * KEY_BYTES], chunks.start)
        return self._machine.new_request(
            wire.CacheLookup,
            shards=[shard.id.hex() for shard in shards],
            keys=keys,
            first=first,
            described=described(shards),
            survey=survey,
        )


class CacheIndex(Connection):
    """An index that has no layouts yet can only clear everything and read the server's figures."""

    def __init__(
        self,
        config: PDConfig,
        address: str,
        layouts: Sequence[Layout] = (),
        *,
        misses: Misses | None = None,
    ) -> None:
        """With the `misses` of a server in this process, most misses need no message or thread."""
        self._misses = misses
        self.describe(layouts, layouts[0].model if layouts else "")
        super().__init__(config, address)
        self.loop.start(self.machine)

    def describe(self, layouts: Sequence[Layout], model: str) -> None:
        """Take the ranks' layouts, and a name to use in place of theirs."""
        self._layouts = tuple(layouts)
        self._model = model
        self._namespace = functools.lru_cache(maxsize=16)(
            functools.partial(_namespace_of, self._layouts)
        )

    def lookup(
        self,
        tokens: Tokens,
        start: int = 0,
        extras: KeyExtras | None = None,
        model: str | None = None,
    ) -> Future[Hit]:
        """The Future ends when the hit is in RAM. A server that is away gives a miss: `start`.

        `tokens` must not change until then. `model` is a name to use in place of the described one.
        """
        if not self._layouts:
            raise UsageError("a lookup needs the layouts of the engine's ranks")
        name = self._namespace(model or self._model)
        if self._is_sure_miss(name, tokens, int(start), extras):
            missed: Future[Hit] = Future()
            missed.set_result(_miss(int(start)))
            return missed
        return self.run(self._lookup(name, tokens, int(start), extras))

    def clear(self, models: Sequence[str] = ()) -> Future[None]:
        """Drop the chunks of the described name and of `models` from every tier, however they are
        sharded. An index that has no layouts drops every model's."""
        shards: list[Shard] = []
        if self._layouts:
            for model in (self._model, *models):
                for section in self._namespace(model).sections.values():
                    shards += section.shards
        return self.run(self._clear(shards))

    def stored_models(self) -> Future[dict[str, int]]:
        """Count the chunks that the server's RAM and drives hold under each model's name.
        Entries whose shard has no description count under ""."""
        return self.run(self._stored_models())

    def stats(self) -> Future[wire.CacheStats]:
        return self.run(self._stats())

    def keys_of(self, tokens: Tokens, extras: KeyExtras | None) -> list[bytes]:
        """Return the key of each whole chunk, in the layers that have full attention."""
        keys = keys_of(self._namespace(self._model).sections[FULL].space.prompt(tokens, extras))
        return [keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES)]

    def tiers_of(self, keys: Sequence[bytes]) -> Future[bytes]:
        """Find a byte of `Tier` flags for each of those keys. An earlier server gives none."""
        return self.run(
            self._tiers_of(list(self._namespace(self._model).sections[FULL].shards), keys)
        )

    def _is_sure_miss(
        self, name: _Namespace, tokens: Tokens, start: int, extras: KeyExtras | None
    ) -> bool:
        """Full attention has no hit without its first chunk, so only that one's key is made."""
        if self._misses is None or list(name.sections) != [FULL]:
            return False
        section = name.sections[FULL]
        size = name.chunk_tokens
        first = start // size
        prompt = section.space.prompt(tokens[: (first + 1) * size], extras)
        key = keys_of(prompt)[first * KEY_BYTES :]
        shards = [shard.id for shard in section.shards]
        return bool(key) and self._misses(shards, key, len(tokens) // size - first)

    def _lookup(
        self, name: _Namespace, tokens: Tokens, start: int, extras: KeyExtras | None
    ) -> Operation[Hit]:
        search = _Search(self.machine, name, tokens, extras)
        with contextlib.suppress(PDError):
            found = yield from search.pin_longest(start)
            if found > start:
                release = functools.partial(self.loop.call, search.release)
                return Hit(tokens=found, release=release, model=name.model)
        search.release()
        return _miss(start)

    def _clear(self, shards: list[Shard]) -> Operation[None]:
        ids = [shard.id.hex() for shard in shards]
        yield self.machine.new_request(
            wire.CacheClear, shards=ids or None, described=described(shards)
        )

    def _stored_models(self) -> Operation[dict[str, int]]:
        reply: wire.CacheResponse = yield self.machine.new_request(wire.CacheModelsRequest)
        return reply.models

    def _stats(self) -> Operation[wire.CacheStats]:
        reply = yield self.machine.new_request(wire.CacheStatsRequest)
        stats: wire.CacheStats = reply.stats
        return stats

    def _tiers_of(self, shards: list[Shard], keys: Sequence[bytes]) -> Operation[bytes]:
        reply: wire.CacheResponse = yield self.machine.new_request(
            wire.CacheStatsRequest, shards=[shard.id.hex() for shard in shards], keys=b"".join(keys)
        )
        return reply.tiers
