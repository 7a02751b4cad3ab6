"""Which headers pass through the proxy, and how they keep their bytes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from aiohttp import http_writer
from multidict import CIMultiDict

REQUEST_ID = "X-Request-Id"
RANK = "X-data-parallel-rank"
# The proxy takes headers as large as vLLM's server does.
LIMITS: dict[str, Any] = {"max_line_size": 1 << 16, "max_field_size": 1 << 16, "max_headers": 256}

_HOP_BY_HOP = frozenset(
    """accept-encoding connection content-encoding content-length date expect host keep-alive
    proxy-authorization te trailer transfer-encoding upgrade""".split()
)


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """Return the headers that pass through the proxy.

    All values of a repeated header get one spelling of its name, or aiohttp would send just one.
    """
    passed: CIMultiDict[str] = CIMultiDict()
    spellings: dict[str, str] = {}
    for name, value in headers.items():
        lower = name.lower()
        if lower not in _HOP_BY_HOP:
            passed.add(spellings.setdefault(lower, name), value)
    return passed


@functools.cache
def keep_bytes_that_are_not_utf8() -> None:
    """Make aiohttp write a header's bytes as it read them, even those that are not UTF-8.

    It reads such a byte as a surrogate, but cannot write one, and has no setting for that.
    """
    serialize = http_writer._serialize_headers

    def serialize_exactly(status_line: str, headers: CIMultiDict[str]) -> bytes:
        if status_line.isascii() and all(map(str.isascii, headers.values())):
            return serialize(status_line, headers)
        lines = [status_line, *(f"{name}: {value}" for name, value in headers.items())]
        if any("\r" in line or "\n" in line for line in lines):
            raise ValueError("a header holds a line break")
        return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape")

    http_writer._serialize_headers = serialize_exactly
