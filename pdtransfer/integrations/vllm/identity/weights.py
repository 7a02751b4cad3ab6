"""Digests of checkpoints and LoRA adapters. They follow the tensors, wherever those lie."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from huggingface_hub import snapshot_download
from xxhash import xxh3_128

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig
    from vllm.lora.request import LoRARequest

# Every rank reads this much at most. A larger checkpoint is sampled, tensor by tensor.
_BUDGET_BYTES = 512 << 20
_MOST_SAMPLES = 64  # of one tensor
_LEAST_SAMPLE_BYTES = 16 << 10
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit

# vLLM loads the files of the first pattern that matches any.
_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.tensors")
_TRAINER_FILES = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
_UNREADABLE = (OSError, RuntimeError, ValueError, KeyError, TypeError, AttributeError)


class _Tensor(NamedTuple):
    label: str  # its name, dtype and shape
    offset: int
    nbytes: int


def checkpoint_digest(model: ModelConfig, load: LoadConfig) -> str | None:
    """None if the weights are not files on this host, as when they stream from an object store."""
    try:
        name = str(model.model_weights or model.model)
        files = _weight_files(_locate(name, model.revision, load.download_dir), load.load_format)
        return _digest(files) if files else None
    except _UNREADABLE:
        return None


def adapter_digest(lora: LoRARequest) -> str | None:
    """Of the adapter's files as they are now. They are read again only once they have changed."""
    try:
        files = sorted(x for x in _locate(lora.lora_path).glob("adapter_*") if x.is_file())
        stats = [file.stat() for file in files]
        stamps = tuple((x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in stats)
        return _adapter_digest(tuple(files), stamps) if files else None
    except _UNREADABLE:
        return None


@functools.lru_cache(maxsize=4096)
def _adapter_digest(files: tuple[Path, ...], stamps: object) -> str:
    settings = {}
    for file in files:
        if file.name == "adapter_config.json":
            settings = json.loads(file.read_bytes())
    for key in ("base_model_name_or_path", "revision", "peft_version"):
        settings.pop(key, None)
    if isinstance(settings.get("target_modules"), list):  # PEFT writes a set, in any order
        settings["target_modules"].sort()
    weights = _digest([file for file in files if file.suffix != ".json"])
    return xxh3_128(json.dumps([weights, settings], sort_keys=True).encode()).hexdigest()


def _locate(name: str, revision: str | None = None, hub_cache: str | None = None) -> Path:
    """A path, or the folder of a hub's model that vLLM has downloaded."""
    if (path := Path(name).expanduser()).exists():
        return path
    folder = snapshot_download(
        name, revision=revision, cache_dir=hub_cache, local_files_only=True, allow_patterns=[]
    )
    return Path(folder)


def _weight_files(path: Path, load_format: str) -> list[Path]:
    """Only those that vLLM loads: a clone of a repository has more than a download of it."""
    if path.is_file():
        return [path]
    mistral = sorted(path.glob("consolidated*.safetensors"))
    if mistral and load_format in ("auto", "mistral"):
        return mistral
    for pattern in ("*.pt",) if load_format == "pt" else _PATTERNS:
        files = [x for x in sorted(path.glob(pattern)) if not x.name.startswith(_TRAINER_FILES)]
        index = path / "model.safetensors.index.json"
        if pattern == "*.safetensors" and index.exists():
            listed = set(json.loads(index.read_bytes())["weight_map"].values())
            files = [path / name for name in sorted(listed) if (path / name).exists()] or files
        if files:
            return files
    return []


def _digest(files: Sequence[Path]) -> str:
    """The same however the tensors are dealt to files. Small ones are always read whole."""
    by_file = {file: _tensors(file) for file in files}
    sizes = [tensor.nbytes for tensors in by_file.values() for tensor in tensors]
    share = _BUDGET_BYTES if sum(sizes) <= _BUDGET_BYTES else _BUDGET_BYTES // len(sizes)
    digests = []
    for file, tensors in by_file.items():
        with file.open("rb") as data:
            for tensor in tensors:
                digest = xxh3_128(f"{tensor.label} {tensor.nbytes}".encode())
                for offset, nbytes in _samples(tensor.nbytes, share):
                    digest.update(os.pread(data.fileno(), nbytes, tensor.offset + offset))
                digests.append(digest.digest())
    return xxh3_128(b"".join(sorted(digests))).hexdigest()


def _tensors(file: Path) -> list[_Tensor]:
    """A file in any other format than safetensors counts as one tensor."""
    whole = [_Tensor("", 0, file.stat().st_size)]
    if file.suffix != ".safetensors":
        return whole
    with file.open("rb") as data:
        size = int.from_bytes(data.read(8), "little")
        if size > _MAX_HEADER_BYTES:
            return whole
        header = json.loads(data.read(size))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        label = f"{name} {entry['dtype']} {entry['shape']}"
        tensors.append(_Tensor(label, 8 + size + start, end - start))
    return sorted(tensors, key=lambda tensor: tensor.offset)


def _samples(nbytes: int, share: int) -> Iterator[tuple[int, int]]:
    """Evenly spaced (offset, bytes) ranges that add up to `share`, or cover all of a tensor."""
    count = min(max(min(nbytes, share) // _LEAST_SAMPLE_BYTES, 1), _MOST_SAMPLES)
    for index in range(count):
        start, end = nbytes * index // count, nbytes * (index + 1) // count
        yield start, end - start if nbytes <= share else share // count
