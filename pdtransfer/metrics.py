"""Shows every live sender's and receiver's Stats in Prometheus's default registry."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import REGISTRY
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from pdtransfer.stats import BUCKETS_S, Stats

COUNTERS = {
    "completed_requests": "Requests whose chunks have all arrived.",
    "sent_bytes": "Bytes written to receivers.",
    "saved_bytes": "Bytes that compression has kept off the link.",
    "received_bytes": "Bytes of chunks that became readable.",
    "loaded_tokens": "Tokens unpacked into the engine's blocks.",
    "skipped_chunks": "Chunks not sent, because the receiver had them or did not need them.",
    "unread_chunks": "Chunks that arrived and were never read.",
    "expired_quarantine_pages": "Pages that left quarantine without their writer's word.",
}
PAGE_STATES = ("available", "reserved", "filling", "held", "quarantined")
REQUEST_STATES = ("active", "waiting")


def families(sources: Iterable[tuple[Mapping[str, str], Stats]]) -> Iterator[Metric]:
    """Metrics for some Stats, each with its labels. All must have the same label names."""
    listed = list(sources)
    names = list(listed[0][0]) if listed else []
    counters = {
        n: CounterMetricFamily(f"pdtransfer_{n}", h, labels=names) for n, h in COUNTERS.items()
    }
    up = GaugeMetricFamily("pdtransfer_up", "0 after an internal error stopped it.", labels=names)
    ratio = GaugeMetricFamily(
        "pdtransfer_compression_ratio", "KV bytes for each byte sent, so far.", labels=names
    )
    by_state = [*names, "state"]
    pages = GaugeMetricFamily("pdtransfer_pages", "The pool's pages.", labels=by_state)
    requests = GaugeMetricFamily("pdtransfer_requests", "Requests under way.", labels=by_state)
    failures = CounterMetricFamily("pdtransfer_failures", "Failures.", labels=[*names, "cause"])
    peers = GaugeMetricFamily("pdtransfer_peers", "Receivers.", labels=[*names, "transport"])
    latency = HistogramMetricFamily(
        "pdtransfer_stage_seconds", "Time spent in each stage.", labels=[*names, "stage"]
    )
    edges = [*map(str, BUCKETS_S), "+Inf"]
    for labels, stats in listed:
        values = list(labels.values())
        up.add_metric(values, stats.is_running)
        if stats.sent_bytes:
            ratio.add_metric(values, 1 + stats.saved_bytes / stats.sent_bytes)
        for name, counter in counters.items():
            counter.add_metric(values, getattr(stats, name))
        for state in PAGE_STATES:
            pages.add_metric([*values, state], getattr(stats, f"{state}_pages"))
        for state in REQUEST_STATES:
            requests.add_metric([*values, state], getattr(stats, f"{state}_requests"))
        for cause, count in stats.failures.items():
            failures.add_metric([*values, cause], count)
        for transport, count in stats.peers.items():
            peers.add_metric([*values, transport], count)
        for stage, seen in stats.latency.items():
            buckets = list(zip(edges, accumulate(seen.counts), strict=True))
            latency.add_metric([*values, stage], buckets, seen.total_s)
    yield from (*counters.values(), up, ratio, pages, requests, failures, peers, latency)


class _Live(Collector):
    def __init__(self) -> None:
        self._start_empty()
        # A child must not count its parent's endpoints.
        os.register_at_fork(after_in_child=self._start_empty)

    def _start_empty(self) -> None:
        self._lock = threading.Lock()
        self._sources: dict[Callable[[], Stats], tuple[str, int]] = {}

    def add(self, source: Callable[[], Stats], role: str, rank: int) -> None:
        with self._lock:
            if not self._sources:
                REGISTRY.register(self)
            self._sources[source] = role, rank

    def remove(self, source: Callable[[], Stats]) -> None:
        with self._lock:
            if self._sources.pop(source, None) and not self._sources:
                REGISTRY.unregister(self)

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            sources = list(self._sources.items())
        seen: Counter[tuple[str, int]] = Counter()
        labelled = []
        for source, (role, rank) in sources:
            labels = {"role": role, "rank": str(rank), "endpoint": str(seen[role, rank])}
            seen[role, rank] += 1
            labelled.append((labels, source()))
        return families(labelled)


LIVE = _Live()
