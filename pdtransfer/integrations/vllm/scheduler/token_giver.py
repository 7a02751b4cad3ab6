"""A prefiller's side of the hand-over: it seals each first token, and sends it on its way."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from pdtransfer import contract
from pdtransfer.core.messages import FirstToken
from pdtransfer.core.seals import Sealer
from pdtransfer.core.spec import TransferSpec
from pdtransfer.engine.scheduler.courier import Courier
from pdtransfer.integrations.vllm.scheduler import sampling
from pdtransfer.integrations.vllm.scheduler.calls import CallPlace
from pdtransfer.integrations.vllm.seams import Output

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

# After a refusal that cost a whole prefill, no held request is handed over for a while. That
# doubles each time, since the decoders may differ for good.
_FIRST_PAUSE_S = 10.0
_LONGEST_PAUSE_S = 3600.0


@dataclass(slots=True, kw_only=True)
class _Owed:
    spec: TransferSpec
    digest: bytes
    logprobs: int | None
    # A held request's token waits here for the reply.
    token: FirstToken | None = None


class TokenGiver:
    def __init__(self, vllm: VllmConfig, sealer: Sealer, courier: Courier) -> None:
        self._vllm = vllm
        self._sealer = sealer
        self._courier = courier
        # The keys are the requests' ids.
        self.owed: dict[str, _Owed] = {}
        self._paused_until = -inf
        self._next_pause_s = _FIRST_PAUSE_S

    def will_give(
        self, request: Request, flow: str, params: contract.RequestParams, place: CallPlace
    ) -> bool:
        """A held request's decoder is unknown, but can mostly do without the token at no cost."""
        if flow == "held":
            # A call's reply has the params of just one sample, which may not be the first.
            is_wanted = not place.has_siblings and monotonic() >= self._paused_until
        else:
            is_wanted = flow == "streamed" and params.pd_hand_over and not place.sample
        return is_wanted and not sampling.obstacle(request, self._vllm)

    def owe(self, request: Request, spec: TransferSpec) -> None:
        params = request.sampling_params
        if spec.flow == "held" and params.min_tokens == 1:
            # vllm-router gives each prefill `min_tokens`, though few of its clients ask for that.
            params.min_tokens = 0
        self.owed[request.request_id] = _Owed(
            spec=spec,
            digest=sampling.request_digest(request, may_stop=not params.min_tokens),
            logprobs=params.num_logprobs,
        )

    def hear(self, output: Output) -> None:
        """Take what vLLM is about to pass on of a request that owes its token."""
        owed = self.owed[output.request_id]
        if owed.token is None and output.has_tokens:
            token = output.first_token(owed.logprobs)
            owed.token = self._sealer.seal(token, owed.spec.req_id, owed.digest)
        if owed.token and owed.spec.flow == "streamed":
            self._courier.post(owed.spec, owed.token)
            self.forget(output.request_id)
        elif output.is_last:
            self._add_to_reply(owed, output.reply)
            self.forget(output.request_id)

    def forget(self, request_id: str) -> None:
        self.owed.pop(request_id, None)

    def was_refused(self) -> None:
        now = monotonic()
        if now >= self._paused_until:
            self._paused_until = now + self._next_pause_s
            self._next_pause_s = min(2 * self._next_pause_s, _LONGEST_PAUSE_S)

    def _add_to_reply(self, owed: _Owed, reply: dict[str, Any] | None) -> None:
        if owed.token and reply:
            reply |= contract.ReplyParams(pd_first_token=contract.token_text(owed.token)).to_dict()
