"""Edits the top level of a JSON object, and leaves each value as the bytes that it came as.

Decoding a body whole would take up to thirty times its size in memory, and seconds.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from pdtransfer.errors import UsageError

Fields = dict[str, bytes | memoryview]

MOST_FIELDS = 1024
LARGE_BYTES = 1 << 20  # `split` is for a thread of its own from here on

_KEY = re.compile(rb'\s*[{,]\s*("(?:[^"\\]|\\.){0,1024}")\s*:\s*')
# Engines use Python's parser, which takes these too. Each stand-in is as long as what it replaces.
_STAND_INS = ((b"NaN", b"0.0"), (b"Infinity", b"1.000000"), (b"\\ud", b"\\u0"), (b"\\uD", b"\\u0"))
_PAUSE_S = 0.05


class _Key:
    """No two are equal, so a key that is repeated keeps each of its values."""


def split(data: bytes) -> Fields:
    """Of a repeated key the last counts, as it does for an engine."""
    count = 0

    def new_key(kind: type, name: str) -> _Key:
        nonlocal count
        if (count := count + 1) > MOST_FIELDS:
            raise UsageError(f"over {MOST_FIELDS} fields")
        return _Key()

    strict = data
    for loose, stand_in in _STAND_INS:
        if loose in strict:
            strict = strict.replace(loose, stand_in)
            _let_others_run(data)
    try:
        values = msgspec.json.decode(strict, type=dict[_Key, msgspec.Raw], dec_hook=new_key)
        _let_others_run(data)
        fields: Fields = {}
        view, end = memoryview(data), 0
        for value in values.values():
            if (key := _KEY.match(data, end)) is None:
                raise UsageError("a field's name is too long")
            end = key.end() + len(value)
            fields[json.loads(key[1])] = view[key.end() : end]
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UsageError(f"the body must be a JSON object: {error}") from None
    return fields


def join(fields: Mapping[str, bytes | memoryview], **changes: Any) -> bytes:
    """A change that is bytes is taken for JSON already."""
    pieces: list[bytes | memoryview] = []
    for name, value in {**fields, **changes}.items():
        is_json = isinstance(value, (bytes, memoryview))
        pieces += [b",", json.dumps(name).encode(), b":"]
        pieces.append(value if is_json else msgspec.json.encode(value))
    return b"".join([b"{", *pieces[1:], b"}"])


def small(fields: Fields, name: str) -> Any:
    """A field's value, None if it is absent, or True if it is too long to be a setting."""
    if (value := fields.get(name)) is None:
        return None
    try:
        return json.loads(bytes(value)) if len(value) <= 512 else True
    except (ValueError, RecursionError):
        return True


def _let_others_run(data: bytes) -> None:
    """Each pass over a large body keeps the GIL, so the event loop gets a turn between them."""
    if len(data) >= LARGE_BYTES:
        time.sleep(_PAUSE_S)
