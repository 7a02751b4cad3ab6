"""Healthy requests, through real engines."""

import pytest

from tests.kit import CHUNK, is_clean, prompt, until
from tests.lmcache.workers import PLUGIN, new_address


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_store_notify_lookup_retrieve(cluster, mode):
    sender, receiver = cluster.sender(pd_backend_mode=mode), cluster.receiver(pd_backend_mode=mode)
    for seed, length in enumerate([1, CHUNK, 5 * CHUNK + 7, 15 * CHUNK] * 2):
        tokens = prompt(seed, length)
        assert receiver.lookup(tokens) == 0
        cluster.send(sender, f"r{seed}", tokens, receiver)
        assert receiver.lookup(tokens) == length
        assert receiver.retrieve(tokens) == length
        assert is_clean(receiver)
    sender.store("local", prompt(99, 3 * CHUNK), None)
    until(lambda: is_clean(sender))
    assert cluster.proxy.is_silent()
    assert not sender.stats().failures and not receiver.stats().failures


@pytest.mark.parametrize("local_cpu", [False, True])
def test_as_storage_plugin(cluster, local_cpu):
    options = {"engine": {"register": False}, "local_cpu": local_cpu, **PLUGIN}
    sender, receiver = cluster.sender(4, **options), cluster.receiver(8, **options)
    for seed in range(3):
        tokens = prompt(seed, 6 * CHUNK + 3)
        cluster.send(sender, "r", tokens, receiver)
        assert receiver.lookup(tokens, lookup_id="r", pin=True) == len(tokens)
        assert receiver.retrieve(tokens) == len(tokens)
        assert receiver.stats().held_pages == 7
        receiver.lookup_unpin("r")
        until(lambda: is_clean(sender, receiver))


def test_beside_the_cpu_cache(cluster):
    options = {"local_cpu": True, "max_local_cpu_size": 0.01}
    sender, receiver = cluster.sender(4, **options), cluster.receiver(**options)
    tokens = prompt(0, 6 * CHUNK + 3)
    cluster.send(sender, "r", tokens, receiver)
    assert receiver.retrieve(tokens) == sender.retrieve(tokens) == len(tokens)
    receiver.store("own", own := prompt(1, 2 * CHUNK), None)
    assert receiver.retrieve(own) == len(own)
    until(lambda: is_clean(sender, receiver))


@pytest.mark.parametrize("from_start", [False, True])
def test_chunked_prefill_notifies_once(cluster, from_start):
    sender, receiver = cluster.sender(), cluster.receiver()
    tokens = prompt(0, 5 * CHUNK + 9)
    for start, end in [(0, 2 * CHUNK + 5), (2 * CHUNK, 4 * CHUNK)]:
        sender.store("r", tokens, receiver.address, start=0 if from_start else start, end=end)
    until(lambda: receiver.lookup(tokens) == 4 * CHUNK)
    assert cluster.proxy.is_silent()
    sender.store("r", tokens, receiver.address, start=0 if from_start else 4 * CHUNK)
    assert cluster.notified() == "r"
    assert receiver.retrieve(tokens) == len(tokens)
    until(lambda: is_clean(sender, receiver))
    assert cluster.proxy.is_silent()


def test_interleaved_prefills_do_not_fill_the_pool_half_sent(cluster):
    sender, receiver = cluster.sender(), cluster.receiver(6)
    prompts = {"a": prompt(0, 4 * CHUNK), "b": prompt(1, 4 * CHUNK)}
    for start, end in [(0, 3 * CHUNK), (3 * CHUNK, 4 * CHUNK)]:
        for req_id, tokens in prompts.items():
            sender.store(req_id, tokens, receiver.address, start=start, end=end)
    for _ in prompts:
        assert receiver.retrieve(prompts[cluster.notified()]) == 4 * CHUNK
    until(lambda: is_clean(sender, receiver))


def test_chunks_that_the_engine_skips_come_back(cluster):
    sender, receiver = cluster.sender(), cluster.receiver(10)
    for seed in range(20):
        tokens = prompt(seed, 10 * CHUNK)
        cluster.send(sender, "r", tokens, receiver)
        assert receiver.retrieve(tokens, start=8 * CHUNK) == 2 * CHUNK
        assert is_clean(receiver)
    assert receiver.stats().unread_chunks == 20 * 8


def test_a_request_that_is_never_read_expires(cluster):
    sender, receiver = cluster.sender(), cluster.receiver(pd_lease_sec=2)
    cluster.send(sender, "r", prompt(0, 3 * CHUNK), receiver)
    until(lambda: is_clean(receiver))
    assert receiver.stats().unread_chunks == 3
    assert "nobody read it" in until(lambda: receiver.log.read_text().partition("'r' failed")[2])


def test_a_decoder_prompt_with_one_more_token(cluster):
    sender, receiver = cluster.sender(), cluster.receiver()
    for seed, (length, hit) in enumerate([(2 * CHUNK + 9, 2 * CHUNK), (3 * CHUNK, 3 * CHUNK)]):
        tokens = prompt(seed, length)
        cluster.send(sender, "r", tokens, receiver)
        assert receiver.lookup(tokens) == length  # as with skip_last_n_tokens: 1
        assert receiver.retrieve([*tokens, 7]) == hit
        assert is_clean(receiver)


def test_two_ranks(cluster):
    address, tokens = new_address(2), prompt(0, 3 * CHUNK + 1)
    ranks = [{"rank": rank, "world": 2} for rank in range(2)]
    receivers = [cluster.receiver(engine=rank, address=address) for rank in ranks]
    senders = [cluster.sender(engine=rank) for rank in ranks]
    for sender in senders:
        sender.store("r", tokens, address)
    assert [cluster.notified(), cluster.notified()] == ["r", "r"]
    assert [receiver.retrieve(tokens) for receiver in receivers] == [len(tokens)] * 2
    until(lambda: is_clean(*senders, *receivers))
    assert cluster.proxy.is_silent()


def test_mla_notifies_for_the_ranks_that_hold_nothing(cluster):
    address, tokens = new_address(2), prompt(0, 3 * CHUNK + 1)
    first = {"mla": True, "world": 2}
    receiver, sender = cluster.receiver(engine=first, address=address), cluster.sender(engine=first)
    sender.store("r", tokens, address)
    assert [cluster.notified(), cluster.notified()] == ["r", "r"]
    assert receiver.retrieve(tokens) == len(tokens)
    until(lambda: is_clean(sender, receiver))
    assert cluster.proxy.is_silent()


def test_role_both(cluster):
    options = {"pd_role": "both", **cluster.proxy.settings}
    one, other = cluster.receiver(**options), cluster.receiver(**options)
    for seed, (sender, receiver) in enumerate([(one, other), (other, one)]):
        tokens = prompt(seed, 2 * CHUNK + 1)
        cluster.send(sender, "r", tokens, receiver)
        assert receiver.retrieve(tokens) == len(tokens)
        assert receiver.stats("receiver").held_pages == 0


def test_callbacks_pins_and_removal(cluster):
    sender = cluster.sender(pd_skip_proxy_notification=True)
    receiver, tokens = cluster.receiver(), prompt(0, 3 * CHUNK)
    assert sender.put("r", tokens, receiver.address) == (None, [0, 1, 2])
    assert sender.on_keys("exists_in_put_tasks", tokens) == [False] * 3
    assert receiver.on_keys("remove", tokens) == [False] * 3  # the request counts on them
    assert receiver.on_keys("contains", tokens[:CHUNK], True) == [True]
    assert receiver.retrieve(tokens) == len(tokens)
    assert receiver.on_keys("contains", tokens) == [True, False, False]
    assert receiver.on_keys("unpin", tokens) == [True, False, False]
    assert receiver.lookup(tokens) == 0
    assert is_clean(receiver) and cluster.proxy.is_silent()
