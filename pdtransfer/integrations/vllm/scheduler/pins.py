"""Blocks that a worker may still be packing. vLLM cannot hand them to another request meanwhile.

Cancelling a save when its request is preempted would be too late: vLLM's V2 runner zeroes and
copies into reused blocks before it lets a connector act.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pdtransfer.integrations.vllm.compat import RequestStatus, forbid_cascade_attention

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


@dataclass(slots=True)
class _Pin:
    request: Request
    # The save waits for no decoder.
    ends_soon: bool
    is_cancelled: bool = False
    block_ids: dict[int, None] = field(default_factory=dict)


class Pins:
    def __init__(self, pool: BlockPool, *, drops_old_blocks: bool) -> None:
        """`drops_old_blocks` says that vLLM takes blocks from a request that is still running, as
        it does behind a sliding window or a recurrent state."""
        self._pool = pool
        self._drops_old_blocks = drops_old_blocks
        self._pins: dict[Hashable, _Pin] = {}
        # These pins end if their request is preempted. There are no more of them than of seats.
        self._of_running: dict[Hashable, _Pin] = {}
        # These pins are about to end, and may be all that holds their blocks.
        self._ending: set[Hashable] = set()

    @property
    def frees_soon(self) -> bool:
        """Whether blocks are about to come back, so that vLLM need not preempt for them."""
        statuses = (pin.request.status for pin in self._of_running.values())
        return bool(self._ending) or RequestStatus.PREEMPTED in statuses

    def pin(
        self, save: Hashable, request: Request, block_ids: Iterable[int], *, ends_soon: bool
    ) -> None:
        """Add to a save's blocks. One that `ends_soon` waits for no decoder."""
        pin = self._pins.setdefault(save, _Pin(request, ends_soon))
        self._of_running[save] = pin
        if ends_soon and self._drops_old_blocks:
            self._ending.add(save)
        fresh = [block for block in block_ids if block not in pin.block_ids]
        self._pool.touch([self._pool.blocks[block] for block in fresh])
        pin.block_ids.update(dict.fromkeys(fresh))

    def release(self, save: Hashable) -> None:
        self._of_running.pop(save, None)
        self._ending.discard(save)
        if pin := self._pins.pop(save, None):
            self._pool.free_blocks([self._pool.blocks[block] for block in reversed(pin.block_ids)])

    def outlives(self, save: Hashable) -> None:
        """A save goes on after its request has let go of the blocks."""
        pin = self._of_running.pop(save, None)
        if pin and pin.ends_soon:
            self._ending.add(save)

    def cancelled(self, save: Hashable) -> None:
        """A cancelled save's blocks come back as soon as the workers have heard of that."""
        if pin := self._pins.get(save):
            pin.is_cancelled = True
            self._of_running.pop(save, None)
            self._ending.add(save)

    def release_preempted(self) -> None:
        """Free blocks for a reset, which needs them all. The next step must then allocate none."""
        for save, pin in list(self._pins.items()):
            if pin.request.status == RequestStatus.PREEMPTED or pin.is_cancelled:
                self.release(save)

    def step(self, output: SchedulerOutput) -> None:
        if self._pins:
            forbid_cascade_attention(output)
