"""Each of vLLM's routes, and what reaches an engine of a client's request."""

import asyncio
import json
import logging
import tracemalloc

import pytest
from aiohttp import web

from pdtransfer import contract
from pdtransfer.errors import UsageError
from pdtransfer.proxy.http import apis, events, json_fields
from pdtransfer.proxy.http.budget import Budget
from pdtransfer.proxy.request import completion
from tests.proxy.fakes import answering, refusal

CHAT = [{"role": "user", "content": "Hello"}]
THEIRS = {"kv_transfer_params": {"disagg_spec": "theirs"}}
BODIES = {
    "/v1/completions": {"prompt": "Hello", "logprobs": 1, "logprob_token_ids": [5]},
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/chat/completions/batch": {"messages": [CHAT, CHAT]},
    "/v1/messages": {"messages": CHAT, "max_tokens": 9},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 9},
    "/cohere/v2/chat": {"messages": CHAT},
    "/inference/v1/generate": {"token_ids": [1, 2], "sampling_params": {"max_tokens": 9, "n": 2}},
}


@pytest.mark.parametrize("path", apis.GENERATING)
async def test_each_route_that_generates_is_disaggregated(rig, path):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    assert (await rig.call("POST", path, json=BODIES[path])).status == 200
    assert 'prefills_total{outcome="streamed"} 1.0' in await rig.metrics()
    (asked,) = decoder.requests
    assert asked.pop("kv_transfer_params")["do_remote_prefill"] and asked == BODIES[path]


async def test_the_other_routes_are_relayed_to_one_decoder(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    decoder.stored.add("r")
    body, asked = b'{ "input": 1.50 }', []
    routes = {"GET": apis.RELAYED_GETS[1:], "POST": apis.RELAYED_POSTS + apis.UPLOADS}
    for method, paths in (routes | {"OPTIONS": apis.GENERATING}).items():
        for path in (x.format(response_id="r") + "?a=1&a=2" for x in paths):
            asked.append((method, path, body if method == "POST" else b""))
            assert (await rig.call(method, path, data=asked[-1][2] or None)).status == 200
    assert decoder.seen == asked
    assert prefiller.seen == [] and (await rig.call("POST", "/update_weights")).status == 404


async def test_a_websocket_is_relayed(rig):
    (decoder,) = await rig.engines("receiver")
    await rig.proxy(decoder)

    async def echo(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_str(await socket.receive_str() + request.headers["Authorization"])
        await socket.close()
        return socket

    decoder.fault = echo
    async with rig.http.ws_connect(rig.url + apis.REALTIME, headers={"Authorization": "k"}) as ours:
        await ours.send_str("key: ")
        assert [message.data async for message in ours] == ["key: k"]


async def test_headers_and_the_query_keep_their_bytes(rig, caplog):
    caplog.set_level(logging.DEBUG)
    prefiller, decoder = await rig.engines("sender", "receiver")
    proxy = await rig.proxy(prefiller, decoder)
    headers = [(b"X-A", b"1"), (b"X-A", b"2"), (b"X-User", b"Jos\xe9"), (b"X-Long", b"x" * 20_000)]
    headers.append((b"Authorization", b"Bearer hunter2"))
    seen = []

    async def note(request):
        seen.append((request.raw_path, list(request.raw_headers)))

    async def exchange(head):
        reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
        start = (
            b"POST /v1/completions?key=hunter2&b=%7e+ HTTP/1.1\r\nHost: h\r\nConnection: close\r\n"
        )
        writer.write(start + head + b'Content-Length: 15\r\n\r\n{"prompt":"hi"}')
        try:
            return await reader.read()
        finally:
            writer.close()

    prefiller.fault = decoder.fault = note
    assert b" 200 " in await exchange(b"".join(b"%s: %s\r\n" % pair for pair in headers))
    assert len(seen) == 2
    for path, got in seen:
        assert path == "/v1/completions?key=hunter2&b=%7e+"
        assert [pair for pair in got if pair in headers] == headers
    assert b" 400 " in await exchange(b"Authorization : Bearer hunter2\r\n")
    ours = [x for x in caplog.records if x.name.startswith("pdtransfer")]
    assert ours and not any("hunter2" in logging.Formatter().format(record) for record in ours)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_clients_own_transfer_params_reach_no_engine(rig, encoding):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder, admin_routes=True)
    hidden = THEIRS | {"vllm_xargs": THEIRS, "sampling_params": {"extra_args": THEIRS}}
    paths = [*apis.GENERATING, apis.INVOCATIONS, "/tokenize", "/v1/embeddings", "/reset_mm_cache"]
    for path in paths:
        text = json.dumps(BODIES.get(path, {"prompt_logprobs": 1, "prompt": "a"}) | hidden)
        twice = text[:-1] + ', "kv\\u005ftransfer_params": "theirs"}'
        assert (await rig.call("POST", path, data=twice.encode(encoding))).status == 200
    assert len(decoder.seen) == len(paths)
    assert not any(b"theirs" in body for *_, body in prefiller.seen + decoder.seen)
    form = {"vllm_xargs": json.dumps(THEIRS)}
    assert (await rig.call("POST", apis.UPLOADS[0], data=form)).status == 400


async def test_administrative_routes_are_closed_or_reach_every_engine(rig):
    engines = await rig.engines("sender", "receiver", "receiver")
    await rig.proxy(*engines)
    closed = await rig.call("POST", "/v1/load_lora_adapter", json={"lora_name": "a"})
    assert closed.status == 404 and "--admin-routes" in await closed.text()
    assert not any(engine.seen for engine in engines)
    await rig.proxy(*engines, admin_routes=True)
    assert (await rig.call("POST", "/reset_prefix_cache?reset_external=true")).status == 200
    assert [x.seen for x in engines] == [
        [("POST", "/reset_prefix_cache?reset_external=true", b"")]
    ] * 3

    async def unsuccessful(_):
        return web.json_response({"success": False})

    for fault in (answering(400), unsuccessful):
        engines[1].fault = fault
        partly = await rig.call("POST", "/reset_prefix_cache")
        assert partly.status == 502 and engines[1].url in await partly.text()


async def test_a_follow_up_goes_to_the_decoder_that_holds_its_response(rig):
    prefiller, *decoders = await rig.engines("sender", "receiver", "receiver", "receiver")
    await rig.proxy(prefiller, *decoders, routing="round-robin")
    first = await (await rig.call("POST", "/v1/responses", json={"input": "a"})).json()
    (holder,) = [decoder for decoder in decoders if decoder.requests]
    for _ in ("this proxy", "another replica"):
        for _ in decoders:
            body = {"input": "b", "previous_response_id": first["id"]}
            await rig.call("POST", "/v1/responses", json=body)
            assert (await rig.call("GET", f"/v1/responses/{first['id']}")).status == 200
        await rig.proxy(prefiller, *decoders, routing="round-robin")
    assert len(holder.requests) == 7 and len(prefiller.requests) == 1
    assert (await rig.call("GET", "/v1/responses/resp_nobodys")).status == 404


async def test_data_parallel_ranks_are_chosen_by_header(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    decoder.dp_size = 3
    await rig.proxy(prefiller, decoder, routing="round-robin")
    assert await rig.health() == {"prefillers": 1, "decoders": 3}
    for headers in ({}, {}, {}, {"X-data-parallel-rank": "1"}, {"X-data-parallel-rank": "1"}):
        await rig.ask(headers=headers)
    ranks = [int(headers["X-data-parallel-rank"]) for headers in decoder.headers]
    specs = [body["kv_transfer_params"]["disagg_spec"] for body in prefiller.requests]
    assert ranks == [0, 1, 2, 1, 1] == [spec["receiver_init_port"][0] - 100 for spec in specs]
    assert not any("X-data-parallel-rank" in headers for headers in prefiller.headers)


async def test_a_refusal_by_the_prefiller_alone_is_logged_with_its_text(rig, caplog):
    prefiller, decoder = await rig.engines("sender", "receiver")
    prefiller.sampling = decoder.sampling = "alike"  # Otherwise the log begins with a warning.
    await rig.proxy(prefiller, decoder)
    assert (await rig.ask(temperature=-1)).status == 400 and not caplog.text

    async def refuse(_):
        return refusal(400)

    prefiller.fault = refuse
    assert (await rig.ask(headers={"X-Request-Id": "mine"})).status == 200
    assert "request mine: prefill" in caplog.text and "answered 400: refused" in caplog.text


SHAPES = ["1,", "[],", "{},", '"",', '"\\ud800",', "NaN,", '{"a":[1]},', '"text text text",']


@pytest.mark.parametrize("size", [1 << 19, 3 << 20])
@pytest.mark.parametrize("item", SHAPES)
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_body_takes_memory_in_proportion_to_its_size(path, item, size):
    items = "[" + item * (size // len(item)) + "1]"
    text = '{"prompt":%s}' if "chat" not in path else '{"messages":[{"content":%s}]}'
    data = (text % items).encode()
    tracemalloc.start()
    try:
        _, parsed = completion.read(path, data)
        params = contract.RequestParams(pd_req_id="r")
        sent = parsed.for_prefiller(params), parsed.for_decoder(params, with_token_ids=True)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    texts = [body if isinstance(body, bytes) else b"".join(body) for body in sent]
    assert all(items.encode() in text for text in texts) and peak < 6 * len(data)
    assert len(data) + kept < 1.05 * Budget(1 << 30).cost(len(data))


def test_fields_are_read_as_pythons_parser_reads_them():
    for text in (
        ' {\n"a" :\tNaN , "b": [-Infinity, "NaN\\\\ud"], "a\\u0062": {"c": "\\ud800\\"}"}} ',
        '{"NaN": 1, "0.0": 2, "a": 3, "a": 4, "\\ud83d\\ude00": 5}',
        "{}",
    ):
        joined = json_fields.join(json_fields.split(text.encode()))
        assert repr(json.loads(joined)) == repr(json.loads(text))
    many = json.dumps(dict.fromkeys(range(json_fields.MOST_FIELDS + 1)))
    for bad, cause in (
        (many, "over 1024 fields"),
        (many + " " * 100_000, "over 1024 fields"),
        (json.dumps({"a" * 2000: 1}), "too long"),
    ):
        with pytest.raises(UsageError, match=cause):
            json_fields.split(bad.encode())


@pytest.mark.parametrize("value", ["1", "1.0", "1e999", "NaN", "9" * 30, '"\\ud800"', '{"a": [1]}'])
def test_a_replys_values_are_read_as_pythons_parser_reads_them(value):
    fields = json_fields.split_reply(b'{"b": 2, "\\u0061": %s}' % value.encode())
    assert repr(json_fields.setting(fields, "a")) == repr(json.loads(value))
    assert json_fields.split_reply(b"[%s]" % value.encode()) == {}


@pytest.mark.parametrize(
    ("payloads", "only_open", "is_server_error"),
    [
        (['{"choices": [{"text": "an error, assistant"}]}'], False, False),
        (['{"choices": [{"delta": {"role": "assistant", "content": ""}}]}'], True, False),
        (['{"type": "message-start"}', '{"type": "response.in_progress"}'], True, False),
        (['{"type": "\\u006dessage_start"}', '{"\\u0065rror": {"code": 500}}'], False, True),
        (['{"type": "response.created"}', '{"type": "response.failed"}'], False, True),
        (['{"error": {"code": 400}}'], False, False),
        (['{"choices": [{"text": "a"}]}', '{"error": {"code": 500}}'], False, False),
    ],
)
def test_how_a_stream_starts(payloads, only_open, is_server_error):
    start = "".join(f"data: {payload}\n\n" for payload in payloads).encode()
    assert events.only_open(start) == only_open
    assert events.is_server_error(start) == is_server_error
