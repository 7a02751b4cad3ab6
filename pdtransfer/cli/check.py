"""`pdtransfer check`: validate settings without starting an engine."""

from __future__ import annotations

import dataclasses
import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from pdtransfer.config import PDConfig
from pdtransfer.config.pair import conflicts
from pdtransfer.core.messages import Address
from pdtransfer.errors import ConfigError
from pdtransfer.runtime.network.access import Dialling, is_private, open_port_refusal


def check(
    file: Annotated[Path, typer.Argument(help="A prefiller's or a decoder's YAML file.")],
    other: Annotated[
        Path | None, typer.Argument(help="The other side's file, to check them as a pair.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the resolved settings as JSON.")
    ] = False,
    connect: Annotated[
        bool, typer.Option("--connect", help="Try the live receiver that the files name.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(help="With --connect, the model that it should serve.")
    ] = None,
) -> None:
    """Validate a config file, or a pair of them. No device is needed."""
    logging.basicConfig(format="warning: %(message)s")
    paths = [file] if other is None else [file, other]
    configs = _load(paths)
    if (as_json and connect) or (model and not connect):
        raise typer.BadParameter("--model needs --connect, which does not go with --json")
    refusals = _refusals(paths, configs)
    for refusal in refusals:
        typer.echo(f"{'warning' if as_json else 'error'}: {refusal}", err=True)
    if refusals and not as_json:
        raise typer.Exit(1)
    if as_json:
        shown = [_public(config) for config in configs]
        typer.echo(json.dumps(shown[0] if other is None else shown, indent=2))
        return
    for path, config in zip(paths, configs, strict=True):
        typer.echo(f"{path}: ok, {_summary(config)}")
    if other is not None:
        typer.echo("The two work as a pair.")
    if connect:
        _connect(configs, model)
    else:
        _show_machine(configs)


def _connect(configs: list[PDConfig], model: str | None) -> None:
    from pdtransfer.diagnose.selftest import try_receiver

    by_role = sorted(configs, key=lambda c: {"sender": 0, "receiver": 2}.get(c.pd_role or "", 1))
    for line in try_receiver(by_role[0], by_role[-1], model):
        typer.echo(line, err=line.startswith("warning"))


def _load(paths: list[Path]) -> list[PDConfig]:
    """Load every file, so that one run reports on both."""
    configs = []
    problems = []
    for path in paths:
        try:
            configs.append(PDConfig.load(path))
        except ConfigError as error:
            problems.append(str(error))
            continue
        if _does_nothing(configs[-1]):
            problems.append(
                f"{path}: pd_role: unset or turned off by enable_pd, so this file enables "
                "nothing; write enable_pd: true, and pd_role: sender, receiver or both"
            )
    if len(configs) == 2 and not problems:
        problems = [f"{paths[0]}, {paths[1]}: {reason}" for reason in conflicts(*configs)]
    for problem in problems:
        typer.echo(f"error: {problem}", err=True)
    if problems:
        raise typer.Exit(1)
    return configs


def _refusals(paths: list[Path], configs: list[PDConfig]) -> list[str]:
    """Why engines with these files, which can be read, would not start or would not dial."""
    found = []
    for path, config in zip(paths, configs, strict=True):
        listens = config.pd_role not in (None, "cache") or not config.pd_cache_address
        if listens and is_private(config) and not _is_loopback(config.pd_peer_host):
            found.append(f"{path}: {open_port_refusal(config.pd_peer_host, 'pd_peer_host')}")
    if found or len(configs) == 1:
        return found
    for path, ours, theirs in zip(paths, configs, reversed(configs), strict=True):
        if ours.pd_role == "receiver" or theirs.pd_role == "sender" or ours.pd_allowed_receivers:
            continue
        host = theirs.pd_advertised_host or theirs.pd_peer_host
        if refusal := Dialling(ours).receiver_refusal(Address(host, 0, 0)):
            found.append(f"{path}: {refusal}")
    return found


def _is_loopback(host: str) -> bool:
    """A name that is unknown here belongs to another machine, and so to a network."""
    from pdtransfer.runtime.network.sockets import is_loopback

    try:
        return is_loopback(host)
    except ConfigError:
        return False


def _does_nothing(config: PDConfig) -> bool:
    caches = (
        config.local_cpu or config.local_disk or config.pd_cache_address or config.pd_cache_remote
    )
    return config.pd_role in (None, "cache") and not caches


def _public(config: PDConfig) -> dict[str, Any]:
    return {key: value for key, value in dataclasses.asdict(config).items() if key != "pd_secret"}


def _summary(config: PDConfig) -> str:
    if config.pd_role in (None, "cache"):
        return "a cache with no transfer"
    device = config.pd_buffer_device or "the KV cache's device"
    parts = [str(config.pd_role), f"{config.pd_buffer_size / 2**30:.3g} GiB pool on {device}"]
    if config.pd_role != "sender":
        init, alloc = (
            ",".join(map(str, ports)) if any(ports) else "any"
            for ports in (config.pd_peer_init_port, config.pd_peer_alloc_port)
        )
        parts.append(f"listens on {config.pd_peer_host} (init port {init}, alloc port {alloc})")
    if config.pd_role != "receiver" and config.pd_proxy_port:
        quiet = config.pd_skip_proxy_notification
        parts += [] if quiet else [f"notifies {config.pd_proxy_host}:{config.pd_proxy_port}"]
    if config.pd_secret:
        parts.append("secret set")
    else:
        parts.append(
            "no secret, on a trusted network" if config.pd_trusted_network else "no secret"
        )
    return ", ".join(parts)


def _show_machine(configs: list[PDConfig]) -> None:
    """What is missing here is no fault of the file, which may be meant for another machine."""
    try:
        from pdtransfer.memory.native import kernels
        from pdtransfer.runtime.agent import available_backends

        found = kernels()
        backends = available_backends()
    except (ImportError, OSError, ConfigError) as error:
        typer.echo(f"warning: this machine cannot run a transfer: {error}", err=True)
        return
    typer.echo("Kernels here: " + ", ".join(f"{on}: {kernel}" for on, kernel in found.items()))
    typer.echo("NIXL back ends here: " + (", ".join(backends) or "none"))
    for name in sorted({name for config in configs for name in config.nixl_backends}):
        if name not in backends:
            typer.echo(f"warning: nixl_backends: this machine has no {name}", err=True)
