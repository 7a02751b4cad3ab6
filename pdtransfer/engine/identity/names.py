"""Turns facts into text, and into the name of an engine's chunks in the cache.

Both recipes are part of the SSD format.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

from pdtransfer.cache.format.shards import RAM_ONLY

LASTING = "identity="  # It begins each name whose chunks may outlive the server.
_LONGEST_SHOWN = 120


def cache_name(fingerprints: Iterable[Mapping[str, str]], *, may_last: bool) -> str:
    """Digest the ranks' fingerprints, in a way that does not depend on how many have each."""
    distinct = sorted({json.dumps(facts, sort_keys=True) for facts in fingerprints})
    digest = sha256(json.dumps(distinct).encode()).hexdigest()[:32]
    return (LASTING if may_last else RAM_ONLY) + digest


def shown(value: object) -> str:
    """Return short printable text that is equal only for equal values."""
    text = json.dumps(value, sort_keys=True, default=_plain)
    is_a_word = isinstance(value, str) and text == f'"{value}"' and not _reads_as_json(value)
    text = str(value) if is_a_word else text
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"{text[:60]}... ({sha256(text.encode()).hexdigest()[:32]})"


def _reads_as_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return sorted(value) if isinstance(value, (set, frozenset)) else str(value)
