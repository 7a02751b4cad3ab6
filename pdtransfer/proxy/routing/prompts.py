"""What routing needs to know of a prompt, in time and memory that its shape cannot inflate."""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Hashable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

MOST_PROMPTS = 1024  # A request with more is not disaggregated.
BLOCK_TOKENS = 128

_BYTES_PER_TOKEN = 4
_BLOCK_BYTES = BLOCK_TOKENS * _BYTES_PER_TOKEN
_BLOCK_BYTES_OF_IDS = BLOCK_TOKENS * 6  # An id and its comma take about six bytes.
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


@dataclass(kw_only=True, slots=True)
class Outline:
    """The prompts of one request. The counts of tokens are estimates."""

    tokens: int = 0
    # The ids are chained, so equal ids mean equal prefixes.
    blocks: list[Hashable] = field(default_factory=list)
    # The prompts have so many tokens up to the end of each block. With none, the blocks are alike.
    ends: MutableSequence[int] = field(default_factory=lambda: array("i"))
    # These blocks are the model's last answer in a conversation.
    last_answer: range = range(0)
    # All turns of a conversation have this id, which is that of its first question.
    opening: int | None = None

    def tokens_after(self, blocks: int) -> int:
        """Return what an engine computes that has so many leading blocks, which is at least 1."""
        if not blocks:
            return max(1, self.tokens)
        cached = self.ends[blocks - 1] if self.ends else self.tokens * blocks // len(self.blocks)
        return max(1, self.tokens - cached)


class _Passage(NamedTuple):
    """One message of a conversation, or any other part of a prompt."""

    text: bytes
    role: object = None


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
    found = Outline()
    bytes_left = _MOST_READ_BYTES
    for fields in prompts:
        values = []
        for value in fields:
            values.append(bytes(value[:bytes_left]))
            bytes_left -= len(values[-1])
        seed = xxh3_64_intdigest(scope)
        if len(values) == 1 and _TOKEN_IDS.match(values[0]):
            text = values[0].replace(b" ", b"")
            _add(found, text, tokens=text.count(b",") + 1, size=_BLOCK_BYTES_OF_IDS, seed=seed)
        else:
            _add_passages(found, [each for value in values for each in _passages(value)], seed)
    return found


def _add_passages(found: Outline, passages: Sequence[_Passage], seed: int) -> None:
    """Begin a block with each message, so that a turn's last block is one of the next turn's."""
    nbytes = 0
    for text, role in passages:
        first_block = len(found.blocks)
        tokens = (nbytes + len(text)) // _BYTES_PER_TOKEN - nbytes // _BYTES_PER_TOKEN
        nbytes += len(text)
        seed = _add(found, text, tokens=tokens, size=_BLOCK_BYTES, seed=seed)
        if role == "assistant":
            found.last_answer = range(first_block, len(found.blocks))
        elif role == "user" and found.opening is None:
            found.opening = seed


def _add(found: Outline, text: bytes, *, tokens: int, size: int, seed: int) -> int:
    """Add a text in blocks of `size` bytes. Return the id that the next block is chained to."""
    for start in range(0, len(text), size)[: _MOST_BLOCKS - len(found.blocks)]:
        seed = xxh3_64_intdigest(text[start : start + size], seed=seed)
        found.blocks.append(seed)
        found.ends.append(found.tokens + tokens * min(start + size, len(text)) // len(text))
    found.tokens += tokens
    return seed


def _passages(raw: bytes) -> list[_Passage]:
    """Turn a field's JSON into bytes that share a prefix where the rendered prompts would."""
    is_string = raw[:1] == b'"'
    if not is_string:
        raw = _MEDIA.sub(_stand_in, raw)
    if len(raw) > _MOST_DECODED_BYTES:
        return [_Passage(raw)]
    if not is_string and _has_many_small_values(raw):
        return [_Passage(raw)]
    try:
        value = _decoded(raw)
        return [_passage(item) for item in (value if isinstance(value, list) else [value])]
    except (ValueError, RecursionError):
        return [_Passage(raw)]


def _passage(item: Any) -> _Passage:
    text = "\0".join(_strings(item)).encode(errors="surrogatepass")
    return _Passage(text, role=item.get("role") if isinstance(item, dict) else None)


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
