"""The proxy's Prometheus metrics."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

_NAMESPACE = "pdtransfer_proxy"
_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKEN_BUCKETS_S = (0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1)
# So many tenants have series of their own, and all later ones share one.
MOST_TENANTS = 64
_OTHER_TENANTS = "(other)"


class EngineState(NamedTuple):
    name: str
    is_ready: bool
    is_breaker_open: bool


class ModelSeries(NamedTuple):
    first_token: Histogram
    token: Histogram
    longest_gap: Histogram


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        requests = self._counter("requests", "Requests, by their status.", "status")
        prefills = self._counter("prefills", "How the KV reached the decoder.", "outcome")
        self.canaries = self._counter("canaries", "Canaries sent through pairs.", "result")
        self._failures = self._counter("failures", "Failed calls.", "stage", "cause")
        self._by_engine = self._counter(
            "engine_failures", "Failed calls, by engine.", "engine", "stage", "cause"
        )
        self.first_byte = self._histogram(
            "first_byte_seconds", "From a request's arrival to the first byte of its answer."
        )
        stages = self._histogram("stage_seconds", "What that time goes to.", "stage")
        refusals = self._counter("queue_refusals", "Requests that no engine saw.", "reason")
        self.queue_wait = self._histogram("queue_wait_seconds", "Waits in the proxy's queue.")
        self.resumes = self._counter("resumes", "Streams that lost their decoder.", "result")
        for result in ("resumed", "failed"):  # An alert would miss the first count of a new series.
            self.resumes.labels(result)
        answers = self._counter("answers", "Requests to generate.", "model", "tenant", "result")
        self._by_model = ModelSeries(
            first_token=self._histogram("first_token_seconds", "A stream's first token.", "model"),
            token=self._histogram(
                "token_seconds", "Its mean for each later one.", "model", buckets=_TOKEN_BUCKETS_S
            ),
            longest_gap=self._histogram("longest_gap_seconds", "Its longest pause.", "model"),
        )
        self._tenants = {""}
        # Each request finds its series by these, and prometheus_client's own lookup is slow.
        self.requests_by_status = functools.cache(requests.labels)
        self.prefills_by_outcome = functools.cache(prefills.labels)
        self.seconds_by_stage = functools.cache(stages.labels)
        self.refusals = functools.cache(refusals.labels)
        self.of_model = functools.cache(self._of_model)
        self._answers = functools.cache(answers.labels)
        self._needed = self._gauge("engines_needed", "For this proxy's load.", "model", "side")
        self._depth = self._gauge("queue_depth", "Requests that wait in the proxy.", "priority")
        self._in_flight = self._gauge("requests_in_flight", "Requests being served.")
        self._ready = self._gauge("engine_ready", "1 if it takes requests.", "engine")
        self._open = self._gauge("engine_breaker_open", "1 while it is taken out.", "engine")
        self._open_pairs = self._gauge(
            "pair_breaker_open", "1 while it gets no transfers.", "prefiller", "decoder"
        )

    def count_failure(self, engine: str, stage: str, cause: str) -> None:
        self._failures.labels(stage, cause).inc()
        self._by_engine.labels(engine, stage, cause).inc()

    def count_answer(self, model: str, tenant: str, result: str, *, is_proven: bool) -> None:
        """Only a request that an engine has served can give its tenant series of its own."""
        if is_proven and len(self._tenants) <= MOST_TENANTS:
            self._tenants.add(tenant)
        self._answers(model, tenant if tenant in self._tenants else _OTHER_TENANTS, result).inc()

    def set_needed(self, model: str, *, prefillers: float | None, decoders: float | None) -> None:
        for side, engines in (("prefiller", prefillers), ("decoder", decoders)):
            if engines is not None:
                self._needed.labels(model, side).set(engines)

    def set_depths(self, depths: Mapping[int, int]) -> None:
        self._depth.clear()
        for priority, requests in {0: 0, **depths}.items():
            self._depth.labels(priority).set(requests)

    def render(
        self, in_flight: int, engines: Iterable[EngineState], open_pairs: Iterable[tuple[str, str]]
    ) -> bytes:
        """Return the page. `open_pairs` names the engines of each pair whose breaker is open."""
        self._in_flight.set(in_flight)
        for gauge in (self._ready, self._open, self._open_pairs):
            gauge.clear()
        for engine in engines:
            self._ready.labels(engine.name).set(engine.is_ready)
            self._open.labels(engine.name).set(engine.is_breaker_open)
        for prefiller, decoder in open_pairs:
            self._open_pairs.labels(prefiller, decoder).set(1)
        return generate_latest(self.registry)

    def _of_model(self, model: str) -> ModelSeries:
        return ModelSeries(*(histogram.labels(model) for histogram in self._by_model))

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(name, about, labels, _NAMESPACE, registry=self.registry)

    def _gauge(self, name: str, about: str, *labels: str) -> Gauge:
        return Gauge(name, about, labels, _NAMESPACE, registry=self.registry)

    def _histogram(
        self, name: str, about: str, *labels: str, buckets: tuple[float, ...] = _BUCKETS_S
    ) -> Histogram:
        return Histogram(name, about, labels, _NAMESPACE, registry=self.registry, buckets=buckets)
