"""Reads what a prefiller's senders have done from its /metrics."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families


class Counters(NamedTuple):
    """A prefiller's figures, summed over its ranks."""

    requests: float
    sent_bytes: float
    # Compression has saved so many bytes.
    saved_bytes: float
    writing_s: float
    # So many pages are being written from, or were when their transfer was given up.
    pages_in_writes: float


async def read_counters(session: aiohttp.ClientSession, url: str) -> Counters:
    async with session.get(f"{url}/metrics") as response:
        page = await response.text()
    lines = [line for line in page.splitlines() if 'role="sender"' in line]
    # A sum's key is the metric's name, and its state or stage if it has one.
    sums: defaultdict[tuple[str, str], float] = defaultdict(float)
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            kind = sample.labels.get("state") or sample.labels.get("stage", "")
            sums[sample.name, kind] += sample.value
    return Counters(
        requests=sums["pdtransfer_completed_requests_total", ""],
        sent_bytes=sums["pdtransfer_sent_bytes_total", ""],
        saved_bytes=sums["pdtransfer_saved_bytes_total", ""],
        writing_s=sums["pdtransfer_stage_seconds_sum", "write"],
        pages_in_writes=sums["pdtransfer_pages", "filling"]
        + sums["pdtransfer_pages", "quarantined"],
    )
