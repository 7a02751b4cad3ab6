"""Recurrent states, and caches with fewer entries than tokens."""

import itertools

import pytest
import torch

from pdtransfer import (
    ChecksumError,
    IncompatiblePeer,
    PagedKV,
    PagedState,
    PromptMismatch,
    Ranks,
    UsageError,
)
from pdtransfer.diagnose.selftest import try_receiver
from tests.core.conftest import HeldWrites, loads_right, send
from tests.core.test_parallel import transfer
from tests.kit import CHUNK, WAIT_S, Hybrid, State, config, is_clean, prompt, spec_for, until

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
PAGE = {"chunk_bytes": 50_000}  # the state's first chunk, of three
STATE_BYTES = 3 * (4 * 40 * 64 * 4 + 5 * 3 * 8 * 2)
TOKEN_BYTES = 4 * 32
TOKENS = prompt(1, 3 * CHUNK + 5)
STAGES = {1: [range(4)], 2: [range(2), range(2, 4)], 3: [range(2), [2], [3]]}


def engine(make, tp=1, pp=1, settings=(), **options):
    return [
        make(
            16,
            Hybrid((rank, tp), layers, **options),
            ranks=Ranks(rank, tp, stage, pp),
            **PAGE,
            **dict(settings),
        )
        for (stage, layers), rank in itertools.product(enumerate(STAGES[pp]), range(tp))
    ]


@pytest.fixture
def pair(lab):
    return *engine(lab.sender), *engine(lab.receiver)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("ours", "theirs", "flow"),
    [
        ((1, 1), (2, 1), "staged"),
        ((4, 1), (2, 1), "streamed"),
        ((2, 1), (1, 3), "staged"),
        ((1, 3), (2, 1), "held"),
        ((1, 3), (2, 2), "staged"),
        ((1, 2), (1, 3), "streamed"),
    ],
)
def test_each_rank_gets_its_share_whatever_the_convolutions_order(lab, ours, theirs, flow, device):
    senders = engine(lab.sender, *ours, {"use_layerwise": True}, device=device)
    receivers = engine(lab.receiver, *theirs, conv="block head dim row", device=device)
    transfer(lab, senders, receivers, flow, TOKENS)
    copies = (theirs[0] - 1) * 3 * 3 * 8 * 2
    nbytes = STATE_BYTES + copies + len(TOKENS) * TOKEN_BYTES
    assert sum(each.stats().sent_bytes for each in senders) == nbytes
    assert sum(each.stats().received_bytes for each in receivers) == nbytes


@pytest.mark.parametrize("length", [1, CHUNK - 1, CHUNK, CHUNK + 1])
def test_a_state_serves_only_its_own_length_and_one_token_more(pair, length):
    (sender, receiver), tokens = pair, prompt(2, length)
    send(sender, spec_for("r", receiver), tokens).result(WAIT_S)
    others = [tokens[:-1], tokens, [*tokens, 1], [*tokens, 1, 1], [*tokens[:-1], 7]]
    assert list(map(receiver.lookup, others)) == [0, length, length, 0, 0]
    assert loads_right(receiver, tokens) and is_clean(receiver)


def test_attention_streams_and_the_state_waits_for_the_last_layer_of_the_last_step(lab):
    (sender,), (receiver,) = (
        engine(lab.sender, settings={"use_layerwise": True}),
        engine(lab.receiver),
    )
    handle = sender.open(spec_for("r", receiver, total_tokens=len(TOKENS)))
    ids = sender.cache.fill(TOKENS[: 2 * CHUNK], sender.cache.take(TOKENS))
    handle.extend(TOKENS[: 2 * CHUNK], ids).result(WAIT_S)
    assert receiver.stats().received_bytes == 2 * CHUNK * TOKEN_BYTES
    sender.cache.caches[0].fill(TOKENS, ids[0])
    handle.extend(TOKENS[2 * CHUNK :], ids, layers_done=1).result(WAIT_S)
    assert sender.stats().sent_bytes < STATE_BYTES
    handle.extend([], sender.cache.fill(TOKENS, ids)).result(WAIT_S)
    assert loads_right(receiver, TOKENS)


def test_a_prefix_that_the_receiver_has_spares_attention_but_not_the_state(pair):
    (sender, receiver), start = pair, 2 * CHUNK
    ids = receiver.cache.take(TOKENS)
    load = receiver.load(TOKENS, ids, "r", start)
    send(sender, spec_for("r", receiver, flow="streamed"), TOKENS).result(WAIT_S)
    assert load.result(WAIT_S) == len(TOKENS) and receiver.cache.holds(TOKENS, ids, start)
    assert sender.stats().sent_bytes == STATE_BYTES + (len(TOKENS) - start) * TOKEN_BYTES


def test_a_shorter_prompt_is_refused_the_state(pair):
    sender, receiver = pair
    send(sender, spec_for("r", receiver), TOKENS).result(WAIT_S)
    with pytest.raises(PromptMismatch):
        loads_right(receiver, TOKENS[:-1], req_id="r")


def test_a_damaged_state_fails_its_checksum(pair):
    sender, receiver = pair
    writes = HeldWrites(sender)
    sent = send(sender, spec_for("r", receiver), TOKENS)
    until(lambda: sum(n for _, _, n in writes.ranges) > STATE_BYTES)
    writes.let_go()
    sent.result(WAIT_S)
    _, address, nbytes = max(writes.ranges, key=lambda each: each[2])
    pool = receiver.pool
    pool.tensor.view(-1)[address - pool.address + nbytes - 1] ^= 1
    with pytest.raises(ChecksumError):
        loads_right(receiver, TOKENS)


def test_check_connect_mirrors_the_states(lab):
    (receiver,) = engine(lab.receiver)
    ports = {"pd_peer_init_port": receiver.init_port, "pd_peer_alloc_port": receiver.alloc_port}
    said = "\n".join(try_receiver(config(), config(**ports), None))
    assert "40 rows of the state 'ssm'" in said and "GB/s" in said


def test_another_shape_or_dtype_is_refused_by_name(lab):
    sender = lab.sender(cache=State("ssm", 4, 8, layer_ids=[0]))
    receiver = lab.receiver(cache=State("ssm", 4, 8, layer_ids=[0], dtype=torch.bfloat16))
    with pytest.raises(IncompatiblePeer, match=r"state 'ssm' differs.*float32.*bfloat16"):
        send(sender, spec_for("r", receiver), TOKENS).result(WAIT_S)


def test_mistakes_are_named(pair):
    (sender, receiver), layers = pair, [torch.zeros(2, 3, 4)]
    with pytest.raises(UsageError, match="block head row dim"):
        PagedState(layers, "block token dim", "ssm")
    with pytest.raises(UsageError, match="name"):
        PagedState(layers, "block row dim", "")
    with pytest.raises(UsageError, match="needs total_tokens"):
        send(sender, spec_for("r", receiver), TOKENS, is_last_prefill=False)
    ids = receiver.cache.take(TOKENS)
    with pytest.raises(UsageError, match="'ssm' lies in one block"):
        receiver.load(TOKENS, [ids[0], [1, 2], *ids[2:]])
    with pytest.raises(UsageError, match="block id 64 is outside"):
        receiver.load(TOKENS, [ids[0], [64], *ids[2:]])


@pytest.mark.parametrize("length", [1, 3, 4, 16, 17, CHUNK + 1])
def test_blocks_with_fewer_entries_than_tokens_move_whole(lab, length):
    class Compressed:
        def __init__(self):
            self.memory = torch.rand(2, 8, 4, 6)
            self.kv = PagedKV(list(self.memory), "block token dim", tokens_per_entry=4)

    sender, receiver = lab.sender(cache=Compressed()), lab.receiver(cache=Compressed())
    tokens, blocks, before = prompt(3, length), -(-length // 16), receiver.cache.memory.clone()
    sender.send(spec_for("r", receiver), tokens, [5, 2, 7][:blocks]).result(WAIT_S)
    assert receiver.load(tokens, [1, 6, 3][:blocks]).result(WAIT_S) == length
    before[:, [1, 6, 3][:blocks]] = sender.cache.memory[:, [5, 2, 7][:blocks]]
    assert torch.equal(receiver.cache.memory, before)
