"""The three flows, when nothing goes wrong."""

from array import array

import numpy as np
import pytest
import torch

from pdtransfer import Cancelled, IncompatiblePeer, KeyExtras, TransferSpec, UsageError
from pdtransfer.runtime.engine_kv import snapshot
from tests.core.conftest import loads_right, send
from tests.kit import (
    BLOCK,
    CHUNK,
    CHUNK_BYTES,
    LAYERS,
    WAIT_S,
    Cache,
    is_clean,
    prompt,
    spec_for,
    until,
)


@pytest.mark.parametrize("length", [0, 1, CHUNK - 1, CHUNK, 3 * CHUNK + 5])
def test_staged(lab, length):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, length)
    assert receiver.lookup(tokens) == 0
    future = send(sender, spec_for("r1", receiver), tokens)
    assert future.result(WAIT_S) is None
    assert future.blocks_free.done()
    assert lab.proxy.next() == {"type": "ProxyNotif", "req_id": "r1"}
    assert receiver.lookup(tokens) == length
    assert loads_right(receiver, tokens)
    assert sender.stats().sent_bytes == length * CHUNK_BYTES // CHUNK
    assert is_clean(sender, receiver)


MUTABLE_FORMS = [np.array, torch.tensor, lambda x: np.array(x, np.int32), lambda x: array("i", x)]


@pytest.mark.parametrize("form", [list, *MUTABLE_FORMS])
def test_a_caller_may_change_its_tokens_after_the_call(form):
    kept = snapshot(tokens := form([1, 2, 3]), 1)
    tokens[2] = 4
    assert list(kept) == [2, 3]


@pytest.mark.parametrize("form", [tuple, *MUTABLE_FORMS])
def test_tokens_and_block_ids_in_any_form(lab, form):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 70)
    sender.send(spec_for("r", receiver), form(tokens), form(sender.cache.fill(tokens))).result(
        WAIT_S
    )
    assert receiver.lookup(form(tokens)) == 70
    assert loads_right(receiver, tokens)


def test_chunks_that_the_receiver_holds_are_skipped(lab):
    sender, receiver = lab.sender(), lab.receiver()
    shared = prompt(1, 3 * CHUNK)
    longer = shared + prompt(2, CHUNK)
    send(sender, spec_for("a", receiver), shared).result(WAIT_S)
    send(sender, spec_for("b", receiver), longer).result(WAIT_S)
    send(sender, spec_for("c", receiver), longer).result(WAIT_S)
    assert (sender.stats().sent_bytes, sender.stats().skipped_chunks) == (4 * CHUNK_BYTES, 7)
    assert [lab.proxy.next()["req_id"] for _ in range(3)] == ["a", "b", "c"]
    assert all(loads_right(receiver, tokens) for tokens in (shared, longer, longer))
    assert is_clean(receiver)


@pytest.mark.parametrize("total", [None, 4 * CHUNK + 3])
def test_chunked_prefill_sends_each_step_and_notifies_after_the_last(lab, total):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 4 * CHUNK + 3)
    spec, ids = spec_for("r", receiver, total_tokens=total), sender.cache.take(tokens)
    for end in (5, CHUNK + 9, 3 * CHUNK):
        sender.cache.fill(tokens[:end], ids)
        sender.send(spec, tokens[:end], ids, is_last_prefill=False).result(WAIT_S)
        assert receiver.lookup(tokens) == end // CHUNK * CHUNK
    assert lab.proxy.is_silent()
    sender.send(spec, tokens, sender.cache.fill(tokens, ids)).result(WAIT_S)
    assert lab.proxy.next()["req_id"] == "r"
    assert loads_right(receiver, tokens)


def test_a_last_step_that_adds_no_chunk_still_notifies(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 2 * CHUNK)
    spec, ids = spec_for("r", receiver), sender.cache.fill(tokens)
    sender.send(spec, tokens, ids, is_last_prefill=False)
    sender.send(spec, tokens, ids).result(WAIT_S)
    assert lab.proxy.next()["req_id"] == "r"
    assert loads_right(receiver, tokens, req_id="r")


@pytest.mark.parametrize("first", ["load", "send"])
@pytest.mark.parametrize("pages", [1, 3])
def test_streamed_prompt_ten_times_both_pools(lab, first, pages):
    sender, receiver = lab.sender(pages), lab.receiver(pages)
    tokens = prompt(1, 20 * pages * CHUNK + 7)
    spec, ids = spec_for("r", receiver, flow="streamed"), receiver.cache.take(tokens)
    if first == "send":
        sent = send(sender, spec, tokens)
        until(lambda: receiver.stats().active_requests)
        assert receiver.stats().available_pages == pages  # nothing is granted before the load
    loaded = receiver.load(tokens, ids, req_id="r")
    if first == "load":
        sent = send(sender, spec, tokens)
    assert loaded.result(WAIT_S) == len(tokens)
    sent.result(WAIT_S)
    assert receiver.cache.holds(tokens, ids)
    assert lab.proxy.next()["req_id"] == "r"
    assert is_clean(sender, receiver)


def test_a_waiting_load_streams_a_request_that_named_no_flow(lab):
    sender, receiver, tokens = lab.sender(2), lab.receiver(2), prompt(1, 20 * CHUNK)
    ids = receiver.cache.take(tokens)
    loaded = receiver.load(tokens, ids, req_id="r")
    send(sender, spec_for("r", receiver), tokens).result(WAIT_S)
    assert loaded.result(WAIT_S) == len(tokens)
    assert receiver.cache.holds(tokens, ids)


@pytest.mark.parametrize("start", [2 * CHUNK + BLOCK, 5 * CHUNK])
def test_tokens_before_start_neither_cross_the_wire_nor_touch_blocks(lab, start):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 5 * CHUNK)
    ids = receiver.cache.take(tokens)
    loaded = receiver.load(tokens, ids, req_id="r", start=start)
    send(sender, spec_for("r", receiver, flow="streamed"), tokens).result(WAIT_S)
    assert loaded.result(WAIT_S) == len(tokens)
    assert receiver.cache.holds(tokens, ids, start)
    assert receiver.cache.untouched(ids[: start // BLOCK])
    assert sender.stats().sent_bytes == (5 - start // CHUNK) * CHUNK_BYTES


def test_held(lab):
    sender, receiver, tokens = lab.sender(2), lab.receiver(2), prompt(1, 9 * CHUNK + 1)
    sent = send(sender, TransferSpec("r", flow="held"), tokens)
    until(lambda: sender.stats().active_requests)
    assert not sent.blocks_free.done()
    assert loads_right(receiver, tokens, req_id="r", sources=[sender.listen()])
    sent.result(WAIT_S)
    assert lab.proxy.is_silent()
    assert is_clean(sender, receiver)


def test_a_held_load_hears_of_a_sender_that_fails_after_the_pull(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(model="org/other"), prompt(1, CHUNK)
    sent = send(sender, TransferSpec("r", flow="held"), tokens)
    loaded = receiver.load(tokens, receiver.cache.take(tokens), "r", sources=[sender.listen()])
    assert isinstance(sent.exception(WAIT_S), IncompatiblePeer)
    assert isinstance(loaded.exception(WAIT_S), Cancelled)


def test_layers_leave_as_they_finish(lab):
    sender, receiver = lab.sender(use_layerwise=True, pd_layer_groups=2), lab.receiver()
    tokens, spec = prompt(1, 2 * CHUNK + 4), spec_for("r", receiver)
    ids = sender.cache.fill(tokens)
    sender.cache.memory[2:].zero_()
    sender.send(spec, tokens, ids, layers_done=3).result(WAIT_S)
    assert sender.stats().sent_bytes == len(tokens) * CHUNK_BYTES // CHUNK // 2
    assert receiver.lookup(tokens) == 0
    sender.cache.fill(tokens, ids)
    sender.send(spec, tokens, ids, layers_done=LAYERS).result(WAIT_S)
    assert lab.proxy.next()["req_id"] == "r"
    assert loads_right(receiver, tokens)


def test_many_senders_and_many_receivers(lab):
    senders = [lab.sender(4, pd_role="both") for _ in range(3)]
    receivers = [lab.receiver(4, pd_role="both") for _ in range(2)]
    work = []
    for number in range(18):
        sender, receiver = senders[number % 3], receivers[number % 2]
        tokens = prompt(0, CHUNK) + prompt(number + 1, 3 * number)
        ids = receiver.cache.take(tokens)
        sent = send(sender, spec_for(f"r{number}", receiver, flow="streamed"), tokens)
        work.append((receiver, tokens, ids, sent, receiver.load(tokens, ids, f"r{number}")))
    for receiver, tokens, ids, sent, loaded in work:
        assert (sent.result(WAIT_S), loaded.result(WAIT_S)) == (None, len(tokens))
        assert receiver.cache.holds(tokens, ids)
    assert is_clean(*senders, *receivers)


@pytest.mark.parametrize("by_id", [False, True])
def test_a_decoder_with_one_more_token_gets_all_that_were_sent(lab, by_id):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 301)
    send(sender, spec_for("r", receiver), tokens[:300]).result(WAIT_S)
    assert receiver.lookup(tokens) == 300
    ids = receiver.cache.take(tokens)
    assert receiver.load(tokens, ids, "r" if by_id else None).result(WAIT_S) == 300
    assert receiver.cache.holds(tokens[:300], ids)
    assert is_clean(receiver)


def test_adapter_salt_and_media_keep_prompts_apart(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 2 * CHUNK + 3)
    image = "ab" * 32
    ours = {"lora": "one", "salt": "s", "media": [(CHUNK + 1, image)]}
    send(sender, spec_for("r", receiver), tokens, extras=KeyExtras(**ours)).result(WAIT_S)
    found = [
        receiver.lookup(tokens, extras=KeyExtras(**{**ours, **change}))
        for change in ({}, {"lora": "two"}, {"salt": None}, {"media": [(CHUNK + 1, image[:-1])]})
    ]
    assert found == [len(tokens), 0, 0, CHUNK]
    assert receiver.lookup(tokens) == 0


@pytest.mark.parametrize("ids", [[0, 256], [-1, 3], [0], [0.5, 1], [[0], [1]], [0, 1 << 40]])
def test_bad_block_ids_are_refused_before_anything_moves(lab, ids):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 2 * BLOCK)
    with pytest.raises(UsageError, match="block"):
        sender.send(spec_for("r", receiver), tokens, ids)
    with pytest.raises(UsageError, match="block"):
        receiver.load(tokens, np.array(ids))
    assert is_clean(sender, receiver)


def test_bad_tokens_fail_the_future(lab):
    sender, receiver = lab.sender(), lab.receiver(cache=Cache(4))
    with pytest.raises(UsageError, match="tokens"):
        sender.send(spec_for("r", receiver), ["a"], [0]).result(WAIT_S)
    with pytest.raises(UsageError, match="tokens"):
        receiver.load([1.5], [0]).result(WAIT_S)
    assert is_clean(sender, receiver)
