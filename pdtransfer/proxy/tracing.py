"""OpenTelemetry spans for each request. It needs the `otel` extra."""

from __future__ import annotations

import time

from multidict import CIMultiDict
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pdtransfer.proxy.request.timeline import Timeline

_EXPORT_TIMEOUT_S = 3


class Tracing:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({"service.name": "pdtransfer-proxy"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("pdtransfer")
        self._propagator = TraceContextTextMapPropagator()

    def begin(self, name: str, headers: CIMultiDict[str]) -> trace.Span:
        """Start a span in the client's trace, and make it the engines' parent in `headers`."""
        clients_trace = self._propagator.extract(headers)
        span = self._tracer.start_span(name, clients_trace, kind=trace.SpanKind.SERVER)
        self._propagator.inject(headers, trace.set_span_in_context(span))
        return span

    def end(self, span: trace.Span, timeline: Timeline, status: int, ended: float) -> None:
        """End a request's span, and add a child for each of its stages."""
        # The timeline's clock is monotonic, and began at this time of day.
        epoch_ns = time.time_ns() - time.monotonic_ns()
        parent = trace.set_span_in_context(span)
        for name, start, end in timeline.stages():
            stage = self._tracer.start_span(name, parent, start_time=epoch_ns + int(start * 1e9))
            stage.end(epoch_ns + int(end * 1e9))
        span.set_attributes(
            {
                "http.response.status_code": status,
                "pdtransfer.request_id": timeline.safe_id,
                "pdtransfer.prefiller": timeline.prefiller,
                "pdtransfer.decoder": timeline.decoder,
                "pdtransfer.outcome": timeline.outcome,
            }
        )
        if status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end(epoch_ns + int(ended * 1e9))

    def close(self) -> None:
        self._provider.shutdown()
