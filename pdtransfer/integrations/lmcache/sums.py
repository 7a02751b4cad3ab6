"""Checksums that are launched ahead of need, and picked out of their jobs later."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from pdtransfer.errors import PDError
from pdtransfer.memory.job import Job

Sum = tuple[Job, int]  # a job, and a chunk's place in it


class Picked(Job):
    """One job that stands for some chunks of several."""

    __slots__ = ("_jobs", "_picks")

    def __init__(self, picks: Sequence[Sum]) -> None:
        super().__init__(None)
        self._picks, self._jobs = picks, list({job: None for job, _ in picks})

    def done(self) -> bool:
        if self._sums is None and all(job.done() for job in self._jobs):
            rows = {job: job.checksums() for job in self._jobs}
            self._sums = [rows[job][place] for job, place in self._picks]
        return self._sums is not None

    def wait(self, fd: int, timeout_s: float) -> None:
        with suppress(PDError):  # it is for `done` to report
            for job in self._jobs:
                if not job.done():
                    return job.wait(fd, timeout_s)
