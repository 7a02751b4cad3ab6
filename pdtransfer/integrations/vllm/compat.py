"""All that differs between the versions of vLLM that we support, and the check that one fits.

The other modules take vLLM's names from here, so a name that has moved is one clear error.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import logging
import os
import re
from array import array
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import vllm

from pdtransfer.errors import ConfigError

log = logging.getLogger("pdtransfer.vllm")

_OLDEST = (0, 32)
_NEWEST = (0, 36)
_SUPPORTED = "vLLM {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)
VERSION = vllm.__version__
_VERSION = tuple(map(int, re.findall(r"\d+", VERSION)[:2]))
_IS_SUPPORTED = _OLDEST <= _VERSION <= _NEWEST


def _misfit(reason: object) -> ConfigError:
    return ConfigError(
        f"PDTransferConnector supports {_SUPPORTED}, and vLLM {vllm.__version__} does not fit "
        f"({reason}): install one of those, or a newer pdtransfer."
    )


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Guard start-up code. In an unsupported vLLM, a missing name is blamed on the version."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        if _IS_SUPPORTED:
            raise
        raise _misfit(error) from None


with starting():
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
        KVConnectorBase_V1,
        KVConnectorMetadata,
        KVConnectorRole,
        KVConnectorTransferResults,
        KVConnectorWorkerMetadata,
        SupportsHMA,
    )
    from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
        KVConnectorPromMetrics,
        KVConnectorStats,
    )
    from vllm.distributed.parallel_state import get_pp_group, get_tp_group
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.platforms import current_platform
    from vllm.sampling_params import SamplingParams
    from vllm.v1 import kv_cache_interface as specs
    from vllm.v1.core import single_type_kv_cache_manager as managers
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVQuantMode, MambaSpec, MLAAttentionSpec
    from vllm.v1.metrics.cache_hit_source import CacheHitSource
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request, RequestStatus

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

__all__ = [
    "CacheHitSource",
    "KVConnectorBase_V1",
    "KVConnectorMetadata",
    "KVConnectorPromMetrics",
    "KVConnectorRole",
    "KVConnectorStats",
    "KVConnectorTransferResults",
    "KVConnectorWorkerMetadata",
    "KVQuantMode",
    "RequestStatus",
    "SupportsHMA",
    "current_platform",
    "get_pp_group",
    "get_tp_group",
]

# ---- KV cache groups. Until 0.34 a spec's class says how blocks are kept; then its manager does.

# This is vLLM's KVCacheGroup, which was KVCacheGroupSpec until 0.34.
CacheGroup = Any
_HAS_MANAGERS = hasattr(specs, "ManagerConfig")


def layer_spec(group: CacheGroup, layer: str) -> KVCacheSpec:
    if _HAS_MANAGERS:
        return group.kv_cache_specs[layer]
    spec = group.kv_cache_spec
    return spec.kv_cache_specs[layer] if isinstance(spec, specs.UniformTypeKVCacheSpecs) else spec


def block_size(group: CacheGroup) -> int:
    size: int = (group if _HAS_MANAGERS else group.kv_cache_spec).block_size
    return size


def window(group: CacheGroup) -> int | None:
    """Return how many of the computed tokens vLLM keeps blocks for, or None for all."""
    if _HAS_MANAGERS:
        slides = group.manager_cls is managers.SlidingWindowManager
        return max(group.sliding_window_reach, 1) if slides else None
    spec = _any_spec(group)
    if not isinstance(spec, specs.SlidingWindowSpec):
        return None
    # Its window counts the next token, too.
    return max(spec.sliding_window - 1 + spec.extra_retained_tokens, 1)


def is_state(group: CacheGroup) -> bool:
    """Tell whether a group is recurrent, even on a pipeline stage that has none of them."""
    if _HAS_MANAGERS:
        return issubclass(group.manager_cls, managers.MambaManager)
    return isinstance(_any_spec(group), MambaSpec)


def context_ranks(vllm: VllmConfig, group: CacheGroup) -> int:
    """Return how many ranks share out a group's tokens, under decode context parallelism."""
    is_shared = (group if _HAS_MANAGERS else group.kv_cache_spec).dcp_sharded
    return int(vllm.parallel_config.decode_context_parallel_size) if is_shared else 1


def kv_tokens(vllm: VllmConfig, cache: KVCacheConfig) -> int:
    """Return the cache's size in tokens as vLLM logs it, which allows for windows and states."""
    return int(get_kv_cache_capacity(vllm, cache)[0])


def is_replayed(group: CacheGroup) -> bool:
    """Whether vLLM computes the end of each hit again, to rebuild this group's window."""
    return bool((group if _HAS_MANAGERS else group.kv_cache_spec).prefix_replay_tokens)


def is_latent(spec: KVCacheSpec) -> bool:
    """Tell whether a cache is MLA's, of which every rank has a copy."""
    return isinstance(spec, (MLAAttentionSpec, getattr(specs, "SlidingWindowMLASpec", ())))


def is_indexer(spec: KVCacheSpec) -> bool:
    return bool(getattr(spec, "cache_role", None) is specs.SparseCacheRole.INDEXER)


def state_alignment(spec: MambaSpec) -> int:
    """Return the alignment of each state in a page, in bytes. Only 0.34 and 0.35 have one."""
    return getattr(spec, "state_alignment", 1)


def conv_channels_first() -> bool:
    return bool(is_conv_state_dim_first())


def _any_spec(group: CacheGroup) -> KVCacheSpec:
    spec = group.kv_cache_spec
    if isinstance(spec, specs.UniformTypeKVCacheSpecs):
        return next(iter(spec.kv_cache_specs.values()), spec)
    return spec


def unknown_kind(group: CacheGroup, layer: str) -> str | None:
    """The class that makes a layer other than full or sliding attention or a state, if any.

    Subclasses of those do not count: they keep or drop blocks by rules of their own.
    """
    kinds = [type(layer_spec(group, layer))]
    if _HAS_MANAGERS:
        kinds.append(group.manager_cls)
        known = [specs.AttentionSpec, managers.FullAttentionManager, managers.SlidingWindowManager]
        known.append(managers.MambaManager)
    else:
        known = [specs.FullAttentionSpec, specs.SlidingWindowSpec, specs.SlidingWindowMLASpec]
    known += [MLAAttentionSpec, MambaSpec]
    # FlashInfer's subclass, from 0.36, only describes its page. It cannot be imported without it.
    unknown = [x.__name__ for x in kinds if x not in known and x.__name__ != "NVFP4AttentionSpec"]
    return unknown[0] if unknown else None


def marked_draft_layers(layers: Mapping[str, object]) -> set[str]:
    """The layers that vLLM says are a draft model's. It says so from 0.35 on."""
    return {name for name, layer in layers.items() if getattr(layer, "is_draft_layer", False)}


def apply_model_rules(vllm: VllmConfig) -> None:
    """Change a config as vLLM does for the model's architecture."""
    if rules := MODELS_CONFIG_MAP.get(vllm.model_config.architecture):
        rules.verify_and_update_config(vllm)


# ---- requests and steps

_SKIPS = "skip_reading_external_kv"
if not hasattr(Request, _SKIPS):  # vLLM 0.33 and earlier have the other name.
    _SKIPS = "skip_reading_prefix_cache"


def must_compute(request: Request) -> bool:
    """Whether a request may take no KV from elsewhere, as when it wants its prompt's logprobs."""
    return bool(getattr(request, _SKIPS))


def token_ids(request: Request, end: int) -> array[int]:
    """Return the first `end` tokens. From 0.35 on vLLM keeps an array, but hands out lists. Making
    a long one, hashing it and collecting it as garbage would each delay the request's load."""
    return array("i", request._all_token_ids)[:end]


def drop_last_token(request: Request, vllm: VllmConfig, hash_block_size: int) -> None:
    """Shorten a new request's prompt. vLLM has no hook for this, and its connectors do the same."""
    for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (whole := getattr(request, name)) is not None:
            setattr(
                request, name, whole[:-1]
            )  # This copies, since a prompt's samples may share it.
    del request._all_token_ids[-1]
    request.num_prompt_tokens -= 1
    if hasattr(request, "truncate_block_hashes"):
        request.truncate_block_hashes(hash_block_size, vllm.num_hash_lookahead_tokens)
    else:
        del request.block_hashes[request.num_prompt_tokens // hash_block_size :]


def keep_out_of_prefix_cache(request: Request) -> None:
    """Give a request hashes that no other has, from which those of its later blocks follow."""
    request.cache_salt = os.urandom(16).hex()
    request.block_hashes[:] = [os.urandom(len(each)) for each in request.block_hashes]


def end_after_prefill(request: Request) -> None:
    request.max_tokens = 1
    if params := request.sampling_params:
        params.min_tokens = min(params.min_tokens, 1)


def has_old_runner(vllm: VllmConfig) -> bool:
    """vLLM 0.32 falls back on its first model runner, as it does on a CPU."""
    return not getattr(vllm, "use_v2_model_runner", True)


# Whether /v1/responses heeds X-data-parallel-rank. It does not in 0.32.
RESPONSES_BY_RANK = _VERSION >= (0, 35)


def forbid_cascade_attention(output: SchedulerOutput) -> None:
    """Turn cascade attention off for one step. It takes a block with as many references as there
    are requests to be shared by them all, and a pin is a reference too. It is gone from 0.34 on."""
    if counts := getattr(output, "num_common_prefix_blocks", None):
        output.num_common_prefix_blocks = [0] * len(counts)


# ---- the check

# What we first touch while a request runs. Anything else that is missing fails at start-up anyway.
_USED_OF_A_REQUEST = f"""request_id status all_token_ids output_token_ids num_tokens is_finished
    num_prompt_tokens num_output_tokens num_computed_tokens num_preemptions kv_transfer_params
    mm_features prompt_embeds prompt_is_token_ids lora_request cache_salt arrival_time
    prompt_token_ids _all_token_ids block_hashes max_tokens sampling_params resumable
    trace_headers num_in_flight_tokens {_SKIPS}"""
_USED = {
    SchedulerOutput: "num_scheduled_tokens preempted_req_ids kv_connector_block_state",
    KVConnectorOutput: "finished_recving kv_connector_worker_meta",
    KVConnectorTransferResults: "finished_recving",
    KVCacheManager: "free cache_blocks evict_blocks reset_prefix_cache",
    KVCacheBlocks: "get_block_ids",
    BlockPool: "touch free_blocks get_num_free_blocks",
    RequestStatus: "FINISHED_ABORTED FINISHED_ERROR PREEMPTED WAITING_FOR_REMOTE_KVS",
    CacheHitSource: "HOST P2P",
}
# vLLM calls these from 0.34, 0.35 and 0.36 on.
_NEWER_HOOKS = {"may_load_async", "supports_transfer_polling", "has_unordered_loads"}


def check_interface(connector: type) -> None:
    """Raise unless this vLLM has all that we use, and calls each of our hooks as we define it."""
    with starting():
        problem = next(_problems(connector), None)
    if problem:
        raise _misfit(problem)


def warn_if_untested() -> None:
    if not _IS_SUPPORTED:
        log.warning("vLLM %s is untested: pdtransfer supports %s", vllm.__version__, _SUPPORTED)


def _problems(connector: type) -> Iterator[str]:
    request = Request("", [0], SamplingParams(), None)
    for name in _USED_OF_A_REQUEST.split():
        if not hasattr(request, name):
            yield f"it has no Request.{name}"
    for owner, names in _USED.items():
        fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        for name in names.split():
            if not hasattr(owner, name) and all(field.name != name for field in fields):
                yield f"it has no {owner.__name__}.{name}"
    for name in sorted(getattr(connector, "__abstractmethods__", ())):
        yield f"it needs a hook named {name}"
    for name in vars(connector).keys() - _NEWER_HOOKS:
        if name.startswith("_"):
            continue
        theirs = getattr(KVConnectorBase_V1, name, None) or getattr(SupportsHMA, name, None)
        if theirs is None:
            yield f"it no longer calls {name}"
        elif _arity(theirs) != _arity(getattr(connector, name)):
            yield f"it calls {name} with other arguments"


def _arity(function: Any) -> int:
    return len(inspect.signature(function).parameters)
