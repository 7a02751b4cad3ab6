"""`pdtransfer doctor`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from pdtransfer.proxy.options import read_secret, read_trusted_network


def doctor(
    prefiller: Annotated[str, typer.Option(metavar="URL", help="A running prefiller.")],
    decoder: Annotated[str, typer.Option(metavar="URL", help="A running decoder.")],
    secret_file: Annotated[Path | None, typer.Option(help="Holds the engines' pd_secret.")] = None,
    trusted_network: Annotated[
        bool,
        typer.Option("--trusted-network", help="Take reports from other hosts with no secret."),
    ] = False,
) -> None:
    """Try a live pair of engines: name what is wrong, or show the transport and its speed."""
    import uvloop

    from pdtransfer.diagnose.doctor import Doctor

    patient = Doctor(
        prefiller,
        decoder,
        secret=read_secret(secret_file),
        api_key=os.environ.get("OPENAI_API_KEY"),
        trusted_network=read_trusted_network(trusted_network),
    )
    uvloop.run(patient.examine(typer.echo))
