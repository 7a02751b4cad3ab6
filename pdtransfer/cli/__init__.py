"""The command line. A command imports what is heavy inside itself, so that the proxy and
`--help` start without torch."""

from __future__ import annotations

import sys
from importlib import metadata
from typing import Annotated

import typer

from pdtransfer.cli import bench, cache, check, demo, doctor, keygen, proxy, replay
from pdtransfer.errors import PDError

# Tracebacks stay plain: typer's would print local variables, and with them the secret.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(check.check)
app.command()(doctor.doctor)
app.command()(keygen.keygen)
app.command()(proxy.proxy)
app.command()(replay.replay)
app.add_typer(cache.app, name="cache")
app.add_typer(bench.app, name="bench")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"pdtransfer {metadata.version('pdtransfer')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Move an LLM's KV cache from prefillers to decoders."""


def main() -> None:
    try:
        app(prog_name="pdtransfer")
    except PDError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
