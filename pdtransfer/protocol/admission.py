"""Who gets the receiver's pages next.

One queue, first come first served, so that a large request is not starved by small ones. A staged
request is admitted whole. A streamed one gets pages as its load frees them, in prefix order.
"""

from __future__ import annotations

from pdtransfer.protocol.inbound import SKIP, Inbound
from pdtransfer.protocol.ledger import Filling, Ledger
from pdtransfer.protocol.limits import window


class Admission:
    def __init__(self, ledger: Ledger, token_bytes: int) -> None:
        self._ledger = ledger
        self._token_bytes = token_bytes
        self._window = window(ledger.pages.total)
        # Dicts keep their order, and drop a member in constant time.
        self.growing: dict[Inbound, None] = {}  # admitted already, so they go first
        self._queue: dict[Inbound, None] = {}

    def __len__(self) -> int:
        return len(self.growing) + len(self._queue)

    def offer(self, inbound: Inbound) -> None:
        """Put a request in line, if it has keys without an answer and may be given pages."""
        if len(inbound.answers) < len(inbound.keys) and (inbound.load or not inbound.streamed):
            (self.growing if inbound.admitted else self._queue)[inbound] = None

    def withdraw(self, inbound: Inbound) -> None:
        self.growing.pop(inbound, None)
        self._queue.pop(inbound, None)
        self._ledger.reserved -= inbound.reserved
        inbound.reserved = 0

    def grant(self) -> list[tuple[Inbound, int]]:
        """Serve the line. Returns who was served, each with the index of its first new answer."""
        served = []
        for line in (self.growing, self._queue):
            leaving, blocked = [], False
            for inbound in line:
                first = len(inbound.answers)
                if not inbound.admitted and not inbound.load:
                    need = self._need(inbound)
                    if need > self._ledger.pages.total - self._ledger.quarantined:
                        continue  # waiting would not help it, so it holds nobody up
                    if blocked := need > self._ledger.available:
                        break
                    inbound.admitted, inbound.reserved = True, need
                    self._ledger.reserved += need
                blocked = not self._claim(inbound)
                if len(inbound.answers) > first:
                    served.append((inbound, first))
                if blocked:
                    break
                leaving.append(inbound)
            for inbound in leaving:
                del line[inbound]
            if blocked:
                break
        return served

    def _need(self, inbound: Inbound) -> int:
        unknown = max(0, inbound.total_chunks - len(inbound.keys))
        return unknown + sum(not self._ledger.is_held(key) for key in inbound.keys)

    def _claim(self, inbound: Inbound) -> bool:
        """Answer as many keys as there is room for. False if the pool is what stopped it."""
        ledger, load, answers = self._ledger, inbound.load, inbound.answers
        room = min(ledger.available + inbound.reserved, ledger.pages.count)
        share = ledger.pages.total
        if load and not inbound.admitted:
            share = self._window - len(inbound.filling) - load.busy
        limit, used, missing = min(room, share), 0, []
        for index in range(len(answers), len(inbound.keys)):
            if not load or load.needs(inbound.chunk_end(index)):
                chunk = ledger.chunks.get(inbound.keys[index])
                if chunk is None or not chunk.holders:
                    if used >= limit:
                        break
                    used += 1
                if chunk is None:
                    missing.append(index)
                else:
                    ledger.hold(chunk)
                    inbound.held[index] = chunk
            answers.append(SKIP)
        # Pages are taken last, so that they cannot evict a chunk that this request found.
        for index, page in zip(missing, ledger.take(len(missing)) if missing else (), strict=True):
            answers[index] = page
            inbound.filling[index] = Filling(
                inbound.keys[index], page, inbound.tokens_in(index), self._token_bytes
            )
        still_owed = max(inbound.total_chunks, len(inbound.keys)) - len(answers)
        kept = min(max(0, inbound.reserved - used), still_owed)
        ledger.reserved -= inbound.reserved - kept
        inbound.reserved = kept
        # A stream that is held back by its own share returns when its load frees a page.
        return len(answers) == len(inbound.keys) or (share <= room and not inbound.admitted)
