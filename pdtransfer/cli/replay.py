"""`pdtransfer replay`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from pdtransfer.errors import UsageError

if TYPE_CHECKING:
    from pdtransfer.proxy.replay.autoscale import Scaling
    from pdtransfer.proxy.replay.hits import Hits
    from pdtransfer.proxy.replay.sizing import Sizing

_BAR_COLUMNS = 24
_MOST_TOKENS = 1 << 40


def replay(
    trace: Annotated[Path, typer.Argument(help="A trace in Mooncake's JSON Lines format.")],
    first_token_target: Annotated[float | None, Option(help="Seconds to the first token.")] = None,
    token_target: Annotated[float | None, Option(help="Mean seconds for each later one.")] = None,
    prefill_rate: Annotated[
        float | None, Option(help="Prompt tokens that one engine computes a second.")
    ] = None,
    step_time: Annotated[
        float | None, Option(help="Seconds for a step that decodes one request.")
    ] = None,
    full_step_time: Annotated[
        float | None, Option(help="Seconds for a step that fills all seats.")
    ] = None,
    seats: Annotated[int, Option(min=1, max=1 << 20, help="vLLM's --max-num-seqs.")] = 256,
    step_tokens: Annotated[
        int, Option(min=16, max=_MOST_TOKENS, help="vLLM's --max-num-batched-tokens.")
    ] = 8192,
    kv_tokens: Annotated[
        int | None, Option(min=1, max=_MOST_TOKENS, help="The tokens in an engine's KV cache.")
    ] = None,
    cache_blocks: Annotated[
        int, Option(min=0, help="The size of an engine's prefix cache, in the trace's blocks.")
    ] = 0,
    prefillers: Annotated[
        int | None, Option(min=1, max=1024, help="With --decoders, judge this fleet.")
    ] = None,
    decoders: Annotated[int | None, Option(min=1, max=1024)] = None,
    workers: Annotated[
        int | None, Option(min=1, max=4096, help="Only count the hits of so many prefillers.")
    ] = None,
    autoscale: Annotated[
        bool, Option("--autoscale", help="Let the fleet follow the proxy's figures for scaling.")
    ] = False,
    start_time: Annotated[
        float, Option(min=0, max=86_400, help="With --autoscale, seconds for an engine to start.")
    ] = 60.0,
    proxies: Annotated[
        int, Option(min=1, max=64, help="With --workers or --autoscale, the proxy's replicas.")
    ] = 1,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Run a trace through the proxy's queue, to size a fleet."""
    from pdtransfer.proxy.replay.autoscale import autoscale as run_autoscaler
    from pdtransfer.proxy.replay.engine import Speeds
    from pdtransfer.proxy.replay.hits import count_hits
    from pdtransfer.proxy.replay.run import Targets
    from pdtransfer.proxy.replay.sizing import Sizer, Split
    from pdtransfer.proxy.replay.trace import read_trace

    if workers is not None:
        if first_token_target or token_target or prefillers or decoders or autoscale:
            raise UsageError("--workers only counts hits; to size a fleet, leave it out")
        requests = read_trace(trace)
        hits = count_hits(requests, workers, cache_blocks, proxies)
        heading = f"{len(requests):,} requests, {workers:,} workers of {cache_blocks:,} blocks\n"
        typer.echo(json.dumps(dataclasses.asdict(hits)) if as_json else heading + _hits_text(hits))
        return

    if (prefillers is None) != (decoders is None):
        raise UsageError("give both --prefillers and --decoders, or neither")
    targets = Targets(
        first_token=_given("--first-token-target", first_token_target),
        token=_given("--token-target", token_target),
    )
    speeds = Speeds(
        prefill_rate=_given("--prefill-rate", prefill_rate),
        step_time=_given("--step-time", step_time),
        full_step_time=_given("--full-step-time", full_step_time),
        seats=seats,
        step_tokens=step_tokens,
        kv_tokens=kv_tokens or _MOST_TOKENS,
        cache_blocks=cache_blocks,
    )
    split = Split(prefillers, decoders) if prefillers and decoders else None
    if autoscale:
        scaling = run_autoscaler(
            read_trace(trace),
            speeds,
            targets,
            first=split or Split(prefillers=1, decoders=1),
            start_s=start_time,
            proxies=proxies,
        )
        typer.echo(json.dumps(dataclasses.asdict(scaling)) if as_json else _scaling_text(scaling))
        return
    if proxies > 1:
        raise UsageError(
            "a fleet is sized behind one proxy; --proxies needs --workers or --autoscale"
        )
    sizing = Sizer(read_trace(trace), speeds, targets).size(split)
    typer.echo(json.dumps(dataclasses.asdict(sizing)) if as_json else _sizing_text(sizing))


def _given(flag: str, value: float | None) -> float:
    if value is None:
        raise UsageError(f"{flag} is needed to size a fleet; or pass --workers, to count hits")
    return value


def _hits_text(hits: Hits) -> str:
    return (
        f"  hits, cache-aware        {hits.hit_rate:6.1%}\n"
        f"  hits, round robin        {hits.round_robin_hit_rate:6.1%}\n"
        f"  hits, unlimited cache    {hits.ideal_hit_rate:6.1%}\n"
        f"  busiest worker / mean    {hits.max_load_ratio:6.2f}"
    )


def _scaling_text(scaling: Scaling) -> str:
    lines = [f"{'second':>8}{'offered':>10}{'prefillers':>12}{'decoders':>10}"]
    for change in scaling.changes:
        lines.append(
            f"{change.at:8.0f}{change.offered:10.2f}{change.prefillers:12}{change.decoders:10}"
        )
    lines.append(f"{scaling.within_targets:.1%} of the requests meet both targets.")
    return "\n".join(lines)


def _sizing_text(sizing: Sizing) -> str:
    engines = sizing.prefillers + sizing.decoders
    lines = [
        f"prefillers: {sizing.prefillers}, decoders: {sizing.decoders}, seats: {sizing.seats}",
        f"{sizing.within_targets:.1%} of the requests meet both targets.",
    ]
    if sizing.out_of_reach:
        lines.append(f"{sizing.out_of_reach:.1%} are too long for that, unless they are cached.")
    if sizing.undivided_engines is None:
        lines.append("No number of undivided engines is enough.")
    else:
        lines.append(
            f"Undivided, the trace needs {sizing.undivided_engines} in place of {engines}."
        )
    lines.append(f"\nRequests a second, and the goodput of {engines} engines:")
    lines.append(f"{'offered':>8}  {'disaggregated':{_BAR_COLUMNS + 10}}undivided")
    most = max(max(point.goodput, point.undivided_goodput) for point in sizing.curve)
    for point in sizing.curve:
        bars = [_bar(goodput, most) for goodput in (point.goodput, point.undivided_goodput)]
        lines.append(f"{point.offered:8.2f}  {''.join(bars)}".rstrip())
    return "\n".join(lines)


def _bar(value: float, most: float) -> str:
    columns = round(_BAR_COLUMNS * value / most) if most else 0
    return f"{'#' * columns} {value:.2f}".ljust(_BAR_COLUMNS + 10)
