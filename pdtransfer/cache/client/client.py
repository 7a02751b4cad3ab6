"""One rank's use of the cache: it saves whole chunks from its blocks, and loads them back."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from concurrent.futures import Future

from pdtransfer.cache.client.connection import Connection, parse_address
from pdtransfer.cache.client.loads import CacheLoad, Loads
from pdtransfer.cache.client.route import Routes
from pdtransfer.cache.client.saves import SavedPrompt, Saves, SaveStep
from pdtransfer.cache.format.sections import layer_groups_of, prompts_for, sections_of
from pdtransfer.config import PDConfig
from pdtransfer.core.actions import Event
from pdtransfer.core.base import SendFuture
from pdtransfer.errors import UsageError
from pdtransfer.model.keys import KeyExtras, Tokens
from pdtransfer.model.sharding import layer_groups_done
from pdtransfer.runtime.engine_kv import BlockIds, EngineKV, snapshot
from pdtransfer.runtime.hardware import open_mover
from pdtransfer.runtime.network.access import names_loopback
from pdtransfer.runtime.process import this_process

# A client's own pool is no larger than this. Only a server on another host needs it.
POOL_BYTES = 512 << 20
# A copy on the host blocks the loop, which should stay responsive.
_HOST_BATCH_BYTES = 256 << 20


class LoadFuture(Future[int]):
    """A Future of how many leading tokens are in place."""

    def __init__(self, layer_groups: int) -> None:
        super().__init__()
        self.layer_groups: list[Future[None]] = [Future() for _ in range(layer_groups)]


class CacheClient(Connection):
    def __init__(self, config: PDConfig, address: str, engine: EngineKV) -> None:
        self.engine = engine
        self.layout = engine.layout
        self.layer_groups = layer_groups_of(self.layout)
        # A page of our own pool holds an entry of any section.
        page_bytes = max(section.shard.page_bytes for section in sections_of(self.layout))
        pages = max(2, min(config.pages(page_bytes), POOL_BYTES // page_bytes))
        host, _ = parse_address(address)
        self.mover = open_mover(
            config=config,
            kv=engine.groups,
            device=engine.device,
            page_bytes=page_bytes,
            pages=pages,
            loopback=names_loopback(host),
        )
        super().__init__(config, address)
        on_host = engine.device.type == "cpu"
        routes = Routes(
            self.machine,
            pool_pages=pages,
            page_bytes=page_bytes,
            batch_bytes=_HOST_BATCH_BYTES if on_host else sys.maxsize,
        )
        self.saves = Saves(
            self.machine,
            routes,
            self.layout,
            process=this_process(),
            compresses=_compresses(config, self.mover.kernel),
        )
        self._loads = Loads(self.machine, routes, self.layout, launches_block=on_host)
        self.loop.resources.callback(self.mover.close)
        self.loop.start(self.machine, self.mover)

    def open(self, extras: KeyExtras | None = None, model: str | None = None) -> CacheTransfer:
        """Return a handle for one request's saves. `model` replaces the layout's name."""
        sections = sections_of(self.layout, model)
        saved = SavedPrompt(sections=sections, prompts=prompts_for(sections, extras))
        return CacheTransfer(self, saved)

    def load(
        self,
        tokens: Tokens,
        block_ids: BlockIds,
        start: int = 0,
        extras: KeyExtras | None = None,
        model: str | None = None,
        *,
        by_layer: bool = False,
    ) -> LoadFuture:
        """Load `tokens` from `start` on, or fail. They end at a whole chunk, as a Hit does.

        With `by_layer`, each of the Future's `layer_groups` ends as soon as it is verified.
        """
        tables = self.engine.tables(block_ids, start, len(tokens), None)
        sections = sections_of(self.layout, model)
        if by_layer and len(sections) > 1:
            raise UsageError("only layers of one kind load layer by layer")
        future = LoadFuture(self.layer_groups if by_layer else 0)
        load = CacheLoad(
            sections=sections,
            prompts=prompts_for(sections, extras),
            tokens=snapshot(tokens),
            start=int(start),
            tables=tables,
            after=self.events(),
            layer_groups=future.layer_groups,
        )
        self.run(self._loads.load(load), future, *future.layer_groups)
        return future

    def groups_in(self, layers: int) -> int:
        """How many layer groups lie within so many layers. Layer i is in `groups_in(i)`."""
        return layer_groups_done(layers, len(self.layout.layer_ids), self.layer_groups)

    def events(self) -> list[Event]:
        """What a kernel must wait for, to follow the calling thread's work so far."""
        self.loop.check_open()
        event = self.mover.record_event()
        return [] if event is None else [event]


class CacheTransfer:
    """The same handle as a Sender's `Transfer`, towards the cache."""

    def __init__(self, client: CacheClient, saved: SavedPrompt) -> None:
        self._client = client
        self._saved = saved
        self._tokens = 0
        self._step: SaveStep | None = None

    def extend(
        self,
        tokens: Tokens,
        block_ids: BlockIds,
        *,
        layers_done: int | None = None,
        kept_from: Sequence[int] = (),
        state_at: int = 0,
    ) -> SendFuture:
        """Save the whole chunks so far that the cache lacks, as far as it has room. The Future
        ends with how many those were. After `layers_done`, calls with no tokens must follow, up
        to the last layer.

        `kept_from` has, for each PagedKV, the first token that a sliding window still holds. A
        recurrent state is saved if `state_at`, the tokens that it stands for, ends a chunk.
        """
        client = self._client
        step = self._step
        fresh = snapshot(tokens)
        groups = client.layer_groups
        done = groups if layers_done is None else client.groups_in(layers_done)
        if step is None or len(fresh) or len(step.computed) == groups:
            size = client.layout.chunk_tokens
            count = self._tokens + len(fresh)
            tables = client.engine.tables(block_ids, 0, count // size * size, count)
            if state_at > count:
                raise UsageError(f"a state after {state_at} tokens needs them all, not {count}")
            step = SaveStep(
                tokens=fresh,
                tables=tables,
                future=SendFuture(),
                kept_from=kept_from,
                state_at=state_at,
            )
            step.computed += [client.events()] * done
            client.run(client.saves.save(self._saved, step), step.future)
            self._step = step
            self._tokens = count
        elif done > len(step.computed):
            step.computed += [client.events()] * (done - len(step.computed))
            client.loop.wake()
        return step.future

    def cancel(self) -> None:
        """Call the saves off. On return, work on the current stream may overwrite their blocks."""
        self._saved.is_cancelled = True
        self._client.mover.fence()
        self._client.loop.wake()


def _compresses(config: PDConfig, kernel: str) -> bool:
    """Whether a client compresses what it saves. Every client can load compressed chunks."""
    if config.pd_compression == "auto":
        # A GPU's hit is bound by PCIe, and so comes sooner. A CPU's would come later.
        return kernel == "cuda"
    return config.pd_compression == "on"
