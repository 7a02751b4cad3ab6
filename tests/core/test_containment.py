"""What goes wrong with one request or one peer costs that request or peer, and nothing else."""

import contextlib
import logging
import multiprocessing
import threading
import time

import pytest
import zmq

from pdtransfer import Cancelled, PDError, UsageError
from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Disconnect, Send
from pdtransfer.core.limits import Limits
from pdtransfer.core.send.peers import Peers
from pdtransfer.runtime.agent import progress_delay_us
from tests.core.conftest import HeldWrites, loads_right, send
from tests.kit import CHUNK, HOST, WAIT_S, Proxy, ask, is_clean, prompt, spec_for, until

TOKENS = prompt(0, 4 * CHUNK)


def goes_through(sender, receiver, req_id="next"):
    tokens = prompt(req_id, CHUNK)
    send(sender, spec_for(req_id, receiver), tokens).result(WAIT_S)
    return loads_right(receiver, tokens)


def raiser(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


def test_a_socket_that_cannot_be_opened_fails_one_request(lab, monkeypatch):
    secret = {"pd_secret": "s" * 40, "pd_skip_proxy_notification": True}
    sender, receiver = lab.sender(**secret), lab.receiver(**secret)
    with monkeypatch.context() as patch:
        patch.setattr(zmq.Context, "socket", raiser(zmq.ZMQError(24)))
        error = send(sender, spec_for("r", receiver), TOKENS).exception(WAIT_S)
    assert "Too many open files" in str(error) and error.retryable
    assert goes_through(sender, receiver)


@pytest.mark.parametrize(
    "step",
    [
        "pdtransfer.runtime.agent.Agent.connect",
        "pdtransfer.memory.stream.Stream.pack",
        "pdtransfer.runtime.agent.Agent.post",
        "pdtransfer.memory.stream.Stream.unpack",
    ],
)
def test_any_exception_in_a_step_fails_one_request(lab, monkeypatch, step):
    sender, receiver = lab.sender(), lab.receiver()
    with monkeypatch.context() as patch:
        patch.setattr(step, raiser(MemoryError("no room")))
        loaded = receiver.load(TOKENS, receiver.cache.take(TOKENS), "r")
        sent = send(sender, spec_for("r", receiver, flow="streamed"), TOKENS)
        error = (loaded if step.endswith("unpack") else sent).exception(WAIT_S)
        assert isinstance(error, PDError) and "no room" in str(error)
        receiver.release("r")
    assert goes_through(sender, receiver)
    until(lambda: is_clean(sender, receiver))


def test_a_role_that_has_died_says_so(lab, monkeypatch, caplog):
    caplog.set_level(logging.CRITICAL)
    sender, receiver = lab.sender(), lab.receiver()
    assert sender.stats().is_running
    monkeypatch.setattr(
        "pdtransfer.core.send.machine.SenderMachine.extend", raiser(KeyError("bug"))
    )
    assert "internal error" in str(send(sender, spec_for("r", receiver), TOKENS).exception(WAIT_S))
    assert not sender.stats().is_running and receiver.stats().is_running


@pytest.mark.parametrize("flow", ["staged", "streamed"])
def test_a_sender_that_stalls_cannot_take_the_whole_pool(lab, flow):
    stalled, healthy, receiver = lab.sender(), lab.sender(), lab.receiver(8)
    writes = HeldWrites(stalled)
    for name in "ab":
        tokens = prompt(name, 4 * CHUNK)
        if flow == "streamed":
            receiver.load(tokens, receiver.cache.take(tokens), name)
        send(stalled, spec_for(name, receiver, flow=flow), tokens)
    until(lambda: receiver.stats().filling_pages >= 6)
    for name in "ab":
        receiver.release(name)
    assert receiver.stats().quarantined_pages == 6
    assert goes_through(healthy, receiver)
    writes.let_go()
    until(lambda: is_clean(stalled, receiver))


def test_requests_fail_at_once_while_the_data_path_to_their_receiver_is_down(lab, monkeypatch):
    monkeypatch.setattr("pdtransfer.core.send.peers.STALL_S", 0.01)
    sender, cut_off, other = lab.sender(), lab.receiver(), lab.receiver()
    writes = HeldWrites(sender)
    first = send(sender, spec_for("first", cut_off), TOKENS[:CHUNK])
    assert writes.posted.wait(WAIT_S)
    peers = sender.machine.peers
    until(lambda: any(peers.why_stalled(x, time.monotonic()) for x in peers.by_boot.values()))
    error = send(sender, spec_for("second", cut_off), TOKENS).exception(WAIT_S)
    assert "the data path" in str(error) and error.retryable
    elsewhere = send(sender, spec_for("third", other), TOKENS[:CHUNK])
    writes.let_go()
    first.result(WAIT_S), elsewhere.result(WAIT_S)
    assert goes_through(sender, cut_off)


def test_a_spec_cancels_only_its_own_request(lab):
    sender, receivers = lab.sender(), [lab.receiver(), lab.receiver()]
    with contextlib.closing(Proxy()) as proxy:
        options = {"proxy_host": HOST, "proxy_port": proxy.port, "report_failures": True}
        mine, other = spec_for("1", receivers[0]), spec_for("1", receivers[1], **options)
        ids = sender.cache.fill(TOKENS)
        for spec in (mine, other):
            sender.send(spec, TOKENS[:CHUNK], ids, False).result(WAIT_S)
        sender.cancel(mine)
        sender.send(other, TOKENS, ids).result(WAIT_S)
        assert proxy.next()["type"] == "ProxyNotif"
    assert loads_right(receivers[1], TOKENS)
    until(lambda: receivers[0].stats().failures == {"cancelled": 1})


@pytest.mark.parametrize("flow", ["staged", "streamed"])
@pytest.mark.parametrize("who", ["receiver", "proxy", "sender"])
def test_a_cancel_that_comes_before_the_first_chunk(lab, flow, who):
    sender, receiver = lab.sender(), lab.receiver()
    assert goes_through(sender, receiver, "first")
    loaded, spec = (
        receiver.load(TOKENS, receiver.cache.take(TOKENS), "r"),
        spec_for("r", receiver, flow=flow),
    )
    if who == "sender":
        send(sender, spec, TOKENS[:5], is_last_prefill=False).result(WAIT_S)
        sender.cancel("r")
    else:
        if who == "proxy":
            ask(receiver.alloc_port, {"type": "CancelRequest", "req_id": "r"})
        else:
            receiver.release("r")
        assert isinstance(send(sender, spec, TOKENS).exception(WAIT_S), Cancelled)
    assert isinstance(loaded.exception(WAIT_S), Cancelled)
    until(lambda: is_clean(sender, receiver))


def test_reserved_room_is_given_while_an_earlier_request_waits(lab):
    sender, receiver = lab.sender(), lab.receiver(4)
    short, long = prompt(1, 2 * CHUNK), TOKENS
    a, b = spec_for("a", receiver), spec_for("b", receiver, total_tokens=len(long))
    a_ids, b_ids, out = (
        sender.cache.fill(short),
        sender.cache.fill(long),
        receiver.cache.take(short),
    )
    sender.send(a, short[:CHUNK], a_ids, False).result(WAIT_S)
    loaded = receiver.load(short, out, "a")
    sender.send(b, long[:CHUNK], b_ids, False).result(WAIT_S)
    sender.send(a, short, a_ids)
    until(lambda: receiver.stats().waiting_requests)
    sender.send(b, long, b_ids).result(WAIT_S / 2)
    assert loads_right(receiver, long, req_id="b")
    assert loaded.result(WAIT_S) == len(short) and receiver.cache.holds(short, out)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_at_once_and_leaves_its_parent_alone(lab):
    sender, receiver = lab.sender(), lab.receiver()
    spec, ids = spec_for("r", receiver), sender.cache.fill(TOKENS)
    calls = [
        lambda: sender.send(spec, TOKENS, ids),
        lambda: sender.cancel("r"),
        sender.listen,
        sender.stats,
        lambda: receiver.load(TOKENS, ids, "r"),
        lambda: receiver.lookup(TOKENS),
        lambda: receiver.release("r"),
        receiver.reset,
    ]

    def child():
        for call in calls:
            with pytest.raises(UsageError, match="fork"):
                call()
        sender.close()
        receiver.close()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(WAIT_S)
    assert process.exitcode == 0
    assert goes_through(sender, receiver)


def test_the_handle_of_an_abandoned_write_is_kept_until_the_write_ends(lab, monkeypatch):
    sender, receiver = lab.sender(pd_quarantine_sec=0.1, pd_lease_sec=1), lab.receiver()
    assert goes_through(sender, receiver, "first")
    agent, ended, polls = sender.mover.link, threading.Event(), []
    monkeypatch.setattr(agent, "post", lambda *_, read: 7)
    monkeypatch.setattr(agent, "poll", lambda *_: polls.append(ended.is_set()) or polls[-1])
    assert "outlasted" in str(send(sender, spec_for("r", receiver), TOKENS).exception(WAIT_S))
    polls.clear()
    until(lambda: len(polls) > 2, "more looks at the abandoned write")
    ended.set()
    until(lambda: True in polls)


def test_only_ucx_may_let_its_progress_thread_sleep_long():
    assert progress_delay_us(["UCX"]) > 1000 > progress_delay_us(["UCX", "LIBFABRIC"])


def test_an_idle_receiver_stays_connected_and_a_dead_one_is_dropped(lab):
    """Each healthy connection that is dropped leaks a descriptor in UCX."""
    sender, receiver = lab.sender(), lab.receiver()
    assert goes_through(sender, receiver)
    hello = wire.Hello(wire.VERSION, "sender", sender.layout)
    limits, out, address = Limits(30, 30, 120, 600, 8), [], wire.Address(HOST, 1, 2)
    peers = Peers(hello, b"", limits, out, None)
    peers.find(address, 0)
    peers.welcome(address, wire.NixlInitResponse("", b"", receiver.machine.sessions.welcome), 0)
    beats = 0
    for now in range(3000):
        out.clear()
        peers.tick(now)
        assert all(isinstance(action, Send) for action in out)
        if out:
            peers.by_address[address].heard_at, beats = now, beats + 1
    assert 0 < beats < 30
    for now in range(3000, 3700):
        peers.tick(now)
    assert isinstance(out[-1], Disconnect)
