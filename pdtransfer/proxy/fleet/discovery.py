"""Which engines there are, from flags, a file and DNS."""

from __future__ import annotations

import asyncio
import logging
import socket
from pathlib import Path

from pdtransfer.config.sources import read_yaml
from pdtransfer.errors import ConfigError
from pdtransfer.proxy.fleet.address import EngineUrl, refuse_shared_ports
from pdtransfer.proxy.options import ProxyOptions

logger = logging.getLogger(__name__)

Sides = tuple[list[EngineUrl], list[EngineUrl]]  # Prefillers, decoders.
_DNS_TIMEOUT_S = 5.0


class Discovery:
    def __init__(self, options: ProxyOptions) -> None:
        self._options = options
        self._listed = self._list()  # A mistake at start-up is fatal; later it is a warning.
        self._resolved: dict[str, list[str]] = {}
        self._complaints: set[str] = set()

    async def engines(self) -> Sides:
        complaints = set()
        if self._options.engines:
            try:
                self._listed = await asyncio.to_thread(self._list)
            except ConfigError as error:
                complaints.add(str(error))
        names = {address.host for side in self._listed for address in side if address.dns}
        for name in names:
            try:
                self._resolved[name] = await asyncio.wait_for(resolve(name), _DNS_TIMEOUT_S)
            except (OSError, UnicodeError, asyncio.TimeoutError):
                complaints.add(f"{name} does not resolve")
        for complaint in complaints - self._complaints:
            logger.warning("%s; keeping the engines known so far", complaint)
        self._complaints = complaints
        return self._expand(self._listed[0]), self._expand(self._listed[1])

    def _expand(self, side: list[EngineUrl]) -> list[EngineUrl]:
        return [
            address.at(host)
            for address in side
            for host in (self._resolved.get(address.host, []) if address.dns else [address.host])
        ]

    def _list(self) -> Sides:
        options = self._options
        listed = _read(options.engines) if options.engines else {}
        prefillers = [*map(EngineUrl.parse, options.prefillers), *listed.get("prefillers", [])]
        decoders = [*map(EngineUrl.parse, options.decoders), *listed.get("decoders", [])]
        if not decoders:  # Also what a file looks like halfway through being rewritten.
            raise ConfigError(f"{options.engines}: names no decoder; list URLs under `decoders:`")
        refuse_shared_ports(decoders)
        return prefillers, decoders


def _read(path: Path) -> dict[str, list[EngineUrl]]:
    sides: dict[str, list[EngineUrl]] = {}
    for key, value, origin in read_yaml(path):
        urls = [] if value is None else value if isinstance(value, list) else [value]
        if key not in ("prefillers", "decoders") or not all(isinstance(u, str) for u in urls):
            raise ConfigError(f"{origin}: {key}: write `prefillers:` or `decoders:`, then URLs")
        try:
            sides.setdefault(key, []).extend(map(EngineUrl.parse, urls))
        except ConfigError as error:
            raise ConfigError(f"{origin}: {error}") from None
    return sides


async def resolve(name: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    # A dual-stack engine has an address in each family, and must not count twice.
    chosen = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return sorted({str(entry[4][0]) for entry in chosen})
