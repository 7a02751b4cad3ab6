"""The command line. A command imports what is heavy inside itself, so that the proxy and
`--help` start without torch."""

from __future__ import annotations

import sys

import typer

from pdtransfer.cli import bench, cache, check, demo, keygen, proxy, replay
from pdtransfer.errors import PDError

# Tracebacks stay plain: typer's would print local variables, and with them the secret.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(check.check)
app.command()(keygen.keygen)
app.command()(proxy.proxy)
app.command()(replay.replay)
app.add_typer(cache.app, name="cache")
app.add_typer(bench.app, name="bench")


@app.callback()
def _about() -> None:
    """Move an LLM's KV cache from prefillers to decoders."""


def main() -> None:
    try:
        app(prog_name="pdtransfer")
    except PDError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
