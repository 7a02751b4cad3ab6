"""The SSD tier's files. docs/cache.md defines the format, which every later release must open."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pdtransfer.cache import entry
from pdtransfer.cache.entry import VERSION, Label, Name
from pdtransfer.cache.messages import ALIGNMENT
from pdtransfer.config import values
from pdtransfer.core.base import log
from pdtransfer.errors import ConfigError

FOLDER_OVERHEAD_BYTES = 4 * ALIGNMENT  # the two folders and the marker, when empty

_MARKER, _CHUNKS, _PARTIAL = "FORMAT", "chunks", "partial.tmp"
_MARKER_TEXT = re.compile(rb"pdtransfer-cache (\d{1,9})\r?\n?")
_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})")


class Unusable(ConfigError):
    """The folder cannot be opened, as when its drive has failed."""


def folders_in(listed: str) -> list[str]:
    """A store that the first release made under a name with commas is still one folder."""
    if os.path.isfile(os.path.join(listed, _MARKER)):
        if "," in listed:
            log.warning(
                "%r is one folder with a store in it. Delete it to use it as a list.", listed
            )
        return [listed]
    try:
        folders = [values.folder(each) for each in listed.split(",") if each.strip()]
    except ValueError as error:
        raise ConfigError(f"local_disk or --disk: {error}") from None
    return list({os.path.realpath(folder): folder for folder in folders}.values())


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
                raise Unusable(f"the cache cannot use {folder}: {error.strerror}") from None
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

    def write(self, label: Label, payload: memoryview, stamp: int) -> None:
        """A file gets its name only when it is whole, so a kill leaves no torn entry."""
        header, name = self._buffer(), label.name
        entry.write(header, label, payload)
        try:
            with self._open(_PARTIAL, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
                _move(os.pwritev, fd, header, payload)
                os.utime(fd, ns=(stamp, stamp))
            os.rename(_PARTIAL, _file_name(name), src_dir_fd=self._chunks, dst_dir_fd=self._chunks)
        except OSError:
            self._unlink(_PARTIAL)
            raise

    def read(self, label: Label, payload: memoryview) -> bytes | None:
        """Fill `payload`, and return the entry's checksums. None if it is missing or damaged."""
        header = self._read(label.name, payload)
        return entry.verify(header, label, payload) if header else None

    def label_of(self, name: Name) -> Label | None:
        header = self._read(name, self._buffer()[:0])
        label = entry.read(header) if header else None
        return label if label and label.name == name else None

    def delete(self, name: Name) -> bool:
        """Whether it is gone. A read-only drive refuses even a file that is not there."""
        self._unlink(_file_name(name))
        try:
            os.stat(_file_name(name), dir_fd=self._chunks, follow_symlinks=False)
        except OSError as error:
            return error.errno == errno.ENOENT
        return False

    def stamp(self, name: Name, stamp: int) -> None:
        with contextlib.suppress(OSError):
            os.utime(_file_name(name), ns=(stamp, stamp), dir_fd=self._chunks)

    def _read(self, name: Name, payload: memoryview) -> memoryview | None:
        """Returns the header."""
        try:
            with self._open(_file_name(name), os.O_RDONLY) as fd:
                _move(os.preadv, fd, self._buffer(), payload)
        except OSError:
            return None
        return self._buffer()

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
