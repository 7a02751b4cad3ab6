"""What routing needs to know of a prompt, in time and memory that its shape cannot inflate."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

MOST_PROMPTS = 1024  # in one request

_BYTES_PER_TOKEN = 4
_BLOCK_TOKENS = 128
_BLOCK_BYTES = _BLOCK_TOKENS * _BYTES_PER_TOKEN
_MOST_BLOCKS = 8192  # a million tokens
_MOST_READ_BYTES = 8 << 20
_MOST_DECODED_BYTES = 1 << 20
_TOKEN_IDS = re.compile(rb"\[\s*\d")
_SEVERAL = re.compile(rb'\[\s*["\[]')
_MEDIA = re.compile(rb'(?:;base64,|"data": ?")[^"]{1024,}')
# An array's first items, and one more to show that there are too many. The rest are skipped.
_Items = msgspec.defstruct(
    "_Items",
    [(f"_{n}", msgspec.Raw, msgspec.Raw()) for n in range(MOST_PROMPTS + 1)],
    array_like=True,
)


class Outline(NamedTuple):
    tokens: int  # about
    blocks: list[int]  # chained ids, so that equal ids mean equal prefixes


def items(value: bytes | memoryview) -> list[memoryview]:
    """A list of prompts as its prompts, and anything else as one. Empty if there are too many."""
    if not _SEVERAL.match(value):
        return [memoryview(value)]
    try:
        parsed = msgspec.json.decode(value, type=_Items) if len(value) <= _MOST_READ_BYTES else None
    except (msgspec.MsgspecError, RecursionError):
        parsed = None
    found = [memoryview(x) for x in msgspec.structs.astuple(parsed) if len(x)] if parsed else []
    return found if len(found) <= MOST_PROMPTS else []


def outline(scope: bytes, prompts: Sequence[Sequence[bytes | memoryview]]) -> Outline:
    """Each prompt is given as the JSON of its fields. `scope` keeps models and tenants apart."""
    tokens = 0
    blocks = list[int]()
    budget = _MOST_READ_BYTES
    for fields in prompts:
        raw = []
        for value in fields:
            raw.append(bytes(value[:budget]))
            budget -= len(raw[-1])
        if len(raw) == 1 and _TOKEN_IDS.match(raw[0]):
            text = raw[0].replace(b" ", b"")
            count = raw[0].count(b",") + 1
            step = _BLOCK_TOKENS * 6  # an id and its comma
        else:
            text = b"\0".join(map(_text_of, raw))
            step = _BLOCK_BYTES
            count = len(text) // _BYTES_PER_TOKEN
        tokens = tokens + count
        block = xxh3_64_intdigest(scope)
        for start in range(0, len(text), step)[: _MOST_BLOCKS - len(blocks)]:
            block = xxh3_64_intdigest(text[start : start + step], block)
            blocks.append(block)
    return Outline(tokens, blocks)


def _text_of(raw: bytes) -> bytes:
    """Bytes that share a prefix where the rendered prompts would."""
    raw = _MEDIA.sub(_stand_in, raw) if raw[:1] != b'"' else raw
    if len(raw) > _MOST_DECODED_BYTES:
        return raw
    if raw[:1] != b'"' and sum(map(raw.count, (b"{", b"[", b","))) > 1024 + len(raw) // 32:
        return raw  # decoded, so many small values would take many times their size
    try:
        return "\0".join(_strings(json.loads(raw))).encode(errors="surrogatepass")
    except (ValueError, RecursionError):
        return raw


def _stand_in(media: re.Match[bytes]) -> bytes:
    """An image costs about a block, however long its base64 is."""
    lead = b'"data":"' if media[0][:1] == b'"' else b""
    return lead + xxh3_64_hexdigest(media[0]).encode().ljust(_BLOCK_BYTES)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        # A hint for caching moves from message to message, and is not rendered.
        for name in sorted(value.keys() - {"type", "cache_control"}):
            yield from _strings(value[name])
