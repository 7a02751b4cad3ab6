"""vLLM's NIXL connectors, with three aids that give them their best showing.

vllm-router 0.1.17 calls both engines at once in the push mode, but sends no `transfer_id`, without
which vLLM 0.36 computes the prompt again. So the id is made here, from the request's own.

NIXL's progress thread spins, which takes half of an engine that has one core. On a CPU it sleeps
until it has an event, as ours does.

NIXL joins blocks only where they ascend on both sides, and vLLM frees a request's in reverse. So a
push's time rises and falls with each lap of the cache, by 50 ms at 8,192 tokens. A request with the
param `order_blocks` puts the free blocks back in a new engine's order.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import nixl as stock
from vllm.platforms import current_platform

_LONGEST_SLEEP_US = 100_000

NixlConnector = stock.NixlConnector


class NixlPushConnector(stock.NixlPushConnector):
    def on_new_request(self, request: Any) -> None:
        if request.kv_transfer_params == {"order_blocks": True}:
            request.kv_transfer_params = None
            free = self._kv_cache_manager.block_pool.free_block_queue
            blocks = free.popleft_n(free.num_free_blocks)
            free.append_n(sorted(blocks, key=lambda block: block.block_id))
        elif request.kv_transfer_params:
            # The router gives both engines one id, to which each adds a random suffix.
            routers_id = request.request_id.rpartition("-")[0]
            request.kv_transfer_params.setdefault("transfer_id", routers_id)
        super().on_new_request(request)


def _let_progress_threads_sleep() -> None:
    bindings: Any = import_module("nixl._bindings")  # vLLM must be the first to import NIXL.
    new_agent = bindings.nixlAgent

    def new_sleeping_agent(name: str, config: Any) -> Any:
        config.pthrDelay = _LONGEST_SLEEP_US
        return new_agent(name, config)

    bindings.nixlAgent = new_sleeping_agent


if current_platform.is_cpu():
    _let_progress_threads_sleep()
