"""Reads the server-sent events of a decoder's stream. Each has its JSON on one `data:` line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from pdtransfer.proxy.http.json_fields import Node

# JSON escapes every line break in a string, so no text can begin a line.
_DATA = re.compile(rb"^data: ?(.*)", re.MULTILINE)
_OPENING_TYPES = ("response.created", "response.in_progress", "message_start", "message-start")
_ERROR_TYPES = ("error", "response.failed")
# Parsing is slow, so these come first. They find a word that must be there, or an escape that
# could hide it.
_MAY_BE_OPENING = re.compile(rb"assistant|response\.|message.start|\\u")
_MAY_HOLD_ERROR = re.compile(rb"error|failed|\\u")
ABORTED = b'"finish_reason":"abort"'


class Failure(NamedTuple):
    # The event's line starts at this offset.
    start: int
    # vLLM aborts its requests when it stops, but also when it is told to.
    is_abort: bool


def payloads(events: bytes) -> Iterator[Node]:
    """Yield the JSON of each event."""
    for line in _DATA.finditer(events):
        yield Node(events, *line.span(1))


def is_server_error(events: bytes) -> bool:
    """Tell whether a stream's first events say that the engine broke before it gave any output."""
    if not _MAY_HOLD_ERROR.search(events):
        return False
    for event in payloads(events):
        if _is_error(event):
            return not _is_the_clients_fault(event)
        if not _is_opening(event):
            return False
    return False


def find_failure(events: bytes) -> Failure | None:
    """Find an event with which the engine breaks an answer off. This runs once for each token."""
    if b'"error"' not in events and ABORTED not in events and b'.failed"' not in events:
        return None
    for line in _DATA.finditer(events):
        event = Node(events, *line.span(1))
        is_abort = ABORTED in line[1]
        if is_abort or (_is_error(event) and not _is_the_clients_fault(event)):
            return Failure(start=line.start(), is_abort=is_abort)
    return None


def only_open(events: bytes) -> bool:
    """Tell whether a stream's first events hold neither a token nor an error."""
    return all(_is_opening(event) and not _is_error(event) for event in payloads(events))


def _is_error(event: Node) -> bool:
    return bool(event["error"]) or event["type"].value in _ERROR_TYPES


def _is_the_clients_fault(error: Node) -> bool:
    code = error["error"]["code"].value
    return isinstance(code, int) and code < 500


def _is_opening(event: Node) -> bool:
    if not _MAY_BE_OPENING.search(event.raw):
        return False
    match event["choices"].value:
        # A chat stream opens with the role, and no text yet.
        case [{"delta": {"role": "assistant", "content": "", **others}}]:
            return not any(others.values())
    return event["type"].value in _OPENING_TYPES
