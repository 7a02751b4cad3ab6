"""The command line of LMCache's disagg_proxy_server.py, as ProxyOptions.

It uses argparse, as that does, because launch scripts rely on its abbreviations.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from pdtransfer.config import values
from pdtransfer.errors import ConfigError
from pdtransfer.proxy.options import ProxyOptions, read_secret, read_trusted_network


def _hosts(text: str) -> list[str]:
    return [values.host(host) for host in text.split(",")]


def parse(argv: Sequence[str] | None = None) -> ProxyOptions:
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
    args = parser.parse_args(argv)

    prefillers = _pair("prefiller", args.prefiller_host, args.prefiller_port, args.num_prefillers)
    decoders = []
    for url, shift in _pair("decoder", args.decoder_host, args.decoder_port, args.num_decoders):
        init = ",".join(str(port + shift) for port in args.decoder_init_port)
        alloc = ",".join(str(port + shift) for port in args.decoder_alloc_port)
        decoders.append(f"{url}?init_port={init}&alloc_port={alloc}")
    return ProxyOptions(
        prefillers=tuple(url for url, _ in prefillers),
        decoders=tuple(decoders),
        host=args.host,
        port=args.port,
        proxy_host=args.proxy_host,
        proxy_port=args.proxy_port,
        secret=read_secret(args.secret_file),
        trusted_network=read_trusted_network(args.trusted_network),
        api_key=os.environ.get("OPENAI_API_KEY"),
        lend_api_key=args.lend_api_key,
    )


def _pair(side: str, hosts: list[str], ports: Sequence[int], count: int) -> list[tuple[str, int]]:
    """Each engine's URL, and what it adds to the init and alloc ports."""
    if len(hosts) == len(ports) == 1:
        engines = [(hosts[0], ports[0] + i, i) for i in range(count)]
    elif 1 in (len(hosts), len(ports)):
        engines = [(host, port, 0) for host in hosts for port in ports]
    elif len(hosts) == len(ports):
        engines = [(host, port, 0) for host, port in zip(hosts, ports, strict=True)]
    else:
        raise ConfigError(
            f"--{side}-host has {len(hosts)} entries and --{side}-port has {len(ports)}; give "
            "one of either, or equally many"
        )
    return [
        (f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", shift)
        for host, port, shift in engines
    ]
