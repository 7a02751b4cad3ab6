"""Recurrent states, windows in the cache, compressed caches and context parallelism, in vLLM's own
scheduler and tensors. The rig checks every byte that a step reads."""

import pytest
import torch
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1 import kv_cache_interface as kv

from pdtransfer import ConfigError
from tests.kit import prompt
from tests.vllm import versions
from tests.vllm.flows import waiting_for
from tests.vllm.recurrent import KINDS, UNKNOWN
from tests.vllm.rig import (
    CHUNK,
    NAMES,
    TOKENS,
    WINDOW,
    alike,
    computed,
    decode,
    full,
    hold,
    hybrid,
    run,
    settle,
    transfer,
)

BLOCK = 48  # no chunk of 32 tokens ends with it
EMBEDDED = {"local_cpu": True, "max_local_cpu_size": "4MiB"}
either_way = pytest.mark.parametrize("caching", [False, True], ids=["plain", "prefix caching"])


@pytest.fixture
def recurrent(engine):
    """Makes engines whose third layer alone has attention."""

    def make(kind=KINDS["mamba2"], tp=1, caching=False, drafts=0, **options):
        layer, attention = kind._replace(tp=tp, drafts=drafts), full(BLOCK, heads=2 // tp)
        page_bytes = versions.spec_of(attention).page_size_bytes
        state = layer.spec(BLOCK if caching else 512, page_bytes, caching)
        specs = alike(state) | {NAMES[2]: attention}
        return engine(specs, recurrent=layer, tp=tp, enable_prefix_caching=caching, **options)

    return make


@pytest.fixture(params=["SD", "DS"])
def conv_order(request, monkeypatch):
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: request.param)


def forget_prefixes(engine):
    assert engine.scheduler.kv_cache_manager.reset_prefix_cache()
    settle(engine)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_state_crosses_unequal_ranks_and_stages(recurrent, kind, conv_order):
    wide, deep = recurrent(KINDS[kind], tp=2), recurrent(KINDS[kind], pp=2, caching=True)
    assert transfer(wide, deep, TOKENS) == transfer(deep, wide, prompt(1, 150)) == 1


def test_a_layer_that_we_do_not_know_needs_equal_ranks(recurrent):
    two = recurrent(UNKNOWN, tp=2)
    assert transfer(two, recurrent(UNKNOWN, tp=2), TOKENS) == 1
    assert transfer(two, recurrent(UNKNOWN), TOKENS) == len(TOKENS)
    assert two.stats["sender 0"]["failures"] == {"incompatible": 1}


@either_way
@pytest.mark.parametrize("drafts", [(0, 0), (2, 2), (0, 2), (2, 0)])
def test_a_state_is_right_at_every_edge_with_and_without_drafts(recurrent, caching, drafts):
    options = {"caching": caching, "max_num_batched_tokens": 70}
    prefiller = recurrent(drafts=drafts[0], settings={"use_layerwise": True}, **options)
    decoder = recurrent(drafts=drafts[1], **options)
    for length in (1, 2, CHUNK + 1, BLOCK, BLOCK + 1, BLOCK + 2, 2 * BLOCK + 1, 300):
        tokens, spec = prompt(length, length), decoder.spec(f"r{length}", flow="streamed")
        prefiller.add(tokens, {"disagg_spec": spec})
        assert decode(prefiller, decoder, tokens, waiting_for(f"r{length}"), max_tokens=4) == 4


@either_way
def test_a_staged_state_is_found_by_its_tokens(recurrent, caching):
    prefiller, decoder = recurrent(caching=caching), recurrent(caching=caching, tp=2)
    for tokens in ([3], TOKENS):
        prefiller.add(tokens, {"disagg_spec": decoder.spec(f"r{len(tokens)}")})
        settle(prefiller)
        assert computed(decoder, tokens) == 1
    assert not decoder.total("active_requests")


def test_a_prefill_stops_where_its_decoder_begins_whatever_max_tokens_says(recurrent):
    prefiller, decoder, tokens = recurrent(), recurrent(), TOKENS[:]
    request = prefiller.add(tokens, {"do_remote_decode": True, "ret_first_tok": True}, max_tokens=9)
    run(request, prefiller)
    params = prefiller.replies[request.request_id]
    assert prefiller.computed[request.request_id] == len(TOKENS) - 1 and tokens == TOKENS
    assert "first_tok" not in params
    assert decode(prefiller, decoder, tokens, params) == 1


def test_prefixes_on_both_sides_leave_the_state_right(recurrent):
    prefiller, decoder = recurrent(caching=True), recurrent(caching=True)
    for end in (100, 2 * BLOCK + 1, 150, 150, 200):
        assert transfer(prefiller, decoder, TOKENS[:end]) == 1


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2)])
def test_the_cache_keeps_the_state_at_a_prompts_last_block(recurrent, tp, pp):
    one = recurrent(caching=True, tp=tp, pp=pp, settings=EMBEDDED, max_num_batched_tokens=100)
    assert computed(one) == 200
    for tokens, left in [(TOKENS, 8), ([*TOKENS, *prompt(1, 30)], 38), (TOKENS[:190], 190)]:
        forget_prefixes(one)
        assert computed(one, tokens) == left


def test_the_cache_keeps_two_states_that_one_step_offers(recurrent, monkeypatch):
    """As from 0.35 on, where a step can write a state on its way."""
    options = {"max_num_batched_tokens": BLOCK, "prefix_cache_retention_interval": None}
    one, offers = recurrent(caching=True, settings=EMBEDDED, **options), []
    manager = one.scheduler.kv_cache_manager
    take = manager.take_boundary_state_offloads

    def in_pairs():
        offers.extend(take().items())
        if len(offers) < 2:
            return {}
        (name, second), (_, first) = offers.pop(), offers.pop()
        return {name: first + second}

    monkeypatch.setattr(manager, "take_boundary_state_offloads", in_pairs)
    assert computed(one) == 200
    for blocks in (1, 2, 3, 4):
        forget_prefixes(one)
        assert computed(one, TOKENS[: blocks * BLOCK + 5]) == 5


@pytest.mark.parametrize("answer", [BLOCK - 8 + 1, BLOCK + 20])
def test_a_next_turn_hits_within_the_last_answer_where_vllm_still_has_its_state(recurrent, answer):
    one = recurrent(caching=True, settings=EMBEDDED)
    computed(one, max_tokens=answer)
    forget_prefixes(one)
    is_kept = versions.HAS_MANAGERS or answer == BLOCK - 8 + 1
    turn = [*TOKENS, *[5] * answer, *prompt(1, 5)]
    assert len(turn) - computed(one, turn) in ([5 * BLOCK] if is_kept else [4 * BLOCK, 5 * BLOCK])


def test_the_cache_asks_for_prefix_caching_where_there_are_states(recurrent):
    with pytest.raises(ConfigError, match="--enable-prefix-caching"):
        recurrent(settings=EMBEDDED)


@either_way
@pytest.mark.parametrize("step", [40, 512])
def test_the_cache_keeps_windows_at_every_chunk_of_prompts_and_answers(engine, caching, step):
    options = {"enable_prefix_caching": caching, "max_num_batched_tokens": step}
    one = engine(hybrid(), settings=EMBEDDED | {"use_layerwise": True}, **options)
    assert computed(one, max_tokens=70) == 269
    whole = [*TOKENS, *[5] * 70]
    for end in (CHUNK + 1, WINDOW + CHUNK, 200, 257):
        forget_prefixes(one)
        assert computed(one, whole[:end]) == (end - 1) % CHUNK + 1


def test_a_decoder_saves_no_window_that_it_was_never_sent(engine):
    prefiller, decoder = engine(hybrid()), engine(hybrid(), settings=EMBEDDED)
    decode(prefiller, decoder, TOKENS, hold(prefiller, TOKENS), max_tokens=70)
    forget_prefixes(decoder)
    assert computed(decoder, [*TOKENS, *[5] * 57]) == 1
    assert computed(decoder, TOKENS[:170]) == 170


def deepseek_v4():
    """A window in every layer, beside entries for 4 or for 16 tokens."""
    shape = {"heads": 1, "dtype": torch.uint8}
    window = versions.sliding_mla(16, 24, width=24, **shape)
    specs = {f"{name}.swa_cache": window for name in NAMES}
    for name, ratio in zip(NAMES, [4, 16] * 2, strict=True):
        specs[name] = versions.attention(
            "MLAAttention", 64, tokens_per_state=ratio, width=24, **shape
        )
    return specs


def test_caches_with_fewer_entries_than_tokens(engine):
    options = {"total_heads": 1, "layout": "BLHNC"}
    prefiller = engine(deepseek_v4(), tp=2, max_num_batched_tokens=70, **options)
    decoder = engine(deepseek_v4(), settings=EMBEDDED, **options)
    for length in (2, 4, 5, 17, 64, 65, 66, 200):
        assert transfer(prefiller, decoder, prompt(length, length)) == 1
    assert [computed(decoder), computed(decoder)] == [200, 200 - 3 * 64]


def test_a_sparse_indexers_last_block_moves_whole_since_its_scales_lie_at_the_end(engine):
    options = {"heads": 1, "dtype": torch.uint8, "width": 12}
    indexer = versions.attention("MLAAttention", cache_role=kv.SparseCacheRole.INDEXER, **options)
    prefiller, decoder = (engine(alike(indexer), total_heads=1) for _ in range(2))
    assert transfer(prefiller, decoder, TOKENS[:20]) == 1
    assert prefiller.total("sent_bytes") == 32 * 4 * 12


@pytest.mark.parametrize(("interleave", "kernel_block"), [(1, None), (16, None), (4, 8)])
def test_decode_context_parallelism(engine, interleave, kernel_block):
    def make(dcp=2, **options):
        spec = alike(versions.attention("MLAAttention", heads=1, width=24))
        shape = {"tp": 2, "total_heads": 1, "kernel_block": kernel_block}
        return engine(spec, context=(dcp, interleave), **shape, **options)

    prefiller, decoder = make(max_num_batched_tokens=70), make(settings=EMBEDDED)
    for length in (2, 3, 17, 32, 33, 34, 200):
        assert transfer(prefiller, decoder, prompt(length, length)) == 1
    assert [computed(decoder), computed(decoder)] == [200, 8]
    assert transfer(prefiller, make(dcp=1), TOKENS) == len(TOKENS)
    assert prefiller.stats["sender 0"]["failures"] == {"incompatible": 1}
