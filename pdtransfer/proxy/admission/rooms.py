"""Asks each engine how much room it has, and for its hints. Its first worker answers at once."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from msgspec import structs

from pdtransfer.core.messages import (
    ErrorResponse,
    HintsResponse,
    Message,
    Room,
    StatusRequest,
    StatusResponse,
)
from pdtransfer.errors import NotAllowed
from pdtransfer.proxy.admission.hints import Hints
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.fleet.roster import Roster
from pdtransfer.proxy.queue.machine import Queue
from pdtransfer.runtime.network.proxy_link import ProxyLink

TICK_S = 0.1
_CALM_S = 0.9  # An engine whose news are not urgent is asked about once a second.
_MOST_ASKED_AT_ONCE = 32  # So a large fleet is asked less often, and costs no more.
_SILENCE_S = 3.0
# A new engine is given little until it answers, or all that waits would go to it at once.
_FIRST_GUESS = Room(seats=16, step_tokens=8192, kv_tokens=1 << 40, free_tokens=1 << 40)


@dataclass(slots=True)
class _Watch:
    asked_at: float = -math.inf
    # The oldest question that has no answer yet was asked at this time.
    unanswered_since: float = math.inf
    status: StatusResponse | None = None
    # The engine was last seen at this time to be paused, or at work on several requests.
    busy_at: float = -math.inf


class Rooms:
    def __init__(self, roster: Roster, link: ProxyLink, hints: Hints, queue: Queue[Engine]) -> None:
        self._roster = roster
        self._link = link
        self._hints = hints
        self._queue = queue
        self._watches: dict[Engine, _Watch] = {}

    def renew(self, engine: Engine) -> None:
        """Begin anew with an engine that has changed, or end with one that has left."""
        self._watches.pop(engine, None)
        self._hints.end(engine)
        is_listed = engine in self._roster.engines.values()
        if is_listed and engine.is_healthy and engine.description.ping_ports:
            self._watches[engine] = _Watch()
            self._hints.begin(engine)
            self._queue.hear(engine, _FIRST_GUESS, is_guess=True)
            self._ask(engine, monotonic())

    def is_reporting(self, engine: Engine) -> bool:
        watch = self._watches.get(engine)
        return bool(watch and watch.status and watch.status.room)

    def busy_at(self, engine: Engine) -> float:
        """Return when the engine last had a sound reason to keep a request waiting."""
        watch = self._watches.get(engine)
        return watch.busy_at if watch else -math.inf

    def ask(self, is_urgent: Callable[[Engine], bool]) -> bool:
        """Ask the engines that are due. Return whether any was."""
        now = monotonic()
        due = [
            engine
            for engine, watch in self._watches.items()
            if now - watch.asked_at > _CALM_S or is_urgent(engine)
        ]
        stalest = heapq.nsmallest(_MOST_ASKED_AT_ONCE, due, lambda x: self._watches[x].asked_at)
        for engine in stalest:
            self._ask(engine, now)
        return bool(due)

    def _ask(self, engine: Engine, now: float) -> None:
        watch = self._watches[engine]
        if now - watch.unanswered_since > _SILENCE_S:
            self._queue.hear(engine, _limits_alone(watch.status))
        watch.asked_at = now
        watch.unanswered_since = min(watch.unanswered_since, now)
        host, port = engine.description.ping_ports[0]
        hear = functools.partial(self._hear, engine)
        self._link.poll(host, port, StatusRequest(), hear)
        if request := self._hints.request_for(engine):
            self._link.poll(host, port, request, hear)

    def _hear(self, engine: Engine, reply: Message) -> None:
        if isinstance(reply, StatusResponse):
            self._hear_status(engine, reply)
        elif isinstance(reply, HintsResponse):
            self._hints.hear(engine, reply)
        elif isinstance(reply, ErrorResponse) and reply.error.code == NotAllowed.code:
            self._hints.end(engine)  # An engine tells another user's proxy nothing of its prompts.

    def _hear_status(self, engine: Engine, status: StatusResponse) -> None:
        watch = self._watches.get(engine)
        if watch is None:
            return
        if room := status.room:
            has_stepped = watch.status is not None and status.steps != watch.status.steps
            requests = sum(tally.requests for tally in room.tallies.values())
            if room.is_paused or (has_stepped and requests > 1):
                watch.busy_at = monotonic()
        watch.status = status
        watch.unanswered_since = math.inf
        self._queue.hear(engine, status.room)


def _limits_alone(status: StatusResponse | None) -> Room | None:
    """Keep what still holds of a silent engine's last report. The queue then counts for itself."""
    if status is None or status.room is None:
        return None
    room = status.room
    return structs.replace(room, free_tokens=room.kv_tokens, is_paused=False, tallies={})
