"""Runs a trace through the proxy's queue, to modelled engines that the queue cannot see into."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pdtransfer.proxy.queue.machine import Queue
from pdtransfer.proxy.queue.scaling import Needed
from pdtransfer.proxy.queue.ticket import State, Ticket
from pdtransfer.proxy.replay.engine import Engine, Job
from pdtransfer.proxy.replay.trace import TraceRequest
from pdtransfer.proxy.routing.policies import CacheAware, Policy
from pdtransfer.proxy.routing.prompts import Outline

# A hint waits for one poll to leave its proxy, and for another to reach the next.
_HINT_S = 0.2


class Targets(NamedTuple):
    """The seconds to the first token, and the mean seconds for each later one."""

    first_token: float
    token: float


@dataclass(eq=False)
class Fleet:
    """The decoders are undivided engines if there are no prefillers."""

    prefill_engines: Sequence[Engine]
    decode_engines: Sequence[Engine]

    def prefillers(self) -> Sequence[Engine]:
        return self.prefill_engines

    def decoders(self) -> Sequence[Engine]:
        return self.decode_engines

    def may_pair(self, prefiller: Engine, decoder: Engine) -> bool:
        return True


@dataclass(kw_only=True, slots=True)
class Outcome:
    """What became of one request. One that was refused has no tokens."""

    request: TraceRequest
    # The proxy of this name has the request.
    origin: str
    ticket: Ticket[Engine]
    first_token_at: float | None = None
    last_token_at: float | None = None

    def meets(self, targets: Targets) -> bool:
        if self.first_token_at is None or self.last_token_at is None:
            return False
        later_tokens = self.request.output_tokens - 1
        return (
            self.first_token_at - self.ticket.arrived <= targets.first_token
            and self.last_token_at - self.first_token_at <= targets.token * later_tokens
        )


class _Hint(NamedTuple):
    due: float
    origin: str
    engine: Engine
    blocks: Sequence[Hashable]
    as_decoder: bool


class Run:
    def __init__(
        self,
        fleet: Fleet,
        *,
        target_s: float | None,
        token_target_s: float | None = None,
        policy: type[Policy[Any]] = CacheAware,
        proxies: int = 1,
    ) -> None:
        """The requests are dealt to so many `proxies` in turn."""
        self._fleet = fleet
        self._queues: dict[str, Queue[Engine]] = {
            origin: Queue(policy, origin=origin, target_s=target_s, token_target_s=token_target_s)
            for origin in map(str, range(proxies))
        }
        self._origins = itertools.cycle(self._queues)
        self._hints: deque[_Hint] = deque()
        self._now = 0.0
        # This heap has the end of each engine's steps. An entry is void if that end has moved.
        self._ends: list[tuple[float, int, Engine]] = []
        self._orders = itertools.count()
        self._by_ticket: dict[Ticket[Engine], Outcome] = {}
        self._by_job: dict[Job, Outcome] = {}
        # Each prefiller's job leads to this job at a decoder.
        self._next_jobs: dict[Job, Job] = {}
        for engine in (*fleet.prefill_engines, *fleet.decode_engines):
            self.report(engine)

    def report(self, engine: Engine) -> None:
        """Tell the proxies of an engine's room, and start what can start then."""
        room = engine.room()
        for queue in self._queues.values():
            queue.hear(engine, room)
            self._start(queue.advance(self._now))

    def needed(self) -> list[Needed]:
        """Return each proxy's figures for scaling."""
        return [queue.pools[""].demand.needed(self._now) for queue in self._queues.values()]

    def submit(
        self, request: TraceRequest, at: float, *, priority: int = 0, tenant: str | None = None
    ) -> None:
        """Let time pass until a request arrives. They must come in order."""
        self.run_until(at)
        ticket: Ticket[Engine] = Ticket(
            needs=self._fleet,
            arrived=at,
            priority=priority,
            tenant=tenant,
            prompt=Outline(tokens=request.prompt_tokens, blocks=list(request.hash_ids)),
        )
        origin = next(self._origins)
        self._by_ticket[ticket] = Outcome(request=request, origin=origin, ticket=ticket)
        self._queues[origin].submit(ticket, at)
        self._start(self._queues[origin].take_decided())

    def finish(self) -> list[Outcome]:
        self.run_until(float("inf"))
        return list(self._by_ticket.values())

    def run_until(self, time: float) -> None:
        while self._ends and self._ends[0][0] <= time:
            end, _, engine = heapq.heappop(self._ends)
            if end == engine.busy_until:
                self._advance_to(end)
                self._end_steps(engine)
        self._advance_to(time)

    def _advance_to(self, time: float) -> None:
        self._now = time
        while self._hints and self._hints[0].due <= time:
            hint = self._hints.popleft()
            for origin, queue in self._queues.items():
                if origin != hint.origin:
                    queue.hear_hint(hint.engine, hint.blocks, as_decoder=hint.as_decoder)

    def _tell(self, outcome: Outcome, engine: Engine, *, as_decoder: bool) -> None:
        hint = _Hint(
            due=self._now + _HINT_S,
            origin=outcome.origin,
            engine=engine,
            blocks=outcome.request.hash_ids,
            as_decoder=as_decoder,
        )
        self._hints.append(hint)

    def _start(self, tickets: list[Ticket[Engine]]) -> None:
        for ticket in tickets:
            if ticket.state is not State.STARTED or ticket.decoder is None:
                continue
            outcome = self._by_ticket[ticket]
            request = outcome.request
            is_loaded = ticket.prefiller is not None
            job = Job(
                request=request,
                origin=outcome.origin,
                output_tokens=request.output_tokens,
                is_loaded=is_loaded,
            )
            self._by_job[job] = outcome
            self._tell(outcome, ticket.decoder, as_decoder=True)
            ticket.decoder.expect(job)
            if ticket.prefiller is None:
                self._add(ticket.decoder, job)
                continue
            prefill = Job(request=request, origin=outcome.origin, output_tokens=1)
            self._next_jobs[prefill] = job
            self._tell(outcome, ticket.prefiller, as_decoder=False)
            ticket.prefiller.expect(prefill)
            self._add(ticket.prefiller, prefill)

    def _add(self, engine: Engine, job: Job) -> None:
        planned_end = engine.busy_until
        engine.add(job, self._now)
        if planned_end is None:
            engine.begin_steps(self._now)
        if engine.busy_until != planned_end:
            self._await_end(engine)

    def _await_end(self, engine: Engine) -> None:
        if engine.busy_until is not None:
            heapq.heappush(self._ends, (engine.busy_until, next(self._orders), engine))

    def _end_steps(self, engine: Engine) -> None:
        begun, ended = engine.end_steps()
        engine.begin_steps(self._now)
        self._await_end(engine)
        for job in begun:
            self._on_first_token(job)
        for job in ended:
            if outcome := self._by_job.pop(job, None):
                outcome.last_token_at = self._now
                self._queues[job.origin].end(outcome.ticket, self._now, job.output_tokens)
        self.report(engine)

    def _on_first_token(self, job: Job) -> None:
        if next_job := self._next_jobs.pop(job, None):
            ticket = self._by_job[next_job].ticket
            assert ticket.decoder is not None
            self._queues[job.origin].prefilled(ticket, self._now)
            self._add(ticket.decoder, next_job)
        else:
            outcome = self._by_job[job]
            outcome.first_token_at = self._now
            self._queues[job.origin].first_token(outcome.ticket, self._now)
