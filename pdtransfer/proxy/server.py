"""The proxy's HTTP server: its routes, its start-up and its draining."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import resource
import signal
from time import monotonic
from typing import TYPE_CHECKING

import aiohttp
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST

from pdtransfer.errors import ConfigError
from pdtransfer.proxy.fleet.discovery import Discovery
from pdtransfer.proxy.fleet.fleet import Fleet
from pdtransfer.proxy.handler import Handler
from pdtransfer.proxy.http import apis, headers
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.request.context import Context
from pdtransfer.proxy.request.relay import error_response
from pdtransfer.runtime.network.proxy_link import ProxyLink

if TYPE_CHECKING:
    from pdtransfer.proxy.tracing import Tracing

logger = logging.getLogger(__name__)
# aiohttp's report of a malformed request quotes it, and so perhaps its key.
_http_log = logging.getLogger("pdtransfer.http")
_http_log.addFilter(lambda x: not (x.exc_info and isinstance(x.exc_info[1], HttpProcessingError)))

_CONNECT_TIMEOUT_S = 5.0
_KEEPALIVE_S = 4.0  # Under the 5 s after which vLLM closes an idle connection.
_DRAIN_POLL_S = 0.05


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),
        # Engine.call holds the deadline of the whole call.
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),  # One client's cookies are not another's.
        skip_auto_headers=["Accept", "Accept-Encoding", "User-Agent"],
        **headers.LIMITS,
    )


class Proxy:
    """`async with Proxy(options) as proxy` serves on `proxy.port`."""

    context: Context
    port: int

    def __init__(self, options: ProxyOptions) -> None:
        self._options = options
        self._discovery = Discovery(options)
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Proxy:
        try:
            await self._start()
        except BaseException:
            await self._stack.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def drain(self) -> None:
        """Take no more connections, and wait until each answer has left whole. A request on a
        connection that is open already is still served, and then that connection is closed."""
        self._handler.is_draining = True
        await self._site.stop()
        logger.info("draining %d requests", self._handler.in_flight)
        deadline = monotonic() + self._options.drain_timeout
        server = self._runner.server
        while server and monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_S)
            unsent = any(
                x.transport and x.transport.get_write_buffer_size() for x in server.connections
            )
            if not (self._handler.in_flight or unsent or self.context.prefills):
                return

    async def _start(self) -> None:
        options = self._options
        stack = self._stack
        headers.keep_bytes_that_are_not_utf8()
        tracing = self._open_tracing()
        link = ProxyLink(
            options.proxy_host, options.proxy_port, options.secret, options.trusted_network
        )
        stack.callback(link.close)
        session = await stack.enter_async_context(open_session())
        fleet = Fleet(options, self._discovery, session, link)
        stack.push_async_callback(fleet.close)
        self.context = Context(fleet)
        stack.push_async_callback(self._end_prefills)
        self._handler = Handler(self.context, tracing)
        stack.callback(self._handler.close)
        link.start(fleet.reports.hear)
        await fleet.start()

        self._runner = runner = web.AppRunner(
            self._application(),
            access_log=None,
            logger=_http_log,
            handler_cancellation=True,
            shutdown_timeout=0.5,
            **headers.LIMITS,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        self._site = web.TCPSite(runner, options.host, options.port, backlog=4096)
        try:
            await self._site.start()
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {options.host}:{options.port}: {error.strerror}; choose "
                "another --host or --port"
            ) from None
        self.port = runner.addresses[0][1]

    def _application(self) -> web.Application:
        app = web.Application(client_max_size=self._options.max_body_size)
        forward = self._handler.handle
        admin = forward if self._options.admin_routes else _closed
        posts = [*apis.GENERATING, apis.INVOCATIONS, *apis.RELAYED_POSTS, *apis.UPLOADS]
        gets = [*apis.RELAYED_GETS, apis.REALTIME]
        app.add_routes([web.get("/health", self._health), web.get("/metrics", self._metrics)])
        app.add_routes([web.post(path, forward) for path in posts])
        app.add_routes([web.get(path, forward) for path in gets])
        app.add_routes([web.options(path, forward) for path in dict.fromkeys(posts + gets)])
        app.add_routes([web.post(path, admin) for path in apis.ADMIN_POSTS])
        app.add_routes([web.get(path, admin) for path in apis.ADMIN_GETS])
        return app

    def _open_tracing(self) -> Tracing | None:
        if not self._options.otlp_endpoint:
            return None
        try:
            from pdtransfer.proxy.tracing import Tracing
        except ImportError as error:
            raise ConfigError(f"--otlp-endpoint: {error}; pip install 'pdtransfer[otel]'") from None
        tracing = Tracing(self._options.otlp_endpoint)
        self._stack.push_async_callback(asyncio.to_thread, tracing.close)
        return tracing

    async def _end_prefills(self) -> None:
        for task in self.context.prefills:
            task.cancel()
        await asyncio.gather(*self.context.prefills, return_exceptions=True)

    async def _health(self, _: web.Request) -> web.Response:
        health = self.context.fleet.health()
        serving = health["decoders"] and not self._handler.is_draining
        return web.json_response(health, status=200 if serving else 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        body = self.context.metrics.render(self._handler.in_flight, self.context.fleet)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _closed(_: web.Request) -> web.Response:
    return error_response(404, "this route is closed: start the proxy with --admin-routes")


def run(options: ProxyOptions) -> None:
    """Serve until SIGTERM or SIGINT, then drain."""
    level = options.log_level.upper()
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s")
    # A request holds up to three sockets, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    uvloop.run(_serve_until_signal(options))


async def _serve_until_signal(options: ProxyOptions) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with Proxy(options) as proxy:
        logger.info(
            "serving on http://%s:%d; prefillers report to %s:%d",
            *(options.host, proxy.port, options.proxy_host, proxy.context.link.port),
        )
        await signals.get()
        waits = [asyncio.ensure_future(proxy.drain()), asyncio.ensure_future(signals.get())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
