"""KV from before a reset or a change of weights is never served. The rig checks every byte."""

import contextlib

import pytest
import torch
from safetensors.torch import save_file
from vllm.v1.request import RequestStatus

from tests.kit import HOST, Proxy, prompt, until
from tests.vllm.files import edit
from tests.vllm.flows import waiting_for
from tests.vllm.rig import (
    CHUNK,
    NAMES,
    TAIL,
    TOKENS,
    computed,
    decode,
    full,
    hybrid,
    run,
    settle,
    stalled,
    step_until,
    transfer,
)

CACHING = {"enable_prefix_caching": True}


def change_unseen(*engines):
    """New weights by a way that passes none of vLLM's calls, such as a trainer's own writes."""
    for engine in engines:
        for rank in engine.ranks:
            rank.worker.change()


def push(*engines, by=1, version=None):
    for engine in engines:
        engine.rpc("start_weight_update")
        engine.rpc("change", by)
        engine.rpc("finish_weight_update")
        if version:
            engine.core.set_weight_version(version)
        settle(engine)


def halves(engine, **options):
    return engine(dict.fromkeys(NAMES, full(heads=1)), tp=2, **options)


def stage(prefiller, decoder, tokens=TOKENS):
    """The decoder's pool then holds the prompt, for a request that has yet to come."""
    with contextlib.closing(Proxy()) as proxy:
        spec = decoder.spec("staged", proxy_host=HOST, proxy_port=proxy.port)
        run(prefiller.add(tokens, {"disagg_spec": spec}), prefiller)
        assert proxy.next()["type"] == "ProxyNotif"
    settle(prefiller)


def test_without_prefix_caching_the_pool_keeps_nothing(engine):
    prefiller, decoder = engine(), engine()
    assert transfer(prefiller, decoder, TOKENS) == 1
    change_unseen(prefiller, decoder)
    assert [computed(decoder), transfer(prefiller, decoder, TOKENS)] == [200, 1]


@pytest.mark.parametrize("connector", [False, True], ids=["plain", "reset_connector"])
@pytest.mark.parametrize("read", [False, True], ids=["held", "idle"])
def test_a_reset_empties_the_pool(engine, connector, read):
    prefiller, decoder = engine(**CACHING), engine(**CACHING)
    stage(prefiller, decoder)
    if read:
        assert computed(decoder) == 1
    change_unseen(prefiller, decoder)
    for each in (prefiller, decoder):
        assert each.scheduler.reset_prefix_cache(reset_connector=connector)
    assert transfer(prefiller, decoder, TOKENS) == 1


def test_a_plain_reset_leaves_the_cache_and_one_that_fails_leaves_transfers(engine, site):
    prefiller = engine(max_num_batched_tokens=64)
    decoder = engine(settings=site.settings(), **CACHING)
    sent = prefiller.add(TOKENS, {"disagg_spec": decoder.spec("r", flow="streamed")})
    request = decoder.add(TOKENS, waiting_for("r"))
    prefiller.step()
    step_until(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS, decoder)
    assert not decoder.scheduler.reset_prefix_cache()
    settle(prefiller, decoder)
    assert sent.is_finished() and decoder.computed[request.request_id] == 1
    assert decoder.scheduler.reset_prefix_cache()
    assert computed(decoder) == TAIL


@pytest.mark.parametrize("first", [0, 1], ids=["prefiller first", "decoder first"])
def test_engines_pair_again_once_both_have_had_an_update(engine, first, caplog):
    engines = engine(), engine(**CACHING)
    for seed in (1, 3):
        stage(*engines, prompt(seed, 200))
        push(engines[first])
        assert transfer(*engines, prompt(seed + 1, 200)) == 200
        push(engines[1 - first])
        assert transfer(*engines, prompt(seed, 200)) == 1
    assert "weights is checksum" in caplog.text


def test_unlike_updates_do_not_pair(engine):
    prefiller, decoder = engine(), engine()
    push(prefiller, by=1)
    push(decoder, by=2)
    assert transfer(prefiller, decoder, TOKENS) == 200
    push(prefiller, by=1)
    assert transfer(prefiller, decoder, TOKENS) == 1


def test_a_weight_version_pairs_any_split_until_the_next_update(engine, site):
    engines = engine(settings=site.settings()), halves(engine)
    push(*engines, version="1")
    assert transfer(*engines, TOKENS) == 1
    push(engines[0])
    assert transfer(*engines, prompt(1, 200)) == 200
    push(engines[1])
    assert transfer(*engines, prompt(2, 200)) == 200
    for each, version in zip(engines, "23", strict=True):
        each.core.set_weight_version(version)
    assert transfer(*engines, prompt(3, 200)) == 200
    engines[1].core.set_weight_version("2")
    assert transfer(*engines, prompt(4, 200)) == 1

    other_job = engine(settings=site.settings())
    push(other_job, by=7, version="1")
    assert computed(other_job) == 200


def test_a_version_does_not_pass_to_an_update_that_follows_it_at_once(engine):
    prefiller, decoder = engine(), engine()
    push(prefiller, version="1")
    decoder.rpc("change")
    decoder.core.set_weight_version("1")
    decoder.rpc("change")
    assert transfer(prefiller, decoder, TOKENS) == 200


def test_an_update_that_no_checksum_covers_pairs_only_by_its_version(engine, site):
    def balance_experts(vllm):
        vllm.parallel_config.enable_eplb = True

    engines = [engine(settings=site.settings(), configure=balance_experts) for _ in range(2)]
    push(*engines, by=0)
    assert transfer(*engines, TOKENS) == 200
    site.holds(0)
    push(*engines, version="2")
    assert transfer(*engines, TOKENS) == 1


@pytest.mark.parametrize("how", ["a worker extension", "direct writes and a reset"])
def test_weights_that_change_by_other_means_get_no_old_kv(engine, site, how):
    changed, unchanged = (engine(settings=site.settings(), **CACHING) for _ in range(2))
    assert computed(changed) == 200
    if how == "a worker extension":
        changed.rpc("change")
    else:
        change_unseen(changed)
        assert changed.scheduler.reset_prefix_cache()
    assert computed(changed) == 200
    assert transfer(changed, unchanged, prompt(1, 200)) == 200
    assert computed(unchanged) == TAIL


def test_new_weights_on_one_rank_keep_every_rank_from_saving(engine, site):
    one = halves(engine, settings=site.settings(layerwise=True), max_num_batched_tokens=CHUNK)
    request = one.add(TOKENS)
    step_until(lambda: request.num_computed_tokens, one)
    site.holds(2)
    one.ranks[1].worker.change(which=1)  # The rig's bytes stay, or it would fault the KV in use.
    one.rpc("change", 0)
    settle(one)
    site.holds(2)


def test_a_save_that_has_waited_takes_nothing_from_after_new_weights(engine, site):
    one = halves(engine, settings=site.settings(), max_num_batched_tokens=CHUNK)
    request = one.add(TOKENS)
    step_until(lambda: request.num_computed_tokens, one)
    one.ranks[1].worker.change(which=1)
    one.rpc("change", 0)
    settle(one)
    assert site.server.stats().ram.stored_chunks <= 2  # Each rank may keep the first chunk.


def test_a_call_that_changes_no_weight_costs_no_kv(engine, site):
    one = engine(settings=site.settings(), max_num_batched_tokens=CHUNK, **CACHING)
    request = one.add(TOKENS)
    step_until(lambda: request.num_computed_tokens, one)
    one.rpc("change", 0)
    settle(one)
    site.holds(6)
    assert computed(one) == TAIL and not one.cache["loaded_tokens"]


@pytest.mark.parametrize("sleeps", [False, True], ids=["pause", "sleep"])
def test_an_engine_that_rests_deletes_nothing_and_keeps_its_cache(engine, site, sleeps):
    def rest(by):
        one.core._reset_caches()
        if sleeps:
            one.rpc("sleep")
            settle(one)
        one.rpc("change", by)
        one.rpc("wake_up")

    one, other = (engine(settings=site.settings(), **CACHING) for _ in range(2))
    assert computed(one) == 200
    rest(by=0)
    assert computed(one) == TAIL
    rest(by=1)
    assert [computed(one), computed(other)] == [200, TAIL]


def test_reloaded_weights_are_known_by_their_new_files(engine, site, copy):
    one = engine(settings=site.settings())
    assert computed(one) == 200
    one.rpc("reload_weights", None, str(edit(copy)))
    assert computed(one) == 200
    assert computed(halves(engine, model=copy, version=1, settings=site.settings())) == TAIL


def test_a_reload_of_some_tensors_is_not_known_by_its_files(engine, copy):
    save_file({"model.norm.weight": torch.ones(128)}, copy / "model.safetensors")
    engines = engine(version=1), engine(version=2)
    for each in engines:
        each.rpc("reload_weights", None, str(copy))
    assert transfer(*engines, TOKENS) == 200


def test_half_replaced_weights_pair_with_nobodys(engine):
    engines = engine(), engine()
    for each in engines:
        each.rpc("start_weight_update")
    assert transfer(*engines, TOKENS) == 200


def test_a_prefill_that_spans_an_update_is_not_delivered(engine):
    prefiller, decoder = engine(max_num_batched_tokens=2 * CHUNK), engine()
    request = prefiller.add(TOKENS, {"do_remote_decode": True})
    prefiller.step()
    prefiller.rpc("finish_weight_update")
    decoder.rpc("finish_weight_update")
    run(request, prefiller)
    assert decode(prefiller, decoder, TOKENS, prefiller.replies[request.request_id]) == 200


@pytest.mark.parametrize("tp", [1, 2])
def test_the_cache_serves_nothing_from_before_an_update(engine, site, tp):
    def start():
        return engine(dict.fromkeys(NAMES, full(heads=2 // tp)), tp=tp, settings=site.settings())

    one, unchanged, other_job = start(), start(), start()
    assert computed(one) == 200
    push(one)
    assert [computed(one), computed(one), computed(unchanged)] == [200, TAIL, TAIL]
    push(other_job, by=2)
    assert computed(other_job) == 200


def test_an_update_under_a_running_request_empties_the_prefix_cache_and_ends_its_saves(
    engine, site
):
    one = engine(settings=site.settings(), **CACHING)
    request = one.add(TOKENS, max_tokens=80)
    step_until(lambda: request.num_output_tokens > 5, one)
    site.holds(6)
    one.rpc("change", 1, 1)  # The rig's bytes stay, or it would fault the old KV in use.
    settle(one)
    site.holds(6)
    assert computed(one) == 200
    # What the request computed from its old KV is not in vLLM's prefix cache either.
    assert computed(one, list(request.all_token_ids)) == 280 - 192


def test_a_hit_that_was_found_before_an_update_is_not_loaded(engine, site):
    one = engine(settings=site.settings())
    computed(one)
    request = one.add(TOKENS)
    with site.server.loop.machine_lock():  # so that the answer misses this step
        one.step()
    until(lambda: site.server.stats().pinned_chunks)
    push(one)
    assert one.computed[request.request_id] == 200


@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_a_hit_that_is_loading_during_an_update_is_computed_again(engine, site, policy):
    one = engine(settings=site.settings(), policy=policy)
    computed(one)
    with stalled(one):
        request = one.add(TOKENS)
        step_until(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS, one)
        one.rpc("reload_weights", [])
    settle(one)
    assert one.computed[request.request_id] == 200


def test_a_preempted_requests_blocks_are_not_reused_under_its_save(engine, site):
    """The save runs after vLLM has overwritten what was free, and before it is cancelled."""
    one = engine(settings=site.settings(), blocks=33)
    first = one.add(prompt(1, 30), max_tokens=400)
    step_until(lambda: first.num_tokens == 290, one)
    site.holds(9)
    with contextlib.ExitStack() as stall:
        stall.enter_context(stalled(one))
        second = one.add(TOKENS, max_tokens=100)

        def let_the_save_run():
            if second.num_preemptions:
                stall.close()
                until(lambda: site.server.stats().ram.chunks >= 9 + 6)

        one.before_cancels = let_the_save_run
        step_until(lambda: second.num_preemptions, one)
    one.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    settle(one)
    assert computed(one) == TAIL


def test_the_tail_of_a_loaded_block_is_zeroed_where_vllm_zeroes(engine):
    specs = hybrid() | dict.fromkeys(NAMES[1::2], full(dtype=torch.float16))
    prefiller, decoder = engine(specs), engine(specs)
    assert decoder.scheduler.needs_kv_cache_zeroing
    assert transfer(prefiller, decoder, TOKENS) == 1
