"""A pack that is launched while its grant is still on the way.

It writes free pages without taking them, so a wrong guess holds nothing up. Whatever is packed
into those pages later follows it on the same stream.
"""

from __future__ import annotations

from contextlib import suppress

from pdtransfer.errors import PDError
from pdtransfer.memory import Job
from pdtransfer.protocol.outbound import Batch


class EarlyPack:
    def __init__(self) -> None:
        self._guess: Batch | None = None
        self._jobs: list[Job] = []

    def keep(self, guess: Batch, jobs: list[Job]) -> None:
        self._guess, self._jobs = guess, jobs

    def take(self, batch: Batch) -> list[Job] | None:
        """Its jobs, if this is the batch that was foreseen. Any other may overwrite its pages."""
        guess, self._guess = self._guess, None
        if guess is None or _contents(guess) != _contents(batch):
            return None
        jobs, self._jobs = self._jobs, []
        return jobs

    def still_reading(self) -> list[Job]:
        """Blocks are being freed: drop the guess, and return the jobs that must end first."""
        self._guess = None
        with suppress(PDError):  # the device has failed, so nothing is running
            if not all(job.done() for job in self._jobs):
                return self._jobs
        self._jobs = []
        return []


def _contents(batch: Batch) -> tuple[object, ...]:
    return batch.leg, batch.chunks, batch.pages, batch.slices
