"""A first token goes from one courier to another, through a receiver's mailbox."""

import contextlib
import math
import os
import stat
import threading
from pathlib import Path

import msgspec
import pytest

from pdtransfer import Cancelled, TransferSpec
from pdtransfer.core import messages as wire
from pdtransfer.core.seals import Sealer
from pdtransfer.engine.scheduler.courier import Courier
from pdtransfer.errors import Closed, TokenRefused
from tests.core.conftest import loads_right, send
from tests.kit import CHUNK, HOST, WAIT_S, Hybrid, ask, config, is_clean, prompt, spec_for, until

SECRET = "one secret that is long enough"
TOKEN = wire.FirstToken(token=7, logprob_tokens=[7, 3], logprobs=[-0.1, -math.inf], rank=1)
OTHER = wire.FirstToken(token=8)
TCP_LISTEN = "0A"


@pytest.fixture
def courier():
    with contextlib.ExitStack() as stack:
        yield lambda **keys: stack.enter_context(contextlib.closing(Courier(config(**keys))))


def collection(collector, receiver, req_id="r"):
    return collector.collect((HOST, receiver.init_port, receiver.alloc_port), req_id)


def collect(collector, receiver, req_id="r"):
    return collection(collector, receiver, req_id).token


def posts_under_way(poster):
    """Count them, once the courier's thread has seen every call so far."""
    with poster._loop.machine_lock():
        return len(poster._machine.posts)


def mail_at(receiver):
    return len(receiver.machine.mailbox)


def listening_sockets():
    """Return the inodes of the TCP sockets at which this process listens."""
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    ours = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.stat(path)).st_mode):
                ours.add(status.st_ino)
    return ours & {int(row[9]) for row in rows if row[3] == TCP_LISTEN}


@pytest.mark.parametrize("secret", [None, SECRET])
def test_a_token_arrives_whichever_side_is_first(lab, courier, secret):
    receiver = lab.receiver(pd_secret=secret)
    poster, collector = courier(pd_secret=secret), courier(pd_secret=secret)
    sealer = Sealer(secret)
    token = sealer.seal(TOKEN, "early", b"digest")

    early = collect(collector, receiver, "early")
    until(lambda: mail_at(receiver))
    assert not early.done()
    poster.post(spec_for("early", receiver), token)
    assert early.result(WAIT_S) == token
    assert sealer.is_sealed(early.result(), "early", b"digest")

    poster.post(spec_for("late", receiver), OTHER)
    until(lambda: not posts_under_way(poster))
    assert collect(collector, receiver, "late").result(WAIT_S) == OTHER


def test_a_scheduler_in_the_receivers_process_needs_no_message(lab, courier):
    receiver, poster = lab.receiver(), courier()
    early, stopped, closed = map(receiver.wait_for_token, ["early", "stopped", "closed"])
    receiver.stop_waiting_for_token("stopped")
    for req_id in ("early", "late"):
        poster.post(spec_for(req_id, receiver), TOKEN)
    until(lambda: not posts_under_way(poster))
    assert early.result(WAIT_S) == receiver.wait_for_token("late").result(WAIT_S) == TOKEN
    assert isinstance(stopped.exception(WAIT_S), Cancelled)
    receiver.close()
    assert isinstance(closed.exception(WAIT_S), Closed)


def test_a_token_leaves_on_the_thread_that_posts_it(lab, courier):
    receiver, poster = lab.receiver(), courier()
    hub, threads = poster._loop.hub, []
    send = hub.send
    hub.send = lambda *arguments: (threads.append(threading.current_thread()), send(*arguments))
    poster.post(spec_for("r", receiver), TOKEN)
    assert threads[0] is threading.current_thread()
    until(lambda: not posts_under_way(poster))
    poster.close()
    poster.post(spec_for("r", receiver), TOKEN)
    assert not poster._machine.posts


def test_a_second_post_does_not_replace_the_first(lab, courier):
    receiver, both = lab.receiver(), courier()
    for token in (TOKEN, OTHER):
        both.post(spec_for("r", receiver), token)
        until(lambda: not posts_under_way(both))
    assert collect(both, receiver).result(WAIT_S) == TOKEN


def test_a_collection_ends_when_it_is_stopped_or_its_courier_closes(lab, courier):
    receiver, collector = lab.receiver(), courier()
    stopped, closed = collection(collector, receiver), collect(collector, receiver, "other")
    stopped.stop()
    assert isinstance(stopped.token.exception(WAIT_S), Cancelled)
    assert not closed.done()
    collector.close()
    assert isinstance(closed.exception(WAIT_S), Closed)


@pytest.mark.parametrize("theirs", [None, "another secret, just as long"])
def test_a_courier_without_the_secret_gets_nothing_in_or_out(lab, courier, theirs):
    receiver, ours = lab.receiver(pd_secret=SECRET), courier(pd_secret=SECRET)
    ours.post(spec_for("out", receiver), TOKEN)
    until(lambda: mail_at(receiver))

    stranger = courier(pd_secret=theirs, pd_lease_sec=0.4)
    wanted = collection(stranger, receiver, "out")
    stranger.post(spec_for("in", receiver), OTHER)
    until(lambda: not posts_under_way(stranger), "the end of the stranger's tries")
    wanted.stop()
    assert wanted.token.exception(WAIT_S) and mail_at(receiver) == 1

    ours.post(spec_for("in", receiver), TOKEN)
    assert collect(ours, receiver, "in").result(WAIT_S) == TOKEN


def test_a_post_goes_only_to_a_listed_receiver(lab, courier):
    listed, other = lab.receiver(), lab.receiver()
    ports = listed.init_port, listed.alloc_port
    poster = courier(pd_allowed_receivers=[f"{HOST}:{port}" for port in ports])
    poster.post(spec_for("r", other), OTHER)
    assert not posts_under_way(poster)
    poster.post(spec_for("r", listed), TOKEN)
    assert collect(courier(), listed).result(WAIT_S) == TOKEN
    assert not mail_at(other)


@pytest.mark.parametrize(
    ("settings", "is_posted"),
    [
        ({}, False),
        ({"pd_secret": SECRET}, True),
        ({"pd_trusted_network": True}, True),
        ({"pd_allowed_receivers": ["decoder.invalid"]}, True),
    ],
)
def test_a_post_leaves_loopback_only_if_a_setting_allows_it(
    courier, monkeypatch, settings, is_posted
):
    """The machine's `post` is replaced, so no host is dialled."""
    poster, hosts = courier(**settings), []
    monkeypatch.setattr(poster._machine, "post", lambda place, *_: hosts.append(place.host))
    poster.post(TransferSpec("r", "decoder.invalid", 1, 2), TOKEN)
    with poster._loop.machine_lock():
        assert hosts == ["decoder.invalid"] * is_posted


def test_couriers_open_no_port(lab, courier):
    receiver = lab.receiver()
    before = listening_sockets()
    poster, collector = courier(), courier()
    poster.post(spec_for("r", receiver), TOKEN)
    assert collect(collector, receiver).result(WAIT_S) == TOKEN
    assert len(before) >= 2 and listening_sockets() <= before


def test_the_mailbox_keeps_only_the_newest_tokens_and_collectors(lab, courier):
    receiver, both = lab.receiver(pd_max_waiting_requests=4), courier()
    for number in range(20):
        collect(both, receiver, f"awaited {number}")
        both.post(spec_for(f"posted {number}", receiver), wire.FirstToken(token=number))
    assert collect(both, receiver, "posted 19").result(WAIT_S).token == 19
    assert mail_at(receiver) <= 4 + 4


def test_the_mailbox_empties_by_itself(lab, courier):
    receiver, both = lab.receiver(pd_lease_sec=0.4), courier(pd_lease_sec=0.4)
    collect(both, receiver, "never posted")
    awaited = collect(both, receiver)
    both.post(spec_for("r", receiver), TOKEN)
    assert awaited.result(WAIT_S) == TOKEN
    both.close()
    until(lambda: not mail_at(receiver))


def test_a_malformed_token_or_id_is_refused(lab):
    receiver = lab.receiver()
    post = {"type": "PostRequest", "req_id": "r", "token": {"token": 7}}
    malformed = [
        {**post, "token": 7},
        {**post, "token": {"token": -1}},
        {**post, "token": {"token": 7, "logprobs": [0.0] * (wire.MAX_LOGPROBS + 2)}},
        {**post, "token": {"token": 7, "logprob_tokens": [0] * (wire.MAX_LOGPROBS + 2)}},
        {**post, "token": {"token": 7, "seal": bytes(33)}},
        {**post, "req_id": "r" * (wire.MAX_ID_CHARS + 1)},
        {"type": "CollectRequest", "req_id": "r" * (wire.MAX_ID_CHARS + 1)},
        {"type": "CollectRequest"},
        {**post, "type": "CollectResponse"},
    ]
    for message in malformed:
        assert ask(receiver.alloc_port, message)["error"]["code"] == "protocol", message
    assert ask(lab.sender().listen()[1], post)["error"]["code"] == "protocol"
    assert not mail_at(receiver)

    assert ask(receiver.alloc_port, {**post, "a_newer_field": 1})["type"] == "PostResponse"
    reply = ask(receiver.alloc_port, {"type": "CollectRequest", "req_id": "r"})
    assert reply == {**post, "type": "CollectResponse"}


# ---- a held request whose last token is sent only for a hand-over


def hold(sender, tokens):
    spec = TransferSpec("r", flow="held", total_tokens=len(tokens), hands_over=True)
    sent = send(sender, spec, tokens)
    until(lambda: sender.stats().active_requests)
    return sent


@pytest.mark.parametrize("length", [2, 2 * CHUNK, 2 * CHUNK + 1, 2 * CHUNK + 2])
def test_a_pull_of_an_earlier_release_gets_all_tokens_but_the_last(lab, length):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, length)
    sent = hold(sender, tokens)
    address = msgspec.to_builtins(wire.Address(HOST, receiver.init_port, receiver.alloc_port))
    pull = {"type": "PullRequest", "req_id": "r", "load": 1, "rank": 0, "world": 1}
    reply = ask(sender.listen()[1], {**pull, "address": address})
    assert reply["type"] == "PullResponse" and not reply.get("error")
    assert loads_right(receiver, tokens[:-1], req_id="r")
    sent.result(WAIT_S)
    assert receiver.lookup(tokens) == length - 1


def test_a_pull_for_all_tokens_gets_the_last_one_too(lab):
    sender, receiver, tokens = lab.sender(), lab.receiver(), prompt(1, CHUNK + 1)
    sent = hold(sender, tokens)
    assert loads_right(receiver, tokens, req_id="r", sources=[sender.listen()])
    sent.result(WAIT_S)


def test_a_state_cannot_be_pulled_without_its_last_token(lab):
    sender, receiver = lab.sender(cache=Hybrid()), lab.receiver(cache=Hybrid())
    tokens = prompt(1, CHUNK + 1)
    sent = hold(sender, tokens)
    ids = receiver.cache.take(tokens[:-1])
    loaded = receiver.load(tokens[:-1], ids, "r", sources=[sender.listen()])
    assert isinstance(sent.exception(WAIT_S), TokenRefused)
    with pytest.raises(Cancelled, match="a recurrent state cannot be taken back"):
        loaded.result(WAIT_S)
    until(lambda: is_clean(sender, receiver))
