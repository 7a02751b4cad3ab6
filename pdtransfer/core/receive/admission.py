"""Who gets the receiver's pages next.

One queue, first come first served, so that a large request is not starved by small ones. A staged
request is admitted whole. A streamed one gets pages as its load frees them, in prefix order.

The pages that a sender is writing go to quarantine if it dies. So no sender is given more than
three quarters of the usable pages at a time, and gets the rest as it commits.
"""

from __future__ import annotations

from collections import Counter
from enum import Enum

from pdtransfer.core.ledger import Chunk, Ledger
from pdtransfer.core.limits import share
from pdtransfer.core.messages import SKIP
from pdtransfer.core.pages import Pages
from pdtransfer.core.receive.inbound import Inbound
from pdtransfer.model.layout import Layout


class _Stop(Enum):
    POOL = "the pool is full, so those behind it wait too"
    SENDER = "its sender has all the pages that one may write at a time"


class Admission:
    def __init__(self, ledger: Ledger, pages: Pages, layout: Layout) -> None:
        """`pages` are the ledger's free ones."""
        self._ledger = ledger
        self._pages = pages
        self._layout = layout
        self.reserved = 0  # pages promised to admitted requests, but not yet taken
        # Dicts keep their order, and drop a member in constant time.
        self.growing: dict[Inbound, None] = {}  # admitted already, so they go first
        self._queue: dict[Inbound, None] = {}
        self._filling: Counter[str] = Counter()  # pages, by sender

    def __len__(self) -> int:
        return len(self.growing) + len(self._queue)

    @property
    def available(self) -> int:
        # A reader may have pinned a chunk whose page a reservation was counting on.
        return max(0, self._pages.count - self.reserved)

    def offer(self, inbound: Inbound) -> None:
        """Put a request in line, if it has keys without an answer and may be given pages."""
        if len(inbound.answers) < len(inbound.keys) and (inbound.load or not inbound.streamed):
            (self.growing if inbound.admitted else self._queue)[inbound] = None

    def withdraw(self, inbound: Inbound) -> None:
        self.growing.pop(inbound, None)
        self._queue.pop(inbound, None)
        self.reserved -= inbound.reserved
        inbound.reserved = 0

    def filled(self, inbound: Inbound, pages: int) -> None:
        """So many of a request's pages are committed, or in quarantine."""
        self._filling[inbound.sender] -= pages
        if not self._filling[inbound.sender]:
            del self._filling[inbound.sender]

    def grant(self) -> list[tuple[Inbound, int]]:
        """Serve the line. Returns who was served, each with the index of its first new answer."""
        served = []
        blocked = False
        for line in (self.growing, self._queue):
            leaving = []
            for inbound in line:
                first = len(inbound.answers)
                if blocked and not inbound.reserved:
                    if line is self._queue:
                        break
                    continue  # one further on may have room reserved
                if not inbound.admitted and not inbound.load:
                    need = self._need(inbound)
                    if need > self._pages.total - self._ledger.quarantined:
                        continue  # waiting would not help it, so it holds nobody up
                    if blocked := need > self.available:
                        break
                    inbound.admitted = True
                    inbound.reserved = need
                    self.reserved += need
                stop = self._claim(inbound, may_take_free=not blocked)
                if len(inbound.answers) > first:
                    served.append((inbound, first))
                blocked |= stop is _Stop.POOL
                if stop is None or (inbound.admitted and line is self._queue):
                    leaving.append((inbound, stop))
            for inbound, stop in leaving:
                del line[inbound]
                if stop:
                    self.growing[inbound] = None
        return served

    def _need(self, inbound: Inbound) -> int:
        total = max(inbound.total_chunks, len(inbound.keys))
        pinned = sum(bool(x and x.pins) for x in map(self._ledger.chunks.get, inbound.keys))
        return self._layout.pages_for(max(total - inbound.state_chunks, 0)) - pinned

    def _room_for(self, inbound: Inbound, index: int) -> int:
        """In bytes. A rank that has no attention layers needs none for the tokens' chunks."""
        layout = self._layout
        return layout.chunk_bytes if inbound.tokens_in(index) else layout.state_chunk_bytes

    def _credit(self, inbound: Inbound) -> int:
        """How many more pages its sender may write. Those that it left in quarantine count too."""
        sessions = {leg.session for leg in inbound.legs}
        own = sum(
            len(chunks)
            for failed, (chunks, _) in self._ledger.quarantines.items()
            if any(leg.session in sessions for leg in failed.legs)
        )
        usable = self._pages.total - self._ledger.quarantined + own
        return max(usable * 3 // 4, 1) - own - self._filling[inbound.sender]

    def _claim(self, inbound: Inbound, may_take_free: bool) -> _Stop | None:
        """Answer as many keys as there is room for. Returns why it must stay in line, if so."""
        ledger = self._ledger
        load = inbound.load
        answers = inbound.answers
        room = min(self.available * may_take_free + inbound.reserved, self._pages.count)
        allowed = self._pages.total
        if load and not inbound.admitted:
            allowed = share(self._pages.total) - len(inbound.filling) - load.busy
        credit = self._credit(inbound)
        limit = min(room, allowed)
        used = 0
        stop = None
        missing: list[int] = []
        for index in range(len(answers), len(inbound.keys)):
            is_needed = not load or load.needs(inbound.chunk_end(index))
            if is_needed and self._room_for(inbound, index):
                chunk = ledger.chunks.get(inbound.keys[index])
                if chunk is None or not chunk.pins:
                    if used >= limit:
                        # A streamed request at its own share returns when its load frees a page.
                        stop = None if allowed <= room and not inbound.admitted else _Stop.POOL
                        break
                    if chunk is None and len(missing) >= credit:
                        stop = _Stop.SENDER
                        break
                    used += 1
                if chunk is None:
                    missing.append(index)
                else:
                    ledger.pin(chunk)
                    inbound.pinned[index] = chunk
            answers.append(SKIP)
        # Pages are taken last, so that they cannot evict a chunk that this request found.
        if missing:
            chunks = [
                Chunk(
                    key=inbound.keys[i],
                    page_bytes=self._room_for(inbound, i),
                    tokens=inbound.tokens_in(i),
                    checksums={},
                )
                for i in missing
            ]
            ledger.reserve(chunks)
            for index, chunk in zip(missing, chunks, strict=True):
                answers[index] = chunk.page
                inbound.filling[index] = chunk
            self._filling[inbound.sender] += len(missing)
        still_owed = max(inbound.total_chunks, len(inbound.keys)) - len(answers)
        kept = min(max(0, inbound.reserved - used), still_owed)
        self.reserved -= inbound.reserved - kept
        inbound.reserved = kept
        return stop
