"""The header of a stored chunk, on the SSD and in the remote store. docs/formats.md defines it."""

from __future__ import annotations

import enum
import struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from pdtransfer.cache.format.messages import ALIGNMENT

# This is the version of a store, and of a raw entry in it.
VERSION = 1
COMPRESSED_VERSION = 2
HEADER_BYTES = ALIGNMENT

# A stored chunk's name is its shard's 16 bytes, and then its key's.
Name = bytes
# An epoch has the latest clear of everything, and that of one model. Either is 0 if there was none.
Epoch = tuple[int, int]

_MAGIC = b"PDTCHUNK"
_KNOWN_VERSIONS = VERSION, COMPRESSED_VERSION
# The fields are the magic, the version, the checksums' length, the name, the payload's length and
# hash, the checksums, the epoch, and the description's length. The first release left the last two
# zero.
_FIELDS = struct.Struct("<8sII32sQQ2048sQQI")
# Every version's header starts with the magic and the version.
_START = struct.Struct("<8sI")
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
    # This describes the chunk's shard. It may be empty.
    description: bytes
    checksums: bytes = b""
    version: int = VERSION


class Header(NamedTuple):
    label: Label
    payload_bytes: int
    payload_hash: int


def write(header: memoryview, label: Label, payload: memoryview) -> None:
    description = label.description
    header[:] = bytes(HEADER_BYTES)
    _FIELDS.pack_into(
        header,
        0,
        _MAGIC,
        label.version,
        len(label.checksums),
        label.name,
        len(payload),
        xxh3_64_intdigest(payload),
        label.checksums,
        *label.epoch,
        len(description),
    )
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
    (
        _,
        _,
        checksums_bytes,
        own_name,
        payload_bytes,
        payload_hash,
        checksums,
        clear_of_all,
        clear_of_model,
        description_bytes,
    ) = _FIELDS.unpack_from(data)
    if own_name != name or HEADER_BYTES + payload_bytes != entry_bytes:
        return Flaw.DAMAGED
    label = Label(
        name=name,
        epoch=(clear_of_all, clear_of_model),
        description=data[_FIELDS.size : _FIELDS.size + description_bytes],
        checksums=checksums[:checksums_bytes],
        version=version,
    )
    return Header(label=label, payload_bytes=payload_bytes, payload_hash=payload_hash)


def verify(header: Header, wanted: Label, payload: memoryview) -> bytes | Flaw:
    """Return the chunk's checksums, if it is the wanted chunk and its payload is whole."""
    label = header.label
    if any(saved < latest for saved, latest in zip(label.epoch, wanted.epoch, strict=True)):
        return Flaw.CLEARED
    if header.payload_bytes != len(payload) or label.version != wanted.version:
        return Flaw.UNREAD
    if header.payload_hash != xxh3_64_intdigest(payload):
        return Flaw.DAMAGED
    return label.checksums


def _is_whole(data: bytes) -> bool:
    return data[-_HASH.size :] == _HASH.pack(xxh3_64_intdigest(data[: -_HASH.size]))
