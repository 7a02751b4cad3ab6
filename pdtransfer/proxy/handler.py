"""What happens to each forwarded request: admission, its body, its way, and its line in the log."""

from __future__ import annotations

import asyncio
import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TYPE_CHECKING, Any

from aiohttp import web

from pdtransfer.errors import UsageError
from pdtransfer.proxy.http import apis, json_fields
from pdtransfer.proxy.request import completion
from pdtransfer.proxy.request.broadcast import broadcast
from pdtransfer.proxy.request.context import Context
from pdtransfer.proxy.request.exchange import Exchange
from pdtransfer.proxy.request.forwarded import Forwarded
from pdtransfer.proxy.request.realtime import relay_socket
from pdtransfer.proxy.request.relay import ClientLeft, Relay, error_response

if TYPE_CHECKING:
    from pdtransfer.proxy.tracing import Tracing

access_log = logging.getLogger("pdtransfer.access")

_BODY_TIMEOUT_S = 60.0
_CLIENT_LEFT = 499


class Handler:
    def __init__(self, context: Context, tracing: Tracing | None) -> None:
        self._context = context
        self._options = context.options
        self._tracing = tracing
        self.in_flight = 0
        self.is_draining = False
        self._parser = ThreadPoolExecutor(1, "pd-proxy-parser")  # for large bodies, one at a time

    async def handle(self, request: web.Request) -> web.StreamResponse:
        forwarded = Forwarded(request, self._context.session)
        options = self._options
        relay = Relay(forwarded)
        status = _CLIENT_LEFT
        exchanges = list[Exchange]()
        route = request.match_info.route.resource
        name = f"{request.method} {route.canonical if route else ''}"
        span = self._tracing.begin(name, forwarded.headers) if self._tracing else None
        if options.lend_api_key and options.api_key:
            forwarded.headers.setdefault("Authorization", f"Bearer {options.api_key}")
        self.in_flight += 1
        try:
            response = await self._serve(forwarded, relay, exchanges)
            if not response.prepared:
                relay.stamp(response)
            if self.is_draining:
                response.force_close()
            status = response.status
            return response
        except ClientLeft:
            return web.Response(status=_CLIENT_LEFT)
        finally:
            self.in_flight -= 1
            self._context.metrics.requests.labels(status).inc()
            record = functools.partial(self._record, forwarded, name, status, monotonic(), span)
            if exchanges and (prefill := exchanges[0].prefill):
                prefill.task.add_done_callback(record)  # its report may come after the answer
            else:
                asyncio.get_running_loop().call_soon(record)

    def close(self) -> None:
        self._parser.shutdown(wait=False, cancel_futures=True)

    def _refusal(self, request: web.Request) -> web.Response | None:
        if self.in_flight > self._options.max_requests:
            return error_response(429, f"{self.in_flight - 1} requests are running; retry shortly")
        if (request.content_length or 0) > self._options.max_body_size:
            return self._too_large()
        return None

    def _too_large(self) -> web.Response:
        limit = self._options.max_body_size
        return error_response(413, f"the body is over the proxy's --max-body-size of {limit} bytes")

    async def _serve(
        self, forwarded: Forwarded, relay: Relay, exchanges: list[Exchange]
    ) -> web.StreamResponse:
        request = forwarded.request
        fleet = self._context.fleet
        if (refusal := self._refusal(request)) is not None:
            return refusal
        data = None
        body = None
        generating = None
        try:
            if request.method == "POST":
                data = await _read(request)
                body, generating = await self._parse(request, data)
        except web.HTTPRequestEntityTooLarge:
            return self._too_large()
        except asyncio.TimeoutError:
            return error_response(408, f"the body took over {_BODY_TIMEOUT_S:g} seconds")
        except (UsageError, web.RequestPayloadError) as error:
            return error_response(400, str(error))
        forwarded.identify(json_fields.small(body.fields, "request_id") if body else None)
        if body and request.content_type != "application/json":
            forwarded.headers["Content-Type"] = "application/json"
        if request.method == "POST" and request.path in apis.ADMIN_POSTS:
            return await broadcast(fleet, forwarded, body.encode() if body else None)
        if request.method == "GET" and request.path == apis.REALTIME:
            return await relay_socket(fleet, forwarded)
        exchanges.append(
            Exchange(
                context=self._context,
                forwarded=forwarded,
                relay=relay,
                body=body or data,
                completion=generating,
            )
        )
        return await exchanges[0].run()

    async def _parse(
        self, request: web.Request, data: bytes
    ) -> tuple[completion.Body | None, completion.Completion | None]:
        content_type = request.headers.get("Content-Type", "")
        read = functools.partial(completion.read, request.path, data, content_type)
        if len(data) < json_fields.LARGE_BYTES:
            return read()
        return await asyncio.get_running_loop().run_in_executor(self._parser, read)

    def _record(
        self, forwarded: Forwarded, name: str, status: int, ended: float, span: Any, *_: object
    ) -> None:
        """The log has the route and no header, since a query or a header may hold a key."""
        timeline = forwarded.timeline
        metrics = self._context.metrics
        if timeline.answered:
            metrics.first_byte.observe(timeline.answered - timeline.arrived)
            for stage, start, end in timeline.stages() if timeline.outcome != "relayed" else ():
                metrics.stages.labels(stage).observe(end - start)
        if access_log.isEnabledFor(logging.INFO):
            access_log.info("%s %d %s", name, status, timeline.summary(ended - timeline.arrived))
        if self._tracing:
            self._tracing.end(span, timeline, status, ended)


async def _read(request: web.Request) -> bytes:
    if request.content.is_eof():  # The usual case, which needs no timer.
        return await request.read()
    return await asyncio.wait_for(request.read(), _BODY_TIMEOUT_S)
