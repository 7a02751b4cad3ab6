"""The hand-over of first tokens in one engine: whether it is on, and its two sides."""

from __future__ import annotations

import copy
import logging
from typing import TYPE_CHECKING

from pdtransfer.config import PDConfig
from pdtransfer.contract import AwaitedTransfer, RankPorts, RequestParams
from pdtransfer.core.seals import Sealer
from pdtransfer.engine.scheduler.courier import Courier, FirstTokenFigures
from pdtransfer.engine.scheduler.identifier import Named
from pdtransfer.integrations.vllm import seams
from pdtransfer.integrations.vllm.scheduler import sampling
from pdtransfer.integrations.vllm.scheduler.token_giver import TokenGiver
from pdtransfer.integrations.vllm.scheduler.token_taker import TokenTaker

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")

# A request waits so long for its token once its KV has landed. Without the token it computes the
# prompt's last one again, or under a window or a state the whole prompt.
_PATIENCE_S = 0.5
_PATIENCE_FOR_A_PREFILL_S = 3.0


class HandOver:
    def __init__(
        self, vllm: VllmConfig, config: PDConfig, engine: seams.Seams, *, steps_back: bool
    ) -> None:
        """A model that `steps_back` can compute a token again whose KV it has loaded."""
        self._vllm = vllm
        self._engine = engine
        self.steps_back = steps_back
        self.is_allowed = _is_allowed(vllm, config)
        self._sampling = sampling.engine_digest(vllm) if self.is_allowed else ""
        self._sealer = Sealer(config.pd_secret)
        self._courier = Courier(config)
        self._first_rank: RankPorts | None = None
        self._figures = FirstTokenFigures()
        self._said = FirstTokenFigures()
        self.giver = TokenGiver(vllm, self._sealer, self._courier)
        self.taker = TokenTaker(
            vllm,
            engine,
            self._sealer,
            self._courier,
            figures=self._figures,
            patience_s=_PATIENCE_S if steps_back else _PATIENCE_FOR_A_PREFILL_S,
        )

    @property
    def is_on(self) -> bool:
        return self._engine.hands_over

    @property
    def sampling(self) -> str | None:
        """This is what the engine tells a proxy, which pairs it with its like."""
        return self._sampling if self.is_on else None

    def connect(self, named: Named) -> None:
        self._first_rank = named.ranks[0].ports.receiver
        self._sealer.name_engine([self._sampling, named.target_facts])

    def expect(
        self,
        request: Request,
        params: RequestParams,
        awaited: AwaitedTransfer,
        *,
        is_first: bool,
        end: int,
    ) -> None:
        """Await the token of a decoder's new request, or count why none will be taken.

        The request `is_first` among its transfer's samples, which brings `end` tokens or one more.
        """
        if not self.is_on:
            self._figures.count("off")
        elif not is_first:
            self._figures.count("other_sample")
        elif obstacle := sampling.obstacle(request, self._vllm):
            self._figures.count(obstacle)
        elif not end:
            self._figures.count("no_transfer")
        elif self._first_rank and not awaited.sources:
            self.taker.collect(request, awaited.req_id, self._first_rank)
        elif token := params.first_token():
            self.taker.bring(request, awaited.req_id, token)
        else:
            self._figures.count("not_offered")

    def news(self) -> FirstTokenFigures | None:
        """Return the figures, if they have changed."""
        if self._figures == self._said:
            return None
        self._said = copy.deepcopy(self._figures)
        return self._said

    def close(self) -> None:
        self._courier.close()


def _is_allowed(vllm: VllmConfig, config: PDConfig) -> bool:
    if config.pd_role == "cache" or not config.pd_hand_over:
        return False
    if flag := sampling.engine_obstacle(vllm):
        log.info("no first token is handed over, because of %s", flag)
        return False
    if misfit := seams.hand_over_misfit(vllm):
        log.warning("no first token is handed over, since %s in this vLLM", misfit)
        return False
    return True
