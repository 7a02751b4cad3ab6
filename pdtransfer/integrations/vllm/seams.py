"""The seams into vLLM's scheduler, for which it has no hook. Each is checked at start-up.

Unlike the events in hooks.py, none guards against wrong KV. So an engine whose vLLM lacks one
still starts, and says in its log what it does less well.
"""

from __future__ import annotations

import functools
import logging
import weakref
from typing import Any

from pdtransfer.errors import ConfigError
from pdtransfer.integrations.vllm import hooks

log = logging.getLogger("pdtransfer.vllm")

_SEAMS = "pd_seams"  # It is an attribute of the scheduler's KV cache manager.
# vLLM keeps a loading request's reservation in the first. From 0.36 on it may be in the second.
_INFLIGHT = "_inflight_prefills"
_PARKED = "_parked_reserved_blocks"


class Seams:
    """One connector's view of its scheduler."""

    def __init__(self, manager: Any) -> None:
        """`manager` is the KV cache manager, by which a scheduler finds its own seams."""
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.engine.core import EngineCore, EngineCoreProc

        self.is_paused = False
        # The pause takes effect only when the requests that have blocks have ended.
        self.pause_drains = False
        # The pause ends in a reset, which needs all blocks free. Unless we see otherwise, it may.
        self.pause_clears = True
        # The scheduler is known from its first request on, if its reservations are as we expect.
        self.scheduler: Any = None
        setattr(manager, _SEAMS, [*getattr(manager, _SEAMS, ()), self])
        _watch_pause_state(Scheduler)
        _watch_pause_calls(EngineCore)
        _watch_pause_calls(EngineCoreProc)
        _find_reservations(Scheduler)

    @property
    def can_unreserve(self) -> bool:
        return self.scheduler is not None

    def unreserve(self, request: Any) -> None:
        """A request has given its blocks back, but vLLM goes on reserving its whole prompt.

        vLLM 0.36 reserves it anew when it hears of the load's end, so this must come after that.
        """
        getattr(self.scheduler, _INFLIGHT).discard(request)
        if hasattr(self.scheduler, _PARKED):
            self.scheduler._unreserve_parked(request)


def _seams_of(scheduler: Any) -> list[Seams]:
    return getattr(scheduler.kv_cache_manager, _SEAMS, [])


def _fits(owner: Any, name: str, first_parameters: str) -> bool:
    try:
        hooks.checked_method(owner, name, first_parameters)
    except ConfigError:
        return False
    return True


@functools.cache
def _watch_pause_state(scheduler_class: Any) -> None:
    def has_set(_: object, scheduler: Any, pause_state: Any) -> None:
        for seams in _seams_of(scheduler):
            seams.is_paused = pause_state.name != "UNPAUSED"
            seams.pause_drains = pause_state.name == "PAUSED_NEW"

    if _fits(scheduler_class, "set_pause_state", "pause_state"):
        hooks.wrap(scheduler_class, "set_pause_state", after=has_set)
    else:
        log.warning("this vLLM's pauses cannot be seen, so they wait for transfers, or end them")


@functools.cache
def _watch_pause_calls(core_class: Any) -> None:
    def will_pause(core: Any, mode: str = "", clear_cache: bool = True, *_: Any, **__: Any) -> None:
        for seams in _seams_of(core.scheduler):
            seams.pause_clears = clear_cache

    if "pause_scheduler" not in vars(core_class):
        return
    if _fits(core_class, "pause_scheduler", "mode clear_cache"):
        hooks.wrap(core_class, "pause_scheduler", before=will_pause)
    else:
        log.warning("this vLLM's pauses end waiting transfers, even without clear_cache")


@functools.cache
def _find_reservations(scheduler_class: Any) -> None:
    def will_add(scheduler: Any, request: Any) -> None:
        for seams in _seams_of(scheduler):
            seams.scheduler = weakref.proxy(scheduler)

    if _reserves_as_expected(scheduler_class) and _fits(scheduler_class, "add_request", "request"):
        hooks.wrap(scheduler_class, "add_request", before=will_add)
    else:
        log.warning(
            "this vLLM's scheduler cannot take a load's blocks back, so a decoder computes each "
            "prompt that its prefiller preempts"
        )


def _reserves_as_expected(scheduler_class: Any) -> bool:
    """Tell whether vLLM sums its reservations only from what `Seams.unreserve` empties."""
    summing = getattr(scheduler_class, "_inflight_prefill_reserved_blocks", None)
    if summing is None:
        return False
    read = {name for name in summing.__code__.co_names if name.startswith("_")}
    if _PARKED in read and _fits(scheduler_class, "_unreserve_parked", "request"):
        read.remove(_PARKED)
    return read == {_INFLIGHT}
