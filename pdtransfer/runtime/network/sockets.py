"""ZeroMQ sockets with our limits and, where a secret is set, CURVE."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import ipaddress
import os
import socket
from typing import Any

import zmq
from zmq.utils import z85

from pdtransfer.config import PDConfig
from pdtransfer.core.messages import MAX_MESSAGE_BYTES
from pdtransfer.errors import ConfigError, PDError, PeerLost, UsageError
from pdtransfer.runtime.network import forks, interfaces
from pdtransfer.runtime.network.access import is_private, open_port_refusal
from pdtransfer.runtime.network.guard import Guard, Origin

ROUTER = int(zmq.ROUTER)
DEALER = int(zmq.DEALER)
PUSH = int(zmq.PUSH)
PULL = int(zmq.PULL)
_NOWAIT = int(zmq.DONTWAIT)
_NOWAIT_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)

QUEUE_MESSAGES = 16_384
# A message a little over the limit gets a reply that says so. One this large loses the connection.
DROPPED_BYTES = 2 * MAX_MESSAGE_BYTES
RECONNECT_MS = 50
# A host that vanishes sends no reset. These make TCP give up, so that we reconnect.
CONNECT_MS = 3000
UNANSWERED_MS = 10_000
PUSH_HEARTBEAT_MS = 1000
_KEEPALIVE_IDLE_S = 10
_KEEPALIVE_INTERVAL_S = 2
_KEEPALIVE_PROBES = 5
# A guarded socket takes three of these.
_MOST_SOCKETS = 4096
# ZeroMQ asks at this endpoint whether a handshake may end.
_ZAP_ENDPOINT = "inproc://zeromq.zap.01"


class Frames(list[bytes]):
    """One message. It has an `origin` if its socket has a guard."""

    origin: Origin


class Socket:
    """A socket that never blocks. It belongs to one thread.

    Its `fd` only signals changes, and a send can swallow the signal: after either, call
    `receive` until it returns less than its limit.
    """

    def __init__(self, raw: zmq.Socket[bytes], guard: Guard | None = None) -> None:
        self.raw = raw
        self.guard = guard
        self.fd = int(raw.fileno())
        self.port = 0

    def send(self, *frames: bytes) -> None:
        """When the socket's queue is full the message is dropped, as the network could drop it."""
        # pyzmq's multipart calls reckon with enums, which costs a short transfer 3% of its time.
        try:
            for frame in frames[:-1]:
                self.raw.send(frame, _NOWAIT_MORE)
            self.raw.send(frames[-1], _NOWAIT)
        except zmq.Again:
            pass

    def readable(self) -> bool:
        return bool(int(self.raw.get(_EVENTS)) & _POLLIN)

    def receive(self, limit: int) -> list[Frames]:
        messages: list[Frames] = []
        while len(messages) < limit and self.readable():
            # Only a frame that is not copied says where it came from.
            first = self.raw.recv(_NOWAIT, copy=False)
            frames = Frames([first.bytes])
            last = first
            while last.more:
                last = self.raw.recv(_NOWAIT, copy=False)
                frames.append(last.bytes)
            if self.guard:
                frames.origin = self.guard.origin(first)
            messages.append(frames)
        return messages

    def refusal(self, frames: Frames) -> PDError | None:
        """Why a message that this socket received must not be acted on, or None if it may."""
        return self.guard.refusal(frames.origin) if self.guard else None

    def close(self, linger_s: float = 0) -> None:
        if self.guard:
            self.guard.close()
        self.raw.close(linger=int(linger_s * 1000))


class Sockets:
    """Makes the sockets of one endpoint."""

    def __init__(
        self,
        secret: str | None,
        trusted_network: bool = False,
        *,
        context_type: type[zmq.Context[Any]] = zmq.Context,
    ) -> None:
        if secret and not zmq.has("curve"):
            raise ConfigError("pd_secret needs CURVE, which this libzmq lacks: use pyzmq's wheel")
        self._secret = secret
        self.is_private = not (secret or trusted_network)
        self._context: zmq.Context[zmq.Socket[bytes]] = context_type()
        self._context.set(zmq.MAX_SOCKETS, _MOST_SOCKETS)

    def bind(
        self, kind: int, host: str, port: int, setting: str, *, is_guarded: bool = False
    ) -> Socket:
        """Listen on that address alone. Port 0 takes a free one; `setting` is for errors.

        A guarded listener's handshakes wait for an answer from the `doorkeeper`.
        """
        address = resolve(host, setting)
        if self.is_private and not address.is_loopback:
            raise ConfigError(open_port_refusal(host, setting))
        bound = self._open(kind, ipv6=address.version == 6, is_guarded=is_guarded)
        raw = bound.raw
        if self._secret:
            raw.curve_server = True
            _, raw.curve_secretkey = _keys(self._secret, "server")
        if is_guarded:
            raw.zap_domain = b"%d" % bound.fd
        try:
            raw.bind(_url(str(address), port))
        except zmq.ZMQError as error:
            bound.close()
            raise ConfigError(
                f"cannot listen on {host}:{port}: {error.strerror}. Free that port, or change "
                f"{setting} or its host."
            ) from None
        bound.port = int(raw.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        forks.keep_from_children(raw, address, bound.port)
        return bound

    def doorkeeper(self) -> Socket:
        """Open the socket that gets a ZAP request for each handshake at a guarded listener."""
        raw = self._context.socket(ROUTER)
        raw.bind(_ZAP_ENDPOINT)
        return Socket(raw)

    def connect(self, kind: int, host: str, port: int, *, is_guarded: bool = False) -> Socket:
        """Connect in the background, now or whenever the peer comes up."""
        try:
            client = self._open(kind, ipv6=":" in host, is_guarded=is_guarded)
        except zmq.ZMQError as error:
            raise PeerLost(
                f"no socket can be opened to {host}:{port}: {error.strerror}. Check `ulimit -n`."
            ) from None
        raw = client.raw
        if self._secret:
            raw.curve_serverkey, _ = _keys(self._secret, "server")
            raw.curve_publickey, raw.curve_secretkey = _keys(self._secret, "client")
        try:
            raw.connect(_url(host, port))
        except zmq.ZMQError as error:
            client.close()
            raise UsageError(f"{host!r}, port {port} is no address: {error.strerror}") from None
        return client

    def close(self) -> None:
        """Close what is still open, and wait out the linger of what was closed with one."""
        self._context.destroy(linger=0)

    def _open(self, kind: int, ipv6: bool, is_guarded: bool) -> Socket:
        raw = self._context.socket(kind)
        raw.linger = 0
        raw.ipv6 = ipv6
        raw.sndhwm = QUEUE_MESSAGES
        raw.rcvhwm = QUEUE_MESSAGES
        raw.maxmsgsize = DROPPED_BYTES
        raw.reconnect_ivl = RECONNECT_MS
        raw.reconnect_ivl_max = 10 * RECONNECT_MS
        raw.connect_timeout = CONNECT_MS
        if kind == PUSH:
            # Nobody repeats a report, so none should be written into a dead connection. Missed
            # heartbeats replace it early, and the kernel goes on trying what it had taken.
            raw.heartbeat_ivl = PUSH_HEARTBEAT_MS
            raw.heartbeat_timeout = 2 * PUSH_HEARTBEAT_MS
        else:
            raw.tcp_maxrt = UNANSWERED_MS
        raw.tcp_keepalive = 1
        raw.tcp_keepalive_idle = _KEEPALIVE_IDLE_S
        raw.tcp_keepalive_intvl = _KEEPALIVE_INTERVAL_S
        raw.tcp_keepalive_cnt = _KEEPALIVE_PROBES
        try:
            guard = Guard(raw, listens=kind == ROUTER) if is_guarded else None
            return Socket(raw, guard)
        except zmq.ZMQError:
            raw.close()
            raise


@functools.lru_cache(maxsize=8)
def _keys(secret: str, side: str) -> tuple[bytes, bytes]:
    """Derive a (public, private) CURVE pair.

    CURVE never sends the server's public key, and a client must know it to be let in. Since it
    is derived from the secret, the handshake proves the secret in both directions.
    """
    seed = hashlib.pbkdf2_hmac("sha256", secret.encode(), f"pdtransfer-{side}".encode(), 20_000)
    private = z85.encode(seed)
    return zmq.curve_public(private), private


def resolve(host: str, setting: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host!r}, the host of {setting}: {error}") from None
    # Peers that are given a name connect by IPv4.
    found.sort(key=lambda entry: entry[0] != socket.AF_INET)
    return ipaddress.ip_address(found[0][4][0])


def _url(host: str, port: int) -> str:
    host = f"[{host.strip('[]')}]" if ":" in host else host
    return f"tcp://{host}:{port or '*'}"


def is_loopback(host: str) -> bool:
    return resolve(host, "pd_peer_host").is_loopback


def check_peer_host(config: PDConfig) -> None:
    """Refuse an engine whose ports could not be bound, before it takes any memory."""
    if is_private(config) and not is_loopback(config.pd_peer_host):
        raise ConfigError(open_port_refusal(config.pd_peer_host, "pd_peer_host"))


def advertised(bound: str, configured: str | None) -> str:
    """Return the host that peers are told. A wildcard would send them to themselves."""
    if configured:
        return configured
    if bound.strip("[]") not in ("0.0.0.0", "::"):
        return bound
    # Debian and Ubuntu give the host's own name an address on loopback.
    for name in filter(None, (os.environ.get("VLLM_HOST_IP"), socket.gethostname())):
        with contextlib.suppress(ConfigError):
            if not (address := resolve(name, "the host's name")).is_loopback:
                return str(address)
    own = [
        each for addresses in interfaces.addresses().values() for each in sorted(addresses, key=str)
    ]
    version = 6 if ":" in bound else 4
    outer = (x for x in own if x.version == version and not (x.is_loopback or x.is_link_local))
    return str(next(outer, "127.0.0.1"))
