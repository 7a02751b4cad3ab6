"""The loads that are under way, and what becomes of a request's blocks when its load ends."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pdtransfer.engine.orders import PEERS, LoadOrder, Orders, WorkerReport
from pdtransfer.integrations.vllm.compat import RequestStatus
from pdtransfer.integrations.vllm.scheduler.hand_over import HandOver
from pdtransfer.integrations.vllm.scheduler.peer_store import PeerStore
from pdtransfer.integrations.vllm.scheduler.room import RoomGauge
from pdtransfer.integrations.vllm.scheduler.saves import Saves
from pdtransfer.integrations.vllm.scheduler.store import LoadEnd, Store
from pdtransfer.integrations.vllm.seams import Seams, wake

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request


class Loads:
    def __init__(
        self,
        *,
        manager: KVCacheManager,
        seams: Seams,
        stores: dict[str, Store],
        peers: PeerStore,
        saves: Saves,
        gauge: RoomGauge,
        hand_over: HandOver,
    ) -> None:
        self._manager = manager
        self._seams = seams
        self._stores = stores
        self._peers = peers
        self._saves = saves
        self._gauge = gauge
        self._hand_over = hand_over
        # The keys are the requests' ids.
        self.under_way: dict[str, tuple[Request, LoadOrder]] = {}
        # These loads have ended badly on one rank, while others may still be loading.
        self._failed: set[str] = set()
        self._preempted: set[str] = set()
        # These requests have their KV, and have not run yet.
        self._loaded: dict[str, Request] = {}
        # These requests have given their blocks back, and vLLM still reserves some for them.
        self._reserved: set[str] = set()

    def begin(self, request: Request, order: LoadOrder, orders: Orders) -> None:
        orders.loads[request.request_id] = order
        self.under_way[request.request_id] = request, order
        self._gauge.loads(request, len(order.prompt.tokens))

    def hear(self, report: WorkerReport, ended: set[str], orders: Orders) -> None:
        """Take the ranks' news. All of them have ended the loads in `ended`."""
        self._failed |= report.failed_loads
        self._preempted |= report.preempted_loads
        for name in ended:
            if name in self.under_way:
                self._end(name, orders)

    def is_offered(self, request: Request) -> None:
        """vLLM has a request among those without blocks, and asks about it."""
        if request.request_id in self._reserved:
            self._reserved.remove(request.request_id)
            self._seams.unreserve(request)

    def forget(self, name: str) -> None:
        """A request runs, or has finished."""
        self._loaded.pop(name, None)
        self._reserved.discard(name)

    def finished(self, request: Request) -> None:
        if request.request_id in self._loaded:
            self._keep_if_served(request)
        self.forget(request.request_id)

    def go_on_without_token(self, name: str) -> None:
        """A request that has the KV of all its tokens must compute the last one again.

        vLLM then steps back by one. But a state cannot, and a window may lack a block for that.
        """
        request = self._loaded.get(name)
        has_all = request is not None and request.num_computed_tokens == request.num_tokens
        if has_all and not self._hand_over.steps_back:
            self._free(self._loaded.pop(name))

    def call_off_transfers(self, orders: Orders) -> None:
        """Have each load from a peer end now. Its request is computed."""
        for name, (_, order) in self.under_way.items():
            if order.store == PEERS:
                self._peers.give_up(name, orders)

    def free_loaded(self) -> None:
        """A reset needs all blocks, but vLLM takes back only those of running requests."""
        for request in self._loaded.values():
            self._free(request)
        self._loaded.clear()

    def _end(self, name: str, orders: Orders) -> None:
        request, order = self.under_way.pop(name)
        end = self._how_it_ended(name, orders)
        self._stores[order.store].load_ended(name, order, end, orders)
        is_parked = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        if end is LoadEnd.WHOLE:
            if is_parked:
                self._loaded[name] = request
                if name not in self._hand_over.taker.with_blocks:
                    self.go_on_without_token(name)
                wake()
            else:
                self._keep_if_served(request)
            return
        self._saves.load_failed(name, orders)
        if order.by_layer_blocks:
            # vLLM leaves them in its prefix cache, and counts on this request to mend them.
            self._manager.evict_blocks(set(order.by_layer_blocks))
        elif is_parked:
            self._free(request)

    def _keep_if_served(self, request: Request) -> None:
        """A request that ends at its prefiller's token never runs, so vLLM would drop its KV."""
        if request.is_finished() and request.num_output_tokens == 1:
            self._manager.cache_blocks(request, request.num_computed_tokens)

    def _how_it_ended(self, name: str, orders: Orders) -> LoadEnd:
        has_failed = name in self._failed
        is_preempted = name in self._preempted
        self._failed.discard(name)
        self._preempted.discard(name)
        if not is_preempted:
            return LoadEnd.FAILED if has_failed else LoadEnd.WHOLE
        if has_failed or not self._seams.can_unreserve:
            self._peers.give_up(name, orders)
            return LoadEnd.FAILED
        return LoadEnd.PREEMPTED

    def _free(self, request: Request) -> None:
        """vLLM would do this under the recompute policy, but has no hook to do so for one load."""
        request.num_computed_tokens = 0
        self._manager.free(request)
        self._gauge.waits(request, is_awaited=self._peers.is_awaited(request))
        if self._seams.can_unreserve:
            self._reserved.add(request.request_id)
