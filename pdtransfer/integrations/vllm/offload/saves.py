"""The scheduler's side of saving to the cache: each chunk leaves in the step that fills it."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pdtransfer.integrations.vllm.orders import CacheSave, Orders
from pdtransfer.integrations.vllm.pins import Pins
from pdtransfer.integrations.vllm.prompts import prompt_of

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


@dataclass(eq=False, slots=True)
class _Saving:
    request: Request
    end: int = 0
    predates_reset: bool = False
    answers_due: int = 0  # one for each save and rank


class CacheSaves:
    """A save names all chunks so far, and the server skips those that it has. So what a restart
    or an eviction took is made good."""

    def __init__(self, chunk_size: int, pins: Pins) -> None:
        self._chunk, self._pins = chunk_size, pins
        self.ranks, self.model = 0, ""
        self._requests: dict[str, _Saving] = {}
        self._numbers = itertools.count()
        self._open: dict[int, tuple[_Saving, int]] = {}  # with the ranks yet to answer
        self._postponed: dict[str, CacheSave] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def add(self, request: Request) -> None:
        self._requests[request.request_id] = _Saving(request)

    def step(
        self, output: SchedulerOutput, unverified: Container[str], paused: bool, orders: Orders
    ) -> None:
        for name in output.preempted_req_ids or ():
            if saving := self._requests.get(name):
                self._drop_postponed(name)
                if saving.answers_due:
                    orders.cache_cancels.append(name)
                self.add(saving.request)
        orders.cache_saves += self._postponed.values()
        self._postponed.clear()
        for name, scheduled in () if paused else output.num_scheduled_tokens.items():
            saving = self._requests[name]
            request = saving.request
            # Drafts and tokens still being sampled are scheduled too, but are not in num_tokens.
            known = min(request.num_computed_tokens + scheduled, request.num_tokens)
            end = known - known % self._chunk
            if end <= saving.end or saving.predates_reset:
                continue
            saving.end, blocks = end, output.kv_connector_block_state.get_block_ids(name)
            number, later = next(self._numbers), name in unverified
            save = CacheSave(number, name, self.model, prompt_of(request, end), blocks, later)
            self._pins.pin(saving, request, itertools.chain(*blocks), is_brief=True)
            self._open[number] = saving, self.ranks
            saving.answers_due += self.ranks
            if later:
                # If one rank's load fails, every rank computes from its bytes.
                self._postponed[name] = save
            else:
                orders.cache_saves.append(save)

    def update(self, saved: Iterable[int], failed_loads: Iterable[str]) -> None:
        for number in saved:
            self._answered(number, 1)
        for name in failed_loads:
            self._drop_postponed(name)
            if saving := self._requests.get(name):
                saving.end = 0

    def finished(self, name: str) -> None:
        """Pins keep its blocks. vLLM's delayed free is left to transfers, which may be another
        connector's."""
        self._requests.pop(name, None)

    def reset(self) -> None:
        for saving in self._requests.values():
            saving.predates_reset = saving.request.num_computed_tokens > 0

    def _drop_postponed(self, name: str) -> None:
        if save := self._postponed.pop(name, None):
            self._answered(save.number, self.ranks)

    def _answered(self, number: int, ranks: int) -> None:
        saving, left = self._open.pop(number)
        if left > ranks:
            self._open[number] = saving, left - ranks
        saving.answers_due -= ranks
        if not saving.answers_due:
            self._pins.release(saving)
