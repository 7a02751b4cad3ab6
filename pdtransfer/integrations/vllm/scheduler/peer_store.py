"""The store that is other engines. A request's kv_transfer_params say what it sends or awaits."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from hashlib import sha256
from time import monotonic, time
from typing import TYPE_CHECKING, Any

from pdtransfer.config import PDConfig
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import UsageError
from pdtransfer.integrations.vllm import compat, support
from pdtransfer.integrations.vllm.compat import CacheHitSource, must_compute
from pdtransfer.integrations.vllm.orders import (
    PEERS,
    AwaitedTransfer,
    Blocks,
    Greeting,
    LoadOrder,
    Orders,
)
from pdtransfer.integrations.vllm.scheduler.describe import Describer
from pdtransfer.integrations.vllm.scheduler.identifier import Named
from pdtransfer.integrations.vllm.scheduler.params import (
    CallPlace,
    params_of,
    read_awaited,
    read_target,
)
from pdtransfer.integrations.vllm.scheduler.prompts import prompt_of, transferred_tokens
from pdtransfer.integrations.vllm.scheduler.store import NextSave, Store
from pdtransfer.integrations.vllm.settings import sides
from pdtransfer.integrations.vllm.staged_flag import StagedFlag

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")

_REMEMBERED_IDS = 1 << 16
# A lookup reserves nothing, so a request that has queued since then asks again.
_ANSWER_LASTS_S = 1.0


class _Knowledge(Enum):
    UNKNOWN = auto()  # if any staged transfer has arrived, the workers must be asked which
    ASKED = auto()
    KNOWN = auto()  # `end` is on offer
    LOADING = auto()


@dataclass(slots=True)
class _Wanted:
    awaited: AwaitedTransfer | None  # with none, it takes what lies in the pool
    family: str
    state: _Knowledge
    end: int = 0
    answers: list[int] = field(default_factory=list)
    answered_at: float = 0.0
    is_empty: bool = False  # none of its tokens is transferred, but a prefiller may have said so

    @property
    def may_be_in_pool(self) -> bool:
        return self.awaited is None and (self.end > 0 or self.is_empty)


class PeerStore(Store):
    """A request is forgotten when its load ends or it runs without one. So it loads only once,
    and after a failure or a preemption vLLM computes it."""

    name = PEERS
    hit_source = CacheHitSource.P2P
    saves_each_step_alone = False

    def __init__(self, vllm: VllmConfig, config: PDConfig, manager: KVCacheManager) -> None:
        transfer = vllm.kv_transfer_config
        self._vllm = vllm
        self._has_state = any(map(compat.is_state, manager.kv_cache_config.kv_cache_groups))
        self._hash_block_size = manager.block_pool.hash_block_size
        self._engine_id = sha256(transfer.engine_id.encode()).hexdigest()[:16]
        self._sends, self._receives = sides(config)
        self.staged_flag = StagedFlag() if self._receives else None
        self._prefix_caching = vllm.cache_config.enable_prefix_caching
        self._needs_whole_prompts = bool(support.why_no_prefixes(vllm))
        self._describer = Describer(vllm, config, self._has_state)
        # Another connector, such as NixlConnector, answers do_remote_decode and do_remote_prefill.
        self.cedes_held_flow = False
        self._ranks: Sequence[Greeting] = ()
        self._targets: dict[str, TransferSpec] = {}
        self._queue_s: dict[str, float] = {}  # how long each of those waited for its first step
        self._cut: set[str] = set()  # those of them that have lost their last token
        self._wanted: dict[str, _Wanted] = {}
        self._loaded_tokens: dict[str, int] = {}  # It has those of each load that ended well.
        # Transfer ids, each with the request that took it. A second load would wait in vain.
        self._taken: OrderedDict[str, str] = OrderedDict()

    def connect(self, named: Named) -> None:
        self._ranks = named.ranks
        self._describer.renew()
        self.forget_lookups()
        if self.staged_flag:
            self.staged_flag.stop_sharing()

    def add(self, request: Request) -> bool:
        try:
            self._read(request, params_of(request))
        except ValueError as error:
            log.warning(
                "request %r is computed here, and nothing is transferred: kv_transfer_params: %s",
                *(request.request_id, error),
            )
        self._log(request)
        return self.is_sent_on(request)

    def reply(self, request: Request) -> dict[str, Any]:
        """The kv_transfer_params that a request is answered with."""
        params = params_of(request)
        spec = self._targets.get(request.request_id)
        reply = self._describer.describe(self._ranks, params) if params.get("pd_describe") else {}
        if spec and spec.flow == "held":
            reply = {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                "pd_req_id": spec.req_id,
                "pd_sources": [list(x.ports.sender) for x in self._ranks if x.ports.sender],
            }
        if params.get("pd_timing") and request.request_id in self._queue_s:
            reply["pd_queue_ms"] = round(self._queue_s[request.request_id] * 1e3, 1)
        if params.get("pd_count_loaded"):
            reply["pd_loaded_tokens"] = self._loaded_tokens.get(request.request_id, 0)
        is_cut = request.request_id in self._cut
        if "ret_first_tok" in params and request.num_output_tokens and not is_cut:
            reply["first_tok"] = request.output_token_ids[0]
        return reply

    def finished(self, request: Request, orders: Orders) -> None:
        """vLLM keeps the blocks of a load that is under way until the workers report its end."""
        name = request.request_id
        self._targets.pop(name, None)
        self._queue_s.pop(name, None)
        self._cut.discard(name)
        self._loaded_tokens.pop(name, None)
        wanted = self._wanted.pop(name, None)
        if wanted is None:
            return
        if wanted.awaited is None:
            if wanted.may_be_in_pool and wanted.state is not _Knowledge.LOADING:
                orders.declines.append((prompt_of(request, wanted.end), None))
        elif wanted.state is _Knowledge.LOADING:
            orders.releases.append(wanted.awaited)
        elif self._take(name, wanted.awaited):
            if not wanted.awaited.sources:
                # Only the release of a waiting load also turns away a sender that comes later.
                orders.declines.append((prompt_of(request, wanted.end), wanted.awaited))
            orders.releases.append(wanted.awaited)

    # ---- loading

    def may_load(self, request: Request) -> bool:
        wanted = self._wanted.get(request.request_id)
        flag = self.staged_flag
        return bool(wanted and (wanted.state is not _Knowledge.UNKNOWN or (flag and flag.is_set)))

    def offer(self, request: Request, computed: int, orders: Orders) -> int | None:
        if not self.may_load(request):
            return 0
        wanted = self._wanted[request.request_id]
        if wanted.awaited is None:
            stale = wanted.end and monotonic() > wanted.answered_at + _ANSWER_LASTS_S
            if wanted.state is _Knowledge.UNKNOWN or (wanted.state is _Knowledge.KNOWN and stale):
                wanted.state = _Knowledge.ASKED
                wanted.answers = []
                end = transferred_tokens(request, self._has_state)
                orders.lookups[request.request_id] = prompt_of(request, end)
            if wanted.state is _Knowledge.ASKED:
                return None
            if self._needs_whole_prompts and wanted.end < request.num_prompt_tokens - 1:
                return 0
        elif (taker := self._taken.get(wanted.awaited.req_id)) is not None:
            # Another sample of this prompt is about to put it into the prefix cache.
            sibling = self._wanted.get(taker)
            waits = self._prefix_caching and sibling and sibling.family == wanted.family
            return None if waits else 0
        return max(wanted.end - computed, 0)

    def is_unbeatable(self, request: Request, offered: int | None) -> bool:
        """A transfer brings all of the prompt, whether we await it or another connector does."""
        wanted = self._wanted.get(request.request_id)
        if wanted and wanted.awaited:
            return offered != 0
        return self.cedes_held_flow and bool(params_of(request).get("do_remote_prefill"))

    def answered(self, name: str, answers: list[int]) -> None:
        """Some ranks have said how many tokens lie in their pools."""
        if wanted := self._wanted.get(name):
            wanted.answers += answers
            if len(wanted.answers) == len(self._ranks):
                wanted.state, wanted.end = _Knowledge.KNOWN, min(wanted.answers)
                wanted.answered_at = monotonic()

    def forget_lookups(self) -> None:
        """The pools are being emptied, so what a lookup found there is gone."""
        for wanted in self._wanted.values():
            if wanted.awaited is None and wanted.state is _Knowledge.KNOWN and not wanted.is_empty:
                wanted.state = _Knowledge.UNKNOWN
                wanted.end = 0

    def load(self, request: Request, tokens: int, blocks: Blocks, by_layer: bool) -> LoadOrder:
        wanted = self._wanted[request.request_id]
        self._take(request.request_id, wanted.awaited)
        wanted.state = _Knowledge.LOADING
        prompt = prompt_of(request, wanted.end)
        return LoadOrder(
            store=PEERS,
            source=wanted.awaited,
            prompt=prompt,
            start=wanted.end - tokens,
            blocks=blocks,
        )

    def decline(self, request: Request, orders: Orders) -> None:
        name = request.request_id
        wanted = self._wanted.pop(name, None)
        if wanted and (self._take(name, wanted.awaited) or wanted.may_be_in_pool):
            orders.declines.append((prompt_of(request, wanted.end), wanted.awaited))

    def load_ended(self, name: str, order: LoadOrder, is_whole: bool) -> None:
        if self._wanted.pop(name, None) and is_whole:
            self._loaded_tokens[name] = len(order.prompt.tokens) - order.start

    def _take(self, name: str, awaited: AwaitedTransfer | None) -> bool:
        if awaited is None or awaited.req_id in self._taken:
            return False
        self._taken[awaited.req_id] = name
        if len(self._taken) > _REMEMBERED_IDS:
            self._taken.popitem(last=False)
        return True

    # ---- saving

    def is_sent_on(self, request: Request) -> bool:
        """Of several samples of one prompt, only the first is."""
        name = request.request_id
        return name in self._targets and not CallPlace.of(request).sample

    def next_save(self, request: Request, computed: int) -> NextSave:
        spec = self._targets[request.request_id]
        total = spec.total_tokens or 0
        self._queue_s.setdefault(request.request_id, max(0.0, time() - request.arrival_time))
        return NextSave(spec, min(computed, total), total)

    def saves_again(self, request: Request) -> bool:
        """A decoder and a proxy hear of the cancel and move on. Nobody has a held id yet."""
        return self._targets[request.request_id].flow == "held"

    # ---- kv_transfer_params

    def _read(self, request: Request, params: dict[str, Any]) -> None:
        name = request.request_id
        place = CallPlace.of(request)
        tokens = transferred_tokens(request, self._has_state)
        may_look = self._prefix_caching or not place.sample
        if params.get("pd_describe"):
            return
        if self.cedes_held_flow and not params.keys() & {"disagg_spec", "pd_req_id"}:
            params = {}
        if params.get("do_remote_decode") or params.get("disagg_spec") is not None:
            if not self._sends:
                raise UsageError("they ask for a prefiller, but this engine does not send")
            if self._has_state and must_compute(request):
                tokens = 0  # its reply needs the whole prompt, and its decoder would load nothing
            if spec := read_target(params, place, tokens, self._engine_id):
                stops = self._has_state and tokens and not place.sample
                self._targets[name] = self._stop_at_state(request, spec) if stops else spec
        elif params.get("do_remote_prefill"):
            if not self._receives:
                raise UsageError("they ask for a decoder, but this engine does not receive")
            if awaited := read_awaited(params, place):
                self._wanted[name] = _Wanted(
                    awaited=awaited, family=place.family, state=_Knowledge.KNOWN, end=tokens
                )
        elif self._receives and may_look and not must_compute(request):
            state = _Knowledge.UNKNOWN if tokens else _Knowledge.KNOWN
            self._wanted[name] = _Wanted(None, place.family, state, is_empty=not tokens)

    def _stop_at_state(self, request: Request, spec: TransferSpec) -> TransferSpec:
        """End a prefill where its decoder will begin, as each further token changes the state."""
        compat.end_after_prefill(request)
        if "ret_first_tok" in params_of(request) and spec.flow == "staged":
            # LMCache's proxy adds the first token to the decoder's prompt, which begins with that.
            return replace(spec, total_tokens=request.num_prompt_tokens)
        compat.drop_last_token(request, self._vllm, self._hash_block_size)
        self._cut.add(request.request_id)
        return spec

    def _log(self, request: Request) -> None:
        """vLLM's id holds the client's X-Request-Id on most routes, and a transfer's on all."""
        name = request.request_id
        params = params_of(request)
        wanted = self._wanted.get(name)
        tokens = request.num_prompt_tokens
        if spec := self._targets.get(name):
            # Whoever knows a held request's id can take its KV.
            way = "is held for a decoder" if spec.flow == "held" else f"is sent as {spec.req_id!r}"
        elif wanted and wanted.awaited:
            is_held = wanted.awaited.sources
            way = "pulls its KV" if is_held else f"awaits {wanted.awaited.req_id!r}"
        elif "pd_request_id" in params:
            way = f"has no transfer, and is known as {params['pd_request_id']!r:.140}"
        else:
            way = "has no transfer"
        level = logging.DEBUG if params.get("pd_describe") else logging.INFO
        log.log(level, "request %r, of %d tokens, %s", name, tokens, way)
