"""Carries out each step's loads and saves, on whichever store they name."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic

from pdtransfer.cache.client.client import LoadFuture
from pdtransfer.errors import Cancelled, PDError
from pdtransfer.integrations.vllm.compat import KVConnectorTransferResults
from pdtransfer.integrations.vllm.orders import PEERS, LoadOrder, Orders, SaveOrder, WorkerReport
from pdtransfer.integrations.vllm.worker.access import Access, Handle, PeerAccess
from pdtransfer.integrations.vllm.worker.tensors import KVTensors
from pdtransfer.model.sharding import layer_groups_done
from pdtransfer.stats import Stats

log = logging.getLogger("pdtransfer.vllm")

_STATS_EVERY_S = 1.0
_ACTIVE_STATS_EVERY_S = 0.1


@dataclass(slots=True)
class _OpenSave:
    handle: Handle | None = None
    has_failed: bool = False


@dataclass(slots=True)
class _Saving:
    """One order. A save has two in a step that leaves two recurrent states for the cache."""

    save: _OpenSave
    order: SaveOrder
    tokens: Sequence[int]  # that the handle has yet to be given


class Worker:
    """No request's PDError reaches vLLM, which would stop. It costs that request a recompute."""

    def __init__(self, peers: PeerAccess, tensors: KVTensors) -> None:
        self.peers = peers
        self._tensors = tensors
        self.accesses: dict[str, Access] = {PEERS: peers}
        self._saves: dict[int, _OpenSave] = {}
        self._loads: dict[str, str | None] = {}  # not yet reported, with why each must fail
        self._report = WorkerReport()
        # This step's work.
        self._saving: list[_Saving] = []
        self._loading_by_layer: list[tuple[str, LoadOrder, LoadFuture]] = []
        self._layers_loaded = self._layers_done = 0
        self._invalid_blocks: set[int] = set()
        # The stores' threads append to these, so a step with no news costs next to nothing.
        self._loaded: deque[tuple[str, LoadOrder, object]] = deque()
        self._saved: deque[int] = deque()
        self._is_busy = self._has_news = False
        self._is_active = False  # as of the last stats
        self._stats_at = 0.0

    def cancel(self, orders: Orders) -> None:
        for number in orders.cancels:
            if (save := self._saves.pop(number, None)) and save.handle:
                save.handle.cancel()
                self._has_news = True

    def reset(self, facts: Mapping[str, str] | None = None) -> None:
        self.peers.reset(facts)
        for save in self._saves.values():
            save.has_failed = True
        self._loads = dict.fromkeys(self._loads, "a reset or new weights came before its end")
        self._has_news = True

    def begin_step(self, orders: Orders) -> None:
        """Before the forward pass, so that loads run beside it."""
        if orders.reset:
            self.reset()
        self.peers.begin_step(orders)
        for name, order in orders.loads.items():
            self._load(name, order)
        self.peers.tend_pool(orders, self._report)
        self._saving = []
        self._layers_loaded = 0
        self._layers_done = 0
        for step in orders.saves:
            save = self._saves.setdefault(step.number, _OpenSave())
            saving = _Saving(save, step, step.fresh.tokens)
            if step.is_computed:
                self._extend(saving, None)
                continue
            self._saving.append(saving)
            if step.store == PEERS and save.handle is None:
                # With no layer done, the sender only asks for pages. A short prefill ends as soon
                # as it is launched, so it would leave no time for that afterwards.
                self._extend(saving, 0)
        for number in orders.closes:
            self._saves.pop(number, None)

    def await_layer(self, name: str) -> None:
        """The cache's client ends each layer group, verified or failed, within its deadlines."""
        index = self._layers_loaded
        names = self._tensors.layer_names
        if self._loading_by_layer and names[index : index + 1] == [name]:
            self._layers_loaded += 1
            for _, _, future in self._loading_by_layer:
                groups = future.layer_groups
                groups[layer_groups_done(index, len(names), len(groups))].exception()

    def layer_done(self, name: str) -> None:
        """Layers count only in order. Those that come otherwise, or never, wait for the end."""
        done = self._layers_done
        names = self._tensors.layer_names
        if not self._saving or done >= self._tensors.target_layers or name != names[done]:
            return
        self._layers_done += 1
        for saving in self._saving:
            groups = min(self.accesses[saving.order.store].layer_groups, len(names))
            before, now = (layer_groups_done(n, len(names), groups) for n in (done, done + 1))
            if before < now < groups:
                self._extend(saving, done + 1)

    def end_step(self) -> None:
        for saving in self._saving:
            self._extend(saving, None)
        self._saving = []

    def results(self, any_finished: bool) -> KVConnectorTransferResults:
        """vLLM hears only that a load has ended. Told of a failure, it would by default fail the
        request, and otherwise take no more KV for it, so the planner has it computed."""
        results = KVConnectorTransferResults()
        for name, order, future in self._loading_by_layer:
            error: object = future.exception()
            if self._layers_loaded < len(self._tensors.layer_names):
                error = error or "the model did not wait for each of its layers"
            self._loaded.append((name, order, error))
        self._loading_by_layer = []
        while self._loaded:
            name, order, error = self._loaded.popleft()
            error = self._loads.pop(name, None) or error
            if not order.by_layer_blocks:
                results.finished_recving.add(name)
            if error:
                log.warning("request %r: its load from the %s failed: %s", name, order.store, error)
                self._report.failed_loads.add(name)
                self._invalid_blocks.update(order.by_layer_blocks)
        self._has_news |= any_finished
        return results

    def invalid_blocks(self) -> set[int]:
        blocks = self._invalid_blocks
        self._invalid_blocks = set()
        return blocks

    def stats(self) -> dict[str, Stats] | None:
        """Now and then, and once more when work has ended, since an idle engine takes no steps."""
        now = monotonic()
        if not self._has_news and now < self._stats_at:
            return None
        self._has_news = False
        by_role = self.peers.stats()
        for role, stats in by_role.items():
            if not stats.is_running:
                # Peers would wait for it in vain, while the engine's /health stayed green.
                raise RuntimeError(f"pdtransfer's {role} has stopped (see above): restart vLLM")
        # Chunks that wait for a request yet to come are no reason to keep an engine awake.
        self._is_active = any(x.active_requests and not x.held_pages for x in by_role.values())
        self._stats_at = now + (_ACTIVE_STATS_EVERY_S if self._is_active else _STATS_EVERY_S)
        return by_role

    def report(self) -> WorkerReport:
        report = self._report
        self._report = WorkerReport()
        while self._saved:
            report.saved.append(self._saved.popleft())
        is_busy = self._is_active or self._has_news
        report.busy = is_busy - self._is_busy
        self._is_busy = is_busy
        return report

    def close(self) -> None:
        for store in self.accesses.values():
            store.close()

    def _load(self, name: str, order: LoadOrder) -> None:
        def ended(future: Future[int]) -> None:
            error: object = future.exception()
            if not error and future.result() < len(order.prompt.tokens):
                error = f"only {future.result()} tokens had arrived"
            self._loaded.append((name, order, error))

        self._loads[name] = None
        try:
            future = self.accesses[order.store].load(order)
        except PDError as error:
            return self._loaded.append((name, order, error))
        if order.by_layer_blocks:
            assert isinstance(future, LoadFuture)
            self._loading_by_layer.append((name, order, future))
        else:
            future.add_done_callback(ended)

    def _extend(self, saving: _Saving, layers_done: int | None) -> None:
        """Only a step's last call answers the scheduler. It speaks for the earlier ones too."""
        save = saving.save
        order = saving.order
        future = None
        store = self.accesses[order.store]
        try:
            if not save.has_failed:
                save.handle = save.handle or store.open(order)
                future = store.extend(save.handle, order, saving.tokens, layers_done)
                saving.tokens = []
        except PDError as error:
            level = logging.DEBUG if isinstance(error, Cancelled) else logging.WARNING
            log.log(level, "request %r cannot go to the %s: %s", order.name, order.store, error)
            save.has_failed = True
        if future is None and save.handle:
            save.handle.cancel()  # so that nothing reads the blocks once we have answered
        if layers_done is None and future is None:
            self._saved.append(order.number)
        elif layers_done is None and future is not None:
            future.blocks_free.add_done_callback(functools.partial(self._answer, order.number))
            future.add_done_callback(functools.partial(self._save_ended, order))

    def _answer(self, number: int, _: object) -> None:
        self._has_news = True
        self._saved.append(number)

    def _save_ended(self, order: SaveOrder, future: Future[object]) -> None:
        self._has_news, error = True, future.exception()
        # A sender logs its own failures, and the cache's client logs a server that is away.
        is_new = order.store != PEERS and not isinstance(error, Cancelled)
        if is_new and isinstance(error, PDError) and not error.retryable:
            log.warning("request %r was not saved to the %s: %s", order.name, order.store, error)
