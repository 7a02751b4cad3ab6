"""The prefiller's token as the decoder's first, on vLLM's own scheduler and engine loop.

The prefiller always samples FIRST and the decoder OWN, so an answer shows who sampled what.
"""

import functools
import logging
from unittest import mock

import pytest
from msgspec import structs
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from pdtransfer import contract
from pdtransfer.engine.scheduler import courier as couriers
from pdtransfer.integrations.vllm import compat, seams
from pdtransfer.integrations.vllm.scheduler import hand_over, token_giver
from tests.kit import prompt, until
from tests.vllm import versions
from tests.vllm.flows import waiting_for
from tests.vllm.recurrent import KINDS
from tests.vllm.rig import NAMES, alike, full, hybrid, live, run, settle, step_until, take_blocks
from tests.vllm.servers import fresh_id

FIRST, OWN = 7, 5
TOKENS = [token % 49_000 for token in prompt(0, 200)]
FLOWS = ["streamed", "held"]
KINDS_OF_CACHE = ["full", "window", "state"]


class Pair:
    def __init__(self, prefiller, decoder):
        self.prefiller, self.decoder = prefiller, decoder
        prefiller.samples = FIRST

    def prefill(self, flow, tokens=TOKENS, **fields):
        """Return the decoder's params. A streamed request's prefill has not run yet."""
        if flow == "held":
            request = self.prefiller.add(tokens, {"do_remote_decode": True}, **fields)
            run(request, self.prefiller)
            return self.prefiller.replies[request.request_id]
        spec = self.decoder.spec(fresh_id(), flow="streamed")
        self.prefiller.add(tokens, {"disagg_spec": spec, "pd_hand_over": True}, **fields)
        return waiting_for(spec["req_id"])

    def begin(self, flow, tokens=TOKENS, max_tokens=3, **fields):
        params = self.prefill(flow, tokens, **fields)
        return self.decoder.add(tokens, params, max_tokens=max_tokens, **fields)

    def finish(self, request):
        """Return the answer that its client gets, and how many tokens of the prompt it computed."""
        run(request, self.prefiller, self.decoder)
        settle(self.prefiller, self.decoder)
        answer = self.answer(request)
        assert answer == list(request.output_token_ids)
        return answer, self.decoder.computed[request.request_id] - (len(answer) - 1)

    def serve(self, *arguments, **fields):
        return self.finish(self.begin(*arguments, **fields))

    def answer(self, request):
        self.decoder.read_outputs()
        outputs = self.decoder.outputs[request.request_id]
        return [token for output in outputs for token in output.new_token_ids]

    def failures(self):
        return live(self.prefiller, "sender").failures | live(self.decoder, "receiver").failures


@pytest.fixture
def apart(monkeypatch):
    """The schedulers cannot reach into their ranks, as when those are other processes."""
    monkeypatch.setattr(couriers, "RECEIVERS", {})


@pytest.fixture(params=["together", "apart"])
def either_way(request):
    if request.param == "apart":
        request.getfixturevalue("apart")


@pytest.fixture
def make(engine):
    def one(cache="full", tp=1, **options):
        options = {"has_loop": True, "tp": tp, "max_num_batched_tokens": 70} | options
        if cache != "state":
            return engine(
                hybrid(2 // tp) if cache == "window" else alike(full(heads=2 // tp)), **options
            )
        layer, attention = KINDS["mamba2"]._replace(tp=tp), full(48, heads=2 // tp)
        page_bytes = versions.spec_of(attention).page_size_bytes
        caches = options.get("enable_prefix_caching", False)
        state = layer.spec(48 if caches else 512, page_bytes, caches)
        return engine(alike(state) | {NAMES[2]: attention}, recurrent=layer, **options)

    return one


@pytest.fixture
def pair(make):
    return lambda *cache, **options: Pair(make(*cache, **options), make(*cache, **options))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(hand_over, "_PATIENCE_S", 0)
    monkeypatch.setattr(hand_over, "_PATIENCE_FOR_A_PREFILL_S", 0)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """No timer ends the wait for a token, unless a test asks for `impatient` too."""
    monkeypatch.setattr(hand_over, "_PATIENCE_S", 600)
    monkeypatch.setattr(hand_over, "_PATIENCE_FOR_A_PREFILL_S", 600)


def courier(engine):
    return engine.scheduler.connector.planner.hand_over._courier


@pytest.mark.parametrize("caching", [False, True], ids=["plain", "prefix caching"])
@pytest.mark.parametrize("cache", KINDS_OF_CACHE)
def test_the_decoder_computes_no_token_of_the_prompt(make, cache, caching):
    both = Pair(
        make(cache, enable_prefix_caching=caching), make(cache, 2, enable_prefix_caching=caching)
    )
    lengths = [2, 16, 17, 48, 49, 63, 64, 65, 96, 200]
    for flow in FLOWS:
        for length in lengths:
            served = both.serve(flow, TOKENS[:length], cache_salt=fresh_id())
            assert served == ([FIRST, OWN, OWN], 0), (flow, length)
    assert both.decoder.first_tokens == {"taken": 2 * len(lengths)}
    assert not both.failures()


@pytest.mark.parametrize("flow", FLOWS)
def test_a_token_passes_between_pipelines(pair, flow):
    assert pair("window", pp=2).serve(flow) == ([FIRST, OWN, OWN], 0)


@pytest.mark.parametrize("cache", ["full", "window"])
def test_a_held_request_costs_one_token_at_a_decoder_that_takes_none(make, cache):
    """Such a decoder asks as an earlier release does. The rig checks the window's oldest block."""
    both = Pair(make(cache, 2), make(cache, settings={"pd_hand_over": False}))
    lengths = [2, 17, 33, 62, 63, 64, 65, 97, 200]
    for length in lengths:
        assert both.serve("held", TOKENS[:length]) == ([OWN] * 3, 1), length
    assert both.decoder.first_tokens == {"off": len(lengths)}
    assert not both.failures()


def test_a_state_that_is_refused_once_is_stopped_short_for_a_while(make, monkeypatch):
    monkeypatch.setattr(token_giver, "_FIRST_PAUSE_S", 600)
    both = Pair(make("state", pp=2), make("state", settings={"pd_hand_over": False}))
    assert both.serve("held") == ([OWN] * 3, len(TOKENS))
    assert both.serve("held", TOKENS[:150]) == ([OWN] * 3, 1)


@pytest.mark.parametrize("cache", KINDS_OF_CACHE)
@pytest.mark.parametrize("flow", FLOWS)
def test_a_prefiller_that_gives_no_token_costs_one(make, flow, cache):
    both = Pair(make(cache, settings={"pd_hand_over": False}), make(cache))
    assert both.serve(flow) == ([OWN] * 3, 1)
    assert both.decoder.first_tokens == {"not_offered": 1}


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [({"logprobs": -1}, "logprobs"), ({"thinking_token_budget": 9}, "thinking_token_budget")],
)
def test_a_request_that_needs_its_own_first_step_costs_one_token(pair, settings, outcome):
    both = pair("state")
    for flow in FLOWS:
        assert both.serve(flow, settings=settings) == ([OWN] * 3, 1)
    assert both.decoder.first_tokens == {outcome: 2}


def test_a_seed_is_handed_over_only_where_the_runner_draws_by_position(pair):
    both = pair()
    is_old = compat.has_old_runner(both.decoder.scheduler.vllm_config)
    answer, _ = both.serve("held", settings={"seed": 1})
    assert (answer[0], both.decoder.first_tokens) == (
        (OWN, {"seed": 1}) if is_old else (FIRST, {"taken": 1})
    )


@pytest.mark.parametrize("flow", FLOWS)
def test_a_token_of_other_settings_is_not_taken(pair, flow):
    both = pair()
    others = [
        {"temperature": 0.5},
        {"top_k": 3},
        {"min_tokens": 2, "top_p": 0.9},
        {"logit_bias": {3: 1.0}},
        {"repetition_penalty": 1.2},
        {"allowed_token_ids": [OWN]},
    ]
    for settings in others:
        params = both.prefill(flow)
        request = both.decoder.add(TOKENS, params, max_tokens=3, settings=settings)
        assert both.finish(request) == ([OWN] * 3, 1), settings
    assert both.decoder.first_tokens == {"differs": len(others)}


@pytest.mark.parametrize(
    ("min_tokens", "settings", "first"),
    [
        (0, {"top_p": 0.9}, FIRST),
        (0, {"stop_token_ids": [FIRST]}, FIRST),
        (2, {}, FIRST),
        (2, {"top_p": 0.9}, OWN),
        (2, {"top_k": 5}, OWN),
        (2, {"stop_token_ids": [FIRST]}, OWN),
    ],
)
def test_a_routers_min_tokens_is_not_the_clients(pair, min_tokens, settings, first):
    both = pair()
    prefill = both.prefiller.add(
        TOKENS, {"do_remote_decode": True}, settings=settings | {"min_tokens": 1}
    )
    assert prefill.sampling_params.min_tokens == 0
    run(prefill, both.prefiller)
    params = both.prefiller.replies[prefill.request_id]
    settings = settings | {"min_tokens": min_tokens}
    request = both.decoder.add(TOKENS, params, max_tokens=3, settings=settings)
    assert both.finish(request)[0][0] == first


@pytest.mark.parametrize("flow", FLOWS)
def test_a_token_of_other_weights_or_of_another_prompt_is_not_taken(make, flow):
    both = Pair(make(settings={"pd_model_id": "other"}), make())
    assert both.serve(flow) == ([OWN] * 3, len(TOKENS))
    both = Pair(make(), make())
    request = both.decoder.add([*TOKENS[:-1], 9], both.prefill(flow), max_tokens=3)
    assert both.finish(request)[0] == [OWN] * 3


def test_a_held_token_that_a_client_has_changed_is_not_taken(pair):
    both = pair(settings={"pd_secret": "0123456789abcdef" * 2})
    stolen = both.prefill("held")
    both.finish(both.decoder.add(TOKENS, stolen))

    def changed(params, **fields):
        token = contract.RequestParams.read(params).first_token()
        return contract.token_text(structs.replace(token, **fields))

    forgeries = [
        lambda params: changed(params, token=9),
        lambda params: changed(params, seal=b""),
        lambda params: stolen["pd_first_token"],
        lambda params: params["pd_first_token"][:-8],
        lambda params: "é" * 10,
        lambda params: "A" * 100_000,
        lambda params: [7],
    ]
    for forge in forgeries:
        params = both.prefill("held")
        params["pd_first_token"] = forge(params)
        assert both.finish(both.decoder.add(TOKENS, params, max_tokens=2)) == ([OWN] * 2, 1)


def test_a_sealed_token_that_is_not_in_the_vocabulary_is_not_taken(pair):
    both = pair()
    both.prefiller.samples = 1 << 30
    assert both.serve("held") == ([OWN] * 3, 1)


@pytest.mark.parametrize(("cache", "cost"), [("full", 1), ("window", 200), ("state", 200)])
def test_a_token_that_is_lost_is_sampled_again(pair, impatient, cache, cost):
    both = pair(cache)
    with mock.patch.object(courier(both.prefiller), "post"):
        assert both.serve("streamed") == ([OWN] * 3, cost)
    assert both.decoder.first_tokens == {"late": 1}


def test_a_token_that_comes_after_its_kv_is_waited_for_and_counts_once(pair, either_way):
    both = pair("state")
    with mock.patch.object(courier(both.prefiller), "post") as post:
        request = both.begin("streamed")
        step_until(lambda: both.decoder.total("loaded_tokens"), both.prefiller, both.decoder)
    assert not both.decoder.step() and not both.answer(request)
    for _ in range(2):
        courier(both.prefiller).post(*post.call_args.args)
    assert both.finish(request) == ([FIRST, OWN, OWN], 0)


def test_a_token_goes_out_while_the_engine_is_inside_a_step(pair, either_way):
    """The decoder has seen the request, and takes no step until its client has the token."""
    both = pair()
    request = both.begin("streamed")
    both.decoder.step()
    step_until(lambda: both.answer(request), both.prefiller)
    assert request.status == RequestStatus.WAITING
    stats = both.decoder.outputs[request.request_id][0].prefill_stats
    assert (stats.num_external_cached_tokens, stats.num_computed_tokens) == (len(TOKENS), 0)
    assert both.finish(request) == ([FIRST, OWN, OWN], 0)


def test_a_full_decoder_keeps_a_token_until_it_has_room(make):
    both = Pair(make(), make(blocks=20, max_model_len=256))
    crowd = both.decoder.add(TOKENS[::-1], max_tokens=40)
    step_until(lambda: crowd.num_output_tokens, both.decoder)
    request = both.begin("streamed")
    taker = both.decoder.scheduler.connector.planner.hand_over.taker
    both.decoder.step()
    step_until(lambda: taker.has_token(request.request_id), both.prefiller)
    step_until(lambda: crowd.is_finished() or both.answer(request), both.decoder)
    assert crowd.is_finished()
    assert both.finish(request) == ([FIRST, OWN, OWN], 0)


@pytest.mark.parametrize("flow", FLOWS)
def test_of_two_requests_for_one_seat_the_second_keeps_its_token_until_its_turn(make, flow):
    both = Pair(make(), make(max_num_seqs=1))
    prompts = TOKENS[:50], TOKENS[50:100]
    params = [both.prefill(flow, tokens) for tokens in prompts]
    requests = [
        both.decoder.add(*each, max_tokens=20) for each in zip(prompts, params, strict=True)
    ]

    def one_has_ended():
        has_ended = any(request.is_finished() for request in requests)
        assert has_ended or not all(map(both.answer, requests))
        return has_ended

    step_until(one_has_ended, both.prefiller, both.decoder)
    assert [both.finish(request) for request in requests] == [([FIRST, *[OWN] * 19], 0)] * 2


@pytest.mark.parametrize("cache", KINDS_OF_CACHE)
@pytest.mark.parametrize("has_blocks", [False, True])
def test_a_load_that_fails_after_its_token_is_computed(pair, cache, has_blocks):
    both = pair(cache)
    request = both.begin("streamed")
    both.decoder.step()
    receiver = both.decoder.ranks[0].connector.worker.peers.ends["receiver"]
    if has_blocks:
        both.prefiller.step()
        take_blocks(request, both.decoder)
        receiver.release(request.kv_transfer_params["pd_req_id"])
    step_until(lambda: both.answer(request), both.prefiller)
    receiver.release(request.kv_transfer_params["pd_req_id"])
    assert both.finish(request) == ([FIRST, OWN, OWN], len(TOKENS))
    assert both.decoder.recomputed == len(TOKENS)


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(
    ("fields", "reason", "stop"),
    [
        ({"max_tokens": 1}, FinishReason.LENGTH, None),
        ({"settings": {"stop_token_ids": [FIRST]}}, FinishReason.STOP, FIRST),
        ({"tokens": [3] * 511}, FinishReason.LENGTH, None),
    ],
)
def test_a_token_may_end_its_request_and_the_prompt_is_still_cached(
    pair, flow, fields, reason, stop
):
    both = pair(enable_prefix_caching=True)
    request = both.begin(flow, **fields)
    assert both.finish(request) == ([FIRST], 0)
    (output,) = both.decoder.outputs[request.request_id]
    assert (output.finish_reason, output.stop_reason) == (reason, stop)
    assert not both.failures()
    again = both.decoder.add(list(request.prompt_token_ids))
    assert both.finish(again)[1] <= 16


@pytest.mark.parametrize("max_tokens", [1, 3])
def test_further_samples_wait_for_the_first_ones_kv_and_sample_their_own(pair, max_tokens):
    both = pair(enable_prefix_caching=True)
    add = functools.partial(
        both.decoder.add, TOKENS, both.prefill("streamed"), max_tokens=max_tokens
    )
    first, second = add("0_cmpl-x-0"), add("1_cmpl-x-0")
    assert both.finish(first) == ([FIRST, OWN, OWN][:max_tokens], 0)
    assert both.finish(second) == ([OWN] * max_tokens, len(TOKENS) % 16)
    assert both.decoder.first_tokens == {"taken": 1, "other_sample": 1}


@pytest.mark.parametrize("cache", KINDS_OF_CACHE)
@pytest.mark.parametrize("flow", FLOWS)
def test_a_decoder_that_has_the_prompt_waits_for_nothing(pair, flow, cache):
    both = pair(cache, enable_prefix_caching=True)
    run(both.decoder.add(TOKENS[:97]), both.decoder)
    assert both.serve(flow, TOKENS[:97]) == ([OWN] * 3, 1)
    assert both.decoder.first_tokens == {"own_cache": 1}
    assert not both.failures()


@pytest.mark.parametrize("has_blocks", [False, True])
def test_a_client_that_leaves_after_its_token_leaves_nothing_behind(pair, has_blocks):
    both = pair()
    request = both.begin("streamed")
    both.decoder.step()
    if has_blocks:
        both.prefiller.step()
        take_blocks(request, both.decoder)
    step_until(lambda: both.answer(request), both.prefiller)
    both.decoder.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    settle(both.prefiller, both.decoder)
    assert not both.failures()
    assert not both.prefiller.scheduler.connector.planner.hand_over.giver.owed


def test_a_client_that_leaves_before_its_token_leaves_nothing_behind(pair, either_way):
    decoder = pair().decoder
    request = decoder.add(TOKENS, waiting_for("r"))
    receiver = decoder.ranks[0].connector.worker.peers.ends["receiver"]
    until(lambda: len(receiver.machine.mailbox))
    decoder.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    settle(decoder)
    until(lambda: not (len(receiver.machine.mailbox) or courier(decoder)._machine.collections))


def test_a_prefiller_that_preempts_still_hands_over(pair):
    both = pair()
    request = both.begin("streamed")
    both.prefiller.step()
    take_blocks(request, both.decoder)
    assert both.prefiller.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert both.finish(request)[0] == [FIRST, OWN, OWN]


def test_a_paused_decoder_emits_nothing(pair):
    both = pair()
    request = both.begin("streamed")
    both.decoder.step()
    both.decoder.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    taker = both.decoder.scheduler.connector.planner.hand_over.taker
    step_until(lambda: taker.has_token(request.request_id), both.prefiller, both.decoder)
    assert not both.answer(request)
    both.decoder.scheduler.set_pause_state(PauseState.UNPAUSED)
    assert both.finish(request) == ([FIRST, OWN, OWN], 0)


def test_a_draining_pause_ends_though_a_failed_load_has_the_one_seat(make):
    decoder = make(max_num_seqs=1)
    one, other = Pair(make(), decoder), Pair(make(), decoder)
    failing, landing = one.begin("streamed"), other.begin("streamed", TOKENS[1:])
    for both, request in ((one, failing), (other, landing)):
        decoder.step()
        both.prefiller.step()
        take_blocks(request, decoder)
    receiver = decoder.ranks[0].connector.worker.peers.ends["receiver"]
    receiver.release(failing.kv_transfer_params["pd_req_id"])
    step_until(lambda: one.answer(failing), one.prefiller)
    decoder.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    step_until(lambda: failing.num_output_tokens, decoder)
    step_until(lambda: other.answer(landing), other.prefiller, decoder)
    decoder.scheduler.set_pause_state(PauseState.UNPAUSED)
    assert one.finish(failing)[0] == other.finish(landing)[0] == [FIRST, OWN, OWN]


def test_each_seam_fits_this_vllm(make):
    assert seams.hand_over_misfit(make().scheduler.vllm_config) is None


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (
            mock.patch.object(Scheduler, "finish_requests", lambda self, ids: None),
            "finish_requests",
        ),
        (mock.patch.object(seams, "_OUTPUT_FIELDS", seams._OUTPUT_FIELDS[1:]), "request_id is new"),
        (mock.patch.dict(seams._HAND_OVER_USES, {"v1.gone Thing.method": ""}), "is missing"),
    ],
)
def test_an_engine_whose_seam_has_changed_says_so_and_computes_the_token(
    make, caplog, change, said
):
    prefiller = make()
    with change, mock.patch.object(logging.getLogger("pdtransfer"), "handlers", [caplog.handler]):
        both = Pair(prefiller, make())
    assert "no first token is handed over" in caplog.text and said in caplog.text
    assert "sampling" in prefiller.spec("r") and "sampling" not in both.decoder.spec("r")
    assert both.serve("held") == ([OWN] * 3, 1)


def test_engines_that_sample_otherwise_tell_a_proxy_so(make):
    settings = [
        {},
        {},
        {"logprobs_mode": "raw_logits"},
        {"override_generation_config": {"top_k": 3}},
    ]
    digests = [make(**each).spec("r")["sampling"] for each in settings]
    assert digests[0] == digests[1] and len(set(digests)) == 3
