"""A decoder counts transferred tokens as cached, which would bill every prompt as a cache hit.

The counts are edited in place, so that every other byte stays the engine's. Quotes inside a JSON
string are escaped, so generated text cannot match.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from pdtransfer.proxy import apis

MARK = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)"')

_OBJECTS = {
    apis.MESSAGES.name: re.compile(rb'"usage": ?\{[^{}]*\}'),
    apis.COHERE.name: re.compile(rb'"usage": ?\{(?:[^{}]|\{[^{}]*\})*\}'),
}
_DETAILS = re.compile(rb'"(?:prompt|input)_tokens_details": ?\{[^{}]*')
_READ = re.compile(
    rb'("(?:cached_tokens|cache_read_input_tokens)": ?|"cached_tokens_per_turn": ?\[)(\d+)'
)
_WRITTEN = re.compile(
    rb'("(?:created_cache_tokens|cache_write_tokens|cache_creation_input_tokens)": ?)(\d+)'
)
_NEITHER = re.compile(rb'("input_tokens": ?)(\d+)')  # Anthropic's leaves out both of those


class CacheUse(NamedTuple):
    read: int
    written: int


def cache_use(api: apis.Api, reply: bytes) -> CacheUse:
    found = _OBJECTS.get(api.name, _DETAILS).findall(reply)
    return _counts(found[-1] if found else b"")


def as_the_prefillers(api: apis.Api, reply: bytes, theirs: CacheUse) -> bytes:
    def corrected(match: re.Match[bytes]) -> bytes:
        text, ours = match[0], _counts(match[0])
        if ours.read <= theirs.read:
            return text
        text = _READ.sub(lambda x: x[1] + b"%d" % theirs.read, text)
        text = _WRITTEN.sub(lambda x: x[1] + b"%d" % theirs.written, text)
        moved = sum(ours) - sum(_counts(text)) if api is apis.MESSAGES else 0
        return _NEITHER.sub(lambda x: x[1] + b"%d" % max(0, int(x[2]) + moved), text)

    return _OBJECTS.get(api.name, _DETAILS).sub(corrected, reply)


def _counts(text: bytes) -> CacheUse:
    return CacheUse(*(int(x[2]) if (x := each.search(text)) else 0 for each in (_READ, _WRITTEN)))
