"""The wire: one msgpack map a message, with its type under `type`. docs/formats.md has an outline.

- A receiver's init port takes NixlInitRequest, and its alloc port all that follows a handshake.
- The alloc port also takes PostRequest and CollectRequest, from engines' schedulers.
- A sender's query port takes PullRequest, RenewRequest and CancelRequest.
- Each of those takes StatusRequest and HintsRequest. A proxy takes ProxyNotif and ProxyFailure.

Each request has one reply, so a plain REQ socket can be the client. Our clients send again each
second what has gone unanswered, and a repeat gets the same answer. A refusal is the usual reply
with an `error`. A message of over twice MAX_MESSAGE_BYTES drops its connection.

A field at its default may be left out, and an unknown one is ignored. So a field may be added with
a default. VERSION rises only when a message changes its meaning.

Here a "transfer" is what the sender calls a leg, and `sender` and `receiver` are boot ids.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from pdtransfer.errors import PDError, PeerLost, PoolFull, Preempted, ProtocolError, from_code
from pdtransfer.model.layout import MAX_LAYERS, Layout, Name, Rank, Size, World

VERSION = 2
MAX_MESSAGE_BYTES = 8 << 20
# One message has at most so many keys, which is four million tokens in chunks of 256.
MAX_KEYS = 16_384
# One request has at most so many chunks.
MAX_CHUNKS = 1 << 20
# One sender has at most so many transfers to one receiver at a time.
MAX_TRANSFERS = 1 << 17
# One receiver knows at most so many senders. It forgets the longest idle, which shakes hands again.
MAX_SENDERS = 4096
# One message names at most so many requests that wait in an engine's queue.
MAX_QUEUED = 4096
# An engine tells apart the requests of at most so many proxies.
MAX_ORIGINS = 64
# A first token comes with at most so many logprobs, besides its own.
MAX_LOGPROBS = 128
MAX_ID_CHARS = 256
MAX_KEY_CHARS = 448
# This stands for host memory, in place of a GPU's index.
HOST = -1
# This numbers the compressed form that csrc/codec.h defines.
CODEC = 1
# This stands in place of a page, for a chunk that is there already or is not needed.
SKIP = -1

STOCK_PEER = "the peer is stock LMCache, whose wire has no commit: both sides need pdtransfer"

Id = Annotated[str, Meta(max_length=MAX_ID_CHARS)]
Key = Annotated[str, Meta(max_length=MAX_KEY_CHARS)]
Queued = Annotated[list[Id], Meta(max_length=MAX_QUEUED)]
Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Index = Annotated[int, Meta(ge=0, le=MAX_CHUNKS)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]


class Address(NamedTuple):
    """Where one receiver rank listens."""

    host: Id
    init_port: Port
    alloc_port: Port

    def __str__(self) -> str:
        return f"{self.host}:{self.init_port}"


class Fault(Struct, frozen=True):
    """A PDError on the wire."""

    code: Id
    message: str
    retryable: bool

    @classmethod
    def of(cls, error: PDError) -> Fault:
        if isinstance(error, Preempted):
            return PREEMPTED
        return cls(code=error.code, message=str(error)[:2000], retryable=error.retryable)

    def error(self) -> PDError:
        if self.code == STALE.code:
            return PeerLost(self.message)
        if self.code == AGAIN.code:
            return PoolFull(self.message)
        if self.code == PREEMPTED.code:
            return Preempted(self.message)
        return from_code(self.code, self.message)


# These two ask the sender to start again, and reach its caller only where it cannot.
STALE = Fault(
    code="stale", message="the receiver restarted, or has forgotten this sender", retryable=True
)
AGAIN = Fault(
    code="again",
    message="the receiver's pool filled with unfinished requests: give total_tokens in the "
    "TransferSpec, or raise the receiver's pd_buffer_size",
    retryable=True,
)
# This one tells a receiver that the request will come again, as its next attempt.
PREEMPTED = Fault(code="preempted", message="the sender's engine preempted it", retryable=True)


class Process(Struct, frozen=True):
    """Enough to tell, on the same host, whether a process has ended."""

    host: Id
    pid: Size
    started: Count


class Hello(Struct, frozen=True):
    """A sender's half of the handshake. It sends another when its fingerprint has changed."""

    version: int
    boot: Id
    # A hello with no layout only asks the receiver to describe itself, and for its latest refusal.
    layout: Layout | None
    # The sender has so many layer groups.
    bands: Annotated[int, Meta(ge=1, le=MAX_LAYERS)] = 1
    process: Process | None = None
    # Earlier transfers belong to a session that the receiver forgot.
    next_transfer: Count = 0


class Compression(Struct, frozen=True):
    """The codec that one side has, and when it wants it used."""

    codec: int
    always: bool = False
    # If not always, the codec is wanted on a link that is slower than this.
    below_bytes_per_s: float = 0.0


class Welcome(Struct, frozen=True):
    version: int
    boot: Id
    layout: Layout
    # The receiver's pool has so many pages, from this address on.
    pages: Size
    address: Count
    # This is the index of the pool's GPU, or HOST.
    device: int
    # The receiver expects a heartbeat this often.
    heartbeat_s: Seconds
    # Without this, all parts must be raw.
    compression: Compression | None = None
    # Without this, a preempted request must not be sent again.
    takes_attempts: bool = False


class Message(Struct, tag=True, omit_defaults=True, gc=False):
    pass


class NixlInitRequest(Message):
    """LMCache's first message, with ours inside: any other type would stop a stock peer's port."""

    # LMCache expects NIXL's metadata here. Ours gives access to no memory.
    local_meta_bytes: bytes
    # A peer without this is refused, since LMCache's handshake would go on with pickles.
    pdtransfer: Hello | None = None


class NixlInitResponse(Message):
    # We never read this. LMCache declares a string, and sends bytes.
    remote_agent_name: Any
    # With this metadata, the sender can write to the receiver's pool.
    remote_meta_bytes: bytes
    pdtransfer: Welcome | None = None
    error: Fault | None = None


class AllocRequest(Message):
    """Asks for pages for chunks `first`, `first` + 1, ... of one transfer.

    Several sender ranks' transfers join into one request when `req_id`, `origin`, `proxy`, the keys
    and any known `total_tokens` agree. Keys are made under the receiver's name for the model.
    """

    keys: Annotated[list[Key], Meta(max_length=MAX_KEYS)]
    # These three are kept for LMCache's sake, and are not read.
    fmt: int
    shape: Annotated[list[int], Meta(max_length=8)]
    dtype: Name
    # The last of the tokens' chunks has so many tokens.
    last_chunk_toks: Count
    req_id: Id = ""
    # These keys end the prompt.
    is_last_batch: bool = False
    # A recurrent state's chunks count too. They are numbered after the tokens'.
    total_chunks: Index = 0
    sender: Id = ""
    receiver: Id = ""
    transfer: Count = 0
    first: Index = 0
    total_tokens: Count = 0
    streamed: bool = False
    # This is the `engine_id` of the request's TransferSpec.
    origin: Id = ""
    # This "host:port" gets the report.
    proxy: Name = ""
    timeout_s: Seconds | None = None
    # The sender's engine has preempted the request so many times. Each attempt joins only its like.
    attempt: Count = 0


class AllocResponse(Message):
    """Answers the leading keys of a request, once there is room. The sender asks for the rest."""

    # These are positions in `keys`, of the chunks that need not be sent.
    already_sent_indexes: list[int]
    # These are the pages of the other chunks. A refusal has [-1].
    remote_indexes: list[int]
    transfer: Count = 0
    first: Index = 0
    # The request is complete, so the sender rank that reports to the proxy may do so.
    notify: bool = False
    error: Fault | None = None


class CommitRequest(Message):
    """Says that these slices of these chunks have landed."""

    sender: Id
    receiver: Id
    transfer: Count
    batch: Count
    chunks: Annotated[list[Index], Meta(max_length=MAX_KEYS)]
    slices: Annotated[list[Index], Meta(max_length=MAX_LAYERS)]
    # This has a row for each slice, and a column for each chunk. Each is the part's checksum, XOR
    # the XXH3-64 hash of the key, seeded with the slice's offset in the receiver's page.
    checksums: list[list[int]]
    # The reply is held until the other sender ranks have delivered too.
    wait: bool = False
    # This has the same rows and columns, and may be left out if all parts are raw.
    compressed: list[list[bool]] = []


class CommitResponse(Message):
    transfer: Count
    batch: Count
    notify: bool = False
    error: Fault | None = None


class TurnRequest(Message):
    """Waits at rank 0 for a staged request's turn on every rank."""

    sender: Id
    receiver: Id
    transfer: Count
    req_id: Id
    origin: Id
    total_chunks: Index
    # This is the size of the smallest of the receiver ranks' pools.
    pool_pages: Size
    timeout_s: Seconds


class TurnResponse(Message):
    transfer: Count
    error: Fault | None = None


class Heartbeat(Message):
    """Renews a sender's lease, and reports its failures.

    It also promises that a transfer below `next_transfer` that is not `live` has no write under
    way and will post none. That is what takes pages out of quarantine.
    """

    sender: Id
    receiver: Id
    beat: Count
    next_transfer: Count
    live: Annotated[list[Count], Meta(max_length=MAX_TRANSFERS)]
    failed: dict[Count, Fault] = {}
    # Since the last beat, the sender's engine has taken a step or has been paused.
    is_advancing: bool = False
    # The engine has these streamed requests in its queue, or has computed less than a chunk.
    promised: Queued = []


class HeartbeatResponse(Message):
    receiver: Id
    beat: Count
    failed: dict[Count, Fault] = {}
    error: Fault | None = None
    # The receiver has these transfers' questions, and will answer or refuse each in its own time.
    waiting: Annotated[list[Count], Meta(max_length=MAX_TRANSFERS)] = []


class CancelRequest(Message):
    """Calls a request off. One that comes early turns away the next request under its id, for up
    to pd_lease_sec."""

    req_id: Id


class CancelResponse(Message):
    found: bool


class PullRequest(Message):
    """One receiver rank asks for a held request. When all `world` have, it is sent, once."""

    req_id: Id
    # This number pairs the request with its reply.
    load: Count
    rank: Rank
    world: World
    address: Address
    # The receiver loads so many tokens. See `TransferSpec.hands_over`.
    tokens: Count = 0


class PullResponse(Message):
    load: Count
    error: Fault | None = None


class RenewRequest(Message):
    """Renews the leases of held requests that wait in the queue of an engine with room in sight."""

    receiver: Id
    req_ids: Queued


class RenewResponse(Message):
    # The sender no longer holds these.
    gone: Queued = []


class FirstToken(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a prefiller has sampled after a prompt. core/seals.py says what the seal covers."""

    token: Count
    # These two begin with the token itself. They are empty unless logprobs were asked for.
    logprob_tokens: Annotated[list[int], Meta(max_length=MAX_LOGPROBS + 1)] = []
    logprobs: Annotated[list[float], Meta(max_length=MAX_LOGPROBS + 1)] = []
    rank: int = 0
    seal: Annotated[bytes, Meta(max_length=32)] = b""


class PostRequest(Message):
    """Leaves a streamed request's first token at its decoder's first rank."""

    req_id: Id
    token: FirstToken


class PostResponse(Message):
    req_id: Id


class CollectRequest(Message):
    """Asks for a request's first token. The reply is held until that has been posted."""

    req_id: Id


class CollectResponse(Message):
    req_id: Id
    token: FirstToken


class StatusRequest(Message):
    """A proxy's ping, at any port of a sender or a receiver."""


class Tally(Struct, frozen=True, kw_only=True):
    """What the unfinished requests from one origin ask of an engine."""

    # Each sample of each prompt counts, since it takes a seat.
    requests: Count = 0
    # The engine itself has so many tokens of their prompts to compute, with the step under way.
    backlog: Count = 0


class Room(Struct, frozen=True, kw_only=True):
    """How much more an engine can take, as of its last step. A proxy's queue goes by this."""

    # The engine runs at most so many requests, and computes at most so many tokens in a step.
    seats: Count
    step_tokens: Count
    # Its KV cache holds so many tokens.
    kv_tokens: Count
    # So many are free once each unfinished prompt has its blocks. It is below 0 if they do not fit.
    free_tokens: Annotated[int, Meta(ge=-(1 << 62), le=1 << 62)]
    is_paused: bool = False
    # The KV of a request that has ended serves later prompts, until its room is needed.
    caches_prefixes: bool = False
    # These are by `pd_origin`. A request with none, or with one origin too many, is under "".
    tallies: Annotated[dict[Id, Tally], Meta(max_length=MAX_ORIGINS)] = {}


class StatusResponse(Message):
    # The engine has taken so many steps, and had work at the last of them or not.
    steps: Count = 0
    has_work: bool = False
    # An engine that says nothing here is taken to have room.
    room: Room | None = None
    # So many of its steps have computed tokens.
    computing_steps: Count = 0

    @property
    def is_paused(self) -> bool:
        return self.room is not None and self.room.is_paused


class HintsRequest(Message):
    """A proxy says which prompts it has given this engine, and asks for other proxies' `since`."""

    origin: Id
    hints: Annotated[list[Annotated[bytes, Meta(max_length=1 << 17)]], Meta(max_length=MAX_QUEUED)]
    since: Count


class HintsResponse(Message):
    hints: list[bytes]
    since: Count
    until: Count


class ErrorResponse(Message):
    """The reply to a message that could not be read, or that came to the wrong port."""

    error: Fault


class ProxyNotif(Message):
    """Says that one receiver rank has a request's KV. A report has no reply, and is not repeated.

    A proxy that has not asked for ProxyFailure gets this after a failure too.
    """

    req_id: Id
    rank: Rank = 0


class ProxyFailure(Message):
    req_id: Id
    rank: Rank
    code: Id
    message: str
    retryable: bool


_decoder = msgspec.msgpack.Decoder(
    NixlInitRequest
    | NixlInitResponse
    | AllocRequest
    | AllocResponse
    | CommitRequest
    | CommitResponse
    | TurnRequest
    | TurnResponse
    | Heartbeat
    | HeartbeatResponse
    | CancelRequest
    | CancelResponse
    | PullRequest
    | PullResponse
    | RenewRequest
    | RenewResponse
    | PostRequest
    | PostResponse
    | CollectRequest
    | CollectResponse
    | StatusRequest
    | StatusResponse
    | HintsRequest
    | HintsResponse
    | ErrorResponse
    | ProxyNotif
    | ProxyFailure
)

encode = msgspec.msgpack.encode


def decode(data: bytes, decoder: msgspec.msgpack.Decoder[Any] = _decoder) -> Message:
    if len(data) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message is over the limit of {MAX_MESSAGE_BYTES} bytes")
    try:
        message: Message = decoder.decode(data)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise ProtocolError(f"unreadable message: {str(error)[:300]}") from None
    return message
