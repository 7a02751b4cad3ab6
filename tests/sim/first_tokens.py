"""A first token's way from a prefiller's scheduler to a decoder's, and foreign tokens beside it."""

import zlib

from msgspec import structs

from pdtransfer.core import messages as wire
from pdtransfer.core.courier import Pigeonhole
from pdtransfer.core.seals import Sealer
from pdtransfer.errors import Cancelled
from tests.sim.fakes import Future

SECRET = "the fleet's secret"
FACTS = "the fleet's weights"
# A decoder stops collecting after so long.
PATIENCE_S = 10
MESSAGES = wire.PostRequest, wire.PostResponse, wire.CollectRequest, wire.CollectResponse


def sealer(secret=SECRET, facts=FACTS):
    made = Sealer(secret)
    made.name_engine(facts)
    return made


def sampled(req_id, digest, secret=SECRET, facts=FACTS):
    """Return the sealed token of one request at one kind of engine. Any other gets another."""
    number = zlib.crc32(repr((req_id, digest, secret, facts)).encode()) >> 12
    token = wire.FirstToken(
        token=number, logprob_tokens=[number, 7], logprobs=[-1 / (number + 3), -2.5], rank=1
    )
    return sealer(secret, facts).seal(token, req_id, digest)


def lose_one_message(world, among_first):
    """Have the network lose one of the next messages about tokens."""
    countdown = world.rng.randrange(among_first)

    def is_lost(message):
        nonlocal countdown
        if not isinstance(message, MESSAGES):
            return False
        countdown -= 1
        world.seen["single losses"] += countdown == -1
        return countdown == -1

    world.is_singled_out = is_lost


class HandOver:
    """One request's first token, played by both engines' schedulers."""

    def __init__(self, world, prefiller, decoder, req_id, tokens):
        self.world = world
        self.poster = prefiller.courier
        self.collector = decoder.courier
        address = decoder.nodes[0].address
        self.place = Pigeonhole(host=address.host, port=address.alloc_port, req_id=req_id)
        self.digest = repr(tokens).encode()
        self.token = sampled(req_id, self.digest)
        self.must_arrive = not world.faulty
        self.has_arrived = False
        self._has_given_up = False

    def post(self):
        self.poster.handle(self.poster.machine.post, self.place, self.token)

    def post_foreign(self):
        """A mailbox keeps the first token that comes, so the request may go without its own."""
        self.must_arrive = False
        self.poster.handle(self.poster.machine.post, self.place, self._foreign())

    def collect(self):
        world = self.world
        node = self.collector
        node.handle(self._collect)
        if world.chance(0.2):
            node.later(world.delay(), self._collect)
        if world.chance(0.4):
            world.after(world.delay(), self.post_foreign)
        patience_s = world.delay() if world.chance(0.1) else PATIENCE_S
        node.later(patience_s, self._give_up)

    def finish(self):
        assert self.has_arrived or not self.must_arrive, "a token never came"

    def _collect(self, now):
        if not self._has_given_up:
            self.collector.machine.collect(self.place, Future(self.collector, self._collected), now)

    def _give_up(self, now):
        self._has_given_up = True
        self.collector.machine.stop_collecting(self.place, now)

    def _collected(self, outcome):
        if isinstance(outcome, Cancelled):
            return
        is_taken = sealer().is_sealed(outcome, self.place.req_id, self.digest)
        assert outcome == self.token or not is_taken, "a foreign token was taken"
        assert outcome != self.token or is_taken, "a request's own token was refused"
        self.has_arrived |= is_taken
        self.world.seen["tokens taken" if is_taken else "foreign tokens"] += 1

    def _foreign(self):
        req_id = self.place.req_id
        own = self.token
        makers = [
            lambda: sampled("another request", self.digest),
            lambda: sampled(req_id, b"another prompt"),
            lambda: sampled(req_id, self.digest, facts="other weights"),
            lambda: sampled(req_id, self.digest, secret="another secret"),
            lambda: sampled(req_id, self.digest, secret=None),
            lambda: structs.replace(own, token=own.token + 1),
            lambda: structs.replace(own, logprobs=[own.logprobs[0], -2.25]),
            lambda: structs.replace(own, logprob_tokens=[own.token, 8]),
            lambda: structs.replace(own, rank=2),
            lambda: structs.replace(own, seal=b""),
        ]
        return self.world.rng.choice(makers)()
