"""The events that vLLM tells no connector of. Here alone, its own methods are wrapped to see them.

- A worker starts: our pools must take their GPU memory before vLLM sizes its cache from the rest.
- A worker's weights or LoRA adapters change: KV from before must not be served.
- The prefix cache is reset without `reset_connector`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

    from pdtransfer.integrations.vllm.identity.loaded import Loaded

CONNECTOR = "PDTransferConnector"

# What this process's worker has loaded. Like vLLM's own connector, there is one for a process.
loaded: Loaded | None = None


@functools.cache
def install() -> None:
    """From now on, watch each worker of this process whose engine uses our connector."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def started(wrapper: Any) -> None:
        global loaded
        if settings := our_settings(wrapper.vllm_config.kv_transfer_config):
            from pdtransfer.integrations.vllm.identity.loaded import Loaded  # it imports much

            loaded = Loaded()
            loaded.reserve(wrapper.worker.device, settings)
            watch_worker(wrapper.worker, loaded)

    _wrap(WorkerWrapperBase, "init_device", after=lambda _, wrapper: started(wrapper))


def our_settings(transfer: KVTransferConfig | None) -> list[KVTransferConfig]:
    """The settings of each of our connectors in an engine, alone or inside MultiConnector."""
    if transfer is None:
        return []
    if transfer.kv_connector == CONNECTOR:
        return [transfer]
    inner = transfer.kv_connector_extra_config.get("connectors", ())
    inner = inner if transfer.kv_connector == "MultiConnector" else ()
    return [ours for each in inner for ours in our_settings(type(transfer)(**each))]


def watch_worker(worker: Any, loaded: Loaded) -> None:
    def reloaded(_: object, weights_iterator: object = None, *args: Any, **kwargs: Any) -> None:
        loaded.end_update(from_files=weights_iterator is None)

    def watch_adapters(*args: Any, **kwargs: Any) -> None:
        if manager := getattr(worker.model_runner, "lora_manager", None):
            loaded.adapter_ids = manager.list_adapters
            _wrap(manager, "_load_adapter", after=lambda _, lora: loaded.adapter_loaded(lora))

    _wrap(worker, "load_model", after=watch_adapters)
    _wrap(worker, "reset_weights", before=loaded.begin_update)
    _wrap(worker, "reload_weights", before=loaded.begin_update, after=reloaded)
    _wrap(worker, "start_weight_update", after=lambda _: loaded.begin_update())
    _wrap(worker, "start_draft_weight_update", after=lambda _: loaded.begin_update(draft=True))
    _wrap(worker, "finish_weight_update", after=lambda _: loaded.end_update(from_files=False))


def watch_prefix_cache(manager: Any, before: Callable[[], None], done: Callable[[], None]) -> None:
    """`done` is called only if the reset succeeds, which takes all blocks to be free."""
    _wrap(manager, "reset_prefix_cache", before, lambda success: done() if success else None)


def _wrap(
    owner: Any,
    name: str,
    before: Callable[[], None] | None = None,
    after: Callable[..., None] | None = None,
) -> None:
    """`after` gets the method's result, and then its arguments."""
    method = getattr(owner, name, None)
    if method is None:  # another platform's worker may not offer it
        return

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if before:
            before()
        result = method(*args, **kwargs)
        if after:
            after(result, *args, **kwargs)
        return result

    setattr(owner, name, wrapper)
