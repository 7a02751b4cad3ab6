"""Short cuts past threads that are asleep."""

import threading

from pdtransfer.protocol import messages as wire
from pdtransfer.protocol.inbound import Problem
from pdtransfer.protocol.outbound import Send
from tests.core.conftest import loads_right, send
from tests.kit import CHUNK, HOST, WAIT_S, prompt, spec_for, until

MESSAGE = Send(HOST, 1, wire.ProxyNotif("r"))
OTHER = Problem("r", None)


def performed(driver):
    """Records each action with whether this thread performed it."""
    ours, seen = threading.current_thread(), []
    for kind in (Send, Problem):
        driver.performers[kind] = lambda x: seen.append((x, threading.current_thread() is ours))
    return seen


def test_a_caller_sends_for_an_idle_loop_but_does_nothing_else(lab):
    driver = lab.sender()._driver
    seen = performed(driver)

    def attempt():
        seen.clear()
        driver.call_and_send(lambda now: driver.out.extend([MESSAGE, OTHER, MESSAGE]))
        until(lambda: len(seen) == 3)
        assert seen[1:] == [(OTHER, False), (MESSAGE, False)]
        return seen[0] == (MESSAGE, True)

    until(attempt)  # the loop may be in a tick


def test_a_caller_neither_waits_for_a_busy_loop_nor_touches_its_sockets(lab):
    driver, busy, release = lab.sender()._driver, threading.Event(), threading.Event()
    seen = performed(driver)
    driver.call(lambda now: busy.set() or release.wait(WAIT_S))
    assert busy.wait(WAIT_S)
    driver.call_and_send(lambda now: driver.out.append(MESSAGE))
    assert not seen
    release.set()
    assert until(lambda: seen) == [(MESSAGE, False)]


def test_the_end_of_a_last_step_wakes_a_receiver_that_has_gone_quiet(lab, monkeypatch):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 2 * CHUNK)
    send(sender, spec_for("handshake", receiver), prompt(0, CHUNK)).result(WAIT_S)
    driver, knocks = sender._driver, []
    monkeypatch.setattr("pdtransfer.drive.sending.AWAKE_S", -1.0)
    driver.lane.mark, driver.lane.after = object, lambda mark: None  # as behind a running step
    driver.hub.knock = lambda *address: knocks.append(address)
    spec, ids = spec_for("r", receiver), sender.cache.fill(tokens)
    sender.send(spec, tokens[:CHUNK], ids, False).result(WAIT_S)
    assert not knocks
    sender.send(spec, tokens, ids).result(WAIT_S)
    assert knocks == [(receiver.host, receiver.alloc_port)] and loads_right(receiver, tokens)
