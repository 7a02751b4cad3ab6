"""The cache's wire. Keys travel packed, since a long prompt has hundreds.

A slot, in its field names, is a page of the server's RAM.
"""

from __future__ import annotations

from enum import IntFlag
from typing import Annotated, cast

import msgspec
from msgspec import Meta, Struct, field

from pdtransfer.core import messages as wire
from pdtransfer.core.messages import VERSION, Count, Fault, Id, Index, Message, Process
from pdtransfer.errors import IncompatiblePeer
from pdtransfer.model.keys import KEY_BYTES
from pdtransfer.model.layout import MAX_LAYERS, MAX_RANKS

DEFAULT_PORT = 7600
# Direct I/O needs every page in RAM, and every file's payload, to have this alignment.
ALIGNMENT = 4096
MAX_KEYS = 1 << 16
# An entry's header has room for a description of this length.
MAX_DESCRIPTION_BYTES = 1956

ShardId = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
Shards = Annotated[list[ShardId], Meta(max_length=MAX_RANKS)]
# A description says what a shard is, encoded as in shards.py. The shard's id is its hash.
Described = Annotated[
    list[Annotated[bytes, Meta(max_length=MAX_DESCRIPTION_BYTES)]], Meta(max_length=2 * MAX_RANKS)
]
Keys = Annotated[bytes, Meta(max_length=MAX_KEYS * KEY_BYTES)]
# A chunk's checksums have 8 bytes for each slice.
Checksums = Annotated[bytes, Meta(max_length=8 * MAX_LAYERS // 4)]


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
    # The reply should also say where the first shard's chunks are.
    locate: bool = False
    described: Described = field(default_factory=list)
    # A survey only says which chunks from `first` on all shards hold, gaps or not. It pins nothing.
    survey: bool = False


class CacheReserve(Request):
    """Asks for pages for the chunks from `first` on."""

    shard: ShardId
    slot_bytes: Annotated[int, Meta(ge=ALIGNMENT, le=1 << 40, multiple_of=ALIGNMENT)]
    keys: Keys
    first: Index = 0
    process: Process | None = None
    described: Described = field(default_factory=list)
    # The server should give this smaller size instead, if the shard is described.
    compressed_bytes: Count = 0
    # This is said here because a shard that is too large to describe could not say it.
    is_ram_only: bool = False


class CacheFinish(Request):
    """Ends the lookup or the reservation with this number. It has no reply.

    A reservation's first len(checksums) pages are committed, and the rest given back.
    """

    boot: Id
    checksums: Annotated[list[Checksums], Meta(max_length=MAX_KEYS)] = field(default_factory=list)
    # These are the places, among a lookup's chunks, of those that failed their checksums.
    corrupt: Annotated[list[Index], Meta(max_length=MAX_KEYS)] = field(default_factory=list)


class CacheClear(Request):
    # None stands for all shards.
    shards: Shards | None = None
    described: Described = field(default_factory=list)


class Tier(IntFlag):
    RAM = 1
    DISK = 2


class CacheStatsRequest(Request):
    # The reply's `tiers` has a byte for each of these chunks: the tiers that have it in all shards.
    shards: Shards = field(default_factory=list)
    keys: Keys = b""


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
    # So many chunks are in RAM, and still to go to the disk.
    unwritten_chunks: int = 0
    pinned_chunks: int = 0
    filling_chunks: int = 0
    resharded_chunks: int = 0
    # The remote tier's figures are this server's hits, puts and errors. They have no sizes.
    remote: TierStats | None = None
    remote_up: bool = False
    # So many chunks are in RAM, and still to go to the remote store.
    unsent_chunks: int = 0


class CacheResponse(Versioned):
    number: Count
    boot: Id
    count: Index = 0
    slots: list[int] = field(default_factory=list)
    checksums: list[bytes] = field(default_factory=list)
    metadata: bytes = b""
    address: Count = 0
    stats: CacheStats | None = None
    # This is the answer to a survey.
    held: list[int] = field(default_factory=list)
    error: Fault | None = None
    # Each slot has its size here, unless all have the shard's own.
    sizes: list[int] = field(default_factory=list)
    models: dict[str, int] = field(default_factory=dict)
    tiers: bytes = b""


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
