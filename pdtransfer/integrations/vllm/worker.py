"""The connector's side in each of vLLM's workers. It carries out Orders on a Store."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic

from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import PDError
from pdtransfer.integrations.vllm.caches import Caches
from pdtransfer.integrations.vllm.compat import KVConnectorTransferResults
from pdtransfer.integrations.vllm.loaded import Loaded
from pdtransfer.integrations.vllm.orders import Load, Orders, Prompt, Report
from pdtransfer.integrations.vllm.store import Store, Tables
from pdtransfer.model.sharding import layer_groups_done
from pdtransfer.runtime.sending import SendFuture
from pdtransfer.stats import Stats

log = logging.getLogger("pdtransfer.vllm")

_STATS_EVERY_S = 1.0
_ACTIVE_STATS_EVERY_S = 0.1


@dataclass(slots=True)
class _Saving:
    spec: TransferSpec
    prompt: Prompt
    tables: Tables
    future: SendFuture | None = None  # the latest step's
    failed: bool = False


class Worker:
    """No request's PDError reaches vLLM, which would stop. It costs that request a recompute."""

    def __init__(self, store: Store, caches: Caches, loaded: Loaded, bands: int) -> None:
        self._store, self._caches, self._as_loaded = store, caches, loaded.as_loaded
        self._bands = min(bands, len(caches.layer_names))
        self._saving: dict[str, _Saving] = {}
        self._this_step: list[_Saving] = []
        self._layers_done = 0
        self._found: dict[str, list[int]] = {}
        # The store's threads append to these, so a step with no news costs next to nothing.
        self._loaded: deque[tuple[str, bool]] = deque()
        self._packed: deque[str] = deque()
        self._busy = False
        self._changed = False
        self._active = False  # as of the last stats
        self._stats_due = 0.0

    def cancel(self, orders: Orders) -> None:
        for name in orders.cancels:
            self._store.cancel(self._saving.pop(name).spec)
            self._changed = True

    def reset(self, facts: Mapping[str, str] | None = None) -> None:
        self._store.reset(facts)
        for saving in self._saving.values():
            saving.failed = True  # or its next step could begin the transfer anew
        self._changed = True

    def begin_step(self, orders: Orders) -> None:
        """Before the forward pass, so that loads run beside it."""
        if orders.reset:
            self.reset()
        for name, load in orders.loads.items():
            self._load(name, load)
        try:
            for prompt, origin in orders.declines:
                # A load of nothing ends the hold, and tells the sender to skip every chunk.
                count = len(prompt.tokens)
                tables = self._caches.no_tables(count)
                self._store.load(self._as_loaded(prompt), origin, count, tables)
            for origin in orders.releases:
                self._store.release(origin)
        except PDError as error:
            log.warning("KV that no request needs stays until its lease ends: %s", error)
        for name, prompt in orders.lookups.items():
            self._found[name] = [self._lookup(prompt)]
        for name in orders.awaited:
            self._await(name, self._saving.pop(name).future)
        self._this_step, self._layers_done = [], 0
        for name, (spec, fresh, blocks) in orders.saves.items():
            if name not in self._saving:
                self._saving[name] = _Saving(spec, self._as_loaded(fresh._replace(tokens=[])), [])
            saving = self._saving[name]
            saving.prompt.tokens.extend(fresh.tokens)
            saving.tables = self._caches.tables(blocks)
            self._this_step.append(saving)

    def layer_done(self, name: str) -> None:
        """Layers count only in order. Those that come otherwise, or never, wait for the end."""
        done, names, bands = self._layers_done, self._caches.layer_names, self._bands
        if not self._this_step or done >= self._caches.target_layers or name != names[done]:
            return
        self._layers_done += 1
        if (
            layer_groups_done(done, len(names), bands)
            < layer_groups_done(done + 1, len(names), bands)
            < bands
        ):
            self._save(done + 1)

    def end_step(self) -> None:
        self._save(None)
        self._this_step = []

    def results(self, any_finished: bool) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        while self._loaded:
            name, whole = self._loaded.popleft()
            results.finished_recving.add(name)
            if not whole:
                results.failed_recving.add(name)
        while self._packed:
            results.finished_sending.add(self._packed.popleft())
        self._changed |= any_finished or bool(results.finished_sending)
        return results

    def stats(self) -> dict[str, Stats] | None:
        """Now and then, and once more when work has ended, since an idle engine takes no steps."""
        now = monotonic()
        if not self._changed and now < self._stats_due:
            return None
        self._changed = False
        by_role = self._store.stats()
        for role, stats in by_role.items():
            if not stats.is_running:
                # Peers would wait for it in vain, while the engine's /health stayed green.
                raise RuntimeError(f"pdtransfer's {role} has stopped (see above): restart vLLM")
        # Chunks that wait for a request yet to come are no reason to keep an engine awake.
        self._active = any(x.active_requests and not x.held_pages for x in by_role.values())
        self._stats_due = now + (_ACTIVE_STATS_EVERY_S if self._active else _STATS_EVERY_S)
        return by_role

    def report(self) -> Report:
        busy = self._active or self._changed
        report = Report(self._found, busy - self._busy)
        self._found, self._busy = {}, busy
        return report

    def close(self) -> None:
        self._store.close()

    def _lookup(self, prompt: Prompt) -> int:
        try:
            return self._store.lookup(self._as_loaded(prompt))
        except PDError as error:
            log.warning("a lookup failed: %s", error)
            return 0

    def _load(self, name: str, load: Load) -> None:
        def ended(future: Future[int]) -> None:
            whole = not future.exception() and future.result() == len(load.prompt.tokens)
            if not whole and not future.exception():
                log.warning("request %r: only %d tokens had arrived", name, future.result())
            self._loaded.append((name, whole))

        try:
            prompt, tables = self._as_loaded(load.prompt), self._caches.tables(load.blocks)
            self._store.load(prompt, load.origin, load.start, tables).add_done_callback(ended)
        except PDError as error:
            log.warning("request %r cannot be loaded: %s", name, error)
            self._loaded.append((name, False))

    def _save(self, layers_done: int | None) -> None:
        for saving in self._this_step:
            if saving.failed:
                continue
            try:
                saving.future = self._store.save(
                    saving.prompt, saving.spec, saving.tables, layers_done
                )
            except PDError as error:
                log.warning("transfer %r cannot be sent: %s", saving.spec.req_id, error)
                self._store.cancel(saving.spec)
                saving.future, saving.failed = None, True

    def _await(self, name: str, future: SendFuture | None) -> None:
        if future is None:
            return self._packed.append(name)
        future.blocks_free.add_done_callback(lambda _: self._packed.append(name))
        future.add_done_callback(self._note_change)

    def _note_change(self, _: object) -> None:
        self._changed = True
