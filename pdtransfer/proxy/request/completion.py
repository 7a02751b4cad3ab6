"""A client's body: what routing needs to know of it, and what each engine is sent."""

from __future__ import annotations

import json
from hashlib import sha256
from typing import Any

from pdtransfer.errors import UsageError
from pdtransfer.proxy.http import apis, forms
from pdtransfer.proxy.http.json_fields import Fields, join, small, split
from pdtransfer.proxy.routing import prompts

# A client's own would aim a prefiller at any address, or read another request's KV.
PARAMS = "kv_transfer_params"

# vLLM also takes them from these objects, and from those objects' own.
_HOLDERS: dict[str, Any] = {"vllm_xargs": {}, "sampling_params": {"extra_args": {}}}
_MOST_HOLDER_BYTES = 1 << 20


class Body:
    """A JSON body without the client's kv_transfer_params."""

    def __init__(self, data: bytes) -> None:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            try:
                data = data.decode(encoding).encode()
            except UnicodeError:
                raise UsageError(f"the body is not valid {encoding}") from None
        self.fields = split(data)
        self._data = None if _strip(self.fields, _HOLDERS) else data

    def encode(self, params: dict[str, Any] | None = None) -> bytes:
        if params:
            return join(self.fields, **{PARAMS: params})
        return self._data or join(self.fields)


class Completion:
    """A body that asks an engine to generate."""

    def __init__(self, body: Body, api: apis.Api) -> None:
        self.body = body
        self.api = api
        fields = body.fields
        held = fields.get(api.sampling_field or "")
        self._sampling = split(bytes(held)) if held and held[:1] == b"{" else fields
        values = [fields[name] for name in api.prompt_fields if name in fields]
        main = fields.get(api.prompt_fields[-1], b"null")
        several = api in (apis.COMPLETIONS, apis.BATCH)
        each = prompts.items(main) if several else [memoryview(main)]
        self.prompts = len(each)
        scope = repr([small(fields, "model"), small(fields, "cache_salt")]).encode()
        self.tokens, self.blocks = prompts.outline(
            scope, [[x] for x in each] if several else [values]
        )
        previous = small(fields, "previous_response_id")
        self.previous_response = previous if isinstance(previous, str) else None
        self.is_background = small(fields, "background") is True
        self.needs_local_prefill = bool(
            not each
            or any(
                x[:1] not in (b'"', b"[") or len(x) <= 2 for x in each
            )  # for a decoder to refuse
            or small(self._sampling, "prompt_logprobs") is not None
            or (small(fields, "echo") and small(fields, "logprobs") is not None)
            or small(fields, "use_beam_search")
            or small(fields, "prompt_embeds")
            # Only the decoder has the earlier turns.
            or self.previous_response
            # These cut the prompt to suit the number of output tokens, which a prefiller lacks.
            or small(fields, "truncate_prompt_tokens") == -1
            or small(fields, "truncation") == "auto"
        )

    def for_prefiller(self, params: dict[str, Any]) -> bytes:
        api = self.api
        fields = self.body.fields
        changes: dict[str, Any] = {api.max_tokens_field: 1}
        if api.sampling_field:
            sampling = {} if self._sampling is fields else self._without_output(self._sampling)
            changes = {api.sampling_field: join(sampling, **changes)}
        if api is apis.MESSAGES and "thinking" in fields:
            # Or vLLM refuses a thinking budget that is above max_tokens.
            params = params | {"do_remote_decode": True}
        changes |= {**api.prefill_fields, "stream": False, PARAMS: params | self._numbering}
        return join(self._without_output(fields), **changes)

    def for_decoder(self, req_id: str) -> bytes:
        return self.body.encode({"do_remote_prefill": True, "pd_req_id": req_id} | self._numbering)

    def lmcache_tag(self, base_model: str | None) -> dict[str, str]:
        """Return the kv_transfer_params that keep this request's salt and adapter apart from
        others' in stock LMCache, whose keys have neither."""
        fields = self.body.fields
        if not small(fields, "cache_salt") and small(fields, "model") in (None, base_model):
            return {}
        scope = b"\0".join(fields.get(name, b"") for name in ("model", "cache_salt"))
        return {"lmcache.tag.tenant": sha256(scope).hexdigest()[:32]}

    @property
    def _numbering(self) -> dict[str, bool]:
        return {"pd_batch": True} if self.api is apis.BATCH else {}

    def _without_output(self, fields: Fields) -> Fields:
        return {name: x for name, x in fields.items() if name not in self.api.dropped_fields}


def read(path: str, data: bytes, content_type: str = "") -> tuple[Body | None, Completion | None]:
    """What a POST's body holds. With no Body it is passed on as it is."""
    if path in apis.UPLOADS:
        for value in forms.values_of("vllm_xargs", content_type, data):
            if _strip({"vllm_xargs": value.strip()}, _HOLDERS):
                raise UsageError(f"a form's vllm_xargs may not hold {PARAMS}")
        return None, None
    api = apis.GENERATING.get(path)
    if not (api or data):
        return None, None
    body = Body(data)
    if path == apis.INVOCATIONS and body.fields.keys() & {"messages", "prompt"}:
        api = apis.CHAT if "messages" in body.fields else apis.COMPLETIONS
    return body, Completion(body, api) if api else None


def _strip(fields: Fields, holders: dict[str, Any]) -> bool:
    """Returns whether there was anything to take out."""
    changed = fields.pop(PARAMS, None) is not None
    for name, inner_holders in holders.items():
        if (value := fields.get(name)) and value[:1] == b"{":
            if len(value) >= _MOST_HOLDER_BYTES:
                raise UsageError(f"{name} must be under {_MOST_HOLDER_BYTES} bytes")
            if _strip(inner := split(bytes(value)), inner_holders):
                fields[name] = join(inner)
                changed = True
    return changed
