"""The SSD tier's files. docs/cache.md defines the format, which every later release must open."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from pdtransfer.cache.messages import ALIGNMENT
from pdtransfer.cache.tiers import Name
from pdtransfer.errors import ConfigError

VERSION = 1
FOLDER_OVERHEAD_BYTES = 4 * ALIGNMENT  # the two folders and the marker, when empty

_MARKER, _CHUNKS, _PARTIAL = "FORMAT", "chunks", "partial.tmp"
_MARKER_TEXT = re.compile(rb"pdtransfer-cache (\d{1,9})\r?\n?")
_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})")
_MAGIC = b"PDTCHUNK"
# The magic, the version, the length of the checksums, the shard, the key, the payload's length
# and its hash. The checksums follow, and the header's last 8 bytes are the hash of the rest of it.
_HEADER = struct.Struct("<8sII32sQQ")
_HASH = struct.Struct("<Q")


class Found(NamedTuple):
    stamp: int
    name: Name
    size: int


class Disk:
    """Any thread may read. One thread at a time may change things."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.direct = hasattr(os, "O_DIRECT")
        self._buffers = threading.local()
        with contextlib.ExitStack() as undo:
            try:
                os.makedirs(folder, 0o700, exist_ok=True)
                self._root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                undo.callback(os.close, self._root)
                self._lock()
                self._check_marker()
                with contextlib.suppress(FileExistsError):
                    os.mkdir(_CHUNKS, 0o700, dir_fd=self._root)
                flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
                self._chunks = os.open(_CHUNKS, flags, dir_fd=self._root)
                undo.callback(os.close, self._chunks)
                if os.fstat(self._chunks).st_uid != os.geteuid():
                    raise ConfigError(f"{folder} is another user's cache: choose another folder")
                os.fchmod(self._chunks, 0o700)
            except OSError as error:
                raise ConfigError(f"the cache cannot use {folder}: {error.strerror}") from None
            self._unlink(_PARTIAL)
            self.close = undo.pop_all().close

    def scan(self) -> Iterator[Found]:
        """The entries, by name and size alone. Each is checked when it is read."""
        with os.scandir(self._chunks) as files:
            for file in files:
                if (match := _NAME.fullmatch(file.name)) and file.is_file(follow_symlinks=False):
                    status = file.stat(follow_symlinks=False)
                    size = status.st_size - ALIGNMENT
                    if size > 0 and not size % ALIGNMENT:
                        yield Found(status.st_mtime_ns, bytes.fromhex(match[1] + match[2]), size)
                    else:
                        self._unlink(file.name)

    def write(self, name: Name, payload: memoryview, sums: bytes, stamp: int) -> None:
        """A file gets its name only when it is whole, so a kill leaves no torn entry."""
        header = self._buffer()
        header[:] = bytes(ALIGNMENT)
        digest = xxh3_64_intdigest(payload)
        _HEADER.pack_into(header, 0, _MAGIC, VERSION, len(sums), name, len(payload), digest)
        header[_HEADER.size : _HEADER.size + len(sums)] = sums
        header[-_HASH.size :] = _HASH.pack(xxh3_64_intdigest(header[: -_HASH.size]))
        try:
            with self._open(_PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
                _move(os.pwritev, fd, header, payload)
                os.utime(fd, ns=(stamp, stamp))
            os.rename(_PARTIAL, _file_name(name), src_dir_fd=self._chunks, dst_dir_fd=self._chunks)
        except OSError:
            self._unlink(_PARTIAL)
            raise

    def read(self, name: Name, payload: memoryview) -> bytes | None:
        """Fill `payload`, and return the entry's checksums. None if it is missing or damaged."""
        header = self._buffer()
        try:
            with self._open(_file_name(name), os.O_RDONLY) as fd:
                _move(os.preadv, fd, header, payload)
        except OSError:
            return None
        magic, version, length, *fields = _HEADER.unpack_from(header)
        whole = (
            header[-_HASH.size :] == _HASH.pack(xxh3_64_intdigest(header[: -_HASH.size]))
            and (magic, version) == (_MAGIC, VERSION)
            and fields == [name, len(payload), xxh3_64_intdigest(payload)]
        )
        return bytes(header[_HEADER.size : _HEADER.size + length]) if whole else None

    def delete(self, name: Name) -> None:
        self._unlink(_file_name(name))

    def stamp(self, name: Name, stamp: int) -> None:
        with contextlib.suppress(OSError):
            os.utime(_file_name(name), ns=(stamp, stamp), dir_fd=self._chunks)

    def _lock(self) -> None:
        # On the folder itself, so that nothing is created before we know whose it is.
        try:
            fcntl.flock(self._root, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"another cache server is using {self.folder}: share that one through "
                "pd_cache_address, or choose another folder"
            ) from None

    def _check_marker(self) -> None:
        marker, partial = os.path.join(self.folder, _MARKER), f"{_MARKER}.tmp"
        names = set(os.listdir(self._root)) - {"lost+found", partial}
        if not names:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            with open(os.open(partial, flags, 0o600, dir_fd=self._root), "wb") as file:
                file.write(b"pdtransfer-cache %d\n" % VERSION)
                file.flush()
                os.fsync(file.fileno())
            return os.rename(os.path.join(self.folder, partial), marker)
        match = None
        if os.path.isfile(marker):
            with open(marker, "rb") as text:
                match = _MARKER_TEXT.fullmatch(text.read(64))
        if match is None:
            raise ConfigError(
                f"{self.folder} holds files that are not this cache's, such as {min(names)!r}. "
                "They were left alone: choose an empty folder."
            )
        if int(match[1]) != VERSION:
            raise ConfigError(
                f"{self.folder} has cache format {int(match[1])}, and this release reads "
                f"{VERSION}. It was left alone: upgrade pdtransfer, or choose another folder."
            )

    @contextlib.contextmanager
    def _open(self, name: str, flags: int) -> Iterator[int]:
        fd = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._chunks)
        try:
            if self.direct:
                try:
                    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
                except OSError:
                    self.direct = False
            yield fd
        finally:
            os.close(fd)

    def _unlink(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=self._chunks)

    def _buffer(self) -> memoryview:
        if not hasattr(self._buffers, "header"):
            self._buffers.header = memoryview(mmap.mmap(-1, ALIGNMENT, mmap.MAP_PRIVATE))
        header: memoryview = self._buffers.header
        return header


def _file_name(name: Name) -> str:
    return name.hex("-", len(name) // 2)


def _move(call: Callable[..., int], fd: int, header: memoryview, payload: memoryview) -> None:
    """Read or write all of both buffers, which one call may not."""
    done, total = 0, ALIGNMENT + len(payload)
    while done < total:
        rest = [header[done:], payload] if done < ALIGNMENT else [payload[done - ALIGNMENT :]]
        moved = call(fd, rest, done)
        if not moved:
            raise OSError(errno.EIO, "the file ends early")
        done += moved
