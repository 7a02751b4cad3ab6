"""Carries each rank's Stats to the API server, and shows them on its /metrics."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import msgspec
from prometheus_client import REGISTRY
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from pdtransfer.metrics import families
from pdtransfer.stats import Stats


class Snapshots(KVConnectorStats):
    """Totals since the start, under "ROLE RANK". So the newer simply replaces the older."""

    data: dict[str, Any]

    @classmethod
    def of(cls, rank: int, by_role: Mapping[str, Stats]) -> Snapshots:
        return cls({f"{role} {rank}": asdict(stats) for role, stats in by_role.items()})

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Snapshots) -> Snapshots:
        self.data = self.data | other.data
        return self

    def reduce(self) -> dict[str, int | float]:
        ranks = self.data.values()
        totals = {x: sum(rank[x] for rank in ranks) for x in ("sent_bytes", "received_bytes")}
        return totals | {"failures": sum(sum(rank["failures"].values()) for rank in ranks)}

    def is_empty(self) -> bool:
        return not self.data


class _Latest(Collector):
    def __init__(self) -> None:
        self.by_labels: dict[tuple[tuple[str, str], ...], dict[str, Any]] = {}

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        latest = list(self.by_labels.items())
        return families((dict(labels), msgspec.convert(data, Stats)) for labels, data in latest)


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
            role, rank = name.split()
            labels = (*self._labels[engine_idx], ("role", role), ("rank", rank))
            _LATEST.by_labels[labels] = data
