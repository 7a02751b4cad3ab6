"""Which engines the connector can serve. The others are refused at start-up, with the reason."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    MambaSpec,
    MLAAttentionSpec,
    SlidingWindowSpec,
    UniformTypeKVCacheSpecs,
)

from pdtransfer.errors import ConfigError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroupSpec, KVCacheSpec

# Exactly these. Their subclasses keep or drop blocks by rules of their own.
_SPECS = (FullAttentionSpec, MLAAttentionSpec, SlidingWindowSpec)


def check(vllm: VllmConfig, cache: KVCacheConfig) -> None:
    if problem := _cache_problem(cache) or _engine_problem(vllm):
        raise ConfigError(f"PDTransferConnector cannot serve {problem}")


def check_offload(cache: KVCacheConfig) -> None:
    groups = cache.kv_cache_groups
    if any(window_of(layer_spec(group, name)) for group in groups for name in group.layer_names):
        raise ConfigError(
            "the cache cannot keep sliding-window layers, whose blocks vLLM frees early: "
            "turn the cache off, or pass --disable-hybrid-kv-cache-manager"
        )


def layer_spec(group: KVCacheGroupSpec, layer: str) -> KVCacheSpec:
    spec = group.kv_cache_spec
    return spec.kv_cache_specs[layer] if isinstance(spec, UniformTypeKVCacheSpecs) else spec


def window_of(spec: KVCacheSpec) -> int | None:
    """How many of the computed tokens vLLM keeps blocks for. Its window counts the next, too."""
    if not isinstance(spec, SlidingWindowSpec):
        return None
    return max(spec.sliding_window - 1 + spec.extra_retained_tokens, 1)


def _cache_problem(cache: KVCacheConfig) -> str | None:
    if cache.has_mamba_layers:
        return (
            f"a state-space model: a {MambaSpec.__name__} layer keeps one running state, not KV "
            "for each token. Serve it without this connector."
        )
    if not cache.kv_cache_groups:
        return "a model that has no KV cache."
    for group in cache.kv_cache_groups:
        if group.host_resident or not group.enable_kv_transfer:
            return "a KV cache of which a part is kept off the device or out of transfers."
        for name in group.layer_names:
            spec = layer_spec(group, name)
            if type(spec) not in _SPECS:
                return (
                    f"{name}, whose cache is a {type(spec).__name__}. For chunked local "
                    "attention, pass --disable-hybrid-kv-cache-manager."
                )
            if spec.tokens_per_state != 1:
                return f"{name}, whose cache does not have one entry for each token."
    return None


def _engine_problem(vllm: VllmConfig) -> str | None:
    parallel = vllm.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        return "context parallelism. Use tensor or pipeline parallelism."
    if parallel.distributed_executor_backend == "external_launcher":
        return "the external_launcher back end, where no scheduler sees all ranks. Use mp or ray."
    return None
