"""Reads an answer's `usage`, and corrects the count of cached tokens in it.

A decoder counts transferred tokens as cached, which would bill every prompt as a cache hit. Only
the counts in an answer's own `usage` are edited, so every other byte stays the engine's.
"""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from pdtransfer.proxy.http import events
from pdtransfer.proxy.http.apis import Api
from pdtransfer.proxy.http.json_fields import Node, edited

MARK = b'"cache'  # The name of each API's count of cache hits begins so.
_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?([0-9]{1,9})')


class CacheUse(NamedTuple):
    """How many of a prompt's tokens an engine read from its cache, and wrote to it."""

    read: int
    written: int


class Counts:
    """One `usage` object's counts of cached tokens."""

    def __init__(self, api: Api, usage: Node) -> None:
        self._names = api.usage
        self._usage = usage
        self._holder = usage[api.usage.details] if api.usage.details else usage
        self.use = CacheUse(
            read=self._number(api.usage.read), written=self._number(api.usage.written)
        )

    @property
    def is_all_cached(self) -> bool:
        """Tell whether no token of the prompt was computed, which no engine says of itself."""
        if self._names.neither:
            return not self._number(self._names.neither) and not self.use.written
        total = functools.reduce(Node.__getitem__, self._names.prompt_tokens, self._usage)
        return bool(total.value == self.use.read)

    def changes(self, theirs: CacheUse) -> dict[Node, Any]:
        """Return the edits that put the prefiller's counts in place of larger ones."""
        if self.use.read <= theirs.read:
            return {}
        names = self._names
        numbers = {names.read: theirs.read}
        if names.written and self._has_number(names.written):
            numbers[names.written] = theirs.written
        if names.neither and self._has_number(names.neither):
            no_longer_cached = self.use.read + self.use.written - sum(numbers.values())
            numbers[names.neither] = max(0, self._number(names.neither) + no_longer_cached)
        changes: dict[Node, Any] = {}
        for name, number in numbers.items():
            node = self._holder[name]
            changes[node] = type(node.value)(number)  # Cohere's counts are floats.
        if names.read_by_turn:
            turns = self._holder[names.read_by_turn]
            if isinstance(turns.value, list) and turns.value:
                changes[turns] = [theirs.read, *turns.value[1:]]
        return changes

    def _has_number(self, name: str) -> bool:
        value = self._holder[name].value
        return type(value) is int or (type(value) is float and value.is_integer())

    def _number(self, name: str | None) -> int:
        if name is None or not self._has_number(name):
            return 0
        return int(self._holder[name].value)


def output_tokens(answer: bytes) -> int:
    """Return the count in a whole answer's `usage`, or 0 if it has none."""
    count = _OUTPUT_TOKENS.search(answer, max(0, answer.rfind(b'"usage"')))
    return int(count[1]) if count else 0


def hits_in(api: Api, data: bytes, *, is_stream: bool) -> list[Counts]:
    """Return the counts that show a hit, in an answer or in whole lines of its stream."""
    answers = list(events.payloads(data)) if is_stream else [Node(data)]
    if is_stream and api.event_holder:
        answers += [event[api.event_holder] for event in answers]
    found = [Counts(api, answer["usage"]) for answer in answers]
    return [counts for counts in found if counts.use.read]


def as_the_prefillers(data: bytes, hits: list[Counts], theirs: CacheUse) -> bytes:
    """Edit the `hits` that were found in `data`, so that they show the prefiller's use."""
    changes: dict[Node, Any] = {}
    for counts in hits:
        changes |= counts.changes(theirs)
    return edited(data, changes)
