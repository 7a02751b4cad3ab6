"""A decoder counts transferred tokens as cached, which would bill every prompt as a cache hit.

The count is edited in place, so that every other byte stays the engine's. Quotes inside a JSON
string are escaped, so generated text cannot match.
"""

from __future__ import annotations

import re

MARK = b'"cached_tokens"'
_COUNT = re.compile(rb'("prompt_tokens_details": ?\{[^{}]*?"cached_tokens": ?)(\d+)')


def cached_tokens(reply: bytes) -> int:
    match = _COUNT.search(reply)
    return int(match[2]) if match else 0


def cap_cached_tokens(reply: bytes, most: int) -> bytes:
    return _COUNT.sub(lambda match: match[1] + b"%d" % min(int(match[2]), most), reply)
