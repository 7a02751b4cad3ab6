"""LMCache's config and metadata, as a PDConfig and a Layout."""

from __future__ import annotations

import math
from typing import Any

import torch
from msgspec import structs

from pdtransfer.config import PDConfig, keys, sources
from pdtransfer.errors import ConfigError
from pdtransfer.integrations.lmcache.keys import Identity
from pdtransfer.model.fingerprint import MAX_FACT_CHARS, checked
from pdtransfer.model.layout import KVGroup, Layout, Ranks

_ALSO_SHARED = ("chunk_size", "transfer_channel", "nixl_backends")
# Under these the engine stores pieces of chunks, or reads through calls that no PD backend has.
_UNSUPPORTED = ("use_layerwise", "enable_blending", "enable_async_loading")


def read_config(config: Any, *, as_plugin: bool) -> PDConfig:
    for name in _UNSUPPORTED:
        if getattr(config, name, False):
            raise ConfigError(f"{name}: LMCache cannot combine it with PD; set it to false")
    if as_plugin and config.enable_pd:
        raise ConfigError(
            "enable_pd builds a PD backend beside the one in storage_plugins: set it to false"
        )
    if as_plugin and not config.save_unfull_chunk:
        raise ConfigError("save_unfull_chunk: without it a prompt's end is not sent; set it true")
    settings = PDConfig.from_dict(_gather(config))
    role = settings.pd_role
    if role in (None, "cache"):
        raise ConfigError(f"pd_role: {role or 'missing'}; write sender, receiver or both")
    if role != "sender" and not (settings.pd_peer_init_port and settings.pd_peer_alloc_port):
        raise ConfigError(f"pd_role {role} needs pd_peer_init_port and pd_peer_alloc_port")
    if role == "sender" and not (settings.pd_proxy_host or settings.pd_skip_proxy_notification):
        raise ConfigError(
            "a sender needs pd_proxy_host and pd_proxy_port, or pd_skip_proxy_notification: true"
        )
    return settings


def names_our_backend(config: Any) -> bool:
    """Whether an engine with this config builds our backend, once `register` has been called."""
    extra = config.extra_config or {}
    plugins = config.storage_plugins or ()
    modules = [str(extra.get(f"storage_plugin.{name}.module_path")) for name in plugins]
    return bool(config.enable_pd) or any(module.startswith("pdtransfer.") for module in modules)


def read_model_id(config: Any) -> PDConfig:
    """Return a config that has only pd_model_id."""
    return PDConfig.from_dict({"pd_model_id": _gather(config).get("pd_model_id")})


def _gather(config: Any) -> dict[str, Any]:
    """The engine's values stand. Keys that LMCache drops as unknown are read from its sources."""
    names = [name for name in keys.PARSERS if name.startswith("pd_") or name in _ALSO_SHARED]
    settings = {name: getattr(config, name) for name in names if hasattr(config, name)}
    # Infinity is LMCache's default, and so is worth no warning.
    if settings.get("pd_allocation_timeout_sec") == math.inf:
        del settings["pd_allocation_timeout_sec"]
    path = sources.default_path()
    layers = [sources.read_yaml(path)] if path else []
    layers.append([keys.Entry(*item) for item in (config.extra_config or {}).items()])
    layers += [sources.read_environment(prefix) for prefix in sources.PREFIXES]
    for layer in layers:
        settings |= keys.resolve(
            entry
            for entry in layer
            if str(entry.key).startswith("pd_") and not hasattr(config, entry.key)
        )
    return settings


def fingerprint_of(layout: Layout, identity: Identity) -> dict[str, str]:
    """The model's name is in LMCache's keys, so engines must agree on that too."""
    return {"model": layout.model[-MAX_FACT_CHARS:]} | identity.facts


def describe(settings: PDConfig, metadata: Any, *, alone: bool) -> Layout:
    """LMCache's chunks are opaque and its keys name a rank, so rank i can only feed rank i.

    Each rank is therefore a pipeline stage of one layer, whose cell is all of a token's KV.
    `alone` is for a first rank that speaks for all.
    """
    rank, world = (0, 1) if alone else (metadata.worker_id, metadata.world_size)
    parts = list(zip(metadata.get_shapes(1), metadata.get_dtypes(), strict=True))
    group = KVGroup(
        layer_ids=(rank,),
        heads=1,
        total_heads=1,
        cell_bytes=sum(shape.numel() * dtype.itemsize for shape, dtype in parts),
        dtype=", ".join(f"{dtype} of shape {list(shape)}" for shape, dtype in parts),
        block_size=settings.chunk_size,
    )
    model = f"{metadata.model_name} under LMCache, world size {world}"
    layout = Layout(
        model=model,
        chunk_tokens=settings.chunk_size,
        groups=(group,),
        ranks=Ranks(pp_rank=rank, pp_size=world),
    )
    if identity := Identity.of(metadata):
        layout = structs.replace(layout, fingerprint=checked(fingerprint_of(layout, identity)))
    elif settings.pd_model_id:
        facts = {"model": model[-MAX_FACT_CHARS:], "pd_model_id": settings.pd_model_id}
        layout = structs.replace(layout, fingerprint=checked(facts))
    needed = layout.chunks(settings.pd_max_prefill_len) * layout.chunk_bytes
    if settings.pd_buffer_size < needed:
        raise ConfigError(
            f"pd_max_prefill_len is {settings.pd_max_prefill_len} tokens, which do not fit: "
            f"raise pd_buffer_size to {needed}"
        )
    return layout


def engine_device(settings: PDConfig) -> torch.device:
    """Where the engine's kernels run. A pool in host memory is pinned for that device."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = torch.device(settings.pd_buffer_device or "cuda").index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)
