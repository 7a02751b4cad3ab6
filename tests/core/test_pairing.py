"""Fingerprints decide who pairs, and a reset leaves nothing of the KV before it."""

import pytest

from pdtransfer import Cancelled, IncompatiblePeer, KeyExtras, TransferSpec, UsageError
from tests.core.conftest import HeldWrites, loads_right, send
from tests.kit import CHUNK, WAIT_S, is_clean, prompt, spec_for, until

TOKENS = prompt(0, 3 * CHUNK + 5)
OLD, NEW = {"weights": "old", "dtype": "bfloat16"}, {"weights": "new", "dtype": "bfloat16"}


def pairs(sender, receiver, req_id="r", tokens=TOKENS):
    error = send(sender, spec_for(req_id, receiver), tokens).exception(WAIT_S)
    assert error is None or isinstance(error, IncompatiblePeer)
    return error is None and loads_right(receiver, tokens)


@pytest.mark.parametrize(
    ("ours", "theirs", "same_name", "expected"),
    [
        (OLD, OLD, False, True),
        (OLD, NEW, True, False),
        (OLD, OLD | {"rope": "yarn"}, True, False),
        (OLD | {"rope": "yarn"}, OLD, True, False),
        (OLD | {"draft.weights": "a"}, OLD, False, True),
        (OLD | {"draft.weights": "a"}, OLD | {"draft.weights": "b"}, True, False),
        (OLD, None, True, False),
        (None, OLD, True, False),
        ({"draft.weights": "a"}, None, True, False),
        (None, None, True, True),
        (None, None, False, False),
    ],
)
def test_fingerprints_decide_unless_neither_side_has_one(lab, ours, theirs, same_name, expected):
    sender = lab.sender(model="a", fingerprint=ours)
    receiver = lab.receiver(model="a" if same_name else "b", fingerprint=theirs)
    assert pairs(sender, receiver) == expected


def test_a_refusal_names_the_facts_that_differ(lab):
    sender, receiver = lab.sender(fingerprint=OLD), lab.receiver(fingerprint=NEW | {"rope": "x"})
    message = str(send(sender, spec_for("r", receiver), TOKENS).exception(WAIT_S))
    assert "weights is old at the sender and new at the receiver" in message
    assert "rope is unset at the sender and x at" in message and "dtype" not in message


@pytest.mark.parametrize("first", ["load", "send"])
def test_a_load_does_not_wait_for_a_sender_that_was_refused(lab, first):
    sender = lab.sender(fingerprint=OLD)
    receiver = lab.receiver(fingerprint=NEW, pd_progress_timeout_sec=100 * WAIT_S)

    def load():
        return receiver.load(TOKENS, receiver.cache.fill(TOKENS), "r")

    loading = load() if first == "load" else None
    sent = send(sender, spec_for("r", receiver, flow="streamed"), TOKENS)
    assert isinstance(sent.exception(WAIT_S), IncompatiblePeer)
    assert isinstance((loading or load()).exception(WAIT_S), Cancelled)
    until(lambda: is_clean(sender, receiver))


@pytest.mark.parametrize("flow", ["staged", "streamed", "held"])
def test_one_sender_keys_chunked_prefills_under_each_receivers_name(lab, flow):
    sender = lab.sender(model="a", fingerprint=OLD)
    receivers = [lab.receiver(model=name, fingerprint=OLD) for name in "bac"]
    ids, sent = sender.cache.fill(TOKENS), []
    for end in (CHUNK + 3, len(TOKENS)):
        for number, receiver in enumerate(receivers):
            options = {"flow": flow, "total_tokens": len(TOKENS)}
            spec = TransferSpec(f"{number}", **options) if flow == "held" else None
            spec = spec or spec_for(f"{number}", receiver, **options)
            sent.append(sender.send(spec, TOKENS[:end], ids, end == len(TOKENS)))
    sources = [sender.listen()] if flow == "held" else []
    for number, receiver in enumerate(receivers):
        assert loads_right(receiver, TOKENS, req_id=f"{number}", sources=sources)
    assert not any(future.exception(WAIT_S) for future in sent)


@pytest.mark.parametrize("facts", [OLD, None])
def test_an_adapters_digest_takes_the_place_of_its_name(lab, facts):
    sender, receiver = lab.sender(fingerprint=facts), lab.receiver(fingerprint=facts)
    extras = KeyExtras("here", lora_digest="1")
    send(sender, spec_for("r", receiver), TOKENS, extras=extras).result(WAIT_S)
    assert receiver.lookup(TOKENS, extras=KeyExtras("there", lora_digest="1")) == len(TOKENS)
    for other in (KeyExtras("here", lora_digest="2"), KeyExtras("here"), KeyExtras("1"), None):
        assert receiver.lookup(TOKENS, extras=other) == 0


@pytest.mark.parametrize("state", ["idle", "held", "filling"])
def test_a_reset_forgets_chunks_in_every_state(lab, state):
    sender, receiver = lab.sender(), lab.receiver()
    writes = HeldWrites(sender)
    old = send(sender, spec_for("old", receiver), TOKENS)
    assert writes.posted.wait(WAIT_S)
    if state != "filling":
        writes.let_go()
        old.result(WAIT_S)
    if state == "idle":
        receiver.release("old")
    receiver.reset()
    writes.let_go()
    assert isinstance(old.exception(WAIT_S), Cancelled) == (state == "filling")
    assert receiver.lookup(TOKENS) == 0
    assert pairs(sender, receiver) and sender.stats().skipped_chunks == 0
    until(lambda: is_clean(sender, receiver))


def test_a_senders_reset_drops_what_it_holds(lab):
    sender, receiver = lab.sender(), lab.receiver()
    held = send(sender, TransferSpec("r", flow="held"), TOKENS)
    sender.reset()
    assert isinstance(held.exception(WAIT_S), Cancelled)
    with pytest.raises(Cancelled):
        loads_right(receiver, TOKENS, req_id="r", sources=[sender.listen()])


@pytest.mark.parametrize("order", [1, -1], ids=["sender first", "receiver first"])
def test_a_new_fingerprint_parts_a_pair_until_the_other_has_it_too(lab, order):
    ends = lab.sender(fingerprint=OLD), lab.receiver(fingerprint=OLD)
    assert pairs(*ends, "before")
    first, second = ends[::order]
    first.reset(NEW)
    assert not pairs(*ends, "between")
    second.reset(NEW)
    assert pairs(*ends, "after")


def test_without_reuse_a_chunk_is_gone_once_it_is_read(lab):
    sender, receiver = lab.sender(), lab.receiver(reuse=False)
    assert pairs(sender, receiver) and receiver.lookup(TOKENS) == 0


@pytest.mark.parametrize(
    "facts",
    ["abc", {"a": 1}, {"a": "x" * 257}, {"a": "\ud800"}, dict.fromkeys(map(str, range(1025)), "")],
)
def test_a_bad_fingerprint_is_refused(lab, facts):
    with pytest.raises(UsageError, match="fingerprint"):
        lab.sender(fingerprint=facts)


def test_a_reset_cannot_add_a_fingerprint(lab):
    with pytest.raises(UsageError, match="from the start"):
        lab.receiver().reset(NEW)
