"""The scheduler's side of loading: which requests wait for KV, and for how much."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from enum import Enum, auto
from time import monotonic
from typing import TYPE_CHECKING

from pdtransfer.integrations.vllm.compat import must_compute
from pdtransfer.integrations.vllm.orders import Load, Orders, Origin
from pdtransfer.integrations.vllm.prompts import prompt_of, transferred_tokens

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.request import Request

_REMEMBERED_IDS = 1 << 16
# A lookup reserves nothing, so a request that has queued since then asks again.
_ANSWER_LASTS_S = 1.0


class Phase(Enum):
    UNKNOWN = auto()  # the workers must be asked what has arrived
    ASKED = auto()
    KNOWN = auto()  # `end` is on offer
    LOADING = auto()


@dataclass(slots=True)
class _Wanted:
    origin: Origin | None
    family: str
    phase: Phase
    end: int = 0
    answers: list[int] = field(default_factory=list)
    answered_at: float = 0.0


class Loads:
    """A request is forgotten when its load ends or it runs without one. So it loads only once,
    and after a failure or a preemption vLLM computes it."""

    def __init__(self, prefix_caching: bool) -> None:
        self.ranks, self._prefix_caching = 0, prefix_caching
        self._wanted: dict[str, _Wanted] = {}
        # Transfer ids, each with the request that took it. A second load would wait in vain.
        self._taken: OrderedDict[str, str] = OrderedDict()

    def add(self, request: Request, family: str, origin: Origin | None) -> None:
        tokens = transferred_tokens(request)
        if origin:
            self._wanted[request.request_id] = _Wanted(origin, family, Phase.KNOWN, tokens)
        elif tokens and not must_compute(request):
            self._wanted[request.request_id] = _Wanted(None, family, Phase.UNKNOWN)

    def __contains__(self, name: str) -> bool:
        return name in self._wanted

    def reset(self) -> None:
        """The pools are being emptied, so what a lookup found there is gone."""
        for wanted in self._wanted.values():
            if wanted.origin is None and wanted.phase is Phase.KNOWN:
                wanted.phase, wanted.end = Phase.UNKNOWN, 0

    def awaits_transfer(self, name: str) -> bool:
        return name in self._wanted and self._wanted[name].origin is not None

    def offer(self, request: Request, computed: int, orders: Orders) -> int | None:
        """How many tokens after `computed` can be loaded. None is "ask again"."""
        wanted = self._wanted.get(request.request_id)
        if wanted is None:
            return 0
        if wanted.origin is None:
            stale = wanted.end and monotonic() > wanted.answered_at + _ANSWER_LASTS_S
            if wanted.phase is Phase.UNKNOWN or (wanted.phase is Phase.KNOWN and stale):
                wanted.phase, wanted.answers = Phase.ASKED, []
                orders.lookups[request.request_id] = prompt_of(request, transferred_tokens(request))
            if wanted.phase is Phase.ASKED:
                return None
        elif (taker := self._taken.get(wanted.origin.req_id)) is not None:
            # Another sample of this prompt is about to put it into the prefix cache.
            sibling = self._wanted.get(taker)
            waits = self._prefix_caching and sibling and sibling.family == wanted.family
            return None if waits else 0
        return max(wanted.end - computed, 0)

    def allocated(
        self, request: Request, blocks: KVCacheBlocks, tokens: int, orders: Orders
    ) -> None:
        name = request.request_id
        wanted = self._wanted.get(name)
        if wanted is None:
            return
        if tokens:
            self._take(name, wanted.origin)
            wanted.phase = Phase.LOADING
            prompt, start = prompt_of(request, wanted.end), wanted.end - tokens
            orders.loads[name] = Load(prompt, wanted.origin, start, blocks.get_block_ids())
        else:
            del self._wanted[name]
            if self._take(name, wanted.origin) or (wanted.end and not wanted.origin):
                orders.declines.append((prompt_of(request, wanted.end), wanted.origin))

    def answered(self, name: str, answers: list[int]) -> None:
        if wanted := self._wanted.get(name):
            wanted.answers += answers
            if len(wanted.answers) == self.ranks:
                wanted.phase, wanted.end = Phase.KNOWN, min(wanted.answers)
                wanted.answered_at = monotonic()

    def ended(self, name: str) -> None:
        self._wanted.pop(name, None)

    def finished(self, request: Request, orders: Orders) -> None:
        """vLLM keeps the blocks of a load that is under way until the workers report its end."""
        name = request.request_id
        wanted = self._wanted.pop(name, None)
        if wanted is None:
            return
        if wanted.origin is None:
            if wanted.end and wanted.phase is not Phase.LOADING:
                orders.declines.append((prompt_of(request, wanted.end), None))
        elif wanted.phase is Phase.LOADING:
            orders.releases.append(wanted.origin)
        elif self._take(name, wanted.origin):
            if not wanted.origin.sources:
                # Only the release of a waiting load also turns away a sender that comes later.
                orders.declines.append((prompt_of(request, wanted.end), wanted.origin))
            orders.releases.append(wanted.origin)

    def _take(self, name: str, origin: Origin | None) -> bool:
        if origin is None or origin.req_id in self._taken:
            return False
        self._taken[origin.req_id] = name
        if len(self._taken) > _REMEMBERED_IDS:
            self._taken.popitem(last=False)
        return True
