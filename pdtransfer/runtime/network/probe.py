"""One question to a port, with the reason when no answer comes; and which transport UCX chose."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from pdtransfer.core import messages as wire
from pdtransfer.errors import PeerLost
from pdtransfer.runtime.network.sockets import DEALER, Sockets

_ZMTP_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00"
_MECHANISM = slice(12, 32)


def check_port(host: str, port: int, setting: str, has_secret: bool, timeout_s: float) -> None:
    """ZeroMQ retries in silence, so read the start of its greeting, which names its security."""
    where = f"{host}:{port} ({setting})"
    greeting = b""
    try:
        with socket.create_connection((host.strip("[]"), port), timeout_s) as plain:
            plain.sendall(_ZMTP_GREETING)
            with contextlib.suppress(OSError):
                while len(greeting) < _MECHANISM.stop:
                    more = plain.recv(64)
                    if not more:
                        break
                    greeting += more
    except OSError as error:
        raise PeerLost(f"port: nothing answers at {where}: {error}. Is the receiver up?") from None
    mechanism = greeting[_MECHANISM].rstrip(b"\0") if greeting[:1] == b"\xff" else b""
    if mechanism not in (b"NULL", b"CURVE"):
        raise PeerLost(f"port: what listens at {where} is no receiver")
    if has_secret != (mechanism == b"CURVE"):
        ours = "one" if has_secret else "none"
        theirs = "none" if has_secret else "one"
        raise PeerLost(f"secret: {where} has {theirs}, and we have {ours}. Set it on both sides.")


def ask(
    host: str, port: int, message: wire.Message, secret: str | None, timeout_s: float
) -> wire.Message:
    with contextlib.closing(Sockets(secret)) as sockets:
        client = sockets.connect(DEALER, host, port)
        client.send(b"", wire.encode(message))
        if client.raw.poll(int(timeout_s * 1000)):
            return wire.decode(client.raw.recv_multipart()[-1])
    if secret:
        raise PeerLost(f"secret: {host}:{port} does not take ours. Give both sides the same one.")
    raise PeerLost(f"port: {host}:{port} accepts connections, but gave no answer")


@contextlib.contextmanager
def ucx_choices() -> Iterator[Callable[[], list[str]]]:
    """Yield a way to list the transports that UCX picked for writes to peers.

    UCX only says so in its log, and only if it is told before NIXL is first imported.
    """
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ucx.log")
        os.environ.update(UCX_PROTO_INFO="y", UCX_LOG_FILE=str(log))
        try:
            yield lambda: _transports(log.read_text() if log.exists() else "")
        finally:
            del os.environ["UCX_PROTO_INFO"], os.environ["UCX_LOG_FILE"]


def _transports(log: str) -> list[str]:
    """Read from UCX's tables which transports take the largest puts to other processes."""
    found: dict[str, None] = {}
    for table in re.split(r"(?= \S+-node cfg#| self cfg#)", log):
        large = re.search(r"\.\.inf *\|[^|]*\|([^|]*)\|", table)
        if large and "-node cfg#" in table[:32] and "ucp_put" in table:
            found[large[1].strip()] = None
    return list(found)
