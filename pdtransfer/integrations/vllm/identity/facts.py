"""An engine's fingerprint: its weights, and each of vLLM's settings that changes the KV's bytes.

It decides who may pair, and names the engine's chunks in the cache. A setting at its default is
left out. So a fact can be added later without refusing older engines that do not use the setting.

Left out on purpose are settings that change only rounding (parallelism, kernels, compilation), and
the cache's shape, which the layouts are checked for.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from pdtransfer.integrations.vllm.identity.naming import kv_format, source
from pdtransfer.integrations.vllm.identity.weights import checkpoint_digest
from pdtransfer.model.fingerprint import DRAFT

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, VllmConfig

log = logging.getLogger("pdtransfer.vllm")

# How the fact `weights` begins where it is no digest.
VOUCHED, UNREAD = "pd_model_id ", "unread "

# Settings that count whenever they differ from the default, by the class that has them.
_MODEL = "quantization quantization_config disable_sliding_window model_class_overrides"
_CACHE = "kv_cache_dtype_skip_layers"
_ATTENTION = "use_non_causal indexer_kv_dtype"
_MEDIA = """mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method
    mm_encoder_attn_dtype"""
_LORA = "target_modules enable_tower_connector_lora enable_mixed_moe_lora_format"

# Keys of a model's config that say where it came from, or serve only training, sampling or
# other runtimes.
_NOT_COMPUTED = re.compile(
    r"_.*|name_or_path|transformers_version|auto_map|(torch_)?dtype|use_cache|initializer_range"
    r"|id2label|label2id|.*dropout.*|(bos|eos|pad)_token_id|return_dict|output_\w+"
    r"|transformers\.js_config"
)
# These kinds of RoPE take their frequencies from the longest sequence that is allowed.
_ROPE_BY_LENGTH = re.compile(r'"(longrope|su|dynamic)"')
_LONGEST_SHOWN = 120


def fingerprint(
    vllm: VllmConfig, model_id: str | None, traits: Mapping[str, object]
) -> dict[str, str]:
    """`traits` say how the attention kernels order a page, where that is their own affair."""
    model, speculation = vllm.model_config, vllm.speculative_config
    facts: dict[str, object] = dict(_model_facts(model, vllm.load_config, model_id))
    facts["kv_cache_dtype"] = kv_format(vllm.cache_config.cache_dtype)
    facts |= _changed(vllm.cache_config, _CACHE) | _changed(vllm.attention_config, _ATTENTION)
    facts |= _changed(model.multimodal_config, _MEDIA)
    if lora := vllm.lora_config:
        facts |= {f"lora.{name}": value for name, value in _changed(lora, _LORA).items()}
        facts["lora.dtype"] = lora.lora_dtype if lora.lora_dtype != model.dtype else None
    facts |= traits
    # N-gram speculation names the model itself as its draft.
    if speculation and (draft := speculation.draft_model_config) and draft is not model:
        load = speculation.draft_load_config or vllm.load_config
        own = dict(_model_facts(draft, load, model_id, vouch_if_read=False))
        own |= {"method": speculation.method, "kv_format": kv_format(speculation.kv_cache_dtype)}
        facts |= {DRAFT + name: value for name, value in own.items()}
    return {_shown(name): _shown(value) for name, value in facts.items() if _is_set(value)}


def _model_facts(
    model: ModelConfig, load: LoadConfig, model_id: str | None, vouch_if_read: bool = True
) -> Iterator[tuple[str, object]]:
    yield "weights", _weights(model, load, model_id, vouch_if_read)
    yield "dtype", model.dtype
    yield from _changed(model, _MODEL).items()
    if model.using_transformers_backend():
        yield "model_impl", "transformers"
        yield "code_revision", model.code_revision
    text = model.hf_config.to_json_string(use_diff=False)  # as vLLM uses it, after every override
    yield from _flattened("config", json.loads(text))
    if _ROPE_BY_LENGTH.search(text):
        yield "max_model_len", model.max_model_len


def _weights(
    model: ModelConfig, load: LoadConfig, model_id: str | None, vouch_if_read: bool
) -> str:
    """pd_model_id stands for the model's own weights, and for a draft's that cannot be read."""
    if not (model_id and vouch_if_read):
        if load.load_format == "dummy":
            return "dummy"
        if digest := checkpoint_digest(model, load):
            return digest
    if model_id:
        return VOUCHED + model_id
    log.warning(
        "the weights of %s are not files on this host, so they are known only by that name. Set "
        "pd_model_id to one value wherever they are served, and change it when they change.",
        source(model),
    )
    commit = getattr(model.hf_config, "_commit_hash", None) or model.revision
    return UNREAD + source(model) + (f"@{commit}" if commit else "")


def _flattened(prefix: str, config: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """A fact for each key, so that a refusal can name it. A nested model's config is opened too."""
    for key, value in sorted(config.items()):
        if _NOT_COMPUTED.fullmatch(key):
            continue
        if isinstance(value, dict) and "model_type" in value:
            yield from _flattened(f"{prefix}.{key}", value)
        else:
            yield f"{prefix}.{key}", value


def _changed(config: Any, names: str) -> dict[str, object]:
    """Those of a vLLM config's settings that are not at their default."""
    if config is None:
        return {}
    return {
        name: value
        for name in names.split()
        if (value := getattr(config, name)) != getattr(type(config), name, None)
    }


def _is_set(value: object) -> bool:
    """A new version of transformers adds keys to a config, nearly always as None or False."""
    return value is not None and value is not False and value not in ([], {})


def _shown(value: object) -> str:
    """Short printable text that is equal for equal values."""
    plain = isinstance(value, str) and value.isprintable()
    text = str(value) if plain else json.dumps(value, sort_keys=True, default=_plain).strip('"')
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"{text[:60]}... ({sha256(text.encode()).hexdigest()[:32]})"


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return sorted(value) if isinstance(value, (set, frozenset)) else str(value)
