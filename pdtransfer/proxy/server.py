"""The proxy's HTTP server: its routes, its start-up and its draining."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import resource
import signal
from collections import Counter
from time import monotonic
from typing import TYPE_CHECKING

import msgspec
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST

from pdtransfer.errors import ConfigError
from pdtransfer.proxy import survey
from pdtransfer.proxy.admission.dispatcher import Dispatcher
from pdtransfer.proxy.admission.tenants import Tenants
from pdtransfer.proxy.fleet.discovery import Discovery
from pdtransfer.proxy.fleet.fleet import Fleet
from pdtransfer.proxy.fleet.reports import Reports
from pdtransfer.proxy.handler import Handler
from pdtransfer.proxy.http import apis, headers
from pdtransfer.proxy.http.client import open_session
from pdtransfer.proxy.http.connections import Connections
from pdtransfer.proxy.http.errors import error_response
from pdtransfer.proxy.metrics import EngineState, Metrics
from pdtransfer.proxy.models.adapters import Adapters
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.request import flows
from pdtransfer.proxy.request.context import Context
from pdtransfer.proxy.request.stored import StoredResponses
from pdtransfer.runtime.network.proxy_link import ProxyLink

if TYPE_CHECKING:  # The module needs OpenTelemetry, which is an extra.
    from pdtransfer.proxy.tracing import Tracing

logger = logging.getLogger(__name__)

_DRAIN_POLL_S = 0.05


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """Drop aiohttp's report of a malformed request, which quotes it, and so perhaps its key."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError)


_http_log = logging.getLogger("pdtransfer.http")
_http_log.addFilter(_quotes_no_request)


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
        """Take no more connections, and wait until each answer has left whole.

        A request on a connection that is open already is still served, and then that is closed.
        """
        self._handler.is_draining = True
        self._listener.close()
        logger.info("draining %d requests", self._handler.in_flight)
        deadline = monotonic() + self._options.drain_timeout
        while monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_S)
            is_working = self._handler.in_flight or self.context.prefills
            if not (is_working or self._connections.has_unsent_bytes()):
                return

    # ---- Start-up. The stack closes each part before those that were opened earlier.

    async def _start(self) -> None:
        headers.keep_bytes_that_are_not_utf8()
        tracing = self._open_tracing()
        self.context = await self._open_context()
        self._stack.push_async_callback(self._end_prefills)
        self._handler = Handler(self.context, tracing)
        self._stack.callback(self._handler.close)
        await self.context.fleet.start()
        await self._listen()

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

    async def _open_context(self) -> Context:
        options = self._options
        reports = Reports()
        metrics = Metrics()
        link = ProxyLink(
            options.proxy_host, options.proxy_port, options.secret, options.trusted_network
        )
        self._stack.callback(link.close)
        link.start(reports.hear)
        session = await self._stack.enter_async_context(open_session())
        fleet = Fleet(
            options=options,
            discovery=self._discovery,
            session=session,
            link=link,
            reports=reports,
            metrics=metrics,
            can_pair=flows.can_pair,
        )
        self._stack.push_async_callback(fleet.close)
        dispatcher = Dispatcher(options, fleet.roster, link)
        self._stack.callback(dispatcher.close)
        tenants = Tenants(options, session)
        self._stack.callback(tenants.close)
        adapters = Adapters(fleet, session, options.prefill_timeout)
        self._stack.callback(adapters.close)
        fleet.on_changed += [dispatcher.on_changed, tenants.on_changed, adapters.on_changed]
        fleet.on_adapters.append(adapters.review)
        return Context(
            dispatcher=dispatcher,
            tenants=tenants,
            adapters=adapters,
            options=options,
            session=session,
            link=link,
            fleet=fleet,
            reports=reports,
            metrics=metrics,
            stored=StoredResponses(fleet.roster, session),
        )

    async def _end_prefills(self) -> None:
        for task in self.context.prefills:
            task.cancel()
        await asyncio.gather(*self.context.prefills, return_exceptions=True)

    async def _listen(self) -> None:
        options = self._options
        runner = web.AppRunner(self._application(), handler_cancellation=True, shutdown_timeout=0.5)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        assert runner.server is not None
        self._connections = Connections(
            runner.server, access_log=None, logger=_http_log, **headers.LIMITS
        )
        self._stack.callback(asyncio.create_task(self._connections.sweep_forever()).cancel)
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                self._connections.new, options.host, options.port, backlog=4096
            )
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {options.host}:{options.port}: {error.strerror}; choose "
                "another --host or --port"
            ) from None
        self._stack.callback(self._listener.close)
        self.port = self._listener.sockets[0].getsockname()[1]

    # ---- The routes

    def _application(self) -> web.Application:
        app = web.Application()
        forward = self._handler.handle
        admin = forward if self._options.admin_routes else _refuse_admin
        posts = [*apis.GENERATING, apis.INVOCATIONS, *apis.RELAYED_POSTS, *apis.UPLOADS]
        gets = [*apis.RELAYED_GETS, apis.REALTIME]
        preflights = dict.fromkeys(posts + gets)  # A path may be in both lists.
        app.add_routes([web.get("/health", self._health), web.get("/metrics", self._metrics)])
        app.add_routes([web.post(path, forward) for path in posts])
        app.add_routes([web.get(path, forward) for path in gets])
        app.add_routes([web.options(path, forward) for path in preflights])
        app.add_routes([web.post(path, admin) for path in apis.ADMIN_POSTS])
        app.add_routes([web.get(path, admin) for path in apis.ADMIN_GETS])
        return app

    async def _health(self, request: web.Request) -> web.Response:
        health = self.context.fleet.health()
        if "engines" in request.query:
            rows = survey.rows(self.context.fleet, self.context.dispatcher.is_paused)
            health["engines"] = msgspec.to_builtins(rows)
        is_serving = health["decoders"] and not self._handler.is_draining
        return web.json_response(health, status=200 if is_serving else 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        fleet = self.context.fleet
        engines = [
            EngineState(
                engine.name, is_ready=engine.is_ready, is_breaker_open=engine.breaker.is_open
            )
            for engine in fleet.roster.engines.values()
        ]
        open_pairs = [pair.names for pair in fleet.pairing.open_breakers()]
        depths: Counter[int] = Counter()
        for model, pool in self.context.dispatcher.queue.pools.items():
            depths.update(pool.line.depths())
            if model:
                self.context.metrics.set_needed(model, **pool.demand.needed(monotonic())._asdict())
        self.context.metrics.set_depths(depths)
        body = self.context.metrics.render(self._handler.in_flight, engines, open_pairs)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _refuse_admin(_: web.Request) -> web.Response:
    return error_response(404, "this route is closed: start the proxy with --admin-routes")


def run(options: ProxyOptions) -> None:
    """Serve until SIGTERM or SIGINT, then drain."""
    level = options.log_level.upper()
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s")
    # The format shows none of these facts, which logging would look up for each request's line.
    logging._srcfile = None
    logging.logThreads = False
    logging.logProcesses = False
    logging.logMultiprocessing = False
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
            options.host,
            proxy.port,
            options.proxy_host,
            proxy.context.link.port,
        )
        await signals.get()
        draining = asyncio.create_task(proxy.drain())
        second_signal = asyncio.create_task(signals.get())
        await asyncio.wait([draining, second_signal], return_when=asyncio.FIRST_COMPLETED)
        draining.cancel()
        second_signal.cancel()
