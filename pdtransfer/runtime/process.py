"""Proof that a process on this host has ended, which is what lets its pages out of quarantine."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from pdtransfer.core.messages import Process


class _Status(NamedTuple):
    started: int
    # The process is a zombie, with no thread left running.
    has_ended: bool


def this_process() -> Process | None:
    host = _host()
    status = _status("self")
    if host is None or status is None:
        return None
    return Process(host=host, pid=os.getpid(), started=status.started)


def is_gone(process: Process) -> bool:
    """Whether a process is known to have ended. That of another host never is."""
    if process.host != _host():
        return False
    try:
        os.kill(process.pid, 0)
    except ProcessLookupError:
        return True
    except (PermissionError, OverflowError):
        pass
    status = _status(str(process.pid))
    return status is not None and (status.started != process.started or status.has_ended)


def _host() -> str | None:
    """Name the space in which our process ids mean something: this boot, this pid namespace."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            # /proc shows another namespace.
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return None


def _status(pid: str) -> _Status | None:
    try:
        # The fields are counted from after the command's name, which may hold anything.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        is_zombie = fields[0] in (b"Z", b"X")
        threads = int(fields[17])
        return _Status(started=int(fields[19]), has_ended=is_zombie and threads <= 1)
    except (OSError, IndexError, ValueError):
        return None
