"""What the proxy knows of one engine, and the guard around every call to it."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import aiohttp

from pdtransfer.proxy.address import Address, Rank

T = TypeVar("T")


class EngineFailed(Exception):
    """A call ended without an answer. `cause` is "unreachable" if it was never delivered."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class Engine:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.url = address.url
        self.healthy = False
        self.introduced = False  # It has been asked who it is since it last came up.
        self.locked = False  # It would not say without an API key.
        self.role: str | None = None  # Set if it runs our connector.
        self.described_ranks: tuple[Rank, ...] = ()
        self.facing_host = ""  # Our own address, as this engine can reach it.
        self.requests = 0  # Those that it is decoding.
        self._calls: dict[asyncio.Future[Any], bool] = {}

    @property
    def ready(self) -> bool:
        return self.healthy and self.introduced

    @property
    def ranks(self) -> tuple[Rank, ...]:
        return self.described_ranks if self.role else self.address.ranks

    async def call(
        self, work: Coroutine[Any, Any, T], timeout: float, *, watched: bool = False
    ) -> T:
        """Run `work` until it ends, time runs out or health checks give the engine up.

        `watched` marks a wait with no connection of its own, which would not notice a death.
        """
        task = asyncio.ensure_future(work)
        self._calls[task] = watched
        try:
            await asyncio.wait([task], timeout=timeout)
            if not task.done():
                raise EngineFailed("timeout", f"no answer in {timeout:.3g} s")
            if task.cancelled():
                raise EngineFailed("unhealthy", "it failed its health checks")
            return task.result()
        except aiohttp.ClientConnectorError as error:
            raise EngineFailed("unreachable", str(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise EngineFailed("lost", str(error) or type(error).__name__) from None
        finally:
            del self._calls[task]
            if not task.cancel() and not task.cancelled():
                task.exception()  # Seen: we may have been cancelled in the moment that it failed.

    def abort(self, *, everything: bool) -> None:
        """An engine that only refuses new connections may be draining, so its calls go on."""
        for task, watched in self._calls.items():
            if everything or watched:
                task.cancel()
