"""Callers that retry, reuse ids, and pass what they should not."""

import sys

import numpy as np
import pytest

from pdtransfer import Cancelled, KeyExtras, TransferSpec, UsageError
from pdtransfer.memory.job import Job
from pdtransfer.memory.stream import Stream
from tests.core.conftest import fail_writes, loads_right, send
from tests.kit import CHUNK, WAIT_S, Cache, is_clean, prompt, spec_for, until


@pytest.mark.parametrize("form", [list, np.array])
def test_another_prompt_under_an_unfinished_id_is_another_request(lab, form):
    sender, receiver, document = lab.sender(), lab.receiver(), prompt(9, 5 * CHUNK)
    first, second, spec = [1, *document], [2, *document], spec_for("r", receiver)
    ids = sender.cache.fill(first)
    sender.send(spec, form(first[: 3 * CHUNK]), ids, False).result(WAIT_S)
    sender.send(spec, form(second), sender.cache.fill(second)).result(WAIT_S)
    assert receiver.lookup(first) == 3 * CHUNK
    assert loads_right(receiver, second)
    until(lambda: is_clean(sender, receiver))


def test_another_adapter_under_an_unfinished_id_is_another_request(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 2 * CHUNK)
    spec, (one, two) = spec_for("r", receiver), (KeyExtras("one"), KeyExtras("two"))
    send(sender, spec, tokens[:CHUNK], is_last_prefill=False, extras=one).result(WAIT_S)
    send(sender, spec, tokens, extras=two).result(WAIT_S)
    assert [receiver.lookup(tokens, extras=x) for x in (one, two)] == [CHUNK, 2 * CHUNK]


def test_a_handle_takes_only_the_new_tokens_and_ends_at_total_tokens(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 3 * CHUNK + 5)
    ids, extras = sender.cache.fill(tokens), KeyExtras("lora")
    transfer = sender.open(spec_for("r", receiver, total_tokens=len(tokens)), extras=extras)
    transfer.extend(tokens[:40], ids).result(WAIT_S)
    assert receiver.lookup(tokens, extras=extras) == CHUNK and lab.proxy.is_silent()
    with pytest.raises(UsageError, match="total_tokens is 101"):
        transfer.extend(tokens, ids)
    transfer.extend(np.array(tokens[40:]), ids).result(WAIT_S)
    assert lab.proxy.next()["type"] == "ProxyNotif"
    assert loads_right(receiver, tokens, extras=extras)


def test_a_handle_refuses_tokens_after_its_last_step(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 2 * CHUNK)
    transfer, ids = sender.open(spec_for("r", receiver)), sender.cache.fill(tokens)
    sent = transfer.extend(tokens[:CHUNK], ids)
    with pytest.raises(UsageError, match="is_last_prefill=False"):
        transfer.extend(tokens[CHUNK:], ids)
    sent.result(WAIT_S)
    assert receiver.lookup(tokens) == CHUNK


def test_a_handle_cancels_its_own_request_alone_even_under_the_same_spec(lab):
    sender, receiver = lab.sender(pd_notify_failures=True), lab.receiver()
    prompts, spec = [prompt(seed, 2 * CHUNK) for seed in range(2)], spec_for("r", receiver)
    ids, transfers = [sender.cache.fill(x) for x in prompts], [sender.open(spec) for _ in prompts]
    for transfer, tokens, blocks in zip(transfers, prompts, ids, strict=True):
        transfer.extend(tokens[:CHUNK], blocks, False).result(WAIT_S)
    transfers[0].cancel()
    assert isinstance(transfers[0].extend(prompts[0][CHUNK:], ids[0]).exception(WAIT_S), Cancelled)
    transfers[1].extend(prompts[1][CHUNK:], ids[1]).result(WAIT_S)
    assert [lab.proxy.next()["type"] for _ in range(2)] == ["ProxyFailure", "ProxyNotif"]
    assert loads_right(receiver, prompts[1])


def test_repeating_a_failed_step_starts_again(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 2 * CHUNK)
    fail_writes(sender, lambda number: number == 1)
    spec, ids = spec_for("r", receiver), sender.cache.fill(tokens)
    assert sender.send(spec, tokens[:CHUNK], ids, False).exception(WAIT_S)
    sender.send(spec, tokens[:CHUNK], ids, False).result(WAIT_S)
    sender.send(spec, tokens, ids).result(WAIT_S)
    assert loads_right(receiver, tokens)


def test_a_load_hears_of_a_request_that_was_cancelled_before_its_first_chunk(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 2 * CHUNK)
    send(sender, spec_for("earlier", receiver), tokens).result(WAIT_S)
    loaded = receiver.load(tokens, receiver.cache.take(tokens), "r")
    send(sender, spec_for("r", receiver, flow="streamed"), tokens[:3], is_last_prefill=False)
    sender.cancel("r")
    assert isinstance(loaded.exception(WAIT_S), Cancelled)


def test_a_pull_cannot_overtake_its_send(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 9)
    loop, sources = sender.loop, [sender.listen()]
    ids, blocks, loads = sender.cache.fill(tokens), receiver.cache.take(tokens), []
    unknown = receiver.load(tokens, blocks, "connects the two", sources=sources)
    assert unknown.exception(WAIT_S)

    def between_the_calls_and_the_sockets(now):
        sender.send(TransferSpec("r", flow="held"), tokens, ids)
        loads.append(receiver.load(tokens, blocks, "r", sources=sources))
        until(lambda: loop.hub.wait(0) or loop.hub.has_input)

    loop.call(between_the_calls_and_the_sockets)
    assert until(lambda: loads)[0].result(WAIT_S) == 9


def test_a_job_without_bytes_does_not_vouch_for_the_one_before_it(lab, monkeypatch):
    class Slow(Job):
        """As on a GPU, where only a job that has chunks takes any time."""

        def __init__(self, sums):
            super().__init__(sums)
            self.looks, self.is_empty = 0, not sums

        def done(self):
            self.looks += 1
            return self.looks > 3 or self.is_empty

    for copy in (Stream.pack, Stream.unpack):
        monkeypatch.setattr(Stream, copy.__name__, lambda *a, f=copy: Slow(f(*a).checksums()))
    sides = [[Cache(layer_ids=(0, 1)), Cache(layer_ids=(2, 3), window=8)] for _ in range(2)]
    sender, receiver = lab.sender(1, sides[0]), lab.receiver(1, sides[1])
    tokens = prompt(1, 3 * CHUNK)
    blocks = [cache.take(tokens) for cache in sides[1]]
    loaded = receiver.load(tokens, blocks, "r")
    sender.send(spec_for("r", receiver), tokens, [cache.fill(tokens) for cache in sides[0]])
    assert loaded.result(WAIT_S) == len(tokens)
    assert sides[1][0].holds(tokens, blocks[0])


def test_bad_arguments_are_refused_and_harm_no_other_request(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, CHUNK)
    for bad in ({"lora": 3}, {"salt": "\ud800"}, {"media": [3]}, {"media": [(-1, "h")]}):
        with pytest.raises(UsageError):
            KeyExtras(**bad)
    with pytest.raises(UsageError, match="KeyExtras"):
        send(sender, spec_for("r", receiver), tokens, extras={"lora": "a"})
    with pytest.raises(UsageError, match="limit"):
        send(sender, spec_for("r", receiver, total_tokens=2**31 - 1), tokens, is_last_prefill=False)
    extras = KeyExtras(media=[(np.int64(3), "h")])
    send(sender, spec_for("r", receiver), tokens, extras=extras).result(WAIT_S)
    assert loads_right(receiver, tokens, extras=KeyExtras(media=[(3, "h")]))


def test_the_switch_interval_of_the_process_is_left_alone(lab):
    before_s = sys.getswitchinterval()
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, CHUNK)
    send(sender, spec_for("r", receiver), tokens).result(WAIT_S)
    assert sys.getswitchinterval() == before_s
    sender.close()
    receiver.close()
    assert sys.getswitchinterval() == before_s
