"""The store that is the RAM and SSD cache."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from pdtransfer.cache.client.index import Hit
from pdtransfer.config import PDConfig
from pdtransfer.engine.orders import CACHE, Blocks, LoadOrder, Orders, StoredAs
from pdtransfer.engine.scheduler.cache_link import CacheFigures, CacheLink
from pdtransfer.engine.scheduler.identifier import Named
from pdtransfer.engine.scheduler.lookups import Lookups
from pdtransfer.integrations.vllm.compat import CacheHitSource, must_compute, token_ids
from pdtransfer.integrations.vllm.groups import groups_of
from pdtransfer.integrations.vllm.identity import migration
from pdtransfer.integrations.vllm.kv_events import announcer_for
from pdtransfer.integrations.vllm.scheduler.prompts import extras_of, is_identified, prompt_of
from pdtransfer.integrations.vllm.scheduler.store import LoadEnd, NextSave, Store

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")


class CacheStore(Store):
    """A request loads once, and once more after each preemption. So a failure is a recompute.

    A save names all chunks so far, and the server skips those that it has. So what a restart or
    an eviction took is made good.
    """

    name = CACHE
    hit_source = CacheHitSource.HOST
    saves_each_step_alone = True

    def __init__(
        self,
        vllm: VllmConfig,
        cache: KVCacheConfig,
        config: PDConfig,
        manager: KVCacheManager,
        has_one_request: Callable[[], bool],
    ) -> None:
        self._has_one_request = has_one_request
        self._migration = migration.Migration(vllm) if config.pd_cache_migrate else None
        # Without the migration, the log says once that earlier releases have left chunks.
        self._owes_mention = self._migration is None
        self.link = CacheLink(config)
        self.may_save = False
        self._chunk_tokens = config.chunk_size
        groups = groups_of(vllm, cache)
        self.announcer = announcer_for(manager, self.link, groups)
        self._block_tokens = groups[0].block_tokens
        # vLLM soon needs the blocks behind a window or a state again.
        drops_old_blocks = any(group.window or group.is_state for group in groups)
        self.saves_may_wait = not (drops_old_blocks or config.use_layerwise)
        self._by_layer = config.use_layerwise
        self._load_whole_if(_why_not_by_layer(vllm, cache))
        # By default vLLM runs only steps as short as a decode as whole CUDA graphs.
        has_graphs = vllm.compilation_config.cudagraph_mode.has_full_cudagraphs()
        self._graph_tokens = 1 + vllm.num_speculative_tokens if has_graphs else 0
        self._lookups = Lookups(config.pd_lease_sec)
        self._loading: dict[str, Hit] = {}
        # This has each request's count of preemptions at its last load.
        self._loaded_at: dict[str, int] = {}
        # These requests have loaded so many tokens under an earlier release's name.
        self._renamed: dict[str, int] = {}

    def connect(self, named: Named) -> None:
        layouts = [each.layout for each in named.ranks if each.layout]
        earlier_names = []
        if self._migration:
            self._migration.connect(named.cache_name, named.ranks)
            earlier_names = self._migration.names
        if self.announcer and named.cache_name != self.link.model:
            self.announcer.whereabouts.drop_all()
        self.link.connect(layouts, named.cache_name, earlier_names)
        self._chunk_tokens = layouts[0].chunk_tokens  # The workers have fitted it to their blocks.
        self._lookups.forget_all()
        if any(layout.total_layers is None for layout in layouts):
            self._load_whole_if("the model has a draft's or an indexer's KV")

    def add(self, request: Request, orders: Orders) -> bool:
        return is_identified(request)

    def finished(self, request: Request, orders: Orders) -> None:
        self._lookups.forget(request.request_id)
        self._loaded_at.pop(request.request_id, None)
        self._renamed.pop(request.request_id, None)
        if self.announcer and is_identified(request):
            self.announcer.follow(request, extras_of(request), self._chunk_tokens)

    @property
    def is_busy(self) -> bool:
        """Tell whether an idle engine must take steps for its figures and its events to go out."""
        return self.link.is_busy or bool(self.announcer and self.announcer.whereabouts.is_busy)

    def step(self, *, is_saving: bool) -> None:
        self.link.step(is_saving)
        if self.announcer and is_saving:
            self.announcer.whereabouts.doubt()

    def has_reset_prefix_cache(self) -> None:
        """vLLM tells routers that all blocks are gone, whichever tier has them."""
        if self.announcer:
            self.announcer.whereabouts.begin_anew()

    def clear(self, is_saving: bool) -> bool:
        """Return whether the chunks are gone."""
        self._lookups.forget_all()
        return self.link.clear(is_saving)

    def figures(self) -> CacheFigures | None:
        figures = self.link.figures()
        if figures and figures.server and self._owes_mention:
            self._owes_mention = False
            self.link.stored_models().add_done_callback(self._mention)
        return figures

    def _mention(self, stored: Future[dict[str, int]]) -> None:
        if stored.exception():
            self._owes_mention = True
        else:
            migration.mention_earlier_chunks(stored.result())

    # ---- loading

    def may_load(self, request: Request) -> bool:
        has_loaded = self._loaded_at.get(request.request_id) == request.num_preemptions
        is_short = request.num_tokens <= self._chunk_tokens
        if has_loaded or is_short or must_compute(request) or self.link.is_stale:
            return False
        return is_identified(request)

    def offer(self, request: Request, computed: int, orders: Orders) -> int | None:
        # The last token is computed in any case, since it gives the logits.
        end = (request.num_tokens - 1) // self._chunk_tokens * self._chunk_tokens
        if end <= computed or not self.may_load(request):
            return 0
        return self._lookups.offer(
            request.request_id,
            computed,
            chunk_tokens=self._chunk_tokens,
            ask=lambda: self._look_up(request, computed, end),
            may_wait=self._has_one_request(),
        )

    def loads_by_layer(self, tokens_left: int) -> bool:
        return self._by_layer and tokens_left > self._graph_tokens

    def load(self, request: Request, tokens: int, blocks: Blocks, by_layer: bool) -> LoadOrder:
        hit = self._lookups.take(request.request_id)
        self._loading[request.request_id] = hit
        self._loaded_at[request.request_id] = request.num_preemptions
        start = hit.tokens - tokens
        return LoadOrder(
            store=CACHE,
            source=next(place for place in self._places(request) if place.model == hit.model),
            prompt=prompt_of(request, hit.tokens),
            start=start,
            blocks=blocks,
            by_layer_blocks=blocks[0][start // self._block_tokens :] if by_layer else [],
        )

    def decline(self, request: Request, orders: Orders) -> None:
        self._lookups.forget(request.request_id)

    def load_ended(self, request_id: str, order: LoadOrder, end: LoadEnd, orders: Orders) -> None:
        is_whole = end is LoadEnd.WHOLE
        hit = self._loading.pop(request_id)
        hit.release()
        self.link.count_load(hit.tokens - order.start, is_whole=is_whole)
        if is_whole and hit.model != self.link.model and request_id in self._loaded_at:
            self._renamed[request_id] = hit.tokens

    def _places(self, request: Request) -> list[StoredAs]:
        extras = extras_of(request)
        places = [StoredAs(model=self.link.model, extras=extras)]
        if self._migration:
            places += self._migration.places(request, extras)
        return places

    def _look_up(self, request: Request, start: int, end: int) -> Future[Hit]:
        tokens = token_ids(request, end)
        hits = [self.link.look_up(tokens, start, place) for place in self._places(request)]
        return migration.longest(hits) if self._migration else hits[0]

    def _load_whole_if(self, reason: str | None) -> None:
        if reason and self._by_layer:
            log.info("the cache's loads are asynchronous, not layer-wise: %s", reason)
            self._by_layer = False

    # ---- saving

    def next_save(self, request: Request, computed: int) -> NextSave | None:
        """Each chunk is ordered in the step that fills it."""
        end = computed - computed % self._chunk_tokens
        if not end or not self.may_save or self.link.is_stale:
            return None
        return NextSave(
            target=self.link.model,
            end=end,
            total=None,
            loaded_state_at=self._renamed.pop(request.request_id, 0),
        )


def _why_not_by_layer(vllm: VllmConfig, cache: KVCacheConfig) -> str | None:
    # In the first three cases vLLM cannot take back a step that ran on a failed load.
    if vllm.kv_transfer_config.kv_load_failure_policy != "recompute":
        return "kv_load_failure_policy is not 'recompute'"
    if vllm.max_concurrent_batches > 1:
        return "steps overlap, under asynchronous scheduling or pipeline stages"
    first, *others = groups_of(vllm, cache)
    if others or first.window or first.is_state:
        return "the model has sliding windows, recurrent states or several KV cache groups"
    if vllm.compilation_config.cudagraph_mode.mixed_mode().has_full_cudagraphs():
        return "prefills run as whole CUDA graphs, which call no layer's hook"
    return None
