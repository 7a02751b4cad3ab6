"""The connector's side in vLLM's scheduler. It owns no memory and no socket."""

from __future__ import annotations

import logging
import re
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from vllm.v1.request import RequestStatus

from pdtransfer.errors import UsageError
from pdtransfer.integrations.vllm.loads import Loads
from pdtransfer.integrations.vllm.orders import Orders, Ports
from pdtransfer.integrations.vllm.params import Place, read_origin, read_target
from pdtransfer.integrations.vllm.prompts import transferred_tokens
from pdtransfer.integrations.vllm.saves import Saves

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")

_UNSERVED = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)


class Scheduler:
    def __init__(
        self, vllm: VllmConfig, cache: KVCacheConfig, pool: BlockPool, ranks: list[Ports]
    ) -> None:
        transfer = vllm.kv_transfer_config
        self._engine_id = sha256(transfer.engine_id.encode()).hexdigest()[:16]
        self._senders = [list(rank.sender) for rank in ranks if rank.sender]
        self._receivers = [rank.receiver for rank in ranks if rank.receiver]
        self._loads = Loads(len(ranks), vllm.cache_config.enable_prefix_caching)
        self._saves = Saves(cache, pool)
        self._orders = Orders()
        self._replies: dict[str, dict[str, Any]] = {}
        self._busy_ranks = 0
        # vLLM marks a data-parallel rank in the id, and for a dense model nowhere else.
        self._shares_url = bool(re.search(r"_dp\d+$", transfer.engine_id)) and not (
            vllm.parallel_config.data_parallel_external_lb
        )
        if self._receivers and transfer.kv_load_failure_policy == "fail":
            log.warning(
                "kv_load_failure_policy is 'fail', so a failed transfer fails its request. Add "
                '"kv_load_failure_policy": "recompute" to --kv-transfer-config to compute it here.'
            )
        if self._receivers and self._shares_url:
            log.warning(
                "these data-parallel ranks share one URL, so a proxy cannot know which of them "
                "will decode: use the held flow, or --data-parallel-external-lb"
            )

    @property
    def is_busy(self) -> bool:
        return self._busy_ranks > 0

    def add(self, request: Request) -> None:
        try:
            self._read(request, _params(request))
        except ValueError as error:
            log.warning(
                "request %r is computed here, and nothing is transferred: kv_transfer_params: %s",
                *(request.request_id, error),
            )

    def offer(self, request: Request, computed: int) -> int | None:
        return self._loads.offer(request, computed, self._orders)

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        self._loads.allocated(request, blocks, tokens, self._orders)

    def step(self, output: SchedulerOutput) -> Orders:
        orders, self._orders = self._orders, Orders()
        self._saves.step(output, orders)
        return orders

    def update(self, output: KVConnectorOutput) -> None:
        if report := output.kv_connector_worker_meta:
            self._busy_ranks += report.busy
            for name, answers in report.found.items():
                self._loads.answered(name, answers)
        for name in output.finished_recving or ():
            self._loads.ended(name)
        for name in output.finished_sending or ():
            self._saves.packed(name)

    def finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        served = request.status not in _UNSERVED
        self._loads.finished(request, self._orders)
        keep_blocks = self._saves.finished(request.request_id, served, self._orders)
        reply = self._replies.pop(request.request_id, {})
        if "ret_first_tok" in _params(request) and request.num_output_tokens:
            reply["first_tok"] = request.output_token_ids[0]
        return keep_blocks, reply if served and reply else None

    def _read(self, request: Request, params: dict[str, Any]) -> None:
        name, place = request.request_id, Place.of(request.request_id)
        if params.get("pd_describe"):
            self._replies[name] = self._describe()
        elif params.get("do_remote_decode") or params.get("disagg_spec") is not None:
            if not self._senders:
                raise UsageError("they ask for a prefiller, but this engine only receives")
            spec = read_target(params, place, transferred_tokens(request), self._engine_id)
            if spec and not place.sample:
                self._saves.add(request, spec)
            if spec and spec.flow == "held":
                self._replies[name] = {
                    "do_remote_prefill": True,
                    "do_remote_decode": False,
                    "pd_req_id": spec.req_id,
                    "pd_sources": self._senders,
                }
        elif params.get("do_remote_prefill"):
            if not self._receivers:
                raise UsageError("they ask for a decoder, but this engine only sends")
            if origin := read_origin(params, place):
                self._loads.add(request, place.family, origin)
        elif self._receivers:
            self._loads.add(request, place.family, None)

    def _describe(self) -> dict[str, Any]:
        if not self._receivers or self._shares_url:
            return {"pd_engine": {"role": "sender"}} if self._senders else {}
        hosts, init_ports, alloc_ports = map(list, zip(*self._receivers, strict=True))
        engine = {
            "role": "both" if self._senders else "receiver",
            "receiver_host": hosts,
            "receiver_init_port": init_ports,
            "receiver_alloc_port": alloc_ports,
        }
        return {"pd_engine": engine}


def _params(request: Request) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}
