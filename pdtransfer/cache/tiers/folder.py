"""A store's folder: whose it is, its lock, and the small files beside its entries."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import stat
import uuid
import weakref

from pdtransfer.cache.format import record
from pdtransfer.cache.format.entry import VERSION
from pdtransfer.cache.format.record import Record
from pdtransfer.config import values
from pdtransfer.core.base import log
from pdtransfer.errors import ConfigError

ENTRY_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})")

_MARKER = "FORMAT"
_CHUNKS = "chunks"
# The record has two copies, since damage to one file must not undo a clear.
_RECORDS = "CLEARS", "CLEARS.copy"
# Any small file has this name while it is being written.
_PARTIAL = "FORMAT.tmp"
_MARKER_TEXT = b"pdtransfer-cache %d\n" % VERSION
_STATED_VERSION = re.compile(rb"pdtransfer-cache (\d{1,9})")
_MOST_SMALL_BYTES = 1 << 20


def folders_in(listed: str) -> list[str]:
    """Split a list of folders. A store that has commas in its name is still one folder."""
    if os.path.isdir(os.path.join(listed, _CHUNKS)):
        if "," in listed:
            log.warning(
                "%r is one folder with a store in it. Delete it to use it as a list.", listed
            )
        return [listed]
    try:
        folders = [values.folder(each) for each in listed.split(",") if each.strip()]
    except ValueError as error:
        raise ConfigError(f"local_disk or --disk: {error}") from None
    # A folder that is listed twice, under whatever names, counts once.
    by_real_path = {os.path.realpath(folder): folder for folder in folders}
    return list(by_real_path.values())


class Folder:
    """A folder's descriptors stay open until `close`, or until no thread has it any more."""

    def __init__(self, path: str) -> None:
        self._path = path
        with contextlib.ExitStack() as undo:
            os.makedirs(path, 0o700, exist_ok=True)
            self._root = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            undo.callback(os.close, self._root)
            self._lock()
            self._check_marker()
            with contextlib.suppress(FileExistsError):
                os.mkdir(_CHUNKS, 0o700, dir_fd=self._root)
            flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
            self.chunks = os.open(_CHUNKS, flags, dir_fd=self._root)
            undo.callback(os.close, self.chunks)
            if os.fstat(self.chunks).st_uid != os.geteuid():
                raise ConfigError(f"{path} is another user's cache: choose another folder")
            os.fchmod(self.chunks, 0o700)
            self.close = weakref.finalize(self, undo.pop_all().close)
            # A server's last writes come after the interpreter's exit has begun.
            self.close.atexit = False

    def is_in_place(self) -> bool:
        """Whether its path still leads to it, and not to nothing or to another folder."""
        try:
            at_path = os.stat(os.path.join(self._path, _CHUNKS))
            return os.path.samestat(at_path, os.fstat(self.chunks))
        except OSError:
            return False

    def unlock(self) -> None:
        fcntl.flock(self._root, fcntl.LOCK_UN)

    def read_record(self) -> tuple[Record, bool]:
        """Return the record, and whether its copies are alike. Raise if a read failed and no copy
        is whole, since the entries cannot be served without it."""
        copies: list[bytes | None] = []
        failure = None
        for name in _RECORDS:
            try:
                copies.append(self._read(name))
            except OSError as error:
                failure = error
        are_alike = failure is None and len(set(copies)) == 1
        for data in copies:
            whole = record.decode(data) if data else None
            if whole is not None:
                return whole, are_alike
        if failure:
            raise failure
        return Record(), are_alike

    def write_record(self, latest: Record) -> None:
        for name in _RECORDS:
            self._write(name, record.encode(latest))

    def _lock(self) -> None:
        # The lock is on the folder itself, so that nothing is created before we know whose it is.
        try:
            fcntl.flock(self._root, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"another cache server is using {self._path}: share that one through "
                "pd_cache_address, or choose another folder"
            ) from None

    def _check_marker(self) -> None:
        names = set(os.listdir(self._root)) - {"lost+found", _PARTIAL}
        if not names:
            self._write(_MARKER, _MARKER_TEXT)
            return
        text = self._read(_MARKER) or b""
        stated = _STATED_VERSION.match(text)
        version = int(stated[1]) if stated else 0
        if version > VERSION:
            raise ConfigError(
                f"{self._path} has cache format {version}, and this release reads {VERSION}. It "
                "was left alone: upgrade pdtransfer, or choose another folder. If no later release "
                f"has used it, its file {_MARKER} is damaged: delete that."
            )
        if version != VERSION and not self._looks_like_a_store(names):
            raise ConfigError(
                f"{self._path} holds files that are not this cache's, such as {min(names)!r}. "
                "They were left alone: choose an empty folder."
            )
        if text != _MARKER_TEXT:
            log.warning("cache: %s in %s is damaged, and is written anew", _MARKER, self._path)
            # The entries are of use without the marker.
            with contextlib.suppress(OSError):
                self._write(_MARKER, _MARKER_TEXT)

    def _looks_like_a_store(self, names: set[str]) -> bool:
        chunks = os.path.join(self._path, _CHUNKS)
        if not os.path.isdir(chunks):
            return False
        if files := os.listdir(chunks):
            return any(map(ENTRY_NAME.fullmatch, files))
        return names <= {_MARKER, _CHUNKS, *_RECORDS}

    def _read(self, name: str) -> bytes | None:
        """Return a small file's bytes, or None if there is no such file."""
        try:
            if not stat.S_ISREG(os.stat(name, dir_fd=self._root).st_mode):
                return None
        except FileNotFoundError:
            return None
        with open(os.open(name, os.O_RDONLY, dir_fd=self._root), "rb") as file:
            return file.read(_MOST_SMALL_BYTES)

    def _write(self, name: str, data: bytes) -> None:
        """Replace a small file in one step, so that it outlasts a loss of power."""
        with open(create(_PARTIAL, self._root), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        rename(_PARTIAL, name, self._root)
        os.fsync(self._root)


def create(name: str, folder: int) -> int:
    """Open a new, empty file for writing, whatever had its name."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        return os.open(name, flags, 0o600, dir_fd=folder)
    except FileExistsError:
        _vacate(name, folder)
        return os.open(name, flags, 0o600, dir_fd=folder)


def rename(source: str, target: str, folder: int) -> None:
    """Rename a file, whatever had its new name."""
    try:
        os.rename(source, target, src_dir_fd=folder, dst_dir_fd=folder)
    except IsADirectoryError:
        _vacate(target, folder)
        os.rename(source, target, src_dir_fd=folder, dst_dir_fd=folder)


def _vacate(name: str, folder: int) -> None:
    """Free a name of ours. A folder with that name holds someone else's files, so it is kept."""
    try:
        os.unlink(name, dir_fd=folder)
    except OSError as error:
        if error.errno != errno.EISDIR:
            raise
        os.rename(name, f"{name}.{uuid.uuid4().hex[:8]}", src_dir_fd=folder, dst_dir_fd=folder)
