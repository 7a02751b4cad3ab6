"""Where one request went and what took its time: for Server-Timing, the access log and spans."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from time import monotonic

_UNSAFE = re.compile(r"[^\w.:/+=@-]", re.ASCII)

Stage = tuple[str, float, float]  # A stage has a name, a start and an end.


@dataclass(slots=True, kw_only=True)
class Timeline:
    request_id: str
    prefiller: str = ""
    decoder: str = ""
    # A request that generates has "refused" or "pending" here, or an outcome of `prefills_total`.
    outcome: str = "relayed"
    is_stream: bool = False
    # The request generates with this model, or with an adapter of it.
    pool: str = ""
    # Its stream has ended in an error event, which stands for this status.
    failed_with: int | None = None
    # Its answer has gone on from so many further decoders.
    resumes: int = 0
    output_tokens: int = 0
    # A stream's latest event came at this time, and its longest pause took so long.
    last_event: float | None = None
    longest_gap_s: float = 0.0

    # The request reached the proxy.
    arrived: float = field(default_factory=monotonic)
    # It has waited so long in the proxy's queue, which is a part of the stage `queue`.
    waited_s: float = 0.0
    # Its last attempt began.
    dispatched: float | None = None
    # The prefiller says that the request waited so long in its queue.
    engine_queue_s: float = 0.0
    # The prefiller answered.
    prefilled: float | None = None
    # The KV arrived, or the transfer was given up.
    transferred: float | None = None
    # The first byte of the answer was in hand.
    answered: float | None = None

    @property
    def safe_id(self) -> str:
        """Return the id as logs show it, and as a transfer's id begins."""
        return _UNSAFE.sub("_", self.request_id[:128])

    def begin_attempt(self, decoder: str) -> None:
        self.prefiller = ""
        self.decoder = decoder
        self.dispatched = monotonic()
        self.engine_queue_s = 0.0
        self.prefilled = None
        self.transferred = None
        self.answered = None
        self.failed_with = None

    def streamed(self, tokens: int, now: float) -> None:
        """Note that events have come. This runs once for each token."""
        self.output_tokens += tokens
        gap_s = now - (self.last_event or now)
        if gap_s > self.longest_gap_s:
            self.longest_gap_s = gap_s
        self.last_event = now

    @property
    def token_s(self) -> float | None:
        """Return a stream's mean time for each token after the first."""
        if self.last_event is None or self.answered is None or self.output_tokens < 2:
            return None
        return (self.last_event - self.answered) / (self.output_tokens - 1)

    def meets(self, first_token_s: float | None, token_s: float | None) -> bool:
        """Judge an answer by the targets that are set. A whole one shows only their sum."""
        waited_s = (self.answered or math.inf) - self.arrived
        if self.is_stream:
            is_fluent = (self.token_s or 0.0) <= (token_s or math.inf)
            return waited_s <= (first_token_s or math.inf) and is_fluent
        later_s = (token_s or math.inf) * (self.output_tokens - 1) if self.output_tokens > 1 else 0
        return waited_s <= (first_token_s or math.inf) + later_s

    def stages(self) -> list[Stage]:
        """Return the stages so far. They follow each other, up to the first byte."""
        last = self.answered or monotonic()
        ends = {"queue": (self.dispatched or last) + self.engine_queue_s}
        if self.prefiller:
            # The KV may be there before the prefiller's reply, since it travels during the prefill.
            ends["prefill"] = min(self.prefilled or last, self.transferred or last)
            ends["transfer"] = self.transferred or ends["prefill"]
        if self.answered:
            # An answer that is not streamed shows only when all of its steps have ended.
            ends["first_step" if self.is_stream else "decode"] = last
        stages = []
        start = self.arrived
        for name, end in ends.items():
            end = min(max(end, start), last)
            stages.append((name, start, end))
            start = end
        return stages

    def server_timing(self) -> str:
        wait = f"wait;dur={self.waited_s * 1e3:.1f}"
        if not self.decoder:  # The queue has turned the request away.
            return wait
        pair = f"{self.prefiller} to {self.decoder}" if self.prefiller else self.decoder
        times = [f"{name};dur={(end - start) * 1e3:.1f}" for name, start, end in self.stages()]
        return ", ".join([f'pair;desc="{pair}"', f"outcome;desc={self.outcome}", wait, *times])

    def summary(self, stages: list[Stage], ended: float) -> str:
        """Return the request's facts for the access log."""
        facts = [
            f"id={self.safe_id}",
            f"prefiller={self.prefiller or '-'}",
            f"decoder={self.decoder or '-'}",
            f"outcome={self.outcome}",
            *[f"resumes={self.resumes}"] * bool(self.resumes),
            f"wait_ms={self.waited_s * 1e3:.1f}",
            *[f"{name}_ms={(end - start) * 1e3:.1f}" for name, start, end in stages],
            f"total_ms={(ended - self.arrived) * 1e3:.1f}",
        ]
        return " ".join(facts)
