"""A scheduler's state machine for first tokens. It posts a prefiller's, and collects a decoder's.

Both go through the mailbox of the decoder's first rank. A token does not travel with an engine's
steps, since it would then wait for a step at each end.
"""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Problem, Resolve, Send
from pdtransfer.core.base import Machine
from pdtransfer.core.limits import Limits
from pdtransfer.errors import Cancelled, PDError, PeerLost

# A decoder soon goes on without a token, so a later try would be of no use.
_POST_TRIES = 3


class Pigeonhole(NamedTuple):
    """One request's place in the mailbox at a receiver's alloc port."""

    host: str
    port: int
    req_id: str


@dataclass(slots=True, kw_only=True)
class _Errand:
    """A message that is sent again and again until it is answered."""

    message: wire.PostRequest | wire.CollectRequest
    future: Future[wire.FirstToken] | None = None
    sent_at: float = -inf
    tries: int = 0


class CourierMachine(Machine):
    def __init__(self, limits: Limits) -> None:
        self.out = []
        self.tick_s = limits.tick_s
        self._limits = limits
        self.posts: dict[Pigeonhole, _Errand] = {}
        self.collections: dict[Pigeonhole, _Errand] = {}

    # ---- the engine

    def post(self, place: Pigeonhole, token: wire.FirstToken, now: float) -> None:
        errand = _Errand(message=wire.PostRequest(req_id=place.req_id, token=token))
        self.posts[place] = errand
        self._send(place, errand, now)

    def collect(self, place: Pigeonhole, future: Future[wire.FirstToken], now: float) -> None:
        """Ask for a token until it comes, or until `stop_collecting`."""
        self.stop_collecting(place, now)
        errand = _Errand(message=wire.CollectRequest(req_id=place.req_id), future=future)
        self.collections[place] = errand
        self._send(place, errand, now)

    def stop_collecting(self, place: Pigeonhole, now: float) -> None:
        self._end_collection(place, Cancelled("the token is no longer wanted"))

    # ---- the loop

    def on_reply(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        if isinstance(message, wire.CollectResponse):
            self._end_collection(Pigeonhole(host, port, message.req_id), message.token)
        elif isinstance(message, wire.PostResponse):
            self.posts.pop(Pigeonhole(host, port, message.req_id), None)
        elif isinstance(message, wire.ErrorResponse):
            self._fail_all_at(host, port, message.error.error())
        elif isinstance(message, PDError):
            self._fail_all_at(host, port, message)

    def advance(self, now: float) -> None:
        """Do nothing, since each call and each reply is acted on at once."""

    def tick(self, now: float) -> None:
        for place, errand in [*self.posts.items(), *self.collections.items()]:
            if now < errand.sent_at + self._limits.heartbeat_s:
                continue
            if errand.future is None and errand.tries >= _POST_TRIES:
                self._fail_post(place, PeerLost(f"{place.host}:{place.port} did not answer"))
            else:
                self._send(place, errand, now)

    def close(self, error: PDError, now: float) -> None:
        self.posts.clear()
        for place in list(self.collections):
            self._end_collection(place, error)

    def is_quiet(self, closing_s: float) -> bool:
        return True

    def _send(self, place: Pigeonhole, errand: _Errand, now: float) -> None:
        errand.sent_at = now
        errand.tries += 1
        self.out.append(Send(place.host, place.port, errand.message))

    def _fail_all_at(self, host: str, port: int, error: PDError) -> None:
        for place in [each for each in self.posts if (each.host, each.port) == (host, port)]:
            self._fail_post(place, error)
        for place in [each for each in self.collections if (each.host, each.port) == (host, port)]:
            self.out.append(Problem(place.req_id, error))
            self._end_collection(place, error)

    def _fail_post(self, place: Pigeonhole, error: PDError) -> None:
        del self.posts[place]
        self.out.append(Problem(place.req_id, error))

    def _end_collection(self, place: Pigeonhole, outcome: wire.FirstToken | PDError) -> None:
        errand = self.collections.pop(place, None)
        if errand and errand.future:
            self.out.append(Resolve(errand.future, outcome))
