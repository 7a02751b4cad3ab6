"""Reads a request's kv_transfer_params. They come from a client, so nothing is taken on trust."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

from pdtransfer.core.spec import TransferSpec, check_id, check_port
from pdtransfer.errors import UsageError
from pdtransfer.integrations.vllm.orders import AwaitedTransfer
from pdtransfer.model.layout import MAX_RANKS

if TYPE_CHECKING:
    from vllm.v1.request import Request

# vLLM splits an API call into a request for each prompt and sample, all with the same params.
# Only their ids tell them apart: [SAMPLE_]cmpl-CALL-PROMPT[-RANDOM].
_SAMPLE = re.compile(r"(?:([0-9]{1,9})_)?(.*)", re.DOTALL)
_PROMPT = re.compile(r"cmpl-.*?-([0-9]{1,9})(?:-[0-9a-f]{8})?", re.DOTALL)

_IN_A_BATCH = re.compile(r".*_([0-9]{1,9})(?:-[0-9a-f]{8})?", re.DOTALL)  # chatcmpl-CALL_PROMPT

# Whoever knows a held request's id can take its KV, so the id must not follow from the call's.
_PEPPER = os.urandom(16)


class CallPlace(NamedTuple):
    """A request's place in its API call. The samples of one prompt share a `family`."""

    family: str
    prompt: int
    sample: int

    @classmethod
    def of(cls, request: Request) -> CallPlace:
        sample, family = _SAMPLE.findall(request.request_id)[0]
        # A client chooses CALL, so only a proxy can say whether its end is a number in a batch.
        prompt = (_IN_A_BATCH if params_of(request).get("pd_batch") else _PROMPT).fullmatch(family)
        return cls(family, int(prompt[1]) if prompt else 0, int(sample or 0))

    def transfer_id(self, req_id: object) -> str:
        name = check_id("req_id", req_id)
        return check_id("req_id", f"{name}#{self.prompt}") if self.prompt else name


def params_of(request: Request) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


def read_target(
    params: Mapping[str, Any], place: CallPlace, tokens: int, engine_id: str
) -> TransferSpec | None:
    """Where a prefill's first `tokens` tokens go."""
    ours = {"total_tokens": tokens, "engine_id": engine_id}
    if (spec := params.get("disagg_spec")) is not None:
        if not isinstance(spec, Mapping) or spec.get("flow") == "held":
            raise UsageError("a disagg_spec must be an object, and its flow staged or streamed")
        return TransferSpec.from_dict(
            {**spec, **ours, "req_id": place.transfer_id(spec.get("req_id"))}
        )
    # A reply has room for one prompt's params, so nobody would ask for the others.
    if params.get("do_remote_decode") and tokens and not place.prompt:
        req_id = sha256(_PEPPER + place.family.encode()).hexdigest()[:32]
        return TransferSpec.from_dict({**ours, "req_id": req_id, "flow": "held"})
    return None


def read_awaited(params: Mapping[str, Any], place: CallPlace) -> AwaitedTransfer | None:
    """The transfer that a request with do_remote_prefill waits for."""
    if params.get("pd_req_id") is None:
        raise UsageError("there is no pd_req_id: does the prefiller run PDTransferConnector?")
    sources = params.get("pd_sources")
    if sources is None:
        return AwaitedTransfer(place.transfer_id(params["pd_req_id"]))
    if not (
        isinstance(sources, (list, tuple))
        and 0 < len(sources) <= MAX_RANKS
        and all(isinstance(each, (list, tuple)) and len(each) == 2 for each in sources)
    ):
        raise UsageError("pd_sources must have a [host, port] pair for each sender rank")
    checked = tuple((check_id("host", host), check_port("port", port)) for host, port in sources)
    return (
        None
        if place.prompt
        else AwaitedTransfer(check_id("pd_req_id", params["pd_req_id"]), checked)
    )
