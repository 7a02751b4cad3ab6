"""The connector's side in vLLM's scheduler."""

from __future__ import annotations

import logging
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from pdtransfer.config import PDConfig
from pdtransfer.errors import UsageError
from pdtransfer.integrations.vllm import hooks
from pdtransfer.integrations.vllm.compat import RequestStatus
from pdtransfer.integrations.vllm.loads import Loads
from pdtransfer.integrations.vllm.offload.scheduler import Offload
from pdtransfer.integrations.vllm.orders import Greeting, Orders, Report
from pdtransfer.integrations.vllm.params import Place, read_origin, read_target
from pdtransfer.integrations.vllm.pins import Pins
from pdtransfer.integrations.vllm.prompts import transferred_tokens
from pdtransfer.integrations.vllm.saves import Saves
from pdtransfer.integrations.vllm.settings import is_data_parallel, uses_cache
from pdtransfer.integrations.vllm.weights import adapter_digest

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")

_UNSERVED = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)


class Scheduler:
    def __init__(
        self, vllm: VllmConfig, cache: KVCacheConfig, config: PDConfig, manager: KVCacheManager
    ) -> None:
        transfer = vllm.kv_transfer_config
        self._engine_id = sha256(transfer.engine_id.encode()).hexdigest()[:16]
        self._sends, self._receives = config.pd_role != "receiver", config.pd_role != "sender"
        self._manager, self._prefix_caching = manager, vllm.cache_config.enable_prefix_caching
        self._greetings: dict[int, Greeting] = {}  # each rank's latest
        self._generation = 0  # of the ranks' weights
        self._adapters: dict[tuple[str, str], str | None] = {}  # digests, by name and path
        self._is_ready = False  # every rank has greeted
        # Another connector, such as NixlConnector, answers do_remote_decode and do_remote_prefill.
        self.cedes_held_flow = False
        self.pins = Pins(manager.block_pool)
        self._loads, self._saves = Loads(self._prefix_caching), Saves(cache, self.pins)
        caching = uses_cache(config)
        self.offload = Offload(vllm, cache, config, manager, self.pins) if caching else None
        self._from_cache = self._by_layer = False  # the last offer
        address = self.offload.address if self.offload else None
        self._orders = Orders(greet=True, cache_address=address)
        self._admits_none = False  # in the next step
        hooks.watch_prefix_cache(manager, self._unpin_for_reset, self._reset_pools)
        self._held_ids: dict[str, str] = {}
        self._busy_ranks = 0
        self._shares_url = (
            is_data_parallel(vllm) and not vllm.parallel_config.data_parallel_external_lb
        )
        if self._receives and transfer.kv_load_failure_policy == "fail":
            log.warning(
                "kv_load_failure_policy is 'fail', so a failed transfer fails its request. Add "
                '"kv_load_failure_policy": "recompute" to --kv-transfer-config to compute it here.'
            )
        if self._receives and self._shares_url:
            log.warning(
                "these data-parallel ranks share one URL, so a proxy cannot know which of them "
                "will decode: use the held flow, or --data-parallel-external-lb"
            )

    @property
    def is_busy(self) -> bool:
        caching = self.offload is not None and self.offload.is_busy
        return self._busy_ranks > 0 or not self._is_ready or self._orders.reset or caching

    def add(self, request: Request) -> None:
        if self.offload:
            self.offload.saves.add(request)
        if lora := request.lora_request:
            name, digest = (lora.lora_name, lora.lora_path), adapter_digest(lora)
            if digest and self._adapters.setdefault(name, digest) != digest:
                self._adapters[name] = digest
                self._evict_prefix_cache()
        try:
            self._read(request, _params(request))
        except ValueError as error:
            log.warning(
                "request %r is computed here, and nothing is transferred: kv_transfer_params: %s",
                *(request.request_id, error),
            )

    def may_load(self, request: Request) -> bool:
        cacheable = self.offload is not None and self.offload.loads.may_hit(request)
        return request.request_id in self._loads or cacheable

    def offer(self, request: Request, computed: int) -> tuple[int | None, bool]:
        """How many tokens can be loaded, or None for "ask again"; and whether asynchronously."""
        offload, self._from_cache = self.offload, False
        if not self._is_ready or self._admits_none:
            return None, False
        # vLLM's prefix cache offers blocks as soon as their layer-wise load is scheduled.
        if offload and any(computed > start for start in offload.loads.unverified.values()):
            return None, False
        sent = self._loads.offer(request, computed, self._orders)
        if offload is None or self._awaits_transfer(request, sent):
            return sent, bool(sent)
        cached = offload.loads.offer(request, computed)
        if sent is None or cached is None:
            return None, False
        if cached <= sent:
            return sent, bool(sent)
        self._from_cache = True
        # Not by layer for a prefill that is sent on: what has left cannot be taken back.
        left = request.num_tokens - computed - cached
        self._by_layer = offload.loads_by_layer(left) and request.request_id not in self._saves
        return cached, not self._by_layer

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        """If there are `tokens`, they are those of the last offer."""
        if self.offload and tokens and self._from_cache:
            self.offload.loads.load(request, blocks, tokens, self._by_layer, self._orders)
            tokens = 0
        elif self.offload:
            self.offload.loads.forget(request.request_id)
        self._loads.allocated(request, blocks, tokens, self._orders)

    def step(self, output: SchedulerOutput) -> Orders:
        orders, self._orders = self._orders, Orders()
        self._saves.step(output, orders)
        if self.offload:
            self.offload.step(output, orders)
        self.pins.step(output)
        orders.generation, self._admits_none = self._generation, False
        return orders

    def reset(self) -> bool:
        """vLLM's reset of its connector, which empties the cache as well as the pools."""
        self._reset_pools()
        return self.offload is None or self.offload.reset()

    def update(self, output: KVConnectorOutput) -> None:
        report = output.kv_connector_worker_meta or Report()
        self._busy_ranks += report.busy
        if report.greetings:
            self._greet(report.greetings)
        for name, answers in report.found.items():
            self._loads.answered(name, answers)
        if self.offload:
            self.offload.update(report, output.finished_recving or set())
        for name in output.finished_recving or ():
            self._loads.ended(name)
        for name in output.finished_sending or ():
            self._saves.packed(name)

    def finished(self, request: Request) -> tuple[bool, dict[str, Any] | None]:
        served = request.status not in _UNSERVED
        self._loads.finished(request, self._orders)
        keep_blocks = self._saves.finished(request.request_id, served, self._orders)
        if self.offload:
            self.offload.finished(request.request_id)
        reply = self._describe() if served and _params(request).get("pd_describe") else {}
        if held_id := self._held_ids.pop(request.request_id, None):
            reply = {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                "pd_req_id": held_id,
                "pd_sources": [list(x.ports.sender) for x in self._ranks if x.ports.sender],
            }
        if "ret_first_tok" in _params(request) and request.num_output_tokens:
            reply["first_tok"] = request.output_token_ids[0]
        return keep_blocks, reply if served and reply else None

    @property
    def _ranks(self) -> list[Greeting]:
        return [self._greetings[rank] for rank in sorted(self._greetings)]

    def _greet(self, greetings: list[Greeting]) -> None:
        self._greetings |= {each.rank: each for each in greetings}
        ranks = self._ranks
        generations = {each.identity.generation for each in ranks}
        if len(ranks) < ranks[0].world or len(generations) > 1:
            return
        if self._is_ready:
            self._loads.reset()
            self._evict_prefix_cache()
        self._is_ready, self._loads.ranks, self._generation = True, len(ranks), generations.pop()
        if self.offload:
            self.offload.connect(ranks)

    def _reset_pools(self) -> None:
        self._orders.reset = self._admits_none = True
        self._loads.reset()

    def _unpin_for_reset(self) -> None:
        self.pins.release_preempted()
        self._admits_none = True

    def _evict_prefix_cache(self) -> None:
        """vLLM's hashes do not see new weights, and a stale hit would be sent on and saved."""
        self._manager.evict_blocks(set(range(self._manager.block_pool.num_gpu_blocks)))

    def _awaits_transfer(self, request: Request, offered: int | None) -> bool:
        """A transfer brings all of the prompt, and the cache only its whole chunks."""
        if self._loads.awaits_transfer(request.request_id):
            return offered != 0
        return self.cedes_held_flow and bool(_params(request).get("do_remote_prefill"))

    def _read(self, request: Request, params: dict[str, Any]) -> None:
        name, place = request.request_id, Place.of(request.request_id)
        if params.get("pd_describe"):
            return
        if self.cedes_held_flow and not params.keys() & {"disagg_spec", "pd_req_id"}:
            params = {}
        if params.get("do_remote_decode") or params.get("disagg_spec") is not None:
            if not self._sends:
                raise UsageError("they ask for a prefiller, but this engine only receives")
            spec = read_target(params, place, transferred_tokens(request), self._engine_id)
            if spec and not place.sample:
                self._saves.add(request, spec)
            if spec and spec.flow == "held":
                self._held_ids[name] = spec.req_id
        elif params.get("do_remote_prefill"):
            if not self._receives:
                raise UsageError("they ask for a decoder, but this engine only sends")
            if origin := read_origin(params, place):
                self._loads.add(request, place.family, origin)
        elif self._receives and (self._prefix_caching or not place.sample):
            self._loads.add(request, place.family, None)

    def _describe(self) -> dict[str, Any]:
        if not self._receives or self._shares_url:
            return {"pd_engine": {"role": "sender"}} if self._sends else {}
        receivers = [each.ports.receiver for each in self._ranks if each.ports.receiver]
        hosts, init_ports, alloc_ports = map(list, zip(*receivers, strict=True))
        engine = {
            "role": "both" if self._sends else "receiver",
            "receiver_host": hosts,
            "receiver_init_port": init_ports,
            "receiver_alloc_port": alloc_ports,
        }
        return {"pd_engine": engine}


def _params(request: Request) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}
