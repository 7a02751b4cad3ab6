"""What of a request is transferred, and all that decides its KV."""

from __future__ import annotations

from hashlib import sha256
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch

from pdtransfer.engine.orders import RequestPrompt
from pdtransfer.errors import UsageError
from pdtransfer.integrations.vllm.compat import token_ids
from pdtransfer.integrations.vllm.identity.media import take_media
from pdtransfer.integrations.vllm.identity.weights import adapter_digest
from pdtransfer.model.keys import KeyExtras

if TYPE_CHECKING:
    from vllm.v1.request import Request

# Only the requests that could be identified are here.
_EXTRAS: WeakKeyDictionary[Request, KeyExtras | None] = WeakKeyDictionary()


def identify(request: Request) -> str | None:
    """Note all that decides a new request's KV besides its tokens, or return what is unknown."""
    media = take_media(request)
    if media is None:
        return "its media is not known by its content, as when it has a uuid"
    if request.resumable:
        return "its input is streamed, and later parts rewrite it"
    lora = request.lora_request
    lora_digest = adapter_digest(lora) if lora else None
    if lora and lora_digest is None:
        return f"the files of the adapter {lora.lora_name!r} cannot be read here"
    if request.prompt_embeds is not None:
        media.append((0, _embeddings_digest(request)))
    try:
        extras = KeyExtras(salt=request.cache_salt or None, media=media, lora_digest=lora_digest)
    except UsageError as error:
        return str(error)
    _EXTRAS[request] = None if extras == KeyExtras() else extras
    return None


def is_identified(request: Request) -> bool:
    """A request that is not identified is computed, and nothing of it is sent or stored."""
    return request in _EXTRAS


def extras_of(request: Request) -> KeyExtras | None:
    return _EXTRAS.get(request)


def transferred_tokens(request: Request, has_state: bool) -> int:
    """Count all tokens but the last, which the decoder must compute to get its logits.

    Were the last one claimed too, vLLM would place a sliding window one token late, and now and
    then leave out a block that this very token attends to.

    A recurrent state cannot be taken back by a token, so there the prefiller must stop short.
    Where it cannot, since the last token is a part of an image or a clip, nothing is transferred.
    """
    if not is_identified(request):
        return 0
    count = request.num_prompt_tokens
    ends = (item.mm_position.offset + item.mm_position.length for item in request.mm_features)
    return 0 if has_state and count in ends else max(count - 1, 0)


def prompt_of(request: Request, end: int) -> RequestPrompt:
    adapter = request.lora_request.lora_int_id if request.lora_request else 0
    return RequestPrompt(token_ids(request, end), extras_of(request), adapter)


def _embeddings_digest(request: Request) -> str:
    embeds = request.prompt_embeds.detach().cpu().contiguous()
    digest = sha256(f"{embeds.dtype}{tuple(embeds.shape)}".encode())
    digest.update(bytes(request.prompt_is_token_ids or ()))
    digest.update(embeds.view(torch.uint8).numpy())
    return digest.hexdigest()
