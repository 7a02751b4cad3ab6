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


def _namespace_of(layouts: Sequence[Layout], model: str) -> _Namespace:
    sections: dict[Reach, _Shards] = {}
    for layout in layouts:
        for section in sections_of(layout, model):
            of_reach = sections.setdefault(section.reach, _Shards({}, section.space))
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
        self._chunks = len(self._keys[reach]) // KEY_BYTES
        self._pins: list[wire.CacheResponse] = []

    def pin_longest(self, start: int) -> Operation[int]:
        """The longest prefix at which every section has what it needs, or 0.

        Windows and states are surveyed first, so that no chunk is read from a drive in vain.
        """
        size = self._name.chunk_tokens
        first = start // size
        sparse = [x for x in self._name.sections if x != FULL]
        ends: Sequence[int] = range(first + 1, self._chunks + 1)  # in chunks
        for reach in sparse if ends else ():
            reply = yield self._request(reach, range(first, self._chunks), survey=True)
            held = {first + place for place in reply.held}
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
            described=described(shards),
            survey=survey,
        )


class CacheIndex(Connection):
    """Until it has layouts, it can only clear everything and read the server's figures."""

    def __init__(self, config: PDConfig, address: str, layouts: Sequence[Layout] = ()) -> None:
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
        """Ends when the hit is in RAM. A server that is away gives a miss, which is `start`.

        `tokens` must not change until then. `model` is a name to use in place of the described one.
        """
        if not self._layouts:
            raise UsageError("a lookup needs the layouts of the engine's ranks")
        name = self._namespace(model or self._model)
        return self.run(self._lookup(name, tokens, int(start), extras))

    def clear(self, models: Sequence[str] = ()) -> Future[None]:
        """Drop the chunks of the described name and of `models` from every tier, however they are
        sharded. An index that has no layouts drops every model's."""
        names = map(self._namespace, [self._model, *models] if self._layouts else [])
        sections = [section for name in names for section in name.sections.values()]
        return self.run(self._clear([shard for section in sections for shard in section.shards]))

    def stored_models(self) -> Future[dict[str, int]]:
        """Ends with how many chunks the server's RAM and drives hold under each model's name.
        Entries whose shard has no description count under ""."""
        return self.run(self._stored_models())

    def stats(self) -> Future[wire.CacheStats]:
        return self.run(self._stats())

    def _lookup(
        self, name: _Namespace, tokens: Tokens, start: int, extras: KeyExtras | None
    ) -> Operation[Hit]:
        search = _Search(self.machine, name, tokens, extras)
        with contextlib.suppress(PDError):
            if (found := (yield from search.pin_longest(start))) > start:
                release = functools.partial(self.loop.call, search.release)
                return Hit(tokens=found, release=release, model=name.model)
        search.release()
        return Hit(tokens=start, release=lambda: None)

    def _clear(self, shards: list[Shard]) -> Operation[None]:
        ids = [shard.id.hex() for shard in shards]
        yield wire.CacheClear(*self.machine.next_id(), ids or None, described(shards))

    def _stored_models(self) -> Operation[dict[str, int]]:
        reply: wire.CacheResponse = yield wire.CacheModelsRequest(*self.machine.next_id())
        return reply.models

    def _stats(self) -> Operation[wire.CacheStats]:
        reply = yield wire.CacheStatsRequest(*self.machine.next_id())
        stats: wire.CacheStats = reply.stats
        return stats
