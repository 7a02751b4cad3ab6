"""Digests of every byte of the tensors in a file, and the notes that save reading it again."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import socket
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec
from filelock import FileLock

_MAX_HEADER_BYTES = 100_000_000  # This is the safetensors format's own limit.
_SEGMENT_BYTES = 32 << 20  # A thread hashes this much at a time. It is part of the digest.
_READ_BYTES = 1 << 20
_MOST_THREADS = 16
_SLOWEST_BYTES_PER_S = 50e6

# Each of these says that weights cannot be read, as when a file is missing or its header is bad.
UNREADABLE = (OSError, RuntimeError, ValueError, KeyError, TypeError, AttributeError)

# A file that changed this recently could change again and keep its times.
SETTLING_S = 2.0
# On these file systems every write moves a file's change time, and no program can set it. That is
# not so on tmpfs under mmap, in a read-only image, or behind FUSE.
_KEEP_CHANGE_TIMES = "btrfs ceph ext3 ext4 f2fs gpfs lustre nfs nfs4 overlay xfs zfs".split()
# A note only saves time, so one that is torn, or cannot be read or locked, is none.
_NO_NOTE = (OSError, NotImplementedError, msgspec.MsgspecError)


class Stamp(NamedTuple):
    """What the file system says of a file, and says otherwise once the file has changed."""

    device: int
    inode: int
    nbytes: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, file: Path) -> Stamp:
        with file.open("rb") as opened:  # NFS asks its server only when a file is opened.
            status = os.fstat(opened.fileno())
        return cls(
            device=status.st_dev,
            inode=status.st_ino,
            nbytes=status.st_size,
            modified_ns=status.st_mtime_ns,
            changed_ns=status.st_ctime_ns,
        )

    @property
    def is_settled(self) -> bool:
        return time.time() - self.changed_ns / 1e9 > SETTLING_S


class Tensor(NamedTuple):
    name: str
    label: str  # The label has its name, dtype and shape.
    offset: int
    nbytes: int


class _Note(msgspec.Struct):
    stamp: Stamp
    digests: list[bytes]


def tensors_in(file: Path) -> list[Tensor]:
    """List a file's tensors. A file in any other format than safetensors counts as one."""
    whole = [Tensor(name="", label="", offset=0, nbytes=file.stat().st_size)]
    if file.suffix != ".safetensors":
        return whole
    with file.open("rb") as data:
        header_bytes = int.from_bytes(data.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            return whole
        header = json.loads(data.read(header_bytes))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        label = f"{name} {entry['dtype']} {entry['shape']}"
        offset = 8 + header_bytes + start
        tensors.append(Tensor(name=name, label=label, offset=offset, nbytes=end - start))
    return sorted(tensors, key=lambda tensor: tensor.offset)


def read_digests(file: Path) -> list[bytes]:
    """Read the whole file, and return a SHA-256 digest for each of its tensors."""
    tensors = tensors_in(file)
    segments = [_segments(tensor) for tensor in tensors]
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    digests = []
    with file.open("rb") as data, ThreadPoolExecutor(threads, "pd-digest") as pool:
        hashed = pool.map(lambda each: _hash(data.fileno(), each), itertools.chain(*segments))
        for tensor, own in zip(tensors, segments, strict=True):
            label = sha256(tensor.label.encode()).digest()
            digests.append(sha256(b"".join([label, *itertools.islice(hashed, len(own))])).digest())
    return digests


def remembered_digests(file: Path) -> list[bytes]:
    """Return `read_digests`, from a note if the file is sure to be unchanged since that was made.

    Of the ranks that start together on a host, one reads the file and the others find its note.
    """
    file = file.resolve()
    if _file_system(file) not in _KEEP_CHANGE_TIMES:
        return read_digests(file)
    with contextlib.ExitStack() as held:
        path = _notes_folder() / sha256(os.fsencode(file)).hexdigest()
        patience_s = 10 + file.stat().st_size / _SLOWEST_BYTES_PER_S
        # Hosts may share the folder, and should not wait for each other.
        lock = FileLock(f"{path}.{socket.gethostname()}.lock", timeout=patience_s)
        with contextlib.suppress(*_NO_NOTE):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(lock)
            note = msgspec.msgpack.decode(path.read_bytes(), type=_Note)
            if note.stamp == Stamp.of(file):
                return note.digests
        stamp = Stamp.of(file)
        was_settled = stamp.is_settled
        digests = read_digests(file)
        if was_settled and stamp == Stamp.of(file):
            with contextlib.suppress(OSError):
                path.write_bytes(msgspec.msgpack.encode(_Note(stamp=stamp, digests=digests)))
        return digests


def joined(digests: Iterable[bytes]) -> str:
    """Return one digest for several, in whatever order they come."""
    return sha256(b"".join(sorted(digests))).hexdigest()[:32]


def _segments(tensor: Tensor) -> list[range]:
    end = tensor.offset + tensor.nbytes
    starts = range(tensor.offset, end, _SEGMENT_BYTES)
    return [range(start, min(start + _SEGMENT_BYTES, end)) for start in starts]


def _hash(descriptor: int, segment: range) -> bytes:
    digest = sha256()
    buffer = memoryview(bytearray(min(len(segment), _READ_BYTES)))
    offset = segment.start
    while offset < segment.stop:
        count = os.preadv(descriptor, [buffer[: segment.stop - offset]], offset)
        if not count:
            raise OSError("the file ends before its last tensor")
        digest.update(buffer[:count])
        offset += count
    return digest.digest()


def _notes_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "pdtransfer", "digests-1")


def _file_system(file: Path) -> str | None:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_bytes().splitlines()]
    kinds = {Path(os.fsdecode(row[1]).replace("\\040", " ")): row[2].decode() for row in mounts}
    return next((kinds[place] for place in (file, *file.parents) if place in kinds), None)
