"""`pdtransfer bench`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, help="Measure this machine, beside a plain copy.")

Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default, the GPU if any.")]
Repeats = Annotated[int, typer.Option(min=1, help="Timed runs, of which the median is shown.")]


def _device(name: str | None) -> str:
    import torch

    return name or ("cuda" if torch.cuda.is_available() else "cpu")


@app.command()
def pack(
    device: Device = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="By default, 256 MiB's worth.")] = None,
    repeats: Repeats = 9,
) -> None:
    """Pack and unpack, checksum on, for real models' shapes in each layout."""
    from pdtransfer.bench import pack as bench

    bench.print_rows(bench.measure(_device(device), tokens=tokens, repeats=repeats))


@app.command()
def transfer(
    device: Device = None,
    tokens: Annotated[int, typer.Option(min=1, help="The prompt's length.")] = 2048,
    repeats: Repeats = 9,
) -> None:
    """An 8B model's blocks in one process to blocks in another, from `send` to loaded."""
    from pdtransfer.bench import transfer as bench

    bench.report(_device(device), tokens, repeats)


@app.command()
def cache(
    device: Device = None,
    tokens: Annotated[int, typer.Option(min=256, help="The prompt's length.")] = 8192,
    repeats: Repeats = 5,
    disk: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="A folder on the disk to measure.")
    ] = Path("."),
    lmcache_python: Annotated[
        str | None,
        typer.Option(help="A Python that has LMCache, the peer. By default this one, if it does."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Replay this Mooncake-format trace instead.")
    ] = None,
    ram_blocks: Annotated[int, typer.Option(min=1, help="With --trace: the RAM tier.")] = 1000,
    disk_blocks: Annotated[int, typer.Option(min=0, help="With --trace: the SSD tier.")] = 15_000,
    servers: Annotated[int, typer.Option(min=1, max=64, help="With --trace: so many.")] = 1,
    remote: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A Mooncake Store, to measure too.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Hits from each tier, lookups and start-up; or the hit rate on a trace."""
    from pdtransfer.bench import cache as bench
    from pdtransfer.bench import cache_trace

    if trace:
        rates = cache_trace.replay(trace, ram_blocks, disk_blocks, disk, servers, remote)
        lines = (f"{name.replace('_', ' '):<16}{rate:6.1%}" for name, rate in rates.items())
        return typer.echo(json.dumps(rates) if as_json else "\n".join(lines))
    rows = bench.measure(
        _device(device), tokens // 256 * 256, disk, repeats, lmcache_python, remote
    )
    if as_json:
        return typer.echo(json.dumps([row._asdict() for row in rows]))
    bench.print_rows(rows)
