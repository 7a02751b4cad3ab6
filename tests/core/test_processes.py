"""Real processes over real NIXL, by shared memory and by TCP, and what happens when one dies."""

import signal
import subprocess
import sys
import textwrap

import pytest
import torch

from pdtransfer import PDError, PeerLost, TransferSpec
from tests.kit import CHUNK, TCP_ONLY, WAIT_S, is_clean, spec_for, until
from tests.processes import Died, Remote

A, B = [(1, 3 * CHUNK + 5)], [(2, 3 * CHUNK + 5)]
WHOLE = (3 * CHUNK + 5, True)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["shared memory", "tcp"])
def start(request):
    started = []

    def make(role, pages=16, environment=(), **settings):
        transport = TCP_ONLY if request.param == "tcp" else {}
        environment = transport | dict(environment)
        started.append(Remote(role, pages, environment=environment, **settings))
        started[-1].stats()  # if it could not start, say so here
        return started[-1]

    yield make
    for remote in started:
        remote.kill()


def every_flow_moves_exact_bytes(sender, receiver):
    sender("send", spec_for("staged", receiver), A, steps=3)
    assert receiver("load", A) == WHOLE
    long = [(3, 30 * CHUNK + 1)]
    loaded = receiver.begin("load", long, "streamed")
    sender("send", spec_for("streamed", receiver, flow="streamed"), long, steps=4)
    assert loaded.result(WAIT_S) == (30 * CHUNK + 1, True)
    sent = sender.begin("send", TransferSpec("held", flow="held"), B)
    assert receiver("load", B, "held", [sender("listen")]) == WHOLE
    sent.result(WAIT_S)
    assert sender.stats().sent_bytes == receiver.stats().received_bytes > 0
    return is_clean(sender, receiver)


def test_exact_bytes(start):
    assert every_flow_moves_exact_bytes(start("sender", 3), start("receiver", 4))


@needs_gpu
@pytest.mark.parametrize("start", ["shared memory"], indirect=True)
@pytest.mark.parametrize(
    "pools", [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu"), ("cpu", "cpu")]
)
def test_exact_bytes_on_the_gpu(start, pools):
    sender = start("sender", 3, device="cuda", pd_buffer_device=pools[0])
    receiver = start("receiver", 4, device="cuda", pd_buffer_device=pools[1])
    assert every_flow_moves_exact_bytes(sender, receiver)


def test_a_restarted_receiver_is_found_again(start):
    sender, receiver = start("sender", pd_lease_sec=2), start("receiver")
    sender("send", spec_for("before", receiver), A)
    receiver.kill()
    receiver.start()
    sender("send", spec_for("idle restart", receiver), A)
    assert receiver("load", A) == WHOLE

    sender("signal_at_next_write", signal.SIGSTOP)
    interrupted = sender.begin("send", spec_for("r", receiver), B)
    until(lambda: receiver.stats().filling_pages and sender.is_stopped())
    receiver.kill()
    receiver.start()
    sender.resume()
    error = interrupted.exception(WAIT_S)
    assert isinstance(error, PDError) and error.retryable
    assert receiver("lookup", B) == 0
    sender("send", spec_for("r", receiver), B)
    assert receiver("load", B) == WHOLE
    assert is_clean(sender, receiver)


def test_a_sender_that_dies_before_its_write_leaves_no_hit_and_no_page(start):
    sender, receiver = start("sender", pd_lease_sec=1), start("receiver", 4, pd_lease_sec=1)
    sender("send", spec_for("a", receiver), A)
    assert receiver("load", A) == WHOLE  # every page now holds another request's KV
    sender("signal_at_next_write", signal.SIGKILL)
    assert isinstance(sender.begin("send", spec_for("b", receiver), B).exception(WAIT_S), Died)
    assert receiver("lookup", B) == 0
    until(lambda: is_clean(receiver))
    assert receiver.stats().failures["peer_lost"] == 1
    assert receiver.stats().expired_quarantine_pages == 0
    sender.start()
    sender("send", spec_for("b", receiver), B)
    assert sender.stats().skipped_chunks == 0
    assert receiver("load", B) == WHOLE


def test_a_paused_senders_pages_stay_in_quarantine_until_it_confirms(start):
    paused, other = start("sender"), start("sender")
    receiver = start("receiver", 8, pd_lease_sec=1)
    paused("signal_at_next_write", signal.SIGSTOP)
    late = paused.begin("send", spec_for("a", receiver), A)
    until(lambda: receiver.stats().quarantined_pages == 4)
    other("send", spec_for("b", receiver), B)
    paused.resume()
    assert isinstance(late.exception(WAIT_S), PeerLost)
    until(lambda: not receiver.stats().quarantined_pages)
    assert receiver("load", B) == WHOLE
    assert receiver("lookup", A) == 0
    assert is_clean(paused, receiver)


def test_a_paused_receiver_fails_its_own_requests_and_no_others(start):
    sender = start("sender", pd_lease_sec=1)
    paused, other = start("receiver"), start("receiver")
    sender("send", spec_for("first", paused), [(9, 1)])
    paused.pause()
    stuck = sender.begin("send", spec_for("a", paused), A)
    sender("send", spec_for("b", other), B)
    assert other("load", B) == WHOLE
    assert isinstance(stuck.exception(WAIT_S), PeerLost)
    paused.resume()
    sender("send", spec_for("a", paused), A)
    assert paused("load", A) == WHOLE


def test_a_process_that_never_closes_exits_cleanly_whatever_its_hash_seed(start, monkeypatch):
    receiver = start("receiver")
    program = f"""
        from pdtransfer import Sender, TransferSpec
        from tests.kit import *
        cache, tokens = Cache(), prompt{A[0]}
        sender, ids = Sender(config(), cache.kv, MODEL), cache.fill(tokens)
        sender.send({spec_for("a", receiver)!r}, tokens, ids).result(30)
        sender.send(TransferSpec("nobody", HOST, free_port(), free_port()), tokens, ids)
    """
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, timeout=60)
    assert receiver("load", A) == WHOLE
