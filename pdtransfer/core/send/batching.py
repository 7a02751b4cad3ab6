"""Cuts granted chunks into batches, and lends them the sender's pages."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator

from pdtransfer.core.limits import share
from pdtransfer.core.messages import MAX_KEYS, SKIP
from pdtransfer.core.pages import Pages
from pdtransfer.core.send.outbound import Batch, Leg, Peer
from pdtransfer.model.layout import Layout
from pdtransfer.model.parts import cut, is_compressible


class Batcher:
    def __init__(self, layout: Layout, pages: int, batch_chunks: int, packing_chunks: int) -> None:
        """A batch has at most `batch_chunks`, and at most `packing_chunks` are packed at a time."""
        self.pages = Pages(pages, rotate=False)
        # So many chunks are being packed.
        self._packing = 0
        self._layout = layout
        self._batch_chunks = min(batch_chunks, MAX_KEYS)
        self._packing_chunks = packing_chunks
        # These legs have granted chunks that are in no batch yet.
        self._line: OrderedDict[Leg, None] = OrderedDict()
        # These legs found no page. They are looked at again only when their peer may have one.
        self._starved: dict[Peer, OrderedDict[Leg, None]] = {}
        self._next_number = 1

    def __len__(self) -> int:
        return len(self._line) + sum(map(len, self._starved.values()))

    def offer(self, leg: Leg) -> None:
        if leg.peer is None or leg not in self._starved.get(leg.peer, ()):
            self._line[leg] = None

    def withdraw(self, leg: Leg) -> None:
        self._line.pop(leg, None)
        if leg.peer in self._starved:
            self._starved[leg.peer].pop(leg, None)
            if not self._starved[leg.peer]:
                del self._starved[leg.peer]

    def end_packing(self, batch: Batch) -> None:
        self._packing -= len(batch.chunks)

    def give_back(self, batch: Batch) -> None:
        if batch.leg.request.in_place:
            return
        batch.peer.pages_out -= len(batch.pages)
        for page in batch.pages:
            self.pages.give(page)

    def take(self, now: float) -> Iterator[tuple[Leg, Batch | None]]:
        """Yield each leg that moved on, with its new batch unless its chunks were all skipped.

        A leg that was served goes to the back, so a long prompt does not hold up a short one.
        """
        while self._packing < self._packing_chunks:
            leg = self._next_leg()
            if leg is None:
                return
            peer = leg.peer
            assert peer is not None
            numbers, start, end = self._next_range(leg, peer)
            if not numbers:
                continue
            room = min(self._batch_chunks, self._packing_chunks - self._packing)
            if not leg.request.in_place:
                room = min(room, self._room(peer))
            chunks, end = _chunks_to_send(leg, start, end, room)
            if end == start:
                self._starved.setdefault(peer, OrderedDict())[leg] = None
                continue
            for number in numbers:
                leg.launched[number] = end
            self._line[leg] = None
            if chunks:
                yield leg, self._batch(leg, peer, numbers, chunks, now)
            else:
                yield leg, None

    def _room(self, peer: Peer) -> int:
        return min(self.pages.count, share(self.pages.total) - peer.pages_out)

    def _next_leg(self) -> Leg | None:
        """Take a leg out of the line. Those that have waited for a page go first, peers in turn."""
        peer = next((peer for peer in self._starved if self._room(peer) > 0), None)
        if peer is None:
            return self._line.popitem(last=False)[0] if self._line else None
        legs = self._starved.pop(peer)
        leg, _ = legs.popitem(last=False)
        if legs:
            self._starved[peer] = legs
        return leg

    def _next_range(self, leg: Leg, peer: Peer) -> tuple[list[int], int, int]:
        """Return the numbers of the slices that lag furthest behind, and the start and the end of
        the chunks that all of them can take next."""
        request = leg.request
        numbers: list[int] = []
        start = len(leg.answers)
        end = start
        # Once its latest step has freed them, the engine may have overwritten the blocks.
        if leg.closed or not request.steps or request.steps[-1].freed:
            return numbers, start, end
        for number, piece in enumerate(peer.plan.slices):
            cursor = leg.launched[number]
            limit = leg.packable(piece)
            if cursor >= limit or cursor > start:
                continue
            if cursor < start:
                numbers = []
                start = cursor
                end = limit
            numbers.append(number)
            end = min(end, limit)
        return numbers, start, end

    def _batch(
        self, leg: Leg, peer: Peer, numbers: list[int], chunks: list[int], now: float
    ) -> Batch:
        request = leg.request
        layout = self._layout
        if request.in_place:
            pages = [request.pages[index] for index in chunks]
        else:
            pages = self.pages.take(len(chunks))
            peer.pages_out += len(pages)
        placed = [
            (leg.keys[index], index, page, None) for index, page in zip(chunks, pages, strict=True)
        ]
        tokens = range(min(request.latest.end_token, (chunks[-1] + 1) * layout.chunk_tokens))
        compresses = peer.compression.is_on and not request.in_place
        runs = []
        for number in numbers:
            piece = peer.plan.slices[number]
            run = cut(layout, piece, piece.source, placed, tokens, request.total_tokens)
            if compresses and is_compressible(layout.groups[run.place.group], piece):
                run = run.compressed()
            runs.append(run)
        batch = Batch(
            number=self._next_number,
            leg=leg,
            slice_numbers=numbers,
            chunks=chunks,
            pages=pages,
            runs=runs,
            since=now,
        )
        self._next_number += 1
        self._packing += len(chunks)
        return batch


def _chunks_to_send(leg: Leg, start: int, end: int, room: int) -> tuple[list[int], int]:
    """Return up to `room` chunks of a range that are not skipped, and where the rest begins."""
    chunks: list[int] = []
    for index in range(start, end):
        if leg.answers[index] == SKIP:
            continue
        if len(chunks) >= room:
            return chunks, index
        chunks.append(index)
    return chunks, end
