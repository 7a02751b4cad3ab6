"""What the proxy knows of one engine, and the guard around every call to it."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Coroutine
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import aiohttp

from pdtransfer.proxy.fleet.address import EngineUrl, Rank
from pdtransfer.proxy.fleet.breaker import Breaker
from pdtransfer.proxy.fleet.description import Description
from pdtransfer.proxy.http.headers import RANK

T = TypeVar("T")

_QUERY = re.compile(r"\?\S*")  # aiohttp's errors quote URLs, and a query may hold a key


class EngineFailed(Exception):
    """A call ended without an answer. `cause` is "unreachable" if it was never delivered."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(_QUERY.sub("", detail))
        self.cause = cause


@dataclass(eq=False)
class Complaint:
    """A client's request has failed at an engine, which may be the request's own fault.

    It counts against the engine once another has served that request, or once a probe has failed.
    """

    engine: Engine
    reason: str  # /health shows it to anyone, so it holds nothing that the engine said.
    is_upheld: bool = False


class _Call(NamedTuple):
    began: float
    has_no_connection: bool
    aborted: list[EngineFailed]


class Engine:
    """One server, or one of its data-parallel ranks."""

    def __init__(self, address: EngineUrl, dp_rank: int | None = None) -> None:
        self.address = address
        self.url = address.url
        self.dp_rank = dp_rank
        self.healthy = False
        self.introduced = False  # it has been asked who it is since it last came up
        self.locked = False  # it would not say without an API key
        self.frozen = False  # /health passes, but it computes nothing
        self.description = Description()
        self.authorization: str | None = None  # for requests of our own
        self.breaker = Breaker()
        self.facing_host = ""  # our own address, as this engine can reach it
        self.requests = 0  # those that it is decoding
        self.answered_at = 0.0  # when it last showed that it computes
        self._calls: dict[asyncio.Future[Any], _Call] = {}

    @property
    def name(self) -> str:
        return self.url if self.dp_rank is None else f"{self.url}#{self.dp_rank}"

    @property
    def is_up(self) -> bool:
        return self.healthy and self.introduced and not self.frozen

    @property
    def ready(self) -> bool:
        return self.is_up and not self.breaker.reason

    @property
    def role(self) -> str | None:
        return self.description.role

    @property
    def ranks(self) -> tuple[Rank, ...]:
        return self.description.ranks if self.role else self.address.ranks

    @property
    def rank_header(self) -> dict[str, str]:
        return {} if self.dp_rank is None else {RANK: str(self.dp_rank)}

    @property
    def own_headers(self) -> dict[str, str]:
        return self.rank_header | ({"Authorization": key} if (key := self.authorization) else {})

    @property
    def waited_s(self) -> float:
        """How long the oldest call has been under way."""
        return next((monotonic() - call.began for call in self._calls.values()), 0.0)

    async def call(
        self, work: Coroutine[Any, Any, T], timeout: float, *, watched: bool = False
    ) -> T:
        """Run `work` until it ends, time runs out or the engine is given up.

        `watched` marks a wait with no connection of its own, which would not notice a death.
        """
        task = asyncio.ensure_future(work)
        call = self._calls[task] = _Call(monotonic(), watched, [])
        try:
            await asyncio.wait([task], timeout=timeout)
            if not task.done():
                raise EngineFailed("timeout", f"no answer in {timeout:.3g} s")
            if task.cancelled() and call.aborted:
                raise call.aborted[0]
            return task.result()
        except aiohttp.ClientConnectorError as error:
            raise EngineFailed("unreachable", str(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise EngineFailed("lost", str(error) or type(error).__name__) from None
        finally:
            del self._calls[task]
            if not task.cancel() and not task.cancelled():
                task.exception()  # seen: we may have been cancelled in the moment that it failed

    def abort(self, cause: str, detail: str, *, everything: bool) -> None:
        """An engine that only refuses new connections may be draining, so its calls go on."""
        for task, call in self._calls.items():
            if everything or call.has_no_connection:
                call.aborted.append(EngineFailed(cause, detail))
                task.cancel()
