"""Full pools, holds and leases. A name such as h1 is that of a fault that users reported."""

import pytest

from pdtransfer import (
    Cancelled,
    ConfigError,
    DeadlineExceeded,
    PoolFull,
    TooLarge,
    TransferSpec,
)
from tests.core.conftest import HeldWrites, loads_right, send
from tests.kit import CHUNK, WAIT_S, is_clean, prompt, spec_for, until


def test_with_a_consumer_all_finish(lab):
    sender, receiver = lab.sender(), lab.receiver(8)
    prompts = {f"r{n}": prompt(n, 3 * CHUNK) for n in range(20)}
    sent = [send(sender, spec_for(name, receiver), tokens) for name, tokens in prompts.items()]
    assert not sent[-1].done()
    assert all(loads_right(receiver, prompts[lab.proxy.next()["req_id"]]) for _ in prompts)
    assert [future.result(WAIT_S) for future in sent] == [None] * 20
    assert is_clean(sender, receiver)


def test_with_no_consumer_the_excess_fail_and_others_are_still_served(lab):
    sender, receiver = lab.sender(), lab.receiver(8, pd_allocation_timeout_sec=0.3)
    sent = [send(sender, spec_for(f"r{n}", receiver), prompt(n, 3 * CHUNK)) for n in range(20)]
    errors = [future.exception(WAIT_S) for future in sent]
    assert errors[:2] == [None, None]
    assert all(isinstance(error, PoolFull) and error.retryable for error in errors[2:])
    assert "pd_buffer_size" in str(errors[2])
    send(lab.sender(), spec_for("other", receiver), prompt(99, CHUNK)).result(WAIT_S)
    assert receiver.stats().failures == {"full": 18}


@pytest.mark.parametrize("total", [4 * CHUNK, None])
def test_interleaved_chunked_prefills_both_finish(lab, total):
    sender, receiver = lab.sender(), lab.receiver(6)
    prompts = {name: prompt(name, 4 * CHUNK) for name in "ab"}
    blocks = {name: sender.cache.fill(tokens) for name, tokens in prompts.items()}
    sent = []
    for step in range(1, 5):
        for name, tokens in prompts.items():
            spec = spec_for(name, receiver, total_tokens=total)
            sent.append(sender.send(spec, tokens[: step * CHUNK], blocks[name], step == 4))
            if total is None and step < 4:
                sent[-1].result(WAIT_S)  # so that each holds half of the pool, and needs more
    assert all(loads_right(receiver, prompts[lab.proxy.next()["req_id"]]) for _ in prompts)
    assert [future.result(WAIT_S) for future in sent] == [None] * 8
    assert is_clean(sender, receiver)


def test_what_can_never_fit_is_refused_at_once(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(4), prompt(1, 5 * CHUNK)
    with pytest.raises(TooLarge, match=r"needs 5 pages .* has 4.*pd_buffer_size") as caught:
        send(sender, spec_for("big", receiver), tokens).result(WAIT_S)
    assert not caught.value.retryable
    assert receiver.lookup(tokens) == 0
    assert is_clean(sender, receiver)
    send(lab.sender(), spec_for("small", receiver), tokens[:CHUNK]).result(WAIT_S)


def test_a_request_larger_than_the_senders_pool_arrives_whole_before_the_notification(lab):
    sender, receiver, tokens = lab.sender(4), lab.receiver(), prompt(1, 6 * CHUNK)
    send(sender, spec_for("r", receiver), tokens)
    lab.proxy.next()
    assert loads_right(receiver, tokens)


def test_a_large_request_is_not_starved_by_small_ones(lab):
    sender, receiver = lab.sender(), lab.receiver(4)
    prompts = {"s0": prompt(0, CHUNK), "big": prompt(9, 4 * CHUNK)}
    prompts |= {f"s{n}": prompt(n, CHUNK) for n in (1, 2)}
    for name, tokens in prompts.items():
        send(sender, spec_for(name, receiver), tokens)
    until(lambda: receiver.stats().waiting_requests == 3)
    order = []
    for _ in prompts:
        order.append(lab.proxy.next()["req_id"])
        assert loads_right(receiver, prompts[order[-1]])
    assert order[:2] == ["s0", "big"]


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_waiting_requests_are_limited(lab, side):
    limit = {"pd_max_waiting_requests": 2}
    sender = lab.sender(**limit) if side == "sender" else lab.sender()
    receiver = lab.receiver(**limit) if side == "receiver" else lab.receiver()
    specs = [spec_for(f"r{n}", receiver, flow="streamed") for n in range(3)]
    sent = [send(sender, spec, prompt(1, 5)) for spec in specs]
    with pytest.raises(PoolFull, match="pd_max_waiting_requests"):
        sent[2].result(WAIT_S)
    assert loads_right(receiver, prompt(1, 5), req_id="r0")


def test_chunks_that_the_decoder_never_reads_come_back(lab):
    sender, receiver = lab.sender(), lab.receiver(10)
    ids = list(range(40))
    for number in range(1000):
        tokens = [number] * (10 * CHUNK)
        sender.send(spec_for(f"r{number}", receiver), tokens, ids).result(WAIT_S)
        assert receiver.load(tokens, ids, start=8 * CHUNK).result(WAIT_S) == len(tokens)
    assert is_clean(sender, receiver)


@pytest.mark.parametrize("who", ["sender", "receiver"])
@pytest.mark.parametrize("stage", ["queued", "reserved", "writing", "landed"])
def test_an_abort_at_any_stage_leaves_both_sides_clean(lab, stage, who):
    sender, receiver = lab.sender(pd_lease_sec=2), lab.receiver(4, pd_lease_sec=2)
    tokens = prompt(1, 3 * CHUNK)
    spec, ids = spec_for("r", receiver, total_tokens=len(tokens)), sender.cache.fill(tokens)
    writes = HeldWrites(sender) if stage == "writing" else None
    if stage == "queued":
        blocker = spec_for("blocker", receiver, total_tokens=4 * CHUNK)
        send(sender, blocker, prompt(2, CHUNK), is_last_prefill=False).result(WAIT_S)
    last = stage != "reserved"
    sent = sender.send(spec, tokens if last else tokens[:CHUNK], ids, last)
    if writes:
        assert writes.posted.wait(WAIT_S)
    elif stage == "queued":
        until(lambda: receiver.stats().waiting_requests)
    else:
        sent.result(WAIT_S)
    sender.cancel("r") if who == "sender" else receiver.release("r")
    if stage in ("queued", "writing"):
        assert isinstance(sent.exception(WAIT_S), Cancelled)
    sender.cancel("blocker")
    if writes:
        writes.let_go()
    sent.blocks_free.result(WAIT_S)
    until(lambda: is_clean(sender, receiver))
    send(sender, spec_for("next", receiver), prompt(3, 4 * CHUNK)).result(WAIT_S)
    assert loads_right(receiver, prompt(3, 4 * CHUNK))


def test_a_held_request_is_freed_by_the_decoder_or_by_its_lease(lab):
    sender, receiver = lab.sender(), lab.receiver()
    rejected = send(sender, TransferSpec("r", flow="held"), prompt(1, 9))
    until(lambda: sender.stats().active_requests)
    receiver.release("r", sources=[sender.listen()])
    assert isinstance(rejected.exception(WAIT_S), Cancelled)
    sender = lab.sender(pd_lease_sec=0.2)
    forgotten = send(sender, TransferSpec("r", flow="held"), prompt(1, 9))
    assert isinstance(forgotten.exception(WAIT_S), DeadlineExceeded)
    forgotten.blocks_free.result(WAIT_S)
    with pytest.raises(Cancelled, match="no longer holds"):
        loads_right(receiver, prompt(1, 9), req_id="r", sources=[sender.listen()])


@pytest.mark.parametrize("ending", ["read", "aborted"])
def test_a_shared_prefix_outlives_its_first_request(lab, ending):
    sender, receiver = lab.sender(), lab.receiver(6)
    first = prompt(1, 3 * CHUNK)
    second = first + prompt(2, CHUNK)
    send(sender, spec_for("a", receiver), first).result(WAIT_S)
    send(sender, spec_for("b", receiver), second).result(WAIT_S)
    assert loads_right(receiver, first) if ending == "read" else receiver.release("a") is None
    for number in range(3):  # these would take any page that came free
        send(sender, spec_for("c", receiver), prompt(10 + number, 2 * CHUNK)).result(WAIT_S)
        receiver.release("c")
    assert loads_right(receiver, second)
    assert is_clean(receiver)


def test_an_expired_request_is_a_miss_and_never_its_successor(lab):
    sender, receiver = lab.sender(), lab.receiver(2, pd_lease_sec=1)
    old, new = prompt(1, 2 * CHUNK), prompt(2, 2 * CHUNK)
    send(sender, spec_for("a", receiver), old).result(WAIT_S)
    send(sender, spec_for("b", receiver), new).result(WAIT_S)
    ids = receiver.cache.take(old)
    with pytest.raises(DeadlineExceeded, match="pd_lease_sec"):
        receiver.load(old, ids, req_id="a").result(WAIT_S)
    assert receiver.load(old, ids).result(WAIT_S) == 0
    assert receiver.cache.untouched(ids)
    assert receiver.stats().unread_chunks >= 2


def test_a_pool_rounds_down_to_whole_chunks(lab):
    assert lab.receiver(pd_buffer_size=100_000).stats().total_pages == 6
    with pytest.raises(ConfigError, match="pd_buffer_size"):
        lab.receiver(pd_buffer_size=100)
    with pytest.raises(ConfigError, match="pd_max_prefill_len"):
        lab.receiver(2, pd_max_prefill_len=2 * CHUNK + 1)
