"""The files behind a model or a LoRA adapter, and their digest.

A digest follows the tensors, however they are dealt to files and wherever those lie.
"""

from __future__ import annotations

import functools
import json
import logging
import os
from collections.abc import Iterable
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from huggingface_hub import snapshot_download

from pdtransfer.integrations.vllm.identity.digests import (
    Stamp,
    read_digests,
    remembered_digests,
    tensors_in,
)

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig
    from vllm.lora.request import LoRARequest

log = logging.getLogger("pdtransfer.vllm")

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
_STORE_TIMEOUT_S = 5
UNREADABLE = (OSError, RuntimeError, ValueError, KeyError, TypeError, AttributeError)


class Checkpoint(NamedTuple):
    """A model's weights as they lay at one moment. Two are equal only if nothing has changed."""

    files: dict[Path, Stamp]
    objects: list[str]  # In S3, each has its name, checksum, size and time.

    @classmethod
    def find(cls, model: ModelConfig, load: LoadConfig) -> Checkpoint | None:
        """Return None if there is no telling what the loader reads."""
        if load.load_format not in _PATTERNS:
            return None
        name = str(model.model)
        if load.load_format == "runai_streamer":
            name = str(model.model_weights or name)
        try:
            if name.lower().startswith("s3://"):
                objects = _objects_in(name)
                return cls(files={}, objects=objects) if objects else None
            files = _weight_files(locate(name, model.revision, load.download_dir), load.load_format)
            return cls(files={x: Stamp.of(x) for x in files}, objects=[]) if files else None
        except UNREADABLE:
            return None

    def tensor_names(self) -> set[str]:
        return {tensor.name for file in self.files for tensor in tensors_in(file)}


def checkpoint_digest(model: ModelConfig, load: LoadConfig) -> str | None:
    """Return None if the weights cannot be read, or if they change meanwhile."""
    checkpoint = Checkpoint.find(model, load)
    if checkpoint is None:
        return None
    if checkpoint.objects:
        return _joined(sha256(each.encode()).digest() for each in checkpoint.objects)
    try:
        digest = _joined(each for file in checkpoint.files for each in remembered_digests(file))
        is_unchanged = all(Stamp.of(file) == stamp for file, stamp in checkpoint.files.items())
    except UNREADABLE:
        return None
    return digest if is_unchanged else None


def adapter_files(lora: LoRARequest) -> tuple[tuple[Path, Stamp], ...]:
    """Return nothing for an adapter that is not files on this host."""
    # A subclass of vLLM's request brings tensors of its own, whatever its path says.
    if type(lora).__name__ != "LoRARequest" or getattr(lora, "tensorizer_config_dict", None):
        return ()
    try:
        files = sorted(x for x in locate(lora.lora_path).glob("adapter_*") if x.is_file())
        return tuple((file, Stamp.of(file)) for file in files)
    except UNREADABLE:
        return ()


def adapter_digest(lora: LoRARequest, *, trusts_stamps: bool = True) -> str | None:
    """Return the digest of an adapter's files as they are now, or None if they cannot be read."""
    files = adapter_files(lora)
    is_settled = all(stamp.is_settled for _, stamp in files)
    read = _remembered_adapter if trusts_stamps and is_settled else _read_adapter
    try:
        return read(files, lora.is_3d_lora_weight) if files else None
    except UNREADABLE:
        return None


def _read_adapter(files: tuple[tuple[Path, Stamp], ...], has_fused_experts: bool) -> str:
    settings = {}
    digests = []
    for file, _ in files:
        if file.name == "adapter_config.json":
            settings = json.loads(file.read_bytes())
        elif file.suffix != ".json":
            digests += read_digests(file)
    if not digests or any(Stamp.of(file) != stamp for file, stamp in files):
        raise OSError("the adapter's weights are missing, or are being written")
    for key in ("base_model_name_or_path", "revision", "peft_version"):
        settings.pop(key, None)
    if isinstance(settings.get("target_modules"), list):  # PEFT writes a set, in any order.
        settings["target_modules"].sort()
    text = json.dumps([settings, has_fused_experts], sort_keys=True)
    return _joined([*digests, sha256(text.encode()).digest()])


_remembered_adapter = functools.lru_cache(maxsize=4096)(_read_adapter)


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


def _objects_in(url: str) -> list[str]:
    """List a checkpoint in S3. vLLM's loader for it brings boto3, and reads the same settings."""
    bucket, _, prefix = url[len("s3://") :].partition("/")
    prefix = f"{prefix.strip('/')}/".lstrip("/")
    try:
        config = import_module("botocore.config").Config(
            connect_timeout=_STORE_TIMEOUT_S,
            read_timeout=_STORE_TIMEOUT_S,
            retries={"total_max_attempts": 3},
        )
        client = import_module("boto3").client("s3", config=config)
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [
            f"{x['Key'].removeprefix(prefix)} {x['ETag']} {x['Size']} {x['LastModified']}"
            for page in pages
            for x in page.get("Contents", ())
            if x["Key"].endswith(".safetensors")
        ]
    except Exception as error:  # boto3's errors have no other base in common.
        log.info("the checksums of %s cannot be listed: %s", url, error)
        return []


def _joined(digests: Iterable[bytes]) -> str:
    return sha256(b"".join(sorted(digests))).hexdigest()[:32]
