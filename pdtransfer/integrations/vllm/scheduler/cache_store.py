"""The store that is the RAM and SSD cache. It runs the server itself if it is given no address."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from pdtransfer.cache.client.connection import parse_address
from pdtransfer.cache.client.index import CacheIndex, Hit
from pdtransfer.cache.format.messages import CacheStats
from pdtransfer.cache.server.server import CacheServer
from pdtransfer.config import PDConfig
from pdtransfer.errors import ConfigError, PDError
from pdtransfer.integrations.vllm.compat import CacheHitSource, must_compute
from pdtransfer.integrations.vllm.groups import groups_of
from pdtransfer.integrations.vllm.identity import migration
from pdtransfer.integrations.vllm.metrics import CacheFigures
from pdtransfer.integrations.vllm.orders import CACHE, Blocks, LoadOrder, Orders, StoredAs
from pdtransfer.integrations.vllm.scheduler.identifier import Named
from pdtransfer.integrations.vllm.scheduler.prompts import is_identified, prompt_of
from pdtransfer.integrations.vllm.scheduler.store import NextSave, Store

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")

T = TypeVar("T")

_STATS_EVERY_S = 1.0
_CLEAR_EVERY_S = 0.5
# An engine with no other request waits so long for a lookup. Else it would take an empty step,
# and sleep for 1 ms.
LOOKUP_WAIT_S = 0.003


@dataclass(slots=True)
class _Lookup:
    hit: Future[Hit]
    start: int
    places: list[StoredAs]
    renew_at: float = inf  # its pin is a lease, which begins with the answer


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
        has_one_request: Callable[[], bool],
    ) -> None:
        self._has_one_request = has_one_request
        self._migration = migration.Migration(vllm) if config.pd_cache_migrate else None
        self._owes_mention = self._migration is None  # It is of chunks that earlier releases left.
        self._open = contextlib.ExitStack()
        if config.pd_cache_address:
            host, port = parse_address(config.pd_cache_address)
        else:
            server = self._open.enter_context(contextlib.closing(CacheServer.embedded(config)))
            host = server.host
            port = server.port
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._index = self._open.enter_context(contextlib.closing(CacheIndex(config, self.address)))
        self._model = ""  # the name to save under, once the workers have greeted
        self._chunk = config.chunk_size
        self._lease_s = config.pd_lease_sec
        self._block_size = groups_of(vllm, cache)[0].block_tokens
        self.may_save = False
        self._by_layer = config.use_layerwise
        self._load_whole_if(_why_not_by_layer(vllm, cache))
        # By default vLLM runs only steps as short as a decode as whole CUDA graphs.
        has_graphs = vllm.compilation_config.cudagraph_mode.has_full_cudagraphs()
        self._graph_tokens = 1 + vllm.num_speculative_tokens if has_graphs else 0
        self._lookups: dict[str, _Lookup] = {}
        self._hits: dict[str, Hit] = {}  # those that are loading
        self._tried: dict[str, int] = {}  # at which of its preemptions
        self._renamed: dict[str, int] = {}  # These loaded so many tokens under another name.
        self._is_stale = False  # it may hold KV from before a reset, so it is not used
        self._clearing: Future[None] | None = None
        self._stats: Future[CacheStats] | None = None
        self._clear_at = self._stats_at = 0.0
        self._loaded_tokens = self._failed_loads = 0
        self._has_news = self._was_saving = False

    @property
    def is_busy(self) -> bool:
        """An idle engine takes no steps, so it stays awake until its figures are out. Between
        attempts to clear it rests: a server that is away should not keep an engine awake."""
        is_clearing = self._is_stale and monotonic() >= self._clear_at
        return is_clearing or self._has_news or self._was_saving or bool(self._stats)

    def connect(self, named: Named) -> None:
        layouts = [each.layout for each in named.ranks if each.layout]
        self._model = named.cache_name
        self._index.describe(layouts, self._model)
        if self._migration:
            self._migration.connect(self._model, named.ranks)
        self._has_news = True
        self._clear_at = 0.0
        self._chunk = layouts[0].chunk_tokens  # the workers fit it to their blocks
        self._forget_lookups()
        if any(layout.total_layers is None for layout in layouts):
            self._load_whole_if("the model has a draft's or an indexer's KV")

    def add(self, request: Request) -> bool:
        return is_identified(request)

    def finished(self, request: Request, orders: Orders) -> None:
        self._forget(request.request_id)
        self._tried.pop(request.request_id, None)
        self._renamed.pop(request.request_id, None)

    def step(self, is_saving: bool) -> None:
        """Note the end of saves, and go on with a reset that was not complete."""
        self._has_news |= self._was_saving and not is_saving
        self._was_saving = is_saving
        if self._clearing is None:
            if self._is_stale and not is_saving and monotonic() >= self._clear_at:
                self._clearing = self._clear()
        elif self._clearing.done():
            self._is_stale = _is_owed(self._clearing.exception())
            self._clearing = None
            self._clear_at = monotonic() + _CLEAR_EVERY_S

    def clear(self, is_saving: bool) -> bool:
        """Whether the chunks are gone. A save under way may yet add some, which `step` drops."""
        self._forget_lookups()
        error = self._clear().exception() if self._model else "the engine is still starting"
        if error:
            log.warning("the cache was not cleared in full: %s", error)
        self._is_stale = is_saving or _is_owed(error)
        self._has_news = True
        self._clearing = None
        self._clear_at = 0.0 if self._model else inf
        return not error

    def figures(self) -> CacheFigures | None:
        """Now and then, and after each change."""
        if self._stats is None and (self._has_news or monotonic() >= self._stats_at):
            self._stats = _asked(self._index.stats)
            self._has_news = False
        if self._stats is None or not self._stats.done():
            return None
        server = None if self._stats.exception() else self._stats.result()
        self._stats, self._stats_at = None, monotonic() + _STATS_EVERY_S
        if server and self._owes_mention:
            self._owes_mention = False
            _asked(self._index.stored_models).add_done_callback(self._mention)
        return CacheFigures(self._loaded_tokens, self._failed_loads, server)

    def close(self) -> None:
        self._open.close()

    def _clear(self) -> Future[None]:
        """Chunks under an earlier name go too, or the migration would bring them back."""
        return _asked(lambda: self._index.clear(self._migration.names if self._migration else ()))

    def _mention(self, stored: Future[dict[str, int]]) -> None:
        if stored.exception():
            self._owes_mention = True
        else:
            migration.mention_earlier_chunks(stored.result())

    # ---- loading

    def may_load(self, request: Request) -> bool:
        tried = self._tried.get(request.request_id) == request.num_preemptions
        short = request.num_tokens <= self._chunk
        if tried or short or must_compute(request) or self._is_stale:
            return False
        return is_identified(request)

    def offer(self, request: Request, computed: int, orders: Orders) -> int | None:
        name = request.request_id
        chunk = self._chunk
        end = (request.num_tokens - 1) // chunk * chunk  # the last token gives the logits
        if end <= computed or not self.may_load(request):
            return 0
        lookup = self._lookups.get(name)
        now = monotonic()
        if lookup and not lookup.hit.done():
            return None
        if lookup is None or computed // chunk < lookup.start // chunk or now > lookup.renew_at:
            self._forget(name)
            lookup = self._lookups[name] = self._look_up(request, computed, end)
            if not (self._has_one_request() and wait([lookup.hit], LOOKUP_WAIT_S).done):
                return None
        lookup.renew_at = min(lookup.renew_at, now + self._lease_s / 2)
        found = 0 if lookup.hit.exception() else lookup.hit.result().tokens
        # A miss is given as the lookup's start, which the engine may no longer hold.
        return max(found - computed, 0) if found > lookup.start else 0

    def loads_by_layer(self, tokens_left: int) -> bool:
        return self._by_layer and tokens_left > self._graph_tokens

    def load(self, request: Request, tokens: int, blocks: Blocks, by_layer: bool) -> LoadOrder:
        name = request.request_id
        lookup = self._lookups.pop(name)
        hit = self._hits[name] = lookup.hit.result()
        self._tried[name] = request.num_preemptions
        start = hit.tokens - tokens
        return LoadOrder(
            store=CACHE,
            source=next(place for place in lookup.places if place.model == hit.model),
            prompt=prompt_of(request, hit.tokens),
            start=start,
            blocks=blocks,
            by_layer_blocks=blocks[0][start // self._block_size :] if by_layer else [],
        )

    def decline(self, request: Request, orders: Orders) -> None:
        self._forget(request.request_id)

    def load_ended(self, name: str, order: LoadOrder, is_whole: bool) -> None:
        hit = self._hits.pop(name)
        self._has_news = True
        hit.release()
        self._loaded_tokens += hit.tokens - order.start if is_whole else 0
        self._failed_loads += not is_whole
        if is_whole and hit.model != self._model and name in self._tried:
            self._renamed[name] = hit.tokens

    def _look_up(self, request: Request, start: int, end: int) -> _Lookup:
        tokens, extras, _ = prompt_of(request, end)
        places = [StoredAs(self._model, extras)]
        if self._migration:
            places += self._migration.places(request, extras)
        hits = [
            _asked(functools.partial(self._index.lookup, tokens, start, place.extras, place.model))
            for place in places
        ]
        hit = migration.longest(hits) if self._migration else hits[0]
        return _Lookup(hit=hit, start=start, places=places)

    def _forget(self, name: str) -> None:
        if lookup := self._lookups.pop(name, None):
            lookup.hit.add_done_callback(lambda hit: hit.exception() or hit.result().release())

    def _forget_lookups(self) -> None:
        for name in list(self._lookups):
            self._forget(name)

    def _load_whole_if(self, reason: str | None) -> None:
        if reason and self._by_layer:
            log.info("the cache's loads are asynchronous, not layer-wise: %s", reason)
            self._by_layer = False

    # ---- saving

    def next_save(self, request: Request, computed: int) -> NextSave | None:
        """Each chunk leaves in the step that fills it."""
        end = computed - computed % self._chunk
        if not end or not self.may_save or self._is_stale:
            return None
        return NextSave(
            target=self._model,
            end=end,
            total=None,
            loaded_state_at=self._renamed.pop(request.request_id, 0),
        )

    def saves_again(self, request: Request) -> bool:
        return True


def _is_owed(error: object) -> bool:
    """Whether a clear must be tried again before the cache is used. A drive that cannot delete
    serves nothing old while its server runs, and each new try would clear the whole fleet."""
    return bool(error) and not isinstance(error, ConfigError)


def _asked(question: Callable[[], Future[T]]) -> Future[T]:
    """A client that has stopped costs the engine its cache, and no more."""
    try:
        return question()
    except PDError as error:
        future: Future[T] = Future()
        future.set_exception(error)
        return future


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
