"""Where a prefiller leaves a request's first token, and where its decoder's scheduler collects it.

The mailbox does not read a token. Whoever collects one checks its seal.
"""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Caller, Reply, Resolve
from pdtransfer.core.limits import Limits
from pdtransfer.core.tombstones import Tombstones
from pdtransfer.errors import Cancelled


class Mailbox:
    def __init__(self, limits: Limits, out: list[Any]) -> None:
        self._out = out
        # A token stays after it has been collected, since the reply may be lost.
        self._tokens = Tombstones[wire.FirstToken](limits.waiting_requests, limits.lease_s)
        # A collector asks again at each heartbeat, for as long as it is interested.
        self._collectors = Tombstones[Caller](limits.waiting_requests, 2 * limits.heartbeat_s)
        # A scheduler in this process waits for these, with no message.
        self._awaited: dict[str, Future[wire.FirstToken]] = {}

    def __len__(self) -> int:
        return len(self._tokens) + len(self._collectors) + len(self._awaited)

    def post(self, caller: Caller, message: wire.PostRequest, now: float) -> None:
        """Keep the first token that comes under an id. So a repeat changes nothing."""
        req_id = message.req_id
        if self._tokens.get(req_id) is None:
            self._tokens.put(req_id, message.token, now)
            if future := self._awaited.pop(req_id, None):
                # It goes first, since a client waits for it.
                self._out.insert(0, Resolve(future, message.token))
            if (collector := self._collectors.pop(req_id)) is not None:
                self._deliver(collector, req_id, message.token)
        self._out.append(Reply(caller, wire.PostResponse(req_id=req_id)))

    def collect(self, caller: Caller, message: wire.CollectRequest, now: float) -> None:
        token = self._tokens.get(message.req_id)
        if token is None:
            self._collectors.put(message.req_id, caller, now)
        else:
            self._deliver(caller, message.req_id, token)

    def wait_for(self, req_id: str, future: Future[wire.FirstToken], now: float) -> None:
        """End a Future with a token, when that comes, or with an error at `stop_waiting`."""
        self.stop_waiting(req_id, now)
        if token := self._tokens.get(req_id):
            self._out.append(Resolve(future, token))
        else:
            self._awaited[req_id] = future

    def stop_waiting(self, req_id: str, now: float) -> None:
        if future := self._awaited.pop(req_id, None):
            self._out.append(Resolve(future, Cancelled("the token is no longer wanted")))

    def tick(self, now: float) -> None:
        self._tokens.sweep(now)
        self._collectors.sweep(now)

    def _deliver(self, caller: Caller, req_id: str, token: wire.FirstToken) -> None:
        self._out.append(Reply(caller, wire.CollectResponse(req_id=req_id, token=token)))
