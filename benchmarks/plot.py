"""The headline plot: blocks to blocks, beside the peers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

OURS, PEER, FLOOR = "#1f6fd0", "#9aa3ad", "#d5d9de"


def draw(results: dict[str, Any], path: Path) -> None:
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    rows = list(results["handoff"])
    rows += [row | {"what": f"NIXL, {row['what']}"} for row in results.get("nixl", ())]
    sizes = sorted({row["tokens"] for row in rows})
    names = list(dict.fromkeys(row["what"] for row in rows))
    names.sort(key=lambda name: (name == "plain copy", not name.startswith("pdtransfer")))
    size = 3 + 3.6 * len(sizes), 1.3 + 0.33 * len(names)
    figure, axes = pyplot.subplots(1, len(sizes), figsize=size, sharey=True, squeeze=False)
    for axis, tokens in zip(axes[0], sizes, strict=True):
        times = {row["what"]: row["ms"] for row in rows if row["tokens"] == tokens}
        # One peer is a hundred times slower, and would flatten the rest.
        limit = 1.25 * max(ms for ms in times.values() if ms < 6 * times[names[0]])
        for place, name in enumerate(names):
            colour = OURS if name.startswith("pdt") else FLOOR if name == "plain copy" else PEER
            ms = times[name]
            axis.barh(place, min(ms, limit), color=colour, height=0.7)
            off = ms > limit
            text = f"{ms:.3g} → " if off else f" {ms:.3g}"
            axis.text(min(ms, limit), place, text, va="center", ha="right" if off else "left")
        axis.set(xlim=(0, limit), title=f"{tokens:,} tokens", xlabel="median ms; lower is better")
        axis.set_yticks(range(len(names)), names)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0][0].invert_yaxis()
    device = results["hardware"].partition(",")[0]
    figure.suptitle(f"An 8B model's KV, from one process's blocks to another's ({device})")
    figure.tight_layout()
    figure.savefig(path, dpi=110)
