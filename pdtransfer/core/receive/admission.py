"""Who gets the receiver's pages next.

One queue, first come first served, so that a large request is not starved by small ones. A staged
request is admitted whole. A streamed one gets pages as its load frees them, in prefix order.

The pages that a sender is writing go to quarantine if it dies. So no sender is given more than
three quarters of the usable pages at a time, and gets the rest as it commits.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from pdtransfer.core.ledger import Chunk, Ledger
from pdtransfer.core.limits import share, stageable
from pdtransfer.core.messages import SKIP
from pdtransfer.core.pages import Pages
from pdtransfer.core.receive.inbound import Inbound
from pdtransfer.model.layout import Layout

# A head is a ticket, the request that has it, and the rest of that request's line.
_Head = tuple[int, Inbound, Iterator[tuple[Inbound, int]]]


class Served(NamedTuple):
    inbound: Inbound
    # This is the index of its first new answer.
    first: int


class _Line(NamedTuple):
    sender: str
    # The line's requests stream through the pool. Otherwise they are staged.
    has_loads: bool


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
        # These requests are admitted already, so they go first. A dict keeps their order.
        self.growing: dict[Inbound, None] = {}
        # The queue is kept as several lines, so that one which cannot move is passed over whole.
        # Each request's ticket is its place in the whole queue.
        self._lines: dict[_Line, OrderedDict[Inbound, int]] = {}
        self._line_of: dict[Inbound, _Line] = {}
        self._tickets = itertools.count()
        # Each sender is writing so many pages.
        self._filling: Counter[str] = Counter()
        # If so, staged requests leave a part of the pool to those that stream through it.
        self.leaves_room = False
        self._staged_pages = 0

    def __len__(self) -> int:
        return len(self.growing) + len(self._line_of)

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
        if inbound.admitted:
            self.growing[inbound] = None
            return
        line = _Line(sender=inbound.sender, has_loads=inbound.load is not None)
        if self._line_of.get(inbound) != line:
            self._leave_queue(inbound)
            self._line_of[inbound] = line
            self._lines.setdefault(line, OrderedDict())[inbound] = next(self._tickets)

    def withdraw(self, inbound: Inbound) -> None:
        self.growing.pop(inbound, None)
        self._leave_queue(inbound)
        self._drop_reservation(inbound)

    def ended(self, inbound: Inbound) -> None:
        """Note that a request has let go of its chunks."""
        self._staged_pages -= inbound.staged_pages

    def filled(self, inbound: Inbound, pages: int) -> None:
        """Note that so many of a request's pages are committed, or in quarantine."""
        self._filling[inbound.sender] -= pages
        if not self._filling[inbound.sender]:
            del self._filling[inbound.sender]

    def has_room_in_reach(self, inbound: Inbound) -> bool:
        """Whether a request waits only for those ahead of it, and not for a write or for the end
        of a quarantine."""
        if inbound.filling or not (inbound in self._line_of or inbound in self.growing):
            return False
        if not self._ledger.quarantined:
            return True
        may_fit = inbound.load is not None or self._need(inbound) <= self._usable
        return may_fit and self._credit(inbound) + self._filling[inbound.sender] > 0

    def grant(self) -> list[Served]:
        """Give pages to the requests whose turn it is."""
        served: list[Served] = []
        if self._serve_growing(served):
            self._serve_queue(served)
        return served

    @property
    def _usable(self) -> int:
        return self._pages.total - self._ledger.quarantined

    def _serve_growing(self, served: list[Served]) -> bool:
        """Return whether all have had their room, so that the queue may be served."""
        is_blocked = False
        for inbound in list(self.growing):
            # Behind one that is blocked, a request may still have room reserved.
            if is_blocked and not inbound.reserved:
                continue
            stop = self._serve(inbound, served, may_take_free=not is_blocked)
            if stop is None:
                del self.growing[inbound]
            is_blocked = is_blocked or stop is _Stop.POOL
        return not is_blocked

    def _serve_queue(self, served: list[Served]) -> None:
        """Go through the queue in its order. This takes no longer for those that stay in it."""
        heads: list[_Head] = []
        for line in self._lines.values():
            _push_next(heads, iter(line.items()))
        leaving = []
        is_staging_full = False
        while heads:
            _, inbound, rest = heapq.heappop(heads)
            if not inbound.load:
                need = self._need(inbound)
                if need > self._usable:
                    # Waiting would not help this request, so it holds nobody up.
                    _push_next(heads, rest)
                    continue
                is_staging_full = is_staging_full or not self._may_stage(inbound)
                if is_staging_full:
                    continue
                if need > self.available:
                    break
                self._admit(inbound, need)
            stop = self._serve(inbound, served, may_take_free=True)
            if stop is None or inbound.admitted:
                leaving.append(inbound)
                _push_next(heads, rest)
            if stop and inbound.admitted:
                self.growing[inbound] = None
            if stop is _Stop.POOL:
                break
        for inbound in leaving:
            self._leave_queue(inbound)

    def _serve(
        self, inbound: Inbound, served: list[Served], *, may_take_free: bool
    ) -> _Stop | None:
        first = len(inbound.answers)
        stop = self._claim(inbound, may_take_free)
        if len(inbound.answers) > first:
            served.append(Served(inbound=inbound, first=first))
        return stop

    def _leave_queue(self, inbound: Inbound) -> None:
        if line := self._line_of.pop(inbound, None):
            del self._lines[line][inbound]
            if not self._lines[line]:
                del self._lines[line]

    def _may_stage(self, inbound: Inbound) -> bool:
        if not self.leaves_room or not self._staged_pages:
            return True
        return self._staged_pages + self._whole(inbound) <= stageable(self._usable)

    def _admit(self, inbound: Inbound, need: int) -> None:
        inbound.admitted = True
        inbound.staged_pages = self._whole(inbound)
        self._staged_pages += inbound.staged_pages
        self._reserve(inbound, need)

    def _reserve(self, inbound: Inbound, pages: int) -> None:
        """Make a request's reservation so many pages."""
        self.reserved += pages - inbound.reserved
        inbound.reserved = pages

    def _drop_reservation(self, inbound: Inbound) -> None:
        self._reserve(inbound, 0)

    def _whole(self, inbound: Inbound) -> int:
        total = max(inbound.total_chunks, len(inbound.keys))
        return self._layout.pages_for(max(total - inbound.state_chunks, 0))

    def _need(self, inbound: Inbound) -> int:
        """Count the free pages that a whole request takes. A pinned chunk takes none."""
        found = filter(None, map(self._ledger.chunks.get, inbound.keys))
        pinned = sum(1 for chunk in found if chunk.pins)
        return self._whole(inbound) - pinned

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


def _push_next(heads: list[_Head], rest: Iterator[tuple[Inbound, int]]) -> None:
    """Put the next request of one line among those that may be served next."""
    if entry := next(rest, None):
        inbound, ticket = entry
        heapq.heappush(heads, (ticket, inbound, rest))
