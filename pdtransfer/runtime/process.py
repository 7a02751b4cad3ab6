"""Proof that a process on this host has ended, which is what lets its pages out of quarantine."""

from __future__ import annotations

import os
from pathlib import Path

from pdtransfer.core.messages import Process


def this_process() -> Process | None:
    host = _host()
    status = _status("self")
    return Process(host, os.getpid(), status[0]) if host and status else None


def is_gone(process: Process) -> bool:
    """False when it lives, and also when that cannot be known from here."""
    if process.host != _host():
        return False
    try:
        os.kill(process.pid, 0)
    except ProcessLookupError:
        return True
    except (PermissionError, OverflowError):
        pass
    status = _status(str(process.pid))
    return status is not None and (status[0] != process.started or status[1])


def _host() -> str | None:
    """Names the space in which our process ids mean something: this boot, this pid namespace."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None  # /proc shows another namespace
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return None


def _status(pid: str) -> tuple[int, bool] | None:
    """When a process started, and whether it is a zombie with no thread left running."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return int(fields[19]), fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    except (OSError, IndexError, ValueError):
        return None
