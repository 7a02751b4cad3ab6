"""When the KV is ready before the grant, the first batch is packed on a guess."""

import random
import threading

import pytest

from pdtransfer.memory import Job
from tests.core.conftest import loads_right, send
from tests.kit import CHUNK, WAIT_S, Cache, is_clean, prompt, spec_for, until
from tests.memory.support import needs_gpu


def as_on_an_idle_gpu(sender):
    """Returns the chunks of each pack that it goes on to launch."""
    driver, packs = sender._driver, []
    lane, pack = driver.lane, driver.lane.pack
    if lane.device.type == "cpu":
        lane.mark, lane.has_passed = object, lambda mark: True
        lane.after = driver._gate.after = lambda mark: None
    lane.pack = lambda *arguments: packs.append(list(arguments[4])) or pack(*arguments)
    return packs


@pytest.fixture
def ends(lab):
    sender, receiver = lab.sender(), lab.receiver()
    send(sender, spec_for("handshake", receiver), prompt(0, 2 * CHUNK)).result(WAIT_S)
    return sender, receiver, as_on_an_idle_gpu(sender)


def test_a_right_guess_is_packed_once_and_before_its_grant(ends):
    (sender, receiver, packs), tokens = ends, prompt(1, 2 * CHUNK + 3)
    sent = send(sender, spec_for("r", receiver, flow="streamed"), tokens)
    until(lambda: packs)  # a stream is granted nothing before its load
    assert is_clean_of_pages(sender)
    assert loads_right(receiver, tokens, req_id="r") and sent.result(WAIT_S) is None
    assert packs == [[0, 1, 2]]


def test_a_wrong_guess_is_packed_again(ends):
    (sender, receiver, packs), tokens = ends, prompt(0, 3 * CHUNK)
    send(sender, spec_for("r", receiver), tokens).result(WAIT_S)
    assert packs == [[0, 1, 2], [2]] and loads_right(receiver, tokens)


def test_a_guess_that_another_request_overwrote_is_not_sent(ends):
    (sender, receiver, packs), first, second = ends, prompt(1, CHUNK), prompt(2, CHUNK)
    send(sender, spec_for("first", receiver, flow="streamed"), first)
    until(lambda: packs)
    send(sender, spec_for("second", receiver), second).result(WAIT_S)
    assert loads_right(receiver, first, req_id="first") and loads_right(receiver, second)
    assert len(packs) == 3


def test_blocks_are_not_free_while_a_wrong_guess_reads_them(ends):
    (sender, receiver, _), has_run = ends, threading.Event()

    class Slow(Job):
        def done(self):
            return has_run.is_set()

        def wait(self, fd, timeout_s):
            has_run.wait(0.001)

    sender._driver.lane.pack = lambda *_: Slow([0, 0])
    sent = send(sender, spec_for("all skipped", receiver), prompt(0, 2 * CHUNK))
    sent.result(WAIT_S)
    assert not sent.blocks_free.done()
    has_run.set()
    sent.blocks_free.result(WAIT_S)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("seed", range(2))
def test_any_mix_of_requests_arrives_exactly(lab, device, seed):
    rng = random.Random(seed)
    sender, receiver = lab.sender(6, Cache(device=device)), lab.receiver(24, Cache(device=device))
    as_on_an_idle_gpu(sender)
    for turn in range(25):
        waiting = []
        for number in range(rng.randint(1, 3)):
            name, flow = f"{turn}.{number}", rng.choice(["staged", "streamed"])
            tokens = prompt(0, rng.randrange(3) * CHUNK) + prompt(name, rng.randrange(1, 4 * CHUNK))
            spec = spec_for(name, receiver, flow=flow, total_tokens=len(tokens))
            ids = sender.cache.fill(tokens)
            if rng.random() < 0.5:
                sender.send(spec, tokens[: rng.randrange(len(tokens))], ids, False)
            waiting.append((name, tokens, ids, sender.send(spec, tokens, ids)))
        for name, tokens, ids, sent in rng.sample(waiting, len(waiting)):
            assert loads_right(receiver, tokens, req_id=name)
            sent.blocks_free.result(WAIT_S)
            sender.cache.poison(ids)
    until(lambda: is_clean(sender, receiver))


def is_clean_of_pages(end):
    stats = end.stats()
    return stats.available_pages == stats.total_pages
