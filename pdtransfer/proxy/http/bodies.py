"""Keeps a client's own kv_transfer_params from the engines.

They could aim a prefiller at any address, or read another request's KV.
"""

from __future__ import annotations

import copy
import json
from typing import Any

import msgspec

from pdtransfer import contract
from pdtransfer.errors import UsageError
from pdtransfer.proxy.http import apis, forms
from pdtransfer.proxy.http.json_fields import LARGE_BYTES, Fields, Pieces, join, pieces_of, split

# vLLM also takes the params from these objects of a body. Each maps to the like objects inside it.
_HOLDERS: dict[str, Any] = {"vllm_xargs": {}, "sampling_params": {"extra_args": {}}}
_MOST_HOLDER_BYTES = 1 << 20


class Body:
    """A JSON body without the client's kv_transfer_params."""

    def __init__(self, data: bytes) -> None:
        data = _as_utf8(data)
        self.fields = split(data)
        was_edited = _strip_params(self.fields, _HOLDERS)
        self._unedited = None if was_edited else data
        self._is_large = len(data) >= LARGE_BYTES

    def changed(self, changes: dict[str, Any]) -> Body:
        """Return a body in which these fields have other values."""
        body = copy.copy(self)
        body.fields = self.fields | {name: msgspec.json.encode(x) for name, x in changes.items()}
        body._unedited = None
        return body

    def encode(self) -> bytes | Pieces:
        return self._unedited or self.encode_as(self.fields)

    def encode_as(self, fields: Fields, **changes: Any) -> bytes | Pieces:
        """Encode some of the body's fields, with these changes. A large body is not copied."""
        return pieces_of(fields, **changes) if self._is_large else join(fields, **changes)


def read_body(path: str, data: bytes, content_type: str) -> Body | None:
    """Parse a POST's body. Return None for one that holds no JSON, and is passed on as it is."""
    if path in apis.UPLOADS:
        _check_form(content_type, data)
        return None
    if not data and path not in apis.GENERATING:
        return None
    return Body(data)


def _check_form(content_type: str, data: bytes) -> None:
    for value in forms.values_of("vllm_xargs", content_type, data):
        if _strip_params({"vllm_xargs": value.strip()}, _HOLDERS):
            raise UsageError(f"a form's vllm_xargs may not hold {contract.FIELD}")


def _as_utf8(data: bytes) -> bytes:
    encoding = json.detect_encoding(data)
    if encoding == "utf-8":
        return data
    try:
        return data.decode(encoding).encode()
    except UnicodeError:
        raise UsageError(f"the body is not valid {encoding}") from None


def _strip_params(fields: Fields, holders: dict[str, Any]) -> bool:
    """Take the params out of `fields` and of the holders in them. Return whether there were any."""
    was_edited = fields.pop(contract.FIELD, None) is not None
    for name, inner_holders in holders.items():
        holder = fields.get(name)
        if holder is None or holder[:1] != b"{":
            continue
        if len(holder) >= _MOST_HOLDER_BYTES:
            raise UsageError(f"{name} must be under {_MOST_HOLDER_BYTES} bytes")
        inner_fields = split(bytes(holder))
        if _strip_params(inner_fields, inner_holders):
            fields[name] = join(inner_fields)
            was_edited = True
    return was_edited
