"""The outcome of a pack, an unpack or a checksum."""

from __future__ import annotations

from pdtransfer.errors import UsageError


class Job:
    """A host job is born done. The GPU's kinds override `done` and `wait`."""

    __slots__ = ("_count", "_sums")

    def __init__(self, sums: list[int] | None, count: int | None = None) -> None:
        """`sums` has `count` checksums, and then any lengths. By default all are checksums."""
        self._sums = sums
        self._count = count

    def done(self) -> bool:
        """Say, without blocking, whether the job is done. Raise TransferFailed if it failed."""
        return True

    def wait(self, fd: int, timeout_s: float) -> None:
        """Block, without the GIL, until done, until `fd` (if >= 0) is readable, or time is up."""

    def checksums(self) -> list[int]:
        """Return one unsigned 64-bit value for each chunk."""
        return self._results()[: self._count]

    def lengths(self) -> list[int]:
        """Return the bytes that each chunk of a compressed pack takes, or its raw length."""
        return self._results()[len(self.checksums()) :]

    def _results(self) -> list[int]:
        if not self.done() or self._sums is None:
            raise UsageError("the job is still running; ask for checksums once done() is true")
        return self._sums
