"""The lookups in the cache of the requests that wait to be scheduled."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from math import inf
from time import monotonic

from pdtransfer.cache.client.index import Hit

# An engine with no other request waits so long for a lookup. Else it would take an empty step,
# and sleep for 1 ms.
LOOKUP_WAIT_S = 0.003


@dataclass(slots=True)
class _Lookup:
    hit: Future[Hit]
    start: int
    # A hit's pin is a lease, which begins with the answer.
    renew_at: float = inf


class Lookups:
    """A scheduler asks about a request at each step, until it takes the hit or forgets it."""

    def __init__(self, lease_s: float) -> None:
        self._lease_s = lease_s
        self._lookups: dict[str, _Lookup] = {}

    def offer(
        self,
        request_id: str,
        computed: int,
        *,
        chunk_tokens: int,
        ask: Callable[[], Future[Hit]],
        may_wait: bool,
    ) -> int | None:
        """Return how many tokens after `computed` can be loaded, or None for "ask again".

        `ask` starts a lookup from `computed`. It is called when no earlier one will do.
        """
        lookup = self._lookups.get(request_id)
        now = monotonic()
        if lookup and not lookup.hit.done():
            return None
        has_lost_chunks = lookup and computed // chunk_tokens < lookup.start // chunk_tokens
        if lookup is None or has_lost_chunks or now > lookup.renew_at:
            self.forget(request_id)
            lookup = _Lookup(hit=ask(), start=computed)
            self._lookups[request_id] = lookup
            if not wait([lookup.hit], LOOKUP_WAIT_S if may_wait else 0).done:
                return None
        lookup.renew_at = min(lookup.renew_at, now + self._lease_s / 2)
        if lookup.hit.exception():
            return 0
        found = lookup.hit.result().tokens
        if found <= lookup.start:  # A miss is given as the start, which the engine may have lost.
            return 0
        return max(found - computed, 0)

    def take(self, request_id: str) -> Hit:
        """Return the hit that was last offered. The caller must release it."""
        return self._lookups.pop(request_id).hit.result()

    def forget(self, request_id: str) -> None:
        lookup = self._lookups.pop(request_id, None)
        if lookup:
            lookup.hit.add_done_callback(_release)

    def forget_all(self) -> None:
        for request_id in list(self._lookups):
            self.forget(request_id)


def _release(hit: Future[Hit]) -> None:
    if not hit.exception():
        hit.result().release()
