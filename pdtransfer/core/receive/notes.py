"""Bad news that waits for whoever comes next under a request id."""

from __future__ import annotations

from typing import Generic, TypeVar

T = TypeVar("T")


class Notes(Generic[T]):
    """A dict whose entries expire, and of which only the newest `most` are kept."""

    def __init__(self, most: int, lifetime_s: float) -> None:
        self._most, self._lifetime_s = most, lifetime_s
        self._notes: dict[str, tuple[T, float]] = {}

    def __len__(self) -> int:
        return len(self._notes)

    def put(self, req_id: str, note: T, now: float) -> None:
        self._notes.pop(req_id, None)
        self._notes[req_id] = note, now + self._lifetime_s
        if len(self._notes) > self._most:
            del self._notes[next(iter(self._notes))]

    def get(self, req_id: str) -> T | None:
        entry = self._notes.get(req_id)
        return entry[0] if entry else None

    def pop(self, req_id: str) -> T | None:
        entry = self._notes.pop(req_id, None)
        return entry[0] if entry else None

    def sweep(self, now: float) -> None:
        for req_id in [name for name, (_, end) in self._notes.items() if now >= end]:
            del self._notes[req_id]
