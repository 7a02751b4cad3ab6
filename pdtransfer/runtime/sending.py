"""A running sender. `Sender` adds the engine's blocks to it, and LMCache's back end packs into its
pool."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from time import monotonic
from typing import Any

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core import messages as wire
from pdtransfer.core.base import SendFuture
from pdtransfer.core.pages import Pages
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.core.send.outbound import Outbound, Step
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import Cancelled, PDError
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
        self.layer_groups = min(config.pd_layer_groups, layers) if config.use_layerwise else 1
        self._query_port = 0
        # Some callers keep no handle, and name their request again at each step. Each such name
        # leads to its request and to the handle that we keep for them.
        self._unfinished: dict[Hashable, tuple[Outbound, Any]] = {}
        self._sweep_at = 0.0
        on_host = device.type == "cpu"
        batch_bytes = _HOST_BATCH_BYTES if on_host else _GPU_BATCH_BYTES
        batch_chunks = max(1, batch_bytes // layout.page_bytes)
        with self.loop.setting_up():
            hello = wire.Hello(
                version=wire.VERSION,
                boot=self.mover.link.name,
                layout=layout,
                bands=self.layer_groups,
                process=this_process(),
            )
            machine = SenderMachine(
                hello=hello,
                metadata=self.mover.link.greeting,
                limits=self.limits,
                pages=self.pool.pages,
                batch_chunks=batch_chunks,
                packing_chunks=batch_chunks if on_host else None,
                refusal=self._dialling.receiver_refusal,
                compression=self._compression,
            )
            self._start(machine)

    def listen(self) -> tuple[str, int]:
        """Open the port at which receivers ask for held requests, and return its host and port."""
        self.loop.check_open()
        if not self._query_port:
            with self.loop.machine_lock():
                self._query_port = self._query_port or self._open_port("pd_peer_query_port")
            self.loop.wake()
        return self.host, self._query_port

    def cancel(self, req_id: str | TransferSpec) -> None:
        """Call off each request with this id, or the one that was sent with this spec.

        On return, work on the current stream may overwrite its blocks.
        """
        with self.loop.machine_lock() as now:
            for name, (request, _) in list(self._unfinished.items()):
                if _is_meant(request, req_id):
                    self._unfinished.pop(name, None)
            for request in list(self.machine.requests.active):
                if _is_meant(request, req_id):
                    self.machine.requests.fail(request, Cancelled("cancelled by the sender"), now)
        self.mover.fence()

    # ---- for an engine that has a queue

    def promise(self, spec: TransferSpec) -> None:
        """Say that a request is in the engine's queue, until its first step or `withdraw`. Its
        receiver waits for it while `note_step` shows that the engine advances."""
        self.loop.call(self.machine.promises.make, self._new_request(spec, prompt=None))

    def withdraw(self, spec: TransferSpec) -> None:
        """Tell a request's receiver and its proxy that it has left the engine's queue."""
        self.loop.call(self.machine.promises.withdraw, self._new_request(spec, prompt=None))

    # ---- for an engine that names chunks itself, and packs them straight into the pool

    @property
    def free_pages(self) -> Pages:
        """The pool's free pages. A request that is sent in place takes none of them itself."""
        return self.machine.batcher.pages

    def in_place(
        self, spec: TransferSpec, *, total_chunks: int, first_rank_only: bool, is_last_step: bool
    ) -> InPlaceTransfer:
        """Return the handle for a request's next step, which is the same one until its last.

        `total_chunks` is 0 if it is unknown. With `first_rank_only`, the receiver's other ranks get
        no KV, but the proxy is told of them too.
        """
        name = spec.identity, total_chunks
        transfer: InPlaceTransfer | None = self._recall(name)
        if transfer is None:
            request = self._new_request(spec, prompt=None)
            request.total_tokens = total_chunks * self.layout.chunk_tokens
            if first_rank_only:
                request.idle_ranks = len(request.addresses) - 1
                del request.addresses[1:]
            transfer = InPlaceTransfer(self, request)
        if is_last_step:
            self._forget(name)
        else:
            self._remember(name, transfer.request, transfer)
        return transfer

    # ---- for a request's handle

    def new_step(self, end_token: int, ends_prompt: bool, layer_groups: int) -> Step:
        """Make a step that follows the work which is now on the calling thread's CUDA stream."""
        if ends_prompt:
            chunks = self.layout.chunks(end_token)
        else:
            chunks = end_token // self.layout.chunk_tokens
        self.loop.check_open()
        return Step(
            end_token=end_token,
            chunks=chunks,
            layer_groups=layer_groups,
            ends_prompt=ends_prompt,
            is_last=ends_prompt and layer_groups == self.layer_groups,
            event=self.mover.record_event() if layer_groups else None,
            future=self.loop.track(SendFuture()),
        )

    def _new_request(self, spec: TransferSpec, prompt: Prompt | None) -> Outbound:
        proxy = self._proxy_of(spec)
        refusal = self._dialling.proxy_refusal(*proxy) if proxy else None
        return Outbound(
            spec=spec,
            prompt=prompt,
            addresses=list(spec.addresses),
            proxy=None if refusal else proxy,
            reports_failures=spec.report_failures or self.config.pd_notify_failures,
            total_tokens=spec.total_tokens or 0,
            refusal=refusal,
        )

    def _proxy_of(self, spec: TransferSpec) -> tuple[str, int] | None:
        config = self.config
        if spec.proxy_host and spec.proxy_port:
            return spec.proxy_host, spec.proxy_port
        if config.pd_skip_proxy_notification or spec.flow == "held":
            return None
        if config.pd_proxy_host and config.pd_proxy_port:
            return config.pd_proxy_host, config.pd_proxy_port
        return None

    # ---- for callers that keep no handle

    def _recall(self, name: Hashable) -> Any:
        """Return the handle that is kept under a name, or None."""
        _, handle = self._unfinished.get(name, (None, None))
        return handle

    def _remember(self, name: Hashable, request: Outbound, handle: object) -> None:
        """Keep the handle of a request that has steps to come.

        That of a failed request is kept for a while too, so that its later steps fail alike.
        """
        self._unfinished[name] = request, handle
        now = monotonic()
        if now < self._sweep_at:
            return
        self._sweep_at = now + self.limits.heartbeat_s
        for other_name, (other, _) in list(self._unfinished.items()):
            if other.is_over and now >= other.moved_at + 2 * self.limits.progress_s:
                self._forget(other_name)

    def _forget(self, name: Hashable) -> None:
        self._unfinished.pop(name, None)


class InPlaceTransfer:
    """The handle of a request whose chunks the engine packs into the pool itself."""

    def __init__(self, sending: Sending, request: Outbound) -> None:
        self._sending = sending
        self.request = request
        # The steps so far have brought these keys and bytes. The loop may not have seen them yet.
        self.keys: set[str] = set()
        self._nbytes = 0

    @property
    def has_failed(self) -> bool:
        return self.request.error is not None

    def extend(
        self, keys: list[str], pages: list[int], nbytes: int, *, is_last: bool
    ) -> SendFuture:
        """Add a step's chunks, which have `nbytes` in all. The current stream must follow their
        packing, and their pages must stay as they are until the Future's `blocks_free`."""
        sending = self._sending
        self.keys.update(keys)
        self._nbytes += nbytes
        end_token = self._nbytes // sending.layout.token_bytes
        step = sending.new_step(end_token, is_last, sending.layer_groups)
        future = step.future
        sending.loop.call(sending.machine.extend_in_place, self.request, step, keys, pages)
        return future

    def fail(self, error: PDError) -> None:
        """Fail the request, and so each later step."""
        self._sending.loop.call(self._sending.machine.requests.fail, self.request, error)


def _is_meant(request: Outbound, which: str | TransferSpec) -> bool:
    if isinstance(which, TransferSpec):
        return request.spec.identity == which.identity
    return request.spec.req_id == which
