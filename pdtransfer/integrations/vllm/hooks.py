"""The events that vLLM tells no connector of. Here alone, its own methods are wrapped to see them.

- The API process names a request's media: only a hash of its content may be a key.
- A worker starts: our pools must take their GPU memory before vLLM sizes its cache from the rest.
- A worker's weights or LoRA adapters change, or may have: KV from before must not be served.
- The prefix cache is reset without `reset_connector`, or with it only because the engine pauses.

A vLLM that lacks one of these methods is refused, since the event would go unseen.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from pdtransfer.errors import ConfigError

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

    from pdtransfer.integrations.vllm.identity.loaded import Loaded

CONNECTOR = "PDTransferConnector"
_WATCHERS = "pd_watchers"  # It is an attribute of the scheduler's KV cache manager.

# What this process's worker has loaded. Like vLLM's own connector, there is one for a process.
loaded: Loaded | None = None
# Our back end for LMCache sets it, since that identifies the requests of LMCache's connector.
names_media_for_any_connector = False


class EngineWatcher(Protocol):
    is_pausing: bool

    def will_reset_prefix_cache(self) -> None: ...
    def has_reset_prefix_cache(self) -> None: ...
    def has_called_workers(self) -> None: ...
    def has_woken(self) -> None: ...
    def has_weight_version(self, version: str) -> None: ...


@functools.cache
def install() -> None:
    """From now on, watch each part of this process that belongs to an engine with our connector."""
    from vllm.renderers.base import BaseRenderer
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    _watch_media(BaseRenderer, InputProcessor)
    wrap(WorkerWrapperBase, "init_device", after=lambda _, wrapper: _worker_started(wrapper))


def our_settings(transfer: KVTransferConfig | None) -> list[KVTransferConfig]:
    """Return the settings of each of our connectors, alone or inside MultiConnector."""
    if transfer is None:
        return []
    if transfer.kv_connector == CONNECTOR:
        return [transfer]
    if transfer.kv_connector != "MultiConnector":
        return []
    inner = transfer.kv_connector_extra_config.get("connectors", ())
    return [ours for each in inner for ours in our_settings(type(transfer)(**each))]


# ---- the API process


def _names_media(vllm: Any) -> bool:
    transfer = vllm.kv_transfer_config
    return bool(our_settings(transfer) or (transfer and names_media_for_any_connector))


def _watch_media(renderer_class: Any, input_processor_class: Any) -> None:
    from pdtransfer.integrations.vllm.identity import media

    # Other engines pass through these wrappers too, so none is installed unless all fit.
    name_media = checked_method(
        renderer_class, "_process_mm_uuids", "mm_data mm_data_items mm_uuid_items"
    )
    checked_method(renderer_class, "_process_multimodal", "prompt mm_data mm_uuids")
    checked_method(input_processor_class, "process_inputs", "request_id prompt")

    def name_by_content(
        renderer: Any, mm_data: Any, mm_data_items: Any, mm_uuid_items: Any, *rest: Any, **more: Any
    ) -> Any:
        """With its own caches off, vLLM would save the hashing and count the items instead."""
        named = name_media(renderer, mm_data, mm_data_items, mm_uuid_items, *rest, **more)
        return mm_uuid_items if _names_media(renderer.config) else named

    def rendered(
        result: Any, renderer: Any, prompt: Any, mm_data: Any, mm_uuids: Any, *_: Any, **__: Any
    ) -> None:
        if _names_media(renderer.config):
            media.note_hashed(result, mm_data, mm_uuids or {})

    def processed(
        request: Any, processor: Any, request_id: str, prompt: Any, *_: Any, **__: Any
    ) -> None:
        if request.mm_features and _names_media(processor.vllm_config):
            media.pass_on(request, prompt, processor.model_config)

    renderer_class._process_mm_uuids = name_by_content
    wrap(renderer_class, "_process_multimodal", after=rendered)
    wrap(input_processor_class, "process_inputs", after=processed)


# ---- a worker


def _worker_started(wrapper: Any) -> None:
    global loaded
    transfer = wrapper.vllm_config.kv_transfer_config
    if not (settings := our_settings(transfer)):
        return
    # These import much, which the plugin should not.
    from pdtransfer.integrations.vllm import support
    from pdtransfer.integrations.vllm.identity.loaded import Loaded
    from pdtransfer.integrations.vllm.settings import read_config

    configs = [read_config(each) for each in settings]
    for config in configs:  # Inside MultiConnector, ours never sees the outer settings.
        support.check_transfer(transfer, config)
    if wrapper.worker.device.type == "cpu":
        watch_packing()
    loaded = Loaded(wrapper.worker, configs)
    watch_worker(wrapper.worker, loaded)


@functools.cache
def watch_packing() -> None:
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    from pdtransfer.engine.identity.parameters import note_before_packing

    def will_pack(method: Any, layer: Any) -> None:
        note_before_packing(layer)

    wrap(UnquantizedLinearMethod, "process_weights_after_loading", before=will_pack)


def watch_worker(worker: Any, loaded: Loaded) -> None:
    def has_loaded(*_: Any, **__: Any) -> None:
        loaded.has_loaded()
        if manager := getattr(worker.model_runner, "lora_manager", None):
            loaded.adapter_ids = manager.list_adapters
            wrap(
                manager,
                "_load_adapter",
                before=loaded.will_load_adapter,
                after=lambda _, lora: loaded.has_loaded_adapter(lora),
            )

    def will_reload(
        weights_iterator: object = None, weights_path: str | None = None, *_: Any, **__: Any
    ) -> None:
        loaded.begin_update()
        loaded.will_load(weights_path)

    def has_reloaded(_: object, weights_iterator: object = None, *__: Any, **___: Any) -> None:
        loaded.end_update(from_files=weights_iterator is None)

    wrap(worker, "load_model", before=lambda *_, **__: loaded.will_load(), after=has_loaded)
    wrap(worker, "compile_or_warm_up_model", after=lambda _: loaded.has_warmed_up())
    wrap(worker, "reload_weights", before=will_reload, after=has_reloaded)
    wrap(worker, "start_weight_update", after=lambda _: loaded.begin_update())
    wrap(worker, "start_draft_weight_update", after=lambda _: loaded.begin_update())
    wrap(worker, "finish_weight_update", after=lambda _: loaded.end_update(from_files=False))
    wrap(worker, "sleep", before=lambda *_, **__: loaded.will_sleep())
    wrap(worker, "wake_up", after=lambda _, tags=None: loaded.has_woken(tags))


# ---- the scheduler's process


def watch_engine(manager: Any, watcher: EngineWatcher) -> None:
    """`manager` is the KV cache manager, by which an engine core finds its own watchers."""
    from vllm.v1.engine.core import EngineCore

    def has_reset(success: bool) -> None:
        if success:  # It takes all blocks to be free.
            watcher.has_reset_prefix_cache()

    _watch_cores(EngineCore)
    setattr(manager, _WATCHERS, [*getattr(manager, _WATCHERS, ()), watcher])
    wrap(manager, "reset_prefix_cache", before=watcher.will_reset_prefix_cache, after=has_reset)


@functools.cache
def _watch_cores(core_class: Any) -> None:
    def watchers(core: Any) -> list[EngineWatcher]:
        """While an engine starts, it calls its workers before it has a scheduler."""
        manager = getattr(getattr(core, "scheduler", None), "kv_cache_manager", None)
        return getattr(manager, _WATCHERS, [])

    def will_call_workers(core: Any, *_: Any, **__: Any) -> None:
        for watcher in watchers(core):  # A call that fails may have changed weights too.
            watcher.has_called_workers()

    def has_called_workers(_: object, core: Any, *__: Any, **___: Any) -> None:
        will_call_workers(core)  # The quiet that the scheduler waits for begins only now.

    def wakes(core: Any, *_: Any, **__: Any) -> None:
        for watcher in watchers(core):
            watcher.has_woken()

    def is_versioned(_: object, core: Any, weight_version: str) -> None:
        for watcher in watchers(core):
            watcher.has_weight_version(weight_version)

    reset_caches = checked_method(core_class, "_reset_caches")

    @functools.wraps(reset_caches)
    def reset_for_a_pause(core: Any, *args: Any, **kwargs: Any) -> None:
        for watcher in watchers(core):
            watcher.is_pausing = True
        try:
            reset_caches(core, *args, **kwargs)
        finally:
            for watcher in watchers(core):
                watcher.is_pausing = False

    core_class._reset_caches = reset_for_a_pause
    wrap(core_class, "collective_rpc", before=will_call_workers, after=has_called_workers)
    wrap(core_class, "wake_up", before=wakes)
    wrap(core_class, "set_weight_version", after=is_versioned)


def checked_method(owner: Any, name: str, first_parameters: str = "") -> Any:
    """Return a method of vLLM's, or raise if it is missing or begins with other parameters."""
    method = getattr(owner, name, None)
    wanted = first_parameters.split()
    if method is None or list(inspect.signature(method).parameters)[1:][: len(wanted)] != wanted:
        kind = owner if isinstance(owner, type) else type(owner)
        raise ConfigError(
            f"{CONNECTOR} must watch vLLM's {kind.__name__}.{name}, which is missing or has "
            "changed, or it could serve wrong KV: install a vLLM that it supports, or a newer "
            "pdtransfer."
        )
    return method


def wrap(
    owner: Any,
    name: str,
    before: Callable[..., None] | None = None,
    after: Callable[..., None] | None = None,
) -> None:
    """`before` gets the method's arguments, and `after` its result and then those."""
    method = checked_method(owner, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if before:
            before(*args, **kwargs)
        result = method(*args, **kwargs)
        if after:
            after(result, *args, **kwargs)
        return result

    setattr(owner, name, wrapper)
