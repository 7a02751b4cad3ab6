"""Errors as JSON: those that the proxy answers with, and those that engines send."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import msgspec
from aiohttp import web


class Refusal(NamedTuple):
    """An error that an engine has answered a client's request with."""

    status: int
    # The text may quote the request, so only the log and that client may see it.
    text: str

    @property
    def is_only_full(self) -> bool:
        """vLLM answers 503 when its queue is at its limit. A dead engine fails /health too."""
        return self.status in (429, 503)


def error_body(status: int, message: str) -> bytes:
    """Encode an error so that both OpenAI's and Anthropic's clients read it."""
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    error = {"message": message, "type": kind, "param": None, "code": status}
    return msgspec.json.encode({"error": error, "type": "error"})


def error_response(status: int, message: str) -> web.Response:
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    body = error_body(status, message)
    return web.Response(status=status, body=body, headers=headers, content_type="application/json")


def excerpt(reply: bytes) -> str:
    """Return an engine's error as text that is fit for one line of a log."""
    text = reply[:4096].decode(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        text = str(msgspec.json.decode(reply)["error"]["message"])
    quoted = ascii(text[:300])
    return quoted[1:-1]
