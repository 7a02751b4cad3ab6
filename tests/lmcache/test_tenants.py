"""Chunks are shared only between requests that are known to have the same KV."""

import json

import pytest

from pdtransfer.integrations.lmcache.keys import NOTE, Adapter, Note
from tests.kit import CHUNK, is_clean, prompt, until
from tests.lmcache.workers import PLUGIN

TOKENS = prompt(0, 2 * CHUNK + 5)
IDENTIFIED = {"weights": "base", "engine_id": "vllm"}


def request(scope="plain", adapter=None, **tags):
    """Return a request's configs, as they reach a worker from vLLM's scheduler."""
    configs = {f"lmcache.tag.{name}": value for name, value in tags.items()}
    note = json.loads(json.dumps(Note(scope=scope, adapter=adapter)))
    return {"request_configs": configs | {NOTE: note}}


def loads(receiver, **configs):
    found = receiver.lookup(TOKENS, **configs)
    assert receiver.retrieve(TOKENS, **configs) == found
    assert found in (0, len(TOKENS))
    return found


@pytest.mark.parametrize("route", [{}, PLUGIN | {"local_cpu": True}], ids=["register", "plugin"])
def test_salts_and_adapters_share_no_chunk_even_at_the_same_moment(cluster, route):
    sender = cluster.sender(engine=IDENTIFIED, **route)
    receiver = cluster.receiver(engine=IDENTIFIED, **route)
    tenants = [
        request("salt a"),
        request("salt b"),
        request(adapter=Adapter(name="a", number=1, digest="x")),
        request(adapter=Adapter(name="b", number=2, digest="y")),
    ]
    for number, tenant in enumerate(tenants):
        assert receiver.lookup(TOKENS, **tenant) == 0
        cluster.send(sender, f"r{number}", TOKENS, receiver, **tenant)
    assert receiver.stats().held_pages == 3 * len(tenants)
    assert not loads(receiver, **request()) and not loads(receiver)
    assert all(loads(receiver, **tenant) for tenant in tenants)
    assert not loads(receiver, **request("salt c"))
    # An adapter is known by its content, whatever its name and id.
    assert loads(receiver, **request(adapter=Adapter(name="c", number=3, digest="x")))


def test_a_clients_own_tags_cannot_imitate_another_tenants(cluster):
    sender = cluster.sender(engine=IDENTIFIED)
    receiver = cluster.receiver(engine=IDENTIFIED)
    cluster.send(sender, "r", TOKENS, receiver, **request("salt a", user="u"))
    tag = receiver.tag_of(TOKENS, **request("salt a"))
    for tags in ({"user": "u", "pdtransfer": tag}, {"user": f"u@pdtransfer%{tag}"}):
        assert not loads(receiver, **request("salt b", **tags))
    assert loads(receiver, **request("salt a", user="u"))
    # A chunk that has been read stays for its own tenant, until it is removed or cleared.
    assert receiver.on_keys("remove", TOKENS[:CHUNK], **request("salt a", user="u")) == [True]
    assert receiver.on_backend("clear") == len(TOKENS) - CHUNK


def test_a_request_that_is_not_identified_sends_nothing_and_the_proxy_hears_of_it(cluster):
    sender = cluster.sender(engine=IDENTIFIED, local_cpu=True, max_local_cpu_size=0.01)
    receiver = cluster.receiver(engine=IDENTIFIED)
    unread = Adapter(name="a", number=1, digest=None)
    for number, configs in enumerate([request(scope=None), request(adapter=unread), {}]):
        sender.store(f"r{number}", TOKENS, receiver.address, end=CHUNK, **configs)
        sender.store(f"r{number}", TOKENS, receiver.address, start=CHUNK, **configs)
        assert cluster.notified() == f"r{number}"
        assert not loads(receiver, **configs) and not loads(sender, **configs)
    until(lambda: is_clean(sender, receiver))
    assert receiver.stats().received_bytes == 0 and cluster.proxy.is_silent()
    assert not sender.stats().failures and not receiver.stats().failures


def test_an_adapter_counts_as_it_is_in_memory_and_a_name_stands_for_one(cluster):
    sender = cluster.sender(engine=IDENTIFIED)
    receiver = cluster.receiver(engine=IDENTIFIED)
    new = request(adapter=Adapter(name="a", number=1, digest="new"))
    sender.load_adapter(1, "old")  # Its files were replaced after it was loaded.
    cluster.send(sender, "r0", TOKENS, receiver, **new)
    assert not loads(receiver, **new)
    sender.load_adapter(1, "new")  # vLLM's prefix cache may still hold the old one's KV.
    cluster.send(sender, "r1", TOKENS, receiver, **new)
    assert not loads(receiver, **new)
    assert "load it under a new name" in sender.log.read_text()


def test_other_weights_under_one_name_are_refused_and_find_no_chunk(cluster):
    cache = {"local_cpu": True, "max_local_cpu_size": 0.01}
    sender = cluster.sender(engine=IDENTIFIED, **cache)
    receiver = cluster.receiver(engine=IDENTIFIED)
    cluster.send(sender, "r0", TOKENS, receiver, **request())
    assert loads(receiver, **request()) and loads(sender, **request())
    sender.take_weights("tuned")
    assert not loads(sender, **request())
    cluster.send(sender, "r1", prompt(1, CHUNK), receiver, **request())
    assert receiver.lookup(prompt(1, CHUNK), **request()) == 0
    until(lambda: "weights is tuned at the sender and base" in sender.log.read_text())
    receiver.take_weights("tuned")
    assert not loads(receiver, **request())
    cluster.send(sender, "r2", TOKENS, receiver, **request())
    assert loads(receiver, **request())
