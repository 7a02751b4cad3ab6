"""Reads the server-sent events of a decoder's stream. Each has its JSON on one `data:` line."""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum, auto

from pdtransfer.proxy.http.json_fields import Node

# JSON escapes every line break in a string, so no text can begin a line.
_DATA = re.compile(rb"^data: ?(.*)", re.MULTILINE)
_OPENING_TYPES = ("response.created", "response.in_progress", "message_start", "message-start")
_ERROR_TYPES = ("error", "response.failed")


class Start(Enum):
    """What the first events of a stream amount to."""

    OPENING = auto()  # They hold no token, so the request could still begin again elsewhere.
    OUTPUT = auto()
    SERVER_ERROR = auto()  # The engine broke after its status line had gone out.


def payloads(events: bytes) -> Iterator[Node]:
    """Yield the JSON of each event."""
    for line in _DATA.finditer(events):
        yield Node(events, *line.span(1))


def start_of(events: bytes) -> Start:
    """Judge the events that begin a stream."""
    for event in payloads(events):
        if event["error"] or event["type"].value in _ERROR_TYPES:
            code = event["error"]["code"].value
            is_the_clients_fault = isinstance(code, int) and code < 500
            return Start.OUTPUT if is_the_clients_fault else Start.SERVER_ERROR
        if not _is_opening(event):
            return Start.OUTPUT
    return Start.OPENING


def _is_opening(event: Node) -> bool:
    match event["choices"].value:
        # A chat stream opens with the role, and no text yet.
        case [{"delta": {"role": "assistant", "content": "", **others}}]:
            return not any(others.values())
    return event["type"].value in _OPENING_TYPES
