"""Which engines the connector can serve. The others are refused at start-up, with the reason."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pdtransfer.errors import ConfigError
from pdtransfer.integrations.vllm import compat

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig


def check(vllm: VllmConfig, cache: KVCacheConfig) -> None:
    if problem := _cache_problem(cache) or _engine_problem(vllm):
        raise ConfigError(f"PDTransferConnector cannot serve {problem}")


def check_cacheable(cache: KVCacheConfig) -> None:
    if any(map(compat.window, cache.kv_cache_groups)):
        raise ConfigError(
            "the cache cannot keep sliding-window layers, whose blocks vLLM frees early: "
            "turn the cache off, or pass --disable-hybrid-kv-cache-manager"
        )


def _cache_problem(cache: KVCacheConfig) -> str | None:
    if cache.has_mamba_layers:
        return (
            "a state-space model: such a layer keeps one running state, not KV for each token. "
            "Serve it without this connector."
        )
    if not cache.kv_cache_groups:
        return "a model that has no KV cache."
    for group in cache.kv_cache_groups:
        if group.host_resident or not group.enable_kv_transfer:
            return "a KV cache of which a part is kept off the device or out of transfers."
        for name in group.layer_names:
            if kind := compat.unknown_kind(group, name):
                return (
                    f"{name}, whose cache has a {kind}. For chunked local attention, pass "
                    "--disable-hybrid-kv-cache-manager."
                )
            if compat.layer_spec(group, name).tokens_per_state != 1:
                return f"{name}, whose cache does not have one entry for each token."
    return None


def _engine_problem(vllm: VllmConfig) -> str | None:
    parallel = vllm.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        return "context parallelism. Use tensor or pipeline parallelism."
    if parallel.distributed_executor_backend == "external_launcher":
        return "the external_launcher back end, where no scheduler sees all ranks. Use mp or ray."
    return None
