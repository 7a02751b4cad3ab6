"""Real servers of models with recurrent layers. A wrong state gives no error, only other tokens."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kit import HOST, Proxy, until
from tests.vllm import crowd, servers
from tests.vllm.flows import FLOWS, hold, sent, streamed
from tests.vllm.hits import check_hits
from tests.vllm.hybrids import make_hybrid
from tests.vllm.servers import Server, assert_same, fresh_id, token_ids

pytestmark = [pytest.mark.timeout(600), pytest.mark.servers, pytest.mark.long]

WATCHED = "--worker-cls", "tests.vllm.worker.WatchedWorker"
CHANNELS_FIRST = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
# A held call with several samples hands no token over, so its prefill stops short.
NO_TOKEN = {"n": 2, "temperature": 1}


@pytest.fixture(scope="module")
def granite(smol_model, tmp_path_factory):
    return make_hybrid("granite", tmp_path_factory.mktemp("granite"), smol_model)


@pytest.fixture(scope="module")
def pair(granite, tmp_path_factory):
    """The first has prefix caching, few blocks and layer-wise sends. The second has TP 2 and the
    other order of a convolution's state."""
    logs, steps = tmp_path_factory.mktemp("logs"), ("--max-num-batched-tokens", 200, *WATCHED)
    scarce, split = ("--num-gpu-blocks-override", 40), ("-tp", 2, "--no-enable-prefix-caching")
    with (
        Server(granite, logs / "1.log", *steps, *scarce, use_layerwise=True) as one,
        Server(granite, logs / "2.log", *steps, *split, ranks=2, environment=CHANNELS_FIRST) as two,
    ):
        yield one.ready(), two.ready()


@pytest.fixture(params=["1 to 2", "2 to 1"])
def sides(pair, request):
    return pair if request.param == "1 to 2" else pair[::-1]


def block_size(server):
    return int(server.labels("vllm:cache_config_info")["block_size"])


def come_to_rest(*engines):
    until(lambda: all(engine.is_clean() for engine in engines))


@pytest.mark.parametrize("flow", FLOWS)
def test_each_flow_between_unequal_ranks(sides, flow):
    (prefiller, decoder), block = sides, block_size(sides[0])
    for length in (1, 2, 3, 5, block, block + 1, block + 2, 2 * block + 1, 2 * block + 2, 700):
        ids = token_ids(length, length)
        with decoder.loading(sent(flow, length)):
            answer = flow(prefiller, decoder, ids, cache_salt=fresh_id())
        assert_same(answer, decoder.alone(ids))
    come_to_rest(*sides)
    assert not any(engine.metric("pdtransfer_failures_total") for engine in sides)


def test_the_state_after_the_last_token_would_be_caught(pair):
    decoder, prefiller = pair
    ids = token_ids(0, 100)
    params = hold(prefiller, ids, **NO_TOKEN)
    expected = decoder.alone(ids, max_tokens=1)  # its worker keeps the state after all 100
    with decoder.loading(99):
        answer = decoder.complete(ids, params, request_id="overshoot", max_tokens=1)
    with pytest.raises(AssertionError):
        assert_same(answer, expected, tolerance=1e-2)


def test_a_decoder_with_a_prefix_of_its_own_still_gets_the_whole_state(pair):
    decoder, prefiller = pair
    salt, ids, shared = fresh_id(), token_ids(1, 700), 2 * block_size(decoder)
    decoder.complete(ids[: shared + 1], cache_salt=salt)
    with decoder.loading(0):
        answer = streamed(prefiller, decoder, ids[: shared + 1], cache_salt=salt)
    assert_same(answer, decoder.alone(ids[: shared + 1]))
    with decoder.loading(len(ids) - shared):
        assert_same(streamed(prefiller, decoder, ids, cache_salt=salt), decoder.alone(ids))
    come_to_rest(*pair)


def test_lmcaches_proxy_gets_the_true_first_token_and_its_decoder_loads(sides):
    (prefiller, decoder), ids = sides, token_ids(20 + sides[0].ranks, 150)
    expected = decoder.alone(ids, return_token_ids=True)["choices"][0]["token_ids"]
    with contextlib.closing(Proxy()) as proxy:
        spec = decoder.spec(fresh_id(), proxy_host=HOST, proxy_port=proxy.port)
        reply = prefiller.complete(ids, {"disagg_spec": spec, "ret_first_tok": True}, max_tokens=1)
        assert [proxy.next()["type"] for _ in range(decoder.ranks)] == [
            "ProxyNotif"
        ] * decoder.ranks
    ids.append(reply["kv_transfer_params"]["first_tok"])
    assert ids[-1] == expected[0]
    with decoder.loading(150):
        assert_same(decoder.complete(ids), decoder.alone(ids))


def test_a_decoder_that_preempts_gives_the_same_answers(pair):
    decoder, prefiller = pair
    prompts = [token_ids(10 + i, 100) for i in range(6)]
    long = {"max_tokens": 300, "ignore_eos": True}
    preemptions = decoder.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(len(prompts)) as pool:
        expected = list(pool.map(lambda ids: prefiller.alone(ids, **long), prompts))
        holds = [hold(prefiller, ids, **long) for ids in prompts]
        with decoder.loading(6 * 100):
            answers = list(pool.map(lambda *x: decoder.complete(*x, **long), prompts, holds))
    assert decoder.metric("vllm:num_preemptions_total") > preemptions
    for answer, alone in zip(answers, expected, strict=True):
        assert_same(answer, alone)
    come_to_rest(*pair)


def test_a_failed_transfer_is_computed(sides):
    (prefiller, decoder), ids = sides, token_ids(3, 400)
    # All its chunks agree but the last. A token would be refused before any of them has moved.
    params = hold(prefiller, [*ids[:-2], 7, 7], **NO_TOKEN)
    with decoder.loading(0):
        assert_same(decoder.complete(ids, params), decoder.alone(ids))
    until(lambda: decoder.metric("pdtransfer_failures_total", cause="mismatch"))
    come_to_rest(*sides)


def test_through_the_proxy_and_its_canary(pair, tmp_path):
    status, said = servers.doctor(*pair)
    assert status == 0 and "canary: passed" in said, said
    with servers.proxy(*pair, tmp_path / "log") as proxy:
        servers.routing(proxy, pair[1])
        for count, ids in [(1, token_ids(4, 300)), (6, token_ids(5, 300))]:
            with pair[1].loading(300):
                answer = proxy.complete(ids, max_tokens=count)
            assert_same(answer, pair[1].alone(ids, max_tokens=count))
            assert answer["usage"]["prompt_tokens"] == 300


@pytest.mark.parametrize("with_faults", [False, True], ids=["to TP 2", "with faults"])
def test_many_kinds_of_request_at_once_get_one_servers_answers(pair, tmp_path, with_faults):
    prefiller, decoder = pair[::-1] if with_faults else pair
    with servers.proxy(prefiller, decoder, tmp_path / "log") as proxy:
        servers.routing(proxy, decoder)
        crowd.check_in_float32(prefiller, decoder, proxy, with_faults=with_faults)


def test_states_hit_from_ram_and_after_a_restart_from_the_ssd(granite, cache, tmp_path):
    with Server(granite, tmp_path / "log", *WATCHED, pd_cache_address=cache.address) as engine:
        check_hits(engine.ready(), cache, block_size(engine))


@pytest.mark.parametrize(("name", "dtype"), [("qwen", "bfloat16"), ("lfm2", "float32")])
def test_other_kinds_of_state_arrive_byte_for_byte(name, dtype, smol_model, tmp_path):
    model, flags = make_hybrid(name, tmp_path / name, smol_model), (*WATCHED, "--dtype", dtype)
    with (
        Server(model, tmp_path / "p.log", *flags, pd_compression="on") as prefiller,
        Server(model, tmp_path / "d.log", *flags) as decoder,
    ):
        block, _ = block_size(prefiller.ready()), decoder.ready()
        for flow in FLOWS:
            for length in (2, 3, block + 1, block + 2, 700):
                request = fresh_id()
                flow(
                    prefiller,
                    decoder,
                    token_ids(length, length),
                    request_id=request,
                    cache_salt=request,
                )
                tokens = sent(flow, length)
                left, got = (
                    each.rpc("prompt_kv", request, str(tokens)) for each in (prefiller, decoder)
                )
                assert got == left | {"taken": tokens} and len(got["layers"]) == 4
        _, said = servers.doctor(prefiller, decoder)
        is_compressed = prefiller.metric("pdtransfer_compression_ratio") > 1
        assert is_compressed == ("compression: a ratio of 1." in said) == (dtype == "bfloat16"), (
            said
        )
