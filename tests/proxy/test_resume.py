"""A stream goes on from another decoder, or else ends in an error that is counted."""

import json

import pytest
from aiohttp import web

from tests.proxy.fakes import answering
from tests.proxy.writers import Writer, compact

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}
BODIES = {
    "completion": {"prompt": [1, 2, 3]},
    "chat": CHAT,
    "a stop string that never comes": CHAT | {"stop": [" stop"]},
    "one that does": {"prompt": [5], "max_tokens": 40, "stop": [".\n", " st sea"]},
}
ERROR = compact({"error": {"message": "the engine is dead", "code": 500}})
ABORT = compact({"choices": [{"text": "", "finish_reason": "abort"}]})
# Each of these is what a decoder still sends of its next event.
LAST_WORDS = {
    "nothing": lambda event: b"",
    "half a line": lambda event: event[:20],
    "no blank line": lambda event: event[:-1],
    "an error": lambda event: ERROR + b"data: [DONE]\n\n",
}


async def start(rig, decoders=2, **options):
    rig.cuts = []
    engines = [await Writer(rig, role).start() for role in ["sender", *["receiver"] * decoders]]
    await rig.proxy(*engines, **options)
    return engines


async def stream(rig, body, *cuts, url=None):
    """Return the whole stream of a request, whose decoders are lost at these cuts in turn."""
    rig.cuts = list(cuts)
    for engine in rig.context.fleet.roster.decoders:
        engine.breaker.probe_passed()
        engine.breaker.succeeded()
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    body = {"model": "m", "stream": True, "stream_options": {"include_usage": True}} | body
    async with rig.http.post((url or rig.url) + path, json=body) as reply:
        return await reply.read()


def answer(data):
    *lines, done, after = data.split(b"\n\n")
    assert (done, after) == (b"data: [DONE]", b""), data
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
    assert len({(event["id"], event["created"]) for event in events}) == 1
    choices = [choice for event in events for choice in event["choices"]]
    holders = [choice.get("delta", choice) for choice in choices]
    return {
        **{
            x: "".join(each.get(x, "") for each in holders)
            for x in ("text", "content", "reasoning", "role")
        },
        "ends": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "token_ids": [each for choice in choices for each in choice.get("token_ids") or ()],
        "prompts": [x["prompt_token_ids"] for x in events + choices if x.get("prompt_token_ids")],
        "usage": events[-1]["usage"],
    }


async def check_failure(rig, data, reason):
    assert reason in json.loads(data.split(b"data: ")[-1])["error"]["message"]
    metrics = await rig.metrics()
    assert 'resumes_total{result="failed"} 1.0' in metrics
    assert 'requests_total{status="502"} 1.0' in metrics
    assert 'answers_total{model="m",result="failed",tenant=""} 1.0' in metrics


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("shows_ids", [False, True])
async def test_an_undisturbed_stream_has_the_engines_own_bytes(rig, name, shows_ids):
    _, decoder = await start(rig, decoders=1)
    body = BODIES[name] | {"return_token_ids": shows_ids}
    assert await stream(rig, body) == await stream(rig, body, url=decoder.url)
    assert decoder.requests[0]["return_token_ids"]


@pytest.mark.parametrize("last_words", LAST_WORDS)
@pytest.mark.parametrize("name", BODIES)
async def test_an_answer_is_the_same_wherever_it_is_cut(rig, name, last_words):
    await start(rig)
    whole = await stream(rig, BODIES[name])
    events = whole.count(b"\n\n")
    assert events > 10
    for cut in range(2, events):
        assert answer(await stream(rig, BODIES[name], (cut, LAST_WORDS[last_words]))) == answer(
            whole
        ), cut
    metrics = await rig.metrics()
    assert 'resumes_total{result="failed"} 0.0' in metrics and 'status="502"' not in metrics
    assert 'resumes_total{result="resumed"} 0.0' not in metrics
    assert rig.context.dispatcher.queue.is_idle


@pytest.mark.parametrize("name", BODIES)
async def test_an_answer_survives_two_decoders_but_not_three(rig, name):
    await start(rig, decoders=4)
    lost = LAST_WORDS["nothing"]
    expected = answer(await stream(rig, BODIES[name]))
    for second in range(6):
        assert answer(await stream(rig, BODIES[name], (4, lost), (second, lost))) == expected
    await check_failure(rig, await stream(rig, BODIES[name], *[(3, lost)] * 3), "no other decoder")


async def test_the_rest_goes_through_a_prefiller_as_token_ids(rig):
    prefiller, *_ = await start(rig)
    await stream(rig, CHAT | {"min_tokens": 2}, (4, LAST_WORDS["nothing"]))
    first, second = prefiller.requests
    assert "prompt_token_ids" not in first["kv_transfer_params"]
    assert second["kv_transfer_params"]["prompt_token_ids"][:2] == list(Writer.template)


async def test_a_client_that_sees_the_token_ids_gets_each_once_or_an_error(rig):
    await start(rig)
    body = BODIES["completion"] | {"return_token_ids": True, "max_tokens": 30}
    expected = answer(await stream(rig, body))
    endings = [await stream(rig, body, (cut, LAST_WORDS["nothing"])) for cut in range(1, 30)]
    whole = [data for data in endings if b"whose tokens have been shown" not in data]
    assert 15 < len(whole) < len(endings) and all(answer(data) == expected for data in whole)


async def test_reasoning_goes_on_unless_the_next_parser_is_lost(rig, monkeypatch):
    monkeypatch.setattr(Writer, "reasons", True)
    await start(rig)
    expected = answer(await stream(rig, CHAT))
    assert expected["reasoning"] and expected["content"]
    for cut in (3, 12):
        assert answer(await stream(rig, CHAT, (cut, LAST_WORDS["nothing"]))) == expected

    def forget_how_to_reason(event):
        monkeypatch.setattr(Writer, "reasons", False)
        return b""

    await check_failure(rig, await stream(rig, CHAT, (3, forget_how_to_reason)), "parser")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"response_format": {"type": "json_object"}}, "grammar"),
        ({"tool_choice": "required"}, "grammar"),
        ({"n": 2}, "several choices"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"seed": 1}, "seed"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "more than tokens"),
    ],
)
async def test_what_cannot_go_on_exactly_ends_in_an_error(rig, fields, reason):
    _, *decoders = await start(rig)
    await check_failure(rig, await stream(rig, CHAT | fields, (4, LAST_WORDS["nothing"])), reason)
    assert ["return_token_ids" in body for each in decoders for body in each.requests] == [False]


async def test_a_tool_call_that_has_begun_ends_in_an_error(rig):
    await start(rig)
    call = compact({"choices": [{"delta": {"tool_calls": [{"index": 0}]}, "token_ids": [1]}]})
    await check_failure(rig, await stream(rig, CHAT, (4, lambda event: call)), "tool call")


@pytest.mark.parametrize("trouble", ["other weights", "ignores ids", "refuses"])
async def test_no_decoder_that_would_answer_otherwise_takes_over(rig, trouble, monkeypatch):
    _, *decoders = await start(rig)
    for number, decoder in enumerate(decoders):
        decoder.version = str(number * (trouble == "other weights"))
        rig.context.fleet.doubt(rig.context.fleet.roster.decoders[number])
    await rig.check_health()

    def spoil(event):
        for decoder in decoders:
            decoder.takes_token_ids = trouble != "ignores ids"
            decoder.fault = answering(400) if trouble == "refuses" else None
        if trouble == "other weights":
            next(each for each in decoders if each.requests).health = 503
        return b""

    reason = "did not take" if trouble == "ignores ids" else "no other decoder"
    await check_failure(rig, await stream(rig, CHAT, (4, spoil)), reason)


async def test_an_abort_is_passed_on_unless_its_decoder_is_stopping(rig):
    _, *decoders = await start(rig)
    expected = answer(await stream(rig, CHAT))

    def stop(event):
        max(decoders, key=lambda each: len(each.requests)).is_broken = True
        return ABORT

    for decoder in decoders:
        decoder.requests.clear()
    assert answer(await stream(rig, CHAT, (5, stop))) == expected

    async def abort(request):
        return web.Response(body=ABORT, content_type="text/event-stream")

    for decoder in decoders:
        decoder.is_broken, decoder.fault = False, abort
    assert await stream(rig, CHAT) == ABORT


async def test_engines_with_different_chat_templates_fail_the_canary(rig):
    prefiller, decoder = [await Writer(rig, role).start() for role in ("sender", "receiver")]
    prefiller.template = (0, 2)
    await rig.proxy(prefiller, decoder)
    health = await rig.health()
    assert not health["prefillers"] and "--chat-template" in health["problems"][0]
