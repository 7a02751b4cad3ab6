"""What an engine's settings ask each of its ranks to run."""

from __future__ import annotations

from pdtransfer.cache.client.client import POOL_BYTES
from pdtransfer.config import PDConfig


def sends(config: PDConfig) -> bool:
    return config.pd_role in ("sender", "both")


def receives(config: PDConfig) -> bool:
    return config.pd_role in ("receiver", "both")


def uses_cache(config: PDConfig) -> bool:
    embeds_server = config.local_cpu or config.local_disk or config.pd_cache_remote
    return bool(config.pd_cache_address or embeds_server)


def gpu_bytes(config: PDConfig) -> int:
    """Return how much GPU memory a rank's pools take."""
    if config.pd_buffer_device == "cpu":
        return 0
    nbytes = 0
    if sends(config):
        nbytes += config.pd_buffer_size
    if receives(config):
        nbytes += config.pd_buffer_size
    if config.pd_cache_address:  # The server may turn out to be on another host.
        nbytes += min(config.pd_buffer_size, POOL_BYTES)
    return nbytes
