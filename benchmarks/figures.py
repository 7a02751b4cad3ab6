"""How a list of timings becomes a row of a table."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

Row = dict[str, Any]
FEWEST_VALUES = 6  # Fewer values give a median no interval of 95%.


def spread(name: str, values: Iterable[float]) -> Row:
    median, p99 = np.percentile(list(values), [50, 99])
    return {name: round(float(median), 3), f"{name}_p99": round(float(p99), 3)}


def median_interval(values: Iterable[float]) -> tuple[float, float, float]:
    """Return the median, and two of the values between which the true median lies with a chance
    of 95% or more. That holds for any distribution, if the values are independent."""
    ordered = sorted(values)
    count = len(ordered)
    if count < FEWEST_VALUES:
        raise ValueError(f"an interval needs {FEWEST_VALUES} values, not {count}")
    # Each value is below the true median as often as a coin shows heads.
    outside = 0
    ways = 1 + count
    while 40 * ways <= 2**count:
        outside += 1
        ways += math.comb(count, outside + 1)
    return float(np.median(ordered)), ordered[outside], ordered[-1 - outside]


def estimate(name: str, values: Iterable[float]) -> Row:
    median, low, high = median_interval(values)
    return {name: round(median, 2), f"{name}_95": [round(low, 2), round(high, 2)]}


def show(title: str, rows: list[Row]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [columns, *([str(row.get(name, "")) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n## {title}")
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip(), flush=True)
