"""Where one request went and what took its time: for Server-Timing, the access log and spans."""

from __future__ import annotations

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
            f"wait_ms={self.waited_s * 1e3:.1f}",
            *[f"{name}_ms={(end - start) * 1e3:.1f}" for name, start, end in stages],
            f"total_ms={(ended - self.arrived) * 1e3:.1f}",
        ]
        return " ".join(facts)
