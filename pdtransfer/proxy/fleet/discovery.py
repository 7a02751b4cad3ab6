"""Which engines there are, from flags, a file and DNS."""

from __future__ import annotations

import asyncio
import logging
import socket
from pathlib import Path
from typing import Any, NamedTuple

from pdtransfer.config.sources import read_yaml
from pdtransfer.errors import ConfigError
from pdtransfer.proxy.fleet.address import EngineUrl, refuse_shared_ports
from pdtransfer.proxy.options import ProxyOptions

logger = logging.getLogger(__name__)

_DNS_TIMEOUT_S = 5.0
READ_TIMEOUT_S = 5.0


class Sides(NamedTuple):
    prefillers: list[EngineUrl]
    decoders: list[EngineUrl]


class Discovery:
    def __init__(self, options: ProxyOptions) -> None:
        self._options = options
        self._listed = self._list()  # A mistake at start-up is fatal; later it is a warning.
        # Each DNS name last resolved to these addresses.
        self._resolved: dict[str, list[str]] = {}
        self._logged_problems: set[str] = set()
        # A file system may hang, so this read may outlast its turn.
        self._reading: asyncio.Task[Sides] | None = None

    async def engines(self) -> Sides:
        """Read the file and DNS again. Where either fails, its last good answer stands."""
        found = [await self._reread()] if self._options.engines else []
        names = {address.host for side in self._listed for address in side if address.dns}
        found += await asyncio.gather(*map(self._look_up, names))
        problems = {problem for problem in found if problem}
        for problem in problems - self._logged_problems:
            logger.warning("%s; keeping the engines known so far", problem)
        self._logged_problems = problems
        return Sides(
            prefillers=self._expand(self._listed.prefillers),
            decoders=self._expand(self._listed.decoders),
        )

    async def _reread(self) -> str | None:
        """Return what is wrong with the file, if anything is."""
        path = self._options.engines
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(asyncio.to_thread(self._list_again))
        try:
            self._listed = await asyncio.wait_for(asyncio.shield(self._reading), READ_TIMEOUT_S)
        except asyncio.TimeoutError:
            return f"{path}: reading it takes over {READ_TIMEOUT_S:g} s"
        except ConfigError as error:
            return str(error)
        except Exception as error:  # No text in the file may end its rereading.
            return f"{path}: cannot be understood ({type(error).__name__})"
        return None

    async def _look_up(self, name: str) -> str | None:
        """Return what is wrong with the name, if anything is."""
        try:
            self._resolved[name] = await asyncio.wait_for(resolve(name), _DNS_TIMEOUT_S)
        except (OSError, UnicodeError, asyncio.TimeoutError):
            return f"{name} does not resolve"
        return None

    def _list_again(self) -> Sides:
        path = self._options.engines
        if path and path.is_fifo():  # Opening it would wait for a writer.
            raise ConfigError(f"{path}: is a pipe, which is read only once")
        return self._list()

    def _expand(self, side: list[EngineUrl]) -> list[EngineUrl]:
        """Replace each DNS name with its addresses."""
        expanded = []
        for address in side:
            if address.dns:
                expanded += [address.at(host) for host in self._resolved.get(address.host, [])]
            else:
                expanded.append(address)
        return expanded

    def _list(self) -> Sides:
        """Return the engines that the flags and the file name."""
        options = self._options
        in_file = _read(options.engines) if options.engines else Sides(prefillers=[], decoders=[])
        prefillers = [EngineUrl.parse(url) for url in options.prefillers] + in_file.prefillers
        decoders = [EngineUrl.parse(url) for url in options.decoders] + in_file.decoders
        if not decoders:  # A file that is being rewritten may look like this too.
            raise ConfigError(f"{options.engines}: names no decoder; list URLs under `decoders:`")
        refuse_shared_ports(decoders)
        return Sides(prefillers=prefillers, decoders=decoders)


def _read(path: Path) -> Sides:
    sides: dict[str, list[EngineUrl]] = {"prefillers": [], "decoders": []}
    for key, value, origin in read_yaml(path):
        urls = _as_list(value)
        if key not in sides or not all(isinstance(url, str) for url in urls):
            raise ConfigError(f"{origin}: {key}: write `prefillers:` or `decoders:`, then URLs")
        try:
            sides[key] += [EngineUrl.parse(url) for url in urls]
        except ConfigError as error:
            raise ConfigError(f"{origin}: {error}") from None
    return Sides(**sides)


def _as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


async def resolve(name: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    # A dual-stack engine has an address in each family, and must not count twice.
    hosts = {str(address[0]) for *_, address in found}
    ipv4_hosts = {host for host in hosts if ":" not in host}
    return sorted(ipv4_hosts or hosts)
