"""Cache servers, their drives, the store that they share, and their clients: first under faults,
then with none."""

import copy
import functools
import zlib
from collections import Counter

from pdtransfer.cache.client.loads import CacheLoad, Loads
from pdtransfer.cache.client.route import Routes
from pdtransfer.cache.client.saves import SavedPrompt, Saves, SaveStep
from pdtransfer.cache.client.session import ClientMachine
from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format import shards
from pdtransfer.cache.format.entry import HEADER_BYTES, Flaw
from pdtransfer.cache.format.record import Record
from pdtransfer.cache.format.sections import prompts_for, sections_of
from pdtransfer.cache.server.machine import CacheMachine
from pdtransfer.cache.tiers.drives import DISK_OVERHEAD_BYTES, File, Stock, Updated
from pdtransfer.cache.tiers.resharding import Memory, Reshard, Verify, reshard, verify
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.core.states import PageState
from pdtransfer.errors import ChecksumError, PDError, PeerLost
from pdtransfer.model.layout import KVGroup, Layout, Ranks
from tests.sim.fakes import (
    CELL,
    CHUNK,
    TILE_CELL,
    Blocks,
    Event,
    Future,
    Pool,
    check_source_pages,
    decompress,
    equip,
)
from tests.sim.world import FAULTS_S, LIMITS, LONGEST_PAUSE_S, REST_S, Node, World


@functools.cache
def layouts_of(cell_bytes):
    """An undivided engine's, and those of two halves."""
    groups = [
        (
            KVGroup(
                layer_ids=(0, 1),
                heads=heads,
                total_heads=2,
                cell_bytes=cell_bytes,
                dtype="bfloat16",
                block_size=1,
            ),
        )
        for heads in (2, 1, 1)
    ]
    ranks = Ranks(0, 1), Ranks(0, 2), Ranks(1, 2)
    return [Layout("m", CHUNK, *each) for each in zip(groups, ranks, strict=True)]


class Store:
    """The calls of pdtransfer/cache/tiers/store.py, on dicts."""

    def __init__(self):
        self.values = {}
        self.clears = {}
        self.shards = {}

    def sizes(self, server, keys):
        return [HEADER_BYTES + len(self.values[x][0]) if x in self.values else None for x in keys]

    def get(self, server, values):
        results = []
        for key, _, offset, nbytes, _ in values:
            data, checksums = self.values.get(key, (b"", None))
            server.pool.write(offset, data.ljust(nbytes)[:nbytes])
            results.append(checksums if len(data) == nbytes else Flaw.GONE)
        return results

    def put(self, server, values):
        for key, label, offset, nbytes, _ in values:
            self.values[key] = server.pool.memory[offset : offset + nbytes], label.checksums
        return [True] * len(values)

    def remove(self, server, keys):
        for key in keys:
            self.values.pop(key, None)

    def purge(self, server, pattern):
        """A purge may never get to run, so nothing must depend on it."""

    def sync(self, server, clears, known):
        self.clears |= {x: max(ours, self.clears.get(x, 0)) for x, ours in clears.items()}
        self.shards |= {x: sorted({*ours, *self.shards.get(x, ())}) for x, ours in known.items()}
        return {x: self.clears[x] for x in clears}, {x: self.shards[x] for x in known}


class Disk(dict):
    """One drive's entries by name, each with its bytes and its label."""

    record = Record()

    def survey(self):
        return Stock(
            files=[File(name, len(data)) for name, (data, _) in self.items()],
            damaged=[],
            labels=[label for _, label in self.values()],
            record=copy.deepcopy(self.record),
            are_copies_alike=True,
        )


class ServerNode(Node):
    def __init__(self, world, port, pages, disk_chunks, drives, store):
        """`drives` outlive it."""
        super().__init__(world)
        self.drives = drives
        self._store = store
        self.boot = f"c{self.pid}"
        page_bytes = world.page_bytes
        size = len(drives) * disk_chunks * (page_bytes + DISK_OVERHEAD_BYTES)
        folders = [f"/{number}" for number in range(len(drives))]
        fleet = "fleet" if store else None
        started = int(world.now * 1e9)
        self.tiers = Tiers(pages * page_bytes, folders, size, fleet=fleet, started=started)
        self.machine = CacheMachine(
            boot=self.boot, tiers=self.tiers, limits=LIMITS, day_s=0, is_gone=world.is_gone
        )
        self.machine.start([None if self._fails() else x.survey() for x in drives], world.now)
        self.pool = Pool(pages, page_bytes, self._is_kept)
        # Each clear must have deleted these files before it is answered.
        self._cleared = {}
        world.ports[port] = world.by_boot[self.boot] = self
        self.later(0, self.machine.tick)

    def is_idle(self):
        return False

    def is_clean(self):
        stats = self.machine.stats()
        is_whole = stats.ram.used_bytes == sum(x.page_bytes for x in self.tiers.ram.chunks.values())
        has_pins = stats.pinned_chunks or any(x.pins for x in self.tiers.ram.chunks.values())
        return is_whole and not has_pins and self.machine.is_quiet(0)

    def clear(self, now):
        number = self.world.number()
        self.world.was_cleared = True
        self._cleared[number] = [file for files in self.drives for file in files.values()]
        self.machine.on_request("operator", wire.CacheClear("operator", number), now)

    def on_Reply(self, caller, message):
        if caller != "operator":
            return super().on_Reply(caller, message)
        left = [file for files in self.drives for file in files.values()]
        kept = [x for x in left if any(x is old for old in self._cleared[message.number])]
        assert message.error or not kept, "a clear was answered before its files were gone"

    def on_Expose(self, done):
        self.later(0, done, (b"", 0))

    def on_OpenDrive(self, drive, done):
        def check(now):
            is_in_place = not (self.tiers.drives[drive].is_away or self._fails())
            done(is_in_place or (not self._fails() and self.drives[drive].survey()), now)

        self.later(self.world.delay(2), check)

    def on_ReadFile(self, drive, chunk, wanted, done):
        def read(now):
            data, label = self.drives[drive].get(chunk.key, (b"", None))
            self.pool.memory[self._span(chunk)] = data.ljust(chunk.page_bytes)[: chunk.page_bytes]
            if label is None:
                return done(Flaw.GONE, now)
            if any(ours < latest for ours, latest in zip(label.epoch, wanted.epoch, strict=True)):
                return done(Flaw.CLEARED, now)
            is_read = label.version == wanted.version and not self._fails()
            done(label.checksums if is_read else Flaw.UNREAD, now)

        self.later(self.world.delay(2), read)

    def on_UpdateFiles(self, drive, delete, record, write, stamp, done):
        disk = self.drives[drive]

        def update(now):
            for name in delete:
                is_lost = disk.pop(name, None) and not any(name in x for x in self.drives)
                assert not is_lost or self._may_delete(), "a sound entry was deleted"
            if record and self._fails():
                return done(Updated(undeleted=[], is_recorded=False, written=0), now)
            disk.record = record or disk.record
            count = len(write) // 2 if self._fails() else len(write)
            for file, chunk, label in write[:count]:
                disk[file.name] = self.pool.memory[self._span(chunk)], label
            done(Updated(undeleted=[], is_recorded=bool(record), written=count), now)

        self.later(self.world.delay(2), update)

    def _may_delete(self):
        has_evicted = self.tiers.disk_stats.evicted_chunks
        return has_evicted or self.world.was_cleared or self.world.has_damage

    def on_Reshard(self, *fields):
        def build(now):
            action = Reshard(*fields)
            result = reshard(action, self._memory())
            assert isinstance(result, bytes) or self.world.has_damage, "a wrong byte was readable"
            action.done(result, now)

        self.later(self.world.delay(2), build)

    def on_Verify(self, *fields):
        action = Verify(*fields)
        self.later(
            self.world.delay(2), lambda now: action.done(verify(action, self._memory()), now)
        )

    def _memory(self):
        ram = self.pool.memory
        more = bytearray()

        def read(address, nbytes):
            memory, start = (ram, address) if address < len(ram) else (more, address - len(ram))
            return memory[start : start + nbytes]

        def allocate(nbytes):
            more.extend(bytes(nbytes))
            return len(ram) + len(more) - nbytes

        def move(target, source, nbytes):
            self.pool.write(target, read(source, nbytes))

        def expand(target, nbytes, source, room):
            start = target - len(ram)
            more[start : start + nbytes] = decompress(read(source, room), nbytes, TILE_CELL.size)

        return Memory(
            ram=0,
            allocate=allocate,
            copy=move,
            decompress=expand,
            checksum=lambda *span: zlib.crc32(read(*span)),
        )

    def on_RemoteCall(self, method, arguments, done):
        def call(now):
            result = getattr(self._store, method)(self, *arguments)
            done(PeerLost("the store failed") if self._fails() else result, now)

        self.later(self.world.delay(6), call)

    def _fails(self):
        return self.world.chance(self.world.errors)

    def _span(self, chunk):
        return slice(chunk.page * chunk.page_bytes, (chunk.page + 1) * chunk.page_bytes)

    def _is_kept(self, offset, nbytes):
        starts = range(offset - offset % wire.ALIGNMENT, offset + nbytes, wire.ALIGNMENT)
        owners = [self.tiers.arena.in_the_way(wire.ALIGNMENT, start) for start in starts]
        return not self.alive or all(x and x[0].state is not PageState.READABLE for x in owners)


class ClientNode(Node):
    def __init__(self, world, seen, port, layout):
        super().__init__(world)
        rng = world.rng
        self._seen = seen
        self.place = (port, layout)
        self._layout = layout
        self._sections = sections_of(layout)
        pages = rng.choice((2, 4, 8))
        is_local = rng.random() < 0.5
        self.machine = ClientMachine(f"c{self.pid}", ("host", port), LIMITS, world.now)
        page_bytes = shards.Shard.of(layout).page_bytes
        batch_bytes = rng.choice((1, 2, 99)) * page_bytes
        self.routes = Routes(
            self.machine, pool_pages=pages, page_bytes=page_bytes, batch_bytes=batch_bytes
        )
        self.loads = Loads(self.machine, self.routes, layout, launches_block=rng.random() < 0.5)
        self.saves = Saves(
            self.machine, self.routes, layout, process=self.process, compresses=rng.random() < 0.8
        )
        mapped = lambda boot: world.by_boot[boot].pool if is_local else None  # noqa: E731
        equip(self, layout, Pool(pages, page_bytes), mapped)
        self.later(0, self.machine.tick)

    def is_idle(self):
        return False

    def is_clean(self):
        return not self.futures and self.routes.pages.count == self.routes.pages.total

    def check(self):
        check_source_pages(self, self.routes.pages)

    def _keyed(self):
        return self._sections, prompts_for(self._sections, None)

    def save(self, tokens, ended, now):
        world = self.world
        blocks = Blocks()
        saved = SavedPrompt(*self._keyed())
        future = Future(self, ended, Future(self, lambda _: blocks.give_back()))
        step = SaveStep(tokens, [blocks], future)
        self.machine.run(self.saves.save(saved, step), (future,), now)

        def launch_layer(layer, now):
            event = Event()
            step.computed.append([event])
            compute = functools.partial(
                blocks.compute, self._layout, 0, tokens, len(tokens), [layer]
            )
            world.after(world.delay(0.5), lambda: compute() or event.come())
            if not layer:
                self.later(world.delay(6), launch_layer, 1)

        def cancel(now):
            saved.is_cancelled = True
            self.mover.fence()
            self.packs.then(blocks.give_back)

        launch_layer(0, now)
        if world.chance(0.15):
            self.later(world.rng.random() * 0.02, cancel)

    def load(self, tokens, must_succeed, now):
        world = self.world
        blocks = Blocks()
        end = len(tokens) // CHUNK * CHUNK
        start = world.rng.choice((0, world.rng.randint(0, end)))

        def verified(layers, outcome):
            if not isinstance(outcome, PDError):
                right = Blocks()
                right.compute(self._layout, 0, tokens, end, layers)
                assert all(blocks.get(x) == right[x] for x in right if x[0] >= start), (
                    "a wrong byte"
                )

        def loaded(outcome):
            blocks.give_back()
            verified((0, 1), outcome)
            self._seen["cache loads"] += not isinstance(outcome, PDError) and end > start
            if isinstance(outcome, ChecksumError):
                is_expired = world.now > now + LIMITS.lease_s
                assert world.has_damage or is_expired, "a wrong byte was readable"
            elif not (world.late_writes and world.has_damage):
                # With a late write about, a source of this load might yet be ruined.
                assert not (must_succeed and isinstance(outcome, PDError)), f"no fault: {outcome!r}"

        by_layer = range(2 * world.rng.randrange(2))
        groups = [Future(self, functools.partial(verified, [layer])) for layer in by_layer]
        load = CacheLoad(*self._keyed(), tokens[:end], start, [blocks], [], groups)
        self.machine.run(self.loads.load(load), (Future(self, loaded), *groups), now)


def simulate_cache(seed):
    """Return counts that show what was exercised. Raise if an invariant broke."""
    world = World(seed)
    seen = Counter()
    # Nothing is sent twice on this wire.
    world.decode, world.repeats = wire.decode, 0
    world.was_cleared = False
    rng = world.rng
    store = world.rng.choice((None, Store()))
    whole, *halves = layouts_of(rng.choice((CELL, CELL, TILE_CELL)).size)
    world.page_bytes = shards.Shard.of(whole).page_bytes
    pages = rng.randint(3, 6)
    disk_chunks = rng.choice((0, 4, 12))
    ports = (1, 2) if store else (1,)
    drives = {port: [Disk() for _ in range(rng.randint(1, 2))] for port in ports}

    def new_server(port):
        ServerNode(world, port, pages, disk_chunks, drives[port] if disk_chunks else [], store)

    for port in ports:
        new_server(port)
    layouts = [whole] * rng.randint(1, 2) + halves * rng.randrange(2)
    clients = [ClientNode(world, seen, rng.choice(ports), layout) for layout in layouts]
    prompts = [[rng.randrange(2)] * 2 + [n] * rng.randint(0, 2 * CHUNK) for n in range(5)]

    def use():
        client = rng.choice(clients)
        tokens = rng.choice(prompts)
        if rng.random() < 0.5:
            client.handle(client.save, tokens, lambda outcome: None)
        else:
            client.handle(client.load, tokens, False)

    def strike():
        kind = rng.choice(("pause", "pause", "kill", "restart", "clear", "lose the store"))
        number = rng.randrange(len(clients))
        server = world.ports[port := rng.choice(ports)]
        if kind == "pause":
            rng.choice([server, *clients]).paused_until = world.now + rng.random() * LONGEST_PAUSE_S
        elif kind == "kill":
            clients[number].kill()
            clients[number] = ClientNode(world, seen, *clients[number].place)
        elif kind == "restart":
            server.kill()
            new_server(port)
        elif kind == "clear":
            server.handle(server.clear)
        elif store:
            store.__init__()

    def come_to_rest():
        def is_clean():
            return all(node.is_clean() for node in (*clients, *world.ports.values()))

        assert world.run(REST_S, is_clean), "a hang, or a page that never came back"

    within_s = rng.choice((0.1, 1, FAULTS_S))
    for event, count in ((use, rng.randint(8, 20)), (strike, rng.randrange(4))):
        for _ in range(count):
            world.after(rng.random() * within_s, event)
    world.run(FAULTS_S + LONGEST_PAUSE_S)
    world.faulty = False
    come_to_rest()
    # This leaves time for late messages, and for the clients to find the server again.
    world.run(LIMITS.allocation_s + 2)
    come_to_rest()
    for server in world.ports.values():
        stats = server.machine.stats()
        seen.update({"files written": stats.disk.stored_chunks, "built": stats.resharded_chunks})
        labels = [server.tiers.catalog.label(x, {}) for x in server.tiers.ram.chunks.values()]
        seen["compressed entries"] += sum(label.version > 1 for label in labels)
    # Where another tier has room for it, the last prompt may be longer than RAM.
    count = 4 if store or disk_chunks == 12 else 1
    tokens = [9] * (count * CHUNK)
    writer = clients[0]
    reader = rng.choice(clients)

    def saved(outcome):
        assert outcome == count, f"no fault: {outcome!r}"
        # The load waits until the store has the chunks.
        reader.later(1.5, reader.load, tokens, True)

    world.delay = lambda longest_s=0: 0.001  # As on TCP, no message overtakes another any more.
    writer.handle(writer.save, tokens, saved)
    world.run(2)
    come_to_rest()
    return seen
