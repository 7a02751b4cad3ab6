"""A memfd, such as the cache's RAM, handed to processes of the same user over a Unix socket.

It has no name in any file system, so it is private, does not count against /dev/shm, and is
freed when its last user ends, however that happens.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import socket
import struct
import threading

from pdtransfer.errors import ConfigError

_TIMEOUT_S = 2.0


class SharedMemory:
    def __init__(self, boot: str, nbytes: int) -> None:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if not 0 < nbytes <= total:
            raise ConfigError(
                f"the cache's RAM is {nbytes} bytes, and this machine has {total}: "
                "change --ram or max_local_cpu_size"
            )
        self._fd = os.memfd_create("pdtransfer-cache", os.MFD_CLOEXEC)
        os.fchmod(self._fd, 0o600)
        os.ftruncate(self._fd, nbytes)
        self.memory = _map(self._fd)
        self._closed = threading.Event()
        self._door = socket.socket(socket.AF_UNIX)
        self._door.bind(_name(boot))
        self._door.listen(128)
        self._thread = threading.Thread(target=self._hand_out, name="pd-cache-door", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._door.shutdown(socket.SHUT_RDWR)
        self._thread.join(_TIMEOUT_S)
        self._door.close()
        os.close(self._fd)

    def _hand_out(self) -> None:
        while True:
            try:
                guest, _ = self._door.accept()
            except OSError:
                # The door is closed, or we are out of descriptors for the moment.
                if self._closed.wait(0.05):
                    return
                continue
            with guest, contextlib.suppress(OSError):
                guest.settimeout(_TIMEOUT_S)
                if _is_same_user(guest):
                    socket.send_fds(guest, [b"1"], [self._fd])


def attach(boot: str) -> mmap.mmap | None:
    """Map the memory of that name. Return None if it is on another host or another user's."""
    try:
        with socket.socket(socket.AF_UNIX) as door:
            door.settimeout(_TIMEOUT_S)
            door.connect(_name(boot))
            if not _is_same_user(door):
                return None
            _, fds, _, _ = socket.recv_fds(door, 1, 1)
    except OSError:
        return None
    if not fds:
        return None
    try:
        return _map(fds[0])
    finally:
        os.close(fds[0])


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _map(fd: int) -> mmap.mmap:
    memory = mmap.mmap(fd, 0)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _name(boot: str) -> str:
    return f"\0pdtransfer-cache-{boot}"


def _is_same_user(peer: socket.socket) -> bool:
    _, uid, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())
