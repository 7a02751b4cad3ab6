"""Asks an engine who it is, by requests of the proxy's own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp
import msgspec

from pdtransfer import contract
from pdtransfer.proxy.fleet.address import WILDCARDS, EngineUrl, Rank
from pdtransfer.proxy.http.errors import excerpt
from pdtransfer.proxy.http.headers import RANK
from pdtransfer.proxy.http.json_fields import Node

NO_HAND_OVER = (
    "no first token is handed over, so the decoder takes a step for it. Give both engines the same "
    "vLLM version and sampling defaults, and leave pd_hand_over on"
)

_NEEDS_KEY = (401, 403)
_MOST_DP_RANKS = 255


class Refused(Exception):
    """An engine has answered one of the proxy's own requests with an error, or with no JSON."""

    def __init__(self, status: int, reply: bytes) -> None:
        super().__init__(f"it answered {status}: {excerpt(reply)}")
        self.status = status
        self.needs_key = status in _NEEDS_KEY


@dataclass(frozen=True, kw_only=True)
class Description:
    """What an engine has said of itself, in /v1/models and in its `contract.EngineInfo`.

    Two are equal if they are of one run of one engine, with the same weights.
    """

    model: str | None = None
    # The model has these names, of which `model` is the first.
    names: frozenset[str] = frozenset()
    # The engine had these adapters when it was asked. `Engine.adapters` is kept up to date.
    adapters: frozenset[str] = field(default=frozenset(), compare=False)
    # The server is vLLM's own, and so takes the fields that vLLM adds to a request.
    is_vllm: bool = False
    # The model's context has so many tokens, or 0 if that is unknown.
    max_tokens: int = field(default=0, compare=False)
    # Only an engine that runs our connector has a role, or any field after it.
    role: str | None = None
    # The engine receives KV at these ranks.
    ranks: tuple[Rank, ...] = ()
    ping_ports: tuple[contract.HostPort, ...] = ()
    features: frozenset[str] = frozenset()
    boot: str = ""
    version: str | None = None
    is_data_parallel: bool = False
    has_secret: bool | None = None
    sampling: str | None = None
    link_bytes: Mapping[str, int] | None = field(default=None, compare=False)

    def offers(self, needed_feature: str | None) -> bool:
        return needed_feature is None or needed_feature in self.features

    def is_same_kind(self, other: Description) -> bool:
        """Tell whether two engines serve one version of one model, as far as they say."""
        if self.names and other.names and self.names.isdisjoint(other.names):
            return False
        return self.version is None or other.version in (None, self.version)

    def hands_over_to(self, decoder: Description) -> bool:
        """Tell whether a decoder would take this prefiller's first tokens."""
        return self.sampling is not None and self.sampling == decoder.sampling


class _Card(msgspec.Struct):
    """One model in /v1/models."""

    id: str
    max_model_len: int | None = None
    owned_by: str | None = None
    # An adapter names its model here.
    parent: str | None = None


async def read_card(
    session: aiohttp.ClientSession, address: EngineUrl, headers: Mapping[str, str]
) -> Description:
    """Return what /v1/models says. It costs the engine no step."""
    url = f"{address.url}/v1/models"
    async with session.get(url, headers=headers, allow_redirects=False) as response:
        reply = await response.read()
    if response.status in _NEEDS_KEY:
        raise Refused(response.status, reply)
    try:
        cards = msgspec.convert(msgspec.json.decode(reply)["data"], list[_Card])
        first = cards[0]
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError):
        return Description()
    return Description(
        model=first.id,
        names=frozenset(card.id for card in cards if not card.parent),
        adapters=frozenset(card.id for card in cards if card.parent),
        is_vllm=first.owned_by == "vllm",
        max_tokens=first.max_model_len or 0,
    )


async def is_paused(
    session: aiohttp.ClientSession, address: EngineUrl, headers: Mapping[str, str]
) -> bool | None:
    """Tell whether an engine is paused or asleep. Return None if it has no routes that say so."""
    states = []
    for name in ("is_paused", "is_sleeping"):
        url = f"{address.url}/{name}"
        async with session.get(url, headers=headers, allow_redirects=False) as response:
            states.append(Node(await response.read())[name].value)
    return None if states == [None, None] else True in states


async def describe(
    session: aiohttp.ClientSession,
    address: EngineUrl,
    headers: Mapping[str, str],
    *,
    with_link_bytes: bool = False,
) -> Description:
    """Ask by a one-token completion, which also shows that the engine computes."""
    card = await read_card(session, address, headers)
    params = contract.RequestParams(pd_describe=True, pd_links=with_link_bytes)
    body = {"prompt": "ports", "max_tokens": 1, contract.FIELD: params.to_dict()}
    if card.model:
        body["model"] = card.model
    reply = await complete(session, address, headers, body)
    info = contract.ReplyParams.in_reply(reply).pd_engine
    if info is None:
        return card
    try:
        ports = list(
            zip(info.receiver_host, info.receiver_init_port, info.receiver_alloc_port, strict=True)
        )
    except ValueError:
        return card

    def reachable(host: str) -> str:
        return address.host if host in WILDCARDS else host

    return replace(
        card,
        role=info.role,
        ranks=tuple(Rank(reachable(host), init, alloc) for host, init, alloc in ports),
        ping_ports=tuple((reachable(host), port) for host, port in info.ping_ports),
        features=frozenset(info.features),
        boot=info.boot,
        version=info.version,
        is_data_parallel=bool(info.is_data_parallel),
        has_secret=info.has_secret,
        sampling=info.sampling,
        link_bytes=info.link_bytes,
    )


async def count_dp_ranks(
    session: aiohttp.ClientSession, address: EngineUrl, headers: Mapping[str, str]
) -> int:
    """Count a server's data-parallel ranks, by asking each in turn until it refuses one."""
    for rank in range(1, _MOST_DP_RANKS + 1):
        try:
            await describe(session, address, {**headers, RANK: str(rank)})
        except Refused as refusal:
            if refusal.status != 400:
                raise
            return rank
    return _MOST_DP_RANKS


async def complete(
    session: aiohttp.ClientSession,
    address: EngineUrl,
    headers: Mapping[str, str],
    body: Mapping[str, object],
) -> Any:
    """Ask for a completion or a chat's answer, whichever the body is for."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return await post(session, address.url + path, headers, body)


async def post(
    session: aiohttp.ClientSession, url: str, headers: Mapping[str, str], body: object
) -> Any:
    """Make a request of our own, and return the decoded reply."""
    async with session.post(url, json=body, headers=headers, allow_redirects=False) as response:
        reply = await response.read()
    if response.status != 200:
        raise Refused(response.status, reply)
    try:
        return msgspec.json.decode(reply)
    except (msgspec.MsgspecError, ValueError):
        raise Refused(response.status, b"no valid JSON: " + reply) from None
