"""The header of a stored chunk, on the SSD and in the remote store. docs/cache.md defines it."""

from __future__ import annotations

import enum
import struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from pdtransfer.cache.format.messages import ALIGNMENT

VERSION = 1  # of a store, and of a raw entry in it
COMPRESSED_VERSION = 2
HEADER_BYTES = ALIGNMENT

Name = bytes  # of a stored chunk: its shard's 16 bytes, and then its key's
Epoch = tuple[int, int]  # the latest clear of everything, and of one model; 0 for none

_MAGIC = b"PDTCHUNK"
_KNOWN_VERSIONS = VERSION, COMPRESSED_VERSION
# The magic, the version, the checksums' length, the name, the payload's length and hash, the
# checksums, the epoch, and the description's length. The first release left the last two zero.
_FIELDS = struct.Struct("<8sII32sQQ2048sQQI")
_START = struct.Struct("<8sI")  # the magic and the version
_HASH = struct.Struct("<Q")


class Flaw(enum.Enum):
    """Why a read gave no chunk. Only the first two are a reason to delete the entry."""

    DAMAGED = enum.auto()  # It was read, and fails one of its own checks.
    CLEARED = enum.auto()  # It was saved before a clear.
    GONE = enum.auto()  # It is not there.
    UNREAD = enum.auto()  # The read failed, which says nothing about the entry.
    NEWER = enum.auto()  # Only a later release can judge it.


class Label(NamedTuple):
    """What a header says of its chunk."""

    name: Name
    epoch: Epoch
    description: bytes  # of its shard, or empty
    checksums: bytes = b""
    version: int = VERSION


class Header(NamedTuple):
    label: Label
    payload_bytes: int
    payload_hash: int


def write(header: memoryview, label: Label, payload: memoryview) -> None:
    name, epoch, description, sums, version = label
    header[:] = bytes(HEADER_BYTES)
    about = len(sums), name, len(payload), xxh3_64_intdigest(payload), sums
    _FIELDS.pack_into(header, 0, _MAGIC, version, *about, *epoch, len(description))
    header[_FIELDS.size : _FIELDS.size + len(description)] = description
    header[-_HASH.size :] = _HASH.pack(xxh3_64_intdigest(header[: -_HASH.size]))


def read(data: bytes, name: Name, entry_bytes: int) -> Header | Flaw:
    """Parse the header of an entry that was found under that name, with that whole size."""
    magic, version = _START.unpack_from(data)
    if magic == _MAGIC and version > COMPRESSED_VERSION:
        # A header that is whole under a known version has only had its version damaged.
        mended = (_START.pack(magic, known) + data[_START.size :] for known in _KNOWN_VERSIONS)
        return Flaw.DAMAGED if any(map(_is_whole, mended)) else Flaw.NEWER
    if magic != _MAGIC or version not in _KNOWN_VERSIONS or not _is_whole(data):
        return Flaw.DAMAGED
    _, _, count, own_name, nbytes, digest, sums, first, second, length = _FIELDS.unpack_from(data)
    if own_name != name or HEADER_BYTES + nbytes != entry_bytes:
        return Flaw.DAMAGED
    label = Label(
        name=name,
        epoch=(first, second),
        description=data[_FIELDS.size : _FIELDS.size + length],
        checksums=sums[:count],
        version=version,
    )
    return Header(label=label, payload_bytes=nbytes, payload_hash=digest)


def verify(header: Header, wanted: Label, payload: memoryview) -> bytes | Flaw:
    """Return the chunk's checksums, if it is the wanted chunk and its payload is whole."""
    label = header.label
    if label.epoch[0] < wanted.epoch[0] or label.epoch[1] < wanted.epoch[1]:
        return Flaw.CLEARED
    if header.payload_bytes != len(payload) or label.version != wanted.version:
        return Flaw.UNREAD
    if header.payload_hash != xxh3_64_intdigest(payload):
        return Flaw.DAMAGED
    return label.checksums


def _is_whole(data: bytes) -> bool:
    return data[-_HASH.size :] == _HASH.pack(xxh3_64_intdigest(data[: -_HASH.size]))
