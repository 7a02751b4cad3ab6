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
# These are columns of /proc/net/tcp.
_UID = 7
_INODE = 9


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
        # Each open descriptor has the number of handshakes that came before it.
        self._opened_after: dict[int, int] = {}
        # Each descriptor has its latest known connection, and the user at the other end.
        self._users: dict[int, tuple[Origin, int]] = {}
        endpoint = f"inproc://monitor-{os.urandom(8).hex()}"
        self.events = raw.context.socket(zmq.PAIR)
        # The queue has no limit, since a full one would block ZeroMQ's own thread.
        self.events.rcvhwm = 0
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
                # A client has one connection at a time, so each is the next handshake.
                self._handshakes += 1

    def origin(self, frame: Any) -> Origin:
        try:
            if self._listens:
                handshake = int(frame.get("User-Id"))
            else:
                self.follow()
                handshake = self._handshakes
            return Origin(fd=frame.get(zmq.SRCFD), handshake=handshake)
        except zmq.ZMQError:
            return Origin(fd=-1, handshake=0)

    def refusal(self, origin: Origin) -> PDError | None:
        """Say why a message from this connection must not be acted on. Return None if it may."""
        known_origin, user = self._users.get(origin.fd, (None, -1))
        if known_origin != origin:
            try:
                user = self._ask_kernel(origin)
            except OSError as error:
                return PeerLost(f"cannot tell which user's process sent a message: {error}")
            self._users[origin.fd] = origin, user
        if user == os.geteuid():
            return None
        return other_user_refusal(ours=os.geteuid(), theirs=user)

    def close(self) -> None:
        # With no reader, the monitor's next event would block for good.
        self._raw.disable_monitor()
        self.events.close()

    def _ask_kernel(self, origin: Origin) -> int:
        self._check_open(origin)
        with socket.socket(fileno=os.dup(origin.fd)) as connection:
            ours = connection.getsockname()
            theirs = connection.getpeername()
        self._check_open(origin)
        if not ipaddress.ip_address(theirs[0]).is_loopback:
            # Our own settings named that host, and they vouch for it.
            return os.geteuid()
        return _user_of(theirs, ours)

    def _check_open(self, origin: Origin) -> None:
        """Raise if the message's descriptor is closed, or is a later connection's by now."""
        self.follow()
        if origin.handshake <= self._opened_after.get(origin.fd, origin.handshake):
            raise ConnectionError("it has hung up")


def _user_of(local: tuple[Any, ...], remote: tuple[Any, ...]) -> int:
    """Find the user of the TCP socket with these ends. Sandboxes have /proc, but no netlink."""
    # An IPv4 address may also belong to an IPv6 socket.
    tables = ["tcp6"] if ":" in local[0] else ["tcp", "tcp6"]
    for table in tables:
        ends = f" {_as_listed(local, table)} {_as_listed(remote, table)} "
        with open(f"/proc/thread-self/net/{table}") as rows:
            for fields in (row.split() for row in rows if ends in row):
                # A closed socket has no inode, and is listed as root's.
                if int(fields[_INODE]):
                    return int(fields[_UID])
    raise ConnectionError(
        "it has hung up, or is outside this sandbox and needs pd_secret_file or pd_trusted_network"
    )


def _as_listed(end: tuple[Any, ...], table: str) -> str:
    host, port = end[:2]
    if table == "tcp6" and ":" not in host:
        host = f"::ffff:{host}"
    words = struct.iter_unpack("=I", ipaddress.ip_address(host).packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"
