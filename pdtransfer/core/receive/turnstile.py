"""One order of admission for all of a receiver's ranks.

Ranks never talk to each other. If each admitted staged requests as they came, rank 0 could fill
up with A and rank 1 with B, and neither would ever be whole. So every sender rank first waits its
turn at rank 0, which lets through only what fits the smallest pool.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pdtransfer.core.actions import Caller, Reply
from pdtransfer.core.limits import Limits, stageable
from pdtransfer.core.messages import Fault, TurnRequest, TurnResponse
from pdtransfer.errors import PDError, PoolFull, TooLarge

# A member of a turn is a sender rank's boot id and its transfer's number.
Member = tuple[str, int]


@dataclass(eq=False, slots=True)
class _Turn:
    chunks: int
    pool_pages: int
    entered_at: float
    # The turn may wait so long with no room in sight.
    patience_s: float
    members: dict[Member, Caller] = field(default_factory=dict)
    # The turn has been let through.
    through: bool = False
    # Its request has reached this rank, and ends the turn when it ends.
    arrived: bool = False


def too_large(chunks: int, pages: int) -> TooLarge:
    return TooLarge(
        f"the request needs {chunks} pages and the receiver's pool has {pages}: "
        "raise the receiver's pd_buffer_size, or use the streamed flow"
    )


class Turnstile:
    def __init__(self, out: list[Any], limits: Limits) -> None:
        self._out = out
        self._limits = limits
        # If so, staged requests leave a part of each pool free, as `Admission` has them do.
        self.leaves_room = False
        # The key is a request's id and its sender's engine_id.
        self.turns: dict[tuple[str, str], _Turn] = {}
        self._waiting: OrderedDict[_Turn, None] = OrderedDict()
        # So many pages are promised to the turns that are through.
        self._taken = 0

    def enter(self, caller: Caller, message: TurnRequest, now: float) -> None:
        name = message.req_id, message.origin
        turn = self.turns.get(name)
        if turn is None:
            if error := self._refusal(message):
                self._out.append(Reply(caller, TurnResponse(message.transfer, Fault.of(error))))
                return
            turn = _Turn(
                chunks=message.total_chunks,
                pool_pages=message.pool_pages,
                entered_at=now,
                patience_s=self._limits.allocation_wait_s(message.timeout_s),
            )
            self.turns[name] = turn
            self._waiting[turn] = None
        turn.members[message.sender, message.transfer] = caller
        if turn.through:
            self._out.append(Reply(caller, TurnResponse(message.transfer)))
        self._admit()

    def arrive(self, req_id: str, origin: str) -> None:
        turn = self.turns.get((req_id, origin))
        if turn and turn.through:
            turn.arrived = True

    def leave(self, req_id: str, origin: str) -> None:
        turn = self.turns.get((req_id, origin))
        if turn and turn.arrived:
            self._drop((req_id, origin))
            self._admit()

    def waiting_transfers(self, sender: str) -> list[int]:
        members = (member for turn in self._waiting for member in turn.members)
        return [transfer for boot, transfer in members if boot == sender]

    def sweep(self, now: float, room_at: float, is_live: Callable[[str, int], bool]) -> None:
        """Refuse what has waited too long since pages were last in sight, at `room_at`. Drop what
        its senders have abandoned."""
        for name, turn in list(self.turns.items()):
            deadline = self._limits.renewed(turn.entered_at, room_at, turn.patience_s)
            if not turn.through and now >= deadline:
                error = PoolFull(
                    f"no turn came for {turn.chunks} pages within pd_allocation_timeout_sec: "
                    f"{self._taken} of {turn.pool_pages} pages are promised to other requests"
                )
                self._answer(turn, Fault.of(error))
                self._drop(name)
            elif not turn.arrived and not any(is_live(*member) for member in turn.members):
                self._drop(name)
        self._admit()

    def _refusal(self, message: TurnRequest) -> PDError | None:
        if message.total_chunks > message.pool_pages:
            return too_large(message.total_chunks, message.pool_pages)
        if len(self._waiting) >= self._limits.waiting_requests:
            return PoolFull("too many requests wait: see pd_max_waiting_requests")
        return None

    def _fits_every_rank(self, turn: _Turn) -> bool:
        most = stageable(turn.pool_pages) if self.leaves_room else turn.pool_pages
        return not self._taken or self._taken + turn.chunks <= most

    def _drop(self, name: tuple[str, str]) -> None:
        turn = self.turns.pop(name)
        self._waiting.pop(turn, None)
        if turn.through:
            self._taken -= turn.chunks

    def _admit(self) -> None:
        while self._waiting:
            turn = next(iter(self._waiting))
            if not self._fits_every_rank(turn):
                return
            del self._waiting[turn]
            turn.through = True
            self._taken += turn.chunks
            self._answer(turn, None)

    def _answer(self, turn: _Turn, fault: Fault | None) -> None:
        for (_, transfer), caller in turn.members.items():
            self._out.append(Reply(caller, TurnResponse(transfer, fault)))
