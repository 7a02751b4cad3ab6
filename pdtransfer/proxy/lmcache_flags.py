"""The command line of LMCache's disagg_proxy_server.py, as ProxyOptions.

It uses argparse, as that does, because launch scripts rely on its abbreviations.
"""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pdtransfer.config import values
from pdtransfer.errors import ConfigError
from pdtransfer.proxy.options import ProxyOptions, read_secret, read_trusted_network


class _Listed(NamedTuple):
    """One engine that the flags name."""

    url: str
    # The engine's init and alloc ports are those of the flags, plus this.
    port_shift: int


def parse(argv: Sequence[str] | None = None) -> ProxyOptions:
    args = _parser().parse_args(argv)
    prefillers = _list("prefiller", args.prefiller_host, args.prefiller_port, args.num_prefillers)
    decoders = _list("decoder", args.decoder_host, args.decoder_port, args.num_decoders)
    return ProxyOptions(
        prefillers=tuple(prefiller.url for prefiller in prefillers),
        decoders=tuple(_with_ports(decoder, args) for decoder in decoders),
        host=args.host,
        port=args.port,
        proxy_host=args.proxy_host,
        proxy_port=args.proxy_port,
        secret=read_secret(args.secret_file),
        trusted_network=read_trusted_network(args.trusted_network),
        api_key=os.environ.get("OPENAI_API_KEY"),
        lend_api_key=args.lend_api_key,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="pdtransfer's proxy, with LMCache's flags.")
    add = parser.add_argument
    add("--host", default="localhost")
    add("--port", type=int, default=8000)
    for side, port in (("prefiller", "8100"), ("decoder", "8200")):
        add(f"--{side}-host", type=_hosts, default="localhost")
        add(f"--{side}-port", type=values.ports, default=port)
        add(f"--num-{side}s", type=int, default=1)
    add("--decoder-init-port", type=values.ports, default="8300", help="one for each rank")
    add("--decoder-alloc-port", type=values.ports, default="8400", help="one for each rank")
    add("--proxy-host", default="localhost")
    add("--proxy-port", type=int, default=8500, help="the prefillers' pd_proxy_port")
    for flag in ("--model", "--pd-buffer-size", "--chunk-size"):
        add(flag, help="not needed: decoders admit requests themselves")
    add("--secret-file", type=Path, help="holds the engines' pd_secret")
    add("--trusted-network", action="store_true", help="take reports from anyone, with no secret")
    add("--lend-api-key", action="store_true", help="give $OPENAI_API_KEY to clients with no key")
    return parser


def _hosts(text: str) -> list[str]:
    return [values.host(host) for host in text.split(",")]


def _list(side: str, hosts: list[str], ports: Sequence[int], count: int) -> list[_Listed]:
    """Pair one side's hosts with its ports, as LMCache's proxy does."""
    if len(hosts) == len(ports) == 1:
        return [_Listed(_url(hosts[0], ports[0] + n), port_shift=n) for n in range(count)]
    if len(hosts) == 1 or len(ports) == 1:
        addresses = list(itertools.product(hosts, ports))
    elif len(hosts) == len(ports):
        addresses = list(zip(hosts, ports, strict=True))
    else:
        raise ConfigError(
            f"--{side}-host has {len(hosts)} entries and --{side}-port has {len(ports)}; give "
            "one of either, or equally many"
        )
    return [_Listed(_url(host, port), port_shift=0) for host, port in addresses]


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _with_ports(decoder: _Listed, args: argparse.Namespace) -> str:
    init = ",".join(str(port + decoder.port_shift) for port in args.decoder_init_port)
    alloc = ",".join(str(port + decoder.port_shift) for port in args.decoder_alloc_port)
    return f"{decoder.url}?init_port={init}&alloc_port={alloc}"
