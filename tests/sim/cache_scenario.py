"""A cache server, its disk and its clients: first under faults, then with none."""

import functools
from collections import Counter

from pdtransfer.cache import messages as wire
from pdtransfer.cache import shards
from pdtransfer.cache.copies import CacheLoad, Copies, SavedPrompt, SaveStep
from pdtransfer.cache.machine import CacheMachine
from pdtransfer.cache.session import ClientMachine
from pdtransfer.cache.tiers import DISK_OVERHEAD_BYTES, File, Tiers
from pdtransfer.core.states import PageState
from pdtransfer.errors import ChecksumError, PDError
from pdtransfer.model.layout import KVGroup, Layout
from tests.sim.fakes import CELL, CHUNK, Blocks, Event, Future, Pool, check_source_pages, equip
from tests.sim.world import FAULTS_S, LIMITS, LONGEST_PAUSE_S, REST_S, Node, World

LAYOUT = Layout("m", CHUNK, (KVGroup((0, 1), 1, 1, CELL.size, "int32", 1),))
PAGE_BYTES, (SHARD, SPACE), PORT = shards.page_bytes(LAYOUT), shards.namespace(LAYOUT), 1


class ServerNode(Node):
    def __init__(self, world, pages, disk_chunks, files):
        """`files`, the disk, outlives it."""
        super().__init__(world)
        self.files, self.boot = files, f"c{self.pid}"
        self.tiers = Tiers(pages * PAGE_BYTES, disk_chunks * (PAGE_BYTES + DISK_OVERHEAD_BYTES))
        for name in files:
            self.tiers.disk.add(File(name, PAGE_BYTES))
        self.tiers.disk.trim()
        self.machine = CacheMachine(self.boot, self.tiers, LIMITS, 0, world.is_gone)
        self.pool = Pool(pages, PAGE_BYTES, self._is_kept)
        self._cleared = []  # the files that a clear must have deleted before it is answered
        world.ports[PORT] = world.by_boot[self.boot] = self

    def is_idle(self):
        return False

    def is_clean(self):
        stats = self.machine.stats()
        is_whole = stats.ram.used_bytes == stats.ram.chunks * PAGE_BYTES
        return is_whole and not stats.pinned_chunks and self.machine.is_quiet(0)

    def clear(self, now):
        self._cleared = list(self.files.values())
        self.machine.on_request("operator", wire.CacheClear("operator", 1), now)

    def on_Reply(self, caller, message):
        if caller != "operator":
            return super().on_Reply(caller, message)
        kept = [x for x in self.files.values() if any(x is old for old in self._cleared)]
        assert not kept, "a clear was answered before its files were gone"

    def on_Expose(self, done):
        self.later(0, done, (b"", 0))

    def on_ReadFile(self, chunk, done):
        def read(now):
            data, checksums = self.files.get(chunk.key, (b"", None))
            self.pool.memory[self._span(chunk)] = data.ljust(PAGE_BYTES)
            done(None if self.world.chance(self.world.errors) else checksums, now)

        self.later(self.world.delay(2), read)

    def on_UpdateFiles(self, delete, write, stamp, done):
        def update(now):
            for name in delete:
                self.files.pop(name, None)
            count = len(write) // 2 if self.world.chance(self.world.errors) else len(write)
            for file, chunk in write[:count]:
                self.files[file.name] = self.pool.memory[self._span(chunk)], chunk.checksums
            done(count, now)

        self.later(self.world.delay(2), update)

    def _span(self, chunk):
        return slice(chunk.page * PAGE_BYTES, (chunk.page + 1) * PAGE_BYTES)

    def _is_kept(self, page):
        owners = self.tiers.arena.in_the_way(PAGE_BYTES, page * PAGE_BYTES)
        return not self.alive or any(x.state is not PageState.READABLE for x in owners)


class ClientNode(Node):
    def __init__(self, world, seen):
        super().__init__(world)
        rng, self._seen = world.rng, seen
        pages, is_local = rng.choice((2, 4, 8)), rng.random() < 0.5
        self.machine = ClientMachine(f"c{self.pid}", ("host", PORT), LIMITS, world.now)
        sizes = {"pool_pages": pages, "batch_chunks": rng.choice((1, 2, 99))}
        blocks = rng.random() < 0.5
        self.copies = Copies(self.machine, LAYOUT, self.process, launches_block=blocks, **sizes)
        mapped = lambda boot: world.by_boot[boot].pool if is_local else None  # noqa: E731
        equip(self, LAYOUT, Pool(pages, PAGE_BYTES), mapped)
        self.later(0, self.machine.tick)

    def is_idle(self):
        return False

    def is_clean(self):
        return not self.futures and self.copies.pages.count == self.copies.pages.total

    def check(self):
        check_source_pages(self, self.copies.pages)

    def save(self, tokens, ended, now):
        world, blocks, saved = self.world, Blocks(), SavedPrompt(SHARD, SPACE.prompt())
        future = Future(self, ended, Future(self, lambda _: blocks.give_back()))
        step = SaveStep(tokens, [blocks], future)
        self.machine.run(self.copies.save(saved, step), (future,), now)

        def launch_layer(layer, now):
            event = Event()
            step.computed.append([event])
            compute = functools.partial(blocks.compute, LAYOUT, 0, tokens, len(tokens), [layer])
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
        world, blocks = self.world, Blocks()
        end = len(tokens) // CHUNK * CHUNK
        start = world.rng.choice((0, world.rng.randint(0, end)))

        def verified(layers, outcome):
            if not isinstance(outcome, PDError):
                right = Blocks()
                right.compute(LAYOUT, 0, tokens, end, layers)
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
            else:
                assert not (must_succeed and isinstance(outcome, PDError)), f"no fault: {outcome!r}"

        by_layer = range(2 * world.rng.randrange(2))
        groups = [Future(self, functools.partial(verified, [layer])) for layer in by_layer]
        load = CacheLoad(SHARD, SPACE.prompt(), tokens[:end], start, [blocks], [], groups)
        self.machine.run(self.copies.load(load), (Future(self, loaded), *groups), now)


def simulate_cache(seed):
    """Returns counts that show what was exercised. Raises if an invariant broke."""
    world, seen = World(seed), Counter()
    world.decode, world.repeats = wire.decode, 0  # nothing is sent twice on this wire
    rng, files = world.rng, {}
    pages, disk_chunks = rng.randint(3, 6), rng.choice((0, 4, 12))
    new_server = functools.partial(ServerNode, world, pages, disk_chunks, files)
    new_server()
    clients = [ClientNode(world, seen) for _ in range(rng.randint(1, 3))]
    prompts = [[rng.randrange(2)] * 2 + [n] * rng.randint(0, 2 * CHUNK) for n in range(5)]

    def use():
        client, tokens = rng.choice(clients), rng.choice(prompts)
        if rng.random() < 0.5:
            client.handle(client.save, tokens, lambda outcome: None)
        else:
            client.handle(client.load, tokens, False)

    def strike():
        kind, server = rng.choice(("pause", "pause", "kill", "restart", "clear")), world.ports[PORT]
        number = rng.randrange(len(clients))
        if kind == "pause":
            rng.choice([server, *clients]).paused_until = world.now + rng.random() * LONGEST_PAUSE_S
        elif kind == "kill":
            clients[number].kill()
            clients[number] = ClientNode(world, seen)
        elif kind == "restart":
            server.kill()
            new_server()
        else:
            server.handle(server.clear)

    def come_to_rest():
        def is_clean():
            return all(node.is_clean() for node in (*clients, world.ports[PORT]))

        assert world.run(REST_S, is_clean), "a hang, or a page that never came back"

    within_s = rng.choice((0.1, 1, FAULTS_S))
    for event, count in ((use, rng.randint(8, 20)), (strike, rng.randrange(4))):
        for _ in range(count):
            world.after(rng.random() * within_s, event)
    world.run(FAULTS_S + LONGEST_PAUSE_S)
    world.faulty = False
    come_to_rest()
    world.run(4)  # for late messages, and for the clients to find the server again
    come_to_rest()
    seen["files written"] = world.ports[PORT].tiers.disk.stats.stored_chunks
    tokens, writer, reader = [9] * (3 * CHUNK), rng.choice(clients), rng.choice(clients)

    def saved(outcome):
        assert outcome == 3, f"no fault: {outcome!r}"
        reader.later(0.01, reader.load, tokens, True)  # here, unlike on TCP, messages overtake

    writer.handle(writer.save, tokens, saved)
    world.run(0.5)
    come_to_rest()
    return seen
