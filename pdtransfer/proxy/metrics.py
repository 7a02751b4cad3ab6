"""The proxy's Prometheus metrics."""

from __future__ import annotations

from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

if TYPE_CHECKING:
    from pdtransfer.proxy.fleet.fleet import Fleet

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.requests = self._counter("requests", "Requests, by their status.", "status")
        self.prefills = self._counter("prefills", "How the KV reached the decoder.", "outcome")
        self.canaries = self._counter("canaries", "Canaries sent through pairs.", "result")
        self._failures = self._counter("failures", "Failed calls.", "stage", "cause")
        self._by_engine = self._counter(
            "engine_failures", "Failed calls, by engine.", "engine", "stage", "cause"
        )
        self.first_byte = self._histogram(
            "first_byte_seconds", "From a request's arrival to the first byte of its answer."
        )
        self.stages = self._histogram("stage_seconds", "What that time goes to.", "stage")
        self._in_flight = self._gauge("requests_in_flight", "Requests being served.")
        self._ready = self._gauge("engine_ready", "1 if it takes requests.", "engine")
        self._open = self._gauge("engine_breaker_open", "1 while it is taken out.", "engine")
        self._open_pairs = self._gauge(
            "pair_breaker_open", "1 while it gets no transfers.", "prefiller", "decoder"
        )

    def failed(self, engine: str, stage: str, cause: str) -> None:
        self._failures.labels(stage, cause).inc()
        self._by_engine.labels(engine, stage, cause).inc()

    def render(self, in_flight: int, fleet: Fleet) -> bytes:
        self._in_flight.set(in_flight)
        for gauge in (self._ready, self._open, self._open_pairs):
            gauge.clear()
        for engine in fleet.engines.values():
            self._ready.labels(engine.name).set(engine.ready)
            self._open.labels(engine.name).set(bool(engine.breaker.reason))
        for (prefiller, decoder), breaker in fleet.pairing.breakers.items():
            if breaker.reason:
                self._open_pairs.labels(prefiller.name, decoder.name).set(1)
        return generate_latest(self.registry)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(name, about, labels, "pdtransfer_proxy", registry=self.registry)

    def _gauge(self, name: str, about: str, *labels: str) -> Gauge:
        return Gauge(name, about, labels, "pdtransfer_proxy", registry=self.registry)

    def _histogram(self, name: str, about: str, *labels: str) -> Histogram:
        registry = self.registry
        return Histogram(
            name, about, labels, "pdtransfer_proxy", registry=registry, buckets=_BUCKETS_S
        )
