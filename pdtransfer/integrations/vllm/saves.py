"""The scheduler's side of saving: what each prefill step sends, and how long its blocks stay."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from pdtransfer.integrations.vllm.orders import Blocks, Orders, Prompt, Save
from pdtransfer.integrations.vllm.prompts import extras_of, transferred_tokens
from pdtransfer.integrations.vllm.support import window_of
from pdtransfer.spec import TransferSpec

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


class Phase(Enum):
    QUEUED = auto()  # the workers know nothing of it
    SENDING = auto()
    ORDERED = auto()  # the workers have its last step
    AWAITED = auto()  # it has finished, and its blocks stay until they are packed


@dataclass(slots=True)
class _Saving:
    request: Request
    spec: TransferSpec
    phase: Phase = Phase.QUEUED
    tokens: int = 0
    pinned: list[KVCacheBlock] = field(default_factory=list)


class Saves:
    def __init__(self, cache: KVCacheConfig, pool: BlockPool) -> None:
        self._specs = [group.kv_cache_spec for group in cache.kv_cache_groups]
        self._pool = pool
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
            extras = extras_of(request) if saving.phase is Phase.QUEUED else None
            fresh = Prompt(request.all_token_ids[saving.tokens : end], extras)
            blocks = output.kv_connector_block_state.get_block_ids(name)
            orders.saves[name] = Save(saving.spec, fresh, blocks)
            saving.tokens, saving.phase = end, Phase.SENDING
            if end == total:
                saving.phase, saving.pinned = Phase.ORDERED, self._pin_windows(blocks, total)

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
            self._pool.free_blocks(reversed(saving.pinned))

    def _cancel(self, name: str, orders: Orders) -> _Saving | None:
        """The blocks are free at once: a worker cancels before it runs the next step."""
        saving = self._saving.get(name)
        if saving and saving.phase is not Phase.QUEUED:
            orders.cancels.append(name)
        self.packed(name)
        return saving

    def _pin_windows(self, blocks: Blocks, total: int) -> list[KVCacheBlock]:
        """From here on a window slides past what is sent, and vLLM frees what it leaves behind,
        even while it keeps the rest of a finished request."""
        pinned: list[KVCacheBlock] = []
        for spec, ids in zip(self._specs, blocks, strict=True):
            if window := window_of(spec):
                first, end = max(total - window, 0) // spec.block_size, -(-total // spec.block_size)
                pinned += (self._pool.blocks[block] for block in ids[first:end])
        self._pool.touch(pinned)
        return pinned
