"""What each step saves to each store, and how long the blocks stay for that."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pdtransfer.integrations.vllm import compat
from pdtransfer.integrations.vllm.orders import Blocks, Orders, RequestPrompt, SaveOrder
from pdtransfer.integrations.vllm.scheduler.pins import Pins
from pdtransfer.integrations.vllm.scheduler.prompts import prompt_of, transferred_tokens
from pdtransfer.integrations.vllm.scheduler.store import Store

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


@dataclass(eq=False, slots=True)
class _Save:
    """One request's way to one store. Each worker has a handle for it, under this number."""

    number: int
    request: Request
    store: Store
    is_stopped: bool = False  # its KV is from before a reset
    tokens: int = -1  # ordered so far, or -1 before its first step
    is_whole: bool = False  # its last step is ordered, or it is cancelled
    answers_due: int = 0  # one for each step and rank


class Saves:
    def __init__(self, cache: KVCacheConfig, pins: Pins) -> None:
        self._groups = [(compat.block_size(x), compat.window(x)) for x in cache.kv_cache_groups]
        self._pins, self._numbers, self.ranks = pins, itertools.count(), 0
        self._by_name: dict[str, list[_Save]] = {}
        self._unanswered: dict[int, _Save] = {}
        self._postponed: list[SaveOrder] = []

    def add(self, request: Request, store: Store, is_stopped: bool = False) -> None:
        save = _Save(next(self._numbers), request, store, is_stopped)
        self._by_name.setdefault(request.request_id, []).append(save)

    def is_busy(self, store: Store | None = None) -> bool:
        return any(store in (None, save.store) for save in self._unanswered.values())

    def step(self, output: SchedulerOutput, unverified: Container[str], orders: Orders) -> None:
        for name in output.preempted_req_ids or ():
            self._start_again(name, orders, stays_stopped=False)
        orders.saves += self._postponed
        self._postponed = []
        for name, scheduled in output.num_scheduled_tokens.items() if self._by_name else ():
            for save in self._by_name.get(name, ()):
                if order := self._next_order(save, scheduled, output, name in unverified):
                    # If one rank's load fails, every rank computes from its bytes. So a step
                    # that runs while it loads is saved only once all ranks have verified theirs.
                    (self._postponed if order.is_computed else orders.saves).append(order)

    def answered(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            save = self._unanswered[number]
            save.answers_due -= 1
            if not save.answers_due:
                del self._unanswered[number]
                if save.is_whole or save.store.saves_each_step_alone:
                    self._pins.release(save)

    def load_failed(self, name: str, orders: Orders) -> None:
        self._start_again(name, orders, stays_stopped=True)

    def finished(self, name: str, served: bool, orders: Orders) -> None:
        for save in self._by_name.pop(name, ()):
            if not (save.store.saves_each_step_alone or (served and save.is_whole)):
                self._cancel(save, orders)
            elif save.tokens >= 0:
                orders.closes.append(save.number)

    def stop_begun(self, store: Store) -> None:
        """Save no more there of the requests that have KV already. A transfer is left to the
        workers, which fail it, so that its decoder hears."""
        for save in itertools.chain(*self._by_name.values()):
            if save.store is store and store.saves_each_step_alone:
                save.is_stopped = save.request.num_computed_tokens > 0

    def _next_order(
        self, save: _Save, scheduled: int, output: SchedulerOutput, is_unverified: bool
    ) -> SaveOrder | None:
        request, store, name = save.request, save.store, save.request.request_id
        if save.is_whole or save.is_stopped:
            return None
        # Drafts and tokens still being sampled are scheduled too, but are not in num_tokens.
        computed = min(request.num_computed_tokens + scheduled, request.num_tokens)
        target, end, is_last = store.next_save(request, computed) or ("", -1, False)
        if end <= save.tokens:
            return None
        if save.tokens < 0:
            fresh = prompt_of(request, end)
        else:
            fresh = RequestPrompt(request.all_token_ids[save.tokens : end], None)
        blocks = output.kv_connector_block_state.get_block_ids(name)
        start = 0 if store.saves_each_step_alone else max(save.tokens, 0)
        read = self._blocks_read(blocks, start, end, transferred_tokens(request))
        self._pins.pin(save, request, read, ends_soon=store.saves_each_step_alone)
        save.tokens, save.is_whole = end, is_last
        save.answers_due += self.ranks
        self._unanswered[save.number] = save
        return SaveOrder(save.number, store.name, target, name, fresh, blocks, is_unverified)

    def _start_again(self, name: str, orders: Orders, *, stays_stopped: bool) -> None:
        """A request's KV is gone or wrong, and vLLM will compute it again."""
        for order in [each for each in self._postponed if each.name == name]:
            self._postponed.remove(order)
            self.answered([order.number] * self.ranks)
        for save in self._by_name.pop(name, ()):
            if save.is_whole and not save.answers_due:  # it has left the blocks already
                self._by_name.setdefault(name, []).append(save)
                continue
            self._cancel(save, orders)
            if save.tokens < 0 or save.store.saves_again(save.request):
                self.add(save.request, save.store, save.is_stopped and stays_stopped)

    def _cancel(self, save: _Save, orders: Orders) -> None:
        if save.tokens >= 0:
            orders.cancels.append(save.number)
            save.is_whole = True
            if save.answers_due:
                self._pins.cancelled(save)
            else:
                self._pins.release(save)

    def _blocks_read(self, blocks: Blocks, start: int, end: int, total: int) -> list[int]:
        """The blocks of tokens `start` to `end`. Of a sliding window only the last place counts."""
        read: list[int] = []
        for (size, window), ids in zip(self._groups, blocks, strict=True):
            first = max(start, total - window if window else 0)
            read += ids[first // size : -(-end // size)]
        return read
