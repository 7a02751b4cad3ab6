"""A request, as the queue sees it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, Protocol

from pdtransfer.proxy.routing.homes import Worker
from pdtransfer.proxy.routing.prompts import Outline


class Needs(Protocol[Worker]):
    """Says which engines may serve a request just now, whether or not they have room.

    Requests with equal needs wait in one lane, so one that no engine can take holds up no other.
    """

    def __hash__(self) -> int: ...

    def decoders(self) -> Sequence[Worker]: ...

    def prefillers(self) -> Sequence[Worker]: ...

    def may_pair(self, prefiller: Worker, decoder: Worker) -> bool:
        """A decoder that pairs with no prefiller computes the prompt itself."""


class State(Enum):
    WAITING = auto()
    STARTED = auto()
    ENDED = auto()
    # In these three the queue has turned the request away, and no engine has seen it.
    LATE = auto()  # Its first token would miss the target.
    DISPLACED = auto()  # It has made way for a request with a better claim.
    UNSERVED = auto()  # No decoder is ready.


class Shortcut(Enum):
    """Why a prefiller would not pay. Each value is an outcome in the proxy's log and metrics."""

    SHORT = "short"  # The whole prompt is short.
    CACHED = "cached"  # The decoder has all but a few of its tokens.


@dataclass(kw_only=True, eq=False, slots=True)
class Ticket(Generic[Worker]):
    needs: Needs[Worker]
    arrived: float
    # A lower number goes first, as in vLLM.
    priority: int = 0
    tenant: Hashable = None
    # The requests for one model wait in one line.
    pool: str = ""
    prompt: Outline = field(default_factory=Outline)
    # Each prompt takes a seat at the prefiller, and each sample of it one at the decoder.
    # A request with no prompt, such as a list of the models, never waits.
    prompts: int = 1
    samples: int = 1
    # An earlier attempt may have cost a prefill, so the request is not refused now.
    is_retry: bool = False
    # The queue may have the decoder compute the prompt, where a prefiller would not pay.
    may_take_shortcut: bool = False

    # The queue writes the rest.
    state: State = State.WAITING
    decoder: Worker | None = None
    prefiller: Worker | None = None
    # The decoder computes the prompt for this reason, though a prefiller could.
    shortcut: Shortcut | None = None
    # A request that is turned away should come back after so long.
    retry_after_s: float = 0.0

    @property
    def seats(self) -> int:
        return self.prompts * self.samples

    @property
    def tokens(self) -> int:
        return self.prompt.tokens

    def drop_blocks(self) -> None:
        """Free their memory, since a heap may keep the ticket for a while."""
        self.prompt = Outline(tokens=self.tokens)
