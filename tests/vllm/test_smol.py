"""Two real servers with a real model. The answer of one server alone is the oracle."""

import dataclasses
from contextlib import closing

import anthropic
import openai
import pytest
import requests

from tests.kit import HOST, Proxy, free_port, until
from tests.proxy.openai_cases import CASES, MESSAGES, PROMPT, ask, stable
from tests.vllm import servers
from tests.vllm.flows import FLOWS, held, hold, sent, streamed, waiting_for
from tests.vllm.servers import BIN, SMOL, Process, Server, assert_same, fresh_id

pytestmark = [pytest.mark.timeout(600), pytest.mark.servers]

STORY = "The baker lit her ovens before dawn, and the street slowly woke up. " * 13 + "Then she"
LEASE_S = 15
# Each case takes seconds on a CPU, so the others are long tests.
QUICK_CASES = "stream with usage", "end on the first token", "logprobs", "n", "chat logprobs"


def secret(word):
    return f"My secret code word is {word}. Remember it. The code word is"


@pytest.fixture(scope="module")
def pair(smol_model, tmp_path_factory):
    logs = tmp_path_factory.mktemp("smol")
    flags = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    flags += "--enable-prompt-tokens-details", "--allowed-origins", '["http://a.example"]'
    stores = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    # No chunked prefill here: on the CPU, vLLM dies of it when a request has a seed.
    with (
        Server(
            smol_model, logs / "p.log", *flags, environment=stores, pd_lease_sec=LEASE_S
        ) as prefiller,
        Server(smol_model, logs / "d.log", *flags, environment=stores) as decoder,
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
    with decoder.loading(sent(flow, tokens)):
        assert_same(flow(prefiller, decoder, STORY, cache_salt=fresh_id()), story)
    # The ports were asked for with one token.
    assert decoder.computed() - computed <= 1 + tokens - sent(flow, tokens)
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
    with decoder.loading(expected["usage"]["prompt_tokens"]):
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


@pytest.mark.long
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
        with decoder.loading(story["usage"]["prompt_tokens"]):
            assert_same(router.complete(STORY, cache_salt=fresh_id()), story)
        taken = decoder.first_tokens()
        for fields in [{"min_tokens": 4}, {"logprobs": None}, {"temperature": 0.7, "top_p": 0.9}]:
            router.complete(STORY, cache_salt=fresh_id(), **fields)
        until(lambda: decoder.first_tokens() == taken + 3, "tokens that pass the router")
    until(lambda: prefiller.is_clean() and decoder.is_clean())


def client_of(server, kind=openai.OpenAI):
    url = server.url + "/v1" * (kind is openai.OpenAI)
    return kind(base_url=url, api_key="-", max_retries=0, timeout=servers.REQUEST_S)


def check_through_the_proxy(pair, proxy, answer, tokens=250, outcome="taken"):
    """`answer(server, salt)`. With a salt of its own, each call finds every cache empty."""
    prefiller, decoder = pair
    expected, loaded = answer(prefiller, {"cache_salt": fresh_id()}), decoder.loaded()
    first_tokens = decoder.first_tokens(outcome)
    assert answer(proxy, {"cache_salt": fresh_id()}) == expected
    until(lambda: decoder.loaded() >= loaded + tokens, "a load of the prompt")
    until(lambda: not tokens or decoder.first_tokens(outcome) > first_tokens, f"a token {outcome}")
    until(lambda: prefiller.is_clean() and decoder.is_clean())
    return expected


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=() if case.name in QUICK_CASES else pytest.mark.long)
        for case in CASES
    ],
)
def test_the_openai_client_cannot_tell_the_proxy_from_one_server(pair, proxy, case):
    def answer(server, salt):
        with client_of(server) as client:
            reply = ask(client, "m", dataclasses.replace(case, extra=case.extra | salt))
        if "n" in case.params and reply["usage"]:
            # One server counts the second sample's hit on the first's blocks as cached tokens.
            del reply["usage"]["prompt_tokens_details"]
        return reply

    # On a CPU vLLM has its old model runner, with which a seed's token is not handed over.
    outcome = "seed" if "seed" in case.params else "taken"
    expected = check_through_the_proxy(pair, proxy, answer, 250 * case.transfers, outcome)
    assert not case.transfers or "status" not in expected, f"{SMOL} does not support this case"


@pytest.mark.long
@pytest.mark.parametrize("stream", [False, True])
def test_responses_are_disaggregated_and_can_be_followed_up(pair, proxy, stream):
    def answer(server, salt):
        with client_of(server) as client:
            same = {"model": "m", "max_output_tokens": 8, "temperature": 0, "extra_body": salt}
            first = client.responses.create(input=PROMPT, stream=stream, **same)
            first = list(first)[-1].response if stream else first
            assert client.responses.retrieve(first.id).output_text == first.output_text != ""
            second = client.responses.create(input="Why?", previous_response_id=first.id, **same)
        return first.output_text, stable(first.usage.model_dump()), second.output_text

    check_through_the_proxy(pair, proxy, answer)


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_client_cannot_tell_the_proxy_from_one_server(pair, proxy, stream):
    def answer(server, salt):
        asked = {"model": "m", "system": "Be brief.", "messages": MESSAGES}
        options = {"max_tokens": 8, "extra_body": salt | {"temperature": 0}}
        with client_of(server, anthropic.Anthropic) as client:
            if stream:
                with client.messages.stream(**asked, **options) as events:
                    message = events.get_final_message()
            else:
                message = client.messages.create(**asked, **options)
            assert message.content[0].text
            return stable(message.model_dump()), client.messages.count_tokens(**asked)

    check_through_the_proxy(pair, proxy, answer)


@pytest.mark.long
def test_each_conversation_of_a_batch_is_disaggregated(pair, proxy):
    def answer(server, salt):
        other = [{"role": "user", "content": STORY}]
        body = {"model": "m", "messages": [MESSAGES, other], "max_tokens": 6, "temperature": 0}
        url = f"{server.url}/v1/chat/completions/batch"
        reply = requests.post(url, json=body | salt, timeout=servers.REQUEST_S)
        assert len(reply.json()["choices"]) == 2
        return stable(reply.json()["choices"])

    check_through_the_proxy(pair, proxy, answer, 500)


def test_routes_that_generate_nothing_are_relayed(pair, proxy):
    def answers(server):
        origin = {"Origin": "http://a.example", "Access-Control-Request-Method": "POST"}
        preflight = requests.options(f"{server.url}/v1/messages", headers=origin, timeout=30)
        tokens = requests.post(f"{server.url}/tokenize", json={"prompt": STORY}, timeout=30)
        version = requests.get(f"{server.url}/version", timeout=30)
        return preflight.headers["Access-Control-Allow-Origin"], tokens.json(), version.json()

    assert answers(proxy) == answers(pair[1])
    assert requests.post(f"{proxy.url}/reset_prefix_cache", timeout=30).status_code == 404


@pytest.mark.parametrize("api", ["completions", "messages", "responses"])
def test_a_request_is_followed_by_its_id(pair, proxy, api):
    name, salted = fresh_id(), fresh_id() + STORY
    body = {
        "completions": {"prompt": salted, "max_tokens": 2},
        "messages": {"messages": [{"role": "user", "content": salted}], "max_tokens": 2},
        "responses": {"input": salted, "max_output_tokens": 2},
    }[api] | {"model": "m", "stream": True}
    url, headers = f"{proxy.url}/v1/{api}", {"X-Request-Id": name}
    reply = requests.post(url, json=body, headers=headers, timeout=servers.REQUEST_S)
    assert reply.ok and reply.headers["X-Request-Id"] == name
    assert f"{pair[0].url} to {pair[1].url}" in reply.headers["Server-Timing"]
    for process in pair:
        process.says(name)
    proxy.says(f"id={name} prefiller={pair[0].url} decoder={pair[1].url} outcome=streamed")
