"""A sender whose chunks are packed from the engine's paged blocks."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sized
from dataclasses import dataclass, field

import numpy as np

from pdtransfer.config import PDConfig
from pdtransfer.core.messages import MAX_CHUNKS
from pdtransfer.core.send.outbound import Batch, Outbound, Step
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import Cancelled, UsageError
from pdtransfer.memory.job import Job
from pdtransfer.model.keys import KeyExtras, KeySpace, Prompt, Tokens
from pdtransfer.model.layout import Layout
from pdtransfer.model.sharding import layer_groups_done
from pdtransfer.runtime.agent import Range
from pdtransfer.runtime.engine_kv import BlockIds, EngineKV, Table, region, snapshot
from pdtransfer.runtime.loop import as_failure
from pdtransfer.runtime.sending import SendFuture, Sending, route


@dataclass(eq=False, slots=True)
class _Source:
    spec: TransferSpec
    extras: KeyExtras | None
    prompt: Prompt
    tables: list[Table] = field(default_factory=list)
    # The calling thread's: what its latest call passed.
    tokens: Tokens = ()
    final: bool = False
    bands: int = 0

    def is_extended_by(self, tokens: Tokens) -> bool:
        """Every token is compared: one that differed would put KV under another prompt's key."""
        kept, count = self.tokens, len(self.tokens)
        if len(tokens) < count or (self.final and len(tokens) > count):
            return False
        if isinstance(kept, list) and isinstance(tokens, list):
            kept += tokens[count:]  # far cheaper than a copy of the long part
            same = kept == tokens
            del kept[count:]
            return same
        return np.array_equal(kept, snapshot(tokens)[:count])

    def remember(self, tokens: Tokens, final: bool, bands: int) -> None:
        if isinstance(self.tokens, list) and isinstance(tokens, list):
            self.tokens += tokens[len(self.tokens) :]
        else:
            self.tokens = snapshot(tokens)
        self.final, self.bands = final, bands


class Packing(Sending):
    def __init__(self, config: PDConfig, engine: EngineKV) -> None:
        super().__init__(config, engine.layout, engine.device)
        self._engine = engine
        # The latest receiver's, so that a prompt is seldom hashed twice.
        self._space = KeySpace(engine.layout)
        self._layers = len(engine.layout.layer_ids)
        self.start()

    # ---- the engine's thread

    def send(
        self,
        spec: TransferSpec,
        tokens: Tokens,
        block_ids: BlockIds,
        is_last: bool,
        layers_done: int | None,
        extras: KeyExtras | None,
    ) -> SendFuture:
        if not isinstance(spec, TransferSpec):
            raise UsageError("spec must be a TransferSpec; from_dict reads a proxy's disagg_spec")
        bands = self.bands
        if layers_done is not None:
            bands = layer_groups_done(max(int(layers_done), 0), self._layers, bands)
        name = route(spec)
        earlier = request = self._unfinished.get(name)
        if request and not _goes_on(request, spec, extras, tokens, is_last, bands):
            request = None
        fresh = snapshot(tokens, len(request.context.tokens) if request else 0)
        count = len(tokens)
        total = self._total(spec, count, is_last)
        tables = self._engine.tables(block_ids, 0, count, total)
        if spec.flow == "held":
            self.query_address()
        if request is None:
            source = _Source(spec, extras, self._space.prompt((), extras))
            request = self.new_request(spec, total, source)
            if earlier:
                self.call(self.machine.fail, earlier, Cancelled("a new request took its req_id"))
        future = self.new_future()
        last = is_last and bands == self.bands
        if last:
            self._unfinished.pop(name, None)
        else:
            self._unfinished[name] = request
            request.context.remember(tokens, is_last, bands)
        chunks = self.layout.chunks(count) if is_last else count // self.layout.chunk_tokens
        step = Step(chunks, bands, last, future)
        self.call(self._step, request, step, fresh, tables, is_last, self.stream.record_event())
        return future

    def _total(self, spec: TransferSpec, count: int, is_last: bool) -> int:
        total = spec.total_tokens
        if self.layout.chunks(total or count) > MAX_CHUNKS:
            raise UsageError(f"{total or count} tokens are over the limit of {MAX_CHUNKS} chunks")
        if total is None:
            if self.layout.windows and not is_last:
                raise UsageError("with a sliding window, chunked prefill needs total_tokens")
            return count if is_last else 0
        if count > total or (is_last and count != total):
            raise UsageError(f"total_tokens is {total}, but this call passes {count} tokens")
        return total

    # ---- the driver's thread

    def _step(
        self,
        request: Outbound,
        step: Step,
        fresh: Tokens,
        tables: list[Table],
        is_last: bool,
        mark: object | None,
        now: float,
    ) -> None:
        source: _Source = request.context
        source.tables, size = tables, self.layout.chunk_tokens
        keys, last_chunk_tokens = [], None
        try:
            source.prompt.extend(fresh)
        except Exception as error:
            self.machine.fail(request, as_failure(error), now)
        if not request.error:
            end = min(len(source.prompt), step.chunks * size)
            keys = source.prompt.keys(len(request.keys), end, request.total_tokens)
            last_chunk_tokens = (end - 1) % size + 1 if is_last else None
        self.add_step(request, step, keys, last_chunk_tokens, mark, now)

    def keys_for(self, request: Outbound, receiver: Layout) -> list[str]:
        source: _Source = request.context
        self._space = KeySpace(self.layout, receiver)
        prompt = source.prompt.in_space(self._space)
        if prompt is source.prompt:
            return request.keys
        source.prompt = prompt
        end = min(len(prompt), len(request.keys) * self.layout.chunk_tokens)
        return prompt.keys(0, end, request.total_tokens)

    def tick(self, now: float) -> None:
        super().tick(now)
        # A failed request answers its later steps with its error, but not for ever.
        for name, request in list(self._unfinished.items()):
            over = request.computed and request not in self.machine.requests
            stale = (over or request.error) and now >= request.deadline + self.limits.progress_s
            if stale and self._unfinished.get(name) is request:
                self._unfinished.pop(name, None)

    def pack(self, batch: Batch) -> list[Job]:
        request, size = batch.leg.request, self.layout.chunk_tokens
        source: _Source = request.context
        end = min(len(source.prompt), (batch.chunks[-1] + 1) * size)
        jobs = []
        for piece in batch.slices:
            number = piece.source.group
            group = self.layout.groups[number]
            first = group.first_token(request.total_tokens)
            skip = bisect_left(batch.chunks, first // size)
            jobs.append(
                self.stream.pack(
                    self._engine.groups[number],
                    self.pool,
                    region(piece, piece.source),
                    source.tables[number],
                    batch.chunks[skip:],
                    batch.pages[skip:],
                    group.moved_tokens(end),
                    first,
                )
            )
        return jobs

    def ranges(self, batch: Batch) -> list[Range]:
        request, size = batch.leg.request, self.layout.chunk_tokens
        end = len(request.context.prompt)
        our_bytes, their_bytes = self.pool.page_bytes, batch.peer.welcome.layout.chunk_bytes
        parts = []
        for piece in batch.slices:
            group = self.layout.groups[piece.source.group]
            first = group.first_token(request.total_tokens) // size
            parts.append((piece, first, group.moved_tokens(end)))
        return [
            (
                ours * our_bytes + piece.source.offset,
                theirs * their_bytes + piece.target.offset,
                piece.token_bytes * min(size, moved - index * size),
            )
            for index, ours, theirs in zip(
                batch.chunks, batch.pages, batch.remote_pages, strict=True
            )
            for piece, first, moved in parts
            if index >= first
        ]


def _goes_on(
    request: Outbound,
    spec: TransferSpec,
    extras: KeyExtras | None,
    tokens: Tokens,
    is_last: bool,
    bands: int,
) -> bool:
    """Whether a call is a request's next step, and not another prompt or a retry."""
    source: _Source = request.context
    if (source.spec.flow, source.spec.engine_id, source.extras) != (
        spec.flow,
        spec.engine_id,
        extras,
    ):
        return False
    if not isinstance(tokens, Sized) or not source.is_extended_by(tokens):
        return False
    adds = len(tokens) > len(source.tokens) or is_last > source.final or bands > source.bands
    return adds or not request.error
