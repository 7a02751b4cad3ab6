"""Plain arithmetic: keys, sharding, pages, and leases on a made-up clock."""

import itertools
import random
from collections import Counter

import pytest

from pdtransfer import TransferSpec
from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Send
from pdtransfer.core.base import SendFuture
from pdtransfer.core.limits import Limits
from pdtransfer.core.pages import Pages
from pdtransfer.core.receive.machine import ReceiverMachine
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.core.send.outbound import Outbound, Step
from pdtransfer.model.keys import KeyExtras, KeySpace
from pdtransfer.model.layout import KVGroup, Layout, Ranks
from pdtransfer.model.sharding import plan

LAYOUT = Layout("m", 4, (KVGroup((0, 1), 2, 2, 8, "bfloat16", 2),))
ADDRESS = wire.Address("h", 1, 2)


def test_keys_never_change():
    """They name what users have on their SSDs."""
    prompt = KeySpace(LAYOUT).prompt(range(6), KeyExtras("lora", "salt", [(5, "image")]))
    assert prompt.keys(0, 6) == [
        "84dd6a2a3dcbdcbf71e735ff3b5b2b4a",
        "acc0d87e454ba9f6270d86f7de654e63",
    ]


@pytest.mark.parametrize("extras", [None, KeyExtras(media=[(9, "image")])])
def test_packed_keys_are_the_keys_of_the_whole_chunks(extras):
    space, tokens = KeySpace(LAYOUT), range(23)
    keys = space.prompt(tokens, extras).keys(0, 20)
    assert space.prompt(tokens, extras).packed_keys().hex() == "".join(keys)


def engine(tp, pp, heads):
    for stage, rank in itertools.product(range(pp), range(tp)):
        layers = tuple(range(stage * 7 // pp, (stage + 1) * 7 // pp))
        group = KVGroup(layers, max(1, heads // tp), heads, 8, "bfloat16", 2)
        yield Layout("m", 4, (group,), Ranks(rank, tp, stage, pp))


@pytest.mark.parametrize("heads", [1, 2, 8])
def test_any_two_engines_fill_each_page_once_and_have_one_notifier(heads):
    shapes = list(itertools.product((1, 2, 4, 8), (1, 2, 3)))
    for ours, theirs in itertools.product(shapes, shapes):
        for receiver in engine(*theirs, heads):
            plans = [plan(sender, receiver, layer_groups=2) for sender in engine(*ours, heads)]
            written = Counter(
                piece.target.offset // 32 + cell
                for each in plans
                for piece in each.slices
                for cell in range(piece.layers * piece.heads)
            )
            assert written == Counter(range(receiver.chunk_bytes // 32))
            assert sum(each.notifies for each in plans) == 1


def test_pages_are_adjacent_where_they_can_be_and_never_given_twice():
    rng, pages, taken = random.Random(0), Pages(50, rotate=True), set()
    for _ in range(2000):
        if count := rng.randint(0, min(6, pages.count)):
            had_a_run = "." * count in "".join("x" if p in taken else "." for p in range(50))
            got = pages.take(count)
            assert len(set(got) - taken) == count
            assert not had_a_run or got == list(range(got[0], got[0] + count))
            taken.update(got)
        for page in rng.sample(sorted(taken), min(len(taken), rng.randint(0, 6))):
            pages.give(page)
            taken.remove(page)


def test_renewing_the_oldest_lease_does_not_save_newer_ones():
    limits = Limits(allocation_s=9, lease_s=4, progress_s=99, quarantine_s=2, waiting_requests=99)
    welcome = wire.Welcome(wire.VERSION, "r", LAYOUT, 11, 0, -1, 1.0)
    machine = ReceiverMachine(welcome, b"", ADDRESS, limits, is_gone=lambda process: False)
    for name in map(str, range(11)):
        machine.on_request(
            None, wire.NixlInitRequest(b"", wire.Hello(wire.VERSION, name, LAYOUT)), 0
        )
        ask = wire.AllocRequest([name], 1, [], "", 4, name, sender=name, receiver="r", transfer=1)
        machine.on_request(None, ask, 0)
    machine.advance(0)
    assert machine.stats().filling_pages == 11
    for now in range(1, 9):
        machine.on_request(None, wire.Heartbeat("0", "r", now, 2, [1]), now)
        machine.tick(now)
    stats = machine.stats()
    assert (stats.filling_pages, stats.available_pages, stats.failures) == (
        1,
        10,
        {"peer_lost": 10},
    )


def test_requests_that_waited_for_the_handshake_keep_their_order():
    hello = wire.Hello(wire.VERSION, "s", LAYOUT)
    machine = SenderMachine(hello, b"", Limits(9, 4, 99, 2, 99), pages=4, batch_chunks=4)
    for name in "ab":
        machine.advance(0)
        request = Outbound(TransferSpec(name, *ADDRESS), None, [ADDRESS])
        machine.extend_in_place(
            request, Step(4, 1, 1, True, True, None, SendFuture()), [name], [0], 0
        )
    welcome = wire.Welcome(wire.VERSION, "r", LAYOUT, 4, 0, -1, 1.0)
    machine.on_reply("h", 1, wire.NixlInitResponse("r", b"", welcome), 0)
    machine.advance(0)
    sent = [action.message for action in machine.out if isinstance(action, Send)]
    assert [ask.req_id for ask in sent if isinstance(ask, wire.AllocRequest)] == ["a", "b"]
