"""PDConfig: the settings of one engine."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, cast

from pdtransfer.config import keys, sources
from pdtransfer.config.keys import Entry
from pdtransfer.errors import ConfigError

PORT_KEYS = ("pd_peer_init_port", "pd_peer_alloc_port", "pd_peer_query_port")


@dataclass(frozen=True, kw_only=True)
class PDConfig:
    """Keywords take every spelling that a file does. docs/configuration.md explains each."""

    chunk_size: int = 256
    pd_model_id: str | None = None
    pd_role: Literal["sender", "receiver", "both", "cache"] | None = None
    pd_buffer_size: int = 1 << 30
    pd_buffer_device: str | None = None
    pd_peer_host: str = "127.0.0.1"
    pd_advertised_host: str | None = None
    pd_peer_init_port: tuple[int, ...] = ()
    pd_peer_alloc_port: tuple[int, ...] = ()
    pd_peer_query_port: tuple[int, ...] = ()
    pd_proxy_host: str | None = None
    pd_proxy_port: int | None = None
    pd_skip_proxy_notification: bool = False
    pd_notify_failures: bool = False
    pd_allocation_timeout_sec: float = 30.0
    pd_lease_sec: float = 30.0
    pd_progress_timeout_sec: float = cast(float, None)  # Four leases, unless given.
    pd_quarantine_sec: float = 600.0
    pd_shutdown_timeout_sec: float = 5.0
    pd_max_prefill_len: int = 0
    pd_max_waiting_requests: int = 4096
    pd_secret: str | None = field(default=None, repr=False)
    pd_trusted_network: bool = False
    pd_allowed_receivers: tuple[str, ...] = ()
    nixl_backends: tuple[str, ...] = ("UCX",)
    pd_hand_over: bool = True
    use_layerwise: bool = False
    pd_layer_groups: int = 4
    pd_backend_mode: Literal["async", "sync"] = "async"
    local_cpu: bool = False
    max_local_cpu_size: float = 5.0
    local_disk: str | None = None
    max_local_disk_size: float = 0.0
    pd_cache_address: str | None = None
    pd_cache_remote: str | None = None
    pd_cache_migrate: bool = False
    pd_compression: Literal["auto", "on", "off"] = "auto"

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = keys.parse(setting.name, getattr(self, setting.name), setting.name)
            object.__setattr__(self, setting.name, setting.default if value is None else value)
        if self.pd_progress_timeout_sec is None:
            object.__setattr__(self, "pd_progress_timeout_sec", 4 * self.pd_lease_sec)
        self._check_ports()

    def _check_ports(self) -> None:
        uses = Counter(port for key in PORT_KEYS for port in getattr(self, key) if port)
        for port, count in uses.items():
            if count > 1:
                where = " and ".join(key for key in PORT_KEYS if port in getattr(self, key))
                raise ConfigError(f"{where}: port {port} is used twice; give each use its own")
        init = self.pd_peer_init_port
        alloc = self.pd_peer_alloc_port
        if any(init) and any(alloc) and len(init) != len(alloc):
            raise ConfigError(
                f"pd_peer_init_port has {len(init)} ports and pd_peer_alloc_port has "
                f"{len(alloc)}; give each one port for each tensor-parallel rank"
            )
        notifies = self.pd_role != "receiver" and not self.pd_skip_proxy_notification
        if notifies and (self.pd_proxy_host is None) != (self.pd_proxy_port is None):
            raise ConfigError("pd_proxy_host and pd_proxy_port go together; set both or neither")

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, **overrides: Any) -> PDConfig:
        """Read a file, then the environment, then the config service, then `overrides`.

        Without a path, the file is $PDTRANSFER_CONFIG_FILE or $LMCACHE_CONFIG_FILE, if any.
        """
        path = path or sources.default_path()
        layers = [sources.read_yaml(path)] if path else []
        layers += [sources.read_environment(prefix) for prefix in sources.PREFIXES]
        settings: dict[str, Any] = {}
        for layer in layers:
            settings = _overlay(settings, keys.resolve(layer))
        return cls._finish(settings, _resolve(overrides), f"{path}: " if path else "")

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any]) -> PDConfig:
        """Read a mapping with a file's keys. No environment or config service is consulted."""
        return cls._build(_resolve(mapping))

    @classmethod
    def _finish(cls, settings: dict[str, Any], overrides: dict[str, Any], label: str) -> PDConfig:
        local = _overlay(settings, overrides)
        if url := local.get("remote_config_url"):
            from pdtransfer.config import remote  # urllib is slow to import, and seldom needed.

            try:
                fetched = remote.fetch_overrides(url, local.get("app_id"), local)
                return cls._build(_overlay(settings | fetched, overrides))
            except ConfigError as error:
                keys.logger.warning("remote_config_url: %s; keeping the local settings", error)
        try:
            return cls._build(local)
        except ConfigError as error:
            raise ConfigError(f"{label}{error}") from None

    @classmethod
    def _build(cls, parsed: dict[str, Any]) -> PDConfig:
        settings = {key: value for key, value in parsed.items() if value is not None}
        if settings.get("pd_bidirectional"):
            raise ConfigError(
                "pd_bidirectional: KV does not flow back from a decoder to a prefiller; set it "
                "to false"
            )
        if settings.get("enable_pd") and "pd_role" not in settings:
            raise ConfigError("pd_role: missing, with enable_pd on; write sender, receiver or both")
        if settings.get("enable_pd") is False and settings.pop("pd_role", None):
            keys.logger.warning("enable_pd is false, so pd_role is ignored and nothing is sent")
        channel = settings.get("transfer_channel", "nixl")
        if "pd_role" in settings and channel != "nixl":
            raise ConfigError(f"transfer_channel: {channel!r} is not supported; write nixl")
        if path := settings.get("pd_secret_file"):
            if "pd_secret" in settings:
                raise ConfigError("pd_secret and pd_secret_file are both set; keep one")
            settings["pd_secret"] = _read_secret(path)
        return cls(**{f.name: settings[f.name] for f in fields(cls) if f.name in settings})

    def pages(self, chunk_bytes: int) -> int:
        """How many whole chunks fit in the pool."""
        if self.pd_buffer_size < chunk_bytes:
            raise ConfigError(
                f"pd_buffer_size: {self.pd_buffer_size} bytes cannot hold one chunk of "
                f"{chunk_bytes} bytes; raise it, or lower chunk_size ({self.chunk_size})"
            )
        return self.pd_buffer_size // chunk_bytes

    def port(self, key: str, rank: int) -> int:
        """The port that `rank` binds for `key`, such as "pd_peer_init_port". 0 is any free one."""
        ports: tuple[int, ...] = getattr(self, key)
        if not any(ports):
            return 0
        if not 0 <= rank < len(ports):
            raise ConfigError(
                f"{key}: {list(ports)} has no port for rank {rank}; list one port for each "
                "tensor-parallel rank"
            )
        return ports[rank]


def _resolve(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return keys.resolve(Entry(key, value) for key, value in mapping.items())


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    secret_keys = {"pd_secret", "pd_secret_file"}
    if any(above.get(key) for key in secret_keys):  # They are two spellings of one setting.
        below = {key: value for key, value in below.items() if key not in secret_keys}
    return below | above


def _read_secret(path: str) -> str:
    try:
        secret = sources.read_text(path).strip()
    except ConfigError as error:
        raise ConfigError(f"pd_secret_file: {error}") from None
    if keys.parse("pd_secret", secret, "pd_secret_file") is None:
        raise ConfigError(f"pd_secret_file: {path} is empty; fill it with `pdtransfer keygen`")
    return secret
