"""The proxy's HTTP face: routes, admission, start-up and draining."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import resource
import signal

import aiohttp
import uvloop
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from pdtransfer.errors import ConfigError, UsageError
from pdtransfer.proxy.completion import Completion
from pdtransfer.proxy.context import Context
from pdtransfer.proxy.discovery import Discovery
from pdtransfer.proxy.exchange import Exchange
from pdtransfer.proxy.fleet import Fleet
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.relay import ClientLeft, Relay, error_response
from pdtransfer.runtime.proxy_link import ProxyLink

logger = logging.getLogger(__name__)

_BODY_TIMEOUT_S = 60.0
_CONNECT_TIMEOUT_S = 5.0
_KEEPALIVE_S = 4.0  # Under the 5 s after which vLLM closes an idle connection.
_CLIENT_LEFT = 499


class Proxy:
    """`async with Proxy(options) as proxy` serves on `proxy.port`."""

    context: Context
    port: int

    def __init__(self, options: ProxyOptions) -> None:
        self._options = options
        self._discovery = Discovery(options)
        self._stack = contextlib.AsyncExitStack()
        self._in_flight = 0
        self._idle = asyncio.Event()
        self._draining = False

    async def __aenter__(self) -> Proxy:
        try:
            await self._start()
        except BaseException:
            await self._stack.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _start(self) -> None:
        options, stack = self._options, self._stack
        link = ProxyLink(options.proxy_host, options.proxy_port, options.secret)
        stack.callback(link.close)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),
            # Engine.call holds the deadline of the whole call.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),  # One client's cookies are not another's.
            skip_auto_headers=["Accept-Encoding"],
        )
        await stack.enter_async_context(session)
        fleet = Fleet(options, self._discovery, session)
        stack.push_async_callback(fleet.close)
        self.context = Context(options, session, fleet, link)
        stack.push_async_callback(self._end_prefills)
        link.start(self.context.reports.hear)
        await fleet.start()

        app = web.Application(client_max_size=options.max_body_size)
        app.router.add_post("/v1/completions", self._forward)
        app.router.add_post("/v1/chat/completions", self._forward)
        app.router.add_get("/v1/models", self._forward)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5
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

    async def _end_prefills(self) -> None:
        for task in self.context.prefills:
            task.cancel()
        await asyncio.gather(*self.context.prefills, return_exceptions=True)

    async def drain(self) -> None:
        """Take no more requests, and wait for those that are running."""
        self._draining = True
        await self._site.stop()
        if self._in_flight:
            logger.info("draining %d requests", self._in_flight)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._idle.wait(), self._options.drain_timeout)

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        status = _CLIENT_LEFT
        try:
            response = self._refusal(request)
            if response is None:
                response = await self._serve(request)
            status = response.status
            return response
        finally:
            self.context.metrics.requests.labels(status).inc()

    def _refusal(self, request: web.Request) -> web.StreamResponse | None:
        if self._draining:
            response = error_response(503, "this proxy is shutting down; retry")
            response.force_close()
            return response
        if self._in_flight >= self._options.max_requests:
            return error_response(429, f"{self._in_flight} requests are running; retry shortly")
        if (request.content_length or 0) > self._options.max_body_size:
            return self._too_large()
        return None

    def _too_large(self) -> web.Response:
        limit = self._options.max_body_size
        return error_response(413, f"the body is over the proxy's --max-body-size of {limit} bytes")

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        self._in_flight += 1
        try:
            relay = Relay(request, self.context.metrics)
            try:
                completion = await _read(request) if request.method == "POST" else None
            except web.HTTPRequestEntityTooLarge:
                return self._too_large()
            except asyncio.TimeoutError:
                return error_response(408, f"the body took over {_BODY_TIMEOUT_S:g} seconds")
            except (UsageError, RecursionError, web.RequestPayloadError) as error:
                return error_response(400, str(error))
            return await Exchange(self.context, request, relay, completion).run()
        except ClientLeft:
            return web.Response(status=_CLIENT_LEFT)
        finally:
            self._in_flight -= 1
            if self._draining and not self._in_flight:
                self._idle.set()

    async def _health(self, _: web.Request) -> web.Response:
        fleet = self.context.fleet
        ready = {
            "prefillers": sum(engine.ready for engine in fleet.prefillers),
            "decoders": sum(engine.ready for engine in fleet.decoders),
        }
        serving = ready["decoders"] and not self._draining
        return web.json_response(ready, status=200 if serving else 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        body = self.context.metrics.render(self._in_flight, self.context.fleet.engines.values())
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _read(request: web.Request) -> Completion:
    if request.content.is_eof():  # The usual case, which needs no timer.
        body = await request.read()
    else:
        body = await asyncio.wait_for(request.read(), _BODY_TIMEOUT_S)
    return Completion(body, chat=request.path == "/v1/chat/completions")


def run(options: ProxyOptions) -> None:
    """Serve until SIGTERM or SIGINT, then drain."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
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
