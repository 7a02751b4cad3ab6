"""Sender and receiver processes: the production machines over make-believe memory."""

from collections import Counter

from pdtransfer.core import messages as wire
from pdtransfer.core.receive.inbound import Phase, Unpack
from pdtransfer.core.receive.machine import ReceiverMachine
from pdtransfer.core.send.held import Holder, Puller
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.errors import TransferFailed
from tests.sim.world import LIMITS, LONGEST_WRITE_S, Node


def cells(layout, place, piece):
    """The (layer, head) pairs of a slice, numbered over the whole model."""
    group, ranks = layout.groups[place.group], layout.ranks
    head = group.first_head(ranks.tp_rank, ranks.tp_size) + place.head
    layers = group.layer_ids[place.layer : place.layer + piece.layers]
    return [(layer, head + i) for layer in layers for i in range(piece.heads)]


class SenderNode(Node):
    def __init__(self, world, layout, pages, bands, port):
        super().__init__(world)
        self.layout, self.bands, self.port = layout, bands, port
        process = wire.Process("host", self.pid, 0)
        hello = wire.Hello(wire.VERSION, f"s{self.pid}", layout, bands, process)
        sizes = {name: world.rng.choice((1, 2, 99)) for name in ("batch_chunks", "packing_chunks")}
        self.machine = SenderMachine(hello, b"", LIMITS, pages=pages, **sizes)
        self.holder = Holder(self.machine)
        self.out, self.advance = self.machine.out, self.machine.advance
        self.on_reply, self.on_request = self.machine.receive, self.holder.receive
        self.pool = [None] * pages
        self.in_use = {}  # page: the batch whose pack or write may touch it
        self.open_steps = set()
        world.ports[port] = self

    def tick(self, now):
        self.machine.tick(now)
        self.holder.tick()

    def is_idle(self):
        peers = self.machine.peers.by_boot.values()
        return not (self.machine.requests or any(p.live or p.owed_beat for p in peers))

    def check(self):
        pages = self.machine.batcher.pages
        assert not any(page in pages for page in self.in_use), "a page in use is free"
        assert pages.count + len(self.in_use) == pages.total, "a sender's page is lost"

    def on_Connect(self, peer, metadata):
        pass

    def on_Disconnect(self, peer):
        assert not peer.pages_out or not any(b.peer is peer for b in self.machine.writing)

    def on_Pack(self, batch):
        self.in_use.update(dict.fromkeys(batch.pages, batch))
        self.later(self.world.delay(0.5), self._pack, batch)

    def _pack(self, batch, now):
        request = batch.leg.request
        part = request.context
        for piece in batch.slices:
            assert batch.chunks[-1] < part.computed[piece.layer_group], (
                "packed before it was computed"
            )
        assert not part.blocks_reused, "packed from blocks that were given back"
        for index, page in zip(batch.chunks, batch.pages, strict=True):
            self.pool[page] = request.keys[index]
        error = self.world.chance(self.world.errors / 4)
        sums = [[0] * len(batch.chunks) for _ in batch.slices]
        self.machine.packed(batch, TransferFailed("pack") if error else sums, now)
        if batch not in self.machine.writing:
            self._done_with(batch)

    def on_Write(self, batch):
        self.world.after(self.world.delay(LONGEST_WRITE_S), self._land, batch)

    def _land(self, batch):
        """This goes on while the sender is paused, and after it has called the request off."""
        target = self.world.ports.get(batch.peer.address.init_port)
        there = target is not None and target.alive and target.boot == batch.peer.welcome.boot
        if not self.alive:
            return
        failed = not there or self.world.chance(self.world.errors)
        count = self.world.rng.randrange(len(batch.chunks) + 1) if failed else len(batch.chunks)
        for ours, theirs in zip(
            batch.pages[:count] if there else (), batch.remote_pages, strict=False
        ):
            assert self.in_use[ours] is batch, "a write's source was reused"
            for piece in batch.slices:
                target.write(theirs, cells(self.layout, piece.source, piece), self.pool[ours])
        self.handle(self._written, batch, TransferFailed("write") if failed else 1)

    def _written(self, batch, result, now):
        self._done_with(batch)
        self.machine.written(batch, result, now)

    def _done_with(self, batch):
        for page in batch.pages:
            del self.in_use[page]

    def on_BlocksFree(self, step):
        self.open_steps.remove((step, "free"))
        step.context.blocks_reused |= step.last

    def on_StepEnded(self, step, error):
        self.open_steps.remove((step, "end"))
        step.context.job.note(error)

    def on_Report(self, request, rank, error):
        request.context.job.report(rank, error)


class ReceiverNode(Node):
    def __init__(self, world, layout, pages, address):
        super().__init__(world)
        self.layout, self.boot, self.address = layout, f"r{self.pid}", address
        welcome = wire.Welcome(wire.VERSION, self.boot, layout, pages, 0, -1, LIMITS.heartbeat_s)
        self.machine = ReceiverMachine(welcome, b"", LIMITS)
        self.requests, self.ledger = self.machine.requests, self.machine.requests.ledger
        self.puller = Puller(self.machine, address, LIMITS)
        self.out, self.advance = self.machine.out, self.requests.advance
        self.on_request, self.on_reply = self.machine.receive, self.puller.receive
        group, ranks = layout.groups[0], layout.ranks
        first = group.first_head(ranks.tp_rank, ranks.tp_size)
        self.cells = [(x, first + h) for x in group.layer_ids for h in range(group.heads)]
        self.pool = [{} for _ in range(pages)]
        self.loads = set()
        self.unpacking = []
        self.ever_readable = set()
        world.ports[address.init_port] = world.ports[address.alloc_port] = self

    def tick(self, now):
        self.machine.tick(now, self.world.is_gone)
        self.puller.tick(now)

    def is_idle(self):
        requests = self.requests
        busy = requests.by_id or requests.waiting_loads or requests.quarantine
        notes = requests.for_load or requests.for_sender or requests.for_other_ranks
        feeds = any(session.feeds for session in self.machine.sessions.values())
        return not (busy or notes or feeds or requests.turnstile.turns)

    def write(self, page, written, key):
        owners = [*self.requests.inbounds(), *self.requests.quarantine]
        keys = [f.key for each in owners for f in each.filling.values() if f.page == page]
        assert keys == [key], "a write landed in a page that was not kept for it"
        self.pool[page].update(dict.fromkeys(written, key))

    def check(self):
        ledger, inbounds = self.ledger, self.requests.inbounds()
        ledger.check()
        for key, chunk in ledger.chunks.items():
            assert self.pool[chunk.page] == dict.fromkeys(self.cells, key), (
                "a wrong byte is readable"
            )
        self.ever_readable.update(ledger.chunks)
        holders = Counter(chunk for each in inbounds for chunk in each.held.values())
        holders.update(chunk for action in self.unpacking for _, chunk in action[1])
        assert ledger.held == len(holders), "a chunk is held by nobody, or lost while it is held"
        assert all(chunk.holders == count for chunk, count in holders.items())
        assert ledger.reserved == sum(each.reserved for each in inbounds), "reserved for nobody"
        assert ledger.filling == sum(len(each.filling) for each in inbounds)
        assert self.requests.open_count == sum(each.phase is Phase.OPEN for each in inbounds)

    def start_load(self, load, sources, now):
        self.loads.add(load)
        self.requests.load(load, now)
        if sources and load.inbound is None and load.outcome is None:
            self.puller.pull(load, sources, now)

    def on_Unpack(self, *action):
        self.unpacking.append(action)
        self.later(self.world.delay(0.5), self._unpack, action)

    def _unpack(self, action, now):
        load, chunks = action
        assert load in self.loads, "blocks were written after their load had ended"
        for index, chunk in chunks:
            load.context.blocks[index] = dict(self.pool[chunk.page])
        self.unpacking.remove(action)
        error = TransferFailed("unpack") if self.world.chance(self.world.errors / 4) else None
        self.requests.unpacked(Unpack(*action), error, now)

    def on_LoadEnded(self, load, outcome):
        self.loads.remove(load)
        load.context.job.loaded(self, load, outcome)
