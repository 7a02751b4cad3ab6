"""Asks an engine who it is. docs/proxy.md has the contract."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from pdtransfer.proxy.address import WILDCARDS, EngineUrl, Rank

TOP_LOGPROBS = 5


class Refused(Exception):
    def __init__(self, status: int, reply: bytes) -> None:
        super().__init__(f"it answered {status}: {excerpt(reply)}")
        self.status = status


@dataclass(frozen=True)
class Description:
    """Two are equal if they are of one run of one engine, with the same weights."""

    model: str | None = None
    has_logprobs: bool = False
    role: str | None = None  # set if it runs our connector
    ranks: tuple[Rank, ...] = ()  # where it receives
    ping_ports: tuple[tuple[str, int], ...] = ()  # one for each rank
    features: frozenset[str] = frozenset()
    boot: str = ""
    is_data_parallel: bool = False
    has_secret: bool | None = None
    max_tokens: int = field(default=0, compare=False)
    link_bytes: Mapping[str, int] | None = field(default=None, compare=False)


class _Said(msgspec.Struct):
    role: str
    receiver_host: list[str] | str = []
    receiver_init_port: list[int] = []
    receiver_alloc_port: list[int] = []
    ping_ports: list[tuple[str, int]] = []
    features: frozenset[str] = frozenset()
    boot: str = ""
    is_data_parallel: bool = False
    has_secret: bool | None = None
    link_bytes: dict[str, int] | None = None


async def describe(
    session: aiohttp.ClientSession, address: EngineUrl, headers: Mapping[str, str], **params: Any
) -> Description:
    """It costs the engine a one-token completion, so it also shows that the engine computes."""
    card: dict[str, Any] = {}
    async with session.get(f"{address.url}/v1/models", headers=headers) as response:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            card = dict(msgspec.json.decode(await response.read())["data"][0])
    params |= {"pd_describe": True, "pd_by_rank": True}
    body = {"prompt": "ports", "max_tokens": 1, "kv_transfer_params": params}
    body |= {"model": card["id"]} if "id" in card else {}
    try:
        reply = await complete(session, address, headers, body | {"logprobs": TOP_LOGPROBS})
    except Refused as refusal:
        if refusal.status != 400:
            raise
        reply = await complete(session, address, headers, body)
    known = card.get("id"), bool(top_logprobs(reply))
    try:
        said = msgspec.convert(reply["kv_transfer_params"]["pd_engine"], _Said)
        hosts = said.receiver_host
        hosts = [hosts] * len(said.receiver_init_port) if isinstance(hosts, str) else hosts
        ports = list(zip(hosts, said.receiver_init_port, said.receiver_alloc_port, strict=True))
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError):
        return Description(*known)

    def reachable(host: str) -> str:
        return address.host if host in WILDCARDS else host

    return Description(
        *known,
        said.role,
        tuple(Rank(reachable(host), init, alloc) for host, init, alloc in ports),
        tuple((reachable(host), port) for host, port in said.ping_ports),
        said.features,
        said.boot,
        said.is_data_parallel,
        said.has_secret,
        card.get("max_model_len") or 0,
        said.link_bytes,
    )


async def complete(
    session: aiohttp.ClientSession, address: EngineUrl, headers: Mapping[str, str], body: object
) -> Any:
    """A request of our own. Returns the decoded reply, or None if that is not JSON."""
    url = f"{address.url}/v1/completions"
    async with session.post(url, json=body, headers=headers, allow_redirects=False) as response:
        reply = await response.read()
    if response.status != 200:
        raise Refused(response.status, reply)
    with contextlib.suppress(ValueError):
        return msgspec.json.decode(reply)
    return None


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
