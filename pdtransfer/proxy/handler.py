"""What happens to each forwarded request: admission, its body, its way, and its line in the log."""

from __future__ import annotations

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TYPE_CHECKING, Any

from aiohttp import web

from pdtransfer.errors import UsageError
from pdtransfer.proxy.http import apis, forms, json_fields, uploads
from pdtransfer.proxy.http.bodies import Body
from pdtransfer.proxy.http.budget import Budget, Hold, NoRoom
from pdtransfer.proxy.http.errors import error_response
from pdtransfer.proxy.request.broadcast import broadcast, list_models, listers_of_all_models
from pdtransfer.proxy.request.completion import Completion, read
from pdtransfer.proxy.request.context import Context
from pdtransfer.proxy.request.exchange import Exchange
from pdtransfer.proxy.request.forwarded import Forwarded
from pdtransfer.proxy.request.realtime import relay_socket
from pdtransfer.proxy.request.relay import ClientLeft
from pdtransfer.proxy.request.timeline import Timeline

if TYPE_CHECKING:  # The module needs OpenTelemetry, which is an extra.
    from pdtransfer.proxy.tracing import Tracing

access_log = logging.getLogger("pdtransfer.access")

_CLIENT_LEFT = 499


class Handler:
    def __init__(self, context: Context, tracing: Tracing | None) -> None:
        self._context = context
        self._tracing = tracing
        self.in_flight = 0
        # So many of those have yet to send their body, and take no place from those that have.
        self._uploading = 0
        self.is_draining = False
        # Answers have a part of their own, so that none waits for the bodies that wait for it.
        limit = context.options.max_bytes_in_flight
        self.answers = Budget(limit // 4)
        self.bodies = Budget(limit - self.answers.limit)
        # This thread parses large bodies, one at a time.
        self._parser = ThreadPoolExecutor(1, "pd-proxy-parser")

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """Serve a request, and account for it however it ends."""
        options = self._context.options
        forwarded = Forwarded(request, self._context.session, Hold(self.answers))
        body_hold = Hold(self.bodies, lambda: self._context.dispatcher.make_way(forwarded.standing))
        route = _route_of(request)
        span = self._tracing.begin(route, forwarded.headers) if self._tracing else None
        if options.lend_api_key and options.api_key:
            forwarded.headers.setdefault("Authorization", f"Bearer {options.api_key}")
        status = _CLIENT_LEFT
        self.in_flight += 1
        try:
            response = await self._serve(forwarded, body_hold)
            if not response.prepared:
                forwarded.stamp(response)
            if self.is_draining:
                response.force_close()
            if forwarded.answer_hold.size and not response.prepared:
                await _send(request, response)
            status = response.status
            if status == 200:
                status = forwarded.timeline.failed_with or status
            return response
        except ClientLeft:
            return web.Response(status=_CLIENT_LEFT)
        finally:
            self.in_flight -= 1
            body_hold.resize(0)
            forwarded.answer_hold.resize(0)
            self._context.metrics.requests_by_status(status).inc()
            self._record_when_whole(forwarded, route, status, span)

    def close(self) -> None:
        self._parser.shutdown(wait=False, cancel_futures=True)

    async def _serve(self, forwarded: Forwarded, hold: Hold) -> web.StreamResponse:
        context = self._context
        request = forwarded.request
        data = None
        body = None
        completion = None
        try:
            forwarded.standing = context.tenants.standing(forwarded.headers)
            if request.method == "POST":
                data = await self._receive(request, hold)
            others = self.in_flight - self._uploading - 1
            is_full = others >= context.options.max_requests
            if is_full and not context.dispatcher.make_way(forwarded.standing):
                return self._full(f"{others} requests are running")
            if data is not None:
                body, completion = await self._parse(request, data)
        except NoRoom:
            return self._full("other bodies fill the proxy's --max-bytes-in-flight")
        except uploads.TooLarge:
            return self._too_large()
        except asyncio.TimeoutError:
            return error_response(408, f"the body took over {uploads.TIMEOUT_S:g} seconds")
        except (UsageError, web.RequestPayloadError) as error:
            return error_response(400, str(error))
        forwarded.identify(json_fields.setting(body.fields, "request_id") if body else None)
        if body and request.content_type != "application/json":
            forwarded.headers["Content-Type"] = "application/json"

        model = _model_of(request, body, data)
        if completion is not None:
            return await Exchange(context, forwarded, completion=completion, model=model).run()
        if request.method == "GET" and request.path == apis.MODELS:
            decoders = listers_of_all_models(context)
            if len(decoders) > 1:
                return await list_models(forwarded, decoders)
        if request.method == "POST" and request.path in apis.ADMIN_POSTS:
            return await broadcast(context, forwarded, body)
        if request.method == "GET" and request.path == apis.REALTIME:
            return await relay_socket(context, forwarded)
        relayed_body = body.encode() if body else data
        return await Exchange(context, forwarded, relayed_body=relayed_body, model=model).run()

    async def _receive(self, request: web.Request, hold: Hold) -> bytes:
        self._uploading += 1
        try:
            return await uploads.receive(request, hold, self._context.options.max_body_size)
        finally:
            self._uploading -= 1

    def _full(self, reason: str) -> web.Response:
        self._context.metrics.refusals("full").inc()
        return error_response(429, f"{reason}; retry shortly")

    def _too_large(self) -> web.Response:
        limit = self._context.options.max_body_size
        return error_response(413, f"the body is over the proxy's --max-body-size of {limit} bytes")

    async def _parse(
        self, request: web.Request, data: bytes
    ) -> tuple[Body | None, Completion | None]:
        content_type = request.headers.get("Content-Type", "")
        if len(data) < json_fields.LARGE_BYTES:
            return read(request.path, data, content_type)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._parser, read, request.path, data, content_type)

    def _record_when_whole(self, forwarded: Forwarded, route: str, status: int, span: Any) -> None:
        """Record a request after its answer has left, and after its prefill, which may be later."""
        ended = monotonic()
        timeline = forwarded.timeline

        def record(_: object = None) -> None:
            self._record(timeline, route, status, ended)
            if timeline.pool:
                self._judge(timeline, forwarded.standing.name, status)
            if self._tracing:
                self._tracing.end(span, timeline, status, ended)

        if forwarded.prefilling is not None:
            forwarded.prefilling.add_done_callback(record)
        else:
            asyncio.get_running_loop().call_soon(record)

    def _record(self, timeline: Timeline, route: str, status: int, ended: float) -> None:
        metrics = self._context.metrics
        stages = timeline.stages()
        if timeline.outcome != "relayed":
            metrics.queue_wait.observe(timeline.waited_s)
        if timeline.answered:
            metrics.first_byte.observe(timeline.answered - timeline.arrived)
            if timeline.outcome != "relayed":
                for name, start, end in stages:
                    metrics.seconds_by_stage(name).observe(end - start)
        if access_log.isEnabledFor(logging.INFO):
            access_log.info("%s %d %s", route, status, timeline.summary(stages, ended))

    def _judge(self, timeline: Timeline, tenant: str, status: int) -> None:
        """Count what the client of a request to generate has got."""
        options = self._context.options
        series = self._context.metrics.of_model(timeline.pool)
        if timeline.is_stream and timeline.answered:
            series.first_token.observe(timeline.answered - timeline.arrived)
            if (token_s := timeline.token_s) is not None:
                series.token.observe(token_s)
                series.longest_gap.observe(timeline.longest_gap_s)
        if status == 200:
            is_met = timeline.meets(options.first_token_target, options.token_target)
            result = "within_target" if is_met else "late"
        elif status == 429:
            result = "refused"
        elif status >= 500:
            result = "failed"
        else:  # The request was a bad one, or its client has left.
            return
        self._context.metrics.count_answer(timeline.pool, tenant, result, is_proven=status == 200)


def _model_of(request: web.Request, body: Body | None, data: bytes | None) -> object:
    """Return the `model` of a body or of a form. A request that names none has None."""
    if body:
        return json_fields.setting(body.fields, "model")
    if data and request.path in apis.UPLOADS:
        names = forms.values_of("model", request.headers.get("Content-Type", ""), data)
        return names[-1].decode(errors="replace") if names else None
    return None


def _route_of(request: web.Request) -> str:
    """Name a request by its method and route alone, since a query or a header may hold a key."""
    resource = request.match_info.route.resource
    return f"{request.method} {resource.canonical if resource else ''}"


async def _send(request: web.Request, response: web.StreamResponse) -> None:
    """Send a large answer here, so that it is counted until the client has read it."""
    try:
        await response.prepare(request)
        await response.write_eof()
    except ConnectionError:
        raise ClientLeft from None
