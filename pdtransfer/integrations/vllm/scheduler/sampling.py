"""What decides a request's first token, and whether another engine can sample it exactly."""

from __future__ import annotations

from hashlib import sha256
from typing import TYPE_CHECKING

from pdtransfer.core.messages import MAX_LOGPROBS
from pdtransfer.integrations.vllm import compat
from pdtransfer.integrations.vllm.scheduler.prompts import extras_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

# These settings cannot change the first token. All others must be equal, even one that vLLM adds.
_ACTS_LATER = frozenset(
    """n max_tokens stop repetition_detection output_kind stream_interval skip_clone flat_logprobs
    detokenize _detokenize_logprobs skip_special_tokens spaces_between_special_tokens
    include_stop_str_in_output output_text_buffer_length""".split()
)
# Each of these needs more of the first step than its token and its logprobs.
_NEEDS_THE_STEP = "thinking_token_budget", "trace_decode_token_ids"
# These settings of a model bear on how it samples, and not on its KV.
_OF_THE_MODEL = "logprobs_mode", "max_logprobs", "use_fp64_gumbel", "masked_token_ids"


def engine_obstacle(vllm: VllmConfig) -> str | None:
    """Name the setting, if any, under which an engine must sample each first token itself."""
    obstacles = {
        "--logits-processors": vllm.model_config.logits_processors,
        "--return-sampling-mask": vllm.model_config.return_sampling_mask,
        "--watermark-config": vllm.watermark_config,
        "--aux-output-config": vllm.aux_output_config.enabled,
    }
    return next((flag for flag, is_set in obstacles.items() if is_set), None)


def engine_digest(vllm: VllmConfig) -> str:
    """Two engines with one digest make the same settings of a request, and sample alike by them."""
    model = vllm.model_config
    facts = [
        compat.VERSION,
        compat.has_old_runner(vllm),
        [getattr(model, name, None) for name in _OF_THE_MODEL],
        sorted(model.get_diff_sampling_param().items()),
        model.try_get_generation_config().get("eos_token_id"),
        vllm.structured_outputs_config,
    ]
    return sha256(repr(facts).encode()).hexdigest()[:32]


def obstacle(request: Request, vllm: VllmConfig) -> str | None:
    """Name the setting, if any, for which a request's decoder must sample its first token."""
    params = request.sampling_params
    if params is None:
        return "pooling"
    if compat.must_compute(request):
        return "prompt_logprobs"
    if not 0 <= (params.num_logprobs or 0) <= MAX_LOGPROBS:
        return "logprobs"
    if params.seed is not None and params.temperature and compat.has_old_runner(vllm):
        return "seed"  # That runner draws from one stream, so a decoder would repeat a draw.
    return next((name for name in _NEEDS_THE_STEP if getattr(params, name, None) is not None), None)


def request_digest(request: Request, *, may_stop: bool) -> bytes:
    """Hash a prompt, and each setting that its first token is sampled under.

    That token `may_stop` the request unless it is sampled under `min_tokens`.
    """
    params = request.sampling_params
    names = [name for name in params.__struct_fields__ if name not in _ACTS_LATER]
    settings = {name: _ordered(getattr(params, name)) for name in names}
    settings["min_tokens"] = not may_stop
    extra_args = (params.extra_args or {}).items()
    settings["extra_args"] = _ordered(
        {name: value for name, value in extra_args if not name.endswith("_transfer_params")}
    )
    digest = sha256(ascii([extras_of(request), settings]).encode())
    digest.update(compat.token_ids(request, request.num_prompt_tokens))
    return digest.digest()


def meets_min_tokens(token: int, request: Request, vllm: VllmConfig) -> bool:
    """Tell whether a token that was sampled without `min_tokens` is a fair sample with it too.

    Ruling the stop tokens out scales all others alike, unless a cut-off then moves.
    """
    params = request.sampling_params
    has_cut_off = params.top_k > 0 or params.top_p < 1 or params.min_p > 0
    shows_mask = params.num_logprobs is not None and "processed" in vllm.model_config.logprobs_mode
    return not (token in params.all_stop_token_ids or has_cut_off or shows_mask)


def may_end_at(token: int, request: Request, vllm: VllmConfig) -> bool:
    """Tell, without changing a request, whether vLLM might end it at this first token."""
    params = request.sampling_params
    return bool(
        token == params.eos_token_id
        or token in params.all_stop_token_ids
        or request.max_tokens == 1
        or request.num_prompt_tokens + 1 >= vllm.model_config.max_model_len
        or params.repetition_detection
        or request.use_structured_output
    )


def _ordered(value: object) -> object:
    if isinstance(value, dict):
        return sorted(value.items(), key=repr)
    return sorted(value) if isinstance(value, (set, frozenset)) else value
