"""The states of each kind of record, and the only moves between them.

docs/architecture.md has a diagram of each table, and a test keeps the two alike.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Any


class Transitions:
    def __init__(self, *rows: tuple[Enum, Enum, str]) -> None:
        """Each row is a state, the next one, and the cause."""
        self.rows = rows
        self._allowed = {(before, after) for before, after, _ in rows}

    def move(self, record: Any, state: Enum) -> None:
        assert (record.state, state) in self._allowed, f"{record.state} cannot become {state}"
        record.state = state


class PageState(Enum):
    # A writer has the page, and no key leads to it.
    FILLING = auto()
    READABLE = auto()
    # No key leads to the page, but it is still pinned.
    FORGOTTEN = auto()
    # A write that nobody wants may still land in the page.
    QUARANTINED = auto()
    FREE = auto()


PAGE = Transitions(
    (PageState.FILLING, PageState.READABLE, "its last byte is committed"),
    (PageState.FILLING, PageState.FORGOTTEN, "given back, or a duplicate"),
    (PageState.READABLE, PageState.FORGOTTEN, "evicted, damaged or reset"),
    (PageState.FORGOTTEN, PageState.FREE, "its last pin goes"),
    (PageState.FILLING, PageState.QUARANTINED, "its request fails"),
    (PageState.FORGOTTEN, PageState.QUARANTINED, "its writer falls silent"),
    (PageState.QUARANTINED, PageState.FREE, "its writer has stopped, or the time is up"),
)


class OutboundState(Enum):
    NEW = auto()
    # The request waits for a receiver to pull it.
    HELD = auto()
    # The request waits for handshakes, and for its turn.
    CONNECTING = auto()
    SENDING = auto()
    DONE = auto()
    FAILED = auto()


OUTBOUND = Transitions(
    (OutboundState.NEW, OutboundState.CONNECTING, "its first step"),
    (OutboundState.NEW, OutboundState.HELD, "its first step, with no receiver named"),
    (OutboundState.HELD, OutboundState.CONNECTING, "each receiver rank has pulled it"),
    (OutboundState.CONNECTING, OutboundState.SENDING, "each receiver rank is known"),
    (OutboundState.SENDING, OutboundState.CONNECTING, "a receiver asks to start again"),
    (OutboundState.SENDING, OutboundState.DONE, "all is committed"),
    (OutboundState.NEW, OutboundState.FAILED, "error"),
    (OutboundState.HELD, OutboundState.FAILED, "error"),
    (OutboundState.CONNECTING, OutboundState.FAILED, "error"),
    (OutboundState.SENDING, OutboundState.FAILED, "error"),
)


class BatchState(Enum):
    """The values label the stages in the latency metric."""

    PACKING = "pack"
    WRITING = "write"
    COMMITTING = "commit"


BATCH = Transitions(
    (BatchState.PACKING, BatchState.WRITING, "the kernel has run"),
    (BatchState.WRITING, BatchState.COMMITTING, "the write has ended"),
)


class InboundState(Enum):
    # Chunks are still to come.
    OPEN = auto()
    # All chunks are readable, and pinned until they are read.
    COMPLETE = auto()
    ENDED = auto()


INBOUND = Transitions(
    (InboundState.OPEN, InboundState.COMPLETE, "each sender rank has committed all"),
    (InboundState.OPEN, InboundState.ENDED, "error"),
    (InboundState.COMPLETE, InboundState.ENDED, "read, released or expired"),
)


class ClaimState(Enum):
    """The state of a lookup or a reservation at the cache server."""

    # The claim waits for room, or for another tier.
    WAITING = auto()
    # The client has the answer, and may use the pages.
    LEASED = auto()
    # The claim's pages are in quarantine.
    SILENT = auto()
    ENDED = auto()


CLAIM = Transitions(
    (ClaimState.WAITING, ClaimState.LEASED, "answered"),
    (ClaimState.WAITING, ClaimState.ENDED, "withdrawn"),
    (ClaimState.LEASED, ClaimState.ENDED, "finished, a miss, or a lookup's lease ends"),
    (ClaimState.LEASED, ClaimState.SILENT, "a reservation's lease ends"),
    (ClaimState.SILENT, ClaimState.ENDED, "its writer has stopped, or the time is up"),
)
