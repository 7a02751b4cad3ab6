"""vLLM's routes, and how each API that generates is cut down to a prefill."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

# These shape only the output, which a prefiller does not produce.
_OUTPUT_FIELDS = frozenset(
    """best_of echo include logprob_token_ids logprobs max_completion_tokens min_completion_tokens
    min_tokens n stream_options top_logprobs""".split()
)


@dataclass(frozen=True, kw_only=True)
class UsageFields:
    """Where an answer's `usage` counts the tokens that were read from a cache, and written."""

    details: str | None = None  # This object in `usage` holds the counts.
    read: str = "cached_tokens"
    written: str | None = None
    read_by_turn: str | None = None
    neither: str | None = None  # This count leaves out the tokens that were read or written.


@dataclass(frozen=True)
class Api:
    name: str
    prompt_fields: tuple[str, ...]  # in the order in which a template renders them
    max_tokens_field: str = "max_tokens"
    sampling_field: str | None = None  # an object that holds the sampling settings
    dropped_fields: frozenset[str] = _OUTPUT_FIELDS
    prefill_fields: Mapping[str, object] = field(default_factory=dict)
    # What an engine's description must list, to take part. The second is for data-parallel ranks.
    needs: str | None = None
    ranks_need: str | None = None
    names_events: bool = False  # its stream has `event:` lines
    event_holder: str | None = None  # In an event, this field may hold what an answer has on top.
    usage: UsageFields = UsageFields(
        details="prompt_tokens_details", written="created_cache_tokens"
    )


COMPLETIONS = Api("completions", ("prompt",))
CHAT = Api("chat", ("tools", "messages"))
BATCH = replace(CHAT, name="batch", needs="batch")
MESSAGES = Api(
    "messages",
    ("tools", "system", "messages"),
    names_events=True,
    event_holder="message",
    usage=UsageFields(
        read="cache_read_input_tokens",
        written="cache_creation_input_tokens",
        neither="input_tokens",
    ),
)
RESPONSES = Api(
    "responses",
    ("tools", "instructions", "input"),
    "max_output_tokens",
    dropped_fields=_OUTPUT_FIELDS | {"request_id"},
    prefill_fields={"store": False, "background": False},
    ranks_need="responses_by_rank",
    names_events=True,
    event_holder="response",
    usage=UsageFields(
        details="input_tokens_details",
        written="cache_write_tokens",
        read_by_turn="cached_tokens_per_turn",
    ),
)
COHERE = Api(
    "cohere", ("tools", "documents", "messages"), event_holder="delta", usage=UsageFields()
)
TOKENS = Api("tokens", ("token_ids",), sampling_field="sampling_params")

GENERATING = {
    "/v1/completions": COMPLETIONS,
    "/v1/chat/completions": CHAT,
    "/v1/chat/completions/batch": BATCH,
    "/v1/messages": MESSAGES,
    "/v1/responses": RESPONSES,
    "/cohere/v2/chat": COHERE,
    "/inference/v1/generate": TOKENS,
}
INVOCATIONS = "/invocations"  # SageMaker's one route, whose body says which API it is
REALTIME = "/v1/realtime"  # a WebSocket

# These go to one decoder as they are.
RELAYED_GETS = """/v1/models /version /ping /load /tokenizer_info /openapi.json /docs
    /v1/responses/{response_id}""".split()
RELAYED_POSTS = """/ping /tokenize /detokenize /v1/messages/count_tokens
    /v1/responses/{response_id}/cancel /v1/embeddings /v2/embed /pooling /classify /score /v1/score
    /rerank /v1/rerank /v2/rerank /generative_scoring /v1/decisions /v1/systemone
    /v1/completions/render /v1/completions/derender /v1/chat/completions/render
    /v1/chat/completions/derender /v1/messages/render /v1/responses/render
    /cohere/v2/chat/render""".split()
UPLOADS = ["/v1/audio/transcriptions", "/v1/audio/translations"]  # forms, not JSON

# Closed without --admin-routes. With it, a POST goes to every engine and a GET to one decoder.
ADMIN_GETS = "/server_info /is_sleeping /is_paused /weight_info".split()
ADMIN_POSTS = """/v1/load_lora_adapter /v1/unload_lora_adapter /reset_prefix_cache /reset_mm_cache
    /reset_encoder_cache /start_profile /stop_profile /sleep /wake_up /pause /resume
    /abort_requests /collective_rpc""".split()
