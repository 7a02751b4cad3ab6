"""Requests that wait for a seat, for blocks or for their prefill, on vLLM's own scheduler."""

import random
from unittest import mock

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from pdtransfer.integrations.vllm.scheduler import planner
from pdtransfer.integrations.vllm.seams import Seams
from tests.kit import prompt, until
from tests.vllm.flows import waiting_for
from tests.vllm.rig import (
    TOKENS,
    decode,
    hold,
    hybrid,
    live,
    run,
    settle,
    stalled,
    step_until,
    stream,
    take_blocks,
)

# Each of these takes 25 blocks.
LONG = {"a": prompt(3, 400), "b": prompt(4, 400)}
# No timer can be what ends a wait.
PATIENT = {"pd_lease_sec": 600, "pd_allocation_timeout_sec": 600}


def free_blocks(engine):
    return engine.pool.get_num_free_blocks()


def computed(engine, requests):
    return [engine.computed[each.request_id] for each in requests]


def resume(engine):
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)


def test_opposite_orders_wait_for_nothing(engine):
    prefiller, decoder = (engine(blocks=40, settings=PATIENT) for _ in range(2))
    specs = {name: decoder.spec(name, flow="streamed") for name in LONG}
    decodes = [decoder.add(LONG[name], waiting_for(name)) for name in "ab"]
    decoder.step()
    assert free_blocks(decoder) == 39
    # What waits for its prefill holds up no prompt that the decoder computes itself.
    run(decoder.add(prompt(5, 400)), decoder)
    for name in "ba":
        prefiller.add(LONG[name], {"disagg_spec": specs[name]})
    settle(prefiller, decoder)
    assert computed(decoder, decodes) == [1, 1]


@pytest.mark.parametrize("has_seam", [True, False])
def test_a_preempted_request_gives_the_decoders_blocks_back(engine, proxy, has_seam):
    prefiller = engine(max_num_batched_tokens=64, settings=PATIENT)
    other, decoder = engine(settings=PATIENT), engine(blocks=40, settings=PATIENT)
    stream(prefiller, decoder, LONG["a"], "a", proxy)
    first = decoder.add(LONG["a"], waiting_for("a"))
    prefiller.step()
    take_blocks(first, decoder)
    second = decoder.add(LONG["b"], hold(other, LONG["b"]))
    prefiller.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    assert prefiller.scheduler.reset_prefix_cache(reset_running_requests=True)
    with mock.patch.object(Seams, "can_unreserve", has_seam):
        run(second, prefiller, other, decoder)
    assert first.is_finished() != has_seam
    resume(prefiller)
    settle(prefiller, other, decoder)
    assert computed(decoder, [first, second]) == [1 if has_seam else 400, 1]
    assert proxy.next()["type"] == ("ProxyNotif" if has_seam else "ProxyFailure")
    assert proxy.is_silent()


def test_a_paused_decoder_starves_no_other(engine):
    prefiller, paused, other = (engine(blocks=64, settings=PATIENT) for _ in range(3))
    names = [f"r{number}" for number in range(8)]
    specs = [paused.spec(name, flow="streamed") for name in names]
    paused.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    waiting = []
    for number, spec in enumerate(specs):
        prefiller.add(prompt(number, 200), {"disagg_spec": spec})
        waiting.append(paused.add(prompt(number, 200), waiting_for(spec["req_id"])))
    stream(prefiller, other, LONG["a"])
    run(request := other.add(LONG["a"], waiting_for("r")), prefiller, paused, other)
    assert computed(other, [request]) == [1]
    resume(paused)
    settle(prefiller, paused, other)
    assert computed(paused, waiting) == [1] * 8


def test_an_abort_in_the_prefillers_queue_is_reported(engine, proxy):
    prefiller, decoder = engine(settings=PATIENT), engine(settings=PATIENT)
    stream(prefiller, decoder, TOKENS, "first")
    assert decode(prefiller, decoder, TOKENS, waiting_for("first")) == 1
    queued = stream(prefiller, decoder, TOKENS, proxy=proxy)
    prefiller.scheduler.finish_requests(queued.request_id, RequestStatus.FINISHED_ABORTED)
    assert decode(prefiller, decoder, TOKENS, waiting_for("r")) == len(TOKENS)
    assert proxy.next()["code"] == "cancelled"


def pause(engine, mode, clear_cache):
    """Do as vLLM's busy loop does: step until there is no work, and then finish the pause."""
    with mock.patch.object(engine.core, "_finish_pause"):
        engine.core.pause_scheduler("abort" if mode == "abort" else "keep", clear_cache)
    if mode == "wait":
        engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    step_until(lambda: not engine.scheduler.has_requests(), engine)
    if clear_cache:
        engine.core._reset_caches()
    engine.step()


@pytest.mark.parametrize("clear_cache", [True, False], ids=["clearing", "keeping"])
def test_a_pause_waits_for_no_transfer(engine, monkeypatch, clear_cache):
    monkeypatch.setattr(planner, "_PAUSE_GRACE_S", 0)
    prefiller = engine(max_num_batched_tokens=64, settings=PATIENT)
    decoder = engine(settings=PATIENT)
    for mode in ("abort", "wait", "keep"):
        specs = [decoder.spec(mode + name, flow="streamed") for name in "ab"]
        held = hold(prefiller, TOKENS)
        # The first is half sent, and the second is still in the prefiller's queue.
        for spec, tokens in zip(specs, LONG.values(), strict=True):
            prefiller.add(tokens, {"disagg_spec": spec})
        decodes = [decoder.add(LONG[name], waiting_for(mode + name)) for name in "ab"]
        prefiller.step()
        take_blocks(decodes[0], decoder)
        pause(decoder, mode, clear_cache)
        pause(prefiller, mode, clear_cache)
        for each in (prefiller, decoder):
            resume(each)
        assert decode(prefiller, decoder, TOKENS, held) == (len(TOKENS) if clear_cache else 1)
        if mode != "abort":
            is_kept = mode == "keep" and not clear_cache
            assert computed(decoder, decodes) == [1 if is_kept else 400, 1]


def test_a_pause_frees_the_blocks_of_a_request_that_is_loaded_but_has_not_run(engine):
    prefiller, decoder = engine(), engine()
    request = decoder.add(TOKENS, hold(prefiller, TOKENS))
    take_blocks(request, decoder)
    until(lambda: live(decoder, "receiver").loaded_tokens)
    pause(decoder, "keep", clear_cache=True)
    resume(decoder)
    settle(prefiller, decoder)
    assert computed(decoder, [request]) == [len(TOKENS)]


def test_the_caches_pins_on_old_windows_get_no_request_preempted(engine, site):
    one = engine(hybrid(), blocks=44, settings=site.settings(), max_num_batched_tokens=64)
    run(one.add(prompt(1, 100)), one)
    settle(one)
    with stalled(one), mock.patch.object(one.scheduler.connector.planner.cache, "offer") as offer:
        offer.return_value = 0
        request = one.add(prompt(2, 500))
        for _ in range(20):
            one.step()
        assert 0 < request.num_computed_tokens < 500
    run(request, one)
    assert not request.num_preemptions


@pytest.mark.parametrize("seed", [11])
def test_any_mix_of_flows_and_orders_is_loaded(engine, seed):
    """Small engines preempt one another's work, and no timer can be what frees them."""
    rng = random.Random(seed)
    specs = rng.choice([None, hybrid()])
    options = {"settings": PATIENT | {"pd_buffer_size": "256KiB"}, "max_num_batched_tokens": 96}
    options["scheduler_reserve_full_isl"] = rng.random() < 0.5
    options["long_prefill_token_threshold"] = rng.choice([0, 32])
    blocks = 64 if specs else 40
    prefillers = [engine(specs, blocks=blocks, **options) for _ in range(2)]
    decoders = [engine(specs, blocks=blocks, max_num_seqs=2, **options) for _ in range(2)]
    ports = {each: each.spec("", flow="streamed") for each in decoders}
    arrivals, held, decodes = [], [], []
    for number in range(24):
        tokens, name = prompt(number, rng.randint(2, 400)), f"r{number}"
        prefiller, decoder = rng.choice(prefillers), rng.choice(decoders)
        if rng.random() < 0.3:
            arrivals.append((prefiller, tokens, {"do_remote_decode": True}, decoder))
        else:
            spec = ports[decoder] | {"req_id": name}
            arrivals.append((prefiller, tokens, {"disagg_spec": spec}, None))
            arrivals.append((decoder, tokens, waiting_for(name), None))
    rng.shuffle(arrivals)

    def has_ended():
        for _ in range(min(len(arrivals), rng.randrange(4))):
            where, tokens, params, decoder = arrivals.pop()
            request = where.add(tokens, params)
            if decoder:
                held.append((where, request, decoder))
            elif where in decoders:
                decodes.append((where, request))
        for prefiller, request, decoder in [each for each in held if each[1].is_finished()]:
            held.remove((prefiller, request, decoder))
            reply = prefiller.replies[request.request_id]
            decodes.append((decoder, decoder.add(list(request.prompt_token_ids), reply)))
        return len(decodes) == 24 and all(request.is_finished() for _, request in decodes)

    step_until(has_ended, *prefillers, *decoders)
    settle(*prefillers, *decoders)
    assert [where.computed[request.request_id] for where, request in decodes] == [1] * 24
