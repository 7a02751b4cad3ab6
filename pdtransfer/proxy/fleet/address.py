"""How an operator names an engine, and where a decoder's ranks listen."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from pdtransfer.config import PDConfig, values
from pdtransfer.errors import ConfigError

WILDCARDS = ("0.0.0.0", "::", "")
_MOST_WEIGHT = 1_000_000


class Rank(NamedTuple):
    """Where one rank of a decoder receives."""

    host: str
    init_port: int
    alloc_port: int


@dataclass(frozen=True, kw_only=True)
class EngineUrl:
    scheme: str
    host: str
    port: int
    path: str = ""
    # The URL stands for one engine at each address of its host.
    dns: bool = False
    # The URL's query may state an init and an alloc port for each rank.
    ports: tuple[tuple[int, int], ...] = ()
    # It may also give a decoder's version of its model a share of that model's requests.
    weight: float | None = None

    @classmethod
    def parse(cls, text: str) -> EngineUrl:
        try:
            url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
            scheme = url.scheme.removeprefix("dns+")
            if scheme not in ("http", "https") or not url.hostname or url.username:
                raise ValueError("write http://host:port or dns+http://name:port")
            default_port = 443 if scheme == "https" else 80
            query = dict(parse_qsl(url.query, keep_blank_values=True))
            weight = _weight(query.pop("weight", None))
            return cls(
                scheme=scheme,
                host=values.host(url.hostname),
                port=url.port or default_port,
                path=url.path.rstrip("/").removesuffix("/v1"),
                dns=scheme != url.scheme,
                ports=_ports(query),
                weight=weight,
            )
        except ValueError as error:
            without_password = text.rpartition("@")[2]
            raise ConfigError(f"engine {without_password!r}: {error}") from None

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"

    @property
    def ranks(self) -> tuple[Rank, ...]:
        return tuple(Rank(self.host, init, alloc) for init, alloc in self.ports)

    def at(self, host: str) -> EngineUrl:
        return replace(self, host=host, dns=False)


async def facing_host(address: EngineUrl) -> str:
    """Return the proxy's own address, as an engine at `address` can reach it."""

    def look_up() -> str:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        # Connecting a UDP socket picks a route, and sends nothing.
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address.host, address.port))
            return str(probe.getsockname()[0])
        return socket.gethostname()

    return await asyncio.to_thread(look_up)


def _weight(text: str | None) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _MOST_WEIGHT:
            return float(text)
    raise ValueError(f"write a weight from 0 to {_MOST_WEIGHT}, such as weight=10")


def _ports(query: dict[str, str]) -> tuple[tuple[int, int], ...]:
    if not query:
        return ()
    if set(query) == {"config"}:
        config = PDConfig.load(query["config"])
        init = config.pd_peer_init_port
        alloc = config.pd_peer_alloc_port
    elif set(query) == {"init_port", "alloc_port"}:
        init = values.ports(query["init_port"])
        alloc = values.ports(query["alloc_port"])
    else:
        raise ValueError("after ?, write init_port=7300&alloc_port=7400, config=FILE or weight=10")
    if not init or len(init) != len(alloc) or 0 in init + alloc:
        raise ValueError("give one fixed init port and one fixed alloc port for each rank")
    return tuple(zip(init, alloc, strict=True))


def refuse_shared_ports(decoders: Iterable[EngineUrl]) -> None:
    owners: dict[tuple[str, int], str] = {}
    for decoder in decoders:
        for port in itertools.chain(*decoder.ports):
            owner = owners.setdefault((decoder.host, port), decoder.url)
            if owner != decoder.url:
                raise ConfigError(
                    f"the decoders {owner} and {decoder.url} would both use port {port}. A list "
                    "of init or alloc ports has one entry for each tensor-parallel rank of one "
                    "decoder, not one for each decoder; give each decoder ports of its own"
                )
