"""Tells other proxies which prompts we have given each engine, and hears the same of them.

A hint goes by way of the engine that it speaks of. One that is lost costs at most a cache hit.
"""

from __future__ import annotations

import math
import struct
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from time import monotonic

from pdtransfer import contract
from pdtransfer.core import hints
from pdtransfer.core.messages import HintsRequest, HintsResponse
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.queue.machine import Queue

# Another proxy is taken to be at work for so long after its last hint.
_OTHERS_S = 60.0
_MOST_UNSENT = 256
# A hint has one of these, and then a prompt's block ids.
_AS_DECODER = b"d"
_AS_PREFILLER = b"p"
_ID_BYTES = 8


@dataclass(slots=True)
class _Board:
    unsent: deque[bytes] = field(default_factory=lambda: deque(maxlen=_MOST_UNSENT))
    # The hints before this one have been read.
    read: int = 0


class Hints:
    def __init__(self, queue: Queue[Engine], origin: str) -> None:
        self._queue = queue
        self._origin = origin
        self._boards: dict[Engine, _Board] = {}
        self._heard_at = -math.inf

    @property
    def has_others(self) -> bool:
        return monotonic() < self._heard_at + _OTHERS_S

    def begin(self, engine: Engine) -> None:
        if engine.description.offers(contract.RELAYS_HINTS):
            self._boards[engine] = _Board()

    def end(self, engine: Engine) -> None:
        self._boards.pop(engine, None)

    def has_unsent(self, engine: Engine) -> bool:
        return engine in self._boards and bool(self._boards[engine].unsent)

    def tell(self, engine: Engine, blocks: Sequence[Hashable], *, as_decoder: bool) -> None:
        if blocks and (board := self._boards.get(engine)):
            side = _AS_DECODER if as_decoder else _AS_PREFILLER
            board.unsent.append(side + struct.pack(f"<{len(blocks)}Q", *blocks))

    def request_for(self, engine: Engine) -> HintsRequest | None:
        board = self._boards.get(engine)
        if board is None:
            return None
        batch = []
        nbytes = 0
        while board.unsent and nbytes < hints.MOST_BYTES:
            batch.append(board.unsent.popleft())
            nbytes += len(batch[-1])
        return HintsRequest(origin=self._origin, hints=batch, since=board.read)

    def hear(self, engine: Engine, response: HintsResponse) -> None:
        board = self._boards.get(engine)
        # Two requests may have been under way, and the second's answer repeats the first's.
        if board is None or response.since != board.read:
            return
        board.read = response.until
        for hint in response.hints:
            ids = hint[1:]
            blocks = struct.unpack_from(f"<{len(ids) // _ID_BYTES}Q", ids)
            self._queue.hear_hint(engine, blocks, as_decoder=hint.startswith(_AS_DECODER))
            self._heard_at = monotonic()
