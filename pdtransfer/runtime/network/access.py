"""Where a process may listen, and which hosts a request may make it dial."""

from __future__ import annotations

import functools
import ipaddress
from collections.abc import Sequence

from pdtransfer.config import PDConfig
from pdtransfer.core.messages import Address
from pdtransfer.errors import NotAllowed

_WAYS_OUT = (
    "give every side one secret from `pdtransfer keygen`, in pd_secret_file (the proxy's "
    "--secret-file); or, if all who can connect are trusted, set pd_trusted_network: true (the "
    "proxy's --trusted-network)"
)


def is_private(config: PDConfig) -> bool:
    """Whether a process keeps to its own host and user, as it does with no secret or waiver."""
    return not (config.pd_secret or config.pd_trusted_network)


def open_port_refusal(host: str, setting: str) -> str:
    return f"{setting}: other hosts can reach {host}, and no secret is set. Either {_WAYS_OUT}"


def other_user_refusal(ours: int, theirs: int) -> NotAllowed:
    return NotAllowed(
        f"with no secret, a process of user {ours} deals with its own user alone, and the other "
        f"end belongs to user {theirs}. Run both as one user; or {_WAYS_OUT}"
    )


@functools.lru_cache(maxsize=1024)  # Each request asks this of the same few hosts.
def names_loopback(host: str) -> bool:
    """Whether dialling `host` is sure to stay on loopback. No name is resolved."""
    address = _ip_address(host)
    if address is None:
        return host.lower() == "localhost"
    return address.is_loopback or address.is_unspecified


class Dialling:
    """The rules for a host that comes from a request, which the engine's client may have chosen."""

    def __init__(self, config: PDConfig) -> None:
        self._is_private = is_private(config)
        self._listed = config.pd_allowed_receivers
        self._own_host = config.pd_peer_host
        self._proxy_host = config.pd_proxy_host

    @property
    def writes_to_other_hosts(self) -> bool:
        """Whether a receiver on another host could be allowed."""
        if self._listed:
            return not all(map(_lists_only_loopback, self._listed))
        return not self._is_private

    def receiver_refusal(self, address: Address) -> NotAllowed | None:
        ports = address.init_port, address.alloc_port
        if not self._listed:
            return self._refusal("the receiver", address.host, ports)
        if _is_listed(self._listed, address.host, ports):
            return None
        return NotAllowed(f"{address} is not in pd_allowed_receivers")

    def proxy_refusal(self, host: str, port: int) -> NotAllowed | None:
        if host.lower() == self._proxy_host:
            return None
        return self._refusal("the proxy", host, [port])

    def source_refusal(self, host: str, port: int) -> NotAllowed | None:
        return self._refusal("the sender", host, [port])

    def _refusal(self, who: str, host: str, ports: Sequence[int]) -> NotAllowed | None:
        # A private engine starts only if its own host is loopback, under whatever name.
        is_local = names_loopback(host) or host.lower() == self._own_host
        if not self._is_private or is_local or _is_listed(self._listed, host, ports):
            return None
        return NotAllowed(
            f"{who} is at {host}, but with no secret an engine dials only loopback "
            f"and the hosts in pd_allowed_receivers. List it there; or {_WAYS_OUT}"
        )


def _is_listed(entries: Sequence[str], host: str, ports: Sequence[int]) -> bool:
    """An entry is a host, a network, or a host:port. Names are compared as written."""
    host = host.strip("[]").lower()
    bracketed = f"[{host}]" if ":" in host else host
    if host in entries or all(f"{bracketed}:{port}" in entries for port in ports):
        return True
    address = _ip_address(host)
    networks = (ipaddress.ip_network(entry) for entry in entries if "/" in entry)
    return address is not None and any(address in network for network in networks)


def _lists_only_loopback(entry: str) -> bool:
    if "/" in entry:
        return ipaddress.ip_network(entry).is_loopback
    return names_loopback(entry) or names_loopback(entry.rpartition(":")[0])


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    # Python takes a semicolon for part of an IPv6 zone, but ZeroMQ dials what follows it.
    if ";" in host:
        return None
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
