"""Where one request went and what took its time: for Server-Timing, the access log and spans."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from time import monotonic

_UNSAFE = re.compile(r"[^\w.:/+=@-]", re.ASCII)


def new_id() -> str:
    return os.urandom(16).hex()


@dataclass(slots=True)
class Timeline:
    request_id: str
    arrived: float = field(default_factory=monotonic)
    prefiller: str = ""
    decoder: str = ""
    outcome: str = "relayed"  # or as in prefills_total, or "pending" until that is known
    dispatched: float | None = None  # to the engines that served it
    engine_queue_s: float = 0.0  # at the prefiller, if it has said
    prefilled: float | None = None
    transferred: float | None = None  # or given up
    answered: float | None = None  # the first byte is in hand
    is_stream: bool = False

    @property
    def safe_id(self) -> str:
        """The id as logs show it, and as a transfer's id begins."""
        return _UNSAFE.sub("_", self.request_id[:128])

    def begin_attempt(self, decoder: str) -> None:
        self.prefiller, self.decoder, self.dispatched = "", decoder, monotonic()
        self.prefilled = self.transferred = None
        self.engine_queue_s = 0.0

    def stages(self) -> list[tuple[str, float, float]]:
        """Each stage's name, start and end. They follow each other, up to the first byte."""
        end = self.answered or monotonic()
        marks = [("queue", (self.dispatched or end) + self.engine_queue_s)]
        if self.prefiller:
            # The KV may be there before the prefiller's reply, since it travels during the prefill.
            marks.append(("prefill", min(self.prefilled or end, self.transferred or end)))
            marks.append(("transfer", self.transferred or marks[-1][1]))
        if self.answered:
            # An answer that is not streamed shows only when all of its steps have ended.
            marks.append(("first_step" if self.is_stream else "decode", end))
        stages = []
        start = self.arrived
        for name, mark in marks:
            stages.append((name, start, min(max(mark, start), end)))
            start = stages[-1][2]
        return stages

    def server_timing(self) -> str:
        pair = f"{self.prefiller} to {self.decoder}" if self.prefiller else self.decoder
        times = [f"{name};dur={(end - start) * 1e3:.1f}" for name, start, end in self.stages()]
        return ", ".join([f'pair;desc="{pair}"', f"outcome;desc={self.outcome}", *times])

    def summary(self, total_s: float) -> str:
        who = f"prefiller={self.prefiller or '-'} decoder={self.decoder or '-'}"
        times = [f"{name}_ms={(end - start) * 1e3:.1f}" for name, start, end in self.stages()]
        facts = f"id={self.safe_id}", who, f"outcome={self.outcome}"
        return " ".join([*facts, *times, f"total_ms={total_s * 1e3:.1f}"])
