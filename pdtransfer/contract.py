"""All that travels in `kv_transfer_params`, between a proxy and the engines.

A proxy puts `RequestParams` into a request, and an engine puts `ReplyParams` into its reply. The
fields have the names that they have in JSON. docs/api.md says when each is sent.
"""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import msgspec

from pdtransfer.core.messages import FirstToken
from pdtransfer.core.spec import TransferSpec, check_id, check_port
from pdtransfer.errors import UsageError
from pdtransfer.model.layout import MAX_RANKS

FIELD = "kv_transfer_params"

# An engine lists these among its features.
HEEDS_BATCH = "batch"  # The engine numbers the conversations of a chat batch.
RESPONSES_BY_RANK = "responses_by_rank"  # Its /v1/responses heeds the rank header.
STOPS_SHORT = "stops_short"  # A prefill that it sends leaves out the last token.
RELAYS_HINTS = "hints"  # Its `ping_ports` answer a HintsRequest.

# A first token with the most logprobs takes under half of this.
_MOST_TOKEN_CHARS = 8192

HostPort = tuple[str, int]
RankPorts = tuple[str, int, int]  # A receiver rank has a host, an init port and an alloc port.


class DisaggSpec(TypedDict, total=False):
    """A proxy's order to a prefiller: send to these ranks, and report to that proxy."""

    req_id: str
    receiver_host: str | list[str]
    receiver_init_port: list[int]
    receiver_alloc_port: list[int]
    flow: Literal["staged", "streamed"]
    proxy_host: str
    proxy_port: int
    report_failures: bool


def disagg_spec(
    req_id: str, ranks: Sequence[RankPorts], *, proxy: HostPort, is_streamed: bool
) -> DisaggSpec:
    """Build the order in the form that stock LMCache reads too: one host, and no staged flow."""
    hosts = [host for host, _, _ in ranks]
    spec = DisaggSpec(
        req_id=req_id,
        receiver_host=hosts[0] if len(set(hosts)) == 1 else hosts,
        receiver_init_port=[port for _, port, _ in ranks],
        receiver_alloc_port=[port for _, _, port in ranks],
        proxy_host=proxy[0],
        proxy_port=proxy[1],
        report_failures=True,
    )
    if is_streamed:
        spec["flow"] = "streamed"
    return spec


def transfer_id(req_id: str, prompt: int) -> str:
    """Name the transfer of one prompt, of an API call that may have several."""
    return f"{req_id}#{prompt}" if prompt else req_id


def token_text(token: FirstToken) -> str:
    """Write a first token as one string, which a router's JSON library cannot round."""
    return base64.b64encode(msgspec.msgpack.encode(token)).decode()


class AwaitedTransfer(NamedTuple):
    """The transfer that a decoder waits for. In the held flow it must ask `sources` for it."""

    req_id: str
    sources: tuple[HostPort, ...] = ()


class RequestParams(msgspec.Struct, kw_only=True, frozen=True, omit_defaults=True):
    """What a request asks of an engine. It may come from any client, so `target` and `awaited`
    check what they use."""

    # A prefiller sends the KV where the spec says.
    disagg_spec: DisaggSpec | None = None
    # The spec's decoder takes the prefiller's first token.
    pd_hand_over: bool = False
    # With no spec, a prefiller holds the KV, and its reply says how a decoder asks for it.
    do_remote_decode: bool = False
    # A decoder waits for the transfer `pd_req_id`. It asks `pd_sources` for one that is held.
    do_remote_prefill: bool = False
    pd_req_id: str | None = None
    pd_sources: Sequence[HostPort] | None = None
    # A held request's first token comes here, as `token_text` writes it.
    pd_first_token: str | None = None
    # The request's prompts are the conversations of a chat batch.
    pd_batch: bool = False
    # The engine's log gives this name to a request that has no transfer.
    pd_request_id: str | None = None
    # The engine counts the request under this name of its proxy, when it says how much room it has.
    pd_origin: str | None = None
    # vLLM itself reads these, in place of a chat's messages.
    prompt_token_ids: Sequence[int] | None = None
    # Stock LMCache adds this tag to its keys, which hold no salt and no adapter.
    lmcache_tenant: str | None = msgspec.field(default=None, name="lmcache.tag.tenant")

    # Each of these asks for one field of the reply.
    pd_describe: bool = False
    pd_links: bool = False
    pd_timing: bool = False
    pd_count_loaded: bool = False
    ret_first_tok: bool = False

    @classmethod
    def read(cls, params: object) -> RequestParams:
        """Read a request's params. Keys that we do not know may be another connector's."""
        if not isinstance(params, dict):
            return cls()
        return cls(
            disagg_spec=params.get("disagg_spec"),
            pd_hand_over=bool(params.get("pd_hand_over")),
            do_remote_decode=bool(params.get("do_remote_decode")),
            do_remote_prefill=bool(params.get("do_remote_prefill")),
            pd_req_id=params.get("pd_req_id"),
            pd_sources=params.get("pd_sources"),
            pd_first_token=params.get("pd_first_token"),
            pd_batch=bool(params.get("pd_batch")),
            pd_request_id=params.get("pd_request_id"),
            pd_origin=params.get("pd_origin"),
            pd_describe=bool(params.get("pd_describe")),
            pd_links=bool(params.get("pd_links")),
            pd_timing=bool(params.get("pd_timing")),
            pd_count_loaded=bool(params.get("pd_count_loaded")),
            ret_first_tok="ret_first_tok" in params,
        )

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    @property
    def asks_for_prefiller(self) -> bool:
        return self.do_remote_decode or self.disagg_spec is not None

    @property
    def names_a_transfer(self) -> bool:
        """Tell our params from a router's bare flags, which any PD connector could answer."""
        return self.disagg_spec is not None or self.pd_req_id is not None

    def target(self, *, total_tokens: int, prompt: int = 0, engine_id: str = "") -> TransferSpec:
        """Check the `disagg_spec`, and return where the KV of the call's `prompt` goes."""
        spec: object = self.disagg_spec
        if not isinstance(spec, Mapping) or spec.get("flow") == "held":
            raise UsageError("a disagg_spec must be an object, and its flow staged or streamed")
        ours = {
            "req_id": transfer_id(check_id("req_id", spec.get("req_id")), prompt),
            "total_tokens": total_tokens,
            "engine_id": engine_id,
        }
        return TransferSpec.from_dict({**spec, **ours})

    def awaited(self, prompt: int = 0) -> AwaitedTransfer | None:
        """Check a decoder's params, and return the transfer for the call's `prompt`, if any."""
        if self.pd_req_id is None:
            raise UsageError("there is no pd_req_id: does the prefiller run PDTransferConnector?")
        if self.pd_sources is None:
            req_id = transfer_id(check_id("req_id", self.pd_req_id), prompt)
            return AwaitedTransfer(req_id=check_id("req_id", req_id))
        sources = _check_sources(self.pd_sources)
        if prompt:  # A prefiller's reply has room for one prompt, so it holds no other.
            return None
        return AwaitedTransfer(req_id=check_id("pd_req_id", self.pd_req_id), sources=sources)

    def first_token(self) -> FirstToken | None:
        """Read `pd_first_token`. A decoder does without one that is malformed."""
        text = self.pd_first_token
        if not isinstance(text, str) or len(text) > _MOST_TOKEN_CHARS:
            return None
        try:
            return msgspec.msgpack.decode(base64.b64decode(text), type=FirstToken)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return None


class EngineInfo(msgspec.Struct, kw_only=True, omit_defaults=True):
    """An engine's answer to `pd_describe`. Each list of hosts or ports has one entry a rank."""

    # The role is "sender", "receiver" or "both".
    role: str
    receiver_host: list[str] = []
    receiver_init_port: list[int] = []
    receiver_alloc_port: list[int] = []
    # These ports answer a StatusRequest.
    ping_ports: list[HostPort] = []
    features: list[str] = []
    # This text changes with each restart and each change of weights.
    boot: str = ""
    # This is a digest of the engine's weights, and of the settings that decide its KV.
    version: str | None = None
    # Several data-parallel ranks share the engine's URL.
    is_data_parallel: bool | None = None
    has_secret: bool | None = None
    # This is a digest of how the engine samples. Two with the same can hand first tokens over.
    sampling: str | None = None
    # With `pd_links`, these are the bytes sent so far, by transport and interface.
    link_bytes: dict[str, int] | None = None


class ReplyParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What an engine says in a reply."""

    # A prefiller that holds KV sets these four, which a router passes on to a decoder.
    do_remote_prefill: bool | None = None
    do_remote_decode: bool | None = None
    pd_req_id: str | None = None
    pd_sources: list[HostPort] | None = None
    # It adds this one if it hands its first token over.
    pd_first_token: str | None = None

    # This answers `pd_describe`.
    pd_engine: EngineInfo | None = None
    # This answers `pd_timing`: how long the request waited for its first step.
    pd_queue_ms: float | None = None
    # This answers `pd_count_loaded`: how many tokens came from the transfer.
    pd_loaded_tokens: int | None = None
    # This answers `ret_first_tok`, which LMCache's proxy sends.
    first_tok: int | None = None

    @classmethod
    def held(cls, req_id: str, sources: list[HostPort]) -> ReplyParams:
        return cls(
            do_remote_prefill=True, do_remote_decode=False, pd_req_id=req_id, pd_sources=sources
        )

    @classmethod
    def read(cls, params: object) -> ReplyParams:
        """Read a reply's params. A malformed field is left out, and hides no other."""
        reply = cls()
        if isinstance(params, dict):
            for name in params.keys() & cls.__struct_fields__:
                with contextlib.suppress(msgspec.ValidationError):
                    alone = msgspec.convert({name: params[name]}, cls)
                    setattr(reply, name, getattr(alone, name))
        return reply

    @classmethod
    def read_json(cls, params: bytes) -> ReplyParams:
        """Read a reply's params from their JSON, for a caller that has not decoded the reply."""
        try:
            return msgspec.json.decode(params, type=cls)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return cls()

    @classmethod
    def in_reply(cls, reply: object) -> ReplyParams:
        """Find the params in a whole decoded reply."""
        return cls.read(reply.get(FIELD)) if isinstance(reply, dict) else cls()

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)


def _check_sources(sources: object) -> tuple[HostPort, ...]:
    refusal = UsageError("pd_sources must have a [host, port] pair for each sender rank")
    if not isinstance(sources, (list, tuple)) or not 0 < len(sources) <= MAX_RANKS:
        raise refusal
    if not all(isinstance(each, (list, tuple)) and len(each) == 2 for each in sources):
        raise refusal
    return tuple((check_id("host", host), check_port("port", port)) for host, port in sources)
