"""The benchmarks' plots. For the JSON of vllm_first_token.py, vllm_timeline.py or vllm_load.py:

python benchmarks/plot.py JSON PLOT
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

OURS, PEER, FLOOR = "#1f6fd0", "#9aa3ad", "#d5d9de"
LOAD_LOOKS = {
    "ours": ("pdtransfer", OURS),
    "pull": ("NixlConnector", "#c9a227"),
    "push": ("NixlPushConnector", "#d0621f"),
    "undivided": ("undivided engines", PEER),
}


def draw(results: dict[str, Any], path: Path) -> None:
    """Blocks to blocks, beside the peers."""
    rows = list(results["handoff"])
    rows += [row | {"what": f"NIXL, {row['what']}"} for row in results.get("nixl", ())]
    sizes = sorted({row["tokens"] for row in rows})
    names = list(dict.fromkeys(row["what"] for row in rows))
    names.sort(key=lambda name: (name == "plain copy", not name.startswith("pdtransfer")))
    size = 3 + 3.6 * len(sizes), 1.3 + 0.33 * len(names)
    figure = _figure(*size)
    axes = figure.subplots(1, len(sizes), sharey=True, squeeze=False)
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
    figure.savefig(path, dpi=110)


def draw_first_tokens(rows: list[dict[str, Any]], path: Path) -> None:
    """A panel for each figure that was measured, with a bar for each contender and length."""
    transfers = [x for x in rows if x["table"] == "idle" and x["flow"] in ("proxy", "pushed")]
    hits = [x for x in rows if x["flow"] == "hit"]
    panels = [
        ("Added to one engine's first token", transfers, "added_ms"),
        ("Added to its second token", transfers, "second_added_ms"),
        ("The first token of a hit in RAM", hits, "ms"),
    ]
    panels = [panel for panel in panels if panel[1]]
    figure = _figure(4.8 * max(len(panels), 1), 4)
    for number, (title, its_rows, column) in enumerate(panels, 1):
        # The two tokens have one scale.
        beside = figure.axes[0] if column == "second_added_ms" else None
        axis = figure.add_subplot(1, len(panels), number, sharey=beside)
        _draw_bars(axis, its_rows, column)
        axis.set(title=title, xlabel="tokens", ylabel="median ms; lower is better")
        axis.spines[["top", "right"]].set_visible(False)
        axis.legend(frameon=False, fontsize="small", loc="upper left")
    figure.savefig(path, dpi=110)


def _draw_bars(axis: Any, rows: list[dict[str, Any]], column: str) -> None:
    """Each bar has a whisker for its confidence interval."""
    lengths = sorted({row["tokens"] for row in rows})
    series: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        name = row["name"] + ", scattered blocks" * (row.get("blocks") == "scattered")
        series.setdefault(name, []).append(row)
    width = 0.8 / len(series)
    for place, name in enumerate(sorted(series, key=lambda x: (not x.startswith("pdt"), x))):
        places = [lengths.index(x["tokens"]) - 0.4 + (place + 0.5) * width for x in series[name]]
        medians = [x[column] for x in series[name]]
        whiskers = [
            [abs(x[f"{column}_95"][end] - x[column]) for x in series[name]] for end in (0, 1)
        ]
        look = {"color": OURS if name.startswith("pdt") else PEER, "label": name}
        look["alpha"] = 0.55 if "," in name else 1  # a variant
        bars = axis.bar(places, medians, width, yerr=whiskers, error_kw={"lw": 0.8}, **look)
        axis.bar_label(bars, fmt="%.1f", fontsize="small")
    axis.set_xticks(range(len(lengths)), [f"{tokens:,}" for tokens in lengths])


def draw_timelines(rows: list[dict[str, Any]], path: Path) -> None:
    """A line for each event, whose bar is the time since the event above."""
    titles = list(dict.fromkeys(row["table"] for row in rows))
    figure = _figure(11, 0.8 * len(titles) + 0.24 * len(rows))
    for number, title in enumerate(titles, 1):
        events = [row for row in rows if row["table"] == title]
        axis, waits = figure.add_subplot(len(titles), 1, number), [x["wait_ms"] for x in events]
        ours = "proxy", "sender", "receiver", "cache client"
        colours = [OURS if x["who"] in ours else PEER for x in events]
        starts = [x["ms"] - x["wait_ms"] for x in events]
        axis.bar_label(
            axis.barh(range(len(events)), waits, left=starts, color=colours), fmt=" %.2f"
        )
        axis.set_yticks(range(len(events)), [f"{x['who']} {x['what']}" for x in events])
        axis.set(title=title, xlabel="median ms")
        axis.spines[["top", "right"]].set_visible(False)
        axis.invert_yaxis()
    figure.savefig(path, dpi=110)


def draw_loads(rows: list[dict[str, Any]], path: Path) -> None:
    """Goodput against the offered load, with a line for each system of the sweep."""
    series: dict[str, dict[float, float]] = {}
    for row in rows:
        if row["table"] == "sweep":
            series.setdefault(row["system"], {})[row["offered_per_s"]] = row["good_per_s"]
    figure = _figure(7, 4.4)
    axis = figure.add_subplot()
    for name in sorted(series):
        system, comma, variant = name.replace("-", ", ").partition(",")
        label, colour = LOAD_LOOKS[system]
        offered, good = zip(*sorted(series[name].items()), strict=True)
        style = "s--" if variant else "o-"
        axis.plot(offered, good, style, color=colour, label=label + comma + variant)
    top = 1.15 * max((max(points.values()) for points in series.values()), default=1)
    axis.plot([0, top], [0, top], color=FLOOR, zorder=0, label="every request")
    axis.set(xlim=0, ylim=(0, top), xlabel="requests offered each second")
    axis.set(title="Goodput", ylabel="requests a second that meet both targets")
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, fontsize="small", loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("plot", type=Path)
    args = parser.parse_args()
    saved = json.loads(args.json.read_text())["rows"]
    if "who" in saved[0]:
        draw_timelines(saved, args.plot)
    elif "system" in saved[0]:
        draw_loads(saved, args.plot)
    else:
        draw_first_tokens(saved, args.plot)
