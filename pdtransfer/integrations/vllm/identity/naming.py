"""The model's plain name, which the log and `pdtransfer check --connect` show.

It decides no pairing. The first release named stored chunks by it, so its recipe must stay.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from hashlib import sha256
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# Offline, vLLM replaces a model's name with its folder in Hugging Face's cache.
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/[0-9a-f]+")


def model_name(vllm: VllmConfig, traits: Sequence[str]) -> str:
    """The served name is not in it, since two different models can be served under one."""
    model = vllm.model_config
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else None
    text = json.dumps(overrides, sort_keys=True, default=str)
    settings = {
        "revision": model.revision,
        "quantization": model.quantization,
        "kv": kv_format(vllm.cache_config.cache_dtype),
        "overrides": overrides and sha256(text.encode()).hexdigest()[:16],
    }
    return " ".join([source(model), *(f"{k}={v}" for k, v in settings.items() if v), *traits])


def source(model: ModelConfig) -> str:
    """The path, URL or hub name that the weights come from."""
    name = str(model.model_weights or model.model).rstrip("/")
    snapshot = _SNAPSHOT.fullmatch(name)
    return snapshot[1].replace("--", "/") if snapshot else name


def kv_format(cache_dtype: str | None) -> str | None:
    """Every FP8 cache is a tensor of bytes, so its dtype does not tell the formats apart."""
    return {None: None, "auto": None, "fp8": "fp8_e4m3"}.get(cache_dtype, cache_dtype)
