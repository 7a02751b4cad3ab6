"""Runs the sender's state machine. A subclass says how a batch gets into the pool."""

from __future__ import annotations

import functools
import ipaddress
import threading
from abc import abstractmethod
from collections import deque
from concurrent.futures import Future
from time import monotonic
from typing import NamedTuple

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core import messages as wire
from pdtransfer.core.receive.inbound import Caller, Reply
from pdtransfer.core.send.held import Holder
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.core.send.outbound import (
    Batch,
    BlocksFree,
    Connect,
    Disconnect,
    GiveUp,
    Outbound,
    Pack,
    Peer,
    Report,
    Step,
    StepEnded,
    Write,
)
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import Cancelled, PDError
from pdtransfer.memory.job import Job
from pdtransfer.memory.stream import Stream
from pdtransfer.model.fingerprint import Fingerprint
from pdtransfer.model.keys import tie
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.agent import Range, merged
from pdtransfer.runtime.endpoint import Driver
from pdtransfer.runtime.loop import as_failure, log
from pdtransfer.runtime.process import this_process
from pdtransfer.stats import Stats

# On the host a pack blocks this thread, and what it wrote should still be in cache for the write.
_HOST_BATCH_BYTES = 8 << 20
# On a GPU all batches are launched at once, and the first is written while the next is packed.
_GPU_BATCH_BYTES = 256 << 20
# NIXL gives no signal, so a write is polled: at once while it is young, then ever more lazily.
_SPIN_S = 0.002
_LONGEST_NAP_S = 0.005
_FAREWELL_S = 0.25


class SendFuture(Future[None]):
    """Ends when the receiver has this call's chunks. `blocks_free` may end sooner, or later."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks_free: Future[None] = Future()


class _Await(NamedTuple):
    request: Outbound
    step: Step
    mark: object
    alone: bool  # no earlier step has chunks left to pack


class Sending(Driver):
    """A request's `context` must have a `spec`; a step's is its SendFuture."""

    role = "sender"

    def __init__(
        self, config: PDConfig, layout: Layout, device: torch.device, *, in_place: bool = False
    ) -> None:
        super().__init__(config, layout, device)
        layers = len(layout.layer_ids)
        self.bands = min(config.pd_layer_groups, layers) if config.use_layerwise else 1
        on_host = device.type == "cpu"
        batch_bytes = _HOST_BATCH_BYTES if on_host else _GPU_BATCH_BYTES
        if in_place and not on_host:
            batch_bytes = self.pool.nbytes  # there is no pack for the write to overlap with
        batch_chunks = max(1, batch_bytes // layout.chunk_bytes)
        self.machine = SenderMachine(
            wire.Hello(wire.VERSION, self.agent.name, layout, self.bands, this_process()),
            self.agent.greeting,
            self.limits,
            pages=self.pool.pages,
            batch_chunks=batch_chunks,
            packing_chunks=batch_chunks if on_host else None,
            in_place=in_place,
            allowed=functools.partial(_is_allowed, config.pd_allowed_receivers),
            keys_for=self.keys_for,
        )
        self.out = self.machine.out
        self.holder = Holder(self.machine)
        self._query_port = 0
        self._unfinished: dict[tuple[object, ...], Outbound] = {}  # those with steps to come
        self._launching = threading.Lock()
        self._to_write: dict[Peer, list[Batch]] = {}
        # By its first batch, each write's handle and the bytes of all its batches.
        self._writes: dict[Batch, tuple[int, dict[Batch, int]]] = {}
        self._last_post_at = 0.0
        # On the packs' stream, an unfinished step would hold up the chunks of earlier ones. So
        # while there are any, it waits for the engine on this stream instead.
        self._gate = Stream(device, layout.chunk_tokens)
        self._unfreed_steps = 0
        self._gated: deque[tuple[Job, Outbound, Step]] = deque()
        self.performers |= {
            Connect: self._connect,
            Disconnect: lambda action: self.agent.disconnect(action.peer.welcome.boot),
            Pack: self._pack,
            Write: self._write,
            GiveUp: self._give_up,
            BlocksFree: self._blocks_free,
            StepEnded: lambda action: self.resolve(action.step.context, action.error),
            Report: self._report,
            _Await: self._await,
        }

    @abstractmethod
    def pack(self, batch: Batch) -> list[Job]:
        """Launch one job for each of a batch's slices, to give a checksum for each chunk."""

    @abstractmethod
    def ranges(self, batch: Batch) -> list[Range]:
        """What to write, as offsets into our pool and into the receiver's."""

    def keys_for(self, request: Outbound, receiver: Layout) -> list[str]:
        """A request's keys, once its receiver is known."""
        return request.keys

    # ---- for other threads

    def new_future(self) -> SendFuture:
        future = SendFuture()
        self.track(future)
        self.track(future.blocks_free)
        return future

    def new_request(self, spec: TransferSpec, total_tokens: int, context: object) -> Outbound:
        proxy = self._proxy(spec)
        return Outbound(
            spec.req_id,
            list(spec.addresses),
            streamed=spec.flow != "staged",
            origin=spec.engine_id,
            proxy=f"{proxy[0]}:{proxy[1]}" if proxy else "",
            total_tokens=total_tokens,
            context=context,
        )

    def query_address(self) -> tuple[str, int]:
        self.check_open()
        if not self._query_port:
            with self.machine_lock():
                self._query_port = self._query_port or self.listen("pd_peer_query_port")
            self.hub.wake()
        return self.host, self._query_port

    def cancel(self, which: str | TransferSpec) -> None:
        with self.machine_lock() as now:
            for name, request in list(self._unfinished.items()):
                if _is_meant(request, which):
                    self._unfinished.pop(name, None)
            for request in [each for each in self.machine.requests if _is_meant(each, which)]:
                self.machine.fail(request, Cancelled("cancelled by the sender"), now)
        self._fence()

    def reset(self, fingerprint: Fingerprint | None) -> None:
        with self.machine_lock() as now:
            self.machine.reset(self.refingerprint(fingerprint), now)
        self._fence()

    def _fence(self) -> None:
        # Each pack is either launched by now, so the engine's stream follows it, or never will be.
        with self._launching:
            self.stream.fence()

    # ---- on the machine

    def add_step(
        self,
        request: Outbound,
        step: Step,
        keys: list[str],
        last_chunk_tokens: int | None,
        mark: object | None,
        now: float,
    ) -> None:
        if not request.computed and not request.addresses and not request.error:
            self.holder.hold(request, now)
        self._unfreed_steps += 1
        self.machine.step(request, step, keys, last_chunk_tokens, now)
        if mark is None:
            self.machine.computed(request, step)
        else:
            self.machine.advance(now)  # so that the request for pages is on its way first
            alone = self._unfreed_steps == 1
            self.out.append(_Await(request, step, mark, alone))

    def advance(self, now: float) -> None:
        self.machine.advance(now)

    def tick(self, now: float) -> None:
        self.machine.tick(now)
        self.holder.tick()
        self.agent.reap()

    def current_stats(self) -> Stats:
        return self.machine.stats()

    def on_request(self, caller: Caller, message: wire.Message | PDError, now: float) -> None:
        if isinstance(message, PDError):
            self.out.append(Reply(caller, wire.ErrorResponse(wire.Fault.of(message))))
        else:
            self.holder.receive(caller, message, now)

    def on_reply(self, host: str, port: int, message: wire.Message | PDError, now: float) -> None:
        if isinstance(message, PDError):
            self.machine.garbled(host, port, message, now)
        else:
            self.machine.receive(host, port, message, now)

    def fail_all(self, error: PDError, now: float) -> None:
        self.machine.close(error, now)

    def is_quiet(self, closing_s: float) -> bool:
        unheard = any(peer.failed for peer in self.machine.peers.by_boot.values())
        return not self._writes and (not unheard or closing_s >= _FAREWELL_S)

    def poll(self, now: float) -> tuple[float, Job | None]:
        patience_s = self.limits.tick_s
        if self._writes:
            self._poll_writes()
            age_s = now - self._last_post_at
            patience_s = 0 if age_s < _SPIN_S else min(age_s / 32, _LONGEST_NAP_S)
        while self._gated:
            job, request, step = self._gated[0]
            try:
                if not job.done():
                    return patience_s, job
                self.call(self._computed, request, step)
            except Exception as error:
                self.call(self.machine.fail, request, as_failure(error))
            self._gated.popleft()
        return patience_s, None

    def release_memory(self) -> None:
        self._gate.close()
        super().release_memory()

    # ---- actions

    def _await(self, action: _Await) -> None:
        try:
            if action.alone:  # its pack can be launched now, and start the moment the step ends
                self.stream.wait_event(action.mark)
                return self.call(self._computed, action.request, action.step)
            self._gate.wait_event(action.mark)
            self._gated.append((self.barrier(self._gate), action.request, action.step))
        except Exception as error:
            self.call(self.machine.fail, action.request, as_failure(error))

    def _computed(self, request: Outbound, step: Step, now: float) -> None:
        self.machine.computed(request, step)

    def _blocks_free(self, action: BlocksFree) -> None:
        self._unfreed_steps -= 1
        self.resolve(action.step.context.blocks_free, None)

    def _connect(self, action: Connect) -> None:
        try:
            self.agent.connect(action.peer.welcome.boot, action.metadata)
        except Exception as error:
            self.call(self.machine.unreachable, action.peer, as_failure(error))

    def _pack(self, action: Pack) -> None:
        batch = action.batch
        try:
            with self._launching:
                jobs = [] if batch.leg.closed else self.pack(batch)
        except Exception as error:
            # Some slices may have been launched, and their pages are not free until they have run.
            return self.after_stream(
                functools.partial(self.machine.packed, batch, as_failure(error))
            )
        if jobs:
            self.watch(jobs, functools.partial(self._packed, batch))
        else:
            self.call(self.machine.packed, batch, [])

    def _packed(self, batch: Batch, result: list[list[int]] | PDError, now: float) -> None:
        if not isinstance(result, PDError):
            keys = batch.leg.request.keys
            result = [
                [
                    tie(checksum, keys[index], piece.target.offset)
                    # Chunks before a sliding window have no bytes, and so no checksum of them.
                    for index, checksum in zip(
                        batch.chunks, [0] * (len(batch.chunks) - len(row)) + row, strict=True
                    )
                ]
                for piece, row in zip(batch.slices, result, strict=True)
            ]
        self.machine.packed(batch, result, now)

    def _write(self, action: Write) -> None:
        self._to_write.setdefault(action.batch.peer, []).append(action.batch)

    def flush(self) -> None:
        """All that is ready for a peer goes as one write, since NIXL charges for each."""
        while self._to_write:
            peer, batches = self._to_write.popitem()
            welcome, base = peer.welcome, self.pool.address
            ranges, sizes = [], {}
            for batch in batches:
                ours = [(base + a, welcome.address + b, n) for a, b, n in self.ranges(batch)]
                ranges += ours
                sizes[batch] = sum(n for _, _, n in ours)
            try:
                handle = (
                    self.agent.post(welcome.boot, welcome.device, merged(ranges))
                    if ranges
                    else None
                )
            except Exception as error:
                self._written(sizes, as_failure(error))
                continue
            if handle is None:
                self._written(sizes, None)
            else:
                self._writes[batches[0]] = handle, sizes
                self._last_post_at = monotonic()

    def _poll_writes(self) -> None:
        pending = set()
        for first, (handle, sizes) in list(self._writes.items()):
            # Writes to one peer end in order, or nearly, so only the oldest is worth asking about.
            if first.peer in pending:
                continue
            try:
                if not self.agent.poll(first.peer.welcome.boot, handle):
                    pending.add(first.peer)
                    continue
                self._written(sizes, None)
            except Exception as error:
                self._written(sizes, as_failure(error))
            del self._writes[first]

    def _written(self, sizes: dict[Batch, int], error: PDError | None) -> None:
        for batch, nbytes in sizes.items():
            self.call(self.machine.written, batch, error or nbytes)

    def _give_up(self, action: GiveUp) -> None:
        if entry := self._writes.pop(action.batch, None):
            self.agent.abandon(action.batch.peer.welcome.boot, entry[0])

    def _report(self, report: Report) -> None:
        request, rank, error = report
        spec: TransferSpec = request.context.spec
        proxy = self._proxy(spec)
        if proxy is None:
            return
        # A stock proxy knows no failure, so it is notified anyway, and the decoder recomputes.
        message: wire.Message = wire.ProxyNotif(spec.req_id, rank)
        if error and (spec.report_failures or self.config.pd_notify_failures):
            fault = wire.Fault.of(error)
            message = wire.ProxyFailure(
                spec.req_id, rank, fault.code, fault.message, fault.retryable
            )
        try:
            self.hub.send(self.hub.connection(*proxy, monotonic()), wire.encode(message))
        except Exception as cause:
            log.warning("sender: request %r: cannot tell the proxy: %s", spec.req_id, cause)

    def _proxy(self, spec: TransferSpec) -> tuple[str, int] | None:
        config = self.config
        if spec.proxy_host and spec.proxy_port:
            return spec.proxy_host, spec.proxy_port
        if config.pd_skip_proxy_notification or spec.flow == "held":
            return None
        if config.pd_proxy_host and config.pd_proxy_port:
            return config.pd_proxy_host, config.pd_proxy_port
        return None


def route(spec: TransferSpec) -> tuple[object, ...]:
    """What tells apart requests that share an id, as those of two proxies may."""
    return spec.req_id, spec.addresses, spec.proxy_host, spec.proxy_port


def _is_meant(request: Outbound, which: str | TransferSpec) -> bool:
    if isinstance(which, TransferSpec):
        return request.req_id == which.req_id and route(request.context.spec) == route(which)
    return request.req_id == which


def _is_allowed(entries: tuple[str, ...], address: wire.Address) -> bool:
    """Entries are hosts, networks, or host:port for both ports. Names are never resolved."""
    host = address.host.strip("[]").lower()
    bracketed = f"[{host}]" if ":" in host else host
    listed = {entry.lower() for entry in entries}
    if listed & {host, bracketed} or {f"{bracketed}:{port}" for port in address[1:]} <= listed:
        return True
    for entry in entries:
        try:
            if "/" in entry and ipaddress.ip_address(host) in ipaddress.ip_network(entry, False):
                return True
        except ValueError:
            continue
    return not entries
