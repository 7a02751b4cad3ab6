"""The receiver's records. A request has a leg from each sender rank, and at most one load."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from pdtransfer.core.actions import Caller, Event, Reply, Tables
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.messages import (
    SKIP,
    AllocRequest,
    AllocResponse,
    CommitResponse,
    Fault,
    Process,
)
from pdtransfer.core.states import InboundState
from pdtransfer.errors import PDError
from pdtransfer.model.keys import Prompt
from pdtransfer.model.layout import Layout
from pdtransfer.model.sharding import Plan

# A source is a sender rank's host and query port.
Source = tuple[str, int]


@dataclass(eq=False, slots=True)
class Session:
    """One run of one sender rank."""

    boot: str
    layout: Layout
    plan: Plan
    process: Process | None
    heard_at: float
    # Earlier transfers belong to a session that this receiver has forgotten.
    first_transfer: int
    # The key is the transfer's number.
    legs: dict[int, IncomingLeg] = field(default_factory=dict)
    # These three are from the latest heartbeat.
    beat: int = -1
    next_transfer: int = 0
    live: frozenset[int] = frozenset()
    # The sender's process is known to have ended.
    seen_gone: bool = False
    # A heartbeat last said at this time that the sender's engine advances.
    advanced_at: float = -inf

    def has_ended(self, transfer: int) -> bool:
        return transfer < self.next_transfer and transfer not in self.live


class Ask(NamedTuple):
    """An AllocRequest, and where its reply must go."""

    caller: Caller
    message: AllocRequest

    def refuse(self, fault: Fault) -> Reply:
        response = AllocResponse(
            already_sent_indexes=[],
            # A page of -1 is how LMCache's own sender learns of a refusal.
            remote_indexes=[-1],
            transfer=self.message.transfer,
            first=self.message.first,
            error=fault,
        )
        return Reply(self.caller, response)


@dataclass(eq=False, slots=True)
class IncomingLeg:
    """One sender rank's share of a request. It is kept until the sender says that it has ended."""

    session: Session
    transfer: int
    inbound: Inbound
    # This question waits for pages.
    ask: Ask | None = None
    asked_at: float = 0.0
    # The question may wait so long with no room in sight.
    patience_s: float = 0.0
    # This caller's commit, with this batch number, waits for the other sender ranks.
    waiter: tuple[Caller, int] | None = None
    # No write of this leg is under way, and none will be.
    stopped: bool = False

    def may_notify(self) -> bool:
        """Whether this leg's sender should now tell the proxy that the chunks are readable."""
        return self.session.plan.notifies and self.inbound.has_arrived()

    def answer(self, ask: Ask) -> Reply:
        """Reply with the answers that the request has so far for these keys."""
        first = ask.message.first
        answers = self.inbound.answers[first : first + len(ask.message.keys)]
        response = AllocResponse(
            already_sent_indexes=[offset for offset, page in enumerate(answers) if page == SKIP],
            remote_indexes=[page for page in answers if page != SKIP],
            transfer=self.transfer,
            first=first,
            notify=self.may_notify(),
        )
        return Reply(ask.caller, response)

    def answer_waiter(self, fault: Fault | None) -> Reply:
        """Reply to the commit that has waited for the request to be complete, or to fail."""
        assert self.waiter is not None
        caller, batch = self.waiter
        self.waiter = None
        response = CommitResponse(
            transfer=self.transfer, batch=batch, notify=fault is None, error=fault
        )
        return Reply(caller, response)


@dataclass(eq=False, slots=True)
class Inbound:
    """One request, from the first AllocRequest of any of its sender ranks."""

    req_id: str
    # This is the sender's engine_id.
    origin: str
    proxy: str
    streamed: bool
    chunk_tokens: int
    total_chunks: int
    total_tokens: int
    started_at: float
    # The request last made progress at this time.
    moved_at: float
    attempt: int = 0
    # This names the sending engine. Those with several ranks and no engine_id count as one.
    sender: str = ""
    # So many chunks of a recurrent state follow those of the tokens.
    state_chunks: int = 0
    state: InboundState = InboundState.OPEN
    # This says why the request ended without ever being complete.
    fault: Fault | None = None
    legs: list[IncomingLeg] = field(default_factory=list)
    # The legs' slices cover the whole page.
    all_joined: bool = False
    keys: list[str] = field(default_factory=list)
    # The prompt's end is known from the last AllocRequest on.
    end_token: int | None = None
    # Each of the leading keys has an answer, which is a page or SKIP.
    answers: list[int] = field(default_factory=list)
    # These chunks are being written. The key is the chunk's index in the prompt.
    filling: dict[int, Chunk] = field(default_factory=dict)
    # These chunks are readable, and have not been handed to a load.
    pinned: dict[int, Chunk] = field(default_factory=dict)
    admitted: bool = False
    # So many pages are promised to the request, but not yet taken.
    reserved: int = 0
    # A staged request was admitted with so many pages in all.
    staged_pages: int = 0
    # A request that has no id for it has claimed it by its tokens.
    is_claimed: bool = False
    load: Load | None = None

    @property
    def last_key(self) -> str:
        return self.keys[-1] if self.keys else ""

    def has_arrived(self) -> bool:
        """Whether every chunk has been readable. The request may have been read since."""
        return self.state is not InboundState.OPEN and self.fault is None

    def may_be_written(self) -> bool:
        """Whether any sender rank may still write to the request's pages."""
        return not all(leg.stopped for leg in self.legs)

    def sender_advanced_at(self) -> float:
        """Return when the sender's engine last advanced, if the request waits only for its step."""
        if not self.all_joined or self.filling or any(leg.ask for leg in self.legs):
            return -inf
        return min((leg.session.advanced_at for leg in self.legs), default=-inf)

    def chunk_end(self, index: int) -> int:
        """Count the tokens that decide a chunk's bytes. For the state, that is all of them."""
        end = (index + 1) * self.chunk_tokens
        last = self.total_tokens if self.state_chunks else self.end_token
        return end if last is None else min(end, last)

    def tokens_in(self, index: int) -> int:
        """Count the tokens in a chunk. A chunk of the state has none."""
        return max(self.chunk_end(index) - index * self.chunk_tokens, 0)


@dataclass(eq=False, slots=True)
class Load:
    """One call of `load`."""

    prompt: Prompt
    start: int
    req_id: str | None
    tables: Tables
    # The engine may be using the blocks until these events.
    after: Sequence[Event]
    future: Future[int]
    started_at: float = 0.0
    # A sender last said at this time that it has the request in its queue.
    promised_at: float = -inf
    inbound: Inbound | None = None
    # The length of the prompt that was sent places its sliding windows.
    total_tokens: int = 0
    # So many of the request's keys are known to agree with this prompt.
    checked: int = 0
    # These chunks, each after its index, wait to be unpacked.
    ready: list[tuple[int, Chunk]] = field(default_factory=list)
    # The load pins so many chunks, which are ready or being unpacked.
    busy: int = 0
    # The outcome is reported once nothing writes the blocks any more.
    outcome: int | PDError | None = None

    def needs(self, chunk_end: int) -> bool:
        return self.start < chunk_end <= len(self.prompt)


class Begun(NamedTuple):
    """What a claim learns when a sender begins its request."""

    attempt: int
    total_tokens: int


@dataclass(eq=False, slots=True)
class Claim:
    """A request in the engine's queue. It will load its KV once it has a seat and blocks."""

    # With no id, the claim is for the staged request that brought the prompt.
    req_id: str | None
    prompt: Prompt | None = None
    # A held request lies with these sender ranks.
    sources: Sequence[Source] = ()
    # This ends when a sender has begun the request. It is None once one has, or if unwanted.
    begun: Future[Begun] | None = None
    started_at: float = 0.0
    promised_at: float = -inf
    inbound: Inbound | None = None
    # A load for the claim fails with this at once.
    error: PDError | None = None
