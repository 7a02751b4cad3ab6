"""`pdtransfer doctor`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from pdtransfer.proxy.options import read_secret


def doctor(
    prefiller: Annotated[str, typer.Option(metavar="URL", help="A running prefiller.")],
    decoder: Annotated[str, typer.Option(metavar="URL", help="A running decoder.")],
    secret_file: Annotated[Path | None, typer.Option(help="Holds the engines' pd_secret.")] = None,
) -> None:
    """Try a live pair of engines: name what is wrong, or show the transport and its speed."""
    import uvloop

    from pdtransfer.proxy.doctor import Doctor

    patient = Doctor(prefiller, decoder, read_secret(secret_file), os.environ.get("OPENAI_API_KEY"))
    uvloop.run(patient.examine(typer.echo))
