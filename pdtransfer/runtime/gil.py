"""Has Python hand over its global lock, the GIL, sooner while any of our loops runs.

A loop gives the GIL up at each socket call and each wait, some dozens of times for a request. A
thread that is computing in Python gives it back only after the switch interval, 5 ms by default.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

SWITCH_INTERVAL_S = 0.0002

_lock = threading.Lock()
_users = 0
_found_s = _set_s = 0.0


@contextlib.contextmanager
def short_switch_interval() -> Iterator[None]:
    """The last to leave puts back what the first found, unless the program has set its own."""
    global _users, _found_s, _set_s
    with _lock:
        _users += 1
        if _users == 1:
            _found_s = sys.getswitchinterval()
            sys.setswitchinterval(min(_found_s, SWITCH_INTERVAL_S))
            _set_s = sys.getswitchinterval()  # rounded to microseconds
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users and sys.getswitchinterval() == _set_s:
                sys.setswitchinterval(_found_s)
