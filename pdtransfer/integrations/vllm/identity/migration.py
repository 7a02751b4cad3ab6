"""Finds what releases before 0.3.0 stored in the cache, for an engine with pd_cache_migrate.

Those releases named chunks by samples of the weights, or by a name alone, so only the user can say
that they are this model's. A hit is loaded under its old name, and saved like any other KV.

The recipes here are those of the releases, and must never change: commit 0b8625e named a model
and sampled its files, and commit 42ef89d digested a fingerprint.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import try_to_load_from_cache
from xxhash import xxh3_128

from pdtransfer.cache.client.index import Hit
from pdtransfer.cache.format.shards import RAM_ONLY
from pdtransfer.engine.identity.digests import UNREADABLE, Stamp, tensors_in
from pdtransfer.engine.identity.names import LASTING
from pdtransfer.engine.orders import Greeting, StoredAs
from pdtransfer.integrations.vllm.identity.facts import draft_of
from pdtransfer.integrations.vllm.identity.naming import kv_format, source
from pdtransfer.integrations.vllm.identity.weights import adapter_files, locate
from pdtransfer.model.fingerprint import DRAFT
from pdtransfer.model.keys import KeyExtras

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, VllmConfig
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")

_FINGERPRINTED = "fingerprint="
_ROPE_BY_LENGTH = re.compile(r'"(longrope|su|dynamic)"')


def mention_earlier_chunks(stored: Mapping[str, int]) -> None:
    """`stored` has the number of chunks under each of the names in a cache."""
    count = sum(n for name, n in stored.items() if not name.startswith((LASTING, RAM_ONLY)))
    if count:
        log.warning(
            "the cache holds %d chunks from a release before 0.3.0, which are left alone and not "
            "used. If this model's weights, adapters and media ids have not changed since they "
            "were stored, set pd_cache_migrate: true to use them.",
            count,
        )


class Migration:
    """The scheduler's half: the earlier names of the weights that the engine started with."""

    def __init__(self, vllm: VllmConfig) -> None:
        self._sampled_files = _sampled_files(vllm)
        self._name: str | None = None
        self.names: list[str] = []
        self._names_at_start: list[str] = []

    def connect(self, name: str, ranks: Sequence[Greeting]) -> None:
        """`name` is the engine's own name in the cache, which changes when its weights do."""
        if self._name is None:
            self._name = name
            for facts in zip(*(rank.earlier_fingerprints for rank in ranks), strict=True):
                digest = sha256(json.dumps(sorted(set(facts))).encode()).hexdigest()[:32]
                self._names_at_start.append(_FINGERPRINTED + digest)
            self._names_at_start.append(f"{ranks[0].identity.name} weights={self._sampled_files}")
        self.names = self._names_at_start if name == self._name else []

    def places(self, request: Request, extras: KeyExtras | None) -> list[StoredAs]:
        """Return each name and key under which a request's chunks may have been stored."""
        return [StoredAs(name, _earlier_extras(name, request, extras)) for name in self.names]


def longest(lookups: Sequence[Future[Hit]]) -> Future[Hit]:
    """End with the longest of these hits, the first among equals, and release the others."""
    best: Future[Hit] = Future()
    last = threading.Semaphore(len(lookups) - 1)

    def ended(_: object) -> None:
        if last.acquire(blocking=False):
            return
        hits = [each.result() for each in lookups if not each.exception()]
        hits.sort(key=lambda hit: -hit.tokens)
        for hit in hits[1:]:
            hit.release()
        if hits:
            best.set_result(hits[0])
        else:
            best.set_exception(lookups[0].exception())

    for lookup in lookups:
        lookup.add_done_callback(ended)
    return best


def earlier_fingerprints(
    vllm: VllmConfig, model_id: str | None, traits: Mapping[str, object]
) -> list[str]:
    """Return one rank's fingerprint in 42ef89d. Its pd_model_id may have been set only now."""
    traits = {name: traits[name] for name in ("page order", "attention backend")}
    ids = [model_id, None] if model_id else [None]
    return [json.dumps(_fingerprint(vllm, each, traits), sort_keys=True) for each in ids]


def _earlier_extras(name: str, request: Request, extras: KeyExtras | None) -> KeyExtras | None:
    if extras is None:
        return None
    media = [
        (item.mm_position.offset, f"{item.mm_position.length}:{item.identifier}")
        for item in request.mm_features
    ]
    media += extras.media[len(media) :]  # The digest of a prompt's embeddings has not changed.
    lora = request.lora_request
    has_digest = lora is not None and name.startswith(_FINGERPRINTED)
    return KeyExtras(
        lora=repr((lora.lora_name, lora.lora_path)) if lora else None,
        salt=extras.salt,
        media=media,
        lora_digest=_adapter_digest(adapter_files(lora)) if has_digest else None,
    )


# ---- 0b8625e

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_FILE_SAMPLES = 256
_FILE_SAMPLE_BYTES = 4096


def _sampled_files(vllm: VllmConfig) -> str:
    facts = [_model_summary(vllm.model_config), vllm.load_config.load_format == "dummy"]
    if draft := vllm.speculative_config and vllm.speculative_config.draft_model_config:
        facts.append(_model_summary(draft))
    return sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _model_summary(model: ModelConfig) -> object:
    text = model.hf_config.to_json_string(use_diff=False)
    config = json.loads(text)
    for key in ("_name_or_path", "_commit_hash", "transformers_version"):
        config.pop(key, None)
    samples = [_file_sample(file) for file in _all_files(model)]
    return [
        config,
        model.dtype,
        model.max_model_len if _ROPE_BY_LENGTH.search(text) else None,
        model.multimodal_config and model.multimodal_config.mm_processor_kwargs,
        samples or getattr(model.hf_config, "_commit_hash", None),
    ]


def _all_files(model: ModelConfig) -> list[Path]:
    name = str(model.model_weights or model.model)
    path = Path(name)
    if not path.exists():
        try:
            found = try_to_load_from_cache(name, "config.json", revision=model.revision)
        except ValueError:  # The name is a URL.
            return []
        if not isinstance(found, str):
            return []
        path = Path(found).parent
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in files if file.suffix in _SUFFIXES and file.is_file()]


def _file_sample(file: Path) -> str:
    size = file.stat().st_size
    digest = sha256(str(size).encode())
    with file.open("rb", buffering=0) as data:
        for offset in range(0, size, max(size // _FILE_SAMPLES, _FILE_SAMPLE_BYTES)):
            data.seek(offset)
            digest.update(data.read(_FILE_SAMPLE_BYTES))
    return digest.hexdigest()


# ---- 42ef89d

_MODEL = "quantization quantization_config disable_sliding_window model_class_overrides"
_CACHE = "kv_cache_dtype_skip_layers"
_ATTENTION = "use_non_causal indexer_kv_dtype"
_MEDIA = """mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method
    mm_encoder_attn_dtype"""
_LORA = "target_modules enable_tower_connector_lora enable_mixed_moe_lora_format"
_NOT_COMPUTED = re.compile(
    r"_.*|name_or_path|transformers_version|auto_map|(torch_)?dtype|use_cache|initializer_range"
    r"|id2label|label2id|.*dropout.*|(bos|eos|pad)_token_id|return_dict|output_\w+"
    r"|transformers\.js_config"
)
_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.tensors")
_TRAINER_FILES = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
_BUDGET_BYTES = 512 << 20
_MOST_SAMPLES = 64
_LEAST_SAMPLE_BYTES = 16 << 10


def _fingerprint(
    vllm: VllmConfig, model_id: str | None, traits: Mapping[str, object]
) -> dict[str, str]:
    model = vllm.model_config
    vouched = model_id and f"pd_model_id {model_id}"
    facts: dict[str, object] = dict(_model_facts(model))
    facts["weights"] = vouched or _read(model, vllm.load_config) or _unread(model)
    facts["kv_cache_dtype"] = kv_format(vllm.cache_config.cache_dtype)
    facts |= _changed(vllm.cache_config, _CACHE)
    facts |= _changed(vllm.attention_config, _ATTENTION)
    facts |= _changed(model.multimodal_config, _MEDIA)
    if lora := vllm.lora_config:
        facts |= {f"lora.{name}": value for name, value in _changed(lora, _LORA).items()}
        facts["lora.dtype"] = lora.lora_dtype if lora.lora_dtype != model.dtype else None
    facts |= traits
    if draft := draft_of(vllm):
        speculation = vllm.speculative_config
        load = speculation.draft_load_config or vllm.load_config
        own = dict(_model_facts(draft))
        own["weights"] = _read(draft, load) or vouched or _unread(draft)
        own["method"] = speculation.method
        own["kv_format"] = kv_format(speculation.kv_cache_dtype)
        facts |= {DRAFT + name: value for name, value in own.items()}
    return {
        _shown(name): _shown(value)
        for name, value in facts.items()
        if value is not None and value is not False and value not in ([], {})
    }


def _model_facts(model: ModelConfig) -> Iterator[tuple[str, object]]:
    yield "dtype", model.dtype
    yield from _changed(model, _MODEL).items()
    if model.using_transformers_backend():
        yield "model_impl", "transformers"
        yield "code_revision", model.code_revision
    text = model.hf_config.to_json_string(use_diff=False)
    yield from _flattened("config", json.loads(text))
    if _ROPE_BY_LENGTH.search(text):
        yield "max_model_len", model.max_model_len


def _flattened(prefix: str, config: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if _NOT_COMPUTED.fullmatch(key):
            continue
        if isinstance(value, dict) and "model_type" in value:
            yield from _flattened(f"{prefix}.{key}", value)
        else:
            yield f"{prefix}.{key}", value


def _changed(config: Any, names: str) -> dict[str, object]:
    values = {name: getattr(config, name) for name in names.split()} if config else {}
    return {name: x for name, x in values.items() if x != getattr(type(config), name, None)}


def _shown(value: object) -> str:
    is_plain = isinstance(value, str) and value.isprintable()
    text = str(value) if is_plain else json.dumps(value, sort_keys=True, default=_plain).strip('"')
    if len(text) <= 120:
        return text
    return f"{text[:60]}... ({sha256(text.encode()).hexdigest()[:32]})"


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return sorted(value) if isinstance(value, (set, frozenset)) else str(value)


def _unread(model: ModelConfig) -> str:
    commit = getattr(model.hf_config, "_commit_hash", None) or model.revision
    return f"unread {source(model)}" + (f"@{commit}" if commit else "")


def _read(model: ModelConfig, load: LoadConfig) -> str | None:
    if load.load_format == "dummy":
        return "dummy"
    try:
        path = locate(str(model.model_weights or model.model), model.revision, load.download_dir)
        files = _weight_files(path, load.load_format)
        return _sampled_tensors(files) if files else None
    except UNREADABLE:
        return None


@functools.lru_cache(maxsize=4096)
def _adapter_digest(stamped: tuple[tuple[Path, Stamp], ...]) -> str | None:
    files = [file for file, _ in stamped]
    try:
        settings = {}
        for file in files:
            if file.name == "adapter_config.json":
                settings = json.loads(file.read_bytes())
        weights = _sampled_tensors([file for file in files if file.suffix != ".json"])
    except UNREADABLE:
        return None
    for key in ("base_model_name_or_path", "revision", "peft_version"):
        settings.pop(key, None)
    if isinstance(settings.get("target_modules"), list):
        settings["target_modules"].sort()
    return xxh3_128(json.dumps([weights, settings], sort_keys=True).encode()).hexdigest()


def _weight_files(path: Path, load_format: str) -> list[Path]:
    if path.is_file():
        return [path]
    mistral = sorted(path.glob("consolidated*.safetensors"))
    if mistral and load_format in ("auto", "mistral"):
        return mistral
    index = path / "model.safetensors.index.json"
    patterns = ("*.pt",) if load_format == "pt" else _PATTERNS
    for pattern in patterns:
        files = [x for x in sorted(path.glob(pattern)) if not x.name.startswith(_TRAINER_FILES)]
        if pattern == "*.safetensors" and index.exists():
            listed = set(json.loads(index.read_bytes())["weight_map"].values())
            files = [path / name for name in sorted(listed) if (path / name).exists()] or files
        if files:
            return files
    return []


def _sampled_tensors(files: Sequence[Path]) -> str:
    by_file = {file: tensors_in(file) for file in files}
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


def _samples(nbytes: int, share: int) -> Iterator[tuple[int, int]]:
    count = min(max(min(nbytes, share) // _LEAST_SAMPLE_BYTES, 1), _MOST_SAMPLES)
    for index in range(count):
        start = nbytes * index // count
        end = nbytes * (index + 1) // count
        yield start, end - start if nbytes <= share else share // count
