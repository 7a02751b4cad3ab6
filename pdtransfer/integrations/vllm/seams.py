"""The seams into vLLM's scheduler, for which it has no hook. Each is checked at start-up.

Unlike the events in hooks.py, none guards against wrong KV. So an engine whose vLLM lacks one
still starts, and says in its log what it does less well.
"""

from __future__ import annotations

import functools
import logging
from typing import Any

from pdtransfer.errors import ConfigError
from pdtransfer.integrations.vllm import hooks

log = logging.getLogger("pdtransfer.vllm")

_SEAMS = "pd_seams"  # It is an attribute of the scheduler's KV cache manager.


class Seams:
    """One connector's view of its scheduler."""

    def __init__(self, manager: Any) -> None:
        """`manager` is the KV cache manager, by which a scheduler finds its own seams."""
        from vllm.v1.core.sched.scheduler import Scheduler

        self.is_paused = False
        setattr(manager, _SEAMS, [*getattr(manager, _SEAMS, ()), self])
        _watch_pauses(Scheduler)


def _seams_of(scheduler: Any) -> list[Seams]:
    return getattr(scheduler.kv_cache_manager, _SEAMS, [])


@functools.cache
def _watch_pauses(scheduler_class: Any) -> None:
    def has_set(_: object, scheduler: Any, pause_state: Any) -> None:
        for seams in _seams_of(scheduler):
            seams.is_paused = pause_state.name != "UNPAUSED"

    try:
        hooks.checked_method(scheduler_class, "set_pause_state", "pause_state")
    except ConfigError:
        log.warning("this vLLM's pauses cannot be seen, so peers take a paused engine for frozen")
        return
    hooks.wrap(scheduler_class, "set_pause_state", after=has_set)
