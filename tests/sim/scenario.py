"""A fleet and its requests: first under faults, then with none, when all must succeed."""

import functools
from collections import Counter

from pdtransfer.core import messages as wire
from pdtransfer.core.receive.inbound import Load
from pdtransfer.core.send.outbound import Outbound, Step
from pdtransfer.core.spec import TransferSpec
from pdtransfer.errors import Cancelled, PDError, TokenRefused
from pdtransfer.model.keys import KeySpace
from pdtransfer.model.layout import KVGroup, Layout, Ranks
from pdtransfer.model.sharding import layer_groups_done, notifier
from tests.sim.fakes import CELL, CHUNK, STATE_CELL, Blocks, Event, Future
from tests.sim.first_tokens import HandOver, lose_one_message
from tests.sim.nodes import CourierNode, ReceiverNode, SenderNode
from tests.sim.world import FAULTS_S, LIMITS, LONGEST_PAUSE_S, REST_S, World

LAYERS = 2
LONGEST_RESTART_S = 3
SHAPES = [(1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (2, 1), (4, 1), (1, 2), (1, 2), (2, 2)]


def states(heads):
    """A state that is split by head, and a shorter one of which each rank has a copy."""
    split = KVGroup((0,), *heads, STATE_CELL.size, "float32", 3, state="ssm")
    return split, KVGroup(
        layer_ids=(0,),
        heads=1,
        total_heads=1,
        cell_bytes=STATE_CELL.size,
        dtype="bfloat16",
        block_size=1,
        state="conv",
    )


class Engine:
    def __init__(self, world, make, shape=None):
        tp, pp = shape or world.rng.choice([x for x in SHAPES if x[1] == 1 or not world.window])
        self.name = f"e{world.number()}"
        self.courier = CourierNode(world)
        self.nodes = []
        self._makers = []
        for rank in range(tp * pp):
            stage = rank // tp
            heads = (max(1, world.heads // tp), world.heads)
            layers = tuple(range(stage * LAYERS // pp, (stage + 1) * LAYERS // pp))
            kinds = [((0,), None), ((1,), world.window)] if world.window else [(layers, None)]
            groups = tuple(KVGroup(x, *heads, CELL.size, "bfloat16", 1, w) for x, w in kinds)
            if world.has_state:
                # The states are in layer 0, so that one stage has only states, and one has none.
                groups = states(heads) if 0 in layers else ()
                if 1 in layers:
                    groups += (KVGroup((1,), *heads, CELL.size, "int32", 1),)
            layout = Layout(
                model="m",
                chunk_tokens=CHUNK,
                groups=groups,
                ranks=Ranks(tp_rank=rank % tp, tp_size=tp, pp_rank=stage, pp_size=pp),
                total_layers=LAYERS,
            )
            self._makers.append(make(layout))
            self.nodes.append(self._makers[-1]())

    def restart(self, world, rank):
        if self.nodes[rank].alive:
            self.nodes[rank].kill()
            world.after(world.rng.random() * LONGEST_RESTART_S, self._revive, rank)

    def _revive(self, rank):
        self.nodes[rank] = self._makers[rank]()


class Request:
    """One request, played by its proxy and by both engines."""

    def __init__(self, world, prefiller, decoder, flow=None, must_succeed=None):
        self.world = world
        self.prefiller = prefiller
        self.decoder = decoder
        rng = world.rng
        self.must_succeed = not world.faulty if must_succeed is None else must_succeed
        self.flow = flow or rng.choice(world.flows)
        room = min(x.requests.pages.total - x.layout.state_chunks for x in decoder.nodes)
        most = room if self.flow == "staged" and not world.chance(0.1) else 2 * room
        length = max(rng.randint(1, most * CHUNK) for _ in range(2 - world.faulty))
        shared = rng.randint(0, length)
        self.tokens = [rng.randrange(2)] * shared + [world.number()] * (length - shared)
        self.req_id = "1" if world.chance(0.3) else f"q{world.number()}"
        self.space = KeySpace(decoder.nodes[0].layout)
        self.start = rng.choice((0, 0, rng.randint(0, length)))
        # Only the decoder's deadline frees several ranks that fill up with unfinished requests.
        declared = rng.random() < 0.7 or (not world.faulty and len(decoder.nodes) > 1)
        self.hands_over = self.flow != "staged" and rng.random() < 0.6
        # The decoder takes no first token, so it pulls one token fewer than the prefiller has.
        self.is_short = self.hands_over and self.flow == "held" and rng.random() < 0.6
        self.prefilled = self.tokens + [5] * self.is_short
        if self.is_short:
            self.start = min(self.start, length - 1)
        # A recurrent state has the last token in it, so its sender must refuse a short pull.
        self.must_be_refused = self.is_short and world.has_state and self.must_succeed
        self.must_succeed &= not self.must_be_refused
        declared |= bool(self.hands_over or world.window or world.has_state)
        self.total = len(self.prefilled) if declared else 0
        self.hand_over = None
        if self.hands_over and self.flow == "streamed":
            self.hand_over = HandOver(world, prefiller, decoder, self.req_id, self.tokens)
        self.senders = self.receivers = None
        self.reports = Counter()
        self.successes = 0
        self.parts = {}
        # Each load that was cut short has its node, and its tokens up to the first that it lacked.
        self.cut_short = []
        self.port = world.number()
        world.ports[self.port] = self

    def begin(self):
        world = self.world
        rng = self.world.rng
        self.senders, self.receivers = list(self.prefiller.nodes), list(self.decoder.nodes)
        count = len(self.prefilled)
        is_held = self.flow == "held"
        ends = [*sorted(rng.sample(range(count), min(rng.randrange(3), count))), count]
        addresses = [] if is_held else [node.address for node in self.receivers]
        spec = TransferSpec(
            req_id=self.req_id,
            receiver_host="host",
            receiver_init_port=1,
            receiver_alloc_port=1,
            flow=self.flow,
            engine_id=self.prefiller.name,
            total_tokens=self.total if self.hands_over else None,
            hands_over=self.hands_over,
            has_state=self.world.has_state,
        )
        proxy = None if is_held else ("proxy", self.port)
        for node in self.senders:
            request = Outbound(
                spec=spec,
                prompt=self.space.prompt(),
                addresses=addresses,
                proxy=proxy,
                reports_failures=True,
                idle_ranks=0,
                total_tokens=self.total,
            )
            self.parts[node] = request, Blocks()
            calls = [(end, group + 1) for end in ends for group in range(node.layer_groups)]
            if rng.randrange(2):
                # vLLM asks for pages before any layer has run.
                calls.insert(0, (ends[0], 0))
            node.later(world.delay(), self._extend, node, calls, None)
        if self.flow != "staged":
            world.after(world.delay() + (0.2 if is_held else 0), self._load, True)
        if self.hand_over:
            world.after(world.delay(), self.hand_over.collect)
        if world.chance(0.25):
            world.after(rng.random() * rng.choice((0.03, 3)), self._cancel)

    # ---- the prefiller

    def _extend(self, node, calls, previous, now):
        world = self.world
        (request, blocks) = self.parts[node]
        (end, groups) = calls[0]
        is_whole = end == len(self.prefilled)
        is_last = len(calls) == 1
        event = Event()
        blocks_free = Future(node, lambda _: is_last and blocks.give_back())
        future = Future(node, self._note, blocks_free)
        chunks = node.layout.chunks(end) if is_whole else end // CHUNK
        step = Step(
            end_token=end,
            chunks=chunks,
            layer_groups=groups,
            ends_prompt=is_whole,
            is_last=is_last,
            event=event if groups else None,
            future=future,
        )
        fresh = self.prefilled[len(request.prompt) : end]
        ids = node.layout.layer_ids
        node.machine.extend(request, step, fresh, [blocks] * 3, now)
        group_of = functools.partial(
            layer_groups_done, layers=len(ids), layer_groups=node.layer_groups
        )
        done = [layer for index, layer in enumerate(ids) if group_of(index) < groups]

        def compute(weights=node.weights):
            blocks.compute(
                node.layout, weights, self.prefilled, end, done, groups == node.layer_groups
            )
            event.come()
            if is_last and self.hand_over and node is self.senders[0]:
                self.hand_over.post()

        # The engine's thread runs ahead of its device, which works in order.
        start = functools.partial(world.after, world.delay(0.5), compute)
        if previous and not previous.has_come:
            previous.waiters.append(start)
        else:
            start()
        if not is_last:
            node.later(world.delay(0.5), self._extend, node, calls[1:], event)

    def _cancel_at_sender(self, node, now):
        request, blocks = self.parts[node]
        node.machine.requests.fail(request, Cancelled("by the sender"), now)
        node.mover.fence()
        node.packs.then(blocks.give_back)

    # ---- the proxy

    def _cancel(self):
        who = self.world.rng.choice(("sender", "sender's thread", "receiver", "proxy"))
        if who == "sender":
            for node in self.senders:
                node.handle(self._cancel_at_sender, node)
        elif who == "sender's thread":
            for node in self.senders:
                node.before_pack.append(functools.partial(self._cancel_under_faults, node))
        elif who == "receiver":
            for node in self.decoder.nodes:
                node.handle(node.machine.release, self.req_id, [])
        else:
            for node in self.decoder.nodes:
                message = wire.CancelRequest(self.req_id)
                node.later(self.world.delay(), node.machine.on_request, None, message)

    def _cancel_under_faults(self, node, now):
        if self.world.faulty:
            self._cancel_at_sender(node, now)

    def report(self, message):
        has_failed = isinstance(message, wire.ProxyFailure)
        self._note(wire.Fault(message.code, message.message, False).error() if has_failed else None)
        self.reports[message.rank] += 1
        assert self.reports[message.rank] == 1, "the proxy heard twice"
        node = self.receivers[message.rank]
        count = len(self.tokens)
        if not has_failed and self.req_id != "1" and node.alive and self.start < count:
            prompt = KeySpace(node.layout).prompt(self.tokens)
            layout = node.layout
            needed = prompt.state_keys(count, layout.state_chunks)
            if layout.layer_ids:
                needed += prompt.keys(self.start // CHUNK, count, self.total)
            assert node.ever_readable.issuperset(needed), "notified before the chunks were readable"
        everyone = len(self.reports) == len(self.receivers)
        if everyone and self.flow == "staged" and not self.world.chance(0.2):
            # With both kinds of load at one decoder, one may end the request that the other names.
            self._load(self.world.loads_by_id != bool(self.world.chance(0.2)))

    # ---- the decoder

    def _load(self, by_id):
        for node in self.decoder.nodes:
            node.later(self.world.delay(), self._begin_load, node, self.req_id if by_id else None)

    def _begin_load(self, node, req_id, now):
        sources = [("host", each.port) for each in self.senders] if self.flow == "held" else []
        tokens = self.tokens if self.is_short else self.tokens + [7] * self.world.rng.randrange(2)
        blocks = Blocks()
        event = Event()
        weights = node.weights
        self.world.after(self.world.delay(0.5), lambda: blocks.clear() or event.come())

        def loaded(outcome):
            blocks.give_back()
            if isinstance(outcome, PDError):
                if outcome.code == "checksum":
                    node.damaged_prompts.append(self.tokens)
                return self._note(outcome)
            right = functools.partial(blocks.is_right, node.layout)
            either = {weights, node.weights}
            assert any(right(x, tokens, self.start, outcome) for x in either), "a wrong byte"
            self.successes += outcome >= len(self.tokens)
            if self.is_short and outcome == len(self.tokens):
                self.world.seen["short pulls"] += 1
                self.world.seen["short pulls at a chunk's edge"] += outcome % CHUNK == 0
                self.world.seen["short pulls of a window"] += bool(self.world.window)
            if outcome < len(self.tokens):
                # A window or a state needs all of its chunks, so any one may have been lacking.
                lacking = outcome if node.layout.has_prefixes else self.start
                self.cut_short.append((node, self.tokens[: lacking + 1]))

        future = Future(node, loaded)
        load = Load(
            prompt=KeySpace(node.layout).prompt(),
            start=self.start,
            req_id=req_id,
            tables=[blocks] * 3,
            after=[event],
            future=future,
        )
        node.machine.load(load, tokens, sources, now)

    # ---- the verdict

    def _note(self, error):
        if error and error.code == "checksum" and self.world.has_damage:
            # The request has reused a chunk that was damaged earlier.
            self.must_succeed = False
        assert not (error and self.must_succeed), f"with no fault: {error!r}"

    def finish(self):
        world = len(self.receivers)
        if self.flow != "held":
            for rank in range(world):
                speaker = self.senders[notifier(self.senders[0].layout.ranks, rank, world)]
                assert self.reports[rank] == 1 or not speaker.alive, "the proxy never heard"
        # A chunk that one load finds damaged is dropped, and so cuts short another that shares it.
        excused = sum(
            any(tokens[: len(prefix)] == prefix for tokens in node.damaged_prompts)
            for node, prefix in self.cut_short
        )
        is_served = self.successes + excused == world
        assert is_served or not self.must_succeed, "no progress with no fault"
        if self.hand_over:
            self.hand_over.finish()
        if self.must_be_refused:
            self._check_refusal()

    def _check_refusal(self):
        """Once one sender has refused, the decoder may call the request off at the others."""
        errors = [request.error for request, _ in self.parts.values()]
        is_refused = all(errors) and any(isinstance(x, TokenRefused) for x in errors)
        assert is_refused, f"a state was not refused: {errors!r}"
        assert not self.successes, "a refused state was loaded"
        self.world.seen["refused states"] += 1


class Fleet:
    def __init__(self, seed):
        self.world = world = World(seed)
        self.rng = rng = world.rng
        world.heads = rng.choice((1, 2, 2))
        world.window = rng.choice((0, 0, 3))
        world.weights = 0
        world.has_state = not world.window and rng.random() < 0.4
        world.flows = rng.choice((["staged"], ["staged", "streamed", "held"], ["streamed", "held"]))
        world.loads_by_id = seed % 2 == 0
        self.prefillers = [Engine(world, self._sender) for _ in range(rng.randint(1, 2))]
        self.decoders = [Engine(world, self._receiver) for _ in range(rng.randint(1, 2))]

    def under_faults(self):
        """Return how many ranks' loads succeeded."""
        world = self.world
        rng = self.rng
        within_s = rng.choice((0.02, 1, FAULTS_S))
        requests = self._start(rng.randint(2, 5), within_s, self.prefillers, self.decoders)
        for _ in range(rng.randrange(3)):
            world.after(rng.random() * (within_s + 0.03), self._strike)
        if rng.random() < 0.2:
            world.after(rng.random() * (within_s + 0.03), self._change_weights)
        world.after(2 * FAULTS_S, setattr, world, "faulty", False)
        self._come_to_rest(requests)
        # An idle node's pause is a fault too, so it must end before the faultless phases begin.
        nodes = self._nodes() + [engine.courier for engine in self.prefillers + self.decoders]
        world.now = max(world.now, *(node.paused_until for node in nodes))
        return sum(request.successes for request in requests)

    def in_a_burst(self):
        """Start requests on one pair, so that they fight for the same pools."""
        pair = [self.rng.choice(self.prefillers)], [self.rng.choice(self.decoders)]
        self._come_to_rest(self._start(4, 0.002, *pair))

    def beside_a_dead_sender(self):
        """One dies on another host in mid-write. The others must not wait for its pages."""
        world = self.world
        decoder = self.rng.choice(self.decoders)
        doomed = Engine(world, self._sender, (1, 1))
        doomed.nodes[0].link.is_cut = True
        for flow in ("streamed", "streamed", self.rng.choice(world.flows)):
            Request(world, doomed, decoder, flow, must_succeed=False).begin()
        world.run(0.5)
        doomed.nodes[0].alive = False
        world.run(LIMITS.lease_s + 1)
        pages = sum(node.ledger.quarantined for node in decoder.nodes)
        healthy = Request(world, self.rng.choice(self.prefillers), decoder, "streamed")
        healthy.begin()
        world.run(2)
        healthy.finish()
        assert pages == sum(node.ledger.quarantined for node in decoder.nodes)
        self._come_to_rest([])
        return pages

    def with_one_mishap(self):
        """Hand tokens over while one message is lost, their mailbox restarts, or others post."""
        world = self.world
        rng = self.rng
        decoder = rng.choice(self.decoders)
        mishap = rng.choice(("loss", "restart", "foreign tokens"))
        posts_from_s = 0
        if mishap == "loss":
            lose_one_message(world, among_first=12)
        elif mishap == "restart":
            world.after(rng.random(), decoder.restart, world, 0)
            world.seen["restarted mailboxes"] += 1
            # A token that a mailbox has acknowledged goes down with it, so the posts come later.
            posts_from_s = 1 + LONGEST_RESTART_S
        hand_overs = [
            HandOver(world, rng.choice(self.prefillers), decoder, f"q{world.number()}", [1])
            for _ in range(4)
        ]
        for hand_over in hand_overs:
            world.after(rng.random(), hand_over.collect)
            world.after(posts_from_s + rng.random() * rng.choice((1, 3)), hand_over.post)
            if mishap == "foreign tokens":
                world.after(rng.random() / 2, hand_over.post_foreign)
        self._come_to_rest(hand_overs)

    def _sender(self, layout):
        pages = self.rng.randint(1, 5)
        port = self.world.number()
        layer_groups = self.rng.randint(1, max(len(layout.layer_ids), 1))
        return lambda: SenderNode(self.world, layout, pages, layer_groups, port)

    def _receiver(self, layout):
        pages = self.rng.randint(2, 6)
        ports = (self.world.number(), self.world.number())
        pages += layout.state_chunks
        return lambda: ReceiverNode(self.world, layout, pages, wire.Address("host", *ports))

    def _start(self, count, within_s, prefillers, decoders):
        choice = self.rng.choice
        requests = [Request(self.world, choice(prefillers), choice(decoders)) for _ in range(count)]
        for request in requests:
            self.world.after(self.rng.random() * within_s, request.begin)
        return requests

    def _nodes(self):
        return [node for engine in self.prefillers + self.decoders for node in engine.nodes]

    def _strike(self):
        engine = self.rng.choice(self.prefillers + self.decoders)
        rank = self.rng.randrange(len(engine.nodes))
        if self.rng.random() < 0.5:
            node = engine.courier if self.rng.random() < 0.1 else engine.nodes[rank]
            node.paused_until = self.world.now + self.rng.random() * LONGEST_PAUSE_S
        else:
            engine.restart(self.world, rank)

    def _change_weights(self):
        self.world.weights += 1
        for node in self._nodes():
            node.later(self.world.delay(), node.reset)

    def _come_to_rest(self, requests):
        assert self.world.run(REST_S), f"no rest after {REST_S} s"
        for node in self._nodes():
            stats = node.machine.stats()
            assert stats.available_pages == stats.total_pages, "a page never came back"
            assert not node.futures and node.is_idle(), "a hang"
        for engine in self.prefillers + self.decoders:
            assert not engine.courier.futures and engine.courier.is_idle(), "a collection hangs"
        for request in requests:
            request.finish()


def simulate_fleet(seed):
    """Return counts that show what was exercised. Raise if an invariant broke."""
    fleet = Fleet(seed)
    seen = Counter(loads=fleet.under_faults(), damage=fleet.world.has_damage)
    fleet.in_a_burst()
    senders = [node.machine for engine in fleet.prefillers for node in engine.nodes]
    seen["compressing senders"] = sum(each.stats().saved_bytes > 0 for each in senders)
    if fleet.rng.random() < 0.2:
        seen["quarantined pages"] = fleet.beside_a_dead_sender()
    fleet.with_one_mishap()
    return seen + fleet.world.seen
