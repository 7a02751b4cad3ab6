"""Faults under LMCache, most of which would block or mislead its own back end."""

import os
import signal
import socket

import pytest

from pdtransfer.errors import ConfigError, IncompatiblePeer, UsageError
from tests.kit import CHUNK, HOST, ask, is_clean, prompt, until
from tests.lmcache.workers import new_address

A, B = prompt(0, 4 * CHUNK), prompt(1, 2 * CHUNK)


def test_a_full_pool_holds_up_the_request_and_not_the_engine(cluster):
    sender, receiver = cluster.sender(), cluster.receiver(4)
    cluster.send(sender, "a", A, receiver)
    sender.store("b", B, receiver.address)
    until(lambda: receiver.stats().waiting_requests)
    assert cluster.proxy.is_silent()
    assert receiver.retrieve(A) == len(A)
    assert cluster.notified() == "b"
    assert receiver.retrieve(B) == len(B)


def test_a_pool_that_stays_full(cluster):
    sender, receiver = cluster.sender(), cluster.receiver(4, pd_allocation_timeout_sec=0.5)
    cluster.send(sender, "a", A, receiver)
    cluster.send(sender, "b", B, receiver)
    assert sender.stats().failures == {"full": 1}
    assert (receiver.lookup(B), receiver.retrieve(A)) == (0, len(A))
    until(lambda: is_clean(sender, receiver))


def test_larger_than_the_receivers_pool(cluster):
    sender, receiver = cluster.sender(), cluster.receiver(3)
    cluster.send(sender, "a", A, receiver)
    assert sender.stats().failures == {"too_large": 1}
    assert receiver.lookup(A) == 0
    cluster.send(sender, "b", B, receiver)
    assert receiver.retrieve(B) == len(B)


@pytest.mark.parametrize("pages", [1, 4])
def test_larger_than_the_senders_pool(cluster, pages):
    sender, receiver, tokens = cluster.sender(pages), cluster.receiver(), prompt(2, 9 * CHUNK + 5)
    cluster.send(sender, "r", tokens, receiver)
    assert receiver.retrieve(tokens) == len(tokens)
    until(lambda: is_clean(sender, receiver))
    assert cluster.proxy.is_silent()


def test_receiver_down(cluster):
    sender, address = cluster.sender(4, pd_allocation_timeout_sec=0.5), new_address()
    for req_id, tokens in [("fits", B), ("too large", prompt(2, 9 * CHUNK))]:
        sender.store(req_id, tokens, address)
        assert cluster.notified() == req_id
        until(lambda: is_clean(sender))
    assert sum(sender.stats().failures.values()) == 2
    assert cluster.proxy.is_silent()


def test_receiver_comes_up_late_and_restarts(cluster):
    sender, address = cluster.sender(), new_address()
    sender.store("a", A, address)
    receiver = cluster.receiver(address=address)
    assert cluster.notified() == "a"
    assert receiver.retrieve(A) == len(A)
    receiver.kill()
    receiver = cluster.receiver(address=address)
    cluster.send(sender, "again", A, receiver)
    assert receiver.retrieve(A) == len(A)
    until(lambda: is_clean(sender, receiver))


def test_sender_exits_between_alloc_and_write(cluster):
    sender, receiver, old = cluster.sender(), cluster.receiver(2), prompt(2, 2 * CHUNK)
    cluster.send(sender, "old", old, receiver)
    assert receiver.retrieve(old) == len(old)
    sender.halt_before_write(signal.SIGKILL)
    sender.begin("store", "b", B, receiver.address)
    until(lambda: sender.process.exitcode)
    assert receiver.lookup(B) == receiver.retrieve(B) == 0
    cluster.send(cluster.sender(), "retry", B, receiver)
    assert receiver.retrieve(B) == len(B)
    assert is_clean(receiver)


def test_no_hit_before_the_bytes_have_landed(cluster):
    paused, other, receiver = cluster.sender(), cluster.sender(), cluster.receiver()
    paused.halt_before_write(signal.SIGSTOP)
    paused.begin("store", "a", A, receiver.address)
    until(lambda: receiver.stats().filling_pages == 4)
    assert receiver.lookup(A) == 0
    cluster.send(other, "same prompt", A, receiver)
    assert receiver.retrieve(A) == len(A)
    until(lambda: os.kill(paused.process.pid, signal.SIGCONT) or not cluster.proxy.is_silent())
    assert cluster.notified() == "a"
    assert receiver.retrieve(A) == len(A)
    assert is_clean(receiver)


def test_unknown_fields_and_messages(cluster):
    receiver = cluster.receiver()
    init, alloc = (receiver.address[f"receiver_{name}_port"][0] for name in ("init", "alloc"))
    for port in (init, alloc):
        assert ask(port, {"type": "Hello"})["error"]["code"] == "protocol"
    assert ask(alloc, {"type": "CancelRequest", "req_id": "x", "newer": 1})["found"] is False
    cluster.send(cluster.sender(), "a", A, receiver)
    assert receiver.retrieve(A) == len(A)


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_shared_prefix_outlives_its_first_reader(cluster, mode):
    sender, receiver = cluster.sender(), cluster.receiver(5, pd_backend_mode=mode)
    longer = A + prompt(2, CHUNK)
    cluster.send(sender, "a", A, receiver)
    cluster.send(sender, "longer", longer, receiver)
    assert sender.stats().skipped_chunks == 4
    assert receiver.retrieve(A) == len(A)
    assert receiver.stats().held_pages == 5
    assert receiver.retrieve(longer) == len(longer)
    assert is_clean(receiver)


def test_alloc_port_in_use(cluster):
    address = new_address()
    squatter = socket.create_server((HOST, address["receiver_alloc_port"][0]))
    with squatter, pytest.raises(ConfigError, match="pd_peer_alloc_port"):
        cluster.receiver(address=address)


def test_close_with_a_request_under_way(cluster):
    sender, receiver = cluster.sender(), cluster.receiver(4)
    cluster.send(sender, "a", A, receiver)
    sender.store("b", B, receiver.address)
    until(lambda: receiver.stats().waiting_requests)
    sender.close()
    assert cluster.notified() == "b"
    receiver.close()
    assert cluster.receiver(address=receiver.address).lookup(A) == 0  # its ports were given back


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_damaged_chunk_is_not_handed_over(cluster, mode):
    sender, receiver = cluster.sender(), cluster.receiver(pd_backend_mode=mode)
    sender.damage_in_flight(2)
    cluster.send(sender, "a", A, receiver)
    assert receiver.retrieve(A) == 2 * CHUNK
    assert receiver.stats().failures == {"checksum": 1}
    assert is_clean(receiver)
    cluster.send(sender, "again", A, receiver)
    cluster.send(sender, "another", A, receiver)  # Its chunks stay after the first read.
    assert receiver.retrieve(A) == len(A)
    receiver.damage(A, 1)
    assert receiver.retrieve(A) == CHUNK


def test_a_write_that_outlasts_the_quarantine_is_not_handed_over(cluster):
    paused, other = cluster.sender(), cluster.sender()
    receiver = cluster.receiver(1, pd_lease_sec=2, pd_quarantine_sec=0.1)
    cluster.send(paused, "first", first := prompt(2, CHUNK), receiver)  # UCX is connected now
    receiver.retrieve(first)
    paused.halt_before_write(signal.SIGSTOP)
    paused.begin("store", "late", A[:CHUNK], receiver.address)
    until(lambda: receiver.stats().expired_quarantine_pages == 1)
    cluster.send(other, "b", B[:CHUNK], receiver)
    os.kill(paused.process.pid, signal.SIGCONT)
    paused.result()
    until(lambda: is_clean(paused))
    assert receiver.retrieve(B[:CHUNK]) == 0
    assert receiver.stats().failures["checksum"] == 1


def test_cancel_mid_prefill(cluster):
    sender, receiver = cluster.sender(), cluster.receiver()
    sender.store("a", A, receiver.address, end=2 * CHUNK)
    until(lambda: receiver.lookup(A) == 2 * CHUNK)
    sender.cancel("a")
    assert cluster.notified() == "a"
    until(lambda: is_clean(sender, receiver))


def test_a_bad_spec_fails_only_its_request(cluster):
    sender, receiver = cluster.sender(), cluster.receiver()
    error, completed = sender.put("a", A, receiver.address | {"receiver_init_port": [0]})
    assert isinstance(error, UsageError) and "receiver_init_port" in str(error) and not completed
    cluster.send(sender, "b", B, receiver)
    until(lambda: is_clean(sender))


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_stock_receiver_is_refused_and_survives(cluster, mode):
    stock = {"engine": {"register": False}, "pd_backend_mode": mode}
    receiver = cluster.receiver(**stock)
    error, _ = cluster.sender().put("a", A, receiver.address)
    assert isinstance(error, IncompatiblePeer) and "both sides need pdtransfer" in str(error)
    assert cluster.notified() == "a"
    cluster.send(cluster.sender(**stock), "b", B, receiver)
    assert receiver.retrieve(B) == len(B)


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_stock_sender_is_refused(cluster, mode):
    receiver = cluster.receiver()
    stock = cluster.sender(engine={"register": False}, pd_backend_mode=mode)
    with pytest.raises(RuntimeError, match="nixl"):
        stock.store("a", A, receiver.address)
    until(lambda: "both sides need pdtransfer" in receiver.log.read_text())
    cluster.send(cluster.sender(), "b", B, receiver)
    assert receiver.retrieve(B) == len(B)
