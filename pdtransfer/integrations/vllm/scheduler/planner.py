"""Decides, for each request, which store it loads from and which it is saved to."""

from __future__ import annotations

import logging
from collections.abc import Container
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from pdtransfer.config import PDConfig
from pdtransfer.core.messages import Room
from pdtransfer.engine.orders import Blocks, Greeting, Orders, WorkerReport
from pdtransfer.engine.roles import uses_cache
from pdtransfer.engine.scheduler.identifier import Identifier, Named
from pdtransfer.integrations.vllm import compat, hooks
from pdtransfer.integrations.vllm.compat import CacheHitSource, RequestStatus
from pdtransfer.integrations.vllm.groups import for_workers, groups_of
from pdtransfer.integrations.vllm.scheduler.cache_store import CacheStore
from pdtransfer.integrations.vllm.scheduler.hand_over import HandOver
from pdtransfer.integrations.vllm.scheduler.loads import Loads
from pdtransfer.integrations.vllm.scheduler.peer_store import PeerStore
from pdtransfer.integrations.vllm.scheduler.pins import Pins
from pdtransfer.integrations.vllm.scheduler.prompts import extras_of, identify
from pdtransfer.integrations.vllm.scheduler.room import RoomGauge
from pdtransfer.integrations.vllm.scheduler.saves import Saves
from pdtransfer.integrations.vllm.scheduler.store import Store
from pdtransfer.integrations.vllm.seams import Output, Seams

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")

_UNSERVED = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)
# A pause lets the transfers that are moving end, for so long after the last computed token.
_PAUSE_GRACE_S = 1.0


class _Offer(NamedTuple):
    store: Store
    by_layer: bool


class Planner:
    def __init__(
        self, vllm: VllmConfig, kv: KVCacheConfig, config: PDConfig, manager: KVCacheManager
    ) -> None:
        self._manager = manager
        self._groups = groups_of(vllm, kv)
        drops_old_blocks = any(group.window or group.is_state for group in self._groups)
        self.pins = Pins(manager.block_pool, drops_old_blocks=drops_old_blocks)
        self._saves = Saves(
            self._groups,
            self.pins,
            blocks=manager.block_pool.num_gpu_blocks - 1,
            speculates=bool(vllm.num_speculative_tokens),
        )
        self._seams = Seams(manager)
        self.hand_over = HandOver(vllm, config, self._seams, steps_back=not drops_old_blocks)
        self._has_old_runner = compat.has_old_runner(vllm)
        self.peers = PeerStore(vllm, config, manager, self.hand_over)
        self.cache = None
        if uses_cache(config):
            self.cache = CacheStore(vllm, kv, config, manager, self._has_one)
        # Of two equal offers the first is taken.
        self._stores: dict[str, Store] = {self.peers.name: self.peers}
        self._orders = Orders()
        if self.cache:
            self._stores[self.cache.name] = self.cache
            self._orders.cache_address = self.cache.link.address
        if self.peers.staged_flag:
            self._orders.staged_flag = self.peers.staged_flag.name
        # vLLM takes or leaves the latest offer at once.
        self._offer: _Offer | None = None
        # This has the first token of each of this step's loads by layer.
        self._unverified: dict[str, int] = {}
        self._identifier = Identifier()
        self._named: Named | None = None
        self._is_awaited = False  # A request waits for the ranks to be identified.
        # This has each adapter's digest, by its name and path.
        self._adapters: dict[tuple[str, str], str | None] = {}
        self._admits_none = False  # The next step must allocate no blocks.
        self._busy_ranks = 0
        self._unfinished: dict[str, Request] = {}
        self._gauge = RoomGauge(vllm, kv, manager.block_pool)
        # The ranks were last told of this room.
        self._room: Room | None = None
        self._loads = Loads(
            manager=manager,
            seams=self._seams,
            stores=self._stores,
            peers=self.peers,
            saves=self._saves,
            gauge=self._gauge,
            hand_over=self.hand_over,
        )
        # A paused engine has computed nothing since this time.
        self._quiet_since: float | None = None
        self.is_pausing = False
        hooks.watch_engine(manager, self)
        self.held_back: Container[str] = self.hand_over.taker.with_blocks
        self.watched: Container[str] = self.hand_over.giver.owed
        if self.hand_over.is_allowed:
            self._seams.watch_steps(self)

    @property
    def is_busy(self) -> bool:
        """Tell whether an engine that has no requests must still take steps."""
        seams = self._seams
        if self._orders != Orders() or self.peers.owes_claims:
            return True
        if self._busy_ranks > 0 or not self._identifier.is_sure:
            return True
        if self._room != self._gauge.room(is_paused=seams.is_paused):
            return True
        if self.cache and (self._saves.is_busy(self.cache) or self.cache.is_busy):
            return True
        if seams.is_paused and not seams.pause_clears:
            return False  # The transfers go on in their own threads, and keep their blocks.
        return self._saves.is_busy(self.peers) or bool(self._loads.under_way)

    def add(self, request: Request) -> None:
        self._unfinished[request.request_id] = request
        if unknown := identify(request):
            log.info("request %r shares no KV, since %s", request.request_id, unknown)
        if request.lora_request:
            self._note_adapter(request)
        for store in self._stores.values():
            if store.add(request, self._orders):
                self._saves.add(request, store)
        self._gauge.add(request, is_awaited=self.peers.is_awaited(request))

    def may_load(self, request: Request) -> bool:
        return any(store.may_load(request) for store in self._stores.values())

    def offer(self, request: Request, computed: int) -> tuple[int | None, bool]:
        """Return how many tokens can be loaded, or None for "ask again", and whether vLLM must
        wait for them before it runs the request."""
        self._offer = None
        self._loads.is_offered(request)
        # vLLM's prefix cache offers blocks as soon as their load by layer is scheduled.
        is_unverified = any(computed > start for start in self._unverified.values())
        self._is_awaited = not self._identifier.is_sure
        if self._is_awaited or self._admits_none or is_unverified:
            return None, False
        if not self._saves.may_begin(request):
            return None, False
        offers: dict[Store, int] = {}
        is_known = True
        for store in self._stores.values():
            offered = store.offer(request, computed, self._orders)
            offers[store] = offered or 0
            is_known = is_known and offered is not None
            if store.is_unbeatable(request, offered):
                break
        if not is_known:
            return None, False
        store, tokens = max(offers.items(), key=lambda item: item[1])
        if not tokens:
            return 0, False
        by_layer = store.loads_by_layer(request.num_tokens - computed - tokens)
        if by_layer and self.peers.is_sent_on(request):
            by_layer = False  # KV that has left for a decoder cannot be taken back.
        self._offer = _Offer(store=store, by_layer=by_layer)
        return tokens, not by_layer

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        """vLLM has allocated a request's blocks. Any `tokens` are those of the last offer."""
        name = request.request_id
        offer = self._offer if tokens else None
        self._saves.allocated(request)
        self._loads.forget(name)
        for store in self._stores.values():
            if offer is None or store is not offer.store:
                store.decline(request, self._orders)
                continue
            order = store.load(request, tokens, blocks.get_block_ids(), offer.by_layer)
            tables = for_workers(self._groups, order.blocks, len(order.prompt.tokens))
            self._loads.begin(request, order._replace(blocks=tables), self._orders)
            if offer.by_layer:
                self._unverified[name] = order.start

    def hit_source(self, request: Request) -> CacheHitSource:
        if load := self._loads.under_way.get(request.request_id):
            _, order = load
            return self._stores[order.store].hit_source
        return self.peers.hit_source

    def step(self, output: SchedulerOutput) -> Orders:
        orders = self._orders
        self._orders = Orders()
        orders.computes = bool(output.num_scheduled_tokens)
        is_urgent = self._is_awaited or orders.computes
        orders.question = self._identifier.question(is_urgent=is_urgent)
        if self.cache:
            # Were the weights new on one rank alone, the others would save under the old name.
            self.cache.may_save = self._identifier.is_sure
        self._wind_down(orders)
        self.peers.step(orders)
        self._saves.step(output, self._unverified, orders)
        if self.cache:
            self.cache.step(is_saving=self._saves.is_busy(self.cache))
        self.pins.step(output)
        self._admits_none = False
        self._is_awaited = False
        orders.has_work = bool(self._unfinished)
        orders.room = self._measure_room(output)
        self.hand_over.taker.has_room = orders.room.free_tokens >= 0
        first_tokens = self.hand_over.taker.take_running(output.num_scheduled_tokens)
        orders.first_tokens = first_tokens if self._has_old_runner else {}
        return orders

    def update(self, output: KVConnectorOutput) -> None:
        report = output.kv_connector_worker_meta or WorkerReport()
        self._busy_ranks += report.busy
        if report.greetings:
            self._greet(report.greetings)
        for name, answers in report.found.items():
            self.peers.answered(name, answers)
        self.peers.claims.hear(report.begun)
        if report.is_token_refused:
            self.hand_over.giver.was_refused()
        ended = {*(output.finished_recving or ()), *self._unverified}
        self._loads.hear(report, ended, self._orders)
        self._unverified.clear()
        self._saves.answered(report.saved, self._orders)

    def finished(self, request: Request, blocks: Blocks) -> dict[str, Any] | None:
        """Return the kv_transfer_params of a request's reply. Its saves' pins keep its blocks."""
        self._unfinished.pop(request.request_id, None)
        self._gauge.finished(request)
        self._loads.finished(request)
        served = request.status not in _UNSERVED
        reply = self.peers.reply(request).to_dict() if served else None
        if not served:
            self.hand_over.giver.forget(request.request_id)
        for store in self._stores.values():
            store.finished(request, self._orders)
        self._saves.finished(request.request_id, served, blocks, self._orders)
        return reply or None

    def reset(self) -> bool:
        """vLLM resets its connector. That empties the cache too, unless it is only a part of a
        pause or a sleep, after which the chunks serve again if the weights are still the same."""
        self.has_reset_prefix_cache()
        if self.cache is None or self.is_pausing:
            return True
        self._saves.stop_begun(self.cache)
        return self.cache.clear(self._saves.is_busy(self.cache))

    def close(self) -> None:
        self.hand_over.close()
        if self.cache:
            self.cache.link.close()

    # ---- what seams.py sees

    def will_step(self) -> None:
        for name in self.hand_over.taker.settle(self.peers.reply_if_due):
            self._loads.go_on_without_token(name)

    def has_output(self, output: Output) -> None:
        self.hand_over.giver.hear(output)

    # ---- what hooks.py sees

    def will_reset_prefix_cache(self) -> None:
        seams = self._seams
        self._admits_none = True
        if self.is_pausing and not seams.pause_clears and self._saves.is_busy(self.peers):
            # vLLM unmaps the blocks next, with no step in which a transfer could be stopped.
            log.error("transfers still read the KV cache: first pause with clear_cache")
            return
        self._saves.will_reset(self._orders, is_paused=seams.is_paused and not self.is_pausing)
        self.pins.release_preempted()
        if seams.is_paused:
            self._loads.free_loaded()

    def has_reset_prefix_cache(self) -> None:
        """vLLM asks for this reset after any change of weights, however it was made."""
        self._orders.reset = True
        self._admits_none = True
        self.peers.forget_lookups()
        if self.cache:
            self.cache.has_reset_prefix_cache()
        self._identifier.doubt()

    def has_called_workers(self) -> None:
        self._identifier.doubt(may_go_on=True)

    def has_woken(self) -> None:
        self._identifier.doubt()

    def has_weight_version(self, version: str) -> None:
        self._identifier.take_version(version)

    # ---- private

    def _has_one(self) -> bool:
        return len(self._unfinished) == 1

    def _wind_down(self, orders: Orders) -> None:
        """Call off the transfers that a pause would have to wait for."""
        seams = self._seams
        if orders.computes or not seams.is_paused:
            self._quiet_since = None
        elif self._quiet_since is None:
            self._quiet_since = monotonic()
        elif monotonic() >= self._quiet_since + _PAUSE_GRACE_S:
            if seams.pause_clears:
                self._saves.call_off_transfers(orders)
            if seams.pause_clears or seams.pause_drains:
                self._loads.call_off_transfers(orders)

    def _measure_room(self, output: SchedulerOutput) -> Room:
        for name in output.preempted_req_ids or ():
            if request := self._unfinished.get(name):
                self._gauge.waits(request, is_awaited=False)
        for name, scheduled in output.num_scheduled_tokens.items():
            self._gauge.runs(self._unfinished[name], scheduled)
        self._room = self._gauge.room(is_paused=self._seams.is_paused)
        return self._room

    def _note_adapter(self, request: Request) -> None:
        """vLLM's prefix cache goes by an adapter's name and path, whatever the files hold now."""
        name = request.lora_request.lora_name, request.lora_request.lora_path
        extras = extras_of(request)
        digest = extras.lora_digest if extras else None
        earlier = self._adapters.setdefault(name, digest)
        if digest and digest != earlier:
            self._adapters[name] = digest
            self._evict_prefix_cache()

    def _greet(self, greetings: list[Greeting]) -> None:
        named = self._identifier.hear(greetings)
        if named is None or (self._named and named.naming == self._named.naming):
            return
        if self._named and named.naming.generations != self._named.naming.generations:
            self._evict_prefix_cache()
            for request in self._unfinished.values():
                if request.num_computed_tokens:
                    compat.keep_out_of_prefix_cache(request)
        log.info("the engine's weights are known as %s", named.naming.facts)
        self._named = named
        self._orders.naming = named.naming
        self._saves.ranks = len(named.ranks)
        self.hand_over.connect(named)
        for store in self._stores.values():
            store.connect(named)
            self._saves.stop_begun(store)

    def _evict_prefix_cache(self) -> None:
        """vLLM's hashes do not see new weights, and a stale hit would be sent on and saved."""
        self._manager.evict_blocks(set(range(self._manager.block_pool.num_gpu_blocks)))
