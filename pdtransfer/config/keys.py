"""The keys that a file may hold, and how LMCache's three generations of them map to ours."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pdtransfer.config import pasted, store_address, values
from pdtransfer.errors import ConfigError

logger = logging.getLogger("pdtransfer.config")

PARSERS: dict[str, Callable[[Any], Any]] = {
    "chunk_size": values.whole(1, 1 << 20),
    "pd_role": values.choice(
        "sender",
        "receiver",
        "both",
        "cache",
        prefiller="sender",
        decoder="receiver",
        kv_producer="sender",
        kv_consumer="receiver",
        kv_both="both",
    ),
    "pd_buffer_size": values.size_bytes,
    "pd_buffer_device": values.device,
    "pd_peer_host": values.host,
    "pd_advertised_host": values.host,
    "pd_peer_init_port": values.ports,
    "pd_peer_alloc_port": values.ports,
    "pd_peer_query_port": values.ports,
    "pd_proxy_host": values.host,
    "pd_proxy_port": values.port,
    "pd_skip_proxy_notification": values.boolean,
    "pd_notify_failures": values.boolean,
    "pd_allocation_timeout_sec": values.seconds,
    "pd_lease_sec": values.seconds,
    "pd_progress_timeout_sec": values.seconds,
    "pd_quarantine_sec": values.seconds,
    "pd_shutdown_timeout_sec": values.seconds,
    "pd_max_prefill_len": values.whole(0),
    "pd_max_waiting_requests": values.whole(1),
    "pd_secret": values.text,
    "pd_trusted_network": values.boolean,
    "pd_allowed_receivers": values.peers,
    "nixl_backends": values.backends,
    "use_layerwise": values.boolean,
    "pd_layer_groups": values.whole(1, 1024),
    "pd_backend_mode": values.choice("async", "sync"),
    "local_cpu": values.boolean,
    "max_local_cpu_size": values.size_gib,
    "local_disk": values.folders,
    "max_local_disk_size": values.size_gib,
    "pd_cache_address": values.name,
    "pd_cache_remote": store_address.checked,
    "pd_cache_migrate": values.boolean,
    "pd_hand_over": values.boolean,
    "pd_model_id": values.text,
    "pd_compression": values.switch,
    # These steer the loader, and are not fields of PDConfig.
    "enable_pd": values.boolean,
    "transfer_channel": values.name,
    "pd_bidirectional": values.boolean,
    "pd_secret_file": values.text,
    "remote_config_url": values.text,
    "app_id": values.text,
}

# To ignore one of these would open a door, or share KV between models. So a slip is an error.
SAFEGUARDS = ("pd_secret", "pd_secret_file", "pd_allowed_receivers", "pd_model_id")
# These parsers get a value exactly as it was typed.
_VERBATIM = (values.text, values.folders)

ALIASES = {"enable_xpyd": "enable_pd"} | {
    f"nixl_{name}": f"pd_{name}"
    for name in (
        "role",
        "buffer_size",
        "buffer_device",
        "peer_host",
        "peer_init_port",
        "peer_alloc_port",
        "peer_query_port",
        "proxy_host",
        "proxy_port",
    )
}

# Nothing here polls, and the locations steer LMCache's own engine.
_NOT_OURS = {"pd_condition_poll_interval_sec", "pd_retrieve_locations", "pd_store_location"}
_NOT_OURS |= {"retrieve_locations", "store_location"}
_LEGACY = {"nixl_peer_port", "nixl_receiver_host", "nixl_receiver_port"}
_LEGACY_FIX = (
    "belongs to LMCache's oldest format, in which the sender names its one decoder. Write "
    "enable_pd: true, pd_role, pd_buffer_size and pd_buffer_device on both sides; pd_peer_host, "
    "pd_peer_init_port and pd_peer_alloc_port on the decoder; and pd_proxy_host and "
    "pd_proxy_port on the prefiller"
)


class Entry(NamedTuple):
    """A setting as it was written. `origin` is `file:line`, a variable's name, or empty."""

    key: str
    value: Any
    origin: str = ""


def spelling(key: object) -> str:
    return pasted.plain(str(key)).strip().lower().replace("-", "_").replace(" ", "_")


def is_known(key: str) -> bool:
    return key in PARSERS or key in ALIASES or key in _NOT_OURS or key in _LEGACY


def suggestion(key: str, cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(key, [*PARSERS, *ALIASES, *_NOT_OURS], 1, cutoff)
    return f"did you mean {close[0]}?" if close else ""


def safeguard_like(key: str) -> str | None:
    """The safeguard that an unknown key is a misspelling of, if any."""
    for written in (key, f"pd_{key}"):
        if close := difflib.get_close_matches(written, SAFEGUARDS, 1, cutoff=0.85):
            return close[0]
    return None


def parse(key: str, value: Any, label: str) -> Any:
    """The value in its normal form, or None for "use the default"."""
    if PARSERS[key] not in _VERBATIM:
        value = _plain(value)
    if value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null")):
        return None
    if PARSERS[key] is values.seconds and values.is_infinite(value):
        logger.warning("%s: every wait is finite here, so the default replaces %s", label, value)
        return None
    try:
        return PARSERS[key](value)
    except ValueError as error:
        shown = "this value" if key == "pd_secret" else f"{value!r:.80}"
        raise ConfigError(f"{label}: cannot use {shown}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return pasted.plain(value) if isinstance(value, str) else value


def resolve(entries: Iterable[Entry]) -> dict[str, Any]:
    """Parse one source's settings under their current names, and drop other back ends' keys."""
    current: dict[str, Any] = {}
    older: dict[str, Any] = {}
    for written, value, origin in entries:
        name = spelling(written)
        label = f"{origin}: {name}" if origin else name
        if name in _LEGACY and value is not None:
            raise ConfigError(f"{label} {_LEGACY_FIX}")
        if not is_known(name):
            if name.startswith("pd_"):
                hint = suggestion(name) or "docs/configuration.md lists the keys"
                raise ConfigError(f"{label} is not a setting; {hint}")
            if meant := safeguard_like(name):
                raise ConfigError(f"{label} is not a setting; did you mean {meant}?")
            if hint := suggestion(name, cutoff=0.85):
                logger.warning("%s is not ours and is ignored; %s", label, hint)
            continue
        key = ALIASES.get(name, name)
        if key not in PARSERS:
            continue
        parsed = parse(key, value, label)
        if (older if name in ALIASES else current).setdefault(key, parsed) != parsed:
            raise ConfigError(f"{label} is set twice, to different values; keep one")
    # nixl_buffer_* also configure LMCache's NIXL storage, so a pd_* twin may differ, and wins.
    return older | {k: v for k, v in current.items() if v is not None or k not in older}
