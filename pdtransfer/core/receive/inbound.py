"""The receiver's records."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from pdtransfer.core.actions import Caller, Event, Tables
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.messages import AllocRequest, Fault, Process
from pdtransfer.core.states import InboundState
from pdtransfer.errors import PDError
from pdtransfer.model.keys import Prompt
from pdtransfer.model.layout import Layout
from pdtransfer.model.sharding import Plan


@dataclass(eq=False, slots=True)
class Session:
    """One run of one sender rank."""

    boot: str
    layout: Layout
    plan: Plan
    process: Process | None
    heard_at: float
    first_transfer: int
    legs: dict[int, IncomingLeg] = field(default_factory=dict)
    beat: int = -1
    next_transfer: int = 0
    live: frozenset[int] = frozenset()
    seen_gone: bool = False

    def has_ended(self, transfer: int) -> bool:
        return transfer < self.next_transfer and transfer not in self.live


@dataclass(eq=False, slots=True)
class IncomingLeg:
    """One sender rank's share of a request. It is kept until the sender says that it has ended."""

    session: Session
    transfer: int
    inbound: Inbound
    ask: tuple[Caller, AllocRequest] | None = None  # waiting for pages
    ask_deadline: float = 0.0
    waiter: tuple[Caller, int] | None = None  # waiting for the other ranks, with its batch id
    stopped: bool = False  # no write of it is under way, and none will be


@dataclass(eq=False, slots=True)
class Inbound:
    """One request, from the first AllocRequest of any of its sender ranks."""

    req_id: str
    origin: str  # the sender's engine_id
    proxy: str
    streamed: bool
    chunk_tokens: int
    total_chunks: int
    total_tokens: int
    started_at: float
    deadline: float
    sender: str = ""  # its engine. Those with several ranks and no engine_id count as one
    state_chunks: int = 0  # that follow its tokens' chunks
    state: InboundState = InboundState.OPEN
    fault: Fault | None = None  # why it ended without ever being complete
    legs: list[IncomingLeg] = field(default_factory=list)
    all_joined: bool = False  # its legs cover the whole page
    keys: list[str] = field(default_factory=list)
    end_token: int | None = None  # known from the last batch on
    answers: list[int] = field(default_factory=list)  # a page or SKIP, for the leading keys
    filling: dict[int, Chunk] = field(default_factory=dict)  # by index in the prompt
    pinned: dict[int, Chunk] = field(default_factory=dict)  # readable, and not yet with its load
    admitted: bool = False
    reserved: int = 0  # pages promised to it, but not yet taken
    load: Load | None = None

    @property
    def last_key(self) -> str:
        return self.keys[-1] if self.keys else ""

    def chunk_end(self, index: int) -> int:
        """How many tokens decide its bytes. For a chunk of the state, that is all of them."""
        end = (index + 1) * self.chunk_tokens
        last = self.total_tokens if self.state_chunks else self.end_token
        return end if last is None else min(end, last)

    def tokens_in(self, index: int) -> int:
        """0 for a chunk of the state."""
        return max(self.chunk_end(index) - index * self.chunk_tokens, 0)


@dataclass(eq=False, slots=True)
class Load:
    """One call of `load`."""

    prompt: Prompt
    start: int
    req_id: str | None
    tables: Tables
    after: Sequence[Event]  # until then the engine may still be using these blocks
    future: Future[int]
    started_at: float = 0.0
    inbound: Inbound | None = None
    total_tokens: int = 0  # of the prompt that was sent, which places its sliding windows
    checked: int = 0  # how many of the request's keys agree with this prompt
    ready: list[tuple[int, Chunk]] = field(default_factory=list)
    busy: int = 0  # chunks that it pins, ready or being unpacked
    outcome: int | PDError | None = None  # reported once nothing writes its blocks any more

    def needs(self, chunk_end: int) -> bool:
        return self.start < chunk_end <= len(self.prompt)
