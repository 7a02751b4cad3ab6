"""`pdtransfer keygen`."""

from __future__ import annotations

import secrets

import typer


def keygen() -> None:
    """Print a new secret. Save it in a private file, and name that in pd_secret_file."""
    typer.echo(secrets.token_urlsafe(32))
