"""How much more the engine can take. Its ranks tell that to whoever pings them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pdtransfer.contract import RequestParams
from pdtransfer.core.messages import Room
from pdtransfer.engine.scheduler.demand import Demand
from pdtransfer.integrations.vllm import compat

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


class RoomGauge:
    """The gauge hears of each change to a request, so a step costs nothing for those that wait."""

    def __init__(self, vllm: VllmConfig, kv: KVCacheConfig, pool: BlockPool) -> None:
        self._seats = vllm.scheduler_config.max_num_seqs
        self._step_tokens = vllm.scheduler_config.max_num_batched_tokens
        self._kv_tokens = compat.kv_tokens(vllm, kv)
        # A recurrent state is kept at so few places that much of a history may be computed again.
        has_state = any(map(compat.is_state, kv.kv_cache_groups))
        self._caches_prefixes = bool(vllm.cache_config.enable_prefix_caching) and not has_state
        self._pool = pool
        self._demand = Demand()

    def add(self, request: Request, *, is_awaited: bool) -> None:
        origin = RequestParams.read(request.kv_transfer_params).pd_origin
        self._demand.add(request.request_id, origin)
        self.waits(request, is_awaited=is_awaited)

    def waits(self, request: Request, *, is_awaited: bool) -> None:
        """The request has no blocks. Its KV comes from a peer, or else is computed here."""
        tokens = request.num_tokens
        self._demand.update(
            request.request_id, backlog=0 if is_awaited else tokens, unplaced=tokens
        )

    def loads(self, request: Request, end: int) -> None:
        """The request has blocks for its first `end` tokens, which are being loaded."""
        rest = request.num_tokens - end
        # Each loaded request computes its last token, which is no more than a step of decoding.
        self._demand.update(request.request_id, backlog=rest if rest > 1 else 0, unplaced=rest)

    def runs(self, request: Request, scheduled: int) -> None:
        """The step that is being planned computes so many of the request's tokens."""
        computed = request.num_computed_tokens
        # An earlier step may still be under way too.
        backlog = request.num_prompt_tokens - computed + request.num_in_flight_tokens
        unplaced = request.num_tokens - computed - scheduled
        self._demand.update(request.request_id, backlog=max(backlog, 0), unplaced=max(unplaced, 0))

    def finished(self, request: Request) -> None:
        self._demand.remove(request.request_id)

    def room(self, *, is_paused: bool) -> Room:
        blocks = self._pool.num_gpu_blocks - 1  # One is vLLM's null block.
        free_tokens = self._kv_tokens * self._pool.get_num_free_blocks() // blocks
        return Room(
            seats=self._seats,
            step_tokens=self._step_tokens,
            kv_tokens=self._kv_tokens,
            free_tokens=free_tokens - self._demand.unplaced,
            is_paused=is_paused,
            caches_prefixes=self._caches_prefixes,
            tallies=self._demand.tallies(),
        )
