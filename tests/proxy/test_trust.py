"""Breakers and the watchdog: which engines and pairs get requests."""

import asyncio

import pytest
from aiohttp import web

from pdtransfer.core.messages import ProxyFailure, StatusResponse
from pdtransfer.proxy.fleet import breaker, watchdog
from tests.proxy.fakes import answering, disconnect, event, forever

PRIVATE = "https://files.example/photo.png?signature=123"


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_S", 0.1)
    monkeypatch.setattr(breaker, "FIRST_PROBE_S", 0.01)


async def use_each_pair(rig, count=12):
    for number in range(count):
        assert (await rig.ask(prompt=str(number))).status == 200


async def test_swapped_roles_are_named_and_clients_are_still_served(rig, caplog):
    sender, receiver = await rig.engines("sender", "receiver")
    await rig.proxy(prefillers=(receiver.url,), decoders=(sender.url,))
    assert (await rig.ask()).status == 200
    assert [x.levelname for x in caplog.records if "swapped" in x.message] == ["ERROR"] * 2
    health = await rig.health()
    assert health["prefillers"] == 0 and len(health["problems"]) == 2


@pytest.mark.parametrize("role", ["sender", "receiver"])
async def test_an_engine_that_fails_is_taken_out_and_probed(rig, quick, role):
    broken, sound, other = await rig.engines(role, role, {"sender": "receiver"}.get(role, "sender"))
    await rig.proxy(broken, sound, other, routing="round-robin")
    broken.fault = answering(500)
    await use_each_pair(rig)
    assert len(broken.requests) == breaker.FAILURES_TO_OPEN
    metrics = await rig.metrics()
    assert f'engine_breaker_open{{engine="{broken.url}"}} 1.0' in metrics
    assert f'engine_failures_total{{cause="status",engine="{broken.url}"' in metrics

    async def probe():
        while not rig.context.fleet.roster.engines[broken.url].is_ready:
            await rig.check_health()
        await use_each_pair(rig)

    await probe()  # it passes, but one more failure is enough
    assert len(broken.requests) == breaker.FAILURES_TO_OPEN + 1
    broken.fault = None
    await probe()
    assert len(broken.requests) == breaker.FAILURES_TO_OPEN + 1 + 6


async def test_requests_that_fail_everywhere_do_not_stop_the_service(rig):
    engines = await rig.engines("sender", "receiver", "receiver")
    await rig.proxy(*engines)
    for engine in engines:
        engine.fault = answering(500)
    assert [(await rig.ask()).status for _ in range(4)] == [500] * 4
    for engine in engines:
        engine.fault = None
    assert (await rig.ask()).status == 200
    assert 'prefills_total{outcome="streamed"} 1.0' in await rig.metrics()


async def test_an_incompatible_prefiller_loses_its_requests_after_the_first(rig):
    wrong, right, decoder = await rig.engines("sender", "sender", "receiver")
    await rig.proxy(wrong, right, decoder, routing="round-robin")
    wrong.report = lambda req_id, rank: ProxyFailure(req_id, rank, "incompatible", "no", False)
    await use_each_pair(rig)
    assert (len(wrong.requests), len(right.requests)) == (1, 11)


async def test_a_transfer_that_fails_costs_one_call_to_the_decoder(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    prefiller.report = lambda req_id, rank: ProxyFailure(req_id, rank, "full", "no room", True)
    answer = await rig.ask(stream=True)
    assert answer.status == 200 and len(decoder.requests) == 1
    assert "outcome;desc=failed" in answer.headers["Server-Timing"]
    assert 'failures_total{cause="status"' not in await rig.metrics()


@pytest.mark.parametrize("ours", [True, False], ids=["streamed", "staged"])
@pytest.mark.parametrize("way", ["status", "event", "disconnect"])
async def test_one_clients_bad_requests_open_no_breaker(rig, ours, way):
    engines = await rig.engines(*["sender", "receiver"] * 3, ours=ours)
    await rig.proxy(*engines)
    await rig.check_health()

    async def fault(request):
        error = {"error": {"message": f"cannot fetch {PRIVATE}", "code": 500}}
        if way == "disconnect":
            await disconnect(request)
        if way == "event" and (await request.json())["stream"]:
            return web.Response(body=event(error), content_type="text/event-stream")
        return web.json_response(error, status=500)

    for engine in engines:
        engine.fault = fault
    await asyncio.gather(*(rig.ask(prompt=f"{n} {PRIVATE}", stream=True) for n in range(12)))
    assert await rig.health() == {"prefillers": 3, "decoders": 3}
    await rig.check_health()
    assert await rig.health() == {"prefillers": 3, "decoders": 3}


async def test_no_clients_text_is_shown_to_others(rig, caplog):
    *broken, prefiller, decoder = await rig.engines("sender", "receiver", "sender", "receiver")
    await rig.proxy(*broken, prefiller, decoder, routing="round-robin")

    async def quote(_):
        return web.json_response({"error": {"message": PRIVATE}}, status=500)

    for engine in broken:
        engine.fault = quote
    prefiller.report = lambda req_id, rank: ProxyFailure(req_id, rank, "transfer", PRIVATE, True)
    await use_each_pair(rig)
    health = await rig.health()
    assert len(health["problems"]) == 3
    assert PRIVATE in caplog.text and PRIVATE not in str(health) + await rig.metrics()


async def test_a_broken_decoder_is_taken_out_before_another_has_answered(rig):
    broken, slow = await rig.engines("receiver", "receiver")
    await rig.proxy(broken, slow)
    broken.is_broken = True
    slow.fault = forever
    asking = [asyncio.ensure_future(rig.ask()) for _ in range(2 * breaker.FAILURES_TO_OPEN)]
    await rig.eventually(lambda: rig.context.fleet.roster.engines[broken.url].breaker.reason)
    assert (await rig.health())["problems"] == [f"{broken.url}: requests fail there (500)"]
    for each in asking:
        each.cancel()


@pytest.mark.parametrize("stopped", ["worker", "scheduler"])
async def test_a_frozen_prefiller_costs_one_wait_and_comes_back(rig, quick, caplog, stopped):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    await rig.eventually(lambda: prefiller.url in rig.watched)
    prefiller.fault = forever
    prefiller.hangs, prefiller.status = True, None if stopped == "worker" else StatusResponse()
    await use_each_pair(rig, 3)
    assert len(prefiller.requests) == 1 and stopped in caplog.text and "frozen" in caplog.text
    prefiller.fault, prefiller.hangs, prefiller.status = None, False, StatusResponse()
    while not (await rig.health())["prefillers"]:
        await rig.check_health()
    await rig.ask()
    assert len(prefiller.requests) == 2


async def test_a_slow_prefiller_is_left_to_finish(rig, quick):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)

    async def slow(_):
        await rig.until(lambda: prefiller.pings > 3 * watchdog.CHECKS_TO_FREEZE)

    prefiller.fault, prefiller.hangs = slow, True
    prefiller.status = StatusResponse(has_work=True)
    assert (await rig.ask()).status == 200
    assert 'prefills_total{outcome="streamed"} 1.0' in await rig.metrics()


async def test_a_decoder_whose_worker_is_stopped_gives_up_its_requests(rig, quick):
    frozen, spare = await rig.engines("receiver", "receiver")
    await rig.proxy(frozen, spare, routing="round-robin")
    await rig.eventually(lambda: frozen.url in rig.watched)
    frozen.fault, frozen.hangs, frozen.status = forever, True, None
    await use_each_pair(rig, 4)
    assert (len(frozen.requests), len(spare.requests)) == (1, 4)


async def test_a_stream_that_turns_to_junk_ends_with_an_error_event(rig):
    (decoder,) = await rig.engines("receiver")
    await rig.proxy(decoder)
    has_first = asyncio.Event()

    async def junk(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(event({}))
        await has_first.wait()
        request.transport.write(b"zz\r\n")
        await forever()

    decoder.fault = junk
    async with rig.http.post(f"{rig.url}/v1/messages", json={"stream": True}) as response:
        await response.content.readuntil(b"\n\n")
        has_first.set()
        assert b'event: error\ndata: {"error"' in await response.content.read()


async def test_draining_waits_until_a_large_answer_has_left(rig):
    (decoder,) = await rig.engines("receiver")
    proxy = await rig.proxy(decoder)

    async def large(_):
        return web.Response(body=bytes(30 << 20))

    decoder.fault = large
    async with rig.post() as response:
        draining = asyncio.ensure_future(proxy.drain())
        assert not (await asyncio.wait([draining], timeout=0.2))[0]
        assert len(await response.read()) == 30 << 20
    await draining
