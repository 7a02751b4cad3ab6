"""The sender's records. A request has a leg to each receiver rank, and a leg moves in batches."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf

from pdtransfer.core.actions import Event, Packed, Range, Tables
from pdtransfer.core.base import SendFuture
from pdtransfer.core.messages import Address, Fault, Message, Welcome
from pdtransfer.core.send.compression import CompressionChoice
from pdtransfer.core.spec import TransferSpec
from pdtransfer.core.states import BatchState, OutboundState
from pdtransfer.errors import IncompatiblePeer, PDError
from pdtransfer.model.keys import KeySpace, Prompt
from pdtransfer.model.layout import Layout
from pdtransfer.model.parts import Run
from pdtransfer.model.sharding import Plan, Slice


@dataclass(eq=False, slots=True)
class Peer:
    """One run of one receiver rank."""

    welcome: Welcome
    plan: Plan
    # Keys are made under the receiver's name for the model.
    space: KeySpace
    address: Address
    heard_at: float
    beat_at: float
    compression: CompressionChoice
    # These legs may still write to the peer. The key is the transfer's number.
    live: dict[int, Leg] = field(default_factory=dict)
    # Each failure to report has the first beat that also shows its transfer as ended.
    failed: dict[int, tuple[Fault, int | None]] = field(default_factory=dict)
    # This beat is the first to show every ended transfer. It is 0 once one is answered.
    owed_beat: int = 0
    # This beat is the first since the latest handshake.
    first_beat: int = 0
    # So many pages of our pool are lent to batches for this peer.
    pages_out: int = 0
    # The writes under way have so many bytes, and last showed progress at this time.
    unwritten_bytes: int = 0
    wrote_at: float = 0.0
    # Another run of the receiver answers at its address.
    replaced: bool = False


@dataclass(eq=False, slots=True)
class Step:
    """One call of `extend`. The first `layer_groups` of the first `chunks` chunks are computed
    once the engine has reached `event`."""

    end_token: int
    # A chunk that is not full counts only at the prompt's end.
    chunks: int
    layer_groups: int
    # No more tokens will come.
    ends_prompt: bool
    # Neither more tokens nor more layers will come.
    is_last: bool
    event: Event | None
    future: SendFuture = field(repr=False)
    started_at: float = 0.0
    # The Future's `blocks_free` has ended.
    freed: bool = False
    # The Future itself has ended.
    ended: bool = False


# This stands for the latest step of a request that has had none.
NO_STEP = Step(
    end_token=0,
    chunks=0,
    layer_groups=0,
    ends_prompt=False,
    is_last=False,
    event=None,
    future=SendFuture(),
)


@dataclass(eq=False, slots=True)
class Outbound:
    """One request. Without a `prompt` it is sent in place: the engine has packed its chunks into
    the pool itself, and has named them."""

    spec: TransferSpec
    prompt: Prompt | None
    # There is one address for each receiver rank, and none while a held request waits.
    addresses: list[Address]
    proxy: tuple[str, int] | None = None
    reports_failures: bool = False
    # So many further receiver ranks get no KV, but a proxy counts their reports.
    idle_ranks: int = 0
    # The prompt's length is 0 while it is unknown.
    total_tokens: int = 0
    state: OutboundState = OutboundState.NEW
    # The engine has preempted the request so many times.
    attempt: int = 0
    # The request last made progress at this time.
    moved_at: float = 0.0
    # A receiver last renewed the held request's lease at this time.
    renewed_at: float = -inf
    error: PDError | None = None
    # A request that names a proxy which we may not dial fails with this error at its start.
    refusal: PDError | None = None

    latest: Step = NO_STEP
    # These steps have a Future that has not ended.
    steps: list[Step] = field(default_factory=list)
    any_freed: bool = False
    tables: Tables | None = None
    # A request that is sent in place has a key and a page for each chunk.
    keys: list[str] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    # The next pack must wait for these events.
    events: list[Event] = field(default_factory=list)
    # So many chunks of each layer group may be packed.
    computed: list[int] = field(default_factory=list)
    # The last step is computed too, so a recurrent state may be packed.
    is_computed: bool = False
    # These batches still use the caller's memory.
    reading: list[Batch] = field(default_factory=list)

    legs: list[Leg] = field(default_factory=list)
    # This leg carries no KV. It holds the request's place at the receiver's turnstile.
    turn: Leg | None = None
    # These receiver ranks have pulled a held request.
    pulls: dict[int, Address] = field(default_factory=dict)

    @property
    def in_place(self) -> bool:
        return self.prompt is None

    @property
    def streamed(self) -> bool:
        return self.spec.flow != "staged"

    @property
    def is_over(self) -> bool:
        return self.state is OutboundState.DONE or self.state is OutboundState.FAILED

    @property
    def awaits_pull(self) -> bool:
        """Whether the request is held, and has all of its tokens."""
        return self.state is OutboundState.HELD and self.latest.ends_prompt

    def legs_and_turn(self) -> list[Leg]:
        return [*self.legs, self.turn] if self.turn else self.legs

    def awaits_engine(self) -> bool:
        """Whether more steps are to come, and nothing of the earlier ones is on its way."""
        return not self.latest.is_last and not any(leg.batches for leg in self.legs)

    def total_chunks(self, layout: Layout) -> int:
        """Count the chunks of the whole prompt's tokens. Return 0 while that is unknown."""
        if self.latest.ends_prompt:
            return self.latest.chunks
        return layout.chunks(self.total_tokens)

    def drop_last_token(self, layout: Layout) -> None:
        """Shorten a request that has all of its steps, and no leg yet."""
        self.total_tokens -= 1
        chunks = layout.chunks(self.total_tokens)
        for step in self.steps:
            step.end_token = min(step.end_token, self.total_tokens)
            step.chunks = min(step.chunks, chunks)
        self.computed = [min(count, chunks) for count in self.computed]


@dataclass(eq=False, slots=True)
class Leg:
    """A request's way to one receiver rank. The wire calls it a transfer."""

    request: Outbound
    rank: int
    # This sender rank is the one that tells the proxy about that receiver rank.
    notifies: bool
    started_at: float
    # The leg gets its peer and its number when the handshake is done.
    peer: Peer | None = None
    transfer: int = 0
    # This is the request's prompt, as this leg's receiver keys it.
    prompt: Prompt | None = None
    # The keys of the tokens' chunks come first, and then those of the state's.
    keys: list[str] = field(default_factory=list)
    # This message is sent again and again until it is answered.
    asking: Message | None = None
    asked_at: float = 0.0
    # The receiver last said at this time that it has the question. If so, it is not sent again.
    confirmed_at: float = -inf
    is_confirmed: bool = False
    # Each chunk's answer is a page at the receiver, or SKIP.
    answers: list[int] = field(default_factory=list)
    # The last AllocRequest, or the TurnRequest, has its answer.
    asked_all: bool = False
    # For each slice, this is the next chunk to put into a batch.
    launched: list[int] = field(default_factory=list)
    batches: dict[int, Batch] = field(default_factory=dict)
    reported: bool = False
    closed: bool = False

    @property
    def address(self) -> Address:
        return self.request.addresses[self.rank]

    def owes_report(self) -> bool:
        """Whether the proxy has yet to hear from this leg. It must hear exactly once."""
        return self.notifies and not self.reported

    def is_unannounced(self) -> bool:
        """Whether the receiver has yet to hear of this leg, which asks only for whole chunks."""
        return not (self.closed or self.asking or self.answers)

    def is_writing(self) -> bool:
        """Whether a write of this leg may still land in the receiver's pages."""
        return any(batch.state is BatchState.WRITING for batch in self.batches.values())

    def wrong_rank(self, peer: Peer) -> IncompatiblePeer | None:
        """Return an error if the peer is not the rank that the spec's ports make it."""
        ranks = peer.welcome.layout.ranks
        world = len(self.request.addresses)
        if ranks.rank == self.rank and ranks.world == world:
            return None
        return IncompatiblePeer(
            f"the ports name {peer.address} as rank {self.rank} of {world}, but it is rank "
            f"{ranks.rank} of {ranks.world}: list one port for each rank of one decoder"
        )

    def key_new_chunks(self, receiver_layout: Layout) -> None:
        request = self.request
        if self.prompt is None:
            self.keys = request.keys
            return
        latest = request.latest
        known = len(self.keys)
        if known < latest.chunks:
            end = min(latest.end_token, latest.chunks * receiver_layout.chunk_tokens)
            self.keys += self.prompt.keys(known, end, request.total_tokens)
        if latest.ends_prompt and known <= latest.chunks:
            self.keys += self.prompt.state_keys(request.total_tokens, receiver_layout.state_chunks)

    def granted(self, piece: Slice) -> int:
        """Return the end of the chunks that have this slice, and that the receiver has answered."""
        if piece.is_state:
            return len(self.answers)
        return min(len(self.answers), self.request.latest.chunks)

    def packable(self, piece: Slice) -> int:
        """Return the end of the granted chunks in which this slice is computed."""
        if piece.is_state:
            return len(self.answers) if self.request.is_computed else 0
        return min(len(self.answers), self.request.computed[piece.layer_group])


@dataclass(eq=False, slots=True)
class Batch:
    """Parts that are packed, written and committed together."""

    number: int
    leg: Leg
    slice_numbers: list[int]
    chunks: list[int]
    # Each chunk has one page of our pool.
    pages: list[int]
    # Each slice has one run.
    runs: list[Run]
    # The batch has been in its state since this time.
    since: float
    state: BatchState = BatchState.PACKING
    checksums: list[list[int]] = field(default_factory=list)
    # This says of each part whether it is compressed. It is empty if no run used the codec.
    compressed: list[list[bool]] = field(default_factory=list)
    saved_bytes: int = 0

    @property
    def peer(self) -> Peer:
        assert self.leg.peer is not None
        return self.leg.peer

    def note_packed(self, packed: Packed) -> None:
        self.checksums = packed.checksums
        if not any(run.codec_room for run in self.runs):
            return
        for run, lengths in zip(self.runs, packed.lengths, strict=True):
            saved = [part.nbytes - length for part, length in zip(run.parts, lengths, strict=True)]
            self.compressed.append([nbytes > 0 for nbytes in saved])
            self.saved_bytes += sum(saved)

    def ranges(self, our_page_bytes: int, lengths: list[list[int]]) -> list[Range]:
        """List what the batch's write copies, page by page."""
        welcome = self.peer.welcome
        their_page_bytes = welcome.layout.page_bytes
        answers = self.leg.answers
        rows = [(run.piece, row) for run, row in zip(self.runs, lengths, strict=True)]
        ranges = []
        for number, (chunk, page) in enumerate(zip(self.chunks, self.pages, strict=True)):
            ours = page * our_page_bytes
            theirs = welcome.address + answers[chunk] * their_page_bytes
            for piece, row in rows:
                if length := row[number]:
                    source = ours + piece.source.offset
                    target = theirs + piece.target.offset
                    ranges.append((source, target, length))
        return ranges
