"""A running sender, for whoever drives it: `Sender`, and LMCache's back end."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from time import monotonic
from typing import Any

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core import messages as wire
from pdtransfer.core.base import SendFuture
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.core.send.outbound import Outbound, Step
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import Cancelled
from pdtransfer.memory.paged import PagedKV
from pdtransfer.model.keys import Prompt
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.endpoint import Endpoint
from pdtransfer.runtime.process import this_process

# On the host a pack blocks the loop, and what it wrote should still be in cache for the write.
_HOST_BATCH_BYTES = 8 << 20
# On a GPU all batches are launched at once, and the first is written while the next is packed.
_GPU_BATCH_BYTES = 256 << 20


class Sending(Endpoint[SenderMachine]):
    role = "sender"

    def __init__(
        self, config: PDConfig, layout: Layout, device: torch.device, kv: Sequence[PagedKV] = ()
    ) -> None:
        super().__init__(config, layout, device, kv)
        layers = max(len(layout.layer_ids), 1)
        link = self.mover.link
        self.layer_groups = min(config.pd_layer_groups, layers) if config.use_layerwise else 1
        self._query_port = 0
        # For callers that have no handle, and name their request again at each step.
        self._unfinished: dict[Hashable, tuple[Outbound, Any]] = {}
        self._sweep_at = 0.0
        on_host = device.type == "cpu"
        batch_bytes = _HOST_BATCH_BYTES if on_host else _GPU_BATCH_BYTES
        batch_chunks = max(1, batch_bytes // layout.page_bytes)
        with self.loop.setting_up():
            machine = SenderMachine(
                wire.Hello(
                    version=wire.VERSION,
                    boot=link.name,
                    layout=layout,
                    bands=self.layer_groups,
                    process=this_process(),
                ),
                link.greeting,
                self.limits,
                pages=self.pool.pages,
                batch_chunks=batch_chunks,
                packing_chunks=batch_chunks if on_host else None,
                refusal=self.dialling.receiver_refusal,
                compression=self.compression,
            )
            self.start(machine)

    def new_request(self, spec: TransferSpec, prompt: Prompt | None) -> Outbound:
        reports_failures = spec.report_failures or self.config.pd_notify_failures
        request = Outbound(
            spec=spec,
            prompt=prompt,
            addresses=list(spec.addresses),
            proxy=self._proxy(spec),
            reports_failures=reports_failures,
        )
        request.total_tokens = spec.total_tokens or 0
        if request.proxy and (refusal := self.dialling.proxy_refusal(*request.proxy)):
            request.proxy = None
            request.refusal = refusal
        return request

    def new_step(self, end_token: int, ends_prompt: bool, layer_groups: int) -> Step:
        """One that follows the work which is now on the calling thread's CUDA stream."""
        size = self.layout.chunk_tokens
        chunks = self.layout.chunks(end_token) if ends_prompt else end_token // size
        is_last = ends_prompt and layer_groups == self.layer_groups
        self.loop.check_open()
        event = self.mover.record_event() if layer_groups else None
        future = self.loop.track(SendFuture())
        return Step(
            end_token=end_token,
            chunks=chunks,
            layer_groups=layer_groups,
            ends_prompt=ends_prompt,
            is_last=is_last,
            event=event,
            future=future,
        )

    def query_address(self) -> tuple[str, int]:
        self.loop.check_open()
        if not self._query_port:
            with self.loop.machine_lock():
                self._query_port = self._query_port or self.listen("pd_peer_query_port")
            self.loop.wake()
        return self.host, self._query_port

    def cancel(self, which: Outbound | TransferSpec | str) -> None:
        """One request, or those with this spec or id. On return their blocks may be reused."""
        with self.loop.machine_lock() as now:
            if isinstance(which, Outbound):
                meant = [which]
            else:
                meant = [each for each in self.machine.requests if _is_meant(each, which)]
                for name, (request, _) in list(self._unfinished.items()):
                    if _is_meant(request, which):
                        self._unfinished.pop(name, None)
            for request in meant:
                self.machine.fail(request, Cancelled("cancelled by the sender"), now)
        self.mover.fence()

    def recall(self, name: Hashable) -> Any:
        """What `remember` was given for that name, or None."""
        return self._unfinished.get(name, (None, None))[1]

    def remember(self, name: Hashable, request: Outbound, state: object | None) -> None:
        """Keep a caller's state for a request that has steps to come, or with None drop it.

        A failed request is kept for a while too, so that its later steps fail alike.
        """
        if state is None:
            self._unfinished.pop(name, None)
            return
        self._unfinished[name] = request, state
        if (now := monotonic()) >= self._sweep_at:
            self._sweep_at = now + self.limits.heartbeat_s
            for each, (other, _) in list(self._unfinished.items()):
                if other.is_over and now >= other.deadline + self.limits.progress_s:
                    self._unfinished.pop(each, None)

    def _proxy(self, spec: TransferSpec) -> tuple[str, int] | None:
        config = self.config
        if spec.proxy_host and spec.proxy_port:
            return spec.proxy_host, spec.proxy_port
        if config.pd_skip_proxy_notification or spec.flow == "held":
            return None
        if config.pd_proxy_host and config.pd_proxy_port:
            return config.pd_proxy_host, config.pd_proxy_port
        return None


def _is_meant(request: Outbound, which: str | TransferSpec) -> bool:
    if isinstance(which, TransferSpec):
        return request.spec.identity == which.identity
    return request.spec.req_id == which
