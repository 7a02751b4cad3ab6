"""The cache in vLLM's own scheduler, one step at a time. The rig checks every byte."""

import threading
from unittest import mock

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from pdtransfer import ConfigError, PDConfig
from pdtransfer.cache.client.client import CacheTransfer
from pdtransfer.cache.client.session import ClientMachine
from pdtransfer.cache.format.messages import CacheLookup
from pdtransfer.engine.roles import gpu_bytes
from pdtransfer.engine.scheduler import lookups
from pdtransfer.integrations.vllm.scheduler.planner import Planner
from pdtransfer.integrations.vllm.settings import load_config
from pdtransfer.memory.stream import Stream
from tests.kit import WAIT_S, prompt, until
from tests.vllm.files import adapter
from tests.vllm.flows import waiting_for
from tests.vllm.rig import (
    CHUNK,
    NAMES,
    TAIL,
    TOKENS,
    alike,
    client,
    computed,
    decode,
    full,
    hold,
    hybrid,
    run,
    settle,
    stalled,
    step_until,
    vllm_config,
)

WHOLE = 6 * CHUNK
EMBEDDED = {"local_cpu": True, "max_local_cpu_size": "1MiB"}
either_way = pytest.mark.parametrize("layerwise", [False, True], ids=["async", "layerwise"])
# A lone request's save begins in the step after its first token.
begun_or_not = pytest.mark.parametrize("tokens", [1, 2])


def corrupt(site):
    """One bit of each chunk in RAM, in its last layer group."""
    for chunk in list(site.server.machine.tiers.ram.chunks.values()):
        site.server.memory[(chunk.page + 1) * chunk.page_bytes - 1] ^= 1


@either_way
@pytest.mark.parametrize("role", ["kv_producer", "kv_consumer"])
@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2)])
def test_an_embedded_cache_serves_plain_requests(engine, layerwise, role, tp, pp):
    settings = EMBEDDED | {"use_layerwise": layerwise}
    one = engine(alike(full(heads=2 // tp)), tp=tp, pp=pp, role=role, settings=settings)
    assert [computed(one), computed(one)] == [200, TAIL]
    assert computed(one, TOKENS[:WHOLE]) == CHUNK
    assert computed(one, TOKENS[:70] + prompt(1, 30)) == 100 - 2 * CHUNK
    assert one.cache["loaded_tokens"] == WHOLE + 5 * CHUNK + 2 * CHUNK
    assert one.cache["server"]["ram"]["stored_chunks"] == 7 * tp * pp


def test_a_lookup_costs_a_step_only_beside_other_requests(engine, site, monkeypatch):
    monkeypatch.setattr(lookups, "LOOKUP_WAIT_S", WAIT_S)
    one = engine(settings=site.settings())
    first = one.add(TOKENS, max_tokens=9)
    one.step()
    second = one.add(prompt(1, 200))
    with site.server.loop.machine_lock():  # so that the answer misses this step
        one.step()
    assert [one.computed[x.request_id] for x in (first, second)] == [201, 0]
    settle(one)
    hit = one.add(TOKENS)
    one.step()
    assert hit.status == RequestStatus.WAITING_FOR_REMOTE_KVS


def test_a_miss_in_an_embedded_cache_needs_no_message_and_no_step(engine):
    one = engine(settings=EMBEDDED)
    first = one.add(TOKENS, max_tokens=9)
    step_until(lambda: first.num_output_tokens, one)
    with mock.patch.object(
        ClientMachine, "new_request", autospec=True, side_effect=ClientMachine.new_request
    ) as asked:
        second = one.add(prompt(1, 200))
        one.step()
    assert one.computed[second.request_id] == 200
    assert CacheLookup not in [call.args[1] for call in asked.call_args_list]
    settle(one)
    assert one.cache["server"]["missed_chunks"] == 2 * 6


def test_an_embedded_cache_finds_what_an_engine_of_another_tp_has_left(engine, tmp_path):
    settings = EMBEDDED | {"local_disk": str(tmp_path), "max_local_disk_size": "64MiB"}
    earlier = engine(alike(full(heads=1)), tp=2, settings=settings)
    computed(earlier)
    earlier.close()
    later = engine(settings=settings)
    assert [computed(later, prompt(1, 200)), computed(later)] == [200, TAIL]


def test_a_lookup_that_gets_no_answer_does_not_hold_the_engine(engine, site):
    one = engine(settings=site.settings())
    with site.server.loop.machine_lock():
        request = one.add(TOKENS)
        assert not one.step() and request.status == RequestStatus.WAITING
    run(request, one)
    assert one.computed[request.request_id] == 200


def test_an_engine_that_only_caches_has_no_pools(engine):
    one = engine(settings=EMBEDDED | {"pd_role": "cache"})
    assert [computed(one), computed(one), hold(one, TOKENS)] == [200, TAIL, None]
    assert gpu_bytes(PDConfig(pd_role="cache", local_cpu=True)) == 0
    with pytest.raises(ConfigError, match="there is none"):
        engine(settings={"pd_role": "cache"})


@either_way
def test_entries_serve_engines_of_any_tp_and_pp(engine, site, layerwise):
    engines = [
        engine(alike(full(heads=2 // tp)), tp=tp, pp=pp, settings=site.settings(layerwise))
        for tp, pp in [(1, 1), (2, 1), (2, 2)]
    ]
    for seed, saver in enumerate(engines):
        assert computed(saver, tokens := prompt(seed, 200)) == 200
        assert [computed(other, tokens) for other in engines] == [TAIL] * 3


def test_an_embedded_ssd_outlives_its_engine(engine, tmp_path):
    settings = {"local_disk": str(tmp_path), "max_local_disk_size": 1, "max_local_cpu_size": "1MiB"}
    first = engine(settings=settings)
    computed(first)
    first.close()
    second = engine(settings=settings)
    assert computed(second) == TAIL
    assert second.cache["server"]["disk"]["hit_chunks"] == 6


@either_way
def test_only_what_the_prefix_cache_lacks_is_loaded(engine, site, layerwise):
    one = engine(settings=site.settings(layerwise), enable_prefix_caching=True)
    computed(one, TOKENS[:50])
    computed(engine(settings=site.settings(), max_num_batched_tokens=40))
    assert computed(one) == TAIL
    assert one.cache["loaded_tokens"] == WHOLE - 48
    site.holds(6)


@either_way
def test_a_prefillers_hit_is_sent_on_and_a_decoders_output_is_kept(engine, site, layerwise):
    prefiller, decoder = (engine(settings=site.settings(layerwise)) for _ in range(2))
    first = decoder.add(TOKENS, hold(prefiller, TOKENS), max_tokens=60)
    settle(prefiller, decoder)
    turn = [*first.all_token_ids, *prompt(1, 20)]
    second = prefiller.add(turn, {"disagg_spec": decoder.spec("r", flow="streamed")})
    assert decode(prefiller, decoder, turn, waiting_for("r")) == 1
    assert prefiller.computed[second.request_id] == len(turn) - 8 * CHUNK
    assert decoder.total("loaded_tokens") == 199 + len(turn) - 1


def test_a_transfer_that_fails_falls_back_on_the_cache(engine, site):
    decoder = engine(settings=site.settings(pd_progress_timeout_sec=0.2))
    computed(decoder)
    assert decode(decoder, decoder, TOKENS, waiting_for("r")) == TAIL


def test_a_layer_group_is_used_while_later_ones_still_load(engine, site):
    one = engine(settings=site.settings(True))
    computed(one)
    used, unpack, order = threading.Event(), Stream.unpack, []

    def slow(stream, kv, pool, region, *rest):
        if region.first_layer == 3:
            order.append(used.wait(WAIT_S))
        return unpack(stream, kv, pool, region, *rest)

    one.after_layer = lambda name: name == NAMES[0] and used.set()
    with mock.patch.object(Stream, "unpack", slow):
        request = one.add(TOKENS)
        step_until(lambda: one.computed[request.request_id], one)
    assert order == [True] and one.computed[request.request_id] == TAIL


@either_way
@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_a_corrupt_chunk_costs_a_recompute_and_spreads_nowhere(
    engine, site, monkeypatch, layerwise, policy
):
    specs, settings = alike(full(heads=1)), site.settings(layerwise)
    site.restart_without_ssd()  # A sound copy there would serve the second request.
    computed(engine(specs, tp=2, settings=settings))
    until(lambda: site.server.stats().ram.stored_chunks == 12)
    corrupt(site)
    # Each lookup is answered in the step that asks. A late one would find the recomputed chunks.
    monkeypatch.setattr(lookups, "LOOKUP_WAIT_S", WAIT_S)
    monkeypatch.setattr(Planner, "_has_one", lambda planner: True)
    one = engine(specs, tp=2, settings=settings, policy=policy, enable_prefix_caching=True)
    longer = TOKENS + prompt(1, 60)
    requests = [one.add(longer, max_tokens=2) for _ in range(2)]
    settle(one)
    assert [each.status for each in requests] == [RequestStatus.FINISHED_LENGTH_CAPPED] * 2
    assert one.cache["failed_loads"] and not one.cache["loaded_tokens"]
    fresh = engine(specs, tp=2, settings=settings)
    computed(fresh, longer)
    assert computed(fresh, longer) == len(longer) % CHUNK


def test_one_ranks_failed_load_keeps_every_rank_from_saving(engine, site):
    one = engine(
        alike(full(heads=1)), tp=2, settings=site.settings(True), enable_prefix_caching=True
    )
    computed(engine(alike(full(heads=1)), tp=2, settings=site.settings()))
    site.holds(12)
    longer = TOKENS + prompt(1, 60)
    with mock.patch.object(client(one), "load", side_effect=ConfigError("no")):
        request = one.add(longer)
        step_until(lambda: one.computed[request.request_id], one)
    one.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    settle(one)
    site.holds(12)
    assert computed(one, longer) == len(longer) - WHOLE  # nor did the prefix cache keep any


def test_a_model_that_skips_a_layers_hook_is_recomputed(engine, site):
    one = engine(settings=site.settings(True))
    computed(one)
    one.ranks[0].connector.wait_for_layer_load = lambda name: None
    assert computed(one) == TAIL + 200


@either_way
def test_an_ssd_entry_that_is_cut_between_lookup_and_load(engine, site, layerwise):
    one = engine(settings=site.settings(layerwise))
    computed(one)
    site.holds(6)
    load = client(one).load

    def late(*arguments, **keywords):
        site.server.close()
        for file in (site.folder / "chunks").iterdir():
            file.write_bytes(file.read_bytes()[:100])
        site.start()
        return load(*arguments, **keywords)

    with mock.patch.object(client(one), "load", late):
        assert computed(one) == 200 + TAIL * layerwise
    assert one.cache["failed_loads"] == 1


def test_a_server_that_is_away_gives_misses_and_is_found_again(engine, site):
    one = engine(settings=site.settings(pd_lease_sec=1))
    computed(one)
    site.holds(6)
    site.server.close()
    assert computed(one) == 200 and one.cache["server"] is None
    site.start()
    until(lambda: computed(one) == TAIL)
    stats = site.server.stats()  # a lookup that was answered too late has counted its hits too
    assert stats.disk.hit_chunks >= 6 and stats.ram.stored_chunks == 0


@pytest.fixture
def saves():
    """Has a call for each save that reaches a cache's client."""
    original = CacheTransfer.extend
    with mock.patch.object(CacheTransfer, "extend", autospec=True, side_effect=original) as spy:
        yield spy


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_a_lone_request_is_saved_only_after_its_first_token(engine, site, saves, max_tokens):
    one = engine(settings=site.settings(), max_num_batched_tokens=64)
    request = one.add(TOKENS, max_tokens=max_tokens)
    step_until(lambda: request.num_output_tokens, one)
    assert not saves.called
    one.step()
    site.holds(6)
    settle(one)
    assert computed(one) == TAIL


@pytest.mark.parametrize("event", ["abort", "pause", "company"])
def test_a_save_waits_no_longer_than_its_request_runs_alone(engine, site, saves, event):
    one = engine(
        settings=site.settings(), max_num_batched_tokens=66, long_prefill_token_threshold=64
    )
    request = one.add(TOKENS)
    step_until(lambda: request.num_computed_tokens, one)
    assert not saves.called
    if event == "abort":
        one.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    elif event == "pause":
        one.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    else:
        one.add([1])
    one.step()
    assert saves.called and not request.num_output_tokens


@pytest.mark.parametrize(("specs", "layerwise"), [(hybrid, False), (lambda: None, True)])
def test_windows_and_layers_are_saved_as_they_are_computed(engine, site, saves, specs, layerwise):
    one = engine(specs(), settings=site.settings(layerwise), max_num_batched_tokens=64)
    request = one.add(TOKENS)
    step_until(lambda: request.num_computed_tokens, one)
    assert saves.called


def test_blocks_stay_until_they_are_saved(engine, site):
    one = engine(settings=site.settings())
    with stalled(one):
        run(one.add(TOKENS), one)
        one.step()
        assert one.pool.get_num_free_blocks() < one.pool.num_gpu_blocks - 1
    settle(one)
    assert computed(one) == TAIL


@either_way
@begun_or_not
def test_a_preemption_calls_off_the_save(engine, site, layerwise, tokens):
    one = engine(settings=site.settings(layerwise))
    with stalled(one):
        request = one.add(TOKENS, max_tokens=5)
        step_until(lambda: request.num_output_tokens == tokens, one)
        assert one.scheduler.reset_prefix_cache(reset_running_requests=True)
        one.step()
    settle(one)
    computed(one)
    assert computed(one) == TAIL


@either_way
def test_a_preempted_request_loads_what_it_had_computed(engine, site, layerwise):
    one = engine(settings=site.settings(layerwise))
    request = one.add(TOKENS, max_tokens=40)
    step_until(lambda: request.num_tokens == 230, one)
    site.holds(7)
    assert one.scheduler.reset_prefix_cache(reset_running_requests=True)
    settle(one)
    assert one.cache["loaded_tokens"] == 7 * CHUNK


@pytest.mark.parametrize("loading", [False, True])
def test_an_abort_lets_go_of_the_hit(engine, site, loading):
    one = engine(settings=site.settings(pd_lease_sec=600))
    computed(one)
    with stalled(one):
        request = one.add(TOKENS)
        with site.server.loop.machine_lock():  # so that the answer misses this step
            one.step()
        if loading:
            step_until(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS, one)
        one.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    settle(one)
    site.holds(6)


def test_nothing_crosses_a_salt_an_adapter_a_dtype_or_an_override(engine, site, tmp_path):
    one = engine(settings=site.settings())
    for fields in [{}, {"cache_salt": "a"}, adapter(tmp_path, 1.0)]:
        assert [computed(one, **fields), computed(one, **fields)] == [200, TAIL]
    for options in [{"kv_dtype": "fp8"}, {"hf_overrides": {"sliding_window": 64}}]:
        assert computed(engine(settings=site.settings(), **options)) == 200


def reset(engine):
    return engine.scheduler.reset_prefix_cache(reset_connector=True)


def test_a_reset_clears_this_models_chunks_alone(engine, site):
    one, other = (engine(settings=site.settings(), kv_dtype=x) for x in ("auto", "fp8"))
    assert [computed(one), computed(other)] == [200, 200]
    assert reset(one)
    site.holds(6)
    assert [computed(one), computed(other), computed(one)] == [200, TAIL, TAIL]


@begun_or_not
def test_kv_from_before_a_reset_is_not_saved_after_it(engine, site, tokens):
    one = engine(settings=site.settings())
    with stalled(one):
        request = one.add(TOKENS, max_tokens=80)
        step_until(lambda: request.num_output_tokens == tokens, one)
        assert one.scheduler.reset_connector_cache()
    settle(one)
    site.holds(0)
    assert [computed(one), computed(one)] == [200, TAIL]


def test_a_reset_that_the_server_missed_is_made_up_for(engine, site):
    one = engine(settings=site.settings(pd_lease_sec=1))
    computed(one)
    site.holds(6)
    site.server.close()
    assert not reset(one)
    site.start()
    until(lambda: computed(one, prompt(1, 40)) < 40)
    assert computed(one) == 200


def test_a_reset_that_cannot_delete_fails_once_and_the_cache_goes_on(engine, site, monkeypatch):
    one = engine(settings=site.settings())
    computed(one)
    site.holds(6)
    monkeypatch.setattr("pdtransfer.cache.tiers.disk.Disk.delete", lambda disk, name: False)
    assert not one.scheduler.reset_prefix_cache(reset_connector=True)
    assert [computed(one), computed(one)] == [200, TAIL]


def test_data_parallel_ranks_get_folders_of_their_own(tiny_model):
    vllm = vllm_config(tiny_model, settings={"local_disk": "/cache"})
    vllm.kv_transfer_config.engine_id, vllm.parallel_config.data_parallel_index = "a_dp1", 1
    assert load_config(vllm).local_disk == "/cache/dp1"
