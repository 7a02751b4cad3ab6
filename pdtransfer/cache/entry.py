"""The header of a stored chunk, on the SSD and in the remote store. docs/cache.md defines it."""

from __future__ import annotations

import struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from pdtransfer.cache.messages import ALIGNMENT

VERSION = 1  # of a store, and of a raw entry in it
COMPRESSED_VERSION = 2
HEADER_BYTES = ALIGNMENT

Name = bytes  # of a stored chunk: its shard's 16 bytes, and then its key's
Epoch = tuple[int, int]  # the fleet's latest clear of everything, and of one model; 0 for none

_MAGIC = b"PDTCHUNK"
# The magic, the version, the checksums' length, the name, the payload's length and hash, the
# checksums, the epoch, and the description's length. The first release leaves the last two zero.
_FIELDS = struct.Struct("<8sII32sQQ2048sQQI")
_HASH = struct.Struct("<Q")


class Label(NamedTuple):
    """What a header says of its chunk."""

    name: Name
    epoch: Epoch
    description: bytes  # of its shard, or empty
    checksums: bytes = b""
    version: int = VERSION


def write(header: memoryview, label: Label, payload: memoryview) -> None:
    name, epoch, description, sums, version = label
    header[:] = bytes(HEADER_BYTES)
    about = len(sums), name, len(payload), xxh3_64_intdigest(payload), sums
    _FIELDS.pack_into(header, 0, _MAGIC, version, *about, *epoch, len(description))
    header[_FIELDS.size : _FIELDS.size + len(description)] = description
    header[-_HASH.size :] = _HASH.pack(xxh3_64_intdigest(header[: -_HASH.size]))


def read(header: memoryview) -> Label | None:
    """None if it is damaged, or of an unknown version."""
    magic, version, count, name, _, _, sums, first, second, length = _FIELDS.unpack_from(header)
    is_whole = header[-_HASH.size :] == _HASH.pack(xxh3_64_intdigest(header[: -_HASH.size]))
    if not is_whole or magic != _MAGIC or version not in (VERSION, COMPRESSED_VERSION):
        return None
    description = bytes(header[_FIELDS.size : _FIELDS.size + length])
    return Label(name, (first, second), description, sums[:count], version)


def verify(header: memoryview, wanted: Label, payload: memoryview) -> bytes | None:
    """The chunk's checksums, if this is the wanted chunk and all of it is whole."""
    label = read(header)
    if label is None or (label.name, label.epoch) != (wanted.name, wanted.epoch):
        return None
    is_whole = _FIELDS.unpack_from(header)[4:6] == (len(payload), xxh3_64_intdigest(payload))
    return label.checksums if is_whole and label.version == wanted.version else None
