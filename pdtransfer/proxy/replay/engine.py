"""A model of an engine: continuous batching, chunked prefill, seats, blocks and a prefix cache."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, deque
from dataclasses import dataclass, replace

from pdtransfer.core.messages import Room, Tally
from pdtransfer.errors import UsageError
from pdtransfer.proxy.replay.trace import TraceRequest
from pdtransfer.proxy.routing.prefixes import PrefixCache


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """What was measured of one engine. Each field has the name of its flag."""

    # The engine computes so many tokens of prompts a second.
    prefill_rate: float
    # A step that decodes one request takes so many seconds, and one that fills all seats so many.
    step_time: float
    full_step_time: float
    seats: int
    step_tokens: int
    kv_tokens: int
    # The prefix cache holds so many of the trace's blocks.
    cache_blocks: int

    def __post_init__(self) -> None:
        if not self.prefill_rate > 0:
            raise UsageError("--prefill-rate: write the prompt tokens that an engine does a second")
        if not 0 <= self.step_time <= self.full_step_time < math.inf:
            raise UsageError("write --step-time and --full-step-time in seconds, the shorter first")
        if self.seats == 1 and self.step_time != self.full_step_time:
            raise UsageError("with one seat, --step-time and --full-step-time must be equal")

    def seconds(self, *, prompt_tokens: int, decoding: int) -> float:
        """Return the time of one step."""
        decoding_s = self.step_time + self._seconds_per_seat * max(0, decoding - 1)
        return decoding_s + prompt_tokens / self.prefill_rate

    def within(self, step_s: float) -> Speeds:
        """Return the engine with only so many seats that a full step takes at most `step_s`."""
        if self.full_step_time <= step_s or self.full_step_time == self.step_time:
            return self
        seats = 1 + max(0, int((step_s - self.step_time) / self._seconds_per_seat))
        full_step_time = self.seconds(prompt_tokens=0, decoding=seats)
        return replace(self, seats=seats, full_step_time=full_step_time)

    @property
    def _seconds_per_seat(self) -> float:
        return (self.full_step_time - self.step_time) / max(1, self.seats - 1)


@dataclass(kw_only=True, eq=False, slots=True)
class Job:
    """One request at one engine."""

    request: TraceRequest
    # The proxy of this name has sent it.
    origin: str
    output_tokens: int
    # A decoder that was sent the KV computes only the prompt's last token.
    is_loaded: bool = False
    prompt_left: int = 0


class Engine:
    def __init__(self, speeds: Speeds) -> None:
        self._speeds = speeds
        self._cache = PrefixCache(speeds.cache_blocks)
        self._waiting: deque[Job] = deque()
        self._prefilling: deque[Job] = deque()
        # This heap has each job that decodes, by the number of its last step.
        self._decoding: list[tuple[int, int, Job]] = []
        self._orders = itertools.count()
        self._steps = 0
        # These sums are over the jobs that are expected, waiting or running.
        self._jobs: Counter[str] = Counter()
        self._backlog: Counter[str] = Counter()
        self._prompt_tokens = 0
        self._taken_tokens = 0
        self.computed_blocks = 0

        # So many like steps are under way. They began at that time, and each takes so long.
        self._planned_steps = 0
        self._began = 0.0
        self._step_s = 0.0
        # They compute so many tokens of prompts, and complete the prompts of these jobs.
        self._backlog_in_step: Counter[str] = Counter()
        self._completing: list[Job] = []

    @property
    def busy_until(self) -> float | None:
        return self._began + self._planned_steps * self._step_s if self._planned_steps else None

    def room(self) -> Room:
        speeds = self._speeds
        return Room(
            seats=speeds.seats,
            step_tokens=speeds.step_tokens,
            kv_tokens=speeds.kv_tokens,
            free_tokens=speeds.kv_tokens - self._prompt_tokens,
            tallies={
                origin: Tally(requests=jobs, backlog=self._backlog[origin])
                for origin, jobs in self._jobs.items()
            },
        )

    def expect(self, job: Job) -> None:
        job.prompt_left = 1 if job.is_loaded else job.request.prompt_tokens
        self._jobs[job.origin] += 1
        self._backlog[job.origin] += job.prompt_left
        self._prompt_tokens += job.request.prompt_tokens

    def add(self, job: Job, now: float) -> None:
        """An expected job may run, from the end of the step that is under way."""
        self._waiting.append(job)
        if self._planned_steps > 1 and self._step_s:
            begun_steps = 1 + int((now - self._began) / self._step_s)
            self._planned_steps = min(self._planned_steps, begun_steps)

    def begin_steps(self, now: float) -> None:
        """Plan one step, or all up to the next change if there is only decoding to do."""
        decoding = len(self._decoding)
        budget = max(1, self._speeds.step_tokens - decoding)
        prompt_tokens = 0
        while prompt_tokens < budget and (self._prefilling or self._admit()):
            job = self._prefilling[0]
            tokens = min(job.prompt_left, budget - prompt_tokens)
            job.prompt_left -= tokens
            prompt_tokens += tokens
            self._backlog_in_step[job.origin] += tokens
            if not job.prompt_left:
                self._completing.append(self._prefilling.popleft())
        if prompt_tokens:
            self._planned_steps = 1
        elif decoding:
            self._planned_steps = self._decoding[0][0] - self._steps
        self._began = now
        self._step_s = self._speeds.seconds(prompt_tokens=prompt_tokens, decoding=decoding)

    def end_steps(self) -> tuple[list[Job], list[Job]]:
        """Return the jobs that have got their first token, and those that have got their last."""
        self._steps += self._planned_steps
        self._planned_steps = 0
        while self._backlog_in_step:
            origin, tokens = self._backlog_in_step.popitem()
            self._backlog[origin] -= tokens
        begun = self._completing
        self._completing = []
        for job in begun:
            last_step = self._steps + job.output_tokens - 1
            heapq.heappush(self._decoding, (last_step, next(self._orders), job))
        ended = []
        while self._decoding and self._decoding[0][0] <= self._steps:
            _, _, job = heapq.heappop(self._decoding)
            self._jobs[job.origin] -= 1
            self._prompt_tokens -= job.request.prompt_tokens
            self._taken_tokens -= job.request.prompt_tokens + job.output_tokens
            ended.append(job)
        return begun, ended

    def _admit(self) -> bool:
        """Give the next waiting job a seat and its blocks, if there are any."""
        running = len(self._decoding) + len(self._completing)
        if not self._waiting or running >= self._speeds.seats:
            return False
        job = self._waiting[0]
        tokens = job.request.prompt_tokens + job.output_tokens
        if running and self._taken_tokens + tokens > self._speeds.kv_tokens:
            return False
        self._taken_tokens += tokens
        if not job.is_loaded:
            self._look_up(job)
        self._prefilling.append(self._waiting.popleft())
        return True

    def _look_up(self, job: Job) -> None:
        blocks = job.request.hash_ids
        cached_blocks = self._cache.match(blocks)
        self._cache.add(blocks)
        self.computed_blocks += len(blocks) - cached_blocks
        # Even a full hit computes its last token.
        cached = (job.prompt_left - 1) * cached_blocks // max(1, len(blocks))
        job.prompt_left -= cached
        self._backlog[job.origin] -= cached
