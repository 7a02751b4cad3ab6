"""`pdtransfer doctor`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from pdtransfer.errors import UsageError
from pdtransfer.proxy.options import read_secret, read_trusted_network


def doctor(
    prefiller: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A running prefiller. Repeat for more.")
    ] = None,
    decoder: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A running decoder. Repeat for more.")
    ] = None,
    cache: Annotated[
        list[str] | None, typer.Option(metavar="HOST:PORT", help="A cache server. Repeat for more.")
    ] = None,
    proxy: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A proxy, for its whole fleet.")
    ] = None,
    secret_file: Annotated[Path | None, typer.Option(help="Holds the engines' pd_secret.")] = None,
    trusted_network: Annotated[
        bool,
        typer.Option("--trusted-network", help="Take reports from other hosts with no secret."),
    ] = False,
) -> None:
    """Try live engines, pairs and cache servers: name what is wrong, or show their speed."""
    import uvloop

    from pdtransfer.diagnose.doctor import Diagnosis
    from pdtransfer.diagnose.rounds import Rounds
    from pdtransfer.diagnose.through_proxy import examine_fleet

    if not (prefiller or decoder or cache or proxy):
        raise UsageError("name what to check: --prefiller and --decoder, --cache, or --proxy")
    api_key = os.environ.get("OPENAI_API_KEY")
    rounds = Rounds(
        typer.echo,
        secret=read_secret(secret_file),
        api_key=api_key,
        trusted_network=read_trusted_network(trusted_network),
    )
    uvloop.run(rounds.examine_engines(prefiller or (), decoder or ()))
    for address in cache or ():
        rounds.examine_cache(address)
    for url in proxy or ():
        rounds.problems += uvloop.run(examine_fleet(url, api_key, typer.echo))
    if rounds.problems:
        raise Diagnosis("\n".join(rounds.problems))
