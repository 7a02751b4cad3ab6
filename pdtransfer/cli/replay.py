"""`pdtransfer replay`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer


def replay(
    trace: Annotated[Path, typer.Argument(help="A trace in Mooncake's JSON Lines format.")],
    workers: Annotated[int, typer.Option(min=1, max=4096, help="How many prefillers.")],
    cache_blocks: Annotated[
        int, typer.Option(min=0, help="The size of each one's cache, in the trace's blocks.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Run a trace through the proxy's routing policy, to size a fleet."""
    from pdtransfer.proxy.routing import replay as model

    requests = model.read_trace(trace)
    result = model.replay(requests, workers, cache_blocks)
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(result)))
        return
    typer.echo(
        f"{len(requests):,} requests, {workers:,} workers of {cache_blocks:,} blocks\n"
        f"  hits, cache-aware        {result.hit_rate:6.1%}\n"
        f"  hits, round robin        {result.round_robin_hit_rate:6.1%}\n"
        f"  hits, unlimited cache    {result.ideal_hit_rate:6.1%}\n"
        f"  busiest worker / mean    {result.max_load_ratio:6.2f}"
    )
