"""Requests that wait in numbers, or in an engine's queue. tests/sim/ checks how long they may."""

from unittest import mock

import pytest
from msgspec import structs

from pdtransfer import Cancelled, DeadlineExceeded
from pdtransfer.core.limits import Limits
from pdtransfer.core.receive.admission import Admission
from pdtransfer.core.waiting import Reprieve
from tests.core.conftest import loads_right, send
from tests.kit import CHUNK, WAIT_S, Cache, is_clean, prompt, spec_for, until


def test_admission_looks_at_each_request_a_few_times_however_many_wait(lab):
    count = 200
    sender = lab.sender(cache=Cache(4 * count))
    receiver = lab.receiver(cache=Cache(4 * count))
    prompts = {f"r{number}": prompt(number, 2 * CHUNK) for number in range(count)}
    for name, tokens in prompts.items():
        send(sender, spec_for(name, receiver, flow="streamed"), tokens)
    until(lambda: receiver.stats().active_requests == count)
    with mock.patch.object(
        Admission, "_claim", autospec=True, side_effect=Admission._claim
    ) as looks:
        # The lock makes all loads come at once.
        with receiver.loop.machine_lock():
            loads = [receiver.load(x, receiver.cache.take(x), name) for name, x in prompts.items()]
        assert [load.result(WAIT_S) for load in loads] == [2 * CHUNK] * count
    assert looks.call_count < 10 * count


@pytest.mark.parametrize("is_old", [False, True], ids=["new receiver", "old receiver"])
def test_a_preempted_request_is_reported_once(lab, is_old):
    sender, receiver = lab.sender(), lab.receiver()
    sessions = receiver.machine.sessions
    sessions.welcome = structs.replace(sessions.welcome, takes_attempts=not is_old)
    tokens = prompt(0, 3 * CHUNK)
    spec = spec_for("r", receiver, flow="streamed", total_tokens=len(tokens), report_failures=True)
    ids = sender.cache.fill(tokens)
    _, begun = receiver.claim("r")
    transfer = sender.open(spec)
    transfer.extend(tokens[:CHUNK], ids)
    assert begun.result(WAIT_S).attempt == 0
    load = receiver.load(tokens, receiver.cache.take(tokens), "r")
    until(lambda: receiver.stats().received_bytes)
    transfer.preempt()
    assert isinstance(load.exception(WAIT_S), Cancelled)

    _, begun = receiver.claim("r")
    again = sender.open(spec).extend(tokens, ids)
    if is_old:
        assert isinstance(again.exception(WAIT_S), Cancelled)
    else:
        assert begun.result(WAIT_S).attempt == 1 and loads_right(receiver, tokens, req_id="r")
    assert lab.proxy.next()["type"] == ("ProxyFailure" if is_old else "ProxyNotif")
    until(lambda: is_clean(sender, receiver))
    assert lab.proxy.is_silent()


def test_an_engine_that_advances_renews_no_wait_past_the_hard_limit(lab, monkeypatch):
    monkeypatch.setattr(Limits, "longest_wait_s", 0.2)
    sender, receiver = lab.sender(), lab.receiver()
    receiver.claim("r")
    sent = send(sender, spec_for("r", receiver, flow="streamed"), prompt(0, CHUNK))
    until(lambda: receiver.note_step(True, computes=True) or sent.done())
    assert isinstance(sent.exception(), DeadlineExceeded)


def test_of_waits_that_run_out_together_the_youngest_ends_first():
    reprieve = Reprieve(2)
    assert reprieve.choose([1, 3, 2], float, now=10) == [3]
    assert reprieve.choose([1, 2], float, now=11) == []
    assert reprieve.choose([1, 2], float, now=12) == [1, 2]
    assert reprieve.choose([4, 5], float, now=60) == [5]
