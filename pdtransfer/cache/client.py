"""One rank's use of the cache: it saves whole chunks from its blocks, and loads them back."""

from __future__ import annotations

from concurrent.futures import Future

from pdtransfer.cache import messages as wire
from pdtransfer.cache import shards
from pdtransfer.cache.connection import Connection
from pdtransfer.cache.copies import CacheLoad, Copies, SavedPrompt, SaveStep
from pdtransfer.config import PDConfig
from pdtransfer.core.actions import Event
from pdtransfer.core.base import SendFuture
from pdtransfer.model.keys import KeyExtras, Tokens
from pdtransfer.model.sharding import layer_groups_done
from pdtransfer.runtime.engine_kv import BlockIds, EngineKV, snapshot
from pdtransfer.runtime.hardware import open_mover
from pdtransfer.runtime.process import this_process

POOL_BYTES = 512 << 20  # at most, and only with a server on another host
_HOST_BATCH_BYTES = 256 << 20  # a host copy blocks the loop, which should stay responsive


class LoadFuture(Future[int]):
    """Ends with how many leading tokens are in place."""

    def __init__(self, layer_groups: int) -> None:
        super().__init__()
        self.layer_groups: list[Future[None]] = [Future() for _ in range(layer_groups)]


class CacheClient(Connection):
    def __init__(self, config: PDConfig, address: str, engine: EngineKV) -> None:
        self.engine, self.layout = engine, engine.layout
        page_bytes, on_host = shards.Shard.of(self.layout).page_bytes, engine.device.type == "cpu"
        pages = max(2, min(config.pages(page_bytes), POOL_BYTES // page_bytes))
        self.mover = open_mover(config, engine.groups, engine.device, page_bytes, pages)
        super().__init__(config, address)
        self.copies = Copies(
            self.machine,
            self.layout,
            this_process(),
            pool_pages=pages,
            batch_chunks=max(1, _HOST_BATCH_BYTES // page_bytes) if on_host else wire.MAX_KEYS,
            launches_block=on_host,
        )
        self.loop.resources.callback(self.mover.close)
        self.loop.start(self.machine, self.mover)

    def open(self, extras: KeyExtras | None = None, model: str | None = None) -> CacheTransfer:
        """A handle for one request's saves. `model` is a name to use in place of the layout's."""
        shard, space = shards.namespace(self.layout, model)
        return CacheTransfer(self, SavedPrompt(shard, space.prompt((), extras)))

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
        shard, space = shards.namespace(self.layout, model)
        future = LoadFuture(self.copies.layer_groups * by_layer)
        prompt, groups = space.prompt((), extras), future.layer_groups
        load = CacheLoad(shard, prompt, snapshot(tokens), int(start), tables, self.events(), groups)
        self.run(self.copies.load(load), future, *groups)
        return future

    def groups_in(self, layers: int) -> int:
        """How many layer groups lie within so many layers. Layer i is in `groups_in(i)`."""
        return layer_groups_done(layers, len(self.layout.layer_ids), self.copies.layer_groups)

    def events(self) -> list[Event]:
        """What a kernel must wait for, to follow the calling thread's work so far."""
        self.loop.check_open()
        event = self.mover.record_event()
        return [] if event is None else [event]


class CacheTransfer:
    """The same handle as a Sender's `Transfer`, towards the cache."""

    def __init__(self, client: CacheClient, saved: SavedPrompt) -> None:
        self._client, self._saved, self._tokens = client, saved, 0
        self._step: SaveStep | None = None

    def extend(
        self, tokens: Tokens, block_ids: BlockIds, *, layers_done: int | None = None
    ) -> SendFuture:
        """Save the whole chunks so far that the cache lacks, as far as it has room. The Future
        ends with how many those were. After `layers_done`, calls with no tokens must follow, up
        to the last layer."""
        client, step, fresh = self._client, self._step, snapshot(tokens)
        groups = client.copies.layer_groups
        done = groups if layers_done is None else client.groups_in(layers_done)
        if step is None or len(fresh) or len(step.computed) == groups:
            size, count = client.layout.chunk_tokens, self._tokens + len(fresh)
            tables = client.engine.tables(block_ids, 0, count // size * size, None)
            step = SaveStep(fresh, tables, SendFuture(), [client.events()] * done)
            client.run(client.copies.save(self._saved, step), step.future)
            self._step, self._tokens = step, count
        elif done > len(step.computed):
            step.computed += [client.events()] * (done - len(step.computed))
            client.loop.wake()
        return step.future

    def cancel(self) -> None:
        """On return, work on the current stream may overwrite its blocks."""
        self._saved.is_cancelled = True
        self._client.mover.fence()
        self._client.loop.wake()
