"""A cache server's figures for Prometheus."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pdtransfer.cache.format.messages import CacheStats

_BY_TIER = {
    "capacity_bytes": (GaugeMetricFamily, "The tier's size."),
    "used_bytes": (GaugeMetricFamily, "How much of it is taken."),
    "chunks": (GaugeMetricFamily, "Chunks in the tier."),
    "hit_chunks": (CounterMetricFamily, "Chunks that lookups found there."),
    "stored_chunks": (CounterMetricFamily, "Chunks saved to it."),
    "evicted_chunks": (CounterMetricFamily, "Chunks that left it to make room."),
    "errors": (CounterMetricFamily, "Damaged chunks, and failed reads, writes and calls."),
}
_OVERALL = {
    "missed_chunks": (CounterMetricFamily, "Chunks that lookups did not find."),
    "unwritten_chunks": (GaugeMetricFamily, "Chunks that wait to be written to the disk."),
    "pinned_chunks": (GaugeMetricFamily, "Chunks that requests count on."),
    "filling_chunks": (GaugeMetricFamily, "Pages that clients may be writing."),
    "resharded_chunks": (CounterMetricFamily, "Chunks built for engines that are split otherwise."),
}
# The remote store's master reports its sizes itself.
_OF_THE_REMOTE_TIER = ("hit_chunks", "stored_chunks", "errors")
_WITH_A_REMOTE_TIER = {
    "remote_up": (GaugeMetricFamily, "Whether the remote store answers in time."),
    "unsent_chunks": (GaugeMetricFamily, "Chunks that wait to be put in the remote store."),
}


def families(stats: CacheStats) -> Iterator[Metric]:
    for name, (kind, about) in _BY_TIER.items():
        family = kind(f"pdtransfer_cache_{name}", about, labels=["tier"])
        family.add_metric(["ram"], getattr(stats.ram, name))
        family.add_metric(["disk"], getattr(stats.disk, name))
        if stats.remote and name in _OF_THE_REMOTE_TIER:
            family.add_metric(["remote"], getattr(stats.remote, name))
        yield family
    overall = dict(_OVERALL)
    if stats.remote:
        overall |= _WITH_A_REMOTE_TIER
    for name, (kind, about) in overall.items():
        yield kind(f"pdtransfer_cache_{name}", about, value=int(getattr(stats, name)))


class CacheCollector(Collector):
    def __init__(self, source: Callable[[], CacheStats]) -> None:
        self._source = source

    def collect(self) -> Iterator[Metric]:
        return families(self._source())
