"""Finds a field in the form that an upload comes as."""

from __future__ import annotations

from collections.abc import Iterator
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from urllib.parse import parse_qsl

from pdtransfer.errors import UsageError
from pdtransfer.proxy.http.json_fields import MOST_FIELDS

_MOST_HEAD_BYTES = 1 << 14
_TOO_MANY = f"a form may have {MOST_FIELDS} fields"


def values_of(name: str, content_type: str, data: bytes) -> list[bytes]:
    """Return each value of the field with this name. What other fields hold is not read."""
    header = Message()
    header["Content-Type"] = content_type
    if header.get_content_type() == "application/x-www-form-urlencoded":
        try:
            fields = parse_qsl(data.decode("latin-1"), max_num_fields=MOST_FIELDS)
        except ValueError:
            raise UsageError(_TOO_MANY) from None
        return [value.encode() for field, value in fields if field == name]
    boundary = header.get_boundary()
    if not boundary:
        return []
    parts = _parts(data, boundary.encode(errors="replace"))
    return [bytes(value) for head, value in parts if name in _names(head)]


def _parts(data: bytes, boundary: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each part's headers and content."""
    delimiter = b"\r\n--" + boundary
    # The first delimiter may lack its line break, and what precedes it is no part.
    _, *parts = (b"\r\n" + data.lstrip(b"\r\n")).split(delimiter, MOST_FIELDS + 2)
    if len(parts) > MOST_FIELDS + 1:
        raise UsageError(_TOO_MANY)
    for part in parts:
        head_end = part.find(b"\r\n\r\n", 0, _MOST_HEAD_BYTES)
        if head_end >= 0:
            _, _, head = part[:head_end].partition(b"\r\n")  # The delimiter's line ends first.
            yield head, memoryview(part)[head_end + 4 :]
        elif not part.startswith(b"--"):  # That is the form's end.
            raise UsageError(f"each part's headers must end within {_MOST_HEAD_BYTES} bytes")


def _names(head: bytes) -> Iterator[str]:
    """Yield every name that a part gives itself, since parsers differ in which one they take."""
    for disposition in BytesHeaderParser().parsebytes(head).get_all("Content-Disposition", []):
        header = Message()
        header["Content-Disposition"] = disposition
        for key, value in header.get_params([], "Content-Disposition"):
            if key.lower() == "name":
                yield collapse_rfc2231_value(value)
