"""Senders and receivers whose ranks, blocks and layouts differ."""

import pytest

from pdtransfer import IncompatiblePeer, Ranks, TransferSpec, UsageError
from tests.core.conftest import loads_right, send
from tests.kit import CHUNK, DIM, LAYERS, WAIT_S, Cache, is_clean, prompt, spec_for, until

CELL_BYTES = 4 * DIM


def engine(make, tp, pp=1, heads=8, pages=8, settings=(), **options):
    ranks = []
    for rank in range(tp * pp):
        stage, first = rank // tp, rank % tp * heads // tp
        layer_ids = range(stage * LAYERS // pp, (stage + 1) * LAYERS // pp)
        head_ids = range(first, first + max(1, heads // tp))
        cache = Cache(96, layer_ids=layer_ids, head_ids=head_ids, total_heads=heads, **options)
        chunk_bytes = CHUNK * len(layer_ids) * len(head_ids) * CELL_BYTES
        place = Ranks(rank % tp, tp, stage, pp)
        ranks.append(make(pages, cache, ranks=place, chunk_bytes=chunk_bytes, **dict(settings)))
    return ranks


def transfer(lab, senders, receivers, flow, tokens):
    spec = TransferSpec("r", flow=flow) if flow == "held" else spec_for("r", *receivers, flow=flow)
    sent = [send(sender, spec, tokens) for sender in senders]
    sources = [sender.listen() for sender in senders] if flow == "held" else []
    blocks = [receiver.cache.take(tokens) for receiver in receivers]
    if flow == "staged":
        heard = [lab.proxy.next().get("rank", 0) for _ in receivers]
        assert sorted(heard) == list(range(len(receivers)))
    pairs = list(zip(receivers, blocks, strict=True))
    loads = [receiver.load(tokens, ids, "r", sources=sources) for receiver, ids in pairs]
    assert [load.result(WAIT_S) for load in loads] == [len(tokens)] * len(receivers)
    assert all(receiver.cache.holds(tokens, ids) for receiver, ids in pairs)
    assert [future.result(WAIT_S) for future in sent] == [None] * len(senders)
    assert is_clean(*receivers)


@pytest.mark.parametrize(
    ("ours", "theirs", "heads", "flow"),
    [
        ((1, 1), (2, 1), 8, "staged"),
        ((2, 1), (1, 1), 8, "staged"),
        ((4, 1), (2, 1), 8, "streamed"),
        ((2, 1), (3, 1), 6, "held"),
        ((4, 1), (1, 1), 2, "streamed"),
        ((1, 1), (4, 1), 2, "held"),
        ((1, 2), (2, 1), 8, "staged"),
        ((2, 1), (1, 2), 8, "streamed"),
    ],
)
def test_each_rank_gets_its_heads_and_layers_once(lab, ours, theirs, heads, flow):
    senders = engine(lab.sender, *ours, heads)
    receivers = engine(lab.receiver, *theirs, heads)
    tokens = prompt(1, (3 if flow == "staged" else 12) * CHUNK + 5)
    transfer(lab, senders, receivers, flow, tokens)
    needed = sum(receiver.cache.memory[:, :, 0, 0].nbytes for receiver in receivers) * len(tokens)
    assert sum(sender.stats().sent_bytes for sender in senders) == needed


@pytest.mark.parametrize(("ours", "theirs"), [(2, 1), (2, 2)])
def test_mla_crosses_once_for_each_receiver_rank(lab, ours, theirs):
    senders = engine(lab.sender, ours, heads=1, dims="block token dim")
    receivers = engine(lab.receiver, theirs, heads=1, dims="block token dim")
    transfer(lab, senders, receivers, "staged", prompt(1, 2 * CHUNK))
    copy = 2 * CHUNK * LAYERS * CELL_BYTES
    assert [sender.stats().sent_bytes for sender in senders] == [copy, copy * (theirs - 1)]


def test_block_sizes_and_layouts_may_differ(lab):
    senders = engine(lab.sender, 2, block=12, settings={"use_layerwise": True})
    receivers = engine(lab.receiver, 1, block=64, dims="block head token dim")
    transfer(lab, senders, receivers, "streamed", prompt(1, 9 * CHUNK + 1))


def test_opaque_blocks_move_whole(lab):
    options = {"dims": "block head token dim", "opaque": True}
    sender, receiver = lab.sender(cache=Cache(**options)), lab.receiver(cache=Cache(**options))
    whole = prompt(1, CHUNK + 8)
    sender.send(spec_for("r", receiver), whole[:-3], sender.cache.fill(whole)).result(WAIT_S)
    ids = receiver.cache.take(whole)
    assert receiver.load(whole[:-3], ids).result(WAIT_S) == len(whole) - 3
    assert receiver.cache.holds(whole, ids)


@pytest.mark.parametrize("flow", ["staged", "streamed"])
def test_a_sliding_window_sends_only_its_window(lab, flow):
    def hybrid():
        return [Cache(layer_ids=(0, 2)), Cache(layer_ids=(1, 3), window=40)]

    sender, receiver = lab.sender(cache=hybrid()), lab.receiver(cache=hybrid())
    tokens = prompt(1, 5 * CHUNK + 10)
    first, nulls = len(tokens) - 40, (len(tokens) - 40) // 8
    full, sliding = (cache.fill(tokens) for cache in sender.cache)
    spec = spec_for("r", receiver, flow=flow)
    sent = sender.send(spec, tokens, [full, [-1] * nulls + sliding[nulls:]])
    if flow == "staged":
        sent.result(WAIT_S)
        # The first chunks lack the windowed layers, so they are of no use to a shorter prompt.
        assert (receiver.lookup([*tokens, 1]), receiver.lookup(tokens[: 2 * CHUNK])) == (170, 0)
    full, sliding = (cache.take(tokens) for cache in receiver.cache)
    req_id = "r" if flow == "streamed" else None
    assert receiver.load(tokens, [full, sliding], req_id).result(WAIT_S) == len(tokens)
    assert receiver.cache[0].holds(tokens, full)
    assert receiver.cache[1].holds(tokens, sliding, first)
    assert receiver.cache[1].untouched(sliding[:nulls])
    sent.result(WAIT_S)
    assert sender.stats().sent_bytes == (170 + 170 - 4 * CHUNK) * 2 * 4 * CELL_BYTES


def test_a_sender_may_have_layers_that_the_receiver_does_not_want(lab):
    draft = [Cache(), Cache(layer_ids=[LAYERS], head_ids=[0])]
    sender, receiver, tokens = lab.sender(cache=draft), lab.receiver(), prompt(1, 40)
    tables = [cache.fill(tokens) for cache in draft]
    sender.send(spec_for("r", receiver), tokens, tables).result(WAIT_S)
    assert loads_right(receiver, tokens)


@pytest.mark.parametrize(
    ("theirs", "reason"),
    [
        ({"model": "other"}, "model"),
        ({"chunk_size": 64}, "chunk_size"),
        ({"cache": {"dim": 4}}, "bytes for a token"),
        ({"cache": {"head_ids": range(2)}}, "KV heads"),
        ({"cache": {"layer_ids": range(5)}}, r"layers \[4\]"),
        ({"cache": {"opaque": True}}, "opaque"),
    ],
)
def test_what_cannot_be_mapped_is_refused_with_the_reason(lab, theirs, reason):
    receiver = lab.receiver(**{**theirs, "cache": Cache(**theirs.get("cache", {}))})
    with pytest.raises(IncompatiblePeer, match=reason) as caught:
        send(lab.sender(), spec_for("r", receiver), prompt(1, 9)).result(WAIT_S)
    assert not caught.value.retryable
    assert is_clean(receiver)


def test_a_rank_does_not_join_a_request_of_another_length_under_the_same_id(lab):
    senders, (receiver,) = engine(lab.sender, 2), engine(lab.receiver, 1, pages=16)
    tokens = prompt(1, 3 * CHUNK)
    stale = senders[0].open(spec_for("r", receiver, total_tokens=5 * CHUNK))
    stale.extend(tokens[:CHUNK], senders[0].cache.fill(tokens[:CHUNK])).result(WAIT_S)
    sent = []
    for sender in reversed(senders):
        transfer = sender.open(spec_for("r", receiver, total_tokens=len(tokens)))
        sent.append(transfer.extend(tokens, sender.cache.fill(tokens)))
        until(lambda: receiver.stats().active_requests == 2)
    assert [future.result(WAIT_S) for future in sent] == [None, None]
    assert loads_right(receiver, tokens)


def test_two_decoders_are_not_two_ranks(lab):
    spec = spec_for("r", lab.receiver(), lab.receiver())
    with pytest.raises(IncompatiblePeer, match="one port for each rank of one decoder"):
        send(lab.sender(), spec, prompt(1, 9)).result(WAIT_S)


def test_heads_that_do_not_add_up_are_refused_at_the_start(lab):
    with pytest.raises(UsageError, match="total_heads"):
        lab.sender(cache=Cache(total_heads=6), ranks=Ranks(0, 2))
