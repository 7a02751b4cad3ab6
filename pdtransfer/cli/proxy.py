"""`pdtransfer proxy`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from pdtransfer.config import keys
from pdtransfer.proxy.options import ProxyOptions, read_secret, read_trusted_network
from pdtransfer.proxy.routing.policies import POLICIES

_ROUTING_HELP = " or ".join(POLICIES) + "."


def proxy(
    prefiller: Annotated[
        list[str] | None, Option(metavar="URL", help="A prefiller. Repeat for more.")
    ] = None,
    decoder: Annotated[
        list[str] | None,
        Option(metavar="URL", help="A decoder. dns+http://name:port is one for each address."),
    ] = None,
    engines: Annotated[
        Path | None, Option(help="A YAML file of `prefillers` and `decoders`. It is reread.")
    ] = None,
    host: Annotated[str, Option(help="Where clients connect.")] = ProxyOptions.host,
    port: int = ProxyOptions.port,
    proxy_host: Annotated[str, Option(help="Where prefillers report.")] = ProxyOptions.proxy_host,
    proxy_port: Annotated[
        int, Option(help="0 is a free port. For LMCache, the prefillers' pd_proxy_port.")
    ] = ProxyOptions.proxy_port,
    secret_file: Annotated[Path | None, Option(help="Holds the engines' pd_secret.")] = None,
    trusted_network: Annotated[
        bool, Option("--trusted-network", help="Take reports from other hosts with no secret.")
    ] = False,
    routing: Annotated[str, Option(help=_ROUTING_HELP)] = ProxyOptions.routing,
    min_prefill_tokens: Annotated[
        int | None,
        Option(min=0, help="Only a shorter prompt skips the prefiller. By default, times decide."),
    ] = None,
    first_token_target: Annotated[
        float | None, Option(help="Seconds. A request that would wait longer gets 429 instead.")
    ] = None,
    token_target: Annotated[
        float | None, Option(help="Mean seconds for each later token, for metrics and scaling.")
    ] = None,
    priority_header: Annotated[
        str | None, Option(metavar="NAME", help="Holds a number, and the lowest goes first.")
    ] = None,
    tenant_header: Annotated[
        str | None, Option(metavar="NAME", help="Names the tenant, in place of its API key.")
    ] = None,
    max_requests: Annotated[
        int, Option(help="Requests in flight. More get 429.")
    ] = ProxyOptions.max_requests,
    max_body_size: Annotated[str, Option(metavar="SIZE", help="Larger gets 413.")] = "64MiB",
    max_bytes_in_flight: Annotated[
        str, Option(metavar="SIZE", help="Memory for bodies and answers. More gets 429.")
    ] = "1GiB",
    prefill_timeout: Annotated[
        float, Option(help="Seconds for a prefiller to answer.")
    ] = ProxyOptions.prefill_timeout,
    transfer_timeout: Annotated[
        float, Option(help="Seconds from that answer until the decoder has the KV.")
    ] = ProxyOptions.transfer_timeout,
    request_timeout: Annotated[
        float, Option(help="Seconds for a whole request.")
    ] = ProxyOptions.request_timeout,
    health_interval: Annotated[
        float, Option(help="Seconds between health checks and rereads.")
    ] = ProxyOptions.health_interval,
    drain_timeout: Annotated[
        float, Option(help="Seconds that requests get to finish after SIGTERM.")
    ] = ProxyOptions.drain_timeout,
    canary_tolerance: Annotated[
        float, Option(help="How far a pair's logprobs may differ before it gets no transfers.")
    ] = ProxyOptions.canary_tolerance,
    admin_routes: Annotated[
        bool, Option("--admin-routes", help="Pass LoRA loads, resets and the like to every engine.")
    ] = False,
    log_level: Annotated[
        str, Option(help="debug, info, warning or error. The access log is at info.")
    ] = ProxyOptions.log_level,
    otlp_endpoint: Annotated[
        str | None, Option(metavar="URL", help="Send OpenTelemetry spans there, over HTTP.")
    ] = None,
) -> None:
    """Serve vLLM's APIs in front of prefillers and decoders."""
    options = ProxyOptions(
        prefillers=tuple(prefiller or ()),
        decoders=tuple(decoder or ()),
        engines=engines,
        host=host,
        port=port,
        proxy_host=proxy_host,
        proxy_port=proxy_port,
        secret=read_secret(secret_file),
        trusted_network=read_trusted_network(trusted_network),
        api_key=os.environ.get("OPENAI_API_KEY"),
        routing=routing,
        min_prefill_tokens=min_prefill_tokens,
        first_token_target=first_token_target,
        token_target=token_target,
        priority_header=priority_header,
        tenant_header=tenant_header,
        max_requests=max_requests,
        max_body_size=_size(max_body_size, "--max-body-size"),
        max_bytes_in_flight=_size(max_bytes_in_flight, "--max-bytes-in-flight"),
        prefill_timeout=prefill_timeout,
        transfer_timeout=transfer_timeout,
        request_timeout=request_timeout,
        health_interval=health_interval,
        drain_timeout=drain_timeout,
        canary_tolerance=canary_tolerance,
        admin_routes=admin_routes,
        log_level=log_level,
        otlp_endpoint=otlp_endpoint,
    )
    from pdtransfer.proxy.server import run

    run(options)


def _size(text: str, flag: str) -> int:
    return int(keys.parse("pd_buffer_size", text, flag) or 0)
