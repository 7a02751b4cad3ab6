"""Keep one engine's health and ports up to date."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable

import aiohttp
import msgspec

from pdtransfer.proxy.address import WILDCARDS, Rank
from pdtransfer.proxy.engine import Engine, EngineFailed
from pdtransfer.proxy.options import ProxyOptions

logger = logging.getLogger(__name__)

_CHECK_TIMEOUT_S = 5.0
_SILENT_CHECKS = 3  # A busy engine misses one now and then.
_DESCRIBE_TIMEOUT_S = 60.0  # It may be the engine's first request, or wait in its queue.


class _Description(msgspec.Struct):
    role: str
    receiver_host: list[str] | str = []
    receiver_init_port: list[int] = []
    receiver_alloc_port: list[int] = []


class Monitor:
    def __init__(
        self,
        engine: Engine,
        session: aiohttp.ClientSession,
        options: ProxyOptions,
        may_ask: Callable[[Engine], bool],
        on_down: Callable[[Engine], None],
        on_described: Callable[[Engine], None],
    ) -> None:
        self._engine = engine
        self._session = session
        self._options = options
        self._may_ask = may_ask
        self._on_down = on_down
        self._on_described = on_described
        self._authorization = f"Bearer {options.api_key}" if options.api_key else None
        self._stale = True
        self._silences = 0
        self._state = ""
        self._checking: asyncio.Task[None] | None = None
        self._asking: asyncio.Task[None] | None = None
        self._loop = asyncio.create_task(self._run())

    def stop(self) -> list[asyncio.Task[None]]:
        tasks = [task for task in (self._loop, self._checking, self._asking) if task]
        for task in tasks:
            task.cancel()
        return tasks

    def check(self) -> asyncio.Task[None]:
        """Check now. Callers share one check, so they must not cancel it."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check())
        return self._checking

    def ask(self, authorization: str | None = None) -> asyncio.Task[None]:
        """Ask the engine who it is, if that is not under way."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask(authorization or self._authorization))
        return self._asking

    def ask_if_stale(self) -> None:
        if self._stale and self._engine.healthy:
            self.ask()

    def doubt(self) -> None:
        """Ask again at the next check: the engine may have restarted unseen, on other ports."""
        self._stale = True

    async def settle(self) -> None:
        await asyncio.wait([self.check()])
        if self._asking:
            await asyncio.wait([self._asking])

    async def _run(self) -> None:
        while True:
            await asyncio.wait([self.check()])
            await asyncio.sleep(self._options.health_interval)

    async def _check(self) -> None:
        engine = self._engine
        try:
            timeout = aiohttp.ClientTimeout(total=_CHECK_TIMEOUT_S)
            async with self._session.get(f"{engine.url}/health", timeout=timeout) as response:
                await response.read()
            problem = "" if response.status == 200 else f"/health answers {response.status}"
        except asyncio.TimeoutError:
            self._silences += 1
            if self._silences >= _SILENT_CHECKS:
                self._down("it is silent", everything=True)
            return
        except (aiohttp.ClientError, OSError) as error:
            problem = str(error) or type(error).__name__
        self._silences = 0
        if problem:
            self._down(problem, everything=False)
            return
        if not engine.facing_host:
            engine.facing_host = await self._facing_host()
        engine.healthy = True
        self.ask_if_stale()

    def _down(self, problem: str, everything: bool) -> None:
        engine = self._engine
        self._say(logging.WARNING, "down", problem)
        engine.healthy = engine.introduced = False
        self._stale = True
        engine.abort(everything=everything)
        self._on_down(engine)

    async def _facing_host(self) -> str:
        if self._options.proxy_host not in WILDCARDS:
            return self._options.proxy_host

        def look_up() -> str:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            # Connecting a UDP socket picks a route, and sends nothing.
            with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((address.host, address.port))
                return str(probe.getsockname()[0])
            return socket.gethostname()

        address = self._engine.address
        return await asyncio.to_thread(look_up)

    async def _ask(self, authorization: str | None) -> None:
        engine = self._engine
        try:
            if self._may_ask(engine):
                await engine.call(self._describe(authorization), _DESCRIBE_TIMEOUT_S)
            elif not engine.role:
                self._say(logging.INFO, "up", "healthy")
        except EngineFailed as failure:
            self._say(logging.WARNING, "up, but has not told its ports", str(failure))
        engine.introduced = engine.healthy
        self._on_described(engine)

    async def _describe(self, authorization: str | None) -> None:
        engine = self._engine
        headers = {"Authorization": authorization} if authorization else {}
        body = {"prompt": "ports", "max_tokens": 1, "kv_transfer_params": {"pd_describe": True}}
        async with self._session.get(f"{engine.url}/v1/models", headers=headers) as response:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                body["model"] = msgspec.json.decode(await response.read())["data"][0]["id"]
        url = f"{engine.url}/v1/completions"
        async with self._session.post(url, json=body, headers=headers) as response:
            reply = await response.read()
        if response.status >= 500 or response.status == 429:
            raise EngineFailed("status", f"it answers {response.status}")
        self._stale = False
        engine.locked = response.status in (401, 403)
        if engine.locked:
            self._say(logging.WARNING, "up, but needs an API key", "set OPENAI_API_KEY")
            return
        self._authorization = authorization
        engine.role, engine.described_ranks = _parse(reply, engine.address.host)
        if engine.role:
            self._say(logging.INFO, "up", f"role {engine.role}, for the streamed flow")
        elif engine.ranks:
            self._say(logging.INFO, "up", "for the staged flow")
        else:
            self._say(
                logging.WARNING,
                "up, but not running pdtransfer's connector",
                "if it is an LMCache decoder, add ?config=FILE to its URL, or it will get no KV",
            )

    def _say(self, level: int, state: str, detail: str) -> None:
        """Log changes only."""
        key = state if state == "down" else state + detail
        if key != self._state:
            self._state = key
            logger.log(level, "%s is %s: %s", self._engine.url, state, detail)


def _parse(reply: bytes, own_host: str) -> tuple[str | None, tuple[Rank, ...]]:
    try:
        said = msgspec.convert(
            msgspec.json.decode(reply)["kv_transfer_params"]["pd_engine"], _Description
        )
        hosts = said.receiver_host
        if isinstance(hosts, str):
            hosts = [hosts] * len(said.receiver_init_port)
        ranks = zip(hosts, said.receiver_init_port, said.receiver_alloc_port, strict=True)
        return said.role, tuple(
            Rank(own_host if host in WILDCARDS else host, init, alloc)
            for host, init, alloc in ranks
        )
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError):
        return None, ()
