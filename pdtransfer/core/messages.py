"""The wire: one msgpack map a message, with its type under `type`. docs/protocol.md explains it.

A field may be added with a default. VERSION rises only when a message changes its meaning.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from pdtransfer.errors import PDError, PeerLost, PoolFull, ProtocolError, from_code
from pdtransfer.model.layout import MAX_LAYERS, Layout, Name, Rank, Size, World

VERSION = 2
MAX_MESSAGE_BYTES = 8 << 20
MAX_KEYS = 16_384  # in one message: four million tokens in chunks of 256
MAX_CHUNKS = 1 << 20  # in one request
MAX_TRANSFERS = 1 << 17  # from one sender to one receiver at a time
MAX_SENDERS = 4096  # that one receiver knows at a time
MAX_ID_CHARS = 256
MAX_KEY_CHARS = 448
HOST = -1  # in place of a GPU's index
CODEC = 1  # the compressed form of docs/compression.md
SKIP = -1  # in place of a page: the chunk is there already, or is not needed

STOCK_PEER = "the peer is stock LMCache, whose wire has no commit: both sides need pdtransfer"

Id = Annotated[str, Meta(max_length=MAX_ID_CHARS)]
Key = Annotated[str, Meta(max_length=MAX_KEY_CHARS)]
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
        return cls(error.code, str(error)[:2000], error.retryable)

    def error(self) -> PDError:
        code = {STALE.code: PeerLost.code, AGAIN.code: PoolFull.code}.get(self.code, self.code)
        return from_code(code, self.message)


# These two ask the sender to start again, and reach its caller only where it cannot.
STALE = Fault("stale", "the receiver restarted, or has forgotten this sender", True)
AGAIN = Fault(
    "again",
    "the receiver's pool filled with unfinished requests: give total_tokens in the TransferSpec, "
    "or raise the receiver's pd_buffer_size",
    True,
)


class Process(Struct, frozen=True):
    """Enough to tell, on the same host, whether a process has ended."""

    host: Id
    pid: Size
    started: Count


class Hello(Struct, frozen=True):
    version: int
    boot: Id
    layout: Layout | None  # None only asks the receiver to describe itself
    bands: Annotated[int, Meta(ge=1, le=MAX_LAYERS)] = 1  # the sender's layer groups
    process: Process | None = None
    next_transfer: Count = 0  # earlier transfers belong to a session that the receiver forgot


class Compression(Struct, frozen=True):
    """The codec that one side has, and when it wants it used."""

    codec: int
    always: bool = False
    below_bytes_per_s: float = 0.0  # or else on a link that is slower than this


class Welcome(Struct, frozen=True):
    version: int
    boot: Id
    layout: Layout
    pages: Size
    address: Count
    device: int  # the index of the pool's GPU, or HOST
    heartbeat_s: Seconds
    compression: Compression | None = None


class Message(Struct, tag=True, omit_defaults=True, gc=False):
    pass


class NixlInitRequest(Message):
    """LMCache's first message, with ours inside: any other type would stop a stock peer's port."""

    local_meta_bytes: bytes
    pdtransfer: Hello | None = None


class NixlInitResponse(Message):
    remote_agent_name: Any  # never read; LMCache declares a string, and sends bytes
    remote_meta_bytes: bytes
    pdtransfer: Welcome | None = None
    error: Fault | None = None


class AllocRequest(Message):
    """Asks for pages for chunks `first`, `first` + 1, ... of one transfer."""

    keys: Annotated[list[Key], Meta(max_length=MAX_KEYS)]
    fmt: int
    shape: Annotated[list[int], Meta(max_length=8)]
    dtype: Name
    last_chunk_toks: Count
    req_id: Id = ""
    is_last_batch: bool = False
    total_chunks: Index = 0
    sender: Id = ""
    receiver: Id = ""
    transfer: Count = 0
    first: Index = 0
    total_tokens: Count = 0
    streamed: bool = False
    origin: Id = ""
    proxy: Name = ""
    timeout_s: Seconds | None = None


class AllocResponse(Message):
    """Answers the first len(already_sent_indexes) + len(remote_indexes) keys of a request."""

    already_sent_indexes: list[int]
    remote_indexes: list[int]
    transfer: Count = 0
    first: Index = 0
    notify: bool = False
    error: Fault | None = None


class CommitRequest(Message):
    """These slices of these chunks have landed. `checksums` has a row for each slice, and
    so has `compressed`, which may be left out if all are raw.

    With `wait`, the reply is held until the other sender ranks have delivered too.
    """

    sender: Id
    receiver: Id
    transfer: Count
    batch: Count
    chunks: Annotated[list[Index], Meta(max_length=MAX_KEYS)]
    slices: Annotated[list[Index], Meta(max_length=MAX_LAYERS)]
    checksums: list[list[int]]
    wait: bool = False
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


class HeartbeatResponse(Message):
    receiver: Id
    beat: Count
    failed: dict[Count, Fault] = {}
    error: Fault | None = None


class CancelRequest(Message):
    req_id: Id


class CancelResponse(Message):
    found: bool


class PullRequest(Message):
    """One receiver rank asks for a held request."""

    req_id: Id
    load: Count
    rank: Rank
    world: World
    address: Address


class PullResponse(Message):
    load: Count
    error: Fault | None = None


class StatusRequest(Message):
    """A proxy's ping, at any port of a sender or a receiver."""


class StatusResponse(Message):
    steps: Count = 0  # that the engine has taken
    has_work: bool = False  # as of the last of them


class ErrorResponse(Message):
    """The reply to a message that could not be read, or that came to the wrong port."""

    error: Fault


class ProxyNotif(Message):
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
    | StatusRequest
    | StatusResponse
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
