"""The cache's wire. Keys travel packed, since a long prompt has hundreds.

A slot, in its field names, is a page of the server's RAM.
"""

from __future__ import annotations

from typing import Annotated, cast

import msgspec
from msgspec import Meta, Struct, field

from pdtransfer.core import messages as wire
from pdtransfer.core.messages import VERSION, Count, Fault, Id, Index, Message, Process
from pdtransfer.errors import IncompatiblePeer
from pdtransfer.model.keys import KEY_BYTES
from pdtransfer.model.layout import MAX_LAYERS, MAX_RANKS

DEFAULT_PORT = 7600
ALIGNMENT = 4096  # of every page in RAM and of every file's payload, as direct I/O needs
MAX_KEYS = 1 << 16
MAX_DESCRIPTION_BYTES = 1956  # what an entry's header has room for

ShardId = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
Shards = Annotated[list[ShardId], Meta(max_length=MAX_RANKS)]
# What each shard is, encoded as in shards.py. Its id is the hash of that.
Described = Annotated[
    list[Annotated[bytes, Meta(max_length=MAX_DESCRIPTION_BYTES)]], Meta(max_length=2 * MAX_RANKS)
]
Keys = Annotated[bytes, Meta(max_length=MAX_KEYS * KEY_BYTES)]
Checksums = Annotated[bytes, Meta(max_length=8 * MAX_LAYERS // 4)]  # 8 bytes for each slice


class Versioned(Message, kw_only=True):
    # A plain default would be left off the wire.
    version: int = field(default_factory=lambda: VERSION)


class OtherVersion(Message):
    """What `decode` returns for a message of another version, whose meaning is unknown here."""

    version: int
    number: Count


class Request(Versioned):
    client: Id
    number: Count


class CachePing(Request):
    pass


class CacheAttach(Request):
    """Asks for NIXL access, from a client that cannot map the server's memory."""


class CacheLookup(Request):
    """Finds the longest run from chunk `first` that all shards hold, and pins it in RAM.

    A run that RAM has no room for is not pinned. The client loads it with several lookups.
    """

    shards: Shards
    keys: Keys
    first: Index = 0
    locate: bool = False  # also say where the first shard's chunks are
    described: Described = field(default_factory=list)
    # Only say which chunks from `first` on all shards hold, gaps or not, and pin nothing.
    survey: bool = False


class CacheReserve(Request):
    """Asks for pages for the chunks from `first` on."""

    shard: ShardId
    slot_bytes: Annotated[int, Meta(ge=ALIGNMENT, le=1 << 40, multiple_of=ALIGNMENT)]
    keys: Keys
    first: Index = 0
    process: Process | None = None
    described: Described = field(default_factory=list)
    compressed_bytes: Count = 0  # a smaller size to take instead, if the shard is described
    is_ram_only: bool = False  # A shard that is too large to describe could not tell.


class CacheFinish(Request):
    """Ends the lookup or the reservation with this number. It has no reply.

    A reservation's first len(checksums) pages are committed, and the rest given back.
    """

    boot: Id
    checksums: Annotated[list[Checksums], Meta(max_length=MAX_KEYS)] = field(default_factory=list)
    corrupt: Annotated[list[Index], Meta(max_length=MAX_KEYS)] = field(
        default_factory=list
    )  # among a lookup's chunks


class CacheClear(Request):
    shards: Shards | None = None  # None is all
    described: Described = field(default_factory=list)


class CacheStatsRequest(Request):
    pass


class CacheModelsRequest(Request):
    """Asks how many chunks the server holds under each model's name."""


class TierStats(Struct):
    capacity_bytes: int = 0
    used_bytes: int = 0
    chunks: int = 0
    hit_chunks: int = 0
    stored_chunks: int = 0
    evicted_chunks: int = 0
    errors: int = 0


class CacheStats(Struct):
    ram: TierStats
    disk: TierStats
    missed_chunks: int = 0
    unwritten_chunks: int = 0  # in RAM, and still to go to the disk
    pinned_chunks: int = 0
    filling_chunks: int = 0
    resharded_chunks: int = 0
    remote: TierStats | None = None  # with this server's hits, puts and errors, and no sizes
    remote_up: bool = False
    unsent_chunks: int = 0  # in RAM, and still to go to the remote store


class CacheResponse(Versioned):
    number: Count
    boot: Id
    count: Index = 0
    slots: list[int] = field(default_factory=list)
    checksums: list[bytes] = field(default_factory=list)
    metadata: bytes = b""
    address: Count = 0
    stats: CacheStats | None = None
    held: list[int] = field(default_factory=list)  # the answer to a survey
    error: Fault | None = None
    sizes: list[int] = field(default_factory=list)  # of each slot, unless all are the shard's own
    models: dict[str, int] = field(default_factory=dict)


class _Heading(Struct):
    """The fields that keep their meaning in every version."""

    type: str = ""
    version: int = 1
    number: Count = 0


_heading_decoder = msgspec.msgpack.Decoder(_Heading)
_decoder = msgspec.msgpack.Decoder(
    CachePing
    | CacheAttach
    | CacheLookup
    | CacheReserve
    | CacheFinish
    | CacheClear
    | CacheStatsRequest
    | CacheModelsRequest
    | CacheResponse
    | wire.ErrorResponse
)


def decode(data: bytes) -> Message:
    heading = cast(_Heading, wire.decode(data, _heading_decoder))
    if heading.type.startswith("Cache") and heading.version != VERSION:
        return OtherVersion(version=heading.version, number=heading.number)
    return wire.decode(data, _decoder)


def mismatch(*, client: int, server: int) -> IncompatiblePeer:
    return IncompatiblePeer(
        f"the cache server speaks version {server} of the protocol, and its client version "
        f"{client}: run the same release of pdtransfer on both"
    )
