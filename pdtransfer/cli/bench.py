"""`pdtransfer bench`."""

from __future__ import annotations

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
