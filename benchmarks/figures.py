"""How a list of timings becomes a row of a table."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

Row = dict[str, Any]


def spread(name: str, values: Iterable[float]) -> Row:
    median, p99 = np.percentile(list(values), [50, 99])
    return {name: round(float(median), 3), f"{name}_p99": round(float(p99), 3)}


def show(title: str, rows: list[Row]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [columns, *([str(row.get(name, "")) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n## {title}")
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip(), flush=True)
