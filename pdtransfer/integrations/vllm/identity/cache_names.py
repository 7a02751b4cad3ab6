"""The names under which an engine's chunks lie in the cache. They are part of the SSD format.

An engine saves under a digest of its fingerprint. It also reads the name that releases without
fingerprints saved under, so that their stores stay of use. That name's recipe must never change.
"""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import try_to_load_from_cache

from pdtransfer.integrations.vllm.identity.facts import VOUCHED
from pdtransfer.integrations.vllm.orders import Identity

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class CacheNames:
    def __init__(self, vllm: VllmConfig) -> None:
        self._legacy_digest = _legacy_digest(vllm)
        self._private = uuid.uuid4().hex

    def of(self, ranks: Sequence[Identity]) -> list[str]:
        """The name to save under, and then any other to read."""
        facts = sorted({json.dumps(rank.facts, sort_keys=True) for rank in ranks})
        name = f"fingerprint={sha256(json.dumps(facts).encode()).hexdigest()[:32]}"
        first = ranks[0]
        if not first.names_its_weights:
            # Another job's fifth update, or yesterday's, is not this one's.
            return [f"{name} engine={self._private}"]
        if first.has_new_weights or first.facts["weights"].startswith(VOUCHED):
            return [name]  # the legacy name knows of neither
        return [name, f"{first.name} weights={self._legacy_digest}"]


def _legacy_digest(vllm: VllmConfig) -> str:
    draft = vllm.speculative_config and vllm.speculative_config.draft_model_config
    facts = [_facts(vllm.model_config), vllm.load_config.load_format == "dummy"]
    if draft:
        facts.append(_facts(draft))
    return sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _facts(model: ModelConfig) -> object:
    """The config is as vLLM uses it, after every override."""
    config = json.loads(text := model.hf_config.to_json_string(use_diff=False))
    for key in ("_name_or_path", "_commit_hash", "transformers_version"):
        config.pop(key, None)
    media = model.multimodal_config
    return [
        config,
        model.dtype,
        # These kinds of RoPE take their frequencies from the longest sequence that is allowed.
        model.max_model_len if re.search(r'"(longrope|su|dynamic)"', text) else None,
        media and media.mm_processor_kwargs,
        [_sample(file) for file in _files(model)] or getattr(model.hf_config, "_commit_hash", None),
    ]


def _files(model: ModelConfig) -> list[Path]:
    path = Path(name := str(model.model_weights or model.model))
    if not path.exists():
        try:
            found = try_to_load_from_cache(name, "config.json", revision=model.revision)
        except ValueError:  # it is a URL
            return []
        if not isinstance(found, str):
            return []
        path = Path(found).parent
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in files if file.suffix in _SUFFIXES and file.is_file()]


def _sample(file: Path) -> str:
    """Reading it all would double the start-up, and a file's time differs from host to host."""
    size = file.stat().st_size
    digest = sha256(str(size).encode())
    with file.open("rb", buffering=0) as data:
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            data.seek(offset)
            digest.update(data.read(_SAMPLE_BYTES))
    return digest.hexdigest()
