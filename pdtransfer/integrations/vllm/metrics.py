"""Carries each rank's Stats to the API server, and shows them on its /metrics."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import msgspec
from prometheus_client import REGISTRY
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from pdtransfer.engine.scheduler.cache_link import CacheFigures
from pdtransfer.engine.scheduler.courier import FirstTokenFigures
from pdtransfer.integrations.vllm.compat import KVConnectorPromMetrics, KVConnectorStats
from pdtransfer.metrics import families
from pdtransfer.stats import Stats

Labels = tuple[tuple[str, str], ...]


_CACHE = "cache"
_FIRST_TOKENS = "first_tokens"
# A scheduler's figures are under these names.
_KINDS: dict[str, type[CacheFigures | FirstTokenFigures]] = {
    _CACHE: CacheFigures,
    _FIRST_TOKENS: FirstTokenFigures,
}


class Snapshots(KVConnectorStats):
    """Totals since the start, so the newer replaces the older. A rank's are under "ROLE RANK"."""

    data: dict[str, Any]

    @classmethod
    def of(cls, rank: int, by_role: Mapping[str, Stats]) -> Snapshots:
        return cls({f"{role} {rank}": asdict(stats) for role, stats in by_role.items()})

    @classmethod
    def of_scheduler(
        cls, *, cache: CacheFigures | None, first_tokens: FirstTokenFigures | None
    ) -> Snapshots:
        figures = {_CACHE: cache, _FIRST_TOKENS: first_tokens}
        return cls({name: msgspec.to_builtins(each) for name, each in figures.items() if each})

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Snapshots) -> Snapshots:
        self.data = self.data | other.data
        return self

    def reduce(self) -> dict[str, int | float]:
        ranks = [data for name, data in self.data.items() if name not in _KINDS]
        totals = {x: sum(rank[x] for rank in ranks) for x in ("sent_bytes", "received_bytes")}
        return totals | {"failures": sum(sum(rank["failures"].values()) for rank in ranks)}

    def is_empty(self) -> bool:
        return not self.data


class _Latest(Collector):
    def __init__(self) -> None:
        self.by_labels: dict[Labels, dict[str, Any]] = {}
        self.of_schedulers: dict[tuple[str, Labels], dict[str, Any]] = {}

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        latest = list(self.by_labels.items())
        yield from families((dict(labels), msgspec.convert(data, Stats)) for labels, data in latest)
        merged: dict[str, Metric] = {}
        for (kind, labels), data in list(self.of_schedulers.items()):
            for family in msgspec.convert(data, _KINDS[kind]).families():
                samples = family.samples
                family.samples = []
                merged.setdefault(family.name, family).samples.extend(
                    sample._replace(labels=dict(labels) | sample.labels) for sample in samples
                )
        yield from merged.values()


_LATEST = _Latest()


class Exporter(KVConnectorPromMetrics):
    def __init__(
        self,
        vllm: Any,
        metric_types: Any,
        labelnames: list[str],
        labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm, metric_types, labelnames, labelvalues)
        self._labels = {
            engine: tuple(zip(labelnames, map(str, values), strict=True))
            for engine, values in labelvalues.items()
        }
        REGISTRY.register(_LATEST)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, data in transfer_stats_data.items():
            if name in _KINDS:
                _LATEST.of_schedulers[name, self._labels[engine_idx]] = data
            else:
                role, rank = name.split()
                labels = (*self._labels[engine_idx], ("role", role), ("rank", rank))
                _LATEST.by_labels[labels] = data
