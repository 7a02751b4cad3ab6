"""The life of a batch: it is packed into our pages, written to the receiver's, and committed."""

from __future__ import annotations

import functools
from typing import Any

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Pack, Packed, Write
from pdtransfer.core.send.batching import Batcher
from pdtransfer.core.send.outbound import Batch, Leg
from pdtransfer.core.send.peers import Peers
from pdtransfer.core.send.requests import Requests
from pdtransfer.core.states import BATCH, BatchState
from pdtransfer.errors import DeadlineExceeded, PDError
from pdtransfer.stats import Stats


class Pipeline:
    def __init__(
        self,
        *,
        page_bytes: int,
        requests: Requests,
        peers: Peers,
        batcher: Batcher,
        stats: Stats,
        out: list[Any],
    ) -> None:
        self._page_bytes = page_bytes
        self._requests = requests
        self._peers = peers
        self._batcher = batcher
        self._stats = stats
        self._out = out
        # Each batch that is being written has its number of bytes here.
        self._writing: dict[Batch, int] = {}

    @property
    def quarantined_pages(self) -> int:
        """Count our pages from which a write that nobody wants is still reading."""
        return sum(len(batch.pages) for batch in self._writing if batch.leg.closed)

    def launch(self, now: float) -> None:
        """Pack each batch that the batcher can cut now."""
        if not self._batcher:
            return
        for leg, batch in self._batcher.take(now):
            if batch is None:
                self._requests.touch(leg.request)
            else:
                self._pack(batch)

    def confirm(self, leg: Leg, number: int, now: float) -> bool:
        """End a batch whose commit is answered. Return False if none waited for that answer."""
        batch = leg.batches.get(number)
        if batch is None or batch.state is not BatchState.COMMITTING:
            return False
        del leg.batches[number]
        self._stats.observe("commit", now - batch.since)
        return True

    def repeat_commits(self, leg: Leg, long_ago: float) -> None:
        for batch in leg.batches.values():
            if batch.state is BatchState.COMMITTING and batch.since <= long_ago:
                self._commit(batch)

    def _pack(self, batch: Batch) -> None:
        request = batch.leg.request
        batch.leg.batches[batch.number] = batch
        request.reading.append(batch)
        pack = Pack(
            tables=request.tables,
            runs=batch.runs,
            after=request.events,
            is_revoked=lambda: request.error is not None,
            done=functools.partial(self._packed, batch),
        )
        request.events = []
        self._out.append(pack)

    def _packed(self, batch: Batch, result: Packed | PDError, now: float) -> None:
        leg = batch.leg
        self._batcher.end_packing(batch)
        if isinstance(result, PDError):
            self._requests.fail(leg.request, result, now)
        # A request that is sent in place is written from the caller's own pages.
        if leg.closed or not leg.request.in_place:
            self._stop_reading(batch)
        if leg.closed or isinstance(result, PDError):
            self._batcher.give_back(batch)
            del leg.batches[batch.number]
        else:
            self._write(batch, result, now)

    def _write(self, batch: Batch, packed: Packed, now: float) -> None:
        peer = batch.peer
        self._move(batch, BatchState.WRITING, now)
        batch.note_packed(packed)
        ranges = batch.ranges(self._page_bytes, packed.lengths)
        nbytes = sum(length for _, _, length in ranges)
        self._writing[batch] = nbytes
        self._peers.write_began(peer, nbytes, now)
        write = Write(
            peer=peer.welcome.boot,
            device=peer.welcome.device,
            ranges=ranges,
            done=functools.partial(self._written, batch),
        )
        self._out.append(write)

    def _written(self, batch: Batch, result: int | PDError, now: float) -> None:
        leg = batch.leg
        peer = batch.peer
        if isinstance(result, PDError):
            self._write_failed(batch, result, now)
        else:
            self._stats.sent_bytes += result
            self._stats.saved_bytes += batch.saved_bytes
            peer.compression.written(result, now)
        self._peers.write_ended(peer, self._writing.pop(batch), now)
        self._batcher.give_back(batch)
        self._move(batch, BatchState.COMMITTING, now)
        if leg.request.in_place:
            self._stop_reading(batch)
        if leg.closed:
            del leg.batches[batch.number]
            self._peers.end_if_quiet(leg, peer)
        else:
            self._commit(batch)

    def _write_failed(self, batch: Batch, error: PDError, now: float) -> None:
        if isinstance(error, DeadlineExceeded):
            self._stats.expired_quarantine_pages += len(batch.pages)
        self._peers.unlink(batch.peer)
        if not batch.leg.closed:
            self._requests.fail(batch.leg.request, error, now)

    def _commit(self, batch: Batch) -> None:
        peer = batch.peer
        commit = wire.CommitRequest(
            sender=self._peers.boot,
            receiver=peer.welcome.boot,
            transfer=batch.leg.transfer,
            batch=batch.number,
            chunks=batch.chunks,
            slices=batch.slice_numbers,
            checksums=batch.checksums,
            compressed=batch.compressed,
        )
        self._peers.send(peer, commit)

    def _stop_reading(self, batch: Batch) -> None:
        """The batch no longer uses the caller's memory."""
        request = batch.leg.request
        request.reading.remove(batch)
        self._requests.touch(request)

    def _move(self, batch: Batch, state: BatchState, now: float) -> None:
        self._stats.observe(batch.state.value, now - batch.since)
        BATCH.move(batch, state)
        batch.since = now
