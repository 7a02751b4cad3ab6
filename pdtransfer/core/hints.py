"""The board on which the proxies of one engine tell each other which prompts they have given it.

They all know the engine, so they need not know each other. The board does not read a hint, and
goes with the engine's process, as the KV that its hints speak of does.
"""

from __future__ import annotations

from collections import deque
from itertools import islice

from pdtransfer.core.messages import MAX_QUEUED, HintsRequest, HintsResponse

MOST_BYTES = 512 << 10


class HintBoard:
    def __init__(self) -> None:
        # These are the latest hints, each after its origin.
        self._hints: deque[tuple[str, bytes]] = deque()
        self._nbytes = 0
        self._posted = 0

    def answer(self, request: HintsRequest) -> HintsResponse:
        for hint in request.hints:
            self._hints.append((request.origin, hint))
            self._nbytes += len(hint)
        self._posted += len(request.hints)
        while self._nbytes > MOST_BYTES or len(self._hints) > MAX_QUEUED:
            _, oldest = self._hints.popleft()
            self._nbytes -= len(oldest)
        unread = islice(reversed(self._hints), max(0, self._posted - request.since))
        others = [hint for origin, hint in unread if origin != request.origin]
        return HintsResponse(hints=others[::-1], since=request.since, until=self._posted)
