"""Tells when the proxy itself has run out of descriptors, which is no engine's fault."""

from __future__ import annotations

import errno
import os

# This is the cause of a call that failed for want of a descriptor.
SHORTAGE = "shortage"
ADVICE = "the proxy has run out of descriptors, and needs a higher `ulimit -n`"
_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_SPARE = 8


def are_short() -> bool:
    """Try to open a few. ZeroMQ and the resolver do not say when that is why they fail."""
    opened = []
    try:
        for _ in range(_SPARE):
            opened.append(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in _ERRNOS
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return False


def explain(error: BaseException) -> bool:
    """Tell whether a shortage is why a connection could not be opened."""
    return getattr(error, "errno", None) in _ERRNOS or are_short()
