"""What routing needs to know of a prompt, in time and memory that its shape cannot inflate."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

MOST_PROMPTS = 1024  # A request with more is not disaggregated.

_BYTES_PER_TOKEN = 4
_BLOCK_TOKENS = 128
_BLOCK_BYTES = _BLOCK_TOKENS * _BYTES_PER_TOKEN
_BLOCK_BYTES_OF_IDS = _BLOCK_TOKENS * 6  # An id and its comma take about six bytes.
_MOST_BLOCKS = 8192  # That is a million tokens.
_MOST_READ_BYTES = 8 << 20
_MOST_DECODED_BYTES = 1 << 20
_TOKEN_IDS = re.compile(rb"\[\s*\d")
_SEVERAL = re.compile(rb'\[\s*["\[]')
_MEDIA = re.compile(rb'(?:;base64,|"data": ?")[^"]{1024,}')
# This takes an array's first items, and one more to show that there are too many.
# The rest are skipped.
_Items = msgspec.defstruct(
    "_Items",
    [(f"_{n}", msgspec.Raw, msgspec.Raw()) for n in range(MOST_PROMPTS + 1)],
    array_like=True,
)


class Outline(NamedTuple):
    estimated_tokens: int
    # The ids are chained, so equal ids mean equal prefixes.
    blocks: list[int]


def split_prompts(value: bytes | memoryview) -> list[memoryview]:
    """Return the prompts in a list of prompts, and take anything else for one.

    Return none if the list has too many, is too large, or cannot be read.
    """
    if not _SEVERAL.match(value):
        return [memoryview(value)]
    if len(value) > _MOST_READ_BYTES:
        return []
    try:
        items = msgspec.json.decode(value, type=_Items)
    except (msgspec.MsgspecError, RecursionError):
        return []
    found = [memoryview(item) for item in msgspec.structs.astuple(items) if len(item)]
    return found if len(found) <= MOST_PROMPTS else []


def outline(scope: bytes, prompts: Sequence[Sequence[bytes | memoryview]]) -> Outline:
    """Measure and hash prompts, each of which is given as the JSON of its fields.

    `scope` begins each chain of ids, and so keeps models and tenants apart.
    """
    tokens = 0
    blocks: list[int] = []
    bytes_left = _MOST_READ_BYTES
    for fields in prompts:
        values = []
        for value in fields:
            values.append(bytes(value[:bytes_left]))
            bytes_left -= len(values[-1])
        if len(values) == 1 and _TOKEN_IDS.match(values[0]):
            text = values[0].replace(b" ", b"")
            tokens += text.count(b",") + 1
            block_bytes = _BLOCK_BYTES_OF_IDS
        else:
            text = b"\0".join(map(_text_of, values))
            tokens += len(text) // _BYTES_PER_TOKEN
            block_bytes = _BLOCK_BYTES
        blocks_left = _MOST_BLOCKS - len(blocks)
        block = xxh3_64_intdigest(scope)
        for start in range(0, len(text), block_bytes)[:blocks_left]:
            block = xxh3_64_intdigest(text[start : start + block_bytes], seed=block)
            blocks.append(block)
    return Outline(estimated_tokens=tokens, blocks=blocks)


def _text_of(raw: bytes) -> bytes:
    """Turn a field's JSON into bytes that share a prefix where the rendered prompts would."""
    is_string = raw[:1] == b'"'
    if not is_string:
        raw = _MEDIA.sub(_stand_in, raw)
    if len(raw) > _MOST_DECODED_BYTES:
        return raw
    if not is_string and _has_many_small_values(raw):
        return raw
    try:
        return "\0".join(_strings(_decoded(raw))).encode(errors="surrogatepass")
    except (ValueError, RecursionError):
        return raw


def _decoded(raw: bytes) -> Any:
    try:
        return msgspec.json.decode(raw)
    except (msgspec.MsgspecError, ValueError):
        return json.loads(raw)  # Python's parser is slower, but takes all that an engine takes.


def _has_many_small_values(raw: bytes) -> bool:
    """Tell JSON that would take many times its size once it is decoded."""
    values = raw.count(b"{") + raw.count(b"[") + raw.count(b",")
    return values > 1024 + len(raw) // 32


def _stand_in(media: re.Match[bytes]) -> bytes:
    """Replace an image with a digest of one block's length, however long its base64 is."""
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
