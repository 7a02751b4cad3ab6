"""Compression between real senders and receivers, and the choice of when to use it."""

import time

import pytest
import torch
from prometheus_client import REGISTRY

from pdtransfer import ChecksumError, PagedKV, ProtocolError, Ranks
from pdtransfer.core import messages
from pdtransfer.core.messages import CODEC, CommitRequest, Compression
from pdtransfer.core.send.compression import CompressionChoice
from pdtransfer.memory.kernels.host import HostBackend
from pdtransfer.runtime import loop
from tests.core.conftest import HeldWrites, loads_right, send
from tests.kit import CHUNK, HEADS, WAIT_S, Compressible, is_clean, prompt, spec_for, until

TOKENS = prompt(1, 3 * CHUNK + 20)
ROOMY = {"chunk_bytes": Compressible.CHUNK_BYTES}
AUTO = Compression(CODEC, below_bytes_per_s=1e9)


def pair(lab, sender="on", receiver="auto", **settings):
    return (
        lab.sender(cache=Compressible(), pd_compression=sender, **ROOMY, **settings),
        lab.receiver(cache=Compressible(), pd_compression=receiver, **ROOMY),
    )


def ratio(sender):
    return 1 + sender.stats().saved_bytes / sender.stats().sent_bytes


@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize("flow", ["staged", "streamed", "held"])
def test_each_flow_moves_fewer_bytes_and_loads_the_same(lab, flow, layerwise):
    sender, receiver = pair(lab, use_layerwise=layerwise)
    sent = send(sender, spec_for("r", receiver, flow=flow), TOKENS)
    if flow == "staged":
        sent.result(WAIT_S)
    sources = [sender.listen()] if flow == "held" else []
    assert loads_right(receiver, TOKENS, req_id="r", sources=sources)
    sent.result(WAIT_S)
    stats = sender.stats()
    assert stats.sent_bytes + stats.saved_bytes == receiver.stats().received_bytes
    assert ratio(sender) > 1.3
    labels = {"role": "sender", "rank": "0", "endpoint": "0"}
    assert REGISTRY.get_sample_value("pdtransfer_compression_ratio", labels) == ratio(sender)


@pytest.mark.parametrize("sender_has", ["on", "auto", "off"])
@pytest.mark.parametrize("receiver_has", ["on", "auto", "off"])
def test_on_needs_one_side_and_off_wins(lab, sender_has, receiver_has):
    sender, receiver = pair(lab, sender_has, receiver_has)
    send(sender, spec_for("r", receiver), TOKENS).result(WAIT_S)
    assert loads_right(receiver, TOKENS)
    settings = {sender_has, receiver_has}
    assert (ratio(sender) > 1) == ("on" in settings and "off" not in settings)


def test_parts_that_shrink_and_parts_that_do_not_load_together(lab):
    sender, receiver = pair(lab)
    tokens = [*TOKENS[: 2 * CHUNK], Compressible.NOISE, *prompt(2, CHUNK)]
    send(sender, spec_for("r", receiver), tokens).result(WAIT_S)
    assert 1.1 < ratio(sender) < 1.3
    assert loads_right(receiver, tokens)


def test_unequal_ranks_and_a_window_are_compressed_slice_by_slice(lab):
    def caches(heads):
        return [
            Compressible(layer_ids=[0, 1], head_ids=heads, total_heads=HEADS),
            Compressible(layer_ids=[2, 3], head_ids=heads, total_heads=HEADS, window=40),
        ]

    receiver = lab.receiver(cache=caches(range(HEADS)), **ROOMY)
    senders = [
        lab.sender(cache=caches(heads), ranks=Ranks(rank, 2), pd_compression=setting, **ROOMY)
        for rank, (heads, setting) in enumerate([([0, 1], "on"), ([2, 3], "off")])
    ]
    spec = spec_for("r", receiver, total_tokens=len(TOKENS))
    for sent in [x.send(spec, TOKENS, [each.fill(TOKENS) for each in x.cache]) for x in senders]:
        sent.result(WAIT_S)
    (full, window), ids = receiver.cache, [each.take(TOKENS) for each in receiver.cache]
    assert receiver.load(TOKENS, ids).result(WAIT_S) == len(TOKENS)
    assert full.holds(TOKENS, ids[0]) and window.holds(TOKENS, ids[1], len(TOKENS) - 40)
    assert ratio(senders[0]) > 1.2 and ratio(senders[1]) == 1


def test_other_dtypes_go_raw(lab):
    caches = Compressible(), Compressible()
    for cache in caches:
        cache.kv = PagedKV(list(cache.memory.view(torch.float16)), cache.kv.dims)
    sender = lab.sender(cache=caches[0], pd_compression="on", **ROOMY)
    receiver = lab.receiver(cache=caches[1], pd_compression="on", **ROOMY)
    send(sender, spec_for("r", receiver), TOKENS).result(WAIT_S)
    assert loads_right(receiver, TOKENS) and ratio(sender) == 1


def test_a_damaged_part_fails_its_load_and_the_next_try_succeeds(lab):
    sender, receiver = pair(lab)
    writes, sent = HeldWrites(sender), send(sender, spec_for("r", receiver), TOKENS)
    assert writes.posted.wait(WAIT_S)
    sender.pool.tensor[:, 4100:4200] = 0xFF  # codes, which now claim more escapes
    writes.let_go()
    sent.result(WAIT_S)
    with pytest.raises(ChecksumError):
        loads_right(receiver, TOKENS)
    send(sender, spec_for("again", receiver), TOKENS).result(WAIT_S)
    assert loads_right(receiver, TOKENS)
    until(lambda: is_clean(sender, receiver))


@pytest.mark.parametrize(
    ("receiver_has", "flags", "words"),
    [("off", [True], "is off here"), ("on", [True, False], "of each part")],
)
def test_a_commit_with_impossible_flags_fails_its_request(
    lab, monkeypatch, receiver_has, flags, words
):
    sender, receiver = pair(lab, "on", receiver_has)

    def encode(message, original=messages.encode):
        if isinstance(message, CommitRequest):
            message.compressed = [flags] * len(message.slices)
        return original(message)

    monkeypatch.setattr(messages, "encode", encode)
    with pytest.raises(ProtocolError, match=words):
        send(sender, spec_for("r", receiver), TOKENS[:CHUNK]).result(WAIT_S)
    until(lambda: is_clean(sender, receiver))


def test_auto_counts_the_time_that_a_write_spends_inside_a_poll(lab, monkeypatch):
    monkeypatch.setattr(HostBackend, "codec_pays_below_bytes_per_s", 5e6)
    sender, receiver = pair(lab, "auto")
    writes, link, lost_s = HeldWrites(sender), sender.mover.link, [0.0]
    writes.let_go()

    def poll(name, write, look=link.poll):
        until(lambda: look(name, write))
        lost_s[0] += 0.5
        return True

    link.poll = poll
    monkeypatch.setattr(loop, "monotonic", lambda: time.monotonic() + lost_s[0])
    for seed in range(3):
        send(sender, spec_for(f"r{seed}", receiver), prompt(seed, 4 * CHUNK)).result(WAIT_S)
        assert loads_right(receiver, prompt(seed, 4 * CHUNK))
    assert ratio(sender) > 1


def is_on_after(choice, speeds, nbytes=8e6):
    for speed in speeds:
        choice.link_busy(100)
        choice.written(nbytes, 100 + nbytes / speed)
    return choice.is_on


def test_auto_follows_the_best_of_the_links_recent_speeds():
    choice = CompressionChoice(AUTO, AUTO)
    assert not is_on_after(choice, [1e8]), "the first write also makes the connection"
    assert is_on_after(choice, [1e8])
    assert not is_on_after(choice, [2e9])
    assert not is_on_after(choice, [1e8] * 7), "a busy host is no slow link"
    assert is_on_after(choice, [1e8])


def test_auto_takes_neither_latency_nor_a_queue_for_a_slow_link():
    assert not is_on_after(CompressionChoice(AUTO, AUTO), [1e7] * 20, nbytes=1e5)
    choice = CompressionChoice(AUTO, AUTO)
    choice.link_busy(0)
    for number in range(1, 20):  # all were posted at once, and each waited for those before it
        choice.written(8e6, number * 8e6 / 2e9)
    assert not choice.is_on


@pytest.mark.parametrize("other", [None, Compression(CODEC), Compression(CODEC + 1, True, 1e9)])
def test_auto_stays_raw_unless_the_codec_pays_on_both_sides(other):
    for ours, theirs in [(AUTO, other), (other, AUTO)]:
        assert not is_on_after(CompressionChoice(ours, theirs), [1e6] * 3)
