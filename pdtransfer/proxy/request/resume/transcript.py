"""The tokens of a stream so far. The decoder is asked for them, and its client never sees that."""

from __future__ import annotations

import re
from collections import deque
from typing import Any

import msgspec

from pdtransfer.proxy.http import apis, events
from pdtransfer.proxy.http.json_fields import Node, setting
from pdtransfer.proxy.request.completion import Completion

# JSON escapes each quote in a string, so no text of an answer can pass for one of these.
_PROMPT = b'"prompt_token_ids":['
_TOKENS = re.compile(rb'"token_ids":\[([0-9,]*)\]')
_REASONING = b'"reasoning":"'
_TOOL_CALL = b'"tool_calls":[{'
_NO_DELTA = b'"delta":{}'
# vLLM sends such an event, for a token that a parser holds back, only to show the token's id.
_ONLY_IDS = re.compile(
    rb'^data: .*"delta":\{\},"logprobs":null,"finish_reason":null.*\n\n?', re.MULTILINE
)
_RECENT_READS = 16

# Each of these needs the answer apart from the prompt, or changes what the prompt or a stream is.
_OBSTACLES = """frequency_penalty presence_penalty bad_words structured_outputs repetition_detection
    echo suffix prompt_logprobs truncate_prompt_tokens logits_processors vllm_xargs
    trace_decode_token_ids""".split()


class Inexact(Exception):
    """The answer cannot go on as it would have. The message says why, and quotes no request."""


def obstacle(completion: Completion) -> str | None:
    """Say why no answer to this request can go on elsewhere, if none can."""
    fields = completion.body.fields
    if completion.api is not apis.COMPLETIONS and completion.api is not apis.CHAT:
        return "this API shows no token ids"
    if completion.prompts * completion.samples != 1:
        return "it has several choices"
    if completion.has_media or completion.needs_local_prefill:
        return "its prompt is more than tokens"
    is_free_text = _type_of(fields.get("response_format")) in (None, "text")
    if not is_free_text or setting(fields, "tool_choice") not in (None, "none", "auto"):
        return "it follows a grammar"
    if setting(fields, "seed") is not None and setting(fields, "temperature") != 0:
        return "it has a seed"
    if setting(fields, "include_reasoning") is False:
        return "its reasoning is hidden"
    if setting(fields, "thinking_token_budget") is not None:
        return "it has thinking_token_budget"
    return next((f"it has {name}" for name in _OBSTACLES if setting(fields, name)), None)


def _type_of(value: bytes | memoryview | None) -> object:
    return Node(bytes(value))["type"].value if value else None


class Transcript:
    def __init__(self, completion: Completion) -> None:
        self._is_chat = completion.api is apis.CHAT
        self.hides_ids = not setting(completion.body.fields, "return_token_ids")
        # Both are as in JSON, without the brackets. Each id of the answer ends in a comma.
        self._prompt = b""
        self._answer = bytearray()
        # The stream began with these events. It ends, so far, with the `_recent` ones.
        self._first = b""
        self._recent: deque[bytes] = deque(maxlen=_RECENT_READS)
        self.has_tool_call = False
        self.reasoning_tokens = 0

    def __len__(self) -> int:
        return self._answer.count(b",")

    def note(self, data: bytes) -> bytes:
        """Take in whole lines, and return them as the client has asked for them.

        This runs once for each token.
        """
        if not self._first and b"data:" in data:
            data = self._note_first(data)
        parts = _TOKENS.split(data)
        for ids in parts[1::2]:
            if ids:
                self._answer += ids + b","
        self._recent.append(data)
        if self._is_chat:
            self._note_deltas(data, parts)
        if not self.hides_ids:
            return data
        data = b'"token_ids":null'.join(parts[::2])
        return _ONLY_IDS.sub(b"", data) if _NO_DELTA in data else data

    def _note_first(self, data: bytes) -> bytes:
        before, _, rest = data.partition(_PROMPT)
        self._prompt, _, after = rest.partition(b"]")
        self._first = before + b'"prompt_token_ids":null' + after if rest else data
        return self._first if self.hides_ids else data

    def _note_deltas(self, data: bytes, parts: list[bytes]) -> None:
        if _REASONING in data:
            for before, ids in zip(parts[::2], parts[1::2], strict=False):
                self.reasoning_tokens += (ids.count(b",") + 1) * (_REASONING in before)
        if _TOOL_CALL in data:
            self.has_tool_call = True

    # ---- What is read once the decoder is lost

    def prompt(self) -> list[int]:
        if not self._prompt:
            raise Inexact("its decoder showed no token ids")
        return msgspec.json.decode(b"[%b]" % self._prompt, type=list[int])

    def answer(self) -> list[int]:
        return msgspec.json.decode(b"[%b]" % bytes(self._answer[:-1]), type=list[int])

    def first_event(self) -> dict[str, Any]:
        return _decoded(self._first)[0]

    def recent_events(self) -> list[dict[str, Any]]:
        return _decoded(b"".join(self._recent))

    @property
    def is_done(self) -> bool:
        return any(b"\ndata: [DONE]" in b"\n" + data for data in self._recent)

    def cut(self, tokens: int) -> None:
        """Keep only so many tokens of the answer. The recent events are those of its sequel."""
        self._answer = bytearray(b"".join(b"%d," % each for each in self.answer()[:tokens]))
        self._recent.clear()


def _decoded(data: bytes) -> list[dict[str, Any]]:
    lines = [event.raw for event in events.payloads(data) if event.raw.startswith(b"{")]
    return [msgspec.json.decode(line, type=dict[str, Any]) for line in lines]
