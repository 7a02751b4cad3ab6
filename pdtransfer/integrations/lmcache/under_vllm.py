"""Tells keys.py and copier.py what vLLM knows and LMCache's connector leaves out.

Requests and weights are identified as for our own connector. That takes much of vLLM, so those
modules are imported only once an engine starts.
"""

from __future__ import annotations

import copy
import functools
import logging
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from pdtransfer import contract
from pdtransfer.engine.identity.records import TARGET, Weights
from pdtransfer.errors import ConfigError, PDError
from pdtransfer.integrations.lmcache import compat
from pdtransfer.integrations.lmcache.copier import CHUNK_ORDER, Copier
from pdtransfer.integrations.lmcache.keys import NOTE, Adapter, Identity, Note, digest_of
from pdtransfer.integrations.lmcache.mends import mend
from pdtransfer.integrations.lmcache.settings import names_our_backend, read_model_id
from pdtransfer.integrations.vllm import hooks

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

    from pdtransfer.integrations.vllm.identity.loaded import Loaded

log = logging.getLogger("pdtransfer.vllm")

_VERIFY = "pd_verify_weights"  # It is a method that we give each worker.

_loaded: Loaded | None = None  # It is what this process's worker has loaded.
_notes: WeakKeyDictionary[Request, Note] = WeakKeyDictionary()


@functools.cache
def install() -> None:
    """LMCache swallows what is raised inside its manager, so these hooks stand around it."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    hooks.names_media_for_any_connector = True
    hooks.wrap(WorkerWrapperBase, "init_device", after=lambda _, x: watch_worker(x.worker))
    hooks.wrap(compat.manager_class(), "__init__", before=_will_start, after=_has_started)


def _will_start(manager: Any, config: Any, factory: Any, connector: Any = None) -> None:
    if not (hasattr(factory, "vllm_config") and names_our_backend(config)):
        return
    from pdtransfer.integrations.vllm import support

    if problem := support.model_problem(factory.vllm_config):
        raise ConfigError(f"LMCache's connector cannot serve {problem}")
    if config.remote_serde == "cachegen":
        raise ConfigError("remote_serde: cachegen changes the KV's values; write naive")
    # The default is Python's own hash, for which a client can make two prompts with one key.
    if not config.pre_caching_hash_algorithm.startswith("sha256"):
        config.pre_caching_hash_algorithm = "sha256_cbor"


def _has_started(_: None, manager: Any, config: Any, factory: Any, connector: Any = None) -> None:
    if not (hasattr(factory, "vllm_config") and names_our_backend(config)):
        return
    mend(connector)
    if factory.role == "scheduler":
        _watch_calls_to_workers()
        for method in ("get_num_new_matched_tokens", "update_state_after_alloc"):
            hooks.wrap(connector, method, before=lambda request, *_, **__: _note(request))
    elif _loaded and manager.lmcache_engine:
        _identity_of(factory.vllm_config, _loaded).attach(manager.lmcache_engine)
        give_copier = functools.partial(_give_copier, manager.lmcache_engine)
        hooks.wrap(connector, "register_kv_caches", before=give_copier)


# ---- the scheduler


def _note(request: Request) -> None:
    """Put our note among the request's configs, in the place of any that its client has sent."""
    if request.sampling_params is None:  # LMCache reads no configs of a pooling request.
        return
    if request not in _notes:
        _notes[request] = _read(request)
    extra_args = dict(request.sampling_params.extra_args or {})
    theirs = extra_args.get(contract.FIELD)
    params = dict(theirs) if isinstance(theirs, dict) else {}
    params[NOTE] = _notes[request]
    extra_args[contract.FIELD] = params
    request.sampling_params = copy.copy(request.sampling_params)  # Requests may share theirs.
    request.sampling_params.extra_args = extra_args


def _read(request: Request) -> Note:
    from pdtransfer.integrations.vllm.compat import must_compute
    from pdtransfer.integrations.vllm.identity.weights import adapter_digest
    from pdtransfer.integrations.vllm.scheduler.prompts import extras_of, identify

    adapter = None
    if lora := request.lora_request:
        adapter = Adapter(name=lora.lora_name, number=lora.lora_int_id, digest=adapter_digest(lora))
    if unknown := identify(request):
        log.info("request %r shares no KV, since %s", request.request_id, unknown)
    if unknown or must_compute(request):
        return Note(scope=None, adapter=adapter)
    extras = extras_of(request)
    salt_and_media = [extras.salt, extras.media] if extras else [None, []]
    return Note(scope=digest_of(salt_and_media), adapter=adapter)


@functools.cache
def _watch_calls_to_workers() -> None:
    """Any call may change weights, by a way of its own."""
    from vllm.v1.engine.core import EngineCore

    call = EngineCore.collective_rpc

    @functools.wraps(call)
    def call_and_verify(core: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(core, *args, **kwargs)
        finally:
            if core.vllm_config.kv_transfer_config:
                call(core, _VERIFY)

    EngineCore.collective_rpc = call_and_verify


# ---- a worker


def watch_worker(worker: Any) -> None:
    """Follow what a worker loads. It must not have loaded its model yet."""
    global _loaded
    transfer = worker.vllm_config.kv_transfer_config
    if transfer is None:
        return
    from pdtransfer.integrations.vllm.identity.loaded import Loaded

    if hooks.loaded and hooks.our_settings(transfer):
        loaded = hooks.loaded
    else:
        if worker.device.type == "cpu":
            hooks.watch_packing()
        loaded = Loaded(worker, [read_model_id(compat.vllms_config())])
        hooks.watch_worker(worker, loaded)

    def verify() -> None:
        # An update may make a call for each tensor, and the first change settles it.
        if not loaded.weights()[TARGET].changes:
            loaded.verify()

    setattr(worker, _VERIFY, verify)
    _loaded = loaded


def _give_copier(engine: Any, kv_caches: Mapping[str, torch.Tensor]) -> None:
    try:
        engine.gpu_connector = Copier(plain_layers(kv_caches), engine.metadata)
    except PDError as error:
        compat.stop_engine(error)


def plain_layers(kv_caches: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Only vLLM's kernels for CUDA keep a block as its shape says."""
    from pdtransfer.integrations.vllm.compat import current_platform

    if not current_platform.is_cuda():
        raise ConfigError("LMCache's connector needs an NVIDIA GPU: use PDTransferConnector")
    return list(kv_caches.values())


def _identity_of(vllm: VllmConfig, loaded: Loaded) -> Identity:
    from pdtransfer.engine.identity.names import shown
    from pdtransfer.engine.orders import RequestPrompt
    from pdtransfer.integrations.vllm.identity.facts import fingerprint
    from pdtransfer.model.keys import KeyExtras

    def adapter_in_memory(number: int, digest: str) -> str | None:
        prompt = RequestPrompt(tokens=(), extras=KeyExtras(lora_digest=digest), adapter=number)
        extras = loaded.as_loaded(prompt).extras
        return extras.lora_digest if extras else None

    # Who turns prefix caching off wants no KV reused, so the pool keeps none either.
    identity = Identity(adapter_in_memory, reuse=vllm.cache_config.enable_prefix_caching)
    engine = uuid.uuid4().hex[:8]

    def renew() -> None:
        shares = loaded.weights()
        names = {part: _name_of(x, vllm.parallel_config.world_size) for part, x in shares.items()}
        facts = fingerprint(vllm, weights="", traits={})
        facts["chunk order"] = CHUNK_ORDER
        for part, share in shares.items():
            name = names[part] or f"unknown in engine {engine}, {_why_unknown(share)}"
            facts[f"{part}weights"] = shown(name)
        if shares[TARGET].is_whole and names[TARGET] is None and facts != identity.facts:
            log.warning("no KV is shared, since the weights are %s", facts["weights"])
        identity.renew(facts, is_known=names[TARGET] is not None)

    loaded.listeners.append(renew)
    renew()
    return identity


def _name_of(weights: Weights, world: int) -> str | None:
    """Return None for weights that have changed, since LMCache's connector would send on what
    vLLM's prefix cache holds of the earlier ones. A checksum covers only one rank's share."""
    if weights.changes:
        return None
    return weights.origin or (weights.checksum if world == 1 else None)


def _why_unknown(weights: Weights) -> str:
    if weights.changes:
        return "as they have changed: restart it, or use PDTransferConnector"
    if weights.is_whole:
        return "as their files cannot be read: set pd_model_id"
    return "as they are not all in memory"
