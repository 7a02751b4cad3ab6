"""What is remembered of a request, such as its failure, for whoever comes later under its id."""

from __future__ import annotations

from typing import Generic, TypeVar

T = TypeVar("T")


class Tombstones(Generic[T]):
    """A dict whose entries expire, and of which only the newest `most` are kept."""

    def __init__(self, most: int, lifetime_s: float) -> None:
        self._most = most
        self._lifetime_s = lifetime_s
        # Each entry has the time at which it expires. The oldest comes first.
        self._entries: dict[str, tuple[T, float]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, req_id: str, entry: T, now: float) -> None:
        self._entries.pop(req_id, None)
        self._entries[req_id] = entry, now + self._lifetime_s
        if len(self._entries) > self._most:
            del self._entries[next(iter(self._entries))]

    def renew(self, req_id: str, now: float) -> None:
        if entry := self._entries.get(req_id):
            self.put(req_id, entry[0], now)

    def get(self, req_id: str) -> T | None:
        entry = self._entries.get(req_id)
        return entry[0] if entry else None

    def pop(self, req_id: str) -> T | None:
        entry = self._entries.pop(req_id, None)
        return entry[0] if entry else None

    def sweep(self, now: float) -> None:
        for req_id, (_, expires_at) in list(self._entries.items()):
            if now >= expires_at:
                del self._entries[req_id]
