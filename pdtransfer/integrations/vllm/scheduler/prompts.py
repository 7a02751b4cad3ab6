"""What of a request is transferred, and all that decides its KV."""

from __future__ import annotations

from hashlib import sha256
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch

from pdtransfer.integrations.vllm.compat import token_ids
from pdtransfer.integrations.vllm.identity.weights import adapter_digest
from pdtransfer.integrations.vllm.orders import RequestPrompt
from pdtransfer.model.keys import KeyExtras

if TYPE_CHECKING:
    from vllm.v1.request import Request

# Of each prompt's embeddings as they came, before a prefiller dropped the last one.
_DIGESTS: WeakKeyDictionary[Request, str] = WeakKeyDictionary()


def transferred_tokens(request: Request, has_state: bool) -> int:
    """All but the last, which the decoder must compute to get its logits.

    Were the last one claimed too, vLLM would place a sliding window one token late, and now and
    then leave out a block that this very token attends to.

    A recurrent state cannot be taken back by a token, so there the prefiller must stop short.
    Where it cannot, since the last token is a part of an image or a clip, nothing is transferred.
    """
    count = request.num_prompt_tokens
    ends = (item.mm_position.offset + item.mm_position.length for item in request.mm_features)
    return 0 if has_state and count in ends else max(count - 1, 0)


def prompt_of(request: Request, end: int) -> RequestPrompt:
    adapter = request.lora_request.lora_int_id if request.lora_request else 0
    return RequestPrompt(token_ids(request, end), extras_of(request), adapter)


def extras_of(request: Request) -> KeyExtras | None:
    media = [
        (item.mm_position.offset, f"{item.mm_position.length}:{item.identifier}")
        for item in request.mm_features
    ]
    if request.prompt_embeds is not None:
        if request not in _DIGESTS:
            _DIGESTS[request] = _embeddings_digest(request)
        media.append((0, _DIGESTS[request]))
    lora = request.lora_request
    if not (media or lora or request.cache_salt):
        return None
    # The name serves where the files cannot be read, or the other engine has no fingerprint.
    name = repr((lora.lora_name, lora.lora_path)) if lora else None
    digest = adapter_digest(lora) if lora else None
    return KeyExtras(name, request.cache_salt or None, tuple(media), digest)


def _embeddings_digest(request: Request) -> str:
    embeds = request.prompt_embeds.detach().cpu().contiguous()
    digest = sha256(f"{embeds.dtype}{tuple(embeds.shape)}".encode())
    digest.update(bytes(request.prompt_is_token_ids or ()))
    digest.update(embeds.view(torch.uint8).numpy())
    return digest.hexdigest()
