"""Real vLLM on one GPU. Each check compares the KV's bytes in two engines' own blocks."""

import operator
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from statistics import fmean

import pytest

from pdtransfer.proxy.fleet.agreement import distance_of, top_logprobs
from tests.gpu.conftest import GpuServer
from tests.gpu.models import VOCABULARY, WINDOW, make_model
from tests.kit import prompt, until
from tests.vllm import crowd, servers
from tests.vllm.flows import FLOWS, held, hold, sent, streamed
from tests.vllm.servers import assert_same, fresh_id

pytestmark = pytest.mark.timeout(600)

CHUNK = 256
# Around the edges of a block, a chunk, the window and a prefill step.
LENGTHS = [2, 17, 65, 66, 256, 257, 258, WINDOW, WINDOW + 1, WINDOW + 19, 2049, 2050, 3000, 9000]
# In one crowd of twelve, even a third undivided run is further from two than they are apart.
CROWDS = 4
LLAMA = pytest.mark.engines("llama-prefiller", "llama-decoder")
HYBRID = pytest.mark.engines("hybrid-prefiller", "hybrid-decoder")


def tokens(length):
    return [token % VOCABULARY for token in prompt(fresh_id(), length)]


def pair(kind, decoder=None):
    mark = pytest.mark.engines(f"{kind}-prefiller", f"{decoder or kind}-decoder")
    return pytest.param(kind, marks=mark)


def check_transfer(flow, prefiller, decoder, ids, name="", **fields):
    """The decoder took each token that was sent, and got the prefiller's bytes for it."""
    name += fresh_id()
    answer = flow(prefiller, decoder, ids, request_id=name, **fields)
    count = sent(flow, len(ids))
    left, got = (engine.kv(name, count) for engine in (prefiller, decoder))
    assert got["taken"] == count
    assert got["layers"] == left["layers"], f"other KV, for {len(ids)} tokens"
    return answer


def each(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def taken(engine, ids, **fields):
    """Run a plain request, and return how many tokens it did not compute."""
    name = fresh_id()
    engine.complete(ids, request_id=name, **fields)
    return engine.kv(name)["taken"]


def forget_prefixes(engine):
    until(engine.is_clean)
    until(lambda: engine.reset(), "a reset of the prefix cache")


@LLAMA
def test_vllm_runs_as_it_comes_and_use_layerwise_leaves_a_decoder_its_graphs(engines):
    for engine in engines:
        facts = engine.rpc("engine_facts")
        print(facts)
        assert facts["runner"] == "vllm.v1.worker.gpu.model_runner"
        assert facts["async"] and facts["graphs"].startswith("FULL")


@pytest.mark.engines("window-decoder", "draft-decoder")
def test_the_models_are_what_they_are_called(engines):
    window, draft = (engine.rpc("engine_facts") for engine in engines)
    assert (window["windows"], draft["layers"]) == ([0, WINDOW - 1], 5)


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(
    "kind",
    [*map(pair, ["llama", "fp8", "mixed", "mla", "window", "draft"]), pair("layerwise", "llama")],
)
def test_the_decoder_gets_the_prefillers_bytes(engines, kind, flow):
    each(lambda length: check_transfer(flow, *engines, tokens(length)), LENGTHS)
    until(lambda: all(engine.is_clean() for engine in engines))
    assert bool(engines[0].metric("pdtransfer_saved_bytes_total")) == (kind == "window")
    assert not any(engine.metric("pdtransfer_failures_total") for engine in engines)


@HYBRID
@pytest.mark.parametrize("flow", FLOWS)
def test_the_decoder_gets_the_prefillers_recurrent_states(engines, flow):
    facts = engines[1].rpc("engine_facts")
    print(facts)
    block = facts["block"]
    assert facts["states"] == 3
    lengths = [3, 258, block, block + 1, block + 2, 2 * block + 1, 2050, 9000]
    each(lambda length: check_transfer(flow, *engines, tokens(length)), lengths)
    until(lambda: all(engine.is_clean() for engine in engines))
    assert not any(engine.metric("pdtransfer_failures_total") for engine in engines)


@HYBRID
def test_a_decoder_goes_on_from_a_state_as_an_undivided_engine_does(engines):
    """Up to rounding, since a prefill and a step of decoding run other kernels."""
    ids, fields = tokens(700), {"logprobs": 10}
    answer = check_transfer(streamed, *engines, ids, **fields)
    distance = distance_of(top_logprobs(answer), top_logprobs(engines[1].alone(ids, **fields)))
    print(distance)
    assert distance < 0.1


@LLAMA
def test_the_logprobs_are_those_of_an_engine_that_takes_the_same_steps(engines):
    ids = tokens(10 * 64 + 1)
    answer = check_transfer(held, *engines, ids)
    assert_same(answer, engines[0].alone(ids), tolerance=0)


def new_crowd(engines, proxy):
    prompts = (tokens(length) for length in range(500, 1000, 20))
    users = crowd.Crowd(*engines, proxy, prompts, seed={"seed": 3, "temperature": 1} | crowd.LONG)
    for fields in users.requests.values():
        fields["ignore_eos"] = True  # The engines' own `post` adds it, and the proxy's does not.
    return users


def answers_to(users, decoder):
    """Return each kind's answers in each flow, first without faults and then with them."""
    taken, computed = decoder.first_tokens(), decoder.computed()
    answers = users.served()
    until(lambda: decoder.first_tokens() == taken + len(answers), "each token to be taken")
    assert decoder.computed() == computed
    answers = [*answers.items(), *users.served(with_faults=True).items()]
    until(decoder.is_clean)
    return [(name, answer) for (_, name), answer in answers]


def distance(one, other):
    """Compare up to the first token that differs, which need not be the likeliest."""
    ids = [answer["choices"][0]["token_ids"] for answer in (one, other)]
    places = 1 + len(list(takewhile(bool, map(operator.eq, *ids))))
    return distance_of(top_logprobs(one)[:places], top_logprobs(other)[:places])


@pytest.mark.engines("invariant-prefiller", "invariant-decoder")
def test_many_kinds_of_request_get_exactly_one_engines_answers(engines, tmp_path):
    prefiller, decoder = engines
    with servers.proxy(*engines, tmp_path / "log") as proxy:
        for _ in range(CROWDS):
            users = new_crowd(engines, servers.routing(proxy, decoder))
            expected = users.alone(prefiller)
            for name, answer in answers_to(users, decoder):
                assert crowd.exact_part(answer) == crowd.exact_part(expected[name]), name
                assert crowd.logprobs(answer) == crowd.logprobs(expected[name]), name


@pytest.mark.parametrize("kind", [*map(pair, ["llama", "window", "draft", "hybrid"])])
def test_many_kinds_of_request_differ_no_more_than_two_undivided_runs_do(engines, kind, tmp_path):
    """Rounding depends on the batch. So one run takes its requests at once, and one in turn."""
    prefiller, decoder = engines
    own, ours = [], []
    with servers.proxy(*engines, tmp_path / "log") as proxy:
        for _ in range(CROWDS):
            users = new_crowd(engines, servers.routing(proxy, decoder))
            in_turn = {name: decoder.alone(**fields) for name, fields in users.requests.items()}
            runs = users.alone(prefiller), in_turn
            answers = answers_to(users, decoder)
            for name in users.requests:
                undivided = [run[name] for run in runs]
                divided = [answer for its_name, answer in answers if its_name == name]
                if top_logprobs(undivided[0]):
                    own.append(distance(*undivided))
                    ours += [min(distance(x, answer) for x in undivided) for answer in divided]
                # A tie may part any one answer, but a lost setting would part all of a kind.
                starts = [x["choices"][0]["token_ids"][:2] for x in undivided]
                assert any(x["choices"][0]["token_ids"][:2] in starts for x in divided), name
    until(prefiller.is_clean)
    print(f"{kind}: {fmean(ours):.4f} nats from an undivided run, which has {fmean(own):.4f}")
    assert fmean(ours) <= max(fmean(own), 1e-4) < 1  # Even float32 rounds by that much.


@LLAMA
def test_one_corrupted_block_fails_both_checks(engines):
    with pytest.raises(AssertionError, match="other KV"):
        check_transfer(held, *engines, tokens(9000), name="corrupt")
    ids = tokens(10 * 64 + 1)
    answer = held(*engines, ids, request_id=f"corrupt{fresh_id()}")
    with pytest.raises(AssertionError):
        assert_same(answer, engines[0].alone(ids), tolerance=0)


@pytest.mark.engines("layerwise-prefiller", "llama-decoder")
def test_layers_leave_in_groups(engines):
    prefiller, staged = engines[0], FLOWS[0]

    def batches():
        until(prefiller.is_clean)
        return prefiller.metric("pdtransfer_stage_seconds_count", stage="commit")

    def splits():
        before = batches()
        check_transfer(staged, *engines, tokens(2000))
        return until(lambda: batches() - before) > 1

    until(splits, "more than one batch for one step")


@LLAMA
def test_an_adapter_pairs_from_two_folders_and_shares_nothing_with_the_base_model(engines):
    ids = tokens(1000)
    base = check_transfer(streamed, *engines, ids)
    tuned = check_transfer(streamed, *engines, ids, model="tuned")
    assert base["choices"][0]["logprobs"] != tuned["choices"][0]["logprobs"]
    assert engines[0].kv(tuned["id"].removeprefix("cmpl-"))["taken"] == 0


@LLAMA
def test_a_decoder_that_preempts_under_load(engines):
    decoder = engines[1]
    before = decoder.metric("vllm:num_preemptions_total")

    def user(flow):
        answer = check_transfer(flow, *engines, tokens(700), max_tokens=300)
        assert answer["usage"]["completion_tokens"] == 300

    each(user, [streamed, held] * 16)
    assert decoder.metric("vllm:num_preemptions_total") > before
    until(lambda: all(engine.is_clean() for engine in engines))


@pytest.mark.engines("llama-prefiller", "cached-prefiller")
@pytest.mark.parametrize("order", [1, -1], ids=["layer-wise load", "asynchronous load"])
def test_one_engine_gets_anothers_bytes_from_the_cache(engines, order):
    writer, reader = engines[::order]
    for length in (CHUNK + 1, CHUNK + 9, 3000, 9000):
        ids, whole = tokens(length), (length - 1) // CHUNK * CHUNK
        first, second = fresh_id(), fresh_id()
        writer.complete(ids, request_id=first)
        forget_prefixes(writer)  # which waits for its saves
        reader.complete(ids, request_id=second)
        assert reader.kv(second, whole) == writer.kv(first, whole) | {"taken": whole}
    assert not reader.metric("pdtransfer_cache_failed_loads_total")


@pytest.mark.parametrize(
    "kind",
    [pytest.param(x, marks=pytest.mark.engines(f"{x}-prefiller")) for x in ("window", "hybrid")],
)
def test_a_hit_in_the_cache_gives_the_logprobs_of_one_in_vllms_own(engines, kind):
    (engine,) = engines
    chunk = engine.rpc("engine_facts")["block"] if kind == "hybrid" else CHUNK
    for chunks in (1, 3, 9):
        ids, names = tokens(chunks * chunk + 9), [fresh_id(), fresh_id()]
        engine.complete(ids)
        own = engine.complete(ids, request_id=names[0])
        forget_prefixes(engine)
        assert_same(engine.complete(ids, request_id=names[1]), own, tolerance=0)
        first, second = (engine.kv(name, len(ids)) for name in names)
        assert first == second and second["taken"] == chunks * chunk
    assert not engine.metric("pdtransfer_cache_failed_loads_total")


@pytest.mark.engines("cached-prefiller", "llama-prefiller")
def test_what_an_engine_saves_while_it_preempts_is_right(engines):
    writer, reader = engines
    prompts = {fresh_id(): tokens(3 * CHUNK + 1) for _ in range(32)}
    each(lambda name: writer.complete(prompts[name], request_id=name, max_tokens=300), prompts)
    assert writer.metric("vllm:num_preemptions_total")
    forget_prefixes(writer)
    for name, ids in prompts.items():
        reader.complete(ids, request_id=name)
        assert reader.kv(name) == writer.kv(name) | {"taken": 3 * CHUNK}


@pytest.mark.engines("cached-prefiller")
def test_an_engine_that_wakes_keeps_its_cache_only_with_the_same_weights(engines):
    (engine,), ids = engines, tokens(1000)
    assert taken(engine, ids) == 0
    until(engine.is_clean)
    engine.call("sleep?level=1")
    engine.call("wake_up")
    assert taken(engine, ids) == 3 * CHUNK

    def sleep_and_reload(*changes):
        until(engine.is_clean)
        engine.call("sleep?level=2")
        engine.call("wake_up?tags=weights")
        engine.rpc("reload_weights")
        for change in changes:
            engine.rpc("shift_norm", change)
        engine.call("wake_up?tags=kv_cache")

    sleep_and_reload("2")
    assert taken(engine, ids) == 0
    sleep_and_reload()
    assert taken(engine, ids) == 3 * CHUNK


@pytest.mark.parametrize("kind", [*map(pair, ["mla", "draft", "hybrid"])])
def test_a_change_that_vllm_never_hears_of_parts_a_pair_until_both_have_it(engines, kind):
    (prefiller, decoder), name = engines, fresh_id()
    for amount in ("1", "-1"):
        decoder.rpc("shift_norm", amount)
        # A refused token would stop a recurrent model's hand-overs, so none is offered.
        ids = tokens(1000)
        decoder.complete(ids, hold(prefiller, ids, n=2, temperature=1), request_id=name + amount)
        assert decoder.kv(name + amount, 1000)["taken"] == 0
        prefiller.rpc("shift_norm", amount)
        check_transfer(held, *engines, tokens(1000))


@pytest.mark.engines("window-prefiller", "window-decoder")
def test_engines_pair_only_while_their_weights_are_the_same(engines, fleet):
    (prefiller, decoder), ids, name = engines, tokens(1000), fresh_id()
    check_transfer(held, *engines, ids)
    other = str(fleet.model("window", 1))
    decoder.rpc("reload_weights", weights_path=other)
    forget_prefixes(decoder)
    held(*engines, ids, request_id=name)
    assert decoder.kv(name)["taken"] == 0
    assert "the engines compute different KV: weights is" in prefiller.log.read_text()
    prefiller.rpc("reload_weights", weights_path=other)
    for engine in engines:
        forget_prefixes(engine)
    check_transfer(held, *engines, ids)


@pytest.mark.engines("layerwise-prefiller", "llama-decoder")
def test_a_prefiller_is_killed_in_mid_request(engines, tmp_path):
    (prefiller, decoder), ids = engines, tokens(9000)
    with servers.proxy(*engines, tmp_path / "log") as proxy, ThreadPoolExecutor() as pool:
        servers.routing(proxy).complete(tokens(300))
        until(decoder.is_clean)
        prefiller.signal(signal.SIGSTOP)
        answer = pool.submit(proxy.complete, ids, ignore_eos=True)
        until(lambda: decoder.metric("vllm:kv_cache_usage_perc"), "blocks that wait for KV")
        prefiller.kill()
        assert_same(answer.result(), decoder.alone(ids), tolerance=0)
    until(decoder.is_clean)


def test_with_no_memory_flags_an_engine_prefills_its_longest_prompt(fleet):
    """It takes the whole GPU, so it comes last. Its two pools are larger than vLLM's margin."""
    fleet.stop()
    model = make_model(fleet.folder / "wide", "wide", has_weights=False)
    log = fleet.folder / "wide.log"
    with GpuServer(model, log, "--load-format", "dummy", pd_buffer_size="4GiB") as engine:
        engine.ready()

        def prefill(length):  # the watching worker's own tensors would count against the margin
            answer = engine.complete(
                tokens(length), request_id=f"unwatched{fresh_id()}", max_tokens=1
            )
            assert answer["usage"]["prompt_tokens"] == length

        prefill(32767)
        each(prefill, [4000] * 16)
        facts = engine.rpc("engine_facts")
        print(facts)
        assert facts["used"] > 0.85
