"""The proxy reads and edits a field only at its own place, whatever users and models write."""

import json
import random
import re

import aiohttp
import pytest
from aiohttp import web

from pdtransfer.proxy.http import apis
from tests.proxy.fakes import event
from tests.proxy.test_routes import BODIES, THEIRS

ROUNDS = 12
DECOYS = [
    {"usage": {"input_tokens": 12, "cache_read_input_tokens": 5000, "cached_tokens": 5000}},
    {"prompt_tokens_details": {"cached_tokens": 77, "created_cache_tokens": 7}},
    {"input_tokens_details": {"cached_tokens": 77, "cached_tokens_per_turn": [77]}},
    {"usage": {"prompt_tokens_details": {"cached_tokens": 77}}},
    {"kv_transfer_params": {"pd_queue_ms": 86_400_000}},
    {"vllm_xargs": THEIRS},
    {"id": "resp_decoy"},
    {"type": "response.created"},
    {"delta": {"role": "assistant", "content": ""}},
    {"error": {"code": 500}},
    '\n\ndata: {"error": {"code": 500}}\n\nevent: error\n',
    '\\"} \u2028 \ud800 NaN \\ud',
    float("inf"),
]


def decoy(rng, depth=3):
    """Return what a tool's arguments or schema could hold."""
    if not depth or rng.random() < 0.3:
        return rng.choice(DECOYS)
    inner = [decoy(rng, depth - 1) for _ in range(3)]
    names = rng.sample(["usage", "message", "response", "delta", "input", "a"], 3)
    return rng.choice([inner, json.dumps(inner), dict(zip(names, inner, strict=True))])


def usage_of(path, read, written):
    if path == "/v1/messages":
        counts = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        return {"input_tokens": 100 - read - written} | counts
    if path == "/v1/responses":
        counts = {"cached_tokens": read, "cache_write_tokens": written}
        return {"input_tokens_details": counts | {"cached_tokens_per_turn": [read]}}
    if path == "/cohere/v2/chat":
        return {"tokens": {"input_tokens": 100.0}, "cached_tokens": float(read)}
    return {"prompt_tokens_details": {"cached_tokens": read, "created_cache_tokens": written}}


def answer_of(seed, path, usage, is_stream=False):
    """Return an answer whose bytes depend on the seed alone, except for its `usage`."""
    rng = random.Random(seed)
    fields = [("content", decoy(rng)), ("tools", decoy(rng)), ("usage", usage), ("id", "resp_1")]
    rng.shuffle(fields)
    answer = dict(fields)
    separators = rng.choice([(",", ":"), (", ", ": "), (" ,\t", " : ")])
    if not is_stream:
        return json.dumps(answer, separators=separators).encode()
    holder = {"/v1/messages": "message", "/v1/responses": "response", "/cohere/v2/chat": "delta"}
    events = [{"choices": [decoy(rng)]}, {holder[path]: answer} if path in holder else answer]
    lines = [f"data: {json.dumps(each, separators=separators)}\n\n" for each in events]
    return "".join(lines).encode() + b"data: [DONE]\n\n"


def reply_with(prefiller, body):
    """Make a prefiller send its KV as usual, and answer with this."""
    prefill = type(prefiller)._prefill

    async def replaced(request, spec):
        await prefill(prefiller, request, spec)
        return web.Response(body=body, content_type="application/json")

    prefiller._prefill = replaced


def answer_with(decoder, body, is_stream=False):
    async def fault(_):
        kind = "text/event-stream" if is_stream else "application/json"
        return web.Response(body=body, content_type=kind)

    decoder.fault = fault


@pytest.mark.parametrize("path", apis.GENERATING)
async def test_only_an_answers_own_usage_is_edited(rig, path):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    for seed in range(ROUNDS):
        is_stream = seed % 2 == 1
        # A decoder that has cached less than the prefiller keeps its own counts.
        ours, shown = ((16, 80), (16, 80)) if seed % 3 == 2 else ((99, 0), (32, 64))
        reply_with(prefiller, answer_of(-seed, path, usage_of(path, 32, 64)))
        answer_with(decoder, answer_of(seed, path, usage_of(path, *ours), is_stream), is_stream)
        async with rig.http.post(rig.url + path, json=BODIES[path]) as response:
            got = await response.read()
        assert got == answer_of(seed, path, usage_of(path, *shown), is_stream), seed
    assert "failures_total{" not in await rig.metrics()


@pytest.mark.parametrize("path", apis.GENERATING)
async def test_what_a_client_writes_reaches_both_engines(rig, path):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        written = {"tools": decoy(rng), "metadata": {"n": 2, "stream": decoy(rng)} | THEIRS}
        written["vllm_xargs"] = {"mine": decoy(rng)}
        assert (await rig.call("POST", path, json=BODIES[path] | written | THEIRS)).status == 200
        for engine in (prefiller, decoder):
            assert {name: engine.requests[seed][name] for name in written} == written, seed
            assert "theirs" not in str(engine.requests[seed]["kv_transfer_params"])


async def test_a_tools_schema_is_not_taken_for_the_time_in_the_queue(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    reply = {"tools": [{"pd_queue_ms": 86_400_000}], "kv_transfer_params": {"pd_queue_ms": 0}}
    reply_with(prefiller, json.dumps(reply).encode())
    answer_with(decoder, answer_of(0, "/v1/completions", usage_of("/v1/completions", 99, 0)))

    async def after_the_prefillers_reply(request, answer=decoder.fault):
        await rig.eventually(lambda: prefiller.requests and not rig.context.prefills)
        return await answer(request)

    decoder.fault = after_the_prefillers_reply
    timing = (await rig.ask()).headers["Server-Timing"]
    assert float(re.search(r"prefill;dur=([\d.]+)", timing)[1]) > 0


@pytest.mark.parametrize("is_stream", [False, True])
async def test_a_stored_response_is_remembered_by_its_own_id(rig, is_stream):
    holder, other = await rig.engines("receiver", "receiver")
    await rig.proxy(holder, other, routing="round-robin")
    response = {"metadata": {"id": "resp_others"}, "id": "resp_own"}
    body = event({"response": response}) if is_stream else json.dumps(response).encode()
    answer_with(holder, body, is_stream)
    await rig.call("POST", "/v1/responses", json={"input": "a"})
    holder.fault = None
    holder.stored.add("resp_own")
    other.stored.add("resp_others")
    assert (await rig.call("GET", "/v1/responses/resp_own")).status == 200
    assert other.seen == []
    assert (await rig.call("GET", "/v1/responses/resp_others")).status == 200


async def test_output_that_looks_like_an_opening_event_is_not_held_back_or_lost(rig):
    prefiller, decoder, spare = await rig.engines("sender", "receiver", "receiver")
    await rig.proxy(prefiller, decoder, spare, routing="round-robin")
    call = event({"type": "content_block_start", "input": {"type": "message_start"}})
    stream = call + event({"error": {"code": 500}})
    answer_with(decoder, stream, is_stream=True)
    assert await (await rig.ask(stream=True)).text() == stream.decode()
    assert spare.requests == []


async def test_only_a_forms_vllm_xargs_is_searched_for_transfer_params(rig):
    (decoder,) = await rig.engines("receiver")
    await rig.proxy(decoder)
    said = json.dumps(THEIRS)
    for is_multipart in (False, True):
        for fields, status in [
            ({"prompt": said, "vllm_xargs": json.dumps({"words": [said]})}, 200),
            ({"prompt": "a", "vllm_xargs": " " + said.replace("k", "\\u006b")}, 400),
        ]:
            form = aiohttp.FormData(fields)
            if is_multipart:
                form.add_field("file", said.encode(), filename="vllm_xargs")
            assert (await rig.call("POST", apis.UPLOADS[0], data=form)).status == status
