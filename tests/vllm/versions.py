"""How each version of vLLM describes layers and plans their cache, for the rig."""

import inspect
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import torch
import vllm as package
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

VERSION = package.__version_tuple__[:2]
HAS_MANAGERS = hasattr(kv, "ManagerConfig")  # from 0.35
ALIGNS_STATES = "state_alignment" in kv.MambaSpec.__dataclass_fields__  # in 0.34 and 0.35
_PLANNING = "vllm.v1.core.kv_cache_planning"  # from 0.33


def layer(kind, block, policy=None, **fields):
    """`kind` is FullAttention, MLAAttention, SlidingWindow, ChunkedLocalAttention or Mamba."""
    if not HAS_MANAGERS:
        return getattr(kv, f"{kind}Spec")(block, **fields, **policy or {})
    spec = getattr(kv, f"{kind}Spec", kv.AttentionSpec)
    manager = getattr(managers, f"{kind}Manager", managers.FullAttentionManager)
    return kv.KVCacheLayerConfig(manager.config(**policy or {}), spec(block, **fields))


def attention(kind, block=16, policy=None, heads=2, width=8, dtype=torch.bfloat16, **fields):
    return layer(kind, block, policy, num_kv_heads=heads, head_size=width, dtype=dtype, **fields)


def state(block, caches_prefixes, drafts, alignment, **fields):
    policy = {"num_speculative_blocks": drafts}
    if ALIGNS_STATES:
        fields["state_alignment"] = alignment
    if HAS_MANAGERS:
        policy["enable_prefix_caching"] = caches_prefixes
    elif "mamba_cache_mode" in kv.MambaSpec.__dataclass_fields__:
        policy["mamba_cache_mode"] = "align" if caches_prefixes else "none"
    else:
        policy["enable_prefix_caching"] = caches_prefixes
    return layer("Mamba", block, policy, **fields)


def sliding_mla(block, window, **fields):
    if not HAS_MANAGERS:
        return attention("SlidingWindowMLA", block, {"sliding_window": window}, **fields)
    policy = managers.SlidingWindowManager.config(sliding_window=window)
    return kv.KVCacheLayerConfig(policy, attention("MLAAttention", block, **fields).spec)


def spec_of(layer):
    return layer.spec if HAS_MANAGERS else layer


def sliding_window_of(layer):
    return getattr(layer.manager_config.params if HAS_MANAGERS else layer, "sliding_window", None)


def plan_caches(vllm, stages):
    """Return the scheduler's cache config, and each stage's."""
    memory = [1 << 30] * len(stages)
    if not HAS_MANAGERS:
        managers.register_all_kvcache_specs(vllm)
    if find_spec(_PLANNING):
        planning = import_module(_PLANNING)
        groups = planning.get_global_kv_cache_groups(vllm, stages)
        if VERSION >= (0, 36):
            with mock.patch.object(vllm.parallel_config, "pipeline_parallel_size", len(stages)):
                return planning.plan_kv_cache(vllm, stages, memory, groups)
        caches = planning.get_kv_cache_configs(vllm, stages, memory, groups)
    else:
        caches = utils.get_kv_cache_configs(vllm, stages, memory)
    return utils.generate_scheduler_kv_cache_config(caches), caches


def scheduler(*arguments):
    stats = {"log_stats", "collect_stats"} & inspect.signature(Scheduler).parameters.keys()
    return Scheduler(*arguments, **dict.fromkeys(stats, True))


def runner_output(names, sampled, connector_output):
    fields = {"sampled_token_ids": sampled, "kv_connector_output": connector_output}
    if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:
        fields["req_id_to_index"] = {name: i for i, name in enumerate(names)}
    return ModelRunnerOutput(names, **fields)


def engine_config(arguments):
    """From 0.34 the CPU platform insists on Triton, for kernels that the rig never runs."""
    with mock.patch("vllm.triton_utils.HAS_TRITON", VERSION >= (0, 34)):
        return arguments.create_engine_config()
