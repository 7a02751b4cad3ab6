"""Which files vLLM loads a model or a LoRA adapter from."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import snapshot_download

from pdtransfer.engine.identity import adapters
from pdtransfer.engine.identity.checkpoint import Checkpoint
from pdtransfer.engine.identity.digests import UNREADABLE

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig
    from vllm.lora.request import LoRARequest

# Each of these loaders reads the files of the first of its patterns that matches any. The others
# take their weights from elsewhere, such as another process, whatever files lie in the folder.
_SAFETENSORS = "*.safetensors"
_MISTRAL = "consolidated*.safetensors"
_PATTERNS = {
    "auto": (_MISTRAL, _SAFETENSORS, "*.bin", "*.pt"),
    "hf": (_SAFETENSORS, "*.bin", "*.pt"),
    "mistral": (_MISTRAL,),
    "pt": ("*.pt",),
    "safetensors": (_SAFETENSORS,),
    "fastsafetensors": (_SAFETENSORS,),
    "instanttensor": (_SAFETENSORS,),
    "runai_streamer": (_SAFETENSORS,),
}
_TRAINER_FILES = "training_args.bin optimizer.bin optimizer.pt scheduler.pt scaler.pt".split()


def find_checkpoint(model: ModelConfig, load: LoadConfig) -> Checkpoint | None:
    """Return None if there is no telling what the loader reads."""
    if load.load_format not in _PATTERNS:
        return None
    name = str(model.model)
    if load.load_format == "runai_streamer":
        name = str(model.model_weights or name)
    try:
        if name.lower().startswith("s3://"):
            return Checkpoint.in_s3(name)
        folder = locate(name, model.revision, load.download_dir)
        return Checkpoint.of_files(_weight_files(folder, load.load_format))
    except UNREADABLE:
        return None


def checkpoint_digest(model: ModelConfig, load: LoadConfig) -> str | None:
    """Return None if the weights cannot be found or read, or if they change meanwhile."""
    checkpoint = find_checkpoint(model, load)
    return checkpoint.digest() if checkpoint else None


def adapter_files(lora: LoRARequest) -> adapters.StampedFiles:
    """Return nothing for an adapter that is not files on this host."""
    # A subclass of vLLM's request brings tensors of its own, whatever its path says.
    if type(lora).__name__ != "LoRARequest" or getattr(lora, "tensorizer_config_dict", None):
        return ()
    try:
        return adapters.files_in(locate(lora.lora_path))
    except UNREADABLE:
        return ()


def adapter_digest(lora: LoRARequest, *, trusts_stamps: bool = True) -> str | None:
    """Return the digest of an adapter's files as they are now, or None if they cannot be read."""
    files = adapter_files(lora)
    if not files:
        return None
    return adapters.digest_of(
        files, has_fused_experts=lora.is_3d_lora_weight, trusts_stamps=trusts_stamps
    )


def locate(name: str, revision: str | None = None, hub_cache: str | None = None) -> Path:
    """Return a path as it is, or the folder of a hub's model that vLLM has downloaded."""
    if (path := Path(name).expanduser()).exists():
        return path
    if os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        raise FileNotFoundError("vLLM takes this name from ModelScope")
    folder = snapshot_download(
        name, revision=revision, cache_dir=hub_cache, local_files_only=True, allow_patterns=[]
    )
    return Path(folder)


def _weight_files(folder: Path, load_format: str) -> list[Path]:
    """List only what vLLM loads, since a clone of a repository has more than a download of it."""
    index = folder / "model.safetensors.index.json"
    for pattern in _PATTERNS[load_format]:
        files = [x for x in sorted(folder.glob(pattern)) if x.name not in _TRAINER_FILES]
        if pattern == _SAFETENSORS and load_format != "runai_streamer" and index.exists():
            listed = set(json.loads(index.read_bytes())["weight_map"].values())
            files = [folder / name for name in sorted(listed) if (folder / name).exists()] or files
        if files:
            return files
    return []
