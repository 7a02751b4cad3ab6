"""ZeroMQ sockets with our limits and, where a secret is set, CURVE."""

from __future__ import annotations

import functools
import hashlib
import ipaddress
import logging
import socket
from collections.abc import Iterator

import zmq
from zmq.utils import z85

from pdtransfer.errors import ConfigError, PeerLost, UsageError
from pdtransfer.protocol.messages import MAX_MESSAGE_BYTES
from pdtransfer.transport.frames import Frames, readable

log = logging.getLogger(__name__)

ROUTER, DEALER, PUSH, PULL = int(zmq.ROUTER), int(zmq.DEALER), int(zmq.PUSH), int(zmq.PULL)

QUEUE_MESSAGES = 16_384
# A little over the limit gets a reply that says so; this far over it loses the connection.
DROPPED_BYTES = 2 * MAX_MESSAGE_BYTES
RECONNECT_MS = 50
# A host that vanishes sends no reset. These make TCP give up, so that we reconnect.
CONNECT_MS, UNANSWERED_MS = 3000, 10_000
KEEPALIVE = 10, 2, 5  # seconds before the first probe, seconds between them, and how many

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class Socket:
    """A socket that never blocks. It belongs to one thread.

    Its `fd` only signals changes, and a send can swallow the signal: after either, call
    `receive` until it yields nothing.
    """

    def __init__(self, raw: zmq.Socket[bytes], frames: Frames) -> None:
        self.raw, self._frames = raw, frames
        self.fd = int(raw.fileno())
        self.port = 0

    def send(self, *frames: bytes) -> None:
        self._frames.send(self.raw, frames)

    def readable(self) -> bool:
        return readable(self.raw)

    def receive(self, limit: int) -> Iterator[list[bytes]]:
        for _ in range(limit):
            if (frames := self._frames.receive(self.raw)) is None:
                return
            yield frames

    def close(self, linger_s: float = 0) -> None:
        self.raw.close(linger=int(linger_s * 1000))


class Sockets:
    """Makes the sockets of one endpoint."""

    def __init__(self, secret: str | None) -> None:
        if secret and not zmq.has("curve"):
            raise ConfigError("pd_secret needs CURVE, which this libzmq lacks: use pyzmq's wheel")
        self._secret, self._frames = secret, Frames()
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()

    def bind(self, kind: int, host: str, port: int, setting: str) -> Socket:
        """Listen on that address alone. Port 0 takes a free one; `setting` is for errors."""
        address = resolve(host, setting)
        raw = self._open(kind, ipv6=address.version == 6)
        if self._secret:
            raw.curve_server = True
            raw.curve_secretkey = _keys(self._secret, "server")[1]
        try:
            raw.bind(_url(str(address), port))
        except zmq.ZMQError as error:
            raw.close()
            raise cannot_listen(host, port, setting, error.strerror) from None
        bound = Socket(raw, self._frames)
        bound.port = int(raw.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        if not self._secret:
            warn_open(address, host, bound.port, setting)
        return bound

    def connect(self, kind: int, host: str, port: int) -> Socket:
        """Connect in the background, now or whenever the peer comes up."""
        try:
            raw = self._open(kind, ipv6=":" in host)
        except zmq.ZMQError as error:
            raise PeerLost(
                f"no socket can be opened to {host}:{port}: {error.strerror}. Check `ulimit -n`."
            ) from None
        if self._secret:
            raw.curve_serverkey = _keys(self._secret, "server")[0]
            raw.curve_publickey, raw.curve_secretkey = _keys(self._secret, "client")
        try:
            raw.connect(_url(host, port))
        except zmq.ZMQError as error:
            raw.close()
            raise UsageError(f"{host!r}, port {port} is no address: {error.strerror}") from None
        return Socket(raw, self._frames)

    def close(self) -> None:
        """Close what is still open, and wait out the linger of what was closed with one."""
        self._context.destroy(linger=0)

    def _open(self, kind: int, ipv6: bool) -> zmq.Socket[bytes]:
        raw = self._context.socket(kind)
        raw.linger = 0
        raw.ipv6 = ipv6
        raw.sndhwm = raw.rcvhwm = QUEUE_MESSAGES
        raw.maxmsgsize = DROPPED_BYTES
        raw.reconnect_ivl, raw.reconnect_ivl_max = RECONNECT_MS, 10 * RECONNECT_MS
        raw.connect_timeout, raw.tcp_maxrt = CONNECT_MS, UNANSWERED_MS
        raw.tcp_keepalive = 1
        raw.tcp_keepalive_idle, raw.tcp_keepalive_intvl, raw.tcp_keepalive_cnt = KEEPALIVE
        return raw


def cannot_listen(host: str, port: int, setting: str, cause: object) -> ConfigError:
    return ConfigError(
        f"cannot listen on {host}:{port}: {cause}. Free that port, or change {setting} or its host."
    )


def warn_open(address: Address, host: str, port: int, setting: str) -> None:
    if not address.is_loopback:
        log.warning(
            "%s:%d (%s) is open to the network with no secret, so anyone who can reach it is "
            "trusted. Run `pdtransfer keygen` and set pd_secret_file everywhere.",
            host,
            port,
            setting,
        )


@functools.lru_cache(maxsize=8)
def _keys(secret: str, side: str) -> tuple[bytes, bytes]:
    """A (public, private) CURVE pair.

    CURVE never sends the server's public key, and a client must know it to be let in. Since it
    is derived from the secret, the handshake proves the secret in both directions.
    """
    seed = hashlib.pbkdf2_hmac("sha256", secret.encode(), f"pdtransfer-{side}".encode(), 20_000)
    private = z85.encode(seed)
    return zmq.curve_public(private), private


def resolve(host: str, setting: str) -> Address:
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


def advertised(bound: str, configured: str | None) -> str:
    """The host that peers are told. A wildcard would send them to themselves."""
    if configured or bound.strip("[]") not in ("0.0.0.0", "::"):
        return configured or bound
    name = socket.gethostname()
    try:
        return socket.gethostbyname(name)
    except OSError:
        return name
