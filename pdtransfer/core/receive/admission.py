"""Who gets the receiver's pages next.

One queue, first come first served, so that a large request is not starved by small ones. A staged
request is admitted whole. A streamed one gets pages as its load frees them, in prefix order.

The pages that a sender is writing go to quarantine if it dies. So no sender is given more than
three quarters of the usable pages at a time, and gets the rest as it commits.
"""

from __future__ import annotations

from collections import Counter
from enum import Enum
from typing import NamedTuple

from pdtransfer.core.ledger import Chunk, Ledger
from pdtransfer.core.limits import share
from pdtransfer.core.messages import SKIP
from pdtransfer.core.pages import Pages
from pdtransfer.core.receive.inbound import Inbound
from pdtransfer.model.layout import Layout


class _Stop(Enum):
    POOL = "the pool is full, so those behind it wait too"
    SENDER = "its sender has all the pages that one may write at a time"


class _Found(NamedTuple):
    """What a request's unanswered keys need."""

    # These chunks, by their index in the prompt, must be written into new pages.
    missing: list[int]
    # So many free pages go to those, and to the unpinned chunks that were here already.
    used: int
    stop: _Stop | None


class Admission:
    def __init__(self, ledger: Ledger, pages: Pages, layout: Layout) -> None:
        """`pages` are the ledger's free ones."""
        self._ledger = ledger
        self._pages = pages
        self._layout = layout
        # So many pages are promised to admitted requests, but not yet taken.
        self.reserved = 0
        # Both lines are dicts, which keep their order and drop a member in constant time.
        # The requests in the first are admitted already, so they go first.
        self.growing: dict[Inbound, None] = {}
        self._queue: dict[Inbound, None] = {}
        # Each sender is writing so many pages.
        self._filling: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self.growing) + len(self._queue)

    @property
    def available(self) -> int:
        # A reader may have pinned a chunk whose page a reservation was counting on.
        return max(0, self._pages.count - self.reserved)

    def offer(self, inbound: Inbound) -> None:
        """Put a request in line, if it has keys without an answer and may be given pages."""
        if len(inbound.answers) >= len(inbound.keys):
            return
        if inbound.streamed and not inbound.load:
            return
        line = self.growing if inbound.admitted else self._queue
        line[inbound] = None

    def withdraw(self, inbound: Inbound) -> None:
        self.growing.pop(inbound, None)
        self._queue.pop(inbound, None)
        self._drop_reservation(inbound)

    def filled(self, inbound: Inbound, pages: int) -> None:
        """Note that so many of a request's pages are committed, or in quarantine."""
        self._filling[inbound.sender] -= pages
        if not self._filling[inbound.sender]:
            del self._filling[inbound.sender]

    def grant(self) -> list[tuple[Inbound, int]]:
        """Serve the lines. Return who was served, each with the index of its first new answer."""
        served = []
        is_blocked = False
        for line in (self.growing, self._queue):
            leaving = []
            for inbound in line:
                if is_blocked and not inbound.reserved:
                    if line is self._queue:
                        break
                    # A request further on may have room reserved.
                    continue
                if not inbound.admitted and not inbound.load:
                    need = self._need(inbound)
                    if need > self._pages.total - self._ledger.quarantined:
                        # Waiting would not help this request, so it holds nobody up.
                        continue
                    is_blocked = need > self.available
                    if is_blocked:
                        break
                    inbound.admitted = True
                    self._reserve(inbound, need)
                first = len(inbound.answers)
                stop = self._claim(inbound, may_take_free=not is_blocked)
                if len(inbound.answers) > first:
                    served.append((inbound, first))
                if stop is _Stop.POOL:
                    is_blocked = True
                if stop is None or (inbound.admitted and line is self._queue):
                    leaving.append((inbound, stop))
            for inbound, stop in leaving:
                del line[inbound]
                if stop:
                    self.growing[inbound] = None
        return served

    def _reserve(self, inbound: Inbound, pages: int) -> None:
        """Make a request's reservation so many pages."""
        self.reserved += pages - inbound.reserved
        inbound.reserved = pages

    def _drop_reservation(self, inbound: Inbound) -> None:
        self._reserve(inbound, 0)

    def _need(self, inbound: Inbound) -> int:
        """Count the free pages that a whole request takes. A pinned chunk takes none."""
        total = max(inbound.total_chunks, len(inbound.keys))
        found = filter(None, map(self._ledger.chunks.get, inbound.keys))
        pinned = sum(1 for chunk in found if chunk.pins)
        return self._layout.pages_for(max(total - inbound.state_chunks, 0)) - pinned

    def _bytes_of(self, inbound: Inbound, index: int) -> int:
        """Return a chunk's size. On a rank with no attention layers, a chunk of tokens has none."""
        layout = self._layout
        return layout.chunk_bytes if inbound.tokens_in(index) else layout.state_chunk_bytes

    def _credit(self, inbound: Inbound) -> int:
        """Count the further pages that a request's sender may write. Those that it left in
        quarantine count against it."""
        sessions = {leg.session for leg in inbound.legs}
        own_quarantined = sum(
            len(quarantine.chunks)
            for failed, quarantine in self._ledger.quarantines.items()
            if any(leg.session in sessions for leg in failed.legs)
        )
        usable = self._pages.total - self._ledger.quarantined + own_quarantined
        return self._most_for_one_sender(usable) - own_quarantined - self._filling[inbound.sender]

    def _most_for_one_sender(self, usable_pages: int) -> int:
        return max(usable_pages * 3 // 4, 1)

    def _claim(self, inbound: Inbound, may_take_free: bool) -> _Stop | None:
        """Answer as many keys as there is room for. Return why the request must stay in line."""
        free = self.available if may_take_free else 0
        found = self._find(inbound, min(free + inbound.reserved, self._pages.count))
        # Pages are taken last, so that they cannot evict a chunk that this request found.
        if found.missing:
            self._take_pages(inbound, found.missing)
        unanswered = max(inbound.total_chunks, len(inbound.keys)) - len(inbound.answers)
        unused = max(0, inbound.reserved - found.used)
        self._reserve(inbound, min(unused, unanswered))
        return found.stop

    def _find(self, inbound: Inbound, room: int) -> _Found:
        """Answer keys with SKIP, and pin the chunks that are here, until `room` pages are used."""
        ledger = self._ledger
        load = inbound.load
        allowed = self._pages.total
        if load and not inbound.admitted:
            allowed = share(self._pages.total) - len(inbound.filling) - load.busy
        limit = min(room, allowed)
        credit = self._credit(inbound)
        missing: list[int] = []
        used = 0
        stop = None
        for index in range(len(inbound.answers), len(inbound.keys)):
            is_needed = load is None or load.needs(inbound.chunk_end(index))
            if is_needed and self._bytes_of(inbound, index):
                chunk = ledger.chunks.get(inbound.keys[index])
                if chunk is None or not chunk.pins:
                    if used >= limit:
                        # A streamed request at its own share returns when its load frees a page.
                        if inbound.admitted or allowed > room:
                            stop = _Stop.POOL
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
            inbound.answers.append(SKIP)
        return _Found(missing=missing, used=used, stop=stop)

    def _take_pages(self, inbound: Inbound, missing: list[int]) -> None:
        chunks = [
            Chunk(
                key=inbound.keys[index],
                page_bytes=self._bytes_of(inbound, index),
                tokens=inbound.tokens_in(index),
                checksums={},
            )
            for index in missing
        ]
        self._ledger.reserve(chunks)
        for index, chunk in zip(missing, chunks, strict=True):
            inbound.answers[index] = chunk.page
            inbound.filling[index] = chunk
        self._filling[inbound.sender] += len(missing)
