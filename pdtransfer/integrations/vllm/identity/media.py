"""Whether a request's images and clips are known by their content.

The scheduler sees only a name for each, which may be a hash, a client's uuid or a counter. The API
process knows which, and says so in a trace header that no client can set. Media that comes without
it, as through a front end that runs no plugin, is not identified.
"""

from __future__ import annotations

import functools
import os
import uuid
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from pdtransfer.engine.identity.digests import UNREADABLE
from pdtransfer.integrations.vllm.identity.weights import locate

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.request import Request

_HEADER = "pdtransfer-media"
_IS_HASHED = "pdtransfer_media_is_hashed"  # It is a key of the prompt that the renderer returns.
_EXIF_IMAGE_ID = 0x800D


def note_hashed(prompt: dict[str, Any], media: Mapping[str, Any], uuids: Mapping[str, Any]) -> None:
    """Note in a rendered prompt whether vLLM has made each of its media's names from content."""
    has_uuid = any(each is not None for each in _items(uuids))
    prompt[_IS_HASHED] = not has_uuid and not any(map(_has_own_id, _items(media)))


def pass_on(request: EngineCoreRequest, prompt: Mapping[str, Any], model: ModelConfig) -> None:
    """Pass that note to the scheduler, as a digest of how this process prepares media."""
    if not request.mm_features:
        return
    headers = dict(request.trace_headers or {})
    headers.pop(_HEADER, None)
    processor = _processor_digest(str(model.model), model.revision, model.trust_remote_code)
    if prompt.get(_IS_HASHED) and processor:
        headers[_HEADER] = processor
    request.trace_headers = headers or None


def take_media(request: Request) -> list[tuple[int, str]] | None:
    """Return each item's first token and hash, or None if they are not known by their content."""
    if not request.mm_features:
        return []
    headers = dict(request.trace_headers or {})
    processor = headers.pop(_HEADER, None)
    request.trace_headers = headers or None  # vLLM would repeat ours with each token.
    if processor is None:
        return None
    return [
        (item.mm_position.offset, f"{item.mm_position.length}:{processor}:{item.mm_hash}")
        for item in request.mm_features
    ]


def _items(by_modality: Mapping[str, Any]) -> Iterator[Any]:
    for items in by_modality.values():
        yield from items if isinstance(items, (list, tuple)) else [items]


def _has_own_id(item: Any) -> bool:
    """vLLM hashes an image's EXIF id in place of its pixels, where a program has set a UUID."""
    exif = getattr(getattr(item, "media", item), "_exif", None)
    return exif is not None and isinstance(exif.get(_EXIF_IMAGE_ID), uuid.UUID)


@functools.cache
def _processor_digest(model: str, revision: str | None, runs_its_code: bool) -> str | None:
    """vLLM's hash is of the media as it came, and these files say what the model then sees."""
    digest = sha256(os.environ.get("VLLM_VIDEO_LOADER_BACKEND", "").encode())
    try:
        folder = locate(model, revision)
        files = list(folder.glob("*processor_config.json"))
        if runs_its_code:
            files += folder.glob("*.py")
        for file in sorted(files):
            digest.update(sha256(file.read_bytes()).digest())
    except UNREADABLE:
        return None
    return digest.hexdigest()[:16]
