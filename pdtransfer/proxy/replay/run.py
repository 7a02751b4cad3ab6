"""Runs a trace through the proxy's queue, to modelled engines that the queue cannot see into."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pdtransfer.proxy.queue.machine import Queue
from pdtransfer.proxy.queue.ticket import State, Ticket
from pdtransfer.proxy.replay.engine import ORIGIN, Engine, Job
from pdtransfer.proxy.replay.trace import TraceRequest
from pdtransfer.proxy.routing.policies import CacheAware, Policy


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


class Run:
    def __init__(
        self, fleet: Fleet, *, target_s: float | None, policy: type[Policy[Any]] = CacheAware
    ) -> None:
        self._fleet = fleet
        self._queue: Queue[Engine] = Queue(policy, origin=ORIGIN, target_s=target_s)
        self._now = 0.0
        # This heap has the end of each engine's steps. An entry is void if that end has moved.
        self._ends: list[tuple[float, int, Engine]] = []
        self._orders = itertools.count()
        self._by_ticket: dict[Ticket[Engine], Outcome] = {}
        self._by_job: dict[Job, Outcome] = {}
        # Each prefiller's job leads to this job at a decoder.
        self._next_jobs: dict[Job, Job] = {}
        for engine in (*fleet.prefill_engines, *fleet.decode_engines):
            self._queue.hear(engine, engine.room())

    def submit(
        self, request: TraceRequest, at: float, *, priority: int = 0, tenant: str | None = None
    ) -> None:
        """Let time pass until a request arrives. They must come in order."""
        self._run_until(at)
        self._now = at
        ticket: Ticket[Engine] = Ticket(
            needs=self._fleet,
            arrived=at,
            priority=priority,
            tenant=tenant,
            tokens=request.prompt_tokens,
            blocks=request.hash_ids,
        )
        self._by_ticket[ticket] = Outcome(request=request, ticket=ticket)
        self._queue.submit(ticket, at)
        self._start(self._queue.take_decided())

    def finish(self) -> list[Outcome]:
        self._run_until(float("inf"))
        return list(self._by_ticket.values())

    def _run_until(self, time: float) -> None:
        while self._ends and self._ends[0][0] <= time:
            end, _, engine = heapq.heappop(self._ends)
            if end == engine.busy_until:
                self._now = end
                self._end_steps(engine)

    def _start(self, tickets: list[Ticket[Engine]]) -> None:
        for ticket in tickets:
            if ticket.state is not State.STARTED or ticket.decoder is None:
                continue
            outcome = self._by_ticket[ticket]
            request = outcome.request
            is_loaded = ticket.prefiller is not None
            job = Job(request=request, output_tokens=request.output_tokens, is_loaded=is_loaded)
            self._by_job[job] = outcome
            ticket.decoder.expect(job)
            if ticket.prefiller is None:
                self._add(ticket.decoder, job)
                continue
            prefill = Job(request=request, output_tokens=1)
            self._next_jobs[prefill] = job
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
                self._queue.end(outcome.ticket, self._now, job.output_tokens)
        self._queue.hear(engine, engine.room())
        self._start(self._queue.advance(self._now))

    def _on_first_token(self, job: Job) -> None:
        if next_job := self._next_jobs.pop(job, None):
            ticket = self._by_job[next_job].ticket
            assert ticket.decoder is not None
            self._queue.prefilled(ticket, self._now)
            self._add(ticket.decoder, next_job)
        else:
            outcome = self._by_job[job]
            outcome.first_token_at = self._now
            self._queue.first_token(outcome.ticket, self._now)
