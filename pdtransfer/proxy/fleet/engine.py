"""What the proxy knows of one engine, and the guard around every call to it."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Awaitable
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

import aiohttp

from pdtransfer.proxy.fleet.address import EngineUrl, Rank
from pdtransfer.proxy.fleet.breaker import Breaker
from pdtransfer.proxy.fleet.description import Description
from pdtransfer.proxy.http import descriptors
from pdtransfer.proxy.http.headers import RANK

logger = logging.getLogger(__name__)

T = TypeVar("T")

_QUERY = re.compile(r"\?\S*")  # aiohttp's errors quote URLs, and a query may hold a key.


class EngineFailed(Exception):
    """A call ended without an answer. `cause` is "unreachable" if it was never delivered."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(_QUERY.sub("", detail))
        self.cause = cause


@dataclass(slots=True)
class _Call:
    began: float
    has_connection: bool
    # The call raises this, if the engine was given up while it ran.
    aborted_with: EngineFailed | None = None


class Engine:
    """One server, or one of its data-parallel ranks."""

    def __init__(
        self, address: EngineUrl, *, dp_rank: int | None = None, api_key: str | None = None
    ) -> None:
        self.address = address
        self.url = address.url
        self.dp_rank = dp_rank
        self.description = Description()
        self.adapters: frozenset[str] = frozenset()
        self.breaker = Breaker()
        # The proxy's own requests to the engine have this Authorization header.
        self.authorization = f"Bearer {api_key}" if api_key else None
        # The engine can reach the proxy at this host.
        self.facing_host = ""

        # The engine is listed as a decoder, or was when it left the list.
        self.is_decoder = False
        # The engine passes /health.
        self.is_healthy = False
        # The engine has been asked who it is since it last came up.
        self.is_introduced = False
        # The engine would not say who it is without an API key.
        self.is_locked = False
        # The engine passes /health, but computes nothing.
        self.is_frozen = False
        # The engine's routes say that it is paused or asleep. Our connector's room says so instead.
        self.is_paused = False

        # So many requests will be sent to the engine once their KV is there.
        self.awaited_transfers = 0
        # The engine last showed at this time that it computes.
        self.answered_at = 0.0
        self._calls: dict[asyncio.Future[Any], _Call] = {}

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return self.url if self.dp_rank is None else f"{self.url}#{self.dp_rank}"

    @property
    def is_up(self) -> bool:
        return self.is_healthy and self.is_introduced and not self.is_frozen

    @property
    def is_ready(self) -> bool:
        return self.is_up and not self.breaker.is_open

    @property
    def runs_connector(self) -> bool:
        """Tell an engine that has described itself from one that is taken for LMCache."""
        return bool(self.description.role)

    @property
    def ranks(self) -> tuple[Rank, ...]:
        """Return where the engine receives KV. Only the operator can say that of LMCache."""
        return self.description.ranks if self.runs_connector else self.address.ranks

    @property
    def own_headers(self) -> dict[str, str]:
        """Return the headers for a request that the proxy makes for itself."""
        headers = {}
        if self.dp_rank is not None:
            headers[RANK] = str(self.dp_rank)
        if self.authorization:
            headers["Authorization"] = self.authorization
        return headers

    @property
    def waited_s(self) -> float:
        """Return how long the oldest call has been under way, or 0 if there is none."""
        oldest = next(iter(self._calls.values()), None)
        return monotonic() - oldest.began if oldest else 0.0

    @property
    def is_in_use(self) -> bool:
        """Tell whether a call is under way, or will be once its request's KV has arrived."""
        return bool(self._calls or self.awaited_transfers)

    @property
    def models(self) -> frozenset[str]:
        return self.description.names | self.adapters

    def lists(self, model: str) -> bool:
        return model in self.description.names or model in self.adapters

    def may_serve(self, model: str | None) -> bool:
        """An engine that has listed no model may have any. None stands for any model."""
        return model is None or self.lists(model) or not self.description.names

    def count_failure(self, reason: str, *, at_once: bool = False) -> None:
        """Count a failure at the breaker. /health shows `reason`, so it must quote no request."""
        if self.breaker.failed(reason, monotonic(), at_once=at_once):
            logger.error("%s is taken out until a probe passes: %s", self.name, reason)

    async def call(self, work: Awaitable[T], timeout: float, *, has_connection: bool = True) -> T:
        """Run `work` until it ends, time runs out or the engine is given up.

        Work that has no connection of its own would not notice the engine's death.
        """
        task = asyncio.ensure_future(work)
        call = _Call(began=monotonic(), has_connection=has_connection)
        self._calls[task] = call
        try:
            await asyncio.wait([task], timeout=timeout)
            if not task.done():
                raise EngineFailed("timeout", f"no answer in {timeout:.3g} s")
            if task.cancelled() and call.aborted_with is not None:
                raise call.aborted_with
            return task.result()
        except aiohttp.ClientConnectorError as error:
            if descriptors.explain(error):
                raise EngineFailed(descriptors.SHORTAGE, descriptors.ADVICE) from None
            raise EngineFailed("unreachable", str(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise EngineFailed("lost", str(error) or type(error).__name__) from None
        finally:
            del self._calls[task]
            discard(task)

    async def call_unwatched(self, work: Awaitable[T], timeout: float) -> T:
        """An engine that loads or sleeps takes no steps, yet is not frozen.

        So such a call is made through a stand-in, which no watchdog sees.
        """
        return await Engine(self.address).call(work, timeout)

    def abort(self, cause: str, detail: str, *, everything: bool) -> None:
        """Make the calls that have no connection fail, or with `everything` all calls.

        An engine that only refuses new connections may be draining, so its other calls go on.
        """
        for task, call in self._calls.items():
            if everything or not call.has_connection:
                self.give_up(task, EngineFailed(cause, detail))

    def give_up(self, task: asyncio.Future[Any], failure: EngineFailed) -> None:
        """Make the call that runs this task fail."""
        if call := self._calls.get(task):
            call.aborted_with = call.aborted_with or failure
            task.cancel()


@dataclass(eq=False)
class Complaint:
    """A client's request has failed at an engine, which may be the request's own fault.

    It is upheld once another engine has served that request, or once a probe has failed.
    """

    engine: Engine
    # /health shows the reason to anyone, so it holds nothing that the engine said.
    reason: str
    is_upheld: bool = False

    def uphold(self) -> None:
        """Count the failure against the engine. Repeats are harmless."""
        if not self.is_upheld:
            self.is_upheld = True
            self.engine.count_failure(self.reason)


def discard(task: asyncio.Future[Any]) -> None:
    """Cancel a task. If it has just failed, keep asyncio from logging that nobody saw it."""
    if not task.done():
        task.cancel()
    elif not task.cancelled():
        task.exception()
