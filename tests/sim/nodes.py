"""Senders, receivers and couriers: the production machines and mover, with their invariants."""

from msgspec import structs

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Pack
from pdtransfer.core.courier import CourierMachine
from pdtransfer.core.receive.machine import ReceiverMachine
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.core.states import InboundState
from tests.sim.fakes import Pool, check_source_pages, equip
from tests.sim.world import LIMITS, Node

# With `auto`, a write of a few cells counts as a sample, and its link as slow.
COMPRESSIONS = None, wire.Compression(wire.CODEC, True), wire.Compression(wire.CODEC, False, 8000)


class CourierNode(Node):
    def __init__(self, world):
        super().__init__(world)
        self.machine = CourierMachine(LIMITS)

    def is_idle(self):
        return not (self.machine.posts or self.machine.collections)

    def on_Resolve(self, future, outcome):
        assert future in self.futures, "a collection ended twice"
        super().on_Resolve(future, outcome)


class Rank(Node):
    def __init__(self, world, layout):
        super().__init__(world)
        self.layout = layout
        self.compression = world.rng.choice(COMPRESSIONS)
        self._take_weights()

    def reset(self, now):
        self._take_weights()
        self.machine.reset(self.layout, now)

    def _take_weights(self):
        self.weights = self.world.weights
        self.layout = structs.replace(self.layout, fingerprint=(("weights", str(self.weights)),))


class SenderNode(Rank):
    def __init__(self, world, layout, pages, layer_groups, port):
        super().__init__(world, layout)
        self.layer_groups = layer_groups
        self.port = port
        hello = wire.Hello(
            version=wire.VERSION,
            boot=f"s{self.pid}",
            layout=self.layout,
            bands=layer_groups,
            process=self.process,
        )
        sizes = {name: world.rng.choice((1, 2, 99)) for name in ("batch_chunks", "packing_chunks")}
        sizes["compression"] = self.compression
        self.machine = SenderMachine(hello, b"", LIMITS, pages=pages, **sizes)
        equip(self, layout, Pool(pages, layout.page_bytes))
        # The engine's thread makes these calls between a decision to pack and its launch.
        self.before_pack = []
        world.ports[port] = self

    def perform(self, action):
        while isinstance(action, Pack) and self.before_pack:
            self.before_pack.pop()(self.world.now)
        super().perform(action)

    def is_idle(self):
        peers = self.machine.peers.by_boot.values()
        has_requests = self.machine.requests.active or self.machine.promises.queued
        return not (has_requests or any(p.live or p.owed_beat for p in peers))

    def check(self):
        check_source_pages(self, self.machine.batcher.pages)

    def on_Push(self, host, port, message):
        self.world.ports[port].report(message)


class ReceiverNode(Rank):
    def __init__(self, world, layout, pages, address):
        super().__init__(world, layout)
        boot = f"r{self.pid}"
        self.address = address
        welcome = wire.Welcome(
            version=wire.VERSION,
            boot=boot,
            layout=self.layout,
            pages=pages,
            address=0,
            device=wire.HOST,
            heartbeat_s=LIMITS.heartbeat_s,
            compression=self.compression,
            takes_attempts=True,
        )
        self.machine = ReceiverMachine(welcome, b"", address, LIMITS, is_gone=world.is_gone)
        self.requests = self.machine.requests
        self.ledger = self.machine.requests.ledger
        equip(self, layout, Pool(pages, layout.page_bytes, self._is_kept))
        self.ever_readable = set()
        self.damaged_prompts = []
        world.ports[address.init_port] = world.ports[address.alloc_port] = self
        world.by_boot[boot] = self

    def is_idle(self):
        requests = self.requests
        busy = requests.by_id or self.machine.loads.waiting or self.ledger.quarantines
        tombstones = any(requests.tombstones())
        legs = any(session.legs for session in self.machine.sessions.by_boot.values())
        waiting = requests.turnstile.turns or requests.claims.by_id
        return not (busy or tombstones or legs or waiting or len(self.machine.mailbox))

    def on_Reply(self, caller, message):
        # Before the next `check`, a failed unpack may let go of a chunk and another evict it.
        self.ever_readable.update(self.ledger.chunks)
        super().on_Reply(caller, message)

    def check(self):
        requests = self.requests
        ledger = self.ledger
        inbounds = self.requests.inbounds()
        self.ever_readable.update(ledger.chunks)
        for chunk in ledger.chunks.values():
            assert (chunk.page in requests.pages) == (not chunk.pins), "a pinned page is free"
        pages = [chunk.page for chunk in (*ledger.chunks.values(), *self._kept())]
        assert len(set(pages)) == len(pages), "two chunks share a page"
        assert ledger.filling == sum(len(each.filling) for each in inbounds)
        assert requests.admission.reserved == sum(x.reserved for x in inbounds), "reserved in vain"
        assert requests.open_count == sum(each.state is InboundState.OPEN for each in inbounds)

    def _kept(self):
        filling = [chunk for each in self.requests.inbounds() for chunk in each.filling.values()]
        return filling + [x for chunks, _ in self.ledger.quarantines.values() for x in chunks]

    def _is_kept(self, offset, nbytes):
        return {chunk.page for chunk in self._kept()}.issuperset(self.pool.pages_in(offset, nbytes))
