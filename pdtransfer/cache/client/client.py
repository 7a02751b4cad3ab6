"""One rank's use of the cache: it saves whole chunks from its blocks, and loads them back."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from concurrent.futures import Future

from pdtransfer.cache.client import copies
from pdtransfer.cache.client.connection import Connection, parse_address
from pdtransfer.cache.client.copies import CacheLoad, Copies, SavedPrompt, SaveStep
from pdtransfer.cache.format.sections import prompts_for, sections_of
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

POOL_BYTES = 512 << 20  # at most, and only with a server on another host
_HOST_BATCH_BYTES = 256 << 20  # a host copy blocks the loop, which should stay responsive


class LoadFuture(Future[int]):
    """Ends with how many leading tokens are in place."""

    def __init__(self, layer_groups: int) -> None:
        super().__init__()
        self.layer_groups: list[Future[None]] = [Future() for _ in range(layer_groups)]


class CacheClient(Connection):
    def __init__(self, config: PDConfig, address: str, engine: EngineKV) -> None:
        self.engine = engine
        self.layout = engine.layout
        page_bytes = copies.page_bytes(self.layout)
        on_host = engine.device.type == "cpu"
        pages = max(2, min(config.pages(page_bytes), POOL_BYTES // page_bytes))
        loopback = names_loopback(parse_address(address)[0])
        self.mover = open_mover(
            config, engine.groups, engine.device, page_bytes, pages, loopback=loopback
        )
        super().__init__(config, address)
        self.copies = Copies(
            self.machine,
            self.layout,
            this_process(),
            pool_pages=pages,
            batch_bytes=_HOST_BATCH_BYTES if on_host else sys.maxsize,
            launches_block=on_host,
            compresses=config.pd_compression == "on"
            # A GPU's hit is bound by PCIe, and so comes sooner. A CPU's would come later.
            or (config.pd_compression == "auto" and self.mover.kernel == "cuda"),
        )
        self.loop.resources.callback(self.mover.close)
        self.loop.start(self.machine, self.mover)

    def open(self, extras: KeyExtras | None = None, model: str | None = None) -> CacheTransfer:
        """A handle for one request's saves. `model` is a name to use in place of the layout's."""
        sections = sections_of(self.layout, model)
        return CacheTransfer(self, SavedPrompt(sections, prompts_for(sections, extras)))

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
        future = LoadFuture(self.copies.layer_groups * by_layer)
        keyed = (sections, prompts_for(sections, extras))
        groups = future.layer_groups
        load = CacheLoad(*keyed, snapshot(tokens), int(start), tables, self.events(), groups)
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
        groups = client.copies.layer_groups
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
            client.run(client.copies.save(self._saved, step), step.future)
            self._step = step
            self._tokens = count
        elif done > len(step.computed):
            step.computed += [client.events()] * (done - len(step.computed))
            client.loop.wake()
        return step.future

    def cancel(self) -> None:
        """On return, work on the current stream may overwrite its blocks."""
        self._saved.is_cancelled = True
        self._client.mover.fence()
        self._client.loop.wake()
