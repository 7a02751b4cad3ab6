"""An engine's PDConfig, from the usual sources and from --kv-transfer-config."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pdtransfer.config import PDConfig
from pdtransfer.config.settings import PORT_KEYS
from pdtransfer.engine.roles import uses_cache
from pdtransfer.errors import ConfigError

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig

_ROLES = {"kv_producer": "sender", "kv_consumer": "receiver", "kv_both": "both"}


def read_config(transfer: KVTransferConfig) -> PDConfig:
    config = PDConfig.load(**transfer.kv_connector_extra_config)
    if config.pd_role == "cache":
        if not uses_cache(config):
            raise ConfigError(
                "pd_role is cache, but there is none: set pd_cache_address or local_cpu"
            )
        return config
    roles = {_ROLES[transfer.kv_role], config.pd_role or "both"} - {"both"}
    if len(roles) > 1:
        raise ConfigError(
            f"kv_role is {transfer.kv_role}, but pd_role is {config.pd_role}; leave pd_role out"
        )
    role: Any = roles.pop() if roles else "both"
    return replace(config, pd_role=role)


def load_config(vllm: VllmConfig) -> PDConfig:
    """Read the settings, and adapt them to the engine's parallelism."""
    config = read_config(vllm.kv_transfer_config)
    parallel = vllm.parallel_config
    changes: dict[str, Any] = {}
    # Data-parallel ranks read one file, and may share a host.
    offset = parallel.data_parallel_index * parallel.world_size
    for key in PORT_KEYS:
        changes[key] = tuple(port and port + offset for port in getattr(config, key))
    # With micro-batches, a layer's hook fires when only a part of the step has passed it.
    changes["use_layerwise"] = config.use_layerwise and not parallel.use_ubatching
    if config.local_disk and is_data_parallel(vllm):
        # Each has a cache server of its own, and a server locks its folder.
        ours = f"dp{parallel.data_parallel_index}"
        listed = config.local_disk
        folders = [listed] if os.path.isdir(listed) else listed.split(",")
        changes["local_disk"] = [os.path.join(folder, ours) for folder in folders]
    return replace(config, **changes)


def is_data_parallel(vllm: VllmConfig) -> bool:
    """vLLM marks a data-parallel rank in the id, and for a dense model nowhere else."""
    return bool(re.search(r"_dp\d+$", vllm.kv_transfer_config.engine_id))
