"""The proxy's Prometheus metrics."""

from __future__ import annotations

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from pdtransfer.proxy.engine import Engine

_PREFIX = "pdtransfer_proxy_"
_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter(
            _PREFIX + "requests", "Requests, by their status.", ["status"], registry=registry
        )
        self.first_byte = Histogram(
            _PREFIX + "first_byte_seconds",
            "From a request's arrival to the first byte of its answer.",
            buckets=_BUCKETS_S,
            registry=registry,
        )
        self.prefills = Counter(
            _PREFIX + "prefills", "How the KV reached the decoder.", ["outcome"], registry=registry
        )
        self.failures = Counter(
            _PREFIX + "failures", "Failed calls.", ["stage", "cause"], registry=registry
        )
        self._in_flight = Gauge(
            _PREFIX + "requests_in_flight", "Requests being served.", registry=registry
        )
        self._ready = Gauge(
            _PREFIX + "engine_ready", "1 if it takes requests.", ["engine"], registry=registry
        )

    def render(self, in_flight: int, engines: Iterable[Engine]) -> bytes:
        self._in_flight.set(in_flight)
        self._ready.clear()
        for engine in engines:
            self._ready.labels(engine.url).set(engine.ready)
        return generate_latest(self._registry)
