"""The sender's records, and the actions that its state machine asks for."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from pdtransfer.core.messages import Address, Fault, Message, Welcome
from pdtransfer.errors import PDError
from pdtransfer.model.sharding import Plan, Slice


@dataclass(eq=False, slots=True)
class Peer:
    """One run of one receiver rank."""

    welcome: Welcome
    plan: Plan
    address: Address
    heard_at: float
    beat_at: float
    live: dict[int, Leg] = field(default_factory=dict)
    # Failures to report, each with the first beat that also shows the transfer as ended.
    failed: dict[int, tuple[Fault, int | None]] = field(default_factory=dict)
    owed_beat: int = 0  # the first beat to show every ended transfer, until one is answered
    first_beat: int = 0  # since the latest handshake
    pages_out: int = 0
    replaced: bool = False  # someone else answers at its address


@dataclass(eq=False, slots=True)
class Step:
    """One call of `send`: it covers the first `bands` bands of the first `chunks` chunks."""

    chunks: int
    bands: int
    last: bool
    context: Any = None  # the driver's
    started_at: float = 0.0
    freed: bool = False
    ended: bool = False


@dataclass(eq=False, slots=True)
class Outbound:
    req_id: str
    addresses: list[Address]  # by receiver rank; empty while a held request waits to be pulled
    streamed: bool = False
    origin: str = ""
    proxy: str = ""
    total_tokens: int = 0
    context: Any = None  # the driver's
    keys: list[str] = field(default_factory=list)
    last_chunk_tokens: int | None = None  # known from the last step on
    computed: list[int] = field(default_factory=list)  # chunks that may be packed, by band
    steps: list[Step] = field(default_factory=list)
    legs: list[Leg] = field(default_factory=list)
    turn: Leg | None = None  # its place at the receiver's turnstile
    pulls: dict[int, Address] = field(default_factory=dict)
    reading: list[Batch] = field(default_factory=list)  # batches that use the caller's memory
    bound: bool = False  # each leg has its peer, and the request its turn
    over: bool = False
    any_freed: bool = False
    deadline: float = 0.0
    error: PDError | None = None


@dataclass(eq=False, slots=True)
class Leg:
    """A request's way to one receiver rank."""

    request: Outbound
    rank: int
    notifies: bool
    started_at: float
    peer: Peer | None = None  # None until the handshake is done
    transfer: int = 0
    asking: Message | None = None  # sent, and sent again until it is answered
    asked_at: float = 0.0
    answers: list[int] = field(default_factory=list)
    asked_all: bool = False  # the last AllocRequest, or the TurnRequest, has its answer
    launched: list[int] = field(default_factory=list)  # chunks put into batches, by slice
    batches: dict[int, Batch] = field(default_factory=dict)
    reported: bool = False
    closed: bool = False


class Stage(Enum):
    PACK = "pack"
    WRITE = "write"
    COMMIT = "commit"


@dataclass(eq=False, slots=True)
class Batch:
    """Slices of chunks that are packed, written and committed together."""

    number: int
    leg: Leg
    peer: Peer
    slice_numbers: list[int]
    slices: list[Slice]
    chunks: list[int]
    pages: list[int]  # ours; empty when the caller's pages are sent in place
    remote_pages: list[int]
    since: float
    stage: Stage = Stage.PACK
    checksums: list[list[int]] = field(default_factory=list)


class Send(NamedTuple):
    host: str
    port: int
    message: Message


class Connect(NamedTuple):
    peer: Peer
    metadata: bytes


class Disconnect(NamedTuple):
    peer: Peer


class Pack(NamedTuple):
    """Pack the batch, then call `packed`."""

    batch: Batch


class Write(NamedTuple):
    """Write the batch, then call `written`."""

    batch: Batch


class GiveUp(NamedTuple):
    """Stop watching a write that has outlasted the quarantine."""

    batch: Batch


class BlocksFree(NamedTuple):
    step: Step


class StepEnded(NamedTuple):
    step: Step
    error: PDError | None


class Report(NamedTuple):
    """Tell the proxy how one receiver rank's part ended."""

    request: Outbound
    rank: int
    error: PDError | None
