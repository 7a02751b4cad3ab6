"""vLLM's NIXL connectors, with two repairs that give them their best showing.

vllm-router 0.1.17 calls both engines at once in the push mode, but sends no `transfer_id`, without
which vLLM 0.36 computes the prompt again. So the id is made here, from the request's own.

NIXL's progress thread spins, which takes half of an engine that has one core. On a CPU it sleeps
until it has an event, as ours does.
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
        if request.kv_transfer_params:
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
