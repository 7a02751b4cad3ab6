"""`pdtransfer cache`."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pdtransfer.config import PDConfig, keys, values
from pdtransfer.errors import ConfigError, PDError

if TYPE_CHECKING:
    from pdtransfer.cache.client.index import CacheIndex

app = typer.Typer(no_args_is_help=True, help="The RAM and SSD cache that a host's engines share.")

Config = Annotated[
    Path | None,
    typer.Option(help="A YAML file, for the secret or pd_trusted_network, and the defaults."),
]
Address = Annotated[
    str | None, typer.Option(help="host:port. By default pd_cache_address, or 127.0.0.1:7600.")
]
_GIB = 1 << 30


def _size(flag: str, text: str | None, default_gib: float) -> int:
    try:
        return int(default_gib * _GIB) if text is None else values.size_bytes(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {text!r}: {error}") from None


def _address(given: str | None, config: PDConfig) -> str:
    return given or config.pd_cache_address or "127.0.0.1"


@app.command()
def serve(
    ram: Annotated[str | None, typer.Option(help="The RAM tier's size, such as 64GiB.")] = None,
    disk: Annotated[
        list[str] | None, typer.Option(help="The SSD tier's folder. Repeat it for more drives.")
    ] = None,
    disk_size: Annotated[str | None, typer.Option(help="Its whole size, such as 1TiB.")] = None,
    remote: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The master of a Mooncake Store.")
    ] = None,
    address: Address = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /metrics on this port.")
    ] = None,
    config: Config = None,
) -> None:
    """Run the cache server until SIGTERM or Ctrl-C."""
    from prometheus_client import REGISTRY, start_http_server

    from pdtransfer.cache.client.connection import parse_address
    from pdtransfer.cache.server.metrics import CacheCollector
    from pdtransfer.cache.server.server import CacheServer

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    settings = PDConfig.load(config)
    if remote:
        settings = replace(
            settings, pd_cache_remote=keys.parse("pd_cache_remote", remote, "--remote")
        )
    host, port = parse_address(_address(address, settings))
    folder = ",".join(disk) if disk else settings.local_disk
    ram_bytes = _size("--ram", ram, settings.max_local_cpu_size)
    disk_bytes = _size("--disk-size", disk_size, settings.max_local_disk_size if folder else 0)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    server = CacheServer(settings, ram_bytes, folder, disk_bytes, host=host, port=port)
    with contextlib.closing(server):
        if metrics_port:
            REGISTRY.register(CacheCollector(server.stats))
            try:
                start_http_server(metrics_port, host)
            except OSError as error:
                raise ConfigError(f"--metrics-port {metrics_port}: {error.strerror}") from None
        typer.echo(f"Serving at {host}:{port}, with {server.stats().disk.chunks} chunks on disk.")
        while not stop.wait(1):
            if server.loop.is_stopped:
                raise PDError("the cache server stopped; its log says why")


@contextlib.contextmanager
def _connected(address: str | None, config: Path | None) -> Iterator[CacheIndex]:
    from pdtransfer.cache.client.index import CacheIndex

    # The error that follows says the same as the client's warning would.
    logging.getLogger("pdtransfer").addHandler(logging.NullHandler())
    settings = PDConfig.load(config)
    with contextlib.closing(CacheIndex(settings, _address(address, settings))) as index:
        yield index


@app.command()
def stats(
    address: Address = None,
    config: Config = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print them as JSON.")] = False,
) -> None:
    """Show a running server's figures."""
    import msgspec

    with _connected(address, config) as index:
        figures = index.stats().result()
    if as_json:
        return typer.echo(msgspec.json.encode(figures).decode())
    for name, tier in (("RAM", figures.ram), ("disk", figures.disk)):
        typer.echo(
            f"{name:<5}{tier.used_bytes / _GIB:.2f} of {tier.capacity_bytes / _GIB:.2f} GiB, "
            f"{tier.chunks:,} chunks, {tier.hit_chunks:,} hits, {tier.evicted_chunks:,} evicted, "
            f"{tier.errors:,} errors"
        )
    if remote := figures.remote:
        typer.echo(
            f"remote is {'up' if figures.remote_up else 'DOWN'}: {remote.hit_chunks:,} hits, "
            f"{remote.stored_chunks:,} stored, {figures.unsent_chunks:,} still to send, "
            f"{remote.errors:,} errors"
        )
    typer.echo(
        f"{figures.missed_chunks:,} misses, {figures.unwritten_chunks:,} still to write, "
        f"{figures.resharded_chunks:,} resharded"
    )


@app.command()
def clear(address: Address = None, config: Config = None) -> None:
    """Drop every chunk of every model: here, and on all hosts that share the remote store."""
    with _connected(address, config) as index:
        index.clear().result()
    typer.echo("Cleared.")
