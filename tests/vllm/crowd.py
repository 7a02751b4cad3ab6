"""Many kinds of request at once through a pair of servers, beside one server's own answers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from pdtransfer.core import messages as wire
from tests.kit import ask, until
from tests.vllm.flows import held, hold
from tests.vllm.servers import REQUEST_S, fresh_id, token_ids

LONG = {"max_tokens": 24, "ignore_eos": True}
# Several tokens may have one text.
AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def kinds(first, word):
    """Return settings by name. An answer begins with the token `first`, whose text is `word`."""
    return {
        "plain": LONG,
        "no logprobs": {"logprobs": None},
        "one token": {"max_tokens": 1},
        "two tokens": {"max_tokens": 2},
        # Each of these would repeat its first token, if the decoder did not know of it.
        "frequency": {"allowed_token_ids": [first, first + 2], "frequency_penalty": 2} | LONG,
        "presence": {"allowed_token_ids": [first, first + 1], "presence_penalty": 2} | LONG,
        "repetition": {"repetition_penalty": 1.8} | LONG,
        "stop token": {"stop_token_ids": [first]},
        "min_tokens": {"stop_token_ids": [first + 1], "min_tokens": 3},
        "stop string": {"stop": [word]},
        "bad word": {"bad_words": [word.strip()]},
        "grammar": {"structured_outputs": {"regex": "(t1|t2)t3((t4|t5)t6)+"}},
        "echo": {"echo": True, "logprobs": None},
    }


def through(proxy):
    return lambda prefiller, decoder, prompt, **fields: proxy.complete(prompt, **fields)


def held_and_lost(prefiller, decoder, prompt, **fields):
    """The token is good, but the prefiller has let the KV go."""
    params = hold(prefiller, prompt, **fields)
    for _, port in params["pd_sources"]:
        assert ask(port, wire.CancelRequest(params["pd_req_id"]))["found"]
    return decoder.complete(prompt, params, **fields)


def leave(proxy, prompt):
    """Be a client that goes away after its first token."""
    body = {"model": "m", "prompt": prompt, "stream": True, "cache_salt": fresh_id()} | LONG
    url = f"{proxy.url}/v1/completions"
    with requests.post(url, json=body, stream=True, timeout=REQUEST_S) as reply:
        assert json.loads(next(reply.iter_lines()).removeprefix(b"data:"))["choices"]


def at_once(calls):
    """Make all calls at once, and return their results under the same keys."""
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = {key: pool.submit(call) for key, call in calls.items()}
    return {key: future.result() for key, future in futures.items()}


class Crowd:
    """One request of each kind, each with a prompt of its own."""

    def __init__(self, prefiller, decoder, proxy, prompts, **more_kinds):
        self._pair, self._proxy = (prefiller, decoder), proxy
        self.requests = {}
        for name, prompt in zip([*kinds(0, ""), *more_kinds], prompts, strict=False):
            (choice,) = prefiller.alone(prompt, max_tokens=1, return_token_ids=True)["choices"]
            settings = kinds(choice["token_ids"][0], choice["text"]) | more_kinds
            self.requests[name] = {"prompt": prompt} | AS_IDS | settings[name]

    def alone(self, server):
        return at_once(
            {name: lambda body=body: server.alone(**body) for name, body in self.requests.items()}
        )

    def served(self, *, with_faults=False):
        """Return each flow's answers, by flow and kind."""
        flows = {"proxy": through(self._proxy), "held": held}
        flows |= {"lost": held_and_lost} if with_faults else {}
        calls = {
            (flow, name): lambda send=send, body=body: send(
                *self._pair, cache_salt=fresh_id(), **body
            )
            for flow, send in flows.items()
            for name, body in self.requests.items()
        }
        leavers = {
            ("leaves", name): lambda body=body: leave(self._proxy, body["prompt"])
            for name, body in self.requests.items()
            if with_faults
        }
        answers = at_once(calls | leavers)
        return {key: answers[key] for key in calls}


def exact_part(answer):
    """Return all of an answer that rounding cannot change, short of changing a token."""
    fields = "text", "token_ids", "finish_reason", "stop_reason"
    return [[choice[field] for field in fields] for choice in answer["choices"]], answer["usage"]


def logprobs(answer):
    """Return the logprobs of each chosen token and of its rivals, by place and token."""
    (choice,) = answer["choices"]
    rows = (choice["logprobs"] or {}).get("top_logprobs", [])
    return {(place, token): x for place, row in enumerate(rows) for token, x in row.items()}


def check_in_float32(prefiller, decoder, proxy, *, with_faults, **more_kinds):
    """Each answer must be one server's. Without faults, the decoder must compute no prompt."""
    prompts = (token_ids(length, length) for length in range(110, 200, 2))
    crowd = Crowd(prefiller, decoder, proxy, prompts, **more_kinds)
    expected = crowd.alone(prefiller)
    taken, computed = decoder.first_tokens(), decoder.computed()
    answers = crowd.served(with_faults=with_faults)
    for (flow, name), answer in answers.items():
        assert exact_part(answer) == exact_part(expected[name]), (flow, name)
        assert logprobs(answer) == pytest.approx(logprobs(expected[name]), abs=1e-3), (flow, name)
    until(lambda: prefiller.is_clean() and decoder.is_clean())
    until(lambda: decoder.first_tokens() >= taken + len(answers), "each token to be taken")
    assert (decoder.computed() > computed) == with_faults
