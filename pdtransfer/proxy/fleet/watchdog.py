"""Tells a frozen engine from a slow one. Both pass /health, and neither answers.

Each of an engine's workers answers a ping from a thread of its own, even in a long step, and says
whether the engine has work.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from pdtransfer.core.messages import StatusRequest, StatusResponse
from pdtransfer.proxy.fleet.engine import Engine, discard
from pdtransfer.proxy.http import descriptors
from pdtransfer.runtime.network.proxy_link import ProxyLink

CHECK_S = 1.0
CHECKS_TO_FREEZE = 5


async def ping(engine: Engine, link: ProxyLink) -> list[StatusResponse | None]:
    """Return each worker's status, or None for one that does not answer in time."""
    ports = engine.description.ping_ports
    asks = [link.ask(host, port, StatusRequest(), CHECK_S) for host, port in ports]
    replies = await asyncio.gather(*asks)
    return [reply if isinstance(reply, StatusResponse) else None for reply in replies]


class Watchdog:
    """Watches an engine that keeps a call waiting, and takes it out if it is frozen."""

    def __init__(
        self,
        engine: Engine,
        link: ProxyLink,
        *,
        probe: Callable[[], Coroutine[Any, Any, Any]],
        may_idle: Callable[[], bool],
        warn: Callable[[str, str], None],
    ) -> None:
        """`probe` makes a one-token request, and `warn` logs a state and its detail.

        An engine that `may_idle` is not frozen while it answers pings.
        """
        self._engine = engine
        self._link = link
        self._probe = probe
        self._may_idle = may_idle
        self._warn = warn

    async def watch(self) -> None:
        engine = self._engine
        await self._await_first_pings()
        while True:
            await asyncio.sleep(CHECK_S / 2)
            if engine.waited_s < CHECK_S:
                continue
            if reason := await self._why_frozen():
                engine.is_frozen = True
                engine.count_failure(f"it is frozen: {reason}. Restart it", at_once=True)
                engine.abort("frozen", reason, everything=True)

    async def _await_first_pings(self) -> None:
        """Wait until all workers have answered, since their silence means nothing before that."""
        while not all(await ping(self._engine, self._link)):
            host, port = self._engine.description.ping_ports[0]
            self._warn(
                "up, but its workers answer no ping, so a freeze would go unnoticed",
                f"check that {host}:{port} is open to the proxy, and that both have one secret",
            )
            await asyncio.sleep(10 * CHECK_S)

    async def _why_frozen(self) -> str | None:
        """Say why the engine is frozen. Return None at its first sign of life."""
        engine = self._engine
        may_idle = self._may_idle()
        began = monotonic()
        first_statuses = None
        probing: asyncio.Task[Any] | None = None
        try:
            for check in range(1, CHECKS_TO_FREEZE + 1):
                statuses = await ping(engine, self._link)
                if all(statuses):
                    first_statuses = first_statuses or statuses
                    has_work = any(status and status.has_work for status in statuses)
                    is_paused = any(x and x.room and x.room.is_paused for x in statuses)
                    if may_idle or has_work or is_paused or statuses != first_statuses:
                        return None
                elif descriptors.are_short():  # Then the ping may never have left.
                    return None
                if probing is None:
                    probing = asyncio.create_task(self._probe())
                await asyncio.sleep(began + check * CHECK_S - monotonic())
                has_passed_probe = probing.done() and not probing.exception()
                if has_passed_probe or engine.answered_at > began or not engine.waited_s:
                    return None
        finally:
            if probing is not None:
                discard(probing)
        return _what_has_stopped(statuses)


def _what_has_stopped(statuses: list[StatusResponse | None]) -> str:
    seconds = CHECKS_TO_FREEZE * CHECK_S
    if None in statuses:
        rank = statuses.index(None)
        return f"the worker of rank {rank} is stopped: it answered no ping for {seconds:g} s"
    return f"its scheduler is stopped: its workers took no step for {seconds:g} s"
