"""The proxy's settings. docs/proxy.md explains each under its flag."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from pdtransfer.config import PDConfig, sources
from pdtransfer.errors import ConfigError
from pdtransfer.proxy.routing.policies import POLICIES

_LOG_LEVELS = ("debug", "info", "warning", "error")
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")


@dataclass(frozen=True, kw_only=True)
class ProxyOptions:
    prefillers: tuple[str, ...] = ()
    decoders: tuple[str, ...] = ()
    engines: Path | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    proxy_host: str = "127.0.0.1"
    proxy_port: int = 0
    secret: str | None = field(default=None, repr=False)
    trusted_network: bool = False
    api_key: str | None = field(default=None, repr=False)
    # Clients that bring no key get `api_key`, as they do from LMCache's proxy.
    lend_api_key: bool = False
    routing: str = "cache-aware"
    # With None, the queue judges each request by the engines' times.
    min_prefill_tokens: int | None = None
    first_token_target: float | None = None
    token_target: float | None = None
    priority_header: str | None = None
    tenant_header: str | None = None
    max_requests: int = 2048
    max_body_size: int = 64 << 20
    max_bytes_in_flight: int = 1 << 30
    prefill_timeout: float = 300.0
    transfer_timeout: float = 30.0
    request_timeout: float = 3600.0
    health_interval: float = 2.0
    drain_timeout: float = 60.0
    # The tolerance is in nats. docs/benchmarks.md says what rounding amounts to.
    canary_tolerance: float = 0.25
    admin_routes: bool = False
    log_level: str = "info"
    otlp_endpoint: str | None = None

    def __post_init__(self) -> None:
        if not self.decoders and self.engines is None:
            raise ConfigError("no decoder is named; pass --decoder URL or --engines FILE")
        if self.routing not in POLICIES:
            raise ConfigError(f"--routing: {self.routing!r}; write {' or '.join(POLICIES)}")
        if self.log_level.lower() not in _LOG_LEVELS:
            raise ConfigError(f"--log-level: {self.log_level!r}; write {', '.join(_LOG_LEVELS)}")
        if self.otlp_endpoint and not self.otlp_endpoint.startswith(("http://", "https://")):
            raise ConfigError("--otlp-endpoint: write a URL, such as http://host:4318/v1/traces")
        if not self.canary_tolerance > 0:
            raise ConfigError("--canary-tolerance: write a number above 0, or inf for no limit")
        for name, value in vars(self).items():
            flag = "--" + name.replace("_", "-")
            if name.endswith("port") and not 0 <= value <= 65535:
                raise ConfigError(f"{flag}: {value} is not a port; write 0 to 65535")
            is_limit = name.startswith("max_") or name.endswith(
                ("_timeout", "_interval", "_target")
            )
            if value is None:
                continue
            if name.endswith("_header") and not _HEADER_NAME.fullmatch(value):
                raise ConfigError(f"{flag}: {value!r}; write a header's name, such as X-Tenant")
            if is_limit and not 0 < value < math.inf:
                raise ConfigError(f"{flag}: {value}; write a finite number above 0")


def read_secret(path: Path | None) -> str | None:
    """Return the secret in `path`, or else the one that an engine takes from the environment."""
    if path is not None:
        return PDConfig.from_dict({"pd_secret_file": path}).pd_secret
    return _from_environment("pd_secret", "pd_secret_file").pd_secret


def read_trusted_network(flag: bool) -> bool:
    """Return the flag if it is set, or else what an engine would take from the environment."""
    return flag or _from_environment("pd_trusted_network").pd_trusted_network


def _from_environment(*names: str) -> PDConfig:
    """Read only these settings, from the strongest prefix that has any of them."""
    for prefix in reversed(sources.PREFIXES):
        entries = sources.read_environment(prefix)
        found = {entry.key: entry.value for entry in entries if entry.key in names}
        if found:
            return PDConfig.from_dict(found)
    return PDConfig()
