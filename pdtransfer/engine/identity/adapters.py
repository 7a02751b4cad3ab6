"""The digest of a LoRA adapter, from its files as PEFT writes them."""

from __future__ import annotations

import functools
import json
from hashlib import sha256
from pathlib import Path

from pdtransfer.engine.identity.digests import UNREADABLE, Stamp, joined, read_digests

StampedFiles = tuple[tuple[Path, Stamp], ...]

# These settings say where an adapter came from, and change nothing that it computes.
_PROVENANCE = ("base_model_name_or_path", "revision", "peft_version")


def files_in(folder: Path) -> StampedFiles:
    files = sorted(file for file in folder.glob("adapter_*") if file.is_file())
    return tuple((file, Stamp.of(file)) for file in files)


def digest_of(files: StampedFiles, *, has_fused_experts: bool, trusts_stamps: bool) -> str | None:
    """Return the digest of an adapter's files, or None if they cannot be read."""
    try:
        if trusts_stamps and all(stamp.is_settled for _, stamp in files):
            return _remembered(files, has_fused_experts)
        return _read(files, has_fused_experts)
    except UNREADABLE:
        return None


def _read(files: StampedFiles, has_fused_experts: bool) -> str:
    settings = {}
    digests = []
    for file, _ in files:
        if file.name == "adapter_config.json":
            settings = json.loads(file.read_bytes())
        elif file.suffix != ".json":
            digests += read_digests(file)
    if not digests or any(Stamp.of(file) != stamp for file, stamp in files):
        raise OSError("the adapter's weights are missing, or are being written")
    for key in _PROVENANCE:
        settings.pop(key, None)
    if isinstance(settings.get("target_modules"), list):  # PEFT writes a set, in any order.
        settings["target_modules"].sort()
    text = json.dumps([settings, has_fused_experts], sort_keys=True)
    return joined([*digests, sha256(text.encode()).digest()])


_remembered = functools.lru_cache(maxsize=4096)(_read)
