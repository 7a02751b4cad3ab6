"""A request to generate: what routing needs to know of it, and what a prefiller is sent."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from pdtransfer import contract
from pdtransfer.proxy.http import apis
from pdtransfer.proxy.http.bodies import Body, read_body
from pdtransfer.proxy.http.json_fields import Fields, Pieces, join, setting, split
from pdtransfer.proxy.routing import prompts

_MOST_SAMPLES = 16_384  # vLLM refuses a request for more.
_MEDIA_PART = re.compile(
    rb'"(?:type"\s*:\s*"(?:input_)?(?:image|audio|video|file|document|prompt_embeds)'
    rb'|(?:image|audio|video)_(?:url|embeds|pil)"|input_audio")'
)


class Completion:
    """A body that asks an engine to generate."""

    def __init__(self, body: Body, api: apis.Api) -> None:
        self.body = body
        self.api = api
        fields = body.fields
        self._nested_sampling = _object_at(fields, api.sampling_field)

        # The last prompt field holds the prompt proper. Tools and the like come before it.
        prompt_field = fields.get(api.prompt_fields[-1], b"null")
        if api.takes_several_prompts:
            each_prompt = prompts.split_prompts(prompt_field)
            rendered: list[list[bytes | memoryview]] = [[prompt] for prompt in each_prompt]
        else:
            each_prompt = [memoryview(prompt_field)]
            rendered = [[fields[name] for name in api.prompt_fields if name in fields]]
        scope = repr([setting(fields, "model"), setting(fields, "cache_salt")]).encode()
        self.outline = prompts.outline(scope, rendered)
        # Nothing says how many tokens an image or a clip takes.
        self.has_media = "features" in fields or (
            api is not apis.COMPLETIONS and bool(_MEDIA_PART.search(prompt_field))
        )
        # A chat that goes on from another decoder has these in place of its messages.
        self._token_ids: Sequence[int] | None = None
        self.prompts = len(each_prompt)
        samples = setting(self._nested_sampling or fields, "n")
        self.samples = samples if type(samples) is int and 0 < samples <= _MOST_SAMPLES else 1
        self.is_stream = setting(fields, "stream") is True

        previous = setting(fields, "previous_response_id")
        self.previous_response = previous if isinstance(previous, str) else None
        self.is_background = setting(fields, "background") is True
        # A prompt that makes no sense is for a decoder to refuse.
        has_prompts = bool(each_prompt) and all(map(_could_be_a_prompt, each_prompt))
        self.needs_local_prefill = not has_prompts or self._decoder_must_compute()

    def going_on(self, token_ids: Sequence[int], changes: dict[str, Any]) -> Completion:
        """Return this request, with other settings and with these tokens as its prompt."""
        sequel = copy.copy(self)
        sequel.outline = replace(self.outline, tokens=len(token_ids))
        if self.api is apis.CHAT:
            sequel._token_ids = token_ids
        else:
            changes = changes | {"prompt": token_ids}
        sequel.body = self.body.changed(changes)
        return sequel

    def for_decoder(
        self, params: contract.RequestParams | None, *, with_token_ids: bool
    ) -> bytes | Pieces:
        changes: dict[str, Any] = {"return_token_ids": True} if with_token_ids else {}
        if params or self._token_ids:
            changes[contract.FIELD] = self._with_prompt(params or contract.RequestParams())
        return self.body.encode_as(self.body.fields, **changes) if changes else self.body.encode()

    def for_prefiller(self, params: contract.RequestParams) -> bytes | Pieces:
        """Return the client's body, cut to one token that is not streamed."""
        api = self.api
        fields = self.body.fields
        changes: dict[str, Any] = {api.max_tokens_field: 1}
        dropped = api.dropped_fields
        if params.pd_hand_over:
            dropped -= apis.FIRST_TOKEN_FIELDS
            if setting(self._nested_sampling or fields, "min_tokens"):
                changes["min_tokens"] = 1
        if api.sampling_field:
            sampling = _without(self._nested_sampling or {}, dropped)
            changes = {api.sampling_field: join(sampling, **changes)}
        changes.update(api.prefill_fields)
        changes["stream"] = False
        if api is apis.MESSAGES and "thinking" in fields:
            # Without this flag vLLM refuses a thinking budget that is above max_tokens.
            params = structs.replace(params, do_remote_decode=True)
        changes[contract.FIELD] = self._with_prompt(params)
        return self.body.encode_as(_without(fields, dropped), **changes)

    def _with_prompt(self, params: contract.RequestParams) -> contract.RequestParams:
        return structs.replace(params, prompt_token_ids=self._token_ids)

    def _decoder_must_compute(self) -> bool:
        """Tell whether a decoder would compute the prompt even if it were sent the KV."""
        fields = self.body.fields
        sampling = fields if self._nested_sampling is None else self._nested_sampling
        return bool(
            setting(sampling, "prompt_logprobs") is not None
            or (setting(fields, "echo") and setting(fields, "logprobs") is not None)
            or setting(fields, "use_beam_search")
            or setting(fields, "prompt_embeds")
            # Only the decoder has the earlier turns.
            or self.previous_response
            # These cut the prompt to suit the number of output tokens, which a prefiller lacks.
            or setting(fields, "truncate_prompt_tokens") == -1
            or setting(fields, "truncation") == "auto"
        )


def read(path: str, data: bytes, content_type: str = "") -> tuple[Body | None, Completion | None]:
    """Parse a POST's body. Only JSON gives a Body, and only a request to generate a Completion."""
    body = read_body(path, data, content_type)
    if body is None:
        return None, None
    api = apis.generating_api(path, body.fields)
    if api is None:
        return body, None
    return body, Completion(body, api)


def _without(fields: Fields, dropped: frozenset[str]) -> Fields:
    return {name: value for name, value in fields.items() if name not in dropped}


def _object_at(fields: Fields, name: str | None) -> Fields | None:
    """Split the field of this name. Return None if there is none, or if it is no object."""
    value = fields.get(name) if name else None
    if value is None or value[:1] != b"{":
        return None
    return split(bytes(value))


def _could_be_a_prompt(value: memoryview) -> bool:
    """Tell whether JSON is a text or a list, with something in it."""
    return value[:1] in (b'"', b"[") and len(value) > len(b"[]")
