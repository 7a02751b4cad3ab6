"""The wire: one msgpack map a message, with its type under `type`. docs/formats.md explains it.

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
# One message has at most so many keys, which is four million tokens in chunks of 256.
MAX_KEYS = 16_384
# One request has at most so many chunks.
MAX_CHUNKS = 1 << 20
# One sender has at most so many transfers to one receiver at a time.
MAX_TRANSFERS = 1 << 17
# One receiver knows at most so many senders at a time.
MAX_SENDERS = 4096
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
        return cls(code=error.code, message=str(error)[:2000], retryable=error.retryable)

    def error(self) -> PDError:
        if self.code == STALE.code:
            return PeerLost(self.message)
        if self.code == AGAIN.code:
            return PoolFull(self.message)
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


class Process(Struct, frozen=True):
    """Enough to tell, on the same host, whether a process has ended."""

    host: Id
    pid: Size
    started: Count


class Hello(Struct, frozen=True):
    version: int
    boot: Id
    # A hello with no layout only asks the receiver to describe itself.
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
    pages: Size
    address: Count
    # This is the index of the pool's GPU, or HOST.
    device: int
    heartbeat_s: Seconds
    compression: Compression | None = None


class Message(Struct, tag=True, omit_defaults=True, gc=False):
    pass


class NixlInitRequest(Message):
    """LMCache's first message, with ours inside: any other type would stop a stock peer's port."""

    local_meta_bytes: bytes
    pdtransfer: Hello | None = None


class NixlInitResponse(Message):
    # We never read this. LMCache declares a string, and sends bytes.
    remote_agent_name: Any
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
    """Says that these slices of these chunks have landed. `checksums` has a row for each slice,
    and so has `compressed`, which may be left out if all are raw.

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
    # The engine has taken so many steps, and had work at the last of them or not.
    steps: Count = 0
    has_work: bool = False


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
