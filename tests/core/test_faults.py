"""Failed, late and damaged writes, retries, and closing."""

import gc
import os

import pytest
from prometheus_client import REGISTRY

from pdtransfer import (
    Cancelled,
    ChecksumError,
    Closed,
    DeadlineExceeded,
    PeerLost,
    PromptMismatch,
    Ranks,
    TransferFailed,
    TransferSpec,
)
from pdtransfer.core import messages as wire
from tests.core.conftest import HeldWrites, fail_writes, loads_right, send
from tests.kit import (
    CHUNK,
    CHUNK_BYTES,
    HOST,
    WAIT_S,
    Cache,
    ask,
    free_port,
    is_clean,
    prompt,
    spec_for,
    until,
)


@pytest.mark.parametrize("opted_in", [False, True])
def test_a_failed_write_reaches_both_sides_and_the_proxy(lab, opted_in, caplog):
    sender, receiver = lab.sender(1, pd_notify_failures=opted_in), lab.receiver()
    fail_writes(sender, lambda number: number == 2)
    tokens = prompt(1, 3 * CHUNK)
    loaded = receiver.load(tokens, receiver.cache.take(tokens), req_id="r")
    sent = send(sender, spec_for("r", receiver), tokens)
    assert isinstance(sent.exception(WAIT_S), TransferFailed)
    assert isinstance(loaded.exception(WAIT_S), TransferFailed)
    report = lab.proxy.next()
    if opted_in:
        assert (report["type"], report["code"], report["retryable"]) == (
            "ProxyFailure",
            "transfer",
            True,
        )
    else:
        assert report == {"type": "ProxyNotif", "req_id": "r"}
    assert receiver.lookup(tokens) == CHUNK
    assert "request 'r' failed (transfer)" in caplog.text
    until(lambda: is_clean(sender, receiver))
    send(sender, spec_for("r", receiver), tokens).result(WAIT_S)
    assert lab.proxy.next()["type"] == "ProxyNotif"
    assert loads_right(receiver, tokens, req_id="r")


def test_later_steps_of_a_failed_request_fail_and_the_proxy_hears_once(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 2 * CHUNK)
    fail_writes(sender, lambda number: number == 1)
    spec, ids = spec_for("r", receiver), sender.cache.fill(tokens)
    assert sender.send(spec, tokens[:CHUNK], ids, False).exception(WAIT_S)
    assert isinstance(sender.send(spec, tokens, ids).exception(WAIT_S), TransferFailed)
    send(sender, spec_for("next", receiver), tokens).result(WAIT_S)
    assert [lab.proxy.next()["req_id"] for _ in range(2)] == ["r", "next"]


def test_a_late_write_cannot_reach_the_next_request(lab):
    late, other, receiver = lab.sender(), lab.sender(), lab.receiver(4)
    writes = HeldWrites(late)
    aborted = send(late, spec_for("a", receiver), prompt(1, 2 * CHUNK))
    assert writes.posted.wait(WAIT_S)
    late.cancel("a")
    until(lambda: receiver.stats().quarantined_pages == 2)
    assert late.stats().quarantined_pages == 2
    tokens = prompt(2, 2 * CHUNK)
    for name in "bc":
        send(other, spec_for(name, receiver), prompt(name, 2 * CHUNK)).result(WAIT_S)
        receiver.release(name)
    send(other, spec_for("d", receiver), tokens).result(WAIT_S)
    writes.let_go()
    until(lambda: not receiver.stats().quarantined_pages)
    assert loads_right(receiver, tokens)
    assert isinstance(aborted.exception(WAIT_S), Cancelled)
    assert is_clean(late, receiver)


def test_a_write_that_outlasts_the_quarantine_is_counted_and_caught_by_the_checksum(lab):
    late, other, receiver = lab.sender(), lab.sender(), lab.receiver(1, pd_quarantine_sec=0.1)
    writes, tokens = HeldWrites(late), prompt(2, CHUNK)
    send(late, spec_for("a", receiver), prompt(1, CHUNK))
    assert writes.posted.wait(WAIT_S)
    receiver.release("a")
    send(other, spec_for("b", receiver), tokens).result(WAIT_S)
    assert receiver.stats().expired_quarantine_pages == 1
    writes.let_go()
    until(lambda: is_clean(late))
    with pytest.raises(ChecksumError):
        loads_right(receiver, tokens)
    assert receiver.lookup(tokens) == 0
    assert is_clean(receiver)


def test_a_key_is_no_hit_and_is_not_skipped_until_its_bytes_have_landed(lab):
    slow, other, receiver, tokens = lab.sender(), lab.sender(), lab.receiver(), prompt(1, CHUNK)
    writes = HeldWrites(slow)
    sent = send(slow, spec_for("a", receiver), tokens)
    assert writes.posted.wait(WAIT_S)
    assert receiver.lookup(tokens) == 0
    assert lab.proxy.is_silent()
    send(other, spec_for("b", receiver), tokens).result(WAIT_S)
    assert (lab.proxy.next()["req_id"], other.stats().sent_bytes) == ("b", CHUNK_BYTES)
    assert loads_right(receiver, tokens)
    writes.let_go()
    sent.result(WAIT_S)
    assert loads_right(receiver, tokens)
    assert is_clean(receiver)


def test_whole_chunks_in_each_others_pages_fail_the_checksum(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(2), prompt(1, 2 * CHUNK)
    send(sender, spec_for("r", receiver), tokens).result(WAIT_S)
    pool = receiver.pool.tensor
    pool.copy_(pool.flip(0))
    with pytest.raises(ChecksumError) as caught:
        loads_right(receiver, tokens)
    assert caught.value.retryable
    send(sender, spec_for("r", receiver), tokens).result(WAIT_S)
    assert loads_right(receiver, tokens)


@pytest.mark.parametrize("flow", ["staged", "streamed"])
def test_a_load_with_another_prompt_gets_nothing(lab, flow):
    sender, receiver = lab.sender(), lab.receiver()
    ours, theirs = prompt(1, 20), prompt(2, 20)
    ids = receiver.cache.take(ours)
    loaded = receiver.load(ours, ids, req_id="r")
    sent = send(sender, spec_for("r", receiver, flow=flow), theirs)
    assert isinstance(loaded.exception(WAIT_S), PromptMismatch)
    assert receiver.cache.untouched(ids)
    assert isinstance(sent.exception(WAIT_S), PromptMismatch if flow == "streamed" else type(None))


def test_req_ids_may_repeat_and_a_retry_adds_no_hold(lab):
    one, two, receiver = lab.sender(), lab.sender(), lab.receiver()
    first, second = prompt(1, 40), prompt(2, 40)
    for sender, tokens in ((one, first), (two, second), (two, first)):
        send(sender, spec_for("1", receiver), tokens).result(WAIT_S)
    assert loads_right(receiver, first, req_id="1")
    assert loads_right(receiver, second, req_id="1")
    assert is_clean(receiver)


@pytest.mark.parametrize("when", ["before", "between", "after"])
def test_the_proxy_can_cancel_at_any_moment(lab, when):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, 2 * CHUNK)

    def cancel_if(moment):
        if when == moment:
            reply = ask(receiver.alloc_port, {"type": "CancelRequest", "req_id": "r"})
            assert reply["found"] == (moment != "before")

    cancel_if("before")
    loaded = receiver.load(tokens, receiver.cache.take(tokens), req_id="r")
    if when == "before":
        loaded.exception(WAIT_S)
    cancel_if("between")
    spec, ids = spec_for("r", receiver, flow="streamed"), sender.cache.fill(tokens)
    sent = sender.send(spec, tokens[:CHUNK], ids, False)
    if when == "after":
        sent.result(WAIT_S)
    cancel_if("after")
    assert isinstance(loaded.exception(WAIT_S), Cancelled)
    assert isinstance(sender.send(spec, tokens, ids).exception(WAIT_S), Cancelled)
    until(lambda: is_clean(sender, receiver))


def test_a_sender_may_start_first(lab):
    sender, tokens, ports = lab.sender(), prompt(1, 40), (free_port(), free_port())
    sent = send(sender, TransferSpec("r", HOST, *ports), tokens)
    until(lambda: sender.stats().active_requests)
    receiver = lab.receiver(pd_peer_init_port=ports[0], pd_peer_alloc_port=ports[1])
    sent.result(WAIT_S)
    assert loads_right(receiver, tokens)


def test_every_wait_for_a_missing_party_ends(lab):
    quick = {"pd_allocation_timeout_sec": 0.3, "pd_lease_sec": 0.4, "pd_progress_timeout_sec": 0.5}
    sender, receiver, tokens = lab.sender(**quick), lab.receiver(**quick), prompt(1, 40)
    ids, nobody = receiver.cache.take(tokens), free_port()
    waits = [
        (send(sender, TransferSpec("a", HOST, nobody, nobody), tokens), PeerLost),
        (receiver.load(tokens, ids, req_id="b"), DeadlineExceeded),
        (receiver.load(tokens, ids, "c", sources=[(HOST, nobody)]), (PeerLost, DeadlineExceeded)),
        (
            send(sender, spec_for("d", receiver, flow="streamed"), tokens),
            (DeadlineExceeded, PeerLost),
        ),
    ]
    send(sender, spec_for("e", receiver), tokens, is_last_prefill=False)
    assert all(isinstance(future.exception(WAIT_S), kind) for future, kind in waits)
    assert sorted(lab.proxy.next()["req_id"] for _ in range(3)) == ["a", "d", "e"]
    until(lambda: is_clean(sender, receiver))


def test_a_dead_rank_is_named(lab):
    receiver = lab.receiver(pd_progress_timeout_sec=0.5)
    sender = lab.sender(cache=Cache(head_ids=range(2)), ranks=Ranks(0, 2))
    send(sender, spec_for("r", receiver, report_failures=True), prompt(1, 40))
    report = lab.proxy.next()
    assert (report["type"], report["code"]) == ("ProxyFailure", "timeout")
    assert "rank [1]" in report["message"]
    until(lambda: is_clean(sender, receiver))


def test_a_long_shuffled_prompt_takes_few_descriptors_and_send_does_not_wait(lab):
    sender, receiver = lab.sender(2048, Cache(4096)), lab.receiver(2048, Cache(4096))
    writes, tokens = HeldWrites(sender), prompt(1, 32_768)
    sent = send(sender, spec_for("r", receiver), tokens)
    sent.blocks_free.result(WAIT_S)
    assert not sent.done()
    writes.let_go()
    sent.result(WAIT_S)
    assert len(writes.ranges) <= 4
    assert loads_right(receiver, tokens)


def test_nothing_grows_over_many_transfers(lab, monkeypatch):
    monkeypatch.setenv("NIXL_LOG_LEVEL", "FATAL")
    sender, receiver = lab.sender(128, pd_skip_proxy_notification=True), lab.receiver(128)
    fail_writes(sender, lambda number: number % 100 == 0)

    def run(numbers):
        failed = 0
        for first in numbers[::50]:
            names = {f"r{n}": [n] for n in range(first, first + 50)}
            sent = [sender.send(spec_for(name, receiver), names[name], [0]) for name in names]
            failed += sum(future.exception(WAIT_S) is not None for future in sent)
            for name in names:
                receiver.release(name)
        until(lambda: not any(s.legs for s in receiver.machine.sessions.by_boot.values()))
        gc.collect()
        with open("/proc/self/statm") as statm:
            resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return failed, len(os.listdir("/proc/self/fd")), resident

    _, descriptors, resident = run(range(5000))
    failed, descriptors_after, resident_after = run(range(5000, 20_000))
    assert 0 < failed < 7500
    assert sender.mover.link.open_handles == 0
    assert descriptors_after <= descriptors + 4
    assert resident_after < resident + (32 << 20)
    until(lambda: is_clean(sender, receiver))


def test_close_ends_every_future_from_any_state(lab):
    quick = {"pd_shutdown_timeout_sec": 0.5}
    sender, receiver, tokens = lab.sender(**quick), lab.receiver(2, **quick), prompt(1, 2 * CHUNK)
    writes = HeldWrites(sender)
    sent = [
        send(sender, spec_for("writing", receiver), tokens),
        send(sender, spec_for("queued", receiver), prompt(2, CHUNK)),
        send(sender, TransferSpec("no peer", HOST, free_port(), free_port()), tokens),
        send(sender, TransferSpec("held", flow="held"), tokens),
    ]
    loaded = receiver.load(tokens, receiver.cache.take(tokens), req_id="never")
    assert writes.posted.wait(WAIT_S)
    sender.close()
    receiver.close()
    assert all(isinstance(future.exception(0), Closed) for future in (*sent, loaded))
    assert all(future.blocks_free.done() for future in sent)
    with pytest.raises(Closed):
        send(sender, spec_for("late", receiver), tokens)
    with pytest.raises(Closed):
        receiver.lookup(tokens)


def test_metrics(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(2), prompt(1, 2 * CHUNK)
    for name in "ab":
        send(sender, spec_for(name, receiver), tokens).result(WAIT_S)
    send(sender, spec_for("c", receiver), prompt(2, 3 * CHUNK)).exception(WAIT_S)

    def value(name, role, **labels):
        labels |= {"role": role, "rank": "0", "endpoint": "0"}
        return REGISTRY.get_sample_value(f"pdtransfer_{name}", labels)

    assert value("sent_bytes_total", "sender") == 2 * CHUNK_BYTES
    assert value("skipped_chunks_total", "sender") == 2
    assert value("stage_seconds_count", "sender", stage="send") == 2
    assert value("failures_total", "receiver", cause="too_large") == 1
    assert value("pages", "receiver", state="held") == 2
    receiver.release("a")
    receiver.release("b")
    assert value("unread_chunks_total", "receiver") == 2
    receiver.close()
    assert value("pages", "receiver", state="held") is None


def test_errors_keep_their_type_across_the_wire():
    for error in (ChecksumError("x"), Cancelled("y")):
        rebuilt = wire.Fault.of(error).error()
        assert (type(rebuilt), str(rebuilt)) == (type(error), str(error))
