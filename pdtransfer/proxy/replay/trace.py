"""A trace of requests, in Mooncake's format: one JSON object a line."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from pdtransfer.errors import UsageError

_BLOCK_TOKENS = 512  # A request that gives no length has blocks of Mooncake's size.

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
_Milliseconds = Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)]


class TraceRequest(msgspec.Struct):
    hash_ids: list[int | str]
    timestamp: _Milliseconds | None = None
    input_length: _Tokens | None = None
    output_length: _Tokens | None = None

    @property
    def prompt_tokens(self) -> int:
        return self.input_length or max(1, _BLOCK_TOKENS * len(self.hash_ids))

    @property
    def output_tokens(self) -> int:
        return self.output_length or 1


def read_trace(path: Path) -> list[TraceRequest]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: cannot read it: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    decoder = msgspec.json.Decoder(TraceRequest, strict=False)
    trace = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            trace.append(decoder.decode(line))
        except msgspec.DecodeError as error:
            raise UsageError(
                f"{path}:{number}: {error}; each line must be one JSON object such as "
                '{"timestamp": 0, "hash_ids": [0, 1, 2]}'
            ) from None
    if not any(request.hash_ids for request in trace):
        raise UsageError(f"{path}: no request has any hash_ids, so there is nothing to replay")
    return trace


def arrivals(trace: Sequence[TraceRequest]) -> list[float]:
    """Return the seconds from the first request to each. None comes before the line above it."""
    first = next((each.timestamp for each in trace if each.timestamp is not None), 0.0)
    stamps = (first if each.timestamp is None else each.timestamp for each in trace)
    return [(stamp - first) / 1e3 for stamp in itertools.accumulate(stamps, max)]
