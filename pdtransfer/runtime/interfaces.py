"""How many bytes each of this host's network interfaces has sent."""

from __future__ import annotations

import contextlib
from pathlib import Path


def sent_bytes() -> dict[str, int]:
    counts = {}
    with contextlib.suppress(OSError, ValueError, IndexError):
        for line in Path("/proc/self/net/dev").read_text().splitlines()[2:]:
            name, _, figures = line.partition(":")
            counts[f"TCP over {name.strip()}"] = int(figures.split()[8])
        for path in Path("/sys/class/infiniband").glob("*/ports/*/counters/port_xmit_data"):
            counts[f"RDMA over {path.parts[4]}:{path.parts[6]}"] = 4 * int(path.read_text())
    return counts
