"""The scheduler's side of loading from the cache."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from pdtransfer.cache.index import Hit
from pdtransfer.config import PDConfig
from pdtransfer.integrations.vllm.compat import RequestStatus, must_compute
from pdtransfer.integrations.vllm.offload.link import Link
from pdtransfer.integrations.vllm.orders import CacheLoad, Orders
from pdtransfer.integrations.vllm.prompts import prompt_of

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.request import Request


@dataclass(slots=True)
class _Lookup:
    hit: Future[Hit]
    start: int
    renew_at: float = inf  # its pin is a lease, which begins with the answer


class _Loading(NamedTuple):
    request: Request
    hit: Hit
    order: CacheLoad


class CacheLoads:
    """A request loads once, and once more after each preemption. So a failure is a recompute."""

    def __init__(
        self, config: PDConfig, link: Link, manager: KVCacheManager, block_size: int
    ) -> None:
        self._chunk, self._lease_s = config.chunk_size, config.pd_lease_sec
        self._link, self._manager, self._block_size = link, manager, block_size
        self._lookups: dict[str, _Lookup] = {}
        self._tried: dict[str, int] = {}  # at which of its preemptions
        self._loading: dict[str, _Loading] = {}
        self._failed: set[str] = set()
        # This step's layer-wise loads, each with its first token.
        self.unverified: dict[str, int] = {}
        self.loaded_tokens = self.failed_loads = 0

    def may_hit(self, request: Request) -> bool:
        tried = self._tried.get(request.request_id) == request.num_preemptions
        short = request.num_tokens <= self._chunk
        return not (tried or short or must_compute(request) or self._link.is_stale)

    def offer(self, request: Request, computed: int) -> int | None:
        """How many tokens after `computed` can be loaded. None is "ask again"."""
        name, chunk = request.request_id, self._chunk
        end = (request.num_tokens - 1) // chunk * chunk  # the last token gives the logits
        if end <= computed or not self.may_hit(request):
            return 0
        lookup, now = self._lookups.get(name), monotonic()
        if lookup and not lookup.hit.done():
            return None
        if lookup is None or computed // chunk < lookup.start // chunk or now > lookup.renew_at:
            hit = self._link.lookup(prompt_of(request, end), computed)
            self.forget(name)
            self._lookups[name] = _Lookup(hit, computed)
            return None
        lookup.renew_at = min(lookup.renew_at, now + self._lease_s / 2)
        found = 0 if lookup.hit.exception() else lookup.hit.result().tokens
        # A miss is given as the lookup's start, which the engine may no longer hold.
        return max(found - computed, 0) if found > lookup.start else 0

    def load(
        self, request: Request, blocks: KVCacheBlocks, tokens: int, layerwise: bool, orders: Orders
    ) -> None:
        name, ids = request.request_id, blocks.get_block_ids()
        hit = self._lookups.pop(name).hit.result()
        start = hit.tokens - tokens
        at_stake = ids[0][start // self._block_size :] if layerwise else []
        order = CacheLoad(hit.model, prompt_of(request, hit.tokens), start, ids, at_stake)
        orders.cache_loads[name], self._loading[name] = order, _Loading(request, hit, order)
        self._tried[name] = request.num_preemptions
        if layerwise:
            self.unverified[name] = start

    def is_loading(self, name: str) -> bool:
        return name in self._loading

    def update(self, ended: set[str], failed: set[str]) -> None:
        """Ranks may report a failure before the last of them has ended."""
        self._failed |= failed
        for name in (ended | self.unverified.keys()) & self._loading.keys():
            request, hit, order = self._loading.pop(name)
            hit.release()
            if name not in self._failed:
                self.loaded_tokens += hit.tokens - order.start
                continue
            self._failed.remove(name)
            self.failed_loads += 1
            if order.at_stake:
                # vLLM leaves them in its prefix cache, and counts on this request to mend them.
                self._manager.evict_blocks(set(order.at_stake))
            elif request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                # What vLLM does under the recompute policy. Told of it under the default policy,
                # it would fail the request.
                request.num_computed_tokens = 0
                self._manager.free(request)
        self.unverified.clear()

    def forget(self, name: str) -> None:
        if lookup := self._lookups.pop(name, None):
            lookup.hit.add_done_callback(_release)

    def finished(self, name: str) -> None:
        self.forget(name)
        self._tried.pop(name, None)

    def reset(self) -> None:
        for name in list(self._lookups):
            self.forget(name)


def _release(hit: Future[Hit]) -> None:
    if not hit.exception():
        hit.result().release()
