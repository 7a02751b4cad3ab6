"""A receiver whose chunks are unpacked into the engine's paged blocks."""

from __future__ import annotations

import functools
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from pdtransfer.config import PDConfig
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.receive.inbound import Load, LoadEnded, Unpack
from pdtransfer.core.send.held import Source
from pdtransfer.errors import ChecksumError, PDError, UsageError
from pdtransfer.model.keys import KeyExtras, KeySpace, Tokens, tie
from pdtransfer.model.sharding import Slice
from pdtransfer.runtime.engine_kv import BlockIds, EngineKV, Table, region, snapshot
from pdtransfer.runtime.loop import as_failure
from pdtransfer.runtime.receiving import Receiving

_Part = tuple[Slice, list[tuple[int, Chunk]]]


@dataclass(slots=True)
class _Target:
    tables: list[Table]
    future: Future[int]
    mark: object | None  # where the engine's stream stood, since it may still use these blocks


class Unpacking(Receiving):
    def __init__(self, config: PDConfig, engine: EngineKV, reuse: bool) -> None:
        super().__init__(config, engine.layout, engine.device, reuse)
        self._engine = engine
        self._space = KeySpace(engine.layout)
        self.performers[Unpack] = self._unpack
        self.performers[LoadEnded] = self._load_ended
        self.start_listening()

    # ---- the engine's thread

    def lookup(self, tokens: Tokens, start: int, extras: KeyExtras | None) -> int:
        self.check_open()
        prompt = self._space.prompt(snapshot(tokens), extras)
        _check_start(start, len(prompt))
        with self.machine_lock():
            return self.requests.lookup(prompt, start)

    def load(
        self,
        tokens: Tokens,
        block_ids: BlockIds,
        req_id: str | None,
        start: int,
        extras: KeyExtras | None,
        sources: list[Source],
    ) -> Future[int]:
        copied = snapshot(tokens)
        _check_start(start, len(copied))
        tables = self._engine.tables(block_ids, start, len(copied), None)
        prompt = self._space.prompt((), extras)
        future: Future[int] = Future()
        self.track(future)
        target = _Target(tables, future, self.stream.record_event())
        load = Load(prompt, int(start), req_id, target)
        self.call(self._load, load, copied, sources)
        return future

    def release(self, req_id: str, sources: list[Source]) -> None:
        with self.machine_lock() as now:
            self.requests.cancel(req_id, now, by_proxy=False)
            self.puller.cancel(req_id, sources)
            self.requests.advance(now)

    # ---- the driver's thread

    def _load(self, load: Load, tokens: Tokens, sources: list[Source], now: float) -> None:
        try:
            load.prompt.extend(tokens)
        except Exception as error:
            return self.out.append(LoadEnded(load, as_failure(error)))
        self.requests.load(load, now)
        if load.inbound is None and load.outcome is None:
            if sources:
                self.puller.pull(load, sources, now)
            load.prompt.keys(0, len(load.prompt))  # hash now, while there is nothing else to do

    def _load_ended(self, action: LoadEnded) -> None:
        self.resolve(action.load.context.future, action.outcome)

    def _unpack(self, action: Unpack) -> None:
        load, size = action.load, self.layout.chunk_tokens
        target: _Target = load.context
        by_slice: dict[Slice, list[tuple[int, Chunk]]] = {}
        for item in action.chunks:
            for piece in item[1].checksums:
                by_slice.setdefault(piece, []).append(item)
        jobs, parts = [], []
        try:
            self.stream.wait_event(target.mark)
            target.mark = None
            for piece, items in by_slice.items():
                number = piece.target.group
                group = self.layout.groups[number]
                first = max(load.start, group.first_token(load.total_tokens))
                items = [item for item in items if item[0] >= first // size]
                index, chunk = action.chunks[-1]
                jobs.append(
                    self.stream.unpack(
                        self._engine.groups[number],
                        self.pool,
                        region(piece, piece.target),
                        target.tables[number],
                        [index for index, _ in items],
                        [chunk.page for _, chunk in items],
                        group.moved_tokens(index * size + chunk.tokens),
                        first,
                    )
                )
                parts.append((piece, items))
        except Exception as error:
            failure = as_failure(error)
            return self.after_stream(functools.partial(self.requests.unpacked, action, failure))
        self.watch(jobs, functools.partial(self._verify, action, parts))

    def _verify(
        self, action: Unpack, parts: list[_Part], result: list[list[int]] | PDError, now: float
    ) -> None:
        if isinstance(result, PDError):
            return self.requests.unpacked(action, result, now)
        bad = {
            index
            for (piece, items), row in zip(parts, result, strict=True)
            for (index, chunk), checksum in zip(items, row, strict=True)
            if tie(checksum, chunk.key, piece.target.offset) != chunk.checksums[piece]
        }
        error = (
            ChecksumError(f"chunks {sorted(bad)} changed after they were packed") if bad else None
        )
        self.requests.unpacked(action, error, now)


def _check_start(start: int, tokens: int) -> None:
    if not isinstance(start, (int, np.integer)) or not 0 <= start <= tokens:
        raise UsageError(f"start must lie between 0 and the {tokens} tokens, not at {start!r}")
