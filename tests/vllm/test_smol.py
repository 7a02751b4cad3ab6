"""Two real servers with a real model. The answer of one server alone is the oracle."""

import dataclasses
from contextlib import closing

import openai
import pytest

from tests.kit import HOST, Proxy, free_port, until
from tests.proxy.openai_cases import CASES, ask
from tests.vllm import servers
from tests.vllm.flows import FLOWS, held, hold, streamed, waiting_for
from tests.vllm.servers import BIN, SMOL, Process, Server, assert_same, fresh_id

pytestmark = [pytest.mark.timeout(600), pytest.mark.servers]

STORY = "The baker lit her ovens before dawn, and the street slowly woke up. " * 13 + "Then she"
LEASE_S = 15


def secret(word):
    return f"My secret code word is {word}. Remember it. The code word is"


@pytest.fixture(scope="module")
def pair(smol_model, tmp_path_factory):
    logs = tmp_path_factory.mktemp("smol")
    tools = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    # No chunked prefill here: on the CPU, vLLM dies of it when a request has a seed.
    with (
        Server(smol_model, logs / "p.log", *tools, pd_lease_sec=LEASE_S) as prefiller,
        Server(smol_model, logs / "d.log", *tools) as decoder,
    ):
        yield prefiller.ready(), decoder.ready()


@pytest.fixture(scope="module")
def story(pair):
    return pair[1].alone(STORY)


@pytest.fixture(scope="module")
def proxy(pair, tmp_path_factory):
    with servers.proxy(*pair, tmp_path_factory.mktemp("proxy") / "log") as proxy:
        yield servers.routing(proxy)


@pytest.mark.parametrize("flow", FLOWS)
def test_each_flow_loads_the_prompt_and_answers_as_one_server(pair, story, flow):
    prefiller, decoder = pair
    computed, tokens = decoder.computed(), story["usage"]["prompt_tokens"]
    with decoder.loading(tokens - 1):
        assert_same(flow(prefiller, decoder, STORY, cache_salt=fresh_id()), story)
    # The prompt's last token, and the one token with which the ports were asked for.
    assert decoder.computed() - computed <= 2
    until(lambda: prefiller.is_clean() and decoder.is_clean())


def test_lmcaches_proxy_gets_the_first_token_and_appends_it(pair):
    prefiller, decoder = pair
    prompt = list(range(1000, 1150))
    with closing(Proxy()) as proxy:
        spec = decoder.spec("1", proxy_host=HOST, proxy_port=proxy.port)
        params = {"disagg_spec": spec, "ret_first_tok": True}
        reply = prefiller.complete(prompt, params, max_tokens=1, return_token_ids=True)
        assert proxy.next()["req_id"] == "1"
    first = reply["kv_transfer_params"]["first_tok"]
    assert [first] == reply["choices"][0]["token_ids"]
    with decoder.loading(len(prompt) - 1):
        assert_same(decoder.complete([*prompt, first]), decoder.alone([*prompt, first]))
    until(decoder.is_clean)


@pytest.mark.parametrize("flow", [streamed, held])
def test_a_decode_request_that_is_retried_gets_its_own_answer(pair, flow):
    prefiller, decoder = pair
    salt, prompt = fresh_id(), secret("PINEAPPLE")
    expected = decoder.alone(prompt)
    assert "PINE" in expected["choices"][0]["text"]
    with decoder.loading(expected["usage"]["prompt_tokens"] - 1):
        if flow is held:
            params = hold(prefiller, prompt, cache_salt=salt)
            first = decoder.complete(prompt, params, cache_salt=salt)
        else:
            params = waiting_for(fresh_id())
            first = streamed(prefiller, decoder, prompt, params["pd_req_id"], cache_salt=salt)
    other = flow(prefiller, decoder, secret("ELEPHANT"), cache_salt=salt)
    assert "ELEPH" in other["choices"][0]["text"]
    assert_same(first, expected)
    assert_same(decoder.complete(prompt, params, cache_salt=salt), expected)


def test_a_decode_request_with_another_prompt_gets_its_own_answer(pair):
    prefiller, decoder = pair
    mismatches = decoder.metric("pdtransfer_failures_total", cause="mismatch")
    answer = decoder.complete(secret("PINEAPPLE"), hold(prefiller, secret("ELEPHANT")))
    assert_same(answer, decoder.alone(secret("PINEAPPLE")))
    until(lambda: decoder.metric("pdtransfer_failures_total", cause="mismatch") > mismatches)
    until(lambda: prefiller.is_clean() and decoder.is_clean())


def test_a_decode_request_that_is_late_gets_its_own_answer(pair):
    prefiller, decoder = pair
    expired = prefiller.metric("pdtransfer_failures_total", cause="timeout")
    params = hold(prefiller, secret("PINEAPPLE"))
    until(lambda: prefiller.metric("pdtransfer_failures_total", cause="timeout") > expired)
    until(prefiller.is_clean)
    held(prefiller, decoder, secret("ELEPHANT"))
    assert_same(decoder.complete(secret("PINEAPPLE"), params), decoder.alone(secret("PINEAPPLE")))


def test_a_decode_request_that_is_rejected_frees_the_prefiller(pair):
    prefiller, decoder = pair
    cancelled = prefiller.metric("pdtransfer_failures_total", cause="cancelled")
    params = hold(prefiller, secret("PINEAPPLE"))
    assert decoder.post(secret("PINEAPPLE"), params, max_tokens=10**6).status_code == 400
    until(lambda: prefiller.metric("pdtransfer_failures_total", cause="cancelled") > cancelled)
    until(prefiller.is_clean)


def test_vllm_router_serves_through_the_held_flow(pair, story, tmp_path):
    prefiller, decoder = pair
    port = free_port()
    command = [BIN / "vllm-router", "--vllm-pd-disaggregation", "--host", HOST, "--port", port]
    command += ["--prefill", prefiller.url, "--decode", decoder.url]
    command += ["--prometheus-host", HOST, "--prometheus-port", free_port()]
    with Process(command, port, tmp_path / "log") as router:
        router.ready()
        with decoder.loading(story["usage"]["prompt_tokens"] - 1):
            assert_same(router.complete(STORY, cache_salt=fresh_id()), story)
    until(lambda: prefiller.is_clean() and decoder.is_clean())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_openai_client_cannot_tell_the_proxy_from_one_server(pair, proxy, case):
    prefiller, decoder = pair
    # With its own salt, the case finds nothing in the decoder's prefix cache.
    case = dataclasses.replace(case, extra=case.extra | {"cache_salt": fresh_id()})

    def answer(server):
        url, timeout = f"{server.url}/v1", servers.REQUEST_S
        with openai.OpenAI(base_url=url, api_key="-", max_retries=0, timeout=timeout) as client:
            return ask(client, "m", case)

    expected, loaded = answer(prefiller), decoder.loaded()
    assert answer(proxy) == expected
    if case.transfers:
        assert "status" not in expected, f"{SMOL} does not support this case"
        until(lambda: decoder.loaded() > loaded + 250, "a load of the prompt")
    until(lambda: prefiller.is_clean() and decoder.is_clean())
