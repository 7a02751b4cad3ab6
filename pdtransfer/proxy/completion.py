"""A client's request: what routing needs to know of it, and what each engine is sent."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from pdtransfer.errors import UsageError

_BYTES_PER_TOKEN = 4
_BLOCK_TOKENS = 128
_BLOCK_BYTES = _BLOCK_TOKENS * _BYTES_PER_TOKEN
_MAX_BLOCKS = 8192  # A million tokens. This bounds the time that one request holds the loop.

# These shape only the output, which the prefiller does not produce.
_OUTPUT_KEYS = frozenset(
    {
        "best_of",
        "echo",
        "logprobs",
        "max_completion_tokens",
        "min_completion_tokens",
        "min_tokens",
        "n",
        "stream_options",
        "top_logprobs",
    }
)


def _encode_loosely(value: Any) -> bytes:
    return json.dumps(value).encode()


class Completion:
    def __init__(self, body: bytes, chat: bool) -> None:
        self._encode: Callable[[Any], bytes] = msgspec.json.encode
        try:
            try:
                fields = msgspec.json.decode(body)
            except (msgspec.DecodeError, UnicodeError):
                # Engines use Python's parser, which also takes NaN and lone surrogates.
                fields, self._encode = json.loads(body), _encode_loosely
        except (ValueError, RecursionError) as error:
            raise UsageError(f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise UsageError("the body must be a JSON object")
        # These would let a client aim a prefiller at any address, or read another's KV.
        fields.pop("kv_transfer_params", None)
        if isinstance(fields.get("vllm_xargs"), dict):
            fields["vllm_xargs"].pop("kv_transfer_params", None)
        self._fields: dict[str, Any] = fields

        prompts = [self._conversation()] if chat else self._prompts()
        self.prompts = len(prompts)
        self.tokens = sum(
            len(prompt) // _BYTES_PER_TOKEN if isinstance(prompt, bytes) else len(prompt)
            for prompt in prompts
        )
        self.blocks = self._blocks(prompts)
        self.needs_local_prefill = bool(
            not all(prompts)
            or fields.get("prompt_logprobs") is not None
            or (fields.get("echo") and fields.get("logprobs") is not None)
            or fields.get("use_beam_search")
            or fields.get("prompt_embeds")
            # This cuts the prompt to suit max_tokens, which differs on the prefiller.
            or fields.get("truncate_prompt_tokens") == -1
        )

    def for_prefiller(self, disagg_spec: dict[str, Any]) -> bytes:
        fields = {key: value for key, value in self._fields.items() if key not in _OUTPUT_KEYS}
        fields.update(max_tokens=1, stream=False, kv_transfer_params={"disagg_spec": disagg_spec})
        return self._encode(fields)

    def for_decoder(self, req_id: str | None = None) -> bytes:
        if req_id is None:
            return self._encode(self._fields)
        params = {"do_remote_prefill": True, "pd_req_id": req_id}
        return self._encode({**self._fields, "kv_transfer_params": params})

    def _prompts(self) -> list[bytes | list[Any]]:
        """Each prompt as text or token ids. What is neither is empty, for an engine to refuse."""
        prompt = self._fields.get("prompt")
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return [
            _utf8(one) if isinstance(one, str) else one if isinstance(one, list) else b""
            for one in (prompt if several else [prompt])  # type: ignore[union-attr]
        ]

    def _conversation(self) -> bytes:
        """Bytes that share a prefix where the rendered prompts would."""
        messages = self._fields.get("messages")
        if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
            return b""
        tools = self._fields.get("tools")
        pieces = [self._encode(tools)] if tools else []
        for message in messages:
            pieces.append(_utf8(str(message.get("role"))))
            content = message.get("content") or ""
            for part in content if isinstance(content, list) else [content]:
                text = part.get("text") if isinstance(part, dict) else part
                if isinstance(text, str):
                    pieces.append(_utf8(text))
                else:  # An image costs about a block, however long its base64 is.
                    digest = xxh3_64_hexdigest(self._encode(part))
                    pieces.append(digest.encode().ljust(_BLOCK_BYTES))
            if message.get("tool_calls"):
                pieces.append(self._encode(message["tool_calls"]))
        return b"\0".join(pieces)

    def _blocks(self, prompts: list[Any]) -> list[int]:
        scope = self._encode([self._fields.get("model"), self._fields.get("cache_salt")])
        blocks: list[int] = []
        for prompt in prompts:
            block = xxh3_64_intdigest(scope)
            text = isinstance(prompt, bytes)
            step = _BLOCK_BYTES if text else _BLOCK_TOKENS
            for start in range(0, len(prompt), step):
                if len(blocks) == _MAX_BLOCKS:
                    return blocks
                piece = prompt[start : start + step]
                block = xxh3_64_intdigest(piece if text else self._encode(piece), block)
                blocks.append(block)
        return blocks


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
