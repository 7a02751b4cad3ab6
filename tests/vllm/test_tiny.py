"""Two real servers with a tiny sliding-window hybrid: one with TP 2 that uses the cache, and one
with TP 1 that sends layer by layer. Both prefill in short steps."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from tests.kit import HOST, free_port, until
from tests.vllm import crowd, servers
from tests.vllm.flows import FLOWS, held, hold, sent, staged, streamed, waiting_for
from tests.vllm.hits import check_hits
from tests.vllm.servers import BLOCK, CHUNK, Server, assert_same, fresh_id, token_ids

pytestmark = [pytest.mark.timeout(600), pytest.mark.servers]


@pytest.fixture(scope="module")
def pair(tiny_model, cache, tmp_path_factory):
    cached = {"pd_cache_address": cache.address}
    logs, steps = tmp_path_factory.mktemp("tiny"), ("--max-num-batched-tokens", 100)
    scarce = "--num-gpu-blocks-override", 56
    with (
        Server(tiny_model, logs / "1.log", *steps, *scarce, use_layerwise=True) as one,
        Server(tiny_model, logs / "2.log", *steps, "-tp", 2, ranks=2, **cached) as two,
    ):
        yield one.ready(), two.ready()


@pytest.fixture(params=["1 to 2", "2 to 1"])
def sides(pair, request):
    return pair if request.param == "1 to 2" else pair[::-1]


@pytest.fixture
def proxy(pair, tmp_path):
    with servers.proxy(*pair, tmp_path / "log") as proxy:
        yield servers.routing(proxy)


@pytest.mark.parametrize("flow", FLOWS)
def test_each_flow_between_unequal_ranks(sides, flow):
    prefiller, decoder = sides
    # Under the window of 96, and on each side of the edges of a block and of the window's blocks.
    for length in (2, 40, 255, 256, 257, 258, 421):
        ids = token_ids(length, length)
        with decoder.loading(sent(flow, length)):
            answer = flow(prefiller, decoder, ids, cache_salt=fresh_id())
        assert_same(answer, decoder.alone(ids))
    until(lambda: prefiller.is_clean() and decoder.is_clean())


def test_the_oracle_notices_one_other_token_outside_the_window(pair):
    ids = token_ids(0, 300)
    with pytest.raises(AssertionError):
        assert_same(pair[0].alone([7, *ids[1:]]), pair[0].alone(ids))


def test_layers_leave_in_groups(pair):
    """In the staged flow the pages are granted at once, so a group need not wait for the next."""
    prefiller, decoder = pair

    def batches():
        return prefiller.metric("pdtransfer_stage_seconds_count", stage="commit")

    def splits():
        before = batches()
        staged(prefiller, decoder, token_ids(1, 60), cache_salt=fresh_id())
        until(lambda: batches() >= before + decoder.ranks and prefiller.is_clean())
        return batches() > before + decoder.ranks

    until(splits, "more than one batch for one chunk")


@pytest.mark.parametrize("flow", [streamed, held])
def test_what_the_decoder_has_cached_does_not_cross_the_wire(sides, flow):
    prefiller, decoder = sides
    salt, ids, shared = fresh_id(), token_ids(2, 400), 4 * CHUNK
    with decoder.loading(shared + 1):
        flow(prefiller, decoder, ids[: shared + 1], cache_salt=salt)
    hits = prefiller.metric("vllm:prefix_cache_hits_total")
    skipped = decoder.metric("pdtransfer_skipped_chunks_total")
    with decoder.loading(len(ids) - shared):
        assert_same(flow(prefiller, decoder, ids, cache_salt=salt), decoder.alone(ids))
    assert prefiller.metric("vllm:prefix_cache_hits_total") == hits + shared
    assert decoder.metric("pdtransfer_skipped_chunks_total") == skipped + 4 * decoder.ranks
    until(lambda: prefiller.is_clean() and decoder.is_clean())


@pytest.mark.parametrize("flow", FLOWS)
def test_a_prompt_that_the_decoder_has_whole_leaves_nothing_behind(pair, flow):
    prefiller, decoder = pair
    salt, ids = fresh_id(), token_ids(3, 4 * BLOCK + 1)
    expected = decoder.complete(ids, cache_salt=salt)
    done = prefiller.metric("pdtransfer_completed_requests_total", role="sender")
    assert_same(flow(prefiller, decoder, ids, cache_salt=salt), expected)
    until(lambda: prefiller.metric("pdtransfer_completed_requests_total", role="sender") > done)
    until(lambda: prefiller.is_clean() and decoder.is_clean())


@pytest.mark.long
def test_a_decoder_that_preempts_gives_the_same_answers(pair):
    decoder, prefiller = pair
    prompts = [token_ids(10 + i, 100) for i in range(6)]
    long = {"max_tokens": 200, "ignore_eos": True}
    preemptions = decoder.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(len(prompts)) as pool:
        expected = list(pool.map(lambda ids: prefiller.alone(ids, **long), prompts))
        holds = [hold(prefiller, ids, **long) for ids in prompts]
        with decoder.loading(6 * 100):
            answers = list(pool.map(lambda *x: decoder.complete(*x, **long), prompts, holds))
    assert decoder.metric("vllm:num_preemptions_total") > preemptions
    for answer, alone in zip(answers, expected, strict=True):
        assert_same(answer, alone, 1e-3)
    until(lambda: prefiller.is_clean() and decoder.is_clean())


@pytest.mark.parametrize(
    "with_faults",
    [
        pytest.param(False, id="to TP 2", marks=pytest.mark.long),
        pytest.param(True, id="with faults"),
    ],
)
def test_many_kinds_of_request_at_once_get_one_servers_answers(pair, tmp_path, with_faults):
    """The faults are lost KV, clients that leave, and a decoder that has too few blocks."""
    prefiller, decoder = pair[::-1] if with_faults else pair
    preemptions = decoder.metric("vllm:num_preemptions_total")
    with servers.proxy(prefiller, decoder, tmp_path / "log") as proxy:
        servers.routing(proxy, decoder)
        # These answers together outgrow the blocks of the decoder that has few.
        long = {name: {"max_tokens": 200, "ignore_eos": True} for name in "ab" if with_faults}
        crowd.check_in_float32(prefiller, decoder, proxy, with_faults=with_faults, **long)
    assert (decoder.metric("vllm:num_preemptions_total") > preemptions) == with_faults


def test_min_tokens_keeps_a_first_token_from_ending_the_answer(pair, proxy):
    ids = token_ids(11, 40)
    first = pair[0].alone(ids, return_token_ids=True)["choices"][0]["token_ids"][0]
    fields = {"stop_token_ids": [first], "min_tokens": 3}
    expected = pair[0].alone(ids, **fields)
    assert_same(proxy.complete(ids, cache_salt=fresh_id(), **fields), expected)
    assert_same(held(*pair, ids, cache_salt=fresh_id(), **fields), expected)


def test_windows_hit_from_ram_and_after_a_restart_from_the_ssd(pair, cache):
    check_hits(pair[1], cache, CHUNK)


def test_bad_params_cost_only_a_recompute(pair):
    server, ids = pair[1], token_ids(4, 50)
    expected, spec = server.alone(ids), server.spec("x")
    for params in [
        {"disagg_spec": 7},
        {"disagg_spec": {}},
        {"disagg_spec": spec | {"req_id": ["a"]}},
        {"disagg_spec": spec | {"flow": "held"}},
        {"disagg_spec": spec | {"receiver_init_port": "9" * 5000}},
        {"disagg_spec": spec | {"receiver_alloc_port": [None, {}]}},
        {"disagg_spec": spec | {"proxy_port": -1}},
        {"do_remote_prefill": True},
        {"do_remote_prefill": True, "remote_host": HOST, "remote_block_ids": [1]},
        waiting_for(5),
        waiting_for("x" * 10_000),
        waiting_for(fresh_id()) | {"pd_sources": "here"},
        waiting_for(fresh_id()) | {"pd_sources": [[HOST, 0]]},
        waiting_for(fresh_id()) | {"pd_sources": [[HOST, free_port()]]},
    ]:
        assert_same(server.complete(ids, params, cache_salt=fresh_id()), expected)
    until(server.is_clean)


def test_the_canary_passes_between_unequal_ranks(sides):
    status, said = servers.doctor(*sides)
    assert status == 0 and "canary: passed" in said and "GB/s" in said, said


def test_a_client_that_leaves_frees_both_sides(pair, proxy):
    prefiller, decoder = pair
    body = json.dumps({"model": "m", "prompt": token_ids(5, 300)})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json"
    prefiller.signal(signal.SIGSTOP)
    try:
        with socket.create_connection((HOST, urlsplit(proxy.url).port)) as client:
            client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            until(lambda: decoder.metric("vllm:kv_cache_usage_perc"), "blocks that wait for KV")
        until(decoder.is_clean)
    finally:
        prefiller.signal(signal.SIGCONT)
    ids = token_ids(6, 300)
    servers.routing(proxy, decoder)
    with decoder.loading(300):
        assert_same(proxy.complete(ids), decoder.alone(ids))
    until(lambda: prefiller.is_clean() and decoder.is_clean())


@pytest.mark.long
def test_the_prefiller_is_killed_in_mid_request_and_restarted(pair, proxy):
    prefiller, decoder = pair
    waiting, kept, later = (token_ids(seed, 300) for seed in (7, 8, 9))
    params = hold(prefiller, kept)
    prefiller.signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(proxy.complete, waiting)
        until(lambda: decoder.metric("vllm:kv_cache_usage_perc"), "blocks that wait for KV")
        prefiller.kill()
        prefiller.start()
        assert_same(answer.result(), decoder.alone(waiting))
    assert_same(decoder.complete(kept, params), decoder.alone(kept))
    until(decoder.is_clean)

    prefiller.ready()
    servers.routing(proxy, decoder)
    with decoder.loading(300):
        assert_same(proxy.complete(later), decoder.alone(later))
    with prefiller.loading(300):
        assert_same(streamed(decoder, prefiller, kept), decoder.alone(kept))
