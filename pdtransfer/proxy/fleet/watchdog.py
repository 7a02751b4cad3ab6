"""Tells a frozen engine from a slow one. Both pass /health, and neither answers.

Each of an engine's workers answers a ping from a thread of its own, even in a long step, and says
whether the engine has work.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from pdtransfer.core.messages import StatusRequest, StatusResponse
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.runtime.network.proxy_link import ProxyLink

CHECK_S = 1.0
CHECKS_TO_FREEZE = 5


async def ping(engine: Engine, link: ProxyLink) -> list[StatusResponse | None]:
    ports = engine.description.ping_ports
    replies = await asyncio.gather(*(link.ask(*x, StatusRequest(), CHECK_S) for x in ports))
    return [reply if isinstance(reply, StatusResponse) else None for reply in replies]


async def why_frozen(
    engine: Engine, link: ProxyLink, probe: Callable[[], Coroutine[Any, Any, Any]], may_idle: bool
) -> str | None:
    """For an engine that keeps a call waiting. None at its first sign of life.

    `probe` is a one-token request. An engine that `may_idle` is not frozen while it answers pings.
    """
    began = monotonic()
    first = None
    probing: asyncio.Task[Any] | None = None
    try:
        for check in range(1, CHECKS_TO_FREEZE + 1):
            statuses = await ping(engine, link)
            if all(statuses):
                first = first or statuses
                if may_idle or statuses != first or any(x and x.has_work for x in statuses):
                    return None
            probing = probing or asyncio.create_task(probe())
            await asyncio.sleep(began + check * CHECK_S - monotonic())
            has_answered = engine.answered_at > began or (
                probing.done() and not probing.exception()
            )
            if has_answered or not engine.waited_s:
                return None
    finally:
        if probing and not probing.cancel():
            with contextlib.suppress(BaseException):
                probing.exception()
    seconds = CHECKS_TO_FREEZE * CHECK_S
    if silent := [rank for rank, status in enumerate(statuses) if status is None]:
        return f"the worker of rank {silent[0]} is stopped: it answered no ping for {seconds:g} s"
    return f"its scheduler is stopped: its workers took no step for {seconds:g} s"
