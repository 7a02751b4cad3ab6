"""Tells whether a message on loopback came from a process of our own user.

The kernel is asked once for each connection, at the first message that needs it. ZeroMQ names a
message's connection only by its descriptor, which a later connection may have taken by the time
the message is read. So a monitor reports each change of a descriptor, and handshakes are numbered.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import struct
from typing import Any, NamedTuple

import zmq
from zmq.utils.monitor import parse_monitor_message

from pdtransfer.errors import PDError, PeerLost
from pdtransfer.runtime.network.access import other_user_refusal

_STATE = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_EVENTS = zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED


class Origin(NamedTuple):
    """The connection that a message came by. A handshake of 0 is an unknown one."""

    fd: int
    handshake: int


class Guard:
    """Watches one socket, from before it binds or connects."""

    def __init__(self, raw: zmq.Socket[bytes], listens: bool) -> None:
        self._raw = raw
        self._listens = listens
        self._handshakes = 0
        self._opened_after: dict[int, int] = {}  # by open descriptor, the handshakes before it
        self._users: dict[int, tuple[Origin, int]] = {}  # by descriptor, its latest known peer
        endpoint = f"inproc://monitor-{os.urandom(8).hex()}"
        self.events = raw.context.socket(zmq.PAIR)
        self.events.rcvhwm = 0  # a full queue would block ZeroMQ's own thread
        try:
            raw.monitor(endpoint, _EVENTS)
        except zmq.ZMQError:
            self.events.close()
            raise
        self.events.connect(endpoint)

    def number_handshake(self) -> int:
        """Give a listener's handshake, which waits for this, the number for all its messages."""
        self.follow()
        self._handshakes += 1
        return self._handshakes

    def follow(self) -> None:
        """Take in what the monitor has reported."""
        while int(self.events.get(_STATE)) & _POLLIN:
            event = parse_monitor_message(self.events.recv_multipart())
            if event["event"] == zmq.EVENT_DISCONNECTED:
                self._opened_after.pop(event["value"], None)
                continue
            self._opened_after[event["value"]] = self._handshakes
            if not self._listens:
                self._handshakes += 1  # a client has one connection at a time

    def origin(self, frame: Any) -> Origin:
        try:
            if self._listens:
                return Origin(frame.get(zmq.SRCFD), int(frame.get("User-Id")))
            self.follow()
            return Origin(frame.get(zmq.SRCFD), self._handshakes)
        except zmq.ZMQError:
            return Origin(-1, 0)

    def refusal(self, origin: Origin) -> PDError | None:
        known = self._users.get(origin.fd)
        if known is None or known[0] != origin:
            try:
                known = self._users[origin.fd] = origin, self._ask_kernel(origin)
            except OSError as error:
                return PeerLost(f"cannot tell which user's process sent a message: {error}")
        return None if known[1] == os.geteuid() else other_user_refusal(os.geteuid(), known[1])

    def close(self) -> None:
        self._raw.disable_monitor()  # with no reader, its next event would block for good
        self.events.close()

    def _ask_kernel(self, origin: Origin) -> int:
        self._check_open(origin)
        with socket.socket(fileno=os.dup(origin.fd)) as connection:
            ours = connection.getsockname()
            theirs = connection.getpeername()
        self._check_open(origin)
        if not ipaddress.ip_address(theirs[0]).is_loopback:
            return os.geteuid()  # our own settings named that host, and they vouch for it
        return _user_of(theirs, ours)

    def _check_open(self, origin: Origin) -> None:
        self.follow()
        if origin.handshake <= self._opened_after.get(origin.fd, origin.handshake):
            raise ConnectionError("it has hung up")


def _user_of(local: tuple[Any, ...], remote: tuple[Any, ...]) -> int:
    """The user of the TCP socket with these ends. Sandboxes have this table, but no netlink."""
    for table in ("tcp6",) if ":" in local[0] else ("tcp", "tcp6"):
        ends = f" {_as_listed(local, table)} {_as_listed(remote, table)} "
        with open(f"/proc/thread-self/net/{table}") as rows:
            for fields in (row.split() for row in rows if ends in row):
                if int(fields[9]):  # a closed socket has no inode, and is listed as root's
                    return int(fields[7])
    raise ConnectionError(
        "it has hung up, or is outside this sandbox and needs pd_secret_file or pd_trusted_network"
    )


def _as_listed(end: tuple[Any, ...], table: str) -> str:
    host, port = end[:2]
    if table == "tcp6" and ":" not in host:
        host = f"::ffff:{host}"
    words = struct.iter_unpack("=I", ipaddress.ip_address(host).packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"
