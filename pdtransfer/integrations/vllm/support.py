"""Which engines the connector can serve. The others are refused at start-up, with the reason."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pdtransfer.errors import ConfigError
from pdtransfer.integrations.vllm import compat

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

_WITHOUT = "Serve it without this connector."


def check(vllm: VllmConfig, cache: KVCacheConfig) -> None:
    if problem := _cache_problem(cache) or _engine_problem(vllm):
        raise ConfigError(f"PDTransferConnector cannot serve {problem}")


def check_cacheable(vllm: VllmConfig, cache: KVCacheConfig) -> None:
    has_state = any(map(compat.is_state, cache.kv_cache_groups))
    if has_state and not vllm.cache_config.enable_prefix_caching:
        raise ConfigError(
            "the cache needs a recurrent layer's state at the ends of blocks, which vLLM keeps "
            "only with prefix caching: pass --enable-prefix-caching, or turn the cache off"
        )


def _cache_problem(cache: KVCacheConfig) -> str | None:
    if not cache.kv_cache_groups:
        return f"a model that has no KV cache. {_WITHOUT}"
    for group in cache.kv_cache_groups:
        if group.host_resident or not group.enable_kv_transfer:
            return (
                "a KV cache of which a part is kept off the device or out of transfers, as under "
                "HiSparse. Turn that off."
            )
        if compat.is_replayed(group):
            return "a sliding window under bounded replay. Pass --no-swa-bounded-replay."
        for name in group.layer_names:
            if kind := compat.unknown_kind(group, name):
                is_local = kind.startswith("ChunkedLocal")
                way_out = "Pass --disable-hybrid-kv-cache-manager." if is_local else _WITHOUT
                return f"{name}, whose cache has a {kind}. {way_out}"
            if not compat.is_state(group) and compat.layer_spec(group, name).tokens_per_state % 1:
                return f"{name}, whose cache has several entries for each token. {_WITHOUT}"
    return None


def _engine_problem(vllm: VllmConfig) -> str | None:
    parallel = vllm.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        return "prefill context parallelism. Use tensor, pipeline or decode context parallelism."
    if parallel.distributed_executor_backend == "external_launcher":
        return "the external_launcher back end, where no scheduler sees all ranks. Use mp or ray."
    if vllm.cache_config.use_replayssm:
        return "ReplaySSM, which keeps a part of the state outside its page. Drop --use-replayssm."
    return None
