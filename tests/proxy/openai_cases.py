"""Requests that must get the same answer through the proxy as from one engine.

`ask(client, model, case)` takes a synchronous `openai.OpenAI` and returns what to compare.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import openai

PROMPT = "The lighthouse keeper counted the ships that passed each night. " * 30 + "One night he"
MESSAGES = [{"role": "user", "content": PROMPT + "... Finish the story."}]
TOOL = {
    "type": "function",
    "function": {
        "name": "count_ships",
        "parameters": {
            "type": "object",
            "properties": {"night": {"type": "string", "enum": ["first", "last"]}},
            "required": ["night"],
        },
    },
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass(frozen=True)
class Case:
    name: str
    chat: bool
    params: dict[str, Any]
    extra: dict[str, Any] = field(default_factory=dict)  # vLLM's own parameters.
    transfers: bool = True  # Whether the KV should come from a prefiller.


def text(name, extra=None, transfers=True, **params):
    params = {"prompt": PROMPT, "max_tokens": 6} | params
    return Case(name, False, params, extra or {}, transfers)


def chat(name, extra=None, transfers=True, **params):
    params = {"messages": MESSAGES, "max_tokens": 6} | params
    return Case(f"chat {name}", True, params, extra or {}, transfers)


CASES = [
    text("plain"),
    text("stream", stream=True),
    text("stream with usage", **USAGE),
    text("max_tokens absent", max_tokens=None),
    text("max_tokens 1", max_tokens=1),
    text("min_tokens", {"min_tokens": 5}),
    text("n", n=2, temperature=0.7, seed=1),
    text("stop string", stop=[" the", "."], max_tokens=24),
    # Id 2 ends a turn in SmolLM2, and the bias makes it the first token.
    text("end on the first token", {"stop_token_ids": [2]}, logit_bias={"2": 100}),
    text("logprobs", logprobs=2),
    text("logprobs of chosen tokens", {"logprob_token_ids": [5, 6]}, logprobs=2),
    text("echo", echo=True),
    text("echo with logprobs", transfers=False, echo=True, logprobs=1),
    text("token ids", prompt=list(range(100, 400))),
    text("several prompts", prompt=[PROMPT, "Once upon a time", PROMPT + " saw"]),
    text("unknown model", transfers=False, model="no-such-model"),
    text("bad parameter", transfers=False, temperature=-1),
    text("bad parameter, streaming", transfers=False, temperature=-1, stream=True),
    text("too many tokens", transfers=False, max_tokens=10**7),
    chat("plain"),
    chat("stream with usage", **USAGE),
    chat("max_tokens absent", max_tokens=None, stop=[" the", ".", ","]),
    chat("max_completion_tokens", {"min_tokens": 3}, max_tokens=None, max_completion_tokens=4),
    chat("n", n=2, temperature=0.7, seed=1, stream=True),
    chat("logprobs", logprobs=True, top_logprobs=2),
    chat("tools", tools=[TOOL], tool_choice="none"),
    chat(
        "named tool",
        tools=[TOOL],
        tool_choice={"type": "function", "function": {"name": "count_ships"}},
        max_tokens=24,
    ),
    # A text-only model refuses this, and the refusal must be the same too.
    chat("image", transfers=False, messages=[{"role": "user", "content": [IMAGE]}]),
]


def ask(client: openai.OpenAI, model: str, case: Case) -> Any:
    params = {"model": model, "temperature": 0} | case.params
    params = {key: value for key, value in params.items() if value is not None}
    create = client.chat.completions.create if case.chat else client.completions.create
    try:
        answer = create(**params, extra_body=case.extra)
        if not params.get("stream"):
            return stable(answer.model_dump())
        return _joined([chunk.model_dump() for chunk in answer])
    except openai.APIStatusError as error:
        return {"status": error.status_code, "body": error.body}


def _joined(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    """An engine may batch and interleave the events of a stream as it likes."""
    assert len({chunk["id"] for chunk in chunks}) == 1
    choices: dict[int, dict[str, Any]] = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        joined = choices.setdefault(choice["index"], {"text": ""})
        joined["text"] += choice.get("text") or choice.get("delta", {}).get("content") or ""
        joined["finish_reason"] = choice["finish_reason"]
    return {"choices": choices, "usage": chunks[-1].get("usage")}


class _Near(float):
    """Loaded KV and computed KV give logprobs that differ in their last bits."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, float) and abs(self - other) < 1e-3

    __hash__ = None


def stable(value: Any) -> Any:
    if isinstance(value, dict):
        varying = ("id", "created", "system_fingerprint")
        return {key: stable(item) for key, item in value.items() if key not in varying}
    if isinstance(value, list):
        return [stable(item) for item in value]
    return _Near(value) if isinstance(value, float) else value
