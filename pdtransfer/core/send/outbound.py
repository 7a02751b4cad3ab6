"""The sender's records. A request has a leg to each receiver rank, and a leg moves in batches."""

from __future__ import annotations

from dataclasses import dataclass, field

from pdtransfer.core.actions import Event, Packed, Range, Tables
from pdtransfer.core.base import SendFuture
from pdtransfer.core.messages import Address, Fault, Message, Welcome
from pdtransfer.core.send.compression import CompressionChoice
from pdtransfer.core.spec import TransferSpec
from pdtransfer.core.states import BatchState, OutboundState
from pdtransfer.errors import PDError
from pdtransfer.model.keys import KeySpace, Prompt
from pdtransfer.model.layout import Layout
from pdtransfer.model.parts import Run
from pdtransfer.model.sharding import Plan, Slice


@dataclass(eq=False, slots=True)
class Peer:
    """One run of one receiver rank."""

    welcome: Welcome
    plan: Plan
    space: KeySpace  # keys are made under the receiver's name for the model
    address: Address
    heard_at: float
    beat_at: float
    compression: CompressionChoice
    live: dict[int, Leg] = field(default_factory=dict)
    # Failures to report, each with the first beat that also shows the transfer as ended.
    failed: dict[int, tuple[Fault, int | None]] = field(default_factory=dict)
    owed_beat: int = 0  # the first beat to show every ended transfer, until one is answered
    first_beat: int = 0  # since the latest handshake
    pages_out: int = 0  # of our pool, lent to batches for this peer
    unwritten_bytes: int = 0  # of the writes under way
    wrote_at: float = 0.0  # since when those have shown no progress
    replaced: bool = False  # someone else answers at its address


@dataclass(eq=False, slots=True)
class Step:
    """One call of `extend`: the first `layer_groups` of the first `chunks` chunks are computed
    once the engine has reached `event`."""

    end_token: int
    chunks: int
    layer_groups: int
    ends_prompt: bool  # no more tokens will come
    is_last: bool  # nor more layers
    event: Event | None
    future: SendFuture
    started_at: float = 0.0
    freed: bool = False
    ended: bool = False


@dataclass(eq=False, slots=True)
class Outbound:
    """One request. Without a `prompt` it is sent in place: the engine has packed its chunks into
    the pool itself, and has named them."""

    spec: TransferSpec
    prompt: Prompt | None
    addresses: list[Address]  # by receiver rank; empty while a held request waits to be pulled
    proxy: tuple[str, int] | None = None
    reports_failures: bool = False
    idle_ranks: int = 0  # further receiver ranks, which get no KV but whose reports a proxy counts
    total_tokens: int = 0  # 0 while it is unknown
    state: OutboundState = OutboundState.NEW
    chunks: int = 0  # of its tokens so far. One that is not full counts only at the prompt's end
    end_token: int = 0
    is_whole: bool = False  # it has all of its tokens
    is_computed: bool = False  # its last step too, so its recurrent state may be packed
    tables: Tables | None = None
    keys: list[str] = field(default_factory=list)  # of each chunk, if it is sent in place
    pages: list[int] = field(default_factory=list)  # the same
    events: list[Event] = field(default_factory=list)  # that its next pack must wait for
    computed: list[int] = field(default_factory=list)  # chunks that may be packed, by layer group
    steps: list[Step] = field(default_factory=list)
    legs: list[Leg] = field(default_factory=list)
    turn: Leg | None = None  # its place at the receiver's turnstile
    pulls: dict[int, Address] = field(default_factory=dict)
    reading: list[Batch] = field(default_factory=list)  # batches that use the caller's memory
    any_freed: bool = False
    deadline: float = 0.0
    error: PDError | None = None
    refusal: PDError | None = None  # it names a proxy that we may not dial, and fails at its start

    @property
    def in_place(self) -> bool:
        return self.prompt is None

    @property
    def streamed(self) -> bool:
        return self.spec.flow != "staged"

    @property
    def is_over(self) -> bool:
        return self.state is OutboundState.DONE or self.state is OutboundState.FAILED


@dataclass(eq=False, slots=True)
class Leg:
    """A request's way to one receiver rank. The wire calls it a transfer."""

    request: Outbound
    rank: int
    notifies: bool
    started_at: float
    peer: Peer | None = None  # None until the handshake is done
    transfer: int = 0
    prompt: Prompt | None = None  # the request's, as its receiver keys it
    keys: list[str] = field(default_factory=list)  # of the tokens' chunks, then of the state's
    asking: Message | None = None  # sent, and sent again until it is answered
    asked_at: float = 0.0
    answers: list[int] = field(default_factory=list)  # for each chunk, a page there or SKIP
    asked_all: bool = False  # the last AllocRequest, or the TurnRequest, has its answer
    launched: list[int] = field(default_factory=list)  # by slice, the next chunk for a batch
    batches: dict[int, Batch] = field(default_factory=dict)
    reported: bool = False
    closed: bool = False

    def key_new_chunks(self, layout: Layout) -> None:
        """`layout` is its receiver's."""
        request = self.request
        known = len(self.keys)
        if self.prompt is None:
            self.keys = request.keys
            return
        if known < request.chunks:
            end = min(request.end_token, request.chunks * layout.chunk_tokens)
            self.keys += self.prompt.keys(known, end, request.total_tokens)
        if request.is_whole and known <= request.chunks:
            self.keys += self.prompt.state_keys(request.total_tokens, layout.state_chunks)

    def granted(self, piece: Slice) -> int:
        """The end of the chunks that have that slice, among those that the receiver answered."""
        return len(self.answers) if piece.is_state else min(len(self.answers), self.request.chunks)

    def packable(self, piece: Slice) -> int:
        """The same, as far as they are computed."""
        if piece.is_state:
            return len(self.answers) if self.request.is_computed else 0
        return min(len(self.answers), self.request.computed[piece.layer_group])


@dataclass(eq=False, slots=True)
class Batch:
    """Parts that are packed, written and committed together."""

    number: int
    leg: Leg
    peer: Peer
    slice_numbers: list[int]
    chunks: list[int]
    pages: list[int]  # ours, one for each chunk
    runs: list[Run]  # one for each slice
    since: float
    state: BatchState = BatchState.PACKING
    checksums: list[list[int]] = field(default_factory=list)
    compressed: list[list[bool]] = field(default_factory=list)  # empty if no run used the codec
    saved_bytes: int = 0  # by that

    def note(self, packed: Packed) -> None:
        self.checksums = packed.checksums
        if any(run.codec_room for run in self.runs):
            saved = [
                [part.nbytes - length for part, length in zip(run.parts, row, strict=True)]
                for run, row in zip(self.runs, packed.lengths, strict=True)
            ]
            self.compressed = [[nbytes > 0 for nbytes in row] for row in saved]
            self.saved_bytes = sum(map(sum, saved))

    def ranges(self, our_page_bytes: int, lengths: list[list[int]]) -> list[Range]:
        """What its write copies, page by page."""
        welcome = self.peer.welcome
        answers = self.leg.answers
        return [
            (
                page * our_page_bytes + run.piece.source.offset,
                welcome.address
                + answers[chunk] * welcome.layout.page_bytes
                + run.piece.target.offset,
                row[number],
            )
            for number, (chunk, page) in enumerate(zip(self.chunks, self.pages, strict=True))
            for run, row in zip(self.runs, lengths, strict=True)
            if row[number]
        ]
