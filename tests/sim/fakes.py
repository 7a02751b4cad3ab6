"""A device and a link for the production mover. They move real bytes, but take their time."""

import copy
import itertools
import struct
import zlib
from collections import deque

from pdtransfer.errors import TransferFailed
from pdtransfer.runtime.mover import Mover
from tests.sim.world import LIMITS, LONGEST_WRITE_S

CHUNK = 2
# A cell is one token of one head of one layer.
CELL = struct.Struct("I")
JUNK = 0xDEADBEEF
# This cell is so large that a state of a few rows makes several chunks.
STATE_CELL = struct.Struct("I508x")
# This cell is so large that the cache compresses a chunk.
TILE_CELL = struct.Struct("I4092x")


def cells_of(layout, number):
    """A KV group's (layer, head, state, size) cells as a grid, numbered over the whole model."""
    group = layout.groups[number]
    ranks = layout.ranks
    first = group.first_head(ranks.tp_rank, ranks.tp_size)
    heads = range(first, first + group.heads)
    kind = len(group.state), group.cell_bytes
    return [[(layer, head, *kind) for head in heads] for layer in group.layer_ids]


def true_kv(weights, tokens, position, cell):
    """Return a cell's right value. For a state, `position` is a row, and every token counts."""
    seen = tokens if cell[2] else tokens[: position + 1]
    value = hash((weights, *seen, position, *cell))
    return value & (0xFFFFFF if value % 61 else 0xFFFFFFFF)


def compress(data, cell_bytes):
    """A cell shrinks to three bytes, if its fourth is zero. Otherwise none does."""
    starts = range(0, len(data), cell_bytes)
    return data if any(data[3::cell_bytes]) else b"".join(data[x : x + 3] for x in starts)


def decompress(data, nbytes, cell_bytes):
    starts = range(0, 3 * nbytes // cell_bytes, 3)
    return b"".join(data[x : x + 3].ljust(cell_bytes, b"\0") for x in starts)


class Blocks(dict):
    """One request's KV on one rank, by (position, cell). It also stands for its block tables."""

    # The blocks are ours until the engine has them back.
    is_ours = True

    def give_back(self):
        self.is_ours = False

    def compute(self, layout, weights, tokens, end, layers, with_state=False):
        for number, group in enumerate(layout.groups):
            for cell in itertools.chain(*cells_of(layout, number)):
                is_due = with_state if group.state else cell[0] in layers
                if not is_due:
                    continue
                for position in range(group.rows(range(end), 0).stop):
                    self[position, cell] = true_kv(weights, tokens[:end], position, cell)

    def is_right(self, layout, weights, tokens, start, end):
        return all(
            self.get((position, cell)) == true_kv(weights, tokens[:end], position, cell)
            for number, group in enumerate(layout.groups if start < end else ())
            for cell in itertools.chain(*cells_of(layout, number))
            for position in group.rows(range(start, end), end)
        )


class Future:
    def __init__(self, node, callback, blocks_free=None):
        self.callback = callback
        self.blocks_free = blocks_free
        node.futures.add(self)


class Event:
    def __init__(self):
        self.has_come = False
        self.waiters = []

    def come(self):
        self.has_come = True
        for waiter in self.waiters:
            waiter()


class Job:
    # After a pack, each of the sums has a length beside it.
    sums = error = None

    def done(self):
        if self.error:
            raise self.error
        return self.sums is not None

    def checksums(self):
        return [x[0] for x in self.sums]

    def lengths(self):
        return [x[1] for x in self.sums]


class Pool:
    address = 0

    def __init__(self, pages, page_bytes, may_write=lambda offset, nbytes: True):
        self.memory = bytearray(pages * page_bytes)
        self.page_bytes = page_bytes
        self.may_write = may_write

    def in_pages_of(self, page_bytes):
        view = copy.copy(self)
        view.page_bytes = page_bytes
        return view

    def pages_in(self, offset, nbytes):
        return range(offset // self.page_bytes, (offset + nbytes - 1) // self.page_bytes + 1)

    def write(self, offset, data, is_late=False):
        kept = self.may_write(offset, len(data))
        assert kept or is_late, "a write landed in a page that was not kept for it"
        self.memory[offset : offset + len(data)] = data


class Stream:
    """Runs its kernels in order, each some time after its launch."""

    def __init__(self, node):
        self._node = node
        self._world = node.world
        self._queue = deque()
        self._is_running = False

    def wait_event(self, event):
        self._queue.append(event)
        event.waiters.append(self._next)
        self._next()

    def fence(self):
        """The engine's side of it is `then`."""

    def then(self, function):
        """Call it when all that is launched has run, as a fenced engine would go on."""
        self._queue.append((Job(), lambda: function() or []))
        self._next()

    def pack(self, kv, pool, region, blocks, chunks, pages, end, first, size, room):
        def one(chunk, page):
            assert blocks.is_ours, "packed from blocks that were given back"
            places, cell = _places(kv, region, chunk, size, end)
            values = [blocks.get(place, JUNK) if place[0] >= first else 0 for place in places]
            data = b"".join(map(cell.pack, values))
            sent = compress(data, cell.size) if room else data
            pool.write(page * pool.page_bytes + region.offset, sent[: room or None])
            return zlib.crc32(data), len(sent)

        return self._launch(lambda: list(map(one, chunks, pages)))

    def unpack(self, kv, pool, region, blocks, chunks, pages, end, first, size, room):
        def one(chunk, page):
            assert blocks.is_ours, "blocks were written after their load had ended"
            places, cell = _places(kv, region, chunk, size, end)
            offset = page * pool.page_bytes + region.offset
            data = pool.memory[offset : offset + len(places) * cell.size]
            data = decompress(data, len(places) * cell.size, cell.size) if room else data
            for place, (value,) in zip(places, cell.iter_unpack(data), strict=True):
                if place[0] >= first:
                    blocks[place] = value
            return (zlib.crc32(data),)

        return self._launch(lambda: list(map(one, chunks, pages)))

    def checksum(self, pool, pages, lengths):
        # Here a checksum only serves as a barrier.
        return self._launch(lambda: [(0,)] * len(pages))

    def _launch(self, work):
        if self._world.chance(self._world.errors / 16):
            raise TransferFailed("a launch failed")
        job = Job()
        self._queue.append((job, work))
        self._next()
        return job

    def _next(self):
        while self._queue and isinstance(self._queue[0], Event) and self._queue[0].has_come:
            self._queue.popleft()
        if self._queue and not self._is_running and not isinstance(self._queue[0], Event):
            self._is_running = True
            self._world.after(self._world.delay(0.5), self._run)

    def _run(self):
        if self._node.alive:
            job, work = self._queue.popleft()
            job.sums = work()
            self._is_running = False
            self._next()
            self._node.handle()


def _places(kv, region, chunk, size, end):
    rows = kv[region.first_layer : region.first_layer + region.layers]
    cells = [x for row in rows for x in row[region.first_head : region.first_head + region.heads]]
    positions = range(chunk * size, min((chunk + 1) * size, end))
    places = [(position, cell) for cell in cells for position in positions]
    return places, next(x for x in (CELL, STATE_CELL, TILE_CELL) if x.size == cells[0][3])


class Link:
    """A copy goes on while its process is paused, and after its request was called off."""

    def __init__(self, node, pool):
        self._node = node
        self._world = node.world
        self._pool = pool
        # On a link that is cut, no copy ever ends.
        self.is_cut = False
        # Each copy under way has its ranges here, under its handle.
        self.copying = {}
        self._results = {}

    def connect(self, name, metadata, label):
        if self._world.chance(self._world.errors / 8):
            raise TransferFailed("no connection")

    def disconnect(self, name):
        pass

    def post(self, name, device, ranges, read):
        world = self._world
        handle = self._world.number()
        is_late = world.chance(world.late_writes)
        delay_s = LIMITS.quarantine_s + 10 * world.rng.random() if is_late else None
        self.copying[handle] = ranges
        if not self.is_cut:
            copy = handle, world.by_boot[name], ranges, read, is_late
            world.after(delay_s or world.delay(LONGEST_WRITE_S), self._land, *copy)
        return handle

    def poll(self, name, handle):
        if self._results.get(handle) is False:
            raise TransferFailed("a copy failed")
        return handle in self._results

    def abandon(self, name, handle):
        del self.copying[handle]

    def _land(self, handle, peer, ranges, read, is_late):
        world = self._world
        if not self._node.alive:
            return
        has_failed = not peer.alive or world.chance(world.errors)
        count = world.rng.randrange(len(ranges) + 1) if has_failed else len(ranges)
        landed = ranges[:count] if peer.alive else []
        for ours, theirs, nbytes in landed:
            here = self._pool, ours
            there = peer.pool, theirs
            source, start = there if read else here
            target, offset = here if read else there
            data = source.memory[start : start + nbytes]
            if is_flipped := world.chance(world.flips):
                data[0] ^= 1
            world.has_damage |= bool(is_flipped or is_late)
            target.write(offset, data, is_late)
        self.copying.pop(handle, None)
        self._results[handle] = not has_failed
        self._node.handle()


def equip(node, layout, pool, map_pool=None):
    """Give a node the production mover, over fakes."""
    node.pool, node.link, node.packs = pool, Link(node, pool), Stream(node)
    kv = [cells_of(layout, number) for number in range(len(layout.groups))]
    seams = node.packs, Stream(node), lambda: (pool, node.link), map_pool
    node.mover = Mover(kv, *seams, LIMITS.quarantine_s)


def check_source_pages(node, free_pages):
    for ours, _, nbytes in itertools.chain(*node.link.copying.values()):
        is_free = any(page in free_pages for page in node.pool.pages_in(ours, nbytes))
        assert not is_free, "a page is free while a copy uses it"
