"""A fleet and its requests: first under faults, then with none, when all must succeed."""

from collections import Counter
from types import SimpleNamespace

from pdtransfer.core import messages as wire
from pdtransfer.core.receive.inbound import Load
from pdtransfer.core.send.outbound import Outbound, Step
from pdtransfer.errors import Cancelled, PDError
from pdtransfer.model.keys import KeySpace
from pdtransfer.model.layout import KVGroup, Layout, Ranks
from pdtransfer.model.sharding import notifier
from tests.sim.nodes import ReceiverNode, SenderNode
from tests.sim.world import LIMITS, LONGEST_PAUSE_S, World

CHUNK = 2
LAYERS = 2
FAULTS_S = 5
REST_S = 3 * (LIMITS.quarantine_s + LIMITS.progress_s + LIMITS.lease_s)


class Engine:
    def __init__(self, world, heads, make):
        rng = world.rng
        tp, pp = rng.choice(((1, 1), (1, 1), (2, 1), (2, 1), (1, 2), (2, 2)))
        self.name, self.nodes, self._makers = f"e{world.number()}", [], []
        for rank in range(tp * pp):
            stage = rank // tp
            layers = tuple(range(stage * LAYERS // pp, (stage + 1) * LAYERS // pp))
            group = KVGroup(layers, max(1, heads // tp), heads, 2, "bfloat16", 1)
            layout = Layout("m", CHUNK, (group,), Ranks(rank % tp, tp, stage, pp), LAYERS)
            self._makers.append(make(layout))
            self.nodes.append(self._makers[-1]())

    def restart(self, world, rank):
        if self.nodes[rank].alive:
            self.nodes[rank].kill()
            world.after(world.rng.random() * 3, self._revive, rank)

    def _revive(self, rank):
        self.nodes[rank] = self._makers[rank]()


class Job:
    """One request, played by its proxy and by both engines."""

    def __init__(self, world, prefiller, decoder):
        self.world, self.prefiller, self.decoder = world, prefiller, decoder
        rng = world.rng
        self.must_succeed = not world.faulty
        self.flow = rng.choice(world.flows)
        room = min(node.ledger.pages.total for node in decoder.nodes)
        most = room if self.flow == "staged" and not world.chance(0.1) else 2 * room
        length = max(rng.randint(1, most * CHUNK) for _ in range(1 + self.must_succeed))
        shared = rng.randint(0, length)
        self.tokens = [rng.randrange(2)] * shared + [world.number()] * (length - shared)
        self.req_id = "1" if world.chance(0.3) else f"q{world.number()}"
        self.space = KeySpace(decoder.nodes[0].layout)
        self.keys = self.space.prompt(self.tokens).keys(0, length)
        self.start = rng.choice((0, 0, rng.randint(0, length)))
        # Only the decoder's deadline frees several ranks that fill up with unfinished requests.
        declared = rng.random() < 0.7 or (self.must_succeed and len(decoder.nodes) > 1)
        self.total = length if declared else 0
        self.senders = self.receivers = None
        self.reports, self.successes, self.requests = Counter(), 0, {}

    def begin(self):
        world, rng = self.world, self.world.rng
        self.senders, self.receivers = list(self.prefiller.nodes), list(self.decoder.nodes)
        ends = [
            *sorted(rng.sample(range(len(self.tokens)), min(rng.randrange(3), len(self.tokens))))
        ]
        addresses = [] if self.flow == "held" else [node.address for node in self.receivers]
        for node in self.senders:
            part = SimpleNamespace(job=self, computed=[0] * node.bands, blocks_reused=False)
            request = Outbound(
                self.req_id,
                addresses,
                self.flow != "staged",
                self.prefiller.name,
                total_tokens=self.total,
                context=part,
            )
            self.requests[node] = request
            calls = [(end, b + 1) for end in (*ends, len(self.tokens)) for b in range(node.bands)]
            node.later(world.delay(), self._send, node, request, calls)
        if self.flow != "staged":
            world.after(world.delay() + (0.2 if self.flow == "held" else 0), self._load, True)
        if world.chance(0.2):
            world.after(rng.random() * rng.choice((0.03, 3)), self._cancel)

    def _send(self, node, request, calls, now):
        end, bands = calls[0]
        final = end == len(self.tokens)
        chunks = len(self.keys) if final else end // CHUNK
        step = Step(chunks, bands, len(calls) == 1, request.context)
        node.open_steps |= {(step, "free"), (step, "end")}
        if not request.computed and not request.addresses:
            node.holder.hold(request, now)
        tail = (end - 1) % CHUNK + 1 if final else None
        node.machine.step(request, step, self.keys[len(request.keys) : chunks], tail, now)
        node.later(self.world.delay(0.5), self._computed, node, request, step, calls[1:])

    def _computed(self, node, request, step, calls, now):
        request.context.computed[step.bands - 1] = step.chunks
        node.machine.computed(request, step)
        if calls:
            node.later(self.world.delay(0.5), self._send, node, request, calls)

    def _load(self, by_id):
        sources = [("host", node.port) for node in self.senders] if self.flow == "held" else []
        for node in self.decoder.nodes:
            tokens = [*self.tokens, *[7] * self.world.rng.randrange(2)]
            context = SimpleNamespace(job=self, blocks={})
            load = Load(
                self.space.prompt(tokens), self.start, self.req_id if by_id else None, context
            )
            node.later(self.world.delay(), node.start_load, load, sources)

    def _cancel(self):
        who = self.world.rng.choice(("sender", "receiver", "proxy"))
        for node, request in self.requests.items() if who == "sender" else ():
            node.handle(node.machine.fail, request, Cancelled("by the sender"))
        for node in self.decoder.nodes if who == "receiver" else ():
            node.handle(lambda now, n=node: n.requests.cancel(self.req_id, now, by_proxy=False))
        for node in self.decoder.nodes if who == "proxy" else ():
            node.later(self.world.delay(), node.on_request, None, wire.CancelRequest(self.req_id))

    def note(self, error):
        assert not (error and self.must_succeed), f"with no fault: {error!r}"

    def report(self, rank, error):
        self.note(error)
        if self.flow == "held":
            return  # its router does not listen
        self.reports[rank] += 1
        assert self.reports[rank] == 1, "the proxy heard twice"
        node = self.receivers[rank]
        unique = self.req_id != "1"
        if not error and unique and node.alive:
            needed = self.keys[self.start // CHUNK :] if self.start < len(self.tokens) else []
            assert node.ever_readable.issuperset(needed), "notified before the chunks were readable"
        everyone = len(self.reports) == len(self.receivers)
        if everyone and self.flow == "staged" and not self.world.chance(0.2):
            # With both kinds of load at one decoder, one may end the hold that the other names.
            self._load(self.world.loads_by_id != bool(self.world.chance(0.2)))

    def loaded(self, node, load, outcome):
        if isinstance(outcome, PDError):
            return self.note(outcome)
        for index in range(
            self.start // CHUNK, -(-outcome // CHUNK) if outcome > self.start else 0
        ):
            key = load.prompt.key(index, min(CHUNK, outcome - index * CHUNK))
            assert load.context.blocks.get(index) == dict.fromkeys(node.cells, key), "a wrong byte"
        self.successes += outcome >= len(self.tokens)

    def finish(self):
        world = len(self.receivers)
        for rank in range(world) if self.flow != "held" else ():
            speaker = self.senders[notifier(self.senders[0].layout.ranks, rank, world)]
            assert self.reports[rank] == 1 or not speaker.alive, "the proxy never heard"
        assert self.successes == world or not self.must_succeed, "no progress with no fault"


def simulate(seed):
    """Returns how many ranks' loads succeeded under faults. Raises if an invariant broke."""
    world = World(seed)
    rng, heads = world.rng, world.rng.choice((1, 2, 2))

    def sender(layout):
        pages, port = rng.randint(1, 5), world.number()
        bands = rng.randint(1, len(layout.layer_ids))
        return lambda: SenderNode(world, layout, pages, bands, port)

    def receiver(layout):
        pages, address = rng.randint(2, 6), wire.Address("host", world.number(), world.number())
        return lambda: ReceiverNode(world, layout, pages, address)

    prefillers = [Engine(world, heads, sender) for _ in range(rng.randint(1, 2))]
    decoders = [Engine(world, heads, receiver) for _ in range(rng.randint(1, 2))]
    engines = prefillers + decoders

    def start_jobs(count, within_s):
        jobs = [Job(world, rng.choice(prefillers), rng.choice(decoders)) for _ in range(count)]
        for job in jobs:
            world.after(rng.random() * within_s, job.begin)
        return jobs

    def strike(engine, rank):
        node = engine.nodes[rank]
        if rng.random() < 0.5:
            node.paused_until = world.now + rng.random() * LONGEST_PAUSE_S
        else:
            engine.restart(world, rank)

    def come_to_rest(jobs):
        world.run_until(lambda: all(_is_clean(n) for e in engines for n in e.nodes), REST_S)
        for job in jobs:
            job.finish()

    within_s = rng.choice((0.02, 1, FAULTS_S))
    troubled = start_jobs(rng.randint(2, 5), within_s)
    for _ in range(rng.randrange(3)):
        engine = rng.choice(engines)
        world.after(
            rng.random() * (within_s + 0.03), strike, engine, rng.randrange(len(engine.nodes))
        )
    world.after(2 * FAULTS_S, setattr, world, "faulty", False)
    come_to_rest(troubled)
    # A burst on one pair, so that requests fight for the same pools.
    prefillers, decoders = [rng.choice(prefillers)], [rng.choice(decoders)]
    come_to_rest(start_jobs(4, 0.002))
    return sum(job.successes for job in troubled)


def _is_clean(node):
    stats = node.machine.stats()
    assert stats.available_pages == stats.total_pages, "a page never came back"
    assert not getattr(node, "open_steps", None) and not getattr(node, "loads", None), "a hang"
    return node.is_idle()
