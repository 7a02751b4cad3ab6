"""ZeroMQ's wire format, ZMTP 3.1 with the NULL mechanism: bytes in, messages out."""

from __future__ import annotations

from collections.abc import Iterable

from pdtransfer.errors import ProtocolError

_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(20, b"\0") + bytes(32)
_MECHANISM = slice(12, 32)
_MOST_FRAMES = 1024
_PARTNERS = {
    b"ROUTER": (b"REQ", b"DEALER", b"ROUTER"),
    b"DEALER": (b"REP", b"DEALER", b"ROUTER"),
    b"PUSH": (b"PULL",),
}


def hello(kind: bytes) -> bytes:
    """All that a socket of this type says before its first message."""
    return _GREETING + _command(b"READY", b"\x0bSocket-Type" + len(kind).to_bytes(4, "big") + kind)


def ping() -> bytes:
    return _command(b"PING", bytes(2))  # with no time to live


def encode(frames: tuple[bytes, ...]) -> bytes:
    data = b""
    for frame in frames[:-1]:
        data += _header(_MORE, len(frame)) + frame
    return data + _header(0, len(frames[-1])) + frames[-1]


class Parser:
    """One connection's input. After a ProtocolError the connection must be dropped."""

    def __init__(self, kind: bytes, most_bytes: int) -> None:
        self.is_ready = False  # the peer has said its hello
        self.pong = b""  # owed to the peer
        self._kind, self._most_bytes = kind, most_bytes
        self._greeted = False
        self._rest, self._needed = bytearray(), 0
        self._frames: list[bytes] = []
        self._room = most_bytes

    def feed(self, data: bytes) -> list[list[bytes]]:
        if self._rest:
            self._rest += data
            if len(self._rest) < self._needed:
                return []
            data, self._rest = bytes(self._rest), bytearray()
        messages: list[list[bytes]] = []
        at, size, needed = 0, len(data), 0
        if not self._greeted:
            _check_greeting(data)
            if size < len(_GREETING):
                self._rest += data
                return messages
            at, self._greeted = len(_GREETING), True
        while at < size:
            flags = data[at]
            start = at + (9 if flags & _LONG else 2)
            if start > size:
                break
            length = int.from_bytes(data[at + 1 : start], "big")
            if length > self._room or len(self._frames) >= _MOST_FRAMES:
                raise ProtocolError("a message is far over the limit")
            if start + length > size:
                needed = start + length - at
                break
            at = start + length
            if flags & _COMMAND or not self.is_ready:
                self._obey(flags, data[start:at])
                continue
            self._frames.append(data[start:at])
            self._room -= length
            if not flags & _MORE:
                messages.append(self._frames)
                self._frames, self._room = [], self._most_bytes
        if at < size:
            self._rest, self._needed = bytearray(data[at:]), needed
        return messages

    def _obey(self, flags: int, body: bytes) -> None:
        if self.is_ready:
            if body.startswith(b"\x04PING"):
                self.pong = _command(b"PONG", body[7:23])
        elif not flags & _COMMAND or not body.startswith(b"\x05READY"):
            raise ProtocolError("the peer refused the handshake")
        elif dict(_properties(body[6:])).get(b"socket-type") in _PARTNERS[self._kind]:
            self.is_ready = True
        else:
            raise ProtocolError("the peer is another type of socket")


def _check_greeting(data: bytes) -> None:
    """As far as it has come, so that a stranger is not kept waiting for 64 bytes."""
    if data[:1] not in (b"", b"\xff") or data[9:10] not in (b"", b"\x7f"):
        raise ProtocolError("the peer does not speak ZeroMQ")
    if b"" < data[10:11] < b"\x03" or not _GREETING[_MECHANISM].startswith(data[_MECHANISM]):
        raise ProtocolError("the peer wants a secret, or ZeroMQ before version 4")


def _properties(data: bytes) -> Iterable[tuple[bytes, bytes]]:
    at = 0
    while at < len(data):
        name_end = at + 1 + data[at]
        end = name_end + 4 + int.from_bytes(data[name_end : name_end + 4], "big")
        yield data[at + 1 : name_end].lower(), data[name_end + 4 : end]
        at = end


def _command(name: bytes, body: bytes) -> bytes:
    return _header(_COMMAND, 1 + len(name) + len(body)) + bytes([len(name)]) + name + body


def _header(flags: int, length: int) -> bytes:
    if length < 256:
        return bytes((flags, length))
    return bytes((flags | _LONG,)) + length.to_bytes(8, "big")
