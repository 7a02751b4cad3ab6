"""A load's chunks on their way into its blocks, and the end of its Future."""

from __future__ import annotations

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from pdtransfer.core.actions import Resolve, Unpack
from pdtransfer.core.ledger import Chunk, Ledger
from pdtransfer.core.receive.inbound import Inbound, Load
from pdtransfer.core.receive.matching import runs_of
from pdtransfer.errors import ChecksumError, PDError
from pdtransfer.model.layout import Layout
from pdtransfer.stats import Stats

# This is called when an unpack has ended, with its load, its error if it has one, and the time.
OnUnpacked = Callable[[Load, PDError | None, float], None]


class Unpacks:
    def __init__(self, *, layout: Layout, ledger: Ledger, stats: Stats, out: list[Any]) -> None:
        self._layout = layout
        self._ledger = ledger
        self._stats = stats
        self._out = out
        # These loads have been given chunks since the last launch.
        self._due: dict[Load, None] = {}

    def add(self, load: Load, chunks: list[tuple[int, Chunk]]) -> None:
        """Pin readable chunks for a load that has no request."""
        for _, chunk in chunks:
            self._ledger.pin(chunk)
        load.ready += chunks
        load.busy += len(chunks)
        self._due[load] = None

    def hand_over(self, inbound: Inbound) -> None:
        """Pass a request's readable chunks, with their pins, to its load if it has one."""
        load = inbound.load
        if load is None:
            return
        for index, chunk in inbound.pinned.items():
            if load.needs(inbound.chunk_end(index)):
                load.ready.append((index, chunk))
                load.busy += 1
                self._due[load] = None
            else:
                self._ledger.unpin(chunk)
        inbound.pinned.clear()

    def launch(self, on_unpacked: OnUnpacked) -> None:
        """Unpack all chunks that are ready."""
        for load in self._due:
            if not load.ready:
                continue
            chunks = sorted(load.ready, key=itemgetter(0))
            load.ready = []
            unpack = Unpack(
                tables=load.tables,
                runs=runs_of(self._layout, chunks, load.start, load.total_tokens),
                after=load.after,
                done=functools.partial(self._unpacked, load, chunks, on_unpacked),
            )
            # It goes first, since the decoder waits for it and nobody waits for a commit's reply.
            self._out.insert(0, unpack)
        self._due.clear()

    def finish(self, load: Load, outcome: int | PDError, now: float) -> None:
        """Settle a load's outcome. It is reported when no unpack writes its blocks any more."""
        load.outcome = outcome
        if isinstance(outcome, PDError):
            for _, chunk in load.ready:
                self._ledger.unpin(chunk)
            load.busy -= len(load.ready)
            load.ready = []
        if self._writes_blocks_of(load):
            return
        if not isinstance(outcome, PDError):
            self._stats.loaded_tokens += outcome - load.start
            self._stats.observe("load", now - load.started_at)
        self._out.append(Resolve(load.future, outcome))
        if load.inbound:
            # The request is kept until the sender's next heartbeat, and the prompt need not be.
            load.inbound.load = None

    def _writes_blocks_of(self, load: Load) -> bool:
        return load.busy > 0

    def _unpacked(
        self,
        load: Load,
        chunks: list[tuple[int, Chunk]],
        on_unpacked: OnUnpacked,
        result: list[int] | PDError,
        now: float,
    ) -> None:
        error: PDError | None = None
        damaged: list[int] = []
        if isinstance(result, PDError):
            error = result
        elif result:
            damaged = result
            error = ChecksumError(f"chunks {damaged} changed after they were packed")
        for index, chunk in chunks:
            chunk.was_read = True
            if index in damaged:
                self._ledger.forget(chunk)
            self._ledger.unpin(chunk)
        load.busy -= len(chunks)
        on_unpacked(load, error, now)
