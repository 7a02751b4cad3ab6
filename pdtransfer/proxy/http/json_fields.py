"""Reads and edits JSON field by field, and leaves each other value as the bytes that it came as.

Decoding a body whole would take up to thirty times its size in memory, and seconds.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from pdtransfer.errors import UsageError

Fields = dict[str, bytes | memoryview]
# A large text is kept as these pieces, since joining them would copy it.
Pieces = list[bytes | memoryview]

MOST_FIELDS = 1024
# A body of this size pauses in `split`, so it must be split on a thread of its own.
LARGE_BYTES = 1 << 20

# This matches from the end of one value in an object to the start of the next.
_KEY = re.compile(rb'\s*[{,]\s*("(?:[^"\\]|\\.){0,1024}")\s*:\s*')
# Engines use Python's parser, which takes these too. Each stand-in is as long as what it replaces.
_STAND_INS = ((b"NaN", b"0.0"), (b"Infinity", b"1.000000"), (b"\\ud", b"\\u0"), (b"\\uD", b"\\u0"))
# A pause takes about as long as the pass before it.
_PAUSE_S_FOR_A_BYTE = 0.05 / (64 << 20)
_MOST_SETTING_BYTES = 512
_SMALL_BYTES = 1 << 16
_REPLY_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])


class _Key:
    """A key that equals no other, so that a repeated name keeps each of its values."""


_RawMembers = dict[_Key, msgspec.Raw]
_SMALL_DECODER = msgspec.json.Decoder(_RawMembers, dec_hook=lambda kind, name: _Key())


class Node:
    """A value at its place in a JSON text. It is false if there is none.

    `Node(text)["usage"]["cached_tokens"]` splits only the objects on the way to that field, so
    nothing that lies elsewhere can pass for it.
    """

    def __init__(self, text: bytes, start: int = 0, end: int | None = None) -> None:
        self._text = text
        self.start = start
        self.end = len(text) if end is None else end
        self._members: dict[str, slice] | None = None

    def __bool__(self) -> bool:
        return self.start < self.end

    def __getitem__(self, name: str) -> Node:
        if self._members is None:
            self._members = self._find_members()
        span = self._members.get(name)
        if span is None:
            return Node(b"")
        return Node(self._text, self.start + span.start, self.start + span.stop)

    @property
    def raw(self) -> bytes:
        return self._text[self.start : self.end]

    @property
    def value(self) -> Any:
        """Decode the value. Return None if it is absent, and True if it is too long."""
        if not self:
            return None
        return _decoded(memoryview(self._text)[self.start : self.end])

    def _find_members(self) -> dict[str, slice]:
        """Return where each member lies. What is no object has none."""
        if not self:
            return {}
        try:
            return _members(self.raw)
        except UsageError:
            return {}


def edited(text: bytes, changes: Mapping[Node, Any]) -> bytes:
    """Give these nodes of `text` new values, and keep every other byte."""
    pieces: list[bytes] = []
    end = 0
    for node in sorted(changes, key=lambda node: node.start):
        pieces += [text[end : node.start], msgspec.json.encode(changes[node])]
        end = node.end
    return b"".join([*pieces, text[end:]])


def split(data: bytes) -> Fields:
    """Split an object into its fields. The last of a repeated key counts, as for an engine."""
    view = memoryview(data)
    pause_s = _PAUSE_S_FOR_A_BYTE * len(data) if len(data) >= LARGE_BYTES else 0.0
    return {name: view[span] for name, span in _members(data, pause_s).items()}


def split_reply(data: bytes) -> Fields:
    """Split an engine's reply into its fields. What is no object has none.

    A reply needs none of the limits on a client's body, so this is quicker than `split`.
    """
    try:
        return {name: memoryview(value) for name, value in _REPLY_DECODER.decode(data).items()}
    except (msgspec.MsgspecError, ValueError, RecursionError):
        pass  # It may hold what only Python's parser takes.
    try:
        return {name: data[span] for name, span in _members(data).items()}
    except UsageError:
        return {}


def join(fields: Mapping[str, bytes | memoryview], **changes: Any) -> bytes:
    """Encode the fields as an object, with these changes. Bytes are taken for JSON already."""
    return b"".join(pieces_of(fields, **changes))


def pieces_of(fields: Mapping[str, bytes | memoryview], **changes: Any) -> Pieces:
    pieces: Pieces = []
    for name, value in {**fields, **changes}.items():
        is_json = isinstance(value, (bytes, memoryview))
        pieces += [b",", _encoded_name(name), b":"]
        pieces.append(value if is_json else msgspec.json.encode(value))
    return [b"{", *pieces[1:], b"}"]  # The first field has no comma before it.


def setting(fields: Fields, name: str) -> Any:
    """Decode a field. Return None if it is absent, and True if it is too long to be a setting."""
    value = fields.get(name)
    return None if value is None else _decoded(value)


def _decoded(value: bytes | memoryview) -> Any:
    if len(value) > _MOST_SETTING_BYTES:
        return True
    try:
        return msgspec.json.decode(value)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        pass  # Python's parser is several times slower, but takes more, such as NaN.
    try:
        return json.loads(bytes(value))
    except (ValueError, RecursionError):
        return True


@functools.lru_cache(maxsize=256)
def _encoded_name(name: str) -> bytes:
    return json.dumps(name).encode()


def _decoded_name(quoted: bytes) -> str:
    if b"\\" in quoted:
        return str(json.loads(quoted))
    return quoted[1:-1].decode()


def _members(data: bytes, pause_s: float = 0.0) -> dict[str, slice]:
    """Return where each value of an object lies.

    Each pass over the text keeps the GIL, so a thread pauses between them for the event loop.
    """
    strict = data
    for loose, stand_in in _STAND_INS:
        if loose in strict:
            strict = strict.replace(loose, stand_in)
            if pause_s:
                time.sleep(pause_s)
    try:
        values = _raw_members(strict)
        if pause_s:
            time.sleep(pause_s)
        members: dict[str, slice] = {}
        end = 0
        for value in values.values():
            key = _KEY.match(data, end)
            if key is None:
                raise UsageError("a field's name is too long")
            end = key.end() + len(value)
            members[_decoded_name(key[1])] = slice(key.end(), end)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UsageError(f"the body must be a JSON object: {error}") from None
    return members


def _raw_members(data: bytes) -> _RawMembers:
    """Split an object that is strict JSON, unless it has too many fields."""
    if len(data) <= _SMALL_BYTES:
        members = _SMALL_DECODER.decode(data)
        _check_field_count(len(members))
        return members
    # A large object could take much memory, so it gets a decoder that counts as it goes.
    counter = itertools.count(1)

    def new_key(kind: type, name: str) -> _Key:
        _check_field_count(next(counter))
        return _Key()

    return msgspec.json.decode(data, type=_RawMembers, dec_hook=new_key)


def _check_field_count(count: int) -> None:
    if count > MOST_FIELDS:
        raise UsageError(f"over {MOST_FIELDS} fields")
