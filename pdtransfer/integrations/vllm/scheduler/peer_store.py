"""The store that is other engines. A request's kv_transfer_params say what it sends or awaits."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from hashlib import sha256
from time import monotonic, time
from typing import TYPE_CHECKING

from pdtransfer.config import PDConfig
from pdtransfer.contract import AwaitedTransfer, ReplyParams, RequestParams
from pdtransfer.core.spec import TransferSpec
from pdtransfer.engine import roles
from pdtransfer.engine.orders import PEERS, Blocks, Greeting, LoadOrder, Orders
from pdtransfer.engine.scheduler.claims import Claims, Prefill
from pdtransfer.engine.scheduler.identifier import Named
from pdtransfer.engine.staged_flag import StagedFlag
from pdtransfer.errors import UsageError
from pdtransfer.integrations.vllm import compat, support
from pdtransfer.integrations.vllm.compat import CacheHitSource, must_compute
from pdtransfer.integrations.vllm.scheduler.calls import CallPlace
from pdtransfer.integrations.vllm.scheduler.describe import Describer
from pdtransfer.integrations.vllm.scheduler.hand_over import HandOver
from pdtransfer.integrations.vllm.scheduler.prompts import prompt_of, transferred_tokens
from pdtransfer.integrations.vllm.scheduler.store import LoadEnd, NextSave, Store

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")

_REMEMBERED_IDS = 1 << 16
# A lookup reserves nothing, so a request that has queued since then asks again.
_ANSWER_LASTS_S = 1.0


class _Load(Enum):
    """How far a request's load has come."""

    # The request wants none, or its load is over. So it loads only once, and after a failure or a
    # preemption vLLM computes it.
    NONE = auto()
    # If any staged transfer has arrived, the workers must be asked whether it is this request's.
    UNKNOWN = auto()
    ASKED = auto()
    # The request's first `end` tokens are on offer.
    KNOWN = auto()
    LOADING = auto()


@dataclass(slots=True)
class _PeerRequest:
    """What one request has to do with other engines."""

    params: RequestParams
    place: CallPlace

    # A prefiller sends the KV to the target.
    target: TransferSpec | None = None
    # The request waited so long for its first step.
    queue_s: float | None = None
    # The prompt has lost its last token, so that its state stands where the decoder begins.
    is_cut: bool = False

    # A decoder loads the awaited transfer, or with none, what lies in the pool.
    load: _Load = _Load.NONE
    awaited: AwaitedTransfer | None = None
    # The request is the first with its transfer's id. A second load would wait in vain.
    is_taker: bool = False
    end: int = 0
    answers: list[int] = field(default_factory=list)
    answered_at: float = 0.0
    # None of the request's tokens is transferred, but a prefiller may have said so.
    is_empty: bool = False
    loaded_tokens: int = 0

    @property
    def may_be_in_pool(self) -> bool:
        return self.awaited is None and (self.end > 0 or self.is_empty)


class PeerStore(Store):
    name = PEERS
    hit_source = CacheHitSource.P2P
    saves_each_step_alone = False

    def __init__(
        self, vllm: VllmConfig, config: PDConfig, manager: KVCacheManager, hand_over: HandOver
    ) -> None:
        self._vllm = vllm
        self._hand_over = hand_over
        self._tokens = hand_over.taker
        self._has_state = any(map(compat.is_state, manager.kv_cache_config.kv_cache_groups))
        self._hash_block_size = manager.block_pool.hash_block_size
        self._engine_id = sha256(vllm.kv_transfer_config.engine_id.encode()).hexdigest()[:16]
        self._sends = roles.sends(config)
        self._receives = roles.receives(config)
        self.staged_flag = StagedFlag() if self._receives else None
        self._prefix_caching = vllm.cache_config.enable_prefix_caching
        self._needs_whole_prompts = bool(support.why_no_prefixes(vllm))
        self._describer = Describer(vllm, config, self._has_state)
        # Another connector, such as NixlConnector, answers do_remote_decode and do_remote_prefill.
        self.cedes_held_flow = False
        self._ranks: Sequence[Greeting] = ()
        self._requests: dict[str, _PeerRequest] = {}
        self.claims = Claims()
        # These requests have yet to claim KV that is held or staged. Most load it at once instead.
        self._unclaimed: dict[str, Request] = {}
        # This has the request that took each transfer id.
        self._takers: OrderedDict[str, str] = OrderedDict()

    def connect(self, named: Named) -> None:
        self._ranks = named.ranks
        self.claims.ranks = len(named.ranks)
        self._describer.renew(named)
        self.forget_lookups()
        if self.staged_flag:
            self.staged_flag.stop_sharing()

    def add(self, request: Request, orders: Orders) -> bool:
        params = RequestParams.read(request.kv_transfer_params)
        place = CallPlace.of(request.request_id, is_batch=params.pd_batch)
        ours = _PeerRequest(params=params, place=place)
        self._requests[request.request_id] = ours
        try:
            self._plan(request, ours)
        except ValueError as error:
            log.warning(
                "request %r is computed here, and nothing is transferred: kv_transfer_params: %s",
                request.request_id,
                error,
            )
        _log_plan(request, ours)
        ours.is_taker = self._take(request.request_id, ours.awaited)
        if ours.awaited:
            is_first = ours.is_taker and not place.sample
            self._hand_over.expect(request, params, ours.awaited, is_first=is_first, end=ours.end)
        if ours.is_taker and ours.awaited and not ours.awaited.sources:
            self.claims.make(request.request_id, ours.awaited, orders)
        elif ours.is_taker or (ours.load is _Load.UNKNOWN and self.may_load(request)):
            self._unclaimed[request.request_id] = request
        return self.is_sent_on(request)

    @property
    def owes_claims(self) -> bool:
        return bool(self._unclaimed)

    def step(self, orders: Orders) -> None:
        """Claim the held or staged KV of the new requests that must wait for a seat or blocks."""
        for name, request in list(self._unclaimed.items()):
            ours = self._wanting(name)
            if ours and ours.load is _Load.ASKED:
                continue  # It is likely to load as soon as the answer has come.
            del self._unclaimed[name]
            if ours and ours.load is not _Load.LOADING:
                end = transferred_tokens(request, self._has_state)
                self.claims.make(name, ours.awaited or prompt_of(request, end), orders)

    def reply(self, request: Request) -> ReplyParams:
        ours = self._requests.get(request.request_id)
        reply = ReplyParams()
        if ours is None:
            return reply
        params = ours.params
        if ours.target and ours.target.flow == "held":
            sources = [rank.ports.sender for rank in self._ranks if rank.ports.sender]
            reply = ReplyParams.held(ours.target.req_id, sources)
        if params.pd_describe:
            reply.pd_engine = self._describer.describe(
                self._ranks, sampling=self._hand_over.sampling, with_links=params.pd_links
            )
        if params.pd_timing and ours.queue_s is not None:
            reply.pd_queue_ms = round(ours.queue_s * 1e3, 1)
        if params.pd_count_loaded:
            reply.pd_loaded_tokens = ours.loaded_tokens
        if params.ret_first_tok and request.num_output_tokens and not ours.is_cut:
            reply.first_tok = request.output_token_ids[0]
        return reply

    def reply_if_due(self, request: Request, has_landed: bool) -> ReplyParams | None:
        """Return None for a request that must not end before its load does."""
        ours = self._requests[request.request_id]
        needs_load = ours.params.pd_count_loaded or ours.place.has_siblings
        return None if needs_load and not has_landed else self.reply(request)

    def finished(self, request: Request, orders: Orders) -> None:
        """vLLM keeps the blocks of a load that is under way until the workers report its end."""
        ours = self._requests.pop(request.request_id, None)
        self.claims.drop(request.request_id, orders)
        was_served = self._tokens.finished(request.request_id)
        if ours is None or ours.load is _Load.NONE:
            return
        if ours.awaited is None:
            if ours.may_be_in_pool and ours.load is not _Load.LOADING:
                orders.declines.append((prompt_of(request, ours.end), None))
        elif was_served:
            # The prefill is over and has done its job, so its transfer should not end as a failure.
            if ours.load is not _Load.LOADING:
                orders.declines.append(
                    (prompt_of(request, request.num_prompt_tokens), ours.awaited)
                )
        elif ours.is_taker:
            orders.releases.append(ours.awaited)

    # ---- a new request

    def _plan(self, request: Request, ours: _PeerRequest) -> None:
        params = ours.params
        if params.pd_describe:
            return
        if self.cedes_held_flow and not params.names_a_transfer:
            params = RequestParams()
        tokens = transferred_tokens(request, self._has_state)
        may_look = self._prefix_caching or not ours.place.sample
        if params.asks_for_prefiller:
            if not self._sends:
                raise UsageError("they ask for a prefiller, but this engine does not send")
            self._plan_save(request, ours, tokens)
        elif params.do_remote_prefill:
            if not self._receives:
                raise UsageError("they ask for a decoder, but this engine does not receive")
            ours.awaited = params.awaited(ours.place.prompt)
            if ours.awaited:
                ours.load = _Load.KNOWN
                ours.end = tokens
        elif self._receives and may_look and not must_compute(request):
            ours.load = _Load.UNKNOWN if tokens else _Load.KNOWN
            ours.is_empty = not tokens

    def _plan_save(self, request: Request, ours: _PeerRequest, tokens: int) -> None:
        place = ours.place
        if self._has_state and must_compute(request):
            tokens = 0  # Its reply needs the whole prompt, and its decoder would load nothing.
        if ours.params.disagg_spec is not None:
            target = ours.params.target(
                total_tokens=tokens, prompt=place.prompt, engine_id=self._engine_id
            )
        elif tokens and not place.prompt:
            target = TransferSpec(
                place.held_id, flow="held", total_tokens=tokens, engine_id=self._engine_id
            )
        else:
            return  # A reply has room for one prompt's params, so nobody would ask for the others.
        giver = self._hand_over.giver
        may_give = self._hand_over.is_on and tokens > 0
        if may_give and giver.will_give(request, target.flow, ours.params, place):
            target = replace(
                target,
                total_tokens=request.num_prompt_tokens,
                hands_over=True,
                has_state=self._has_state,
            )
            giver.owe(request, target)
            if self._has_state:
                compat.end_after_prefill(request)  # Each further token would change the state.
        elif self._has_state and tokens and not place.sample:
            # Each further token changes the state, so the prefill ends where its decoder begins.
            compat.end_after_prefill(request)
            if ours.params.ret_first_tok and target.flow == "staged":
                # LMCache's proxy adds the first token to the decoder's prompt, so it begins there.
                target = replace(target, total_tokens=request.num_prompt_tokens)
            else:
                compat.drop_last_token(request, self._vllm, self._hash_block_size)
                ours.is_cut = True
        ours.target = target

    # ---- loading

    def is_awaited(self, request: Request) -> bool:
        """Tell whether a prefiller is to bring a request's KV."""
        ours = self._wanting(request.request_id)
        return bool(ours and ours.is_taker and ours.end)

    def may_load(self, request: Request) -> bool:
        ours = self._wanting(request.request_id)
        if ours is None:
            return False
        if ours.load is _Load.UNKNOWN:
            return bool(self.staged_flag and self.staged_flag.is_set)
        return True

    def offer(self, request: Request, computed: int, orders: Orders) -> int | None:
        if not self.may_load(request):
            return 0
        ours = self._requests[request.request_id]
        if ours.awaited is None:
            self._ask_pools(request, ours, orders)
            if ours.load is _Load.ASKED:
                return None
            if self._needs_whole_prompts and ours.end < request.num_prompt_tokens - 1:
                return 0
        elif not ours.is_taker:
            return None if self._waits_for_sibling(ours, ours.awaited) else 0
        elif ours.end > computed:
            prefill = self.claims.prefill(request.request_id, ours.awaited, orders)
            if prefill is Prefill.AWAITED:
                self._tokens.is_in_sight(request.request_id, computed)
                return None
            if prefill is Prefill.FAILED:
                self.give_up(request.request_id, orders)
                return 0
            self._choose_end(request, ours, ours.awaited)
        else:
            self._tokens.may_be_computed(request.request_id)
        return max(ours.end - computed, 0)

    def _waits_for_sibling(self, ours: _PeerRequest, awaited: AwaitedTransfer) -> bool:
        """Tell whether another sample of the prompt is about to put it in the prefix cache."""
        name = self._takers.get(awaited.req_id, "")
        if not (self._prefix_caching and (self._wanting(name) or name in self._tokens.with_blocks)):
            return False
        return self._requests[name].place.family == ours.place.family

    def _choose_end(self, request: Request, ours: _PeerRequest, awaited: AwaitedTransfer) -> None:
        """Load the prompt's last token too, if its prefiller hands the next one over."""
        name = request.request_id
        if awaited.sources:
            is_whole = self._tokens.has_token(name)
        else:
            is_whole = self.claims.total_tokens(name) == request.num_prompt_tokens
        if is_whole:
            ours.end = request.num_prompt_tokens
        else:
            ours.end = transferred_tokens(request, self._has_state)
            self._tokens.close(name, "differs" if awaited.sources else "not_offered")

    def give_up(self, request_id: str, orders: Orders) -> None:
        """Turn a request's transfer away, so that the request is computed."""
        ours = self._wanting(request_id)
        if ours and ours.awaited:
            ours.load = _Load.NONE
            orders.releases.append(ours.awaited)
            self.claims.drop(request_id, orders)
            self._tokens.close(request_id, "no_transfer")

    def is_unbeatable(self, request: Request, offered: int | None) -> bool:
        """A transfer brings all of the prompt, whether we await it or another connector does."""
        ours = self._wanting(request.request_id)
        if ours and ours.awaited:
            return offered != 0
        if self.cedes_held_flow:
            # The other connector clears this flag once it has loaded, so it is read anew.
            return RequestParams.read(request.kv_transfer_params).do_remote_prefill
        return False

    def answered(self, request_id: str, answers: list[int]) -> None:
        """Some ranks have said how many of a request's tokens lie in their pools."""
        ours = self._wanting(request_id)
        if ours is None:
            return
        ours.answers += answers
        if len(ours.answers) == len(self._ranks):
            ours.load = _Load.KNOWN
            ours.end = min(ours.answers)
            ours.answered_at = monotonic()

    def forget_lookups(self) -> None:
        """The pools are being emptied, so what a lookup found there is gone."""
        for ours in self._requests.values():
            if ours.load is _Load.KNOWN and ours.awaited is None and not ours.is_empty:
                ours.load = _Load.UNKNOWN
                ours.end = 0

    def load(self, request: Request, tokens: int, blocks: Blocks, by_layer: bool) -> LoadOrder:
        ours = self._requests[request.request_id]
        ours.load = _Load.LOADING
        self._tokens.is_loading(request.request_id, own_tokens=ours.end - tokens)
        return LoadOrder(
            store=PEERS,
            source=ours.awaited,
            prompt=prompt_of(request, ours.end),
            start=ours.end - tokens,
            blocks=blocks,
        )

    def decline(self, request: Request, orders: Orders) -> None:
        ours = self._wanting(request.request_id)
        if ours is None:
            return
        ours.load = _Load.NONE
        if ours.is_taker or ours.may_be_in_pool:
            # A transfer that is awaited may bring the prompt's last token too.
            end = request.num_prompt_tokens if ours.awaited and ours.end else ours.end
            orders.declines.append((prompt_of(request, end), ours.awaited))
        self.claims.drop(request.request_id, orders)
        self._tokens.close(request.request_id, "own_cache")

    def load_ended(self, request_id: str, order: LoadOrder, end: LoadEnd, orders: Orders) -> None:
        ours = self._wanting(request_id)
        if ours is None:
            return
        if end is LoadEnd.PREEMPTED and ours.awaited:
            ours.load = _Load.KNOWN
            self.claims.make(request_id, ours.awaited, orders)
            self._tokens.has_lost_blocks(request_id)
            return
        ours.load = _Load.NONE
        self.claims.drop(request_id, orders)
        if end is LoadEnd.WHOLE:
            ours.loaded_tokens = len(order.prompt.tokens) - order.start
            self._tokens.has_landed(request_id)
        else:
            self._tokens.close(request_id, "no_transfer")

    def _wanting(self, request_id: str) -> _PeerRequest | None:
        """Return a request's record, if it has a load to come or under way."""
        ours = self._requests.get(request_id)
        return ours if ours and ours.load is not _Load.NONE else None

    def _ask_pools(self, request: Request, ours: _PeerRequest, orders: Orders) -> None:
        """Order a lookup in the workers' pools, unless one is under way or has just ended."""
        is_old = ours.end > 0 and monotonic() > ours.answered_at + _ANSWER_LASTS_S
        if ours.load is _Load.UNKNOWN or (ours.load is _Load.KNOWN and is_old):
            ours.load = _Load.ASKED
            ours.answers = []
            end = transferred_tokens(request, self._has_state)
            orders.lookups[request.request_id] = prompt_of(request, end)

    def _take(self, request_id: str, awaited: AwaitedTransfer | None) -> bool:
        """Return whether this request is the first to take the transfer."""
        if awaited is None or awaited.req_id in self._takers:
            return False
        self._takers[awaited.req_id] = request_id
        if len(self._takers) > _REMEMBERED_IDS:
            self._takers.popitem(last=False)
        return True

    # ---- saving

    def is_sent_on(self, request: Request) -> bool:
        """Tell whether a request's KV goes to a decoder. Only a prompt's first sample's does."""
        ours = self._requests.get(request.request_id)
        return bool(ours and ours.target and not ours.place.sample)

    def next_save(self, request: Request, computed: int) -> NextSave:
        ours = self._requests[request.request_id]
        assert ours.target is not None
        if ours.queue_s is None:
            ours.queue_s = max(0.0, time() - request.arrival_time)
        total = ours.target.total_tokens or 0
        return NextSave(target=ours.target, end=min(computed, total), total=total)

    def decoder_of(self, request: Request) -> TransferSpec | None:
        return self._requests[request.request_id].target


def _log_plan(request: Request, ours: _PeerRequest) -> None:
    """vLLM's id holds the client's X-Request-Id on most routes, and a transfer's on all.

    A held request's id is left out, since whoever knows it can take its KV.
    """
    if ours.target and ours.target.flow == "held":
        plan = "is held for a decoder"
    elif ours.target:
        plan = f"is sent as {ours.target.req_id!r}"
    elif ours.awaited and ours.awaited.sources:
        plan = "pulls its KV"
    elif ours.awaited:
        plan = f"awaits {ours.awaited.req_id!r}"
    elif ours.params.pd_request_id is not None:
        plan = f"has no transfer, and is known as {ours.params.pd_request_id!r:.140}"
    else:
        plan = "has no transfer"
    level = logging.DEBUG if ours.params.pd_describe else logging.INFO
    tokens = request.num_prompt_tokens
    log.log(level, "request %r, of %d tokens, %s", request.request_id, tokens, plan)
