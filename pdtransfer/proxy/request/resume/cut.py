"""Finds the last token from which an answer can go on, as its client has it.

A client's text lags behind the tokens. vLLM holds back half a character, what could be the start of
a stop string, and what a parser is unsure of. The next decoder knows nothing of those.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from pdtransfer.proxy.http.json_fields import setting
from pdtransfer.proxy.request.completion import Completion
from pdtransfer.proxy.request.resume.transcript import Inexact, Transcript

Detokenize = Callable[[Sequence[int]], Awaitable[str]]

_HALF_A_CHARACTER = "\ufffd"
# So many of the last characters that the client has are checked against the tokens.
_CHECKED_CHARS = 24
# A cut goes back by at most so many tokens.
_MOST_DROPPED = 16
_LONGEST_STOP = 256


class Cut(NamedTuple):
    # So many tokens of the answer stand.
    tokens: int = 0
    # Their text ends with this, which the client has yet to get.
    owed: str = ""
    # The client's last text came in this field of a choice, or of its delta.
    field: str | None = None
    # The next token has this `text_offset` in a completion's logprobs.
    text_offset: int = 0


def texts_of(choice: dict[str, Any]) -> dict[str, str]:
    """Return the fields of a streamed choice that have text, in the order of an answer."""
    holder = choice.get("delta", choice)
    return {name: holder[name] for name in ("reasoning", "content", "text") if holder.get(name)}


async def find_cut(
    completion: Completion, transcript: Transcript, last: Cut, detokenize: Detokenize
) -> Cut:
    """`last` is the cut from which the lost decoder had gone on, which is at 0 for the first."""
    if transcript.has_tool_call:
        raise Inexact("a tool call has begun")
    choices = [each for event in transcript.recent_events() for each in event.get("choices", ())]
    answer = transcript.answer()
    silent = 0
    has_logprobs = any(choice.get("logprobs") for choice in choices)
    while choices and not texts_of(choices[-1]):
        silent += len(choices.pop().get("token_ids") or ())
    if choices:
        tokens = transcript.prompt() + answer[: len(answer) - silent]
        field, text = texts_of(choices[-1]).popitem()
        dropped, owed = await _step_back(completion, tokens, text, detokenize)
        cut = Cut(
            tokens=len(answer) - silent - dropped,
            owed=owed,
            field=field,
            text_offset=_next_offset(choices[-1]),
        )
    elif len(answer) - silent == last.tokens:
        cut = last
    else:
        raise Inexact("its last tokens gave no text")
    if cut.tokens < len(answer) and (has_logprobs or not transcript.hides_ids):
        raise Inexact(
            "it was cut inside a character or a stop string, whose tokens have been shown"
        )
    return cut


async def _step_back(
    completion: Completion, tokens: list[int], last_text: str, detokenize: Detokenize
) -> tuple[int, str]:
    """Return how many of the last tokens must go, and the unsent text of those that stay."""
    stops = _stops(completion)
    shows_stop = setting(completion.body.fields, "include_stop_str_in_output")
    held_chars = 0 if shows_stop else max(map(len, stops), default=1) - 1
    # A character has at most four tokens.
    tail = tokens[-4 * (_CHECKED_CHARS + held_chars) - _MOST_DROPPED :]
    sent = None
    for dropped in range(min(_MOST_DROPPED, len(tail))):
        text = await detokenize(tail[: len(tail) - dropped])
        if text.endswith(_HALF_A_CHARACTER):
            continue
        if sent is None:
            sent = text[: max(0, len(text) - held_chars)]
        if not (text.startswith(sent) and sent.endswith(last_text[-_CHECKED_CHARS:])):
            break
        starts_of_stops = tuple(stop[:end] for stop in stops for end in range(1, len(stop)))
        if not text.endswith(starts_of_stops):
            return dropped, text[len(sent) :]
    raise Inexact("its text does not end where a token does")


def _stops(completion: Completion) -> list[str]:
    try:
        raw = completion.body.fields.get("stop", b"null")
        stop = msgspec.json.decode(raw, type=list[str] | str | None)
    except msgspec.MsgspecError:
        raise Inexact("its stop strings cannot be read") from None
    stops = [stop] if isinstance(stop, str) else stop or []
    if sum(map(len, stops)) > _LONGEST_STOP:
        raise Inexact(f"its stop strings have over {_LONGEST_STOP} characters")
    return stops


def _next_offset(choice: dict[str, Any]) -> int:
    match choice.get("logprobs"):
        case {"text_offset": [*_, int(offset)], "tokens": [*_, str(token)]}:
            return offset + len(token)
    return 0
