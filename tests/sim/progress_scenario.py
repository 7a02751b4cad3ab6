"""Small engines under load, with no fault. Each request must be loaded, however long it queues.

A timer only ever fails a transfer. So where all are loaded, no timer is what freed them.
"""

import functools
from collections import Counter

from pdtransfer.contract import AwaitedTransfer
from pdtransfer.core import messages as wire
from pdtransfer.core.limits import stageable
from pdtransfer.core.spec import TransferSpec
from pdtransfer.proxy.queue.machine import Queue
from pdtransfer.proxy.queue.ticket import State, Ticket
from pdtransfer.proxy.routing.policies import CacheAware
from pdtransfer.proxy.routing.prompts import Outline
from tests.sim.engines import ORIGIN, Job, Scheduler
from tests.sim.fakes import CHUNK
from tests.sim.nodes import ReceiverNode, SenderNode
from tests.sim.scenario import Engine
from tests.sim.world import LIMITS, REST_S, World

LONGEST_PROMPT = 12
LONGEST_ANSWER = 4
FLOWS = ["streamed"], ["held"], ["streamed", "staged"], ["streamed", "held", "staged"]
# A wait that is not renewed ends at most so long after its timeout.
SLACK_S = 5 * LIMITS.heartbeat_s


class Call:
    """One request, as its router plays it."""

    def __init__(self, world, flow, length=None):
        self.world = world
        self.flow = flow
        self.name = f"q{world.number()}"
        most = stageable(world.pages) * CHUNK if flow == "staged" else LONGEST_PROMPT
        self.tokens = [world.number()] * (length or world.rng.randint(1, min(most, LONGEST_PROMPT)))
        self.prefill = self.decode = self.started_at = self.ended_at = None
        self.on_prefilled = self.on_end = lambda: None
        self._reports = Counter()

    def start(self, prefiller, decoder):
        """Either engine may be None, and then never gets the request."""
        world = self.world
        self.started_at = world.now
        self._prefiller, self._decoder = prefiller, decoder
        if prefiller:
            self._arrive(prefiller, self._prefill_job())
        if decoder and self.flow == "streamed":
            self._arrive(decoder, self._decode_job(AwaitedTransfer(self.name)))

    def report(self, message):
        self._reports[message.rank] += 1
        assert self._reports[message.rank] == 1, "the proxy heard twice"
        if self.flow == "staged" and len(self._reports) == len(self._decoder.receivers):
            self._arrive(self._decoder, self._decode_job(None))

    def check(self, *, must_load):
        assert self.ended_at is not None, "no progress: a request never ended"
        if self.flow != "held":
            assert len(self._reports) == len(self._decoder.receivers), "the proxy never heard"
        errors = self.prefill.errors + self.decode.errors
        # A prefiller lets the held requests go with which one decoder starves another.
        is_excused = any("half of the prefiller's blocks" in str(each) for each in errors)
        assert self.decode.is_loaded or is_excused or not must_load, f"computed twice: {errors}"

    def _arrive(self, engine, job):
        rng = self.world.rng
        self.world.after(rng.random() * rng.choice((0.01, 1)), engine.add, job)

    def _prefill_job(self):
        addresses = [node.address for node in self._decoder.receivers] if self._decoder else []
        spec = TransferSpec(
            req_id=self.name,
            receiver_host="host",
            receiver_init_port=[each.init_port for each in addresses],
            receiver_alloc_port=[each.alloc_port for each in addresses],
            flow=self.flow,
            engine_id=f"e{self._prefiller.senders[0].pid}",
        )
        port = self.world.number()
        self.world.ports[port] = self
        proxy = None if self.flow == "held" else ("proxy", port)
        self.prefill = Job(
            f"{self.name} at P", self.tokens, self._prefilled, spec=spec, proxy=proxy
        )
        return self.prefill

    def _decode_job(self, awaited):
        outputs = self.world.rng.randint(1, LONGEST_ANSWER)
        self.decode = Job(self.name, self.tokens, self._ended, awaited=awaited, outputs=outputs)
        return self.decode

    def _prefilled(self, job):
        self.on_prefilled()
        if self._decoder and self.flow == "held":
            sources = tuple(("host", node.port) for node in self._prefiller.senders)
            self._arrive(self._decoder, self._decode_job(AwaitedTransfer(self.name, sources)))

    def _ended(self, job):
        self.ended_at = self.world.now
        self.on_end()


class Needs:
    def __init__(self, prefillers, decoders):
        self.prefillers = lambda: prefillers
        self.decoders = lambda: decoders

    def may_pair(self, prefiller, decoder):
        return True


class QueueingRouter:
    """The proxy's own queue starts each request, by the engines' reports."""

    def __init__(self, world, prefillers, decoders):
        self._world = world
        self._engines = prefillers + decoders
        self._needs = Needs(prefillers, decoders)
        self._queue = Queue(CacheAware, origin=ORIGIN)
        self._calls = {}
        self._is_polling = False

    def route(self, call):
        ticket = Ticket(
            needs=self._needs, arrived=self._world.now, prompt=Outline(tokens=len(call.tokens))
        )
        self._calls[ticket] = call
        call.on_prefilled = functools.partial(self._tell, self._queue.prefilled, ticket)
        call.on_end = functools.partial(self._tell, self._queue.end, ticket)
        if not self._is_polling:
            self._poll()
        self._tell(self._queue.submit, ticket)

    def _tell(self, event, ticket):
        event(ticket, self._world.now)
        self._advance()

    def _poll(self):
        for engine in self._engines:
            self._queue.hear(engine, engine.room())
        self._advance()
        self._is_polling = any(call.ended_at is None for call in self._calls.values())
        if self._is_polling:
            self._world.after(0.5, self._poll)

    def _advance(self):
        for ticket in self._queue.advance(self._world.now):
            assert ticket.state is State.STARTED
            # With all prefillers paused, the proxy would have the decoder compute the prompt.
            self._calls[ticket].start(ticket.prefiller or self._engines[0], ticket.decoder)


class BusyFleet:
    def __init__(self, seed):
        self.world = world = World(seed)
        self.rng = rng = world.rng
        world.faulty = world.has_state = False
        world.heads = 2
        world.window = world.weights = 0
        world.pages = rng.randint(2, 8)
        self.flows = rng.choice(FLOWS)
        # Engines that play both sides can each hold what the other needs.
        self.is_dedicated = seed % 5 != 4
        self.has_queue = self.is_dedicated and seed % 3 == 0
        if self.is_dedicated:
            self.prefillers = [self._engine(sends=True) for _ in range(rng.randint(1, 2))]
            self.decoders = [self._engine(receives=True) for _ in range(rng.randint(1, 2))]
        else:
            self.prefillers = [self._engine(sends=True, receives=True) for _ in range(2)]
            self.decoders = self.prefillers
        self.engines = list(dict.fromkeys(self.prefillers + self.decoders))

    def under_load(self):
        """Return the longest time that a loaded request took."""
        world, rng = self.world, self.rng
        route = self._route_at_random
        if self.has_queue:
            route = QueueingRouter(world, self.prefillers, self.decoders).route
        calls = [Call(world, rng.choice(self.flows)) for _ in range(rng.randint(4, 9))]
        for call in calls:
            world.after(rng.random(), route, call)
        if rng.random() < 0.4:
            engine, at_s = rng.choice(self.engines), rng.random() * 3
            world.after(at_s, engine.pause, True)
            world.after(at_s + rng.random() * 3 * LIMITS.progress_s, engine.pause, False)
        self._come_to_rest()
        for call in calls:
            call.check(must_load=self.is_dedicated)
        return max(call.decode.is_loaded * (call.ended_at - call.started_at) for call in calls)

    def beside_a_paused_decoder(self):
        prefiller, (paused, other) = self.prefillers[0], self.decoders
        flow = self.rng.choice(("streamed", "held"))
        # In the held flow, a prefiller knows only the decoders that it has sent to.
        Call(self.world, flow).start(prefiller, other)
        self._come_to_rest()
        paused.pause(True)
        calls = [Call(self.world, flow, length=4) for _ in range(8)]
        for call in calls:
            call.start(prefiller, paused)
        self.world.run(2 * LIMITS.progress_s)
        late = Call(self.world, flow, length=4)
        late.start(prefiller, other)
        self.world.run(3 * LIMITS.progress_s, until=lambda: late.ended_at)
        assert late.ended_at and late.decode.is_loaded, "one decoder starved another"
        paused.pause(False)
        self._come_to_rest()
        for call in calls:
            call.check(must_load=True)

    def behind_staged_requests(self):
        """A load has the blocks that staged requests wait for, and needs a page of their pool."""
        self.world.pages = 4
        holder, stager = (self._engine(sends=True, blocks=20) for _ in range(2))
        decoder = self._engine(receives=True, blocks=20)
        self.engines += holder, stager, decoder
        decoder.pause(True)
        calls = [Call(self.world, "held", length=16)]
        calls[0].start(holder, decoder)
        self.world.run(REST_S, until=lambda: decoder.waiting)
        for _ in range(2):
            calls.append(Call(self.world, "staged", length=4))
            calls[-1].start(stager, decoder)
        self.world.run(LIMITS.progress_s)
        decoder.pause(False)
        self._come_to_rest()
        for call in calls:
            call.check(must_load=True)

    def with_a_frozen_decoder(self):
        """The decoder's threads go on answering, which must renew nothing."""
        prefiller, decoder = self.prefillers[0], self.decoders[0]
        decoder.pause(True)
        calls = [Call(self.world, flow, length=2) for flow in ("streamed", "held", "held")]
        for call in calls:
            call.start(prefiller, decoder)
        self.world.run(LIMITS.progress_s)
        assert len(prefiller.pinned) == len(calls), "a paused decoder lost its claims"
        decoder.is_frozen = True
        for node in decoder.receivers:
            node.machine.status = wire.StatusResponse(
                computing_steps=node.machine.status.computing_steps
            )
        self.world.run(LIMITS.allocation_s + SLACK_S)
        assert prefiller.is_empty(), "a frozen decoder kept its claims"
        codes = {error.code for call in calls for error in call.prefill.errors}
        assert codes == {"timeout"}, codes
        decoder.is_frozen = False
        decoder.pause(False)
        self._come_to_rest()

    def with_a_prefiller_paused_before_a_chunk(self):
        """The prefill has begun, but has nothing yet to ask pages for."""
        prefiller = self.prefillers[0]
        prefiller.step_tokens = CHUNK - 1
        call = Call(self.world, "streamed", length=2 * CHUNK)
        call.start(prefiller, self.decoders[0])
        self.world.run(REST_S, until=lambda: call.prefill.parts)
        prefiller.pause(True)
        self.world.run(3 * LIMITS.progress_s)
        prefiller.pause(False)
        self._come_to_rest()
        call.check(must_load=True)

    def with_a_forgetful_router(self):
        held, streamed = Call(self.world, "held", length=2), Call(self.world, "streamed")
        held.start(self.prefillers[0], None)
        streamed.start(None, self.decoders[0])
        self.world.run(LIMITS.lease_s + SLACK_S)
        assert held.prefill.errors and self.prefillers[0].is_empty(), "a held request stayed"
        self.world.run(LIMITS.progress_s - LIMITS.lease_s)
        assert not streamed.decode.wants_load, "a decoder waited for a prefill that nobody had"
        self._come_to_rest()

    def _engine(self, *, sends=False, receives=False, blocks=None):
        world, rng = self.world, self.rng
        shape = rng.choice([(1, 1), (1, 1), (2, 1)])

        def sender(layout):
            return lambda: SenderNode(world, layout, rng.randint(1, 4), 1, world.number())

        def receiver(layout):
            address = wire.Address("host", world.number(), world.number())
            return lambda: ReceiverNode(world, layout, world.pages, address)

        return Scheduler(
            world,
            senders=Engine(world, sender, shape).nodes if sends else [],
            receivers=Engine(world, receiver, shape).nodes if receives else [],
            blocks=blocks or LONGEST_PROMPT + LONGEST_ANSWER + rng.randrange(8),
            seats=rng.randint(1, 3),
            step_tokens=rng.choice((3, 5, 16)),
            step_s=rng.choice((0.05, 1.5 if sends else 2.5)),
        )

    def _route_at_random(self, call):
        prefiller = self.rng.choice(self.prefillers)
        call.start(prefiller, self.rng.choice([x for x in self.decoders if x is not prefiller]))

    def _come_to_rest(self):
        assert self.world.run(LIMITS.longest_wait_s + REST_S), "no progress: no rest"
        for engine in self.engines:
            assert engine.is_empty() and engine.free == engine.blocks, (
                "no progress: blocks are held"
            )
            for node in engine.senders + engine.receivers:
                stats = node.machine.stats()
                assert stats.available_pages == stats.total_pages, "a page never came back"
                assert not node.futures and node.is_idle(), "a hang"


def simulate_load(seed):
    """Return counts that show what was exercised. Raise if a request was lost or held up."""
    fleet = BusyFleet(seed)
    longest_s = fleet.under_load()
    seen = sum((engine.seen for engine in fleet.engines), Counter())
    seen["waits of ten leases"] = longest_s > 10 * LIMITS.lease_s
    seen["queued fleets"] = fleet.has_queue
    if not fleet.is_dedicated:
        fleet.behind_staged_requests()
    else:
        trials = [
            fleet.with_a_frozen_decoder,
            fleet.with_a_prefiller_paused_before_a_chunk,
            fleet.with_a_forgetful_router,
        ]
        if len(fleet.decoders) == 2:
            trials = [fleet.beside_a_paused_decoder]
        fleet.rng.choice(trials)()
    return seen
