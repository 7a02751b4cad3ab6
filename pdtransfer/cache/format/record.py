"""What a drive remembers of clears. docs/formats.md defines the file."""

from __future__ import annotations

import heapq
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_digest

# A scope is what a clear takes: everything, a family, or one shard that has no description.
Scope = Annotated[str, Meta(pattern=r"^(all|[0-9a-f]{32})\Z")]
# A clear's number is its time of day in ns, or else one more than that of the clear before it.
Cleared = dict[Scope, Annotated[int, Meta(ge=0)]]

ALL = "all"
# Besides ALL, at most so many scopes are remembered.
MOST_SCOPES = 64

_HASH_BYTES = 8


class Membership(Struct, kw_only=True):
    """A drive's part in the fleet that shares a remote store."""

    fleet: str
    # A clear with an earlier number was not meant for this drive.
    since: int
    # These are the fleet's clears.
    cleared: Cleared = {}


class Record(Struct, kw_only=True):
    # An entry on this drive with an earlier epoch has been cleared.
    cleared: Cleared = {}
    # These clears may not have reached the server's other drives, which go by their paths.
    owed: dict[bytes, Cleared] = {}
    membership: Membership | None = None


def latest(cleared: Cleared) -> Cleared:
    """Return the clears that are worth a place in a record."""
    scopes = heapq.nlargest(MOST_SCOPES, cleared, key=cleared.__getitem__)
    return {scope: cleared[scope] for scope in (ALL, *scopes) if scope in cleared}


def encode(record: Record) -> bytes:
    return with_hash(msgspec.msgpack.encode(record))


def decode(data: bytes) -> Record | None:
    """Parse a record. Return None if it is damaged."""
    try:
        return msgspec.msgpack.decode(without_hash(data), type=Record)
    except msgspec.DecodeError:
        return None


def with_hash(body: bytes) -> bytes:
    return xxh3_64_digest(body) + body


def without_hash(data: bytes) -> bytes:
    """Return what follows the hash, or nothing if the two do not match."""
    body = data[_HASH_BYTES:]
    return body if data[:_HASH_BYTES] == xxh3_64_digest(body) else b""
