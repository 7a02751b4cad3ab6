"""Time, the network and its faults, and a stand-in for a process's loop."""

import heapq
import random
from collections import Counter

from pdtransfer.core import messages as wire
from pdtransfer.core.limits import Limits

LIMITS = Limits(allocation_s=6, lease_s=4, progress_s=9, quarantine_s=25, waiting_requests=64)
LONGEST_PAUSE_S = LONGEST_WRITE_S = 7
FAULTS_S = 5
REST_S = 4 * (LIMITS.quarantine_s + LIMITS.progress_s + LIMITS.lease_s)
TICK_S = 0.5
MOST_EVENTS = 40_000


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.ports = {}
        self.by_boot = {}
        self.faulty = True
        self.loss, self.repeats, self.lateness, self.errors = (
            rng.choice((0, 0, 0.03, 0.15)) for _ in range(4)
        )
        # Flipped bits, and writes that outlast the quarantine. Only the checksum stops them.
        self.flips, self.late_writes = (rng.choice((0, 0, 0, 0.1)) for _ in range(2))
        self.has_damage = False
        # The network loses a message that passes this test, even when it has no other fault.
        self.is_singled_out = lambda message: False
        # These counts show what was exercised.
        self.seen = Counter()
        self.decode = wire.decode
        self.ended_pids = set()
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
        if self.chance(self.loss) or self.is_singled_out(message):
            return
        for _ in range(2 if self.chance(self.repeats) else 1):
            self.after(self.delay(), deliver, self.decode(data))

    def run(self, longest_s, until=lambda: False):
        """Return whether it ended by `until`, or with nothing left to happen."""
        deadline = self.now + longest_s
        for _ in range(MOST_EVENTS):
            if not self._events or until():
                return True
            if self._events[0][0] > deadline:
                self.now = deadline
                break
            self.now, _, function, arguments = heapq.heappop(self._events)
            function(*arguments)
        return False

    def is_gone(self, process):
        return self.same_host and process.pid in self.ended_pids


class Node:
    """One process. Its machine only runs inside `handle`, which then checks the invariants."""

    machine = mover = None

    def __init__(self, world):
        self.world = world
        self.pid = world.number()
        self.process = wire.Process("host", self.pid, 0)
        self.alive = True
        self.paused_until = 0.0
        # These futures have not ended.
        self.futures = set()
        self._ticking = False

    def later(self, delay_s, function, *arguments):
        self.world.after(delay_s, self.handle, function, *arguments)

    def handle(self, function=None, *arguments):
        world = self.world
        machine = self.machine
        mover = self.mover
        if not self.alive:
            return
        if world.now < self.paused_until:
            return self.later(self.paused_until - world.now + 1e-6, function, *arguments)
        if function:
            function(*arguments, world.now)
        while True:
            ended = mover.poll(world.now) if mover else []
            for done, result in ended:
                done(result, world.now)
            machine.advance(world.now)
            actions = machine.out[:]
            machine.out.clear()
            if not actions:
                break
            for action in actions:
                self.perform(action)
            if mover:
                mover.flush(world.now)
        self.check()
        if not self._ticking and not self.is_idle():
            self._ticking = True
            self.later(TICK_S, self._tick)

    def perform(self, action):
        if self.mover and type(action) in self.mover.performers:
            self.mover.performers[type(action)](action)
        else:
            getattr(self, f"on_{type(action).__name__}")(*action)

    def check(self):
        pass

    def _tick(self, now):
        self._ticking = False
        self.machine.tick(now)

    def kill(self):
        self.alive = False
        self.world.ended_pids.add(self.pid)

    def on_Send(self, host, port, message):
        def deliver(message):
            if node := self.world.ports.get(port):
                node.handle(node.machine.on_request, (self, host, port), message)

        self.world.carry(deliver, message)

    def on_Reply(self, caller, message):
        if caller is None:
            # The caller is the proxy, which does not read replies.
            return
        node, host, port = caller
        self.world.carry(lambda x: node.handle(node.machine.on_reply, host, port, x), message)

    def on_Resolve(self, future, outcome):
        if future in self.futures:
            self.futures.remove(future)
            future.callback(outcome)

    def on_Problem(self, req_id, error):
        assert error.code not in ("protocol", "internal"), error
        assert error.code != "checksum" or self.world.has_damage, "a wrong byte was readable"
