"""Which engines the connector can serve. The others are refused at start-up, with the reason."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
from typing import TYPE_CHECKING

from pdtransfer.config import PDConfig
from pdtransfer.engine import roles
from pdtransfer.errors import ConfigError
from pdtransfer.integrations.vllm import compat

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

_WITHOUT = "Serve it without this connector."


def check(vllm: VllmConfig, cache: KVCacheConfig) -> None:
    if problem := model_problem(vllm) or _cache_problem(cache) or _engine_problem(vllm):
        raise ConfigError(f"PDTransferConnector cannot serve {problem}")


def check_transfer(transfer: KVTransferConfig, config: PDConfig) -> None:
    transfers = roles.sends(config) or roles.receives(config)
    if transfers and getattr(transfer, "enable_kv_checksum", False):
        raise ConfigError(
            "PDTransferConnector cannot serve enable_kv_checksum, under which vLLM fails each "
            "transfer that it has no sums of its own for. Leave it out: pdtransfer verifies a "
            "checksum of every chunk."
        )


def check_cacheable(vllm: VllmConfig, cache: KVCacheConfig) -> None:
    has_state = any(map(compat.is_state, cache.kv_cache_groups))
    if has_state and not vllm.cache_config.enable_prefix_caching:
        raise ConfigError(
            "the cache needs a recurrent layer's state at the ends of blocks, which vLLM keeps "
            "only with prefix caching: pass --enable-prefix-caching, or turn the cache off"
        )
    if reason := why_no_prefixes(vllm):
        raise ConfigError(f"the cache cannot serve this engine, since {reason}: turn the cache off")


def why_no_prefixes(vllm: VllmConfig) -> str | None:
    """Say why an engine can go on only from a whole prompt's KV, and not from a part of it."""
    if vllm.cache_config.enable_prefix_caching:
        return None
    prefills_in_parts = vllm.scheduler_config.enable_chunked_prefill
    if vllm.model_config.use_mla and compat.current_platform.is_cpu() and not prefills_in_parts:
        return "this CPU's kernel for latent attention cannot prefill after a prefix"
    is_invariant = os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0"
    layers = vllm.compilation_config.static_forward_context.values()
    backends = {x.attn_backend.get_name() for x in layers if hasattr(x, "attn_backend")}
    if is_invariant and backends & {"FLASHINFER", "TRITON_MLA"}:
        return "its attention is not batch invariant after a prefix"
    return None


def model_problem(vllm: VllmConfig) -> str | None:
    """Name what makes a prefix's KV depend on later tokens, or not enough to go on from."""
    model = vllm.model_config
    if model.pooler_config and not model.is_prefix_caching_supported:
        return (
            "a pooling model that needs the hidden state of every token, as with mean pooling, "
            f"since KV does not bring those. {_WITHOUT}"
        )
    if vllm.aux_output_config.enable_return_routed_experts:
        return (
            "--enable-return-routed-experts, since KV does not bring its tokens' experts. "
            "Leave that flag out."
        )
    if model.is_diffusion:
        return f"a diffusion model, whose tokens attend to later ones. {_WITHOUT}"
    layers = vllm.compilation_config.static_forward_context.values()
    has_prefix_lm = any(type(x).__name__ == "PrefillPrefixLMAttention" for x in layers)
    if has_prefix_lm or _forbids_prefix_caching(vllm):
        return (
            f"{model.architecture}, for which vLLM turns its own prefix cache off, since its KV "
            f"does not follow from a prefix alone. {_WITHOUT}"
        )
    if _rescales_rope(vllm):
        return (
            "dynamic RoPE on the Transformers back end, which rescales it by the longest sequence "
            "so far. Lower --max-model-len to the model's max_position_embeddings."
        )
    return None


def _forbids_prefix_caching(vllm: VllmConfig) -> bool:
    """Ask vLLM's own rules for the model, on a copy, since the user may have turned it off too."""
    if vllm.cache_config.enable_prefix_caching:
        return False
    trial = copy.copy(vllm)
    for field in dataclasses.fields(vllm):
        section = copy.copy(getattr(vllm, field.name))
        for name, value in list(getattr(section, "__dict__", {}).items()):
            if isinstance(value, (list, dict, set)):
                vars(section)[name] = copy.copy(value)
        setattr(trial, field.name, section)
    trial.model_config = copy.deepcopy(vllm.model_config)
    trial.cache_config.enable_prefix_caching = True
    with contextlib.suppress(Exception):  # A rule may refuse the trial's flags, or a second run.
        compat.apply_model_rules(trial)
    return not trial.cache_config.enable_prefix_caching


def _rescales_rope(vllm: VllmConfig) -> bool:
    model = vllm.model_config
    config = model.hf_config.get_text_config()
    is_dynamic = "'dynamic'" in repr(getattr(config, "rope_parameters", None))
    if not (is_dynamic and model.using_transformers_backend()):
        return False
    return bool(model.max_model_len > getattr(config, "max_position_embeddings", 0))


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
