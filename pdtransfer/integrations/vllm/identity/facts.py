"""An engine's fingerprint: its weights, and each of vLLM's settings that may change the KV.

It decides who may pair, and names the engine's chunks in the cache. Every setting counts unless it
is listed here, so one that a later vLLM adds counts too. A setting at its default is left out, so
a later vLLM alone renames nothing.

The lists have what changes only rounding, timing or sampling, and what the layouts are checked for.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from pdtransfer.engine.identity.names import shown
from pdtransfer.integrations.vllm.identity.naming import kv_format
from pdtransfer.integrations.vllm.identity.weights import locate
from pdtransfer.model.fingerprint import DRAFT

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

Facts = Iterator[tuple[str, object]]

# By the class that has them, these are the settings that do not count, or that count in another
# form. The first list has whole sections, which choose where and when the same sums are done.
_NOT_COUNTED = {
    "VllmConfig": """aux_output_config compilation_config device_config ec_events_config
        ec_manager_config ec_transfer_config kernel_config kv_events_config kv_transfer_config
        logging_config model_share_config observability_config offload_config parallel_config
        profiler_config reasoning_config scheduler_config structured_outputs_config watchdog_config
        watermark_config weight_transfer_config
        attention_config additional_config cache_config engram_config load_config lora_config
        mamba_config model_config quant_config speculative_config
        instance_id optimization_level performance_mode shutdown_timeout""",
    "ModelConfig": """model model_weights revision code_revision hf_config hf_text_config
        hf_config_path hf_overrides hf_token config_format trust_remote_code dtype model_impl
        max_model_len spec_target_max_model_len multimodal_config served_model_name runner convert
        pooler_config is_submodel_config word_embeddings_untied_by_checkpoint seed
        tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init io_processor_plugin
        renderer_num_workers allowed_local_media_path allowed_media_domains enable_prompt_embeds
        allow_deprecated_quantization enforce_eager disable_cascade_attn return_sampling_mask
        max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay generation_config
        override_generation_config logits_processors masked_token_ids enable_sleep_mode
        sleep_preserve_parameter_names sleep_mode_backend sleep_mode_offload_cudagraph
        enable_nccl_comm_suspend enable_cumem_allocator checkpoint_prepare_on_startup""",
    "CacheConfig": """cache_dtype block_size kv_cache_layout sliding_window is_attention_free
        gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override
        enable_extensible_kv_cache enable_prefix_caching prefix_caching_hash_algo prefix_match_unit
        prefix_cache_retention_interval mamba_page_size_padded skip_page_size_padded
        mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype mamba_cache_mode
        enable_mamba_shared_prefix_checkpoint replayssm_buffer_len kv_sharing_fast_prefill
        swa_bounded_replay kv_offloading_size kv_offloading_backend user_specified_block_size
        use_replayssm use_kda_recoverssm""",
    "AttentionConfig": """backend backend_per_kind minimax_m3_msa_decode_backend mla_prefill_backend
        flashinfer_paged_backend trtllm_ragged_backend use_trtllm_attention flash_attn_version
        flash_attn_max_num_splits_for_cuda_graph tq_max_kv_splits_for_cuda_graph
        tokenspeed_mla_min_split_kv disable_flashinfer_q_quantization use_prefill_query_quantization
        indexer_sparse_logits indexer_logits_dtype indexer_decode_cp minimax_m3_indexer_cp
        sparse_mla_force_mqa sparse_mla_prefill_workspace_factor sparse_mla_shard_q
        sparse_mla_shard_q_mode sparse_mla_shard_q_min_tokens flex_attn_block_m flex_attn_block_n
        flex_attn_q_block_size flex_attn_kv_block_size indexer_tp_shard_min_rows""",
    "MultiModalConfig": """language_model_only limit_per_prompt enable_mm_embeds
        allow_missing_mm_embeddings interleave_mm_strings skip_mm_profiling mm_device_do_normalize
        mm_processor_cache_gb mm_processor_cache_type mm_hasher_algorithm mm_tensor_ipc
        mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_ipc_gpu_memory_gb
        mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_every_wrap""",
    "LoRAConfig": """lora_dtype max_lora_rank max_expert_lora_rank max_loras max_cpu_loras
        max_lora_cls_labels fully_sharded_loras default_mm_loras specialize_active_lora
        split_k_reduction""",
    "MambaConfig": """backend prefill_backend ssu_algorithm enable_stochastic_rounding
        stochastic_rounding_philox_rounds""",
    "EngramConfig": """cpu_offload disk_offload embedding_across_dp dp_shared_memory use_thp
        peer_group_size peer_group_transport peer_group_fetch peer_group_rdma_inflight
        peer_group_thp_dir peer_group_store""",
    "LoadConfig": """load_format download_dir device ignore_patterns model_loader_extra_config
        safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
        shuffle_safetensors_files release_weight_page_cache use_tqdm_on_load
        pt_load_map_location""",
    "SpeculativeConfig": """model subfolder revision code_revision quantization kv_cache_dtype
        max_model_len draft_model_config draft_load_config draft_parallel_config target_model_config
        target_parallel_config tensor_parallel_size draft_tensor_parallel_size
        draft_decode_context_parallel_size draft_enable_eplb resolved_draft_num_redundant_experts
        enforce_eager moe_backend attention_backend num_speculative_tokens
        num_speculative_tokens_per_batch_size parallel_drafting index_share_for_mtp_iteration
        disable_padded_drafter_batch disable_eagle_block_drop use_local_argmax_reduction
        prompt_lookup_max prompt_lookup_min suffix_decoding_max_tree_depth
        suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
        suffix_decoding_min_token_prob suffix_decoding_corpus_tokens rejection_sample_method
        synthetic_acceptance_rates synthetic_acceptance_length enable_adaptive_verification
        draft_sample_method draft_temperature_scale draft_lm_head_quantization dspark_draft_topk
        xpress_topc fly_window_size fly_entropy_threshold fly_entropy_top_k speculator_options
        prefill_skip_draft_verification prefill_context_kv_only disable_lookahead_block_hashes""",
}
_NOT_COUNTED_IN_ADDITIONAL_CONFIG = """gdn_prefill_backend kda_prefill_backend kda_decode_backend
    kda_spec_decode_backend kda_prefill_checkpoint kda_prefill_conv""".split()

# These keys of a model's config say where it came from, or serve only training or other runtimes.
_NOT_COMPUTED = """_name_or_path name_or_path _commit_hash _attn_implementation_autoset
    transformers_version transformers.js_config dtype torch_dtype use_cache initializer_range
    id2label label2id return_dict output_attentions output_hidden_states output_router_logits
    dropout attention_dropout hidden_dropout""".split()
# Only sampling reads these, except in a model that embeds n-grams, which start again after them.
_SPECIAL_TOKENS = ["bos_token_id", "eos_token_id", "pad_token_id"]
_EMBEDS_NGRAMS = re.compile(r'"\w*(ngram|emb_neighbor)\w*":')
# These kinds of RoPE take their frequencies from the longest sequence that is allowed.
_ROPE_BY_LENGTH = re.compile(r'"(longrope|su|dynamic)"')

# Each of these changes the KV when it is set. With the first, even its rounding is promised.
_VARIABLES = """VLLM_BATCH_INVARIANT VLLM_MOE_ROUTING_SIMULATION_STRATEGY
    VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT""".split()


def fingerprint(vllm: VllmConfig, weights: str, traits: Mapping[str, object]) -> dict[str, str]:
    """`weights` names the model's weights. `traits` say how the attention kernels order a page."""
    facts: dict[str, object] = {"weights": weights}
    facts |= _model_facts(vllm.model_config)
    facts |= _engine_facts(vllm)
    facts |= {name: value for name, value in traits.items() if value}
    if draft := draft_of(vllm):
        facts |= {DRAFT + name: value for name, value in _draft_facts(vllm, draft)}
    return {shown(name): shown(value) for name, value in facts.items()}


def draft_of(vllm: VllmConfig) -> ModelConfig | None:
    """N-gram speculation names the model itself as its draft, and so has none."""
    draft = vllm.speculative_config and vllm.speculative_config.draft_model_config
    return draft if draft and draft is not vllm.model_config else None


def _engine_facts(vllm: VllmConfig) -> Facts:
    if kv_cache_dtype := kv_format(vllm.cache_config.cache_dtype):
        yield "kv_cache_dtype", kv_cache_dtype
    yield from _changed(vllm)
    yield from _changed(vllm.cache_config)
    yield from _changed(vllm.attention_config)
    yield from _changed(vllm.model_config.multimodal_config)
    yield from _changed(vllm.mamba_config, "mamba.")
    yield from _changed(vllm.engram_config, "engram.")
    yield from _changed(vllm.load_config, "load.")
    yield from _changed(vllm.lora_config, "lora.")
    if vllm.lora_config and vllm.lora_config.lora_dtype != vllm.model_config.dtype:
        yield "lora.dtype", str(vllm.lora_config.lora_dtype)
    additional = vllm.additional_config or {}
    if not isinstance(additional, dict):
        additional = {"hash": additional.compute_hash()}
    for name, value in additional.items():
        if name not in _NOT_COUNTED_IN_ADDITIONAL_CONFIG:
            yield f"additional_config.{name}", value
    for name in _VARIABLES:
        if (value := os.environ.get(name, "").lower()) not in ("", "0", "false"):
            yield name, value


def _draft_facts(vllm: VllmConfig, draft: ModelConfig) -> Facts:
    speculation = vllm.speculative_config
    yield from _model_facts(draft)
    yield from _changed(speculation)
    if kv_cache_dtype := kv_format(speculation.kv_cache_dtype):
        yield "kv_cache_dtype", kv_cache_dtype


def _model_facts(model: ModelConfig) -> Facts:
    yield "dtype", str(model.dtype)
    yield from _changed(model)
    text = model.hf_config.to_json_string(use_diff=False)  # vLLM has applied every override.
    if model.using_transformers_backend():
        yield "model_impl", "transformers"
        if model.trust_remote_code and '"auto_map"' in text:
            yield "remote code", _code_digest(model)
    ignored = _NOT_COMPUTED if _EMBEDS_NGRAMS.search(text) else _NOT_COMPUTED + _SPECIAL_TOKENS
    yield from _config_facts("config", model.hf_config, json.loads(text), ignored)
    if _ROPE_BY_LENGTH.search(text):
        yield "max_model_len", model.max_model_len


def _code_digest(model: ModelConfig) -> list[object]:
    """Under the Transformers back end, a checkpoint's own Python computes the KV."""
    folder = locate(str(model.model), model.code_revision or model.revision)
    files = sorted(folder.glob("*.py"))
    digests = {file.name: sha256(file.read_bytes()).hexdigest() for file in files}
    return [model.code_revision, digests]


def _config_facts(
    prefix: str, config: object, keys: Mapping[str, Any], ignored: list[str]
) -> Facts:
    """Yield a fact for each key, so that a refusal can name it. A nested config is opened too."""
    for key, value in sorted(keys.items()):
        # A new version of transformers adds keys, nearly always as None or False.
        is_unset = not value and value == getattr(type(config), key, dataclasses.MISSING)
        if key in ignored or is_unset:
            continue
        if isinstance(value, dict) and "model_type" in value:
            yield from _config_facts(f"{prefix}.{key}", getattr(config, key, None), value, ignored)
        else:
            yield f"{prefix}.{key}", value


def _changed(section: Any, prefix: str = "") -> Facts:
    """Yield those of a vLLM config's settings that count, and are not at their default."""
    if not dataclasses.is_dataclass(section):
        return
    lists = (_NOT_COUNTED.get(each.__name__, "") for each in type(section).__mro__)
    not_counted = " ".join(lists).split()
    for field in dataclasses.fields(section):
        if field.name in not_counted or field.name.startswith("_"):
            continue
        # Most fields keep their default themselves, and some in a field of pydantic's.
        declared: Any = field.default if hasattr(field.default, "default_factory") else field
        factory = declared.default_factory
        default = factory() if callable(factory) else declared.default
        value = getattr(section, field.name, default)
        # A number that vLLM works out for itself is a size, which each engine has its own of.
        is_size = declared.init is False and type(value) in (int, float)
        if value != default and not is_size:
            yield prefix + field.name, value
