"""Time, the network and its faults."""

import heapq
import random

from pdtransfer.core import messages as wire
from pdtransfer.core.limits import Limits

LIMITS = Limits(allocation_s=6, lease_s=4, progress_s=9, quarantine_s=25, waiting_requests=64)
# A write that outlasts the quarantine is the design's one exception, so none does here.
LONGEST_PAUSE_S = LONGEST_WRITE_S = 7
TICK_S = 0.5
MOST_EVENTS = 20_000


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.ports = {}
        self.faulty = True
        self.loss, self.repeats, self.lateness, self.errors = (
            rng.choice((0, 0, 0.03, 0.15)) for _ in range(4)
        )
        self.ended_pids = set()
        self.loads_by_id = seed % 2 == 0
        self.flows = rng.choice((("staged",), ("staged", "streamed", "held"), ("streamed", "held")))
        self.same_host = rng.random() < 0.5
        self._events = []
        self._count = 0

    def number(self):
        self._count += 1
        return self._count

    def chance(self, rate):
        return self.faulty and rate and self.rng.random() < rate

    def delay(self, longest_s=3):
        return self.rng.random() * (longest_s if self.chance(self.lateness) else 0.004)

    def after(self, delay_s, function, *arguments):
        heapq.heappush(self._events, (self.now + delay_s, self.number(), function, arguments))

    def carry(self, deliver, message):
        """Hand a message to `deliver`: late, twice or never."""
        data = wire.encode(message)
        for _ in range(0 if self.chance(self.loss) else 2 if self.chance(self.repeats) else 1):
            self.after(self.delay(), deliver, wire.decode(data))

    def run_until(self, done, longest_s):
        deadline = self.now + longest_s
        for _ in range(MOST_EVENTS):
            if not self._events or self.now >= deadline:
                break
            self.now, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)
        assert done() and not self._events, f"no rest after {longest_s} s"

    def is_gone(self, process):
        return self.same_host and process.pid in self.ended_pids


class Node:
    """One process. Its machine only runs inside `handle`, which then checks the invariants."""

    def __init__(self, world):
        self.world = world
        self.pid = world.number()
        self.alive = True
        self.paused_until = 0.0
        self._ticking = False

    def later(self, delay_s, function, *arguments):
        self.world.after(delay_s, self.handle, function, *arguments)

    def handle(self, function, *arguments):
        world = self.world
        if not self.alive:
            return
        if world.now < self.paused_until:
            return self.later(self.paused_until - world.now + 1e-6, function, *arguments)
        function(*arguments, world.now)
        self.advance(world.now)
        actions = self.out[:]
        self.out.clear()
        for action in actions:
            getattr(self, f"on_{type(action).__name__}")(*action)
        self.check()
        if not self._ticking and not self.is_idle():
            self._ticking = True
            self.later(TICK_S, self._tick)

    def _tick(self, now):
        self._ticking = False
        self.tick(now)

    def kill(self):
        self.alive = False
        self.world.ended_pids.add(self.pid)

    def on_Send(self, host, port, message):
        def deliver(message):
            if node := self.world.ports.get(port):
                node.handle(node.on_request, (self, host, port), message)

        self.world.carry(deliver, message)

    def on_Reply(self, caller, message):
        if caller is None:
            return  # the proxy, which does not read replies
        node, host, port = caller
        self.world.carry(lambda message: node.handle(node.on_reply, host, port, message), message)

    def on_Problem(self, req_id, error):
        assert error.code not in ("protocol", "internal"), error
