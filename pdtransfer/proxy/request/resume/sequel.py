"""The request for the rest of an answer, whose events are edited to follow the first decoder's."""

from __future__ import annotations

from typing import Any

import msgspec

from pdtransfer.proxy.http import apis
from pdtransfer.proxy.http.json_fields import setting
from pdtransfer.proxy.request.completion import Completion
from pdtransfer.proxy.request.resume.cut import Cut, texts_of
from pdtransfer.proxy.request.resume.transcript import Inexact, Transcript

_DEFAULT_MAX_TOKENS = 16  # Only a completion has a default.
_COUNTS_OF_TOKENS = ("max_tokens", "max_completion_tokens", "min_tokens")
# A parser that has lost its place swallows tokens. One that has not holds back fewer than these.
_MOST_SILENT_TOKENS = 32
_DONE = b"data: [DONE]\n\n"
_DATA = b"data: {"


def ending(completion: Completion, transcript: Transcript) -> bytes | None:
    """Return what a stream still lacks whose last token has come, or None if that has not."""
    if transcript.is_done:
        return b""
    recent = transcript.recent_events()
    if not any(each.get("finish_reason") for event in recent for each in event.get("choices", ())):
        return None
    options = setting(completion.body.fields, "stream_options")
    wants_usage = isinstance(options, dict) and options.get("include_usage")
    if not wants_usage or not recent[-1].get("choices"):
        return _DONE
    first = transcript.first_event()
    event = {name: first.get(name) for name in ("id", "object", "created", "model")}
    prompt_tokens = len(transcript.prompt())
    usage = {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + len(transcript),
        "completion_tokens": len(transcript),
    }
    return b"data: %b\n\n%b" % (msgspec.json.encode(event | {"choices": [], "usage": usage}), _DONE)


class Sequel:
    def __init__(self, original: Completion, transcript: Transcript, cut: Cut) -> None:
        """The `transcript` has been cut already."""
        first = transcript.first_event()
        self._identity = {name: first[name] for name in ("id", "created") if name in first}
        self._cut = cut
        self._reasoning_tokens = transcript.reasoning_tokens
        self._token_ids = transcript.prompt() + transcript.answer()
        self.completion = original.going_on(self._token_ids, _remaining(original, cut.tokens))
        self._is_verified = False
        self._has_text = False
        self._silent_tokens = 0

    def edit(self, data: bytes) -> bytes:
        """Edit whole lines of the new decoder's stream."""
        return b"".join(map(self._edit_line, data.splitlines(keepends=True)))

    def _edit_line(self, line: bytes) -> bytes:
        """Each event gets its blank line here, so that one which is dropped leaves none."""
        if not line.strip():
            return b""
        if not line.startswith(_DATA):
            return line + b"\n"
        event = msgspec.json.decode(line.removeprefix(b"data:"), type=dict[str, Any])
        if "choices" not in event:
            return line + b"\n"
        self._verify(event)
        for choice in event["choices"]:
            if "role" in choice.get("delta", ()) and not choice.get("token_ids"):
                return b""  # The client has had a chat's opening event.
            self._edit_choice(choice)
        if event.get("usage"):
            self._edit_usage(event["usage"])
        return b"data: %b\n\n" % msgspec.json.encode(event | self._identity)

    def _verify(self, event: dict[str, Any]) -> None:
        """An engine that had ignored the ids would begin the answer anew."""
        for holder in (event, *event["choices"]):
            if token_ids := holder.get("prompt_token_ids"):
                self._is_verified = token_ids == self._token_ids
                holder["prompt_token_ids"] = None
        if not self._is_verified:
            raise Inexact("the next decoder did not take its tokens")

    def _edit_choice(self, choice: dict[str, Any]) -> None:
        match choice.get("logprobs"):
            case {"text_offset": list(offsets)}:
                offsets[:] = [offset + self._cut.text_offset for offset in offsets]
        if self._has_text or self._cut.field is None:
            return
        texts = texts_of(choice)
        field = self._cut.field
        if not (texts or choice.get("finish_reason")):
            self._silent_tokens += len(choice.get("token_ids") or ())
            return
        is_lost = self._silent_tokens > _MOST_SILENT_TOKENS + len(self._cut.owed)
        if is_lost or next(iter(texts), field) != field:
            raise Inexact("the next decoder's parser did not find its place")
        if self._cut.owed:
            choice.get("delta", choice)[field] = self._cut.owed + texts.get(field, "")
        self._has_text = True

    def _edit_usage(self, usage: dict[str, Any]) -> None:
        usage["prompt_tokens"] -= self._cut.tokens
        usage["completion_tokens"] += self._cut.tokens
        if cache_use := usage.get("prompt_tokens_details"):
            left = usage["prompt_tokens"]
            for name in ("cached_tokens", "created_cache_tokens"):
                if cache_use.get(name):
                    cache_use[name] = min(cache_use[name], left)
                    left -= cache_use[name]
        details = usage.get("completion_tokens_details") or {}
        if details.get("reasoning_tokens") is not None:
            details["reasoning_tokens"] += self._reasoning_tokens


def _remaining(original: Completion, tokens: int) -> dict[str, Any]:
    """Return the request's limits, less the tokens that its answer has had."""
    limits = {name: setting(original.body.fields, name) for name in _COUNTS_OF_TOKENS}
    if original.api is apis.COMPLETIONS and "max_tokens" not in original.body.fields:
        limits["max_tokens"] = _DEFAULT_MAX_TOKENS
    # vLLM has taken each limit, so it is a number, though perhaps written as a text.
    return {
        name: max(0, int(float(limit)) - tokens)
        for name, limit in limits.items()
        if limit is not None
    }
