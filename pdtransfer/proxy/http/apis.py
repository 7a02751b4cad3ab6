"""vLLM's routes, and how each API that generates is cut down to a prefill."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from pdtransfer import contract

# These shape only the output, which a prefiller does not produce.
_OUTPUT_FIELDS = frozenset(
    """best_of echo include logprob_token_ids logprobs max_completion_tokens min_completion_tokens
    min_tokens n stream_options top_logprobs""".split()
)
# A prefiller that hands its token over needs these of them too.
FIRST_TOKEN_FIELDS = frozenset("include logprob_token_ids logprobs top_logprobs".split())


@dataclass(frozen=True, kw_only=True)
class UsageFields:
    """Where an answer's `usage` counts the tokens that were read from a cache, and written."""

    # This object in `usage` holds the counts, if `usage` itself does not.
    details: str | None = None
    read: str = "cached_tokens"
    written: str | None = None
    read_by_turn: str | None = None
    # This count leaves out the tokens that were read or written.
    neither: str | None = None
    # If there is no such count, these names lead to that of all the prompt's tokens.
    prompt_tokens: tuple[str, ...] = ("prompt_tokens",)


@dataclass(frozen=True, kw_only=True)
class Api:
    """One of vLLM's APIs that generate text from a prompt."""

    name: str

    # These fields hold the prompt, in the order in which a template renders them.
    prompt_fields: tuple[str, ...]
    # The last of those fields may be a list of prompts.
    takes_several_prompts: bool = False
    max_tokens_field: str = "max_tokens"
    # This object holds the sampling settings, if the body itself does not.
    sampling_field: str | None = None

    # A prefiller's body lacks the first of these, and gets the second.
    dropped_fields: frozenset[str] = _OUTPUT_FIELDS
    prefill_fields: Mapping[str, object] = field(default_factory=dict)

    # An engine takes part in a transfer only if it lists this feature.
    needed_feature: str | None = None
    # A decoder that is a data-parallel rank must list this one too.
    needed_rank_feature: str | None = None

    # The API's streams have `event:` lines.
    names_events: bool = False
    # In an event, this field may hold what a whole answer has at its top level.
    event_holder: str | None = None
    usage: UsageFields = UsageFields(
        details="prompt_tokens_details", written="created_cache_tokens"
    )


COMPLETIONS = Api(name="completions", prompt_fields=("prompt",), takes_several_prompts=True)
CHAT = Api(name="chat", prompt_fields=("tools", "messages"))
BATCH = replace(CHAT, name="batch", takes_several_prompts=True, needed_feature=contract.HEEDS_BATCH)
MESSAGES = Api(
    name="messages",
    prompt_fields=("tools", "system", "messages"),
    names_events=True,
    event_holder="message",
    usage=UsageFields(
        read="cache_read_input_tokens",
        written="cache_creation_input_tokens",
        neither="input_tokens",
    ),
)
RESPONSES = Api(
    name="responses",
    prompt_fields=("tools", "instructions", "input"),
    max_tokens_field="max_output_tokens",
    dropped_fields=_OUTPUT_FIELDS | {"request_id"},
    prefill_fields={"store": False, "background": False},
    needed_rank_feature=contract.RESPONSES_BY_RANK,
    names_events=True,
    event_holder="response",
    usage=UsageFields(
        details="input_tokens_details",
        written="cache_write_tokens",
        read_by_turn="cached_tokens_per_turn",
        prompt_tokens=("input_tokens",),
    ),
)
COHERE = Api(
    name="cohere",
    prompt_fields=("tools", "documents", "messages"),
    event_holder="delta",
    usage=UsageFields(prompt_tokens=("tokens", "input_tokens")),
)
TOKENS = Api(name="tokens", prompt_fields=("token_ids",), sampling_field="sampling_params")

GENERATING = {
    "/v1/completions": COMPLETIONS,
    "/v1/chat/completions": CHAT,
    "/v1/chat/completions/batch": BATCH,
    "/v1/messages": MESSAGES,
    "/v1/responses": RESPONSES,
    "/cohere/v2/chat": COHERE,
    "/inference/v1/generate": TOKENS,
}
INVOCATIONS = "/invocations"  # SageMaker has one route, whose body says which API it is.
MODELS = "/v1/models"
REALTIME = "/v1/realtime"  # This route is a WebSocket.

# These go to one decoder as they are.
RELAYED_GETS = """/v1/models /version /ping /load /tokenizer_info /openapi.json /docs
    /v1/responses/{response_id}""".split()
RELAYED_POSTS = """/ping /tokenize /detokenize /v1/messages/count_tokens
    /v1/responses/{response_id}/cancel /v1/embeddings /v2/embed /pooling /classify /score /v1/score
    /rerank /v1/rerank /v2/rerank /generative_scoring /v1/decisions /v1/systemone
    /v1/completions/render /v1/completions/derender /v1/chat/completions/render
    /v1/chat/completions/derender /v1/messages/render /v1/responses/render
    /cohere/v2/chat/render""".split()
# These take forms, not JSON.
UPLOADS = ["/v1/audio/transcriptions", "/v1/audio/translations"]

# These need --admin-routes. Then a POST goes to every engine, and a GET to one decoder.
ADMIN_GETS = "/server_info /is_sleeping /is_paused /weight_info".split()
ADMIN_POSTS = """/v1/load_lora_adapter /v1/unload_lora_adapter /reset_prefix_cache /reset_mm_cache
    /reset_encoder_cache /start_profile /stop_profile /sleep /wake_up /pause /resume
    /abort_requests /collective_rpc""".split()


def generating_api(path: str, fields: Container[str]) -> Api | None:
    """Return the API of a POST whose body has these fields, or None if it generates nothing."""
    if path != INVOCATIONS:
        return GENERATING.get(path)
    if "messages" in fields:
        return CHAT
    if "prompt" in fields:
        return COMPLETIONS
    return None
