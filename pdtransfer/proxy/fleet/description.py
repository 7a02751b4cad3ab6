"""Asks an engine who it is. docs/proxy.md has the contract."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp
import msgspec

from pdtransfer.proxy.fleet.address import WILDCARDS, EngineUrl, Rank

NEEDS_KEY = (401, 403)


class Refused(Exception):
    def __init__(self, status: int, reply: bytes) -> None:
        super().__init__(f"it answered {status}: {excerpt(reply)}")
        self.status = status


@dataclass(frozen=True)
class Description:
    """Two are equal if they are of one run of one engine, with the same weights."""

    model: str | None = None
    role: str | None = None  # set if it runs our connector
    ranks: tuple[Rank, ...] = ()  # where it receives
    ping_ports: tuple[tuple[str, int], ...] = ()  # one for each rank
    features: frozenset[str] = frozenset()
    boot: str = ""
    is_data_parallel: bool = False
    has_secret: bool | None = None
    max_tokens: int = field(default=0, compare=False)
    link_bytes: Mapping[str, int] | None = field(default=None, compare=False)


class _Card(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Said(msgspec.Struct):
    role: str
    receiver_host: list[str] = []
    receiver_init_port: list[int] = []
    receiver_alloc_port: list[int] = []
    ping_ports: list[tuple[str, int]] = []
    features: frozenset[str] = frozenset()
    boot: str = ""
    is_data_parallel: bool = False
    has_secret: bool | None = None
    link_bytes: dict[str, int] | None = None


async def read_card(
    session: aiohttp.ClientSession, address: EngineUrl, headers: Mapping[str, str]
) -> Description:
    """Return what /v1/models says. It costs the engine no step."""
    url = f"{address.url}/v1/models"
    async with session.get(url, headers=headers, allow_redirects=False) as response:
        reply = await response.read()
    if response.status in NEEDS_KEY:
        raise Refused(response.status, reply)
    try:
        card = msgspec.convert(msgspec.json.decode(reply)["data"][0], _Card)
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError):
        return Description()
    return Description(model=card.id, max_tokens=card.max_model_len or 0)


async def describe(
    session: aiohttp.ClientSession, address: EngineUrl, headers: Mapping[str, str], **params: Any
) -> Description:
    """It costs the engine a one-token completion, so it also shows that the engine computes."""
    card = await read_card(session, address, headers)
    params |= {"pd_describe": True}
    body = {"prompt": "ports", "max_tokens": 1, "kv_transfer_params": params}
    body |= {"model": card.model} if card.model else {}
    reply = await complete(session, address, headers, body)
    try:
        said = msgspec.convert(reply["kv_transfer_params"]["pd_engine"], _Said)
        ports = list(
            zip(said.receiver_host, said.receiver_init_port, said.receiver_alloc_port, strict=True)
        )
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError):
        return card

    def reachable(host: str) -> str:
        return address.host if host in WILDCARDS else host

    return replace(
        card,
        role=said.role,
        ranks=tuple(Rank(reachable(host), init, alloc) for host, init, alloc in ports),
        ping_ports=tuple((reachable(host), port) for host, port in said.ping_ports),
        features=said.features,
        boot=said.boot,
        is_data_parallel=said.is_data_parallel,
        has_secret=said.has_secret,
        link_bytes=said.link_bytes,
    )


async def complete(
    session: aiohttp.ClientSession, address: EngineUrl, headers: Mapping[str, str], body: object
) -> Any:
    """Make a request of our own, and return the decoded reply."""
    url = f"{address.url}/v1/completions"
    async with session.post(url, json=body, headers=headers, allow_redirects=False) as response:
        reply = await response.read()
    if response.status != 200:
        raise Refused(response.status, reply)
    try:
        return msgspec.json.decode(reply)
    except (msgspec.MsgspecError, ValueError):
        raise Refused(response.status, b"no valid JSON: " + reply) from None


def top_logprobs(reply: Any) -> list[dict[str, float]]:
    """For each generated token, the likeliest ones. Empty if the reply has none."""
    try:
        rows = reply["choices"][0]["logprobs"]["top_logprobs"]
        rows = msgspec.convert(rows, list[dict[str, float]])
    except (msgspec.MsgspecError, LookupError, TypeError):
        return []
    return rows if all(rows) else []


def excerpt(reply: bytes) -> str:
    """An engine's error, fit for one line of a log."""
    text = reply[:4096].decode(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        text = str(msgspec.json.decode(reply)["error"]["message"])
    return ascii(text[:300])[1:-1]
