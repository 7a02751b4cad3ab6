"""A sender of chunks that LMCache has packed into the pool."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import torch

from pdtransfer.config import PDConfig
from pdtransfer.core.send.outbound import Batch, Outbound, Report, Step
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import PDError, UsageError
from pdtransfer.integrations.lmcache.objects import ChunkObject
from pdtransfer.integrations.lmcache.staging import Staging
from pdtransfer.integrations.lmcache.sums import Picked, Sum
from pdtransfer.memory.job import Job
from pdtransfer.model.layout import Layout
from pdtransfer.runtime.agent import Range
from pdtransfer.runtime.sending import SendFuture, Sending
from pdtransfer.stats import Stats

_SPEC_FIELDS = ("req_id", "receiver_host", "receiver_init_port", "receiver_alloc_port")
_MOST_KEY_CHARS = 448  # the wire's limit


@dataclass(eq=False, slots=True)
class _Source:
    spec: TransferSpec
    receiver_ranks: int
    places: list[tuple[int, int]] = field(default_factory=list)  # each chunk's page and bytes
    keys: set[str] = field(default_factory=set)
    sums: dict[int, Sum] = field(default_factory=dict)


class Outbox(Sending):
    def __init__(
        self, config: PDConfig, layout: Layout, device: torch.device, *, alone: bool
    ) -> None:
        """`alone`: this rank holds the KV of all, and sends it to the receiver's first rank."""
        super().__init__(config, layout, device, in_place=True)
        self.staging = Staging(self.pool, config.pd_allocation_timeout_sec)
        self._alone = alone
        self._chunk_bytes, self._token_bytes = layout.chunk_bytes, layout.token_bytes
        self._to_sum: deque[tuple[Outbound, range]] = deque()
        self.start()

    # ---- the engine's thread

    def put(self, disagg_spec: Any, keys: Sequence[str], chunks: Sequence[Any]) -> SendFuture:
        """Send one prefill step's chunks. The current stream must follow their packing."""
        is_last = bool(getattr(disagg_spec, "is_last_prefill", True))
        request = self._request(disagg_spec, is_last)
        source: _Source = request.context
        # vLLM's workers forget how far they got, and then store a prompt from its start again.
        # A part chunk before the end will come again too, whole and under another key.
        new = [
            (key, chunk)
            for key, chunk in zip(keys, chunks, strict=True)
            if key not in source.keys and (is_last or chunk.get_size() == self._chunk_bytes)
        ]
        ready: list[tuple[str, ChunkObject]] = []
        try:
            self._check(new)
            for key, chunk in new:
                if request.error:
                    break
                if self.staging.holds(chunk):
                    chunk.ref_count_up()
                else:
                    if ready and not self.staging.free_pages:
                        self._submit(request, ready, False)
                        ready = []
                    chunk = self.staging.copy_in(chunk)
                ready.append((key, chunk))
        except PDError as error:
            # The failure goes first, or the chunks so far would pass for the whole request.
            self.call(self.machine.fail, request, error)
        return self._submit(request, ready, is_last)

    def close(self) -> None:
        self.staging.close()
        super().close()

    def _request(self, disagg_spec: Any, is_last: bool) -> Outbound:
        fields: list[Any] = [getattr(disagg_spec, name, None) for name in _SPEC_FIELDS]
        spec = TransferSpec(*fields)
        total_chunks = getattr(disagg_spec, "total_chunks", 0) or 0
        name = spec.req_id, spec.addresses, total_chunks
        request = self._unfinished.pop(name, None) if is_last else self._unfinished.get(name)
        if request is None:
            source = _Source(spec, len(spec.addresses))
            request = self.new_request(spec, total_chunks * self.layout.chunk_tokens, source)
            request.deadline = monotonic()  # so that `tick` remembers even one that fails at once
            if self._alone:
                del request.addresses[1:]
            if not is_last:
                self._unfinished[name] = request
        return request

    def _check(self, new: list[tuple[str, Any]]) -> None:
        for number, (key, chunk) in enumerate(new, 1):
            nbytes = chunk.get_size()
            if nbytes != self._chunk_bytes and (number < len(new) or nbytes % self._token_bytes):
                raise UsageError(
                    f"a chunk has {nbytes} bytes, where LMCache's metadata gave {self._chunk_bytes}"
                )
            if len(key) > _MOST_KEY_CHARS:
                raise UsageError(f"a key has over {_MOST_KEY_CHARS} characters: shorten its tags")

    def _submit(
        self, request: Outbound, ready: list[tuple[str, ChunkObject]], is_last: bool
    ) -> SendFuture:
        """Takes over one reference to each chunk."""
        source: _Source = request.context
        keys, chunks = [key for key, _ in ready], [chunk for _, chunk in ready]
        source.keys.update(keys)
        source.places += [(chunk.meta.address, chunk.get_size()) for chunk in chunks]
        last_chunk_tokens = None
        if is_last:
            nbytes = source.places[-1][1] if source.places else self._chunk_bytes
            last_chunk_tokens = nbytes // self._token_bytes
        future = self.new_future()
        self.staging.lend()
        future.blocks_free.add_done_callback(lambda _: self.staging.take_back(chunks))
        step = Step(len(source.places), self.bands, is_last, future)
        self.call(self._step, request, step, keys, last_chunk_tokens, self.stream.record_event())
        return future

    # ---- on the machine

    def _step(
        self,
        request: Outbound,
        step: Step,
        keys: list[str],
        last_chunk_tokens: int | None,
        mark: object | None,
        now: float,
    ) -> None:
        # LMCache packs all requests on one stream, so following it holds up none that is ready.
        try:
            self.stream.wait_event(mark)
        except PDError as error:
            self.machine.fail(request, error, now)
        self.add_step(request, step, keys, last_chunk_tokens, None, now)
        new = range(step.chunks - len(keys), step.chunks)
        # On the host a checksum blocks this thread, so only the first is made ahead.
        self._to_sum.append((request, new[:1] if mark is None else new))

    # ---- the driver's thread

    def poll(self, now: float) -> tuple[float, Job | None]:
        """The AllocRequest has just left, so checksums made now cost no time."""
        while self._to_sum:
            request, indexes = self._to_sum.popleft()
            try:
                self._sum(request.context, () if request.error else indexes)
            except PDError as error:
                self.call(self.machine.fail, request, error)
        return super().poll(now)

    def pack(self, batch: Batch) -> list[Job]:
        source: _Source = batch.leg.request.context
        self._sum(source, batch.chunks)
        return [Picked([source.sums[index] for index in batch.chunks])]

    def _sum(self, source: _Source, indexes: Sequence[int]) -> None:
        if missing := [index for index in indexes if index not in source.sums]:
            pages, lengths = zip(*(source.places[index] for index in missing), strict=True)
            job = self.stream.checksum(self.pool, pages, lengths)
            source.sums.update((index, (job, place)) for place, index in enumerate(missing))

    def ranges(self, batch: Batch) -> list[Range]:
        places, size = batch.leg.request.context.places, self._chunk_bytes
        return [
            (places[index][0] * size, theirs * size, places[index][1])
            for index, theirs in zip(batch.chunks, batch.remote_pages, strict=True)
        ]

    def tick(self, now: float) -> None:
        super().tick(now)
        # A failed request swallows its later steps, so that it is reported once; but not for ever.
        for name, request in list(self._unfinished.items()):
            if request.error and now >= request.deadline + self.limits.progress_s:
                self._unfinished.pop(name, None)

    def current_stats(self) -> Stats:
        stats = super().current_stats()
        stats.available_pages = self.staging.free_pages
        stats.filling_pages = stats.total_pages - stats.available_pages
        return stats

    def _report(self, report: Report) -> None:
        # The proxy counts a message for each of the receiver's ranks, also for those left out.
        ranks = range(report.request.context.receiver_ranks) if self._alone else [report.rank]
        for rank in ranks:
            super()._report(report._replace(rank=rank))
