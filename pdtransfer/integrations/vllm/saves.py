"""The scheduler's side of saving: what each prefill step sends, and how long its blocks stay."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from pdtransfer.core.spec import TransferSpec
from pdtransfer.integrations.vllm import compat
from pdtransfer.integrations.vllm.orders import Blocks, Orders, Prompt, Save
from pdtransfer.integrations.vllm.pins import Pins
from pdtransfer.integrations.vllm.prompts import prompt_of, transferred_tokens

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


class Phase(Enum):
    QUEUED = auto()  # the workers know nothing of it
    SENDING = auto()
    ORDERED = auto()  # the workers have its last step
    AWAITED = auto()  # it has finished, and its blocks stay until they are packed


@dataclass(eq=False, slots=True)
class _Saving:
    request: Request
    spec: TransferSpec
    phase: Phase = Phase.QUEUED
    tokens: int = 0


class Saves:
    def __init__(self, cache: KVCacheConfig, pins: Pins) -> None:
        self._groups = [(compat.block_size(x), compat.window(x)) for x in cache.kv_cache_groups]
        self._pins = pins
        self._saving: dict[str, _Saving] = {}

    def add(self, request: Request, spec: TransferSpec) -> None:
        self._saving[request.request_id] = _Saving(request, spec)

    def __contains__(self, name: str) -> bool:
        return name in self._saving

    def step(self, output: SchedulerOutput, orders: Orders) -> None:
        if not self._saving:
            return
        for name in output.preempted_req_ids or ():
            # A decoder and a proxy hear of the cancel and move on. Nobody has a held id yet.
            if (saving := self._cancel(name, orders)) and saving.spec.flow == "held":
                self.add(saving.request, saving.spec)
        for name, scheduled in output.num_scheduled_tokens.items():
            saving = self._saving.get(name)
            if saving is None or saving.phase is Phase.ORDERED:
                continue
            request, total = saving.request, transferred_tokens(saving.request)
            end = min(request.num_computed_tokens + scheduled, total)
            if saving.phase is Phase.QUEUED:
                fresh = prompt_of(request, end)
            else:
                fresh = Prompt(request.all_token_ids[saving.tokens : end], None)
            blocks = output.kv_connector_block_state.get_block_ids(name)
            orders.saves[name] = Save(saving.spec, fresh, blocks)
            sent = self._sent_blocks(blocks, saving.tokens, end, total)
            self._pins.pin(saving, request, sent, is_brief=False)
            saving.tokens, saving.phase = end, Phase.ORDERED if end == total else Phase.SENDING

    def finished(self, name: str, served: bool, orders: Orders) -> bool:
        """Whether vLLM must keep the request's blocks until the workers report it."""
        saving = self._saving.get(name)
        if served and saving and saving.phase is Phase.ORDERED:
            saving.phase = Phase.AWAITED
            orders.awaited.append(name)
            return True
        self._cancel(name, orders)
        return False

    def packed(self, name: str) -> None:
        if saving := self._saving.pop(name, None):
            self._pins.release(saving)

    def _cancel(self, name: str, orders: Orders) -> _Saving | None:
        saving = self._saving.pop(name, None)
        if saving and saving.phase is not Phase.QUEUED:
            orders.cancels.append(name)
            self._pins.release_after_step(saving)
        return saving

    def _sent_blocks(self, blocks: Blocks, start: int, end: int, total: int) -> list[int]:
        """The blocks of tokens `start` to `end`. Of a sliding window, only its last place counts:
        vLLM frees what the window leaves behind, even while it keeps a finished request."""
        sent: list[int] = []
        for (size, window), ids in zip(self._groups, blocks, strict=True):
            first = max(start, total - window if window else 0)
            sent += ids[first // size : -(-end // size)]
        return sent
