"""The SSD tier's entries. docs/formats.md defines the format, which later releases must open."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator

from pdtransfer.cache.format import entry
from pdtransfer.cache.format.entry import HEADER_BYTES, Flaw, Header, Label, Name
from pdtransfer.cache.format.messages import ALIGNMENT
from pdtransfer.cache.format.shards import SHARD_BYTES
from pdtransfer.cache.tiers.drives import File, Stock
from pdtransfer.cache.tiers.folder import ENTRY_NAME, Folder, create, rename

# The two folders and the marker take so much when they are empty.
FOLDER_OVERHEAD_BYTES = 4 * ALIGNMENT

_PARTIAL = "partial.tmp"
# A survey gives up on one shard and size after so many headers that tell it nothing.
_MOST_HEADERS_IN_VAIN = 8


class Disk:
    """Any thread may read. One thread at a time may change things. A failed call raises OSError."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.root = Folder(folder)
        self.close = self.root.close
        self.direct = hasattr(os, "O_DIRECT")
        self._chunks = self.root.chunks
        self._buffers = threading.local()
        self._unlink(_PARTIAL)

    def survey(self) -> Stock:
        """List the entries, and read one header for each shard and size.

        That finds each file which is cut short or has grown, before its size counts against the
        limit. The rest is checked when it is read.
        """
        record, are_copies_alike = self.root.read_record()
        files = self._scan()
        alike: dict[tuple[bytes, int], list[File]] = {}
        for file in reversed(files):
            alike.setdefault((file.name[:SHARD_BYTES], file.nbytes), []).append(file)
        labels = list(filter(None, map(self._first_label, alike.values())))
        return Stock(
            files=[file for file in files if file.flaw is not Flaw.DAMAGED],
            damaged=[file.name for file in files if file.flaw is Flaw.DAMAGED],
            labels=labels,
            record=record,
            are_copies_alike=are_copies_alike,
        )

    def write(self, label: Label, payload: memoryview, stamp: int) -> None:
        """A file gets its name only when it is whole, so a kill leaves no torn entry."""
        header = self._buffer()
        entry.write(header, label, payload)
        try:
            with _closing(create(_PARTIAL, self._chunks)) as fd:
                self._make_direct(fd)
                _move(os.pwritev, fd, header, payload)
                os.utime(fd, ns=(stamp, stamp))
            rename(_PARTIAL, _file_name(label.name), self._chunks)
        except OSError:
            self._unlink(_PARTIAL)
            raise

    def read(self, label: Label, payload: memoryview) -> bytes | Flaw:
        """Fill `payload`, and return the entry's checksums."""
        header = self._read(label.name, payload)
        return header if isinstance(header, Flaw) else entry.verify(header, label, payload)

    def delete(self, name: Name) -> bool:
        """Delete an entry, and return whether it is gone."""
        self._unlink(_file_name(name))
        # The unlink's error would not tell: a read-only drive refuses even a file that is absent.
        try:
            status = os.stat(_file_name(name), dir_fd=self._chunks, follow_symlinks=False)
        except OSError as error:
            return error.errno == errno.ENOENT
        return not stat.S_ISREG(status.st_mode)

    def stamp(self, name: Name, stamp: int) -> None:
        with contextlib.suppress(OSError):
            os.utime(_file_name(name), ns=(stamp, stamp), dir_fd=self._chunks)

    def free_bytes(self) -> int:
        """Return how much the file system says that it can still take."""
        status = os.fstatvfs(self._chunks)
        has_inodes = status.f_favail or not status.f_files
        return status.f_bavail * status.f_frsize if has_inodes else 0

    def _scan(self) -> list[File]:
        files = []
        now = time.time_ns()
        with os.scandir(self._chunks) as listing:
            for found in listing:
                match = ENTRY_NAME.fullmatch(found.name)
                if match is None:
                    continue
                file = File(name=bytes.fromhex(match[1] + match[2]), nbytes=0)
                try:
                    status = found.stat(follow_symlinks=False)
                except OSError:
                    file.flaw = Flaw.UNREAD
                else:
                    if not stat.S_ISREG(status.st_mode):
                        continue
                    file.nbytes = max(status.st_size - HEADER_BYTES, 0)
                    file.stamp = status.st_mtime_ns
                files.append(file)
        files.sort(key=lambda file: file.stamp)
        for file in reversed(files):
            if file.stamp <= now:
                break
            # A time in the future would keep the file's whole drive from eviction.
            file.stamp = now
        return files

    def _first_label(self, files: list[File]) -> Label | None:
        """Return the first label that can be read, and note the flaws of the files before it."""
        in_vain = 0
        for file in files:
            try:
                header = self._read(file.name, self._buffer()[:0])
            except OSError:
                header = Flaw.UNREAD
            if isinstance(header, Header):
                return header.label
            file.flaw = header
            if header is not Flaw.DAMAGED:
                in_vain += 1
            if in_vain == _MOST_HEADERS_IN_VAIN:
                break
        return None

    def _read(self, name: Name, payload: memoryview) -> Header | Flaw:
        """Read an entry's header, and also its payload if that has the size of `payload`."""
        # Without O_NONBLOCK, a pipe with the file's name would block the open.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            fd = os.open(_file_name(name), flags, dir_fd=self._chunks)
        except FileNotFoundError:
            return Flaw.GONE
        with _closing(fd):
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                return Flaw.GONE
            if status.st_size < HEADER_BYTES:
                return Flaw.DAMAGED
            fits = status.st_size == HEADER_BYTES + len(payload)
            self._make_direct(fd)
            _move(os.preadv, fd, self._buffer(), payload if fits else payload[:0])
        return entry.read(bytes(self._buffer()), name, status.st_size)

    def _make_direct(self, fd: int) -> None:
        if self.direct:
            try:
                fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
            except OSError:
                self.direct = False

    def _unlink(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=self._chunks)

    def _buffer(self) -> memoryview:
        if not hasattr(self._buffers, "header"):
            self._buffers.header = memoryview(mmap.mmap(-1, HEADER_BYTES, mmap.MAP_PRIVATE))
        header: memoryview = self._buffers.header
        return header


@contextlib.contextmanager
def _closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def _file_name(name: Name) -> str:
    return name.hex("-", len(name) // 2)


def _move(call: Callable[..., int], fd: int, header: memoryview, payload: memoryview) -> None:
    """Read or write all of both buffers, which one call may not."""
    done = 0
    total = HEADER_BYTES + len(payload)
    while done < total:
        is_in_header = done < HEADER_BYTES
        rest = [header[done:], payload] if is_in_header else [payload[done - HEADER_BYTES :]]
        moved = call(fd, rest, done)
        if not moved:
            raise OSError(errno.EIO, "the file ends early")
        done += moved
