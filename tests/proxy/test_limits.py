"""What clients can make the proxy hold: bytes, connections and descriptors."""

import asyncio
import contextlib
import gzip
import json
import resource
import tracemalloc

import pytest
from aiohttp import web

from pdtransfer.proxy.fleet import breaker, watchdog
from pdtransfer.proxy.http import connections, json_fields, uploads
from tests.proxy.fakes import event, forever

MIB = 1 << 20
LARGE_EVENT = event("a" * 16 * MIB)
GET = b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n"


def head(length):
    return b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length


async def connect(rig, proxy, data=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    rig.stack.callback(lambda: writer.transport.abort())  # A writer that is dropped would close.
    writer.write(data)
    return reader, writer


async def until_closed(reader):
    with contextlib.suppress(ConnectionError):
        await reader.read()


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_large_bodies_fill_only_their_part_of_the_budget(rig, monkeypatch):
    monkeypatch.setattr(uploads, "WAIT_S", 0)
    (decoder,) = await rig.engines("receiver")
    proxy = await rig.proxy(decoder, max_bytes_in_flight=16 * MIB)
    gate = asyncio.Event()
    decoder.after_first_event = gate.wait
    async with rig.post(prompt="a" * 2 * MIB, stream=True) as running:
        reader, _ = await connect(rig, proxy, head(2 * MIB))  # It sends none of its body.
        refusal = await reader.readuntil(b"}")
        assert b" 429 " in refusal and b"Retry-After" in refusal and b"--max-bytes" in refusal
        for size in (10, MIB // 2):
            assert (await rig.ask(prompt="a" * size)).status == 200
        gate.set()
        await running.read()
    assert (await rig.ask(prompt="a" * 2 * MIB)).status == 200
    assert proxy._handler.bodies.used == 0


async def test_a_body_waits_for_room_and_may_be_larger_than_the_budget(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder, max_bytes_in_flight=MIB)
    prompts = [letter * (MIB + 1) for letter in "abc"]
    answers = await asyncio.gather(*(rig.ask(prompt=prompt) for prompt in prompts))
    assert [answer.status for answer in answers] == [200] * 3
    for engine in (prefiller, decoder):
        assert sorted(body["prompt"] for body in engine.requests) == prompts
        assert all(int(headers["Content-Length"]) > MIB for headers in engine.headers)


async def test_uploads_that_stall_shut_nobody_out(rig, monkeypatch):
    monkeypatch.setattr(uploads, "RESERVED_S", 0.01)
    (decoder,) = await rig.engines("receiver")
    proxy = await rig.proxy(decoder, max_bytes_in_flight=16 * MIB, max_requests=1)
    for length in (100, MIB // 2, 4 * MIB, 4 * MIB):
        await connect(rig, proxy, head(length) + b"{")
    await rig.eventually(lambda: proxy._handler.in_flight == 4)
    for size in (10, 2 * MIB):
        assert (await rig.ask(prompt="a" * size)).status == 200


async def test_a_body_of_unknown_length_is_counted_as_it_comes(rig):
    (decoder,) = await rig.engines("receiver")
    await rig.proxy(decoder, max_bytes_in_flight=16 * MIB)
    decoder.after_first_event = forever
    packed = gzip.compress(json.dumps({"prompt": "a" * 2 * MIB}).encode())
    options = {"data": packed, "headers": {"Content-Encoding": "gzip"}}
    assert (await rig.call("POST", "/v1/completions", **options)).status == 200
    async with rig.post(prompt="a" * 2 * MIB, stream=True):
        assert (await rig.call("POST", "/v1/completions", **options)).status == 429


async def test_a_body_is_unpacked_no_further_than_the_limit(rig):
    (decoder,) = await rig.engines("receiver")
    await rig.proxy(decoder, max_body_size=4 * MIB)
    options = {"data": gzip.compress(bytes(24 * MIB), 1), "headers": {"Content-Encoding": "gzip"}}
    tracemalloc.start()
    try:
        assert (await rig.call("POST", "/v1/completions", **options)).status == 413
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


def test_the_parser_pauses_in_proportion_to_the_body(monkeypatch):
    pauses = []
    monkeypatch.setattr(json_fields.time, "sleep", pauses.append)
    for size in (MIB, 8 * MIB):
        json_fields.split(b'{"a":"%s"}' % (b"a" * size))
    assert pauses[0] < 0.001 and pauses[1] == pytest.approx(8 * pauses[0], rel=0.01)


async def leave_unread(rig, content_type):
    """Start a proxy, and a client that does not read its large answer."""
    (decoder,) = await rig.engines("receiver")
    proxy = await rig.proxy(decoder, max_bytes_in_flight=64 * MIB)

    async def answer(request):
        is_small = (await request.json()).get("prompt") == "small"
        return None if is_small else web.Response(body=LARGE_EVENT, content_type=content_type)

    decoder.fault = answer
    _, writer = await connect(rig, proxy, head(2) + b"{}")
    await rig.eventually(proxy._connections.has_unsent_bytes)
    return proxy, decoder, writer


@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
async def test_an_unread_answer_is_counted_until_its_deadline(rig, monkeypatch, content_type):
    monkeypatch.setattr(connections, "SWEEP_S", 0.01)
    proxy, _, _ = await leave_unread(rig, content_type)
    assert proxy._handler.in_flight == 1 and proxy._handler.answers.used
    monkeypatch.setattr(connections, "UNREAD_S", 0.02)
    await rig.eventually(lambda: proxy._handler.in_flight == 0)
    assert proxy._handler.answers.used == 0 and not proxy._connections.has_unsent_bytes()


async def test_a_large_answer_waits_for_room_and_a_small_one_does_not(rig):
    proxy, decoder, writer = await leave_unread(rig, "application/json")
    used = proxy._handler.answers.used
    waiting = asyncio.ensure_future(rig.ask())
    await rig.until(lambda: len(decoder.requests) == 2)
    assert (await rig.ask(prompt="small")).status == 200
    assert proxy._handler.in_flight == 2 and proxy._handler.answers.used == used
    writer.transport.abort()
    assert await (await waiting).text() == LARGE_EVENT.decode()


async def test_each_byte_of_a_streams_start_is_parsed_once(rig, monkeypatch):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    prefiller.fault = forever
    parts = [event({"type": "response.in_progress"})] * 50 + [b'data: "', *[b"a"] * 50, b'"\n\n']
    parsed = []
    members = json_fields._members
    monkeypatch.setattr(json_fields, "_members", lambda *x: parsed.append(x) or members(*x))

    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for part in parts:
            await response.write(part)
            await asyncio.sleep(0)
        return response

    decoder.fault = answer
    assert await (await rig.ask(stream=True)).text() == b"".join(parts).decode()
    assert len(parsed) < 2 * len(parts)


@pytest.mark.parametrize(
    ("sent", "deadline"),
    [
        (b"", "FIRST_REQUEST_S"),
        (GET[:-4], "FIRST_REQUEST_S"),
        (GET, "NEXT_REQUEST_S"),
        (GET + GET[:-4], "NEXT_REQUEST_S"),
    ],
    ids=["nothing", "half a head", "one request", "one and a half"],
)
async def test_a_silent_connection_is_closed_and_a_waiting_one_is_not(
    rig, monkeypatch, sent, deadline
):
    monkeypatch.setattr(connections, "SWEEP_S", 0.01)
    (decoder,) = await rig.engines("receiver")
    proxy = await rig.proxy(decoder)
    gate = asyncio.Event()
    decoder.after_first_event = gate.wait
    monkeypatch.setattr(connections, deadline, 0.1)
    async with rig.post(stream=True) as waiting:
        reader, _ = await connect(rig, proxy, sent)
        await until_closed(reader)
        gate.set()
        assert (await waiting.read()).endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("sent", [b"", head(10)], ids=["no request", "no body"])
async def test_the_oldest_silent_connections_make_way(rig, monkeypatch, sent):
    monkeypatch.setattr(connections, "_MOST_SILENT", 4)
    (decoder,) = await rig.engines("receiver")
    proxy = await rig.proxy(decoder)
    gate = asyncio.Event()
    decoder.after_first_event = gate.wait
    async with rig.post(stream=True) as running:
        readers = [(await connect(rig, proxy, sent))[0] for _ in range(12)]
        await asyncio.gather(*map(until_closed, readers[:6]))
        assert (await rig.ask()).status == 200
        gate.set()
        assert (await running.read()).endswith(b"[DONE]\n\n")


async def test_a_lack_of_descriptors_is_blamed_on_no_engine(rig, monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_S", 0.02)
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    gate = asyncio.Event()
    decoder.after_first_event = gate.wait
    pings = []
    ping = watchdog.ping
    async with rig.post(stream=True) as running:
        await rig.metrics()  # Its connection serves the requests below.
        await rig.until(lambda: decoder.pings > 3)
        for idle in rig.context.session.connector._conns.values():
            for protocol, _ in idle:
                protocol.abort()
        with no_descriptors():
            monkeypatch.setattr(watchdog, "ping", lambda *x: pings.append(x) or ping(*x))
            for _ in range(breaker.FAILURES_TO_OPEN + 1):
                refused = await rig.ask()
                assert refused.status == 429 and "ulimit" in await refused.text()
                await rig.check_health()
            await rig.eventually(lambda: len(pings) > 2 * watchdog.CHECKS_TO_FREEZE)
            assert await rig.health() == {"prefillers": 1, "decoders": 1}
        gate.set()
        assert (await running.read()).endswith(b"[DONE]\n\n")
    assert (await rig.ask()).status == 200
    assert "engine_failures_total{" not in await rig.metrics()
