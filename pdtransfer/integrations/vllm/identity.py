"""The model's name in keys and handshakes: all in vLLM's settings that changes KV's bytes."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from hashlib import sha256
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Offline, vLLM replaces a model's name with its folder in Hugging Face's cache.
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/[0-9a-f]+")


def model_identity(vllm: VllmConfig, traits: Sequence[str]) -> str:
    """It is readable, because a refused handshake shows both sides'. The served name is not in
    it: two different models can be served under one."""
    model = vllm.model_config
    name = str(model.model_weights or model.model).rstrip("/")
    if snapshot := _SNAPSHOT.fullmatch(name):
        name = snapshot[1].replace("--", "/")
    # Every FP8 cache is a tensor of bytes, so its dtype does not tell the formats apart.
    kv = {"auto": None, "fp8": "fp8_e4m3"}.get(dtype := vllm.cache_config.cache_dtype, dtype)
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else None
    text = json.dumps(overrides, sort_keys=True, default=str)
    settings = {
        "revision": model.revision,
        "quantization": model.quantization,
        "kv": kv,
        "overrides": overrides and sha256(text.encode()).hexdigest()[:16],
    }
    return " ".join([name, *(f"{k}={v}" for k, v in settings.items() if v), *traits])
