import asyncio
import contextlib
import json

import aiohttp
import pytest
from aiohttp import web

from pdtransfer.core.messages import ProxyFailure, ProxyNotif
from pdtransfer.proxy.fleet import monitor
from tests.proxy.fakes import answering, disconnect, event, forever


def req_id(decoder, index=0):
    return decoder.requests[index]["kv_transfer_params"]["pd_req_id"]


@pytest.mark.parametrize("ours", [True, False], ids=["streamed", "staged"])
async def test_a_dead_prefiller_is_replaced(rig, ours):
    dead, alive, decoder = await rig.engines("sender", "sender", "receiver", ours=ours)
    await rig.proxy(dead, alive, decoder)
    await dead.kill()
    with contextlib.suppress(aiohttp.ClientError):  # So that the next call is refused, not cut off.
        await rig.context.session.get(f"{dead.url}/health")
    assert (await rig.ask()).status == 200
    assert len(alive.requests) == 1 and decoder.cancels == []


@pytest.mark.parametrize("fault", [disconnect, answering(500), answering(503), forever])
async def test_the_decoder_computes_what_a_prefiller_could_not(rig, fault):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder, prefill_timeout=0.2)
    prefiller.fault = fault
    answer = await (await rig.ask()).json()
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 99  # The decoder's own.
    assert decoder.cancels == [req_id(decoder)]
    assert 'prefills_total{outcome="failed"} 1.0' in await rig.metrics()


async def test_a_failed_transfer_is_counted_and_the_ports_are_asked_again(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    prefiller.report = lambda req_id, rank: ProxyFailure(req_id, rank, "peer_lost", "gone", True)
    assert (await rig.ask()).status == 200
    assert 'failures_total{cause="peer_lost",stage="transfer"} 1.0' in await rig.metrics()
    await rig.check_health()
    assert decoder.describes == 2


@pytest.mark.parametrize("ours", [True, False], ids=["streamed", "staged"])
async def test_a_silent_rank_is_named(rig, caplog, ours):
    prefiller, decoder = await rig.engines("sender", "receiver", ranks=2, ours=ours)
    await rig.proxy(prefiller, decoder, transfer_timeout=0.01)
    prefiller.report = lambda req_id, rank: None if rank else ProxyNotif(req_id, rank)
    prefill = prefiller._prefill

    async def reply_once_rank_0_is_heard(body, spec):
        reply = await prefill(body, spec)
        arrival = rig.context.reports._waiting[spec["req_id"]]
        await rig.eventually(lambda: 0 not in arrival.missing_ranks())
        return reply

    prefiller._prefill = reply_once_rank_0_is_heard
    assert (await rig.ask()).status == 200
    assert "no report for decoder ranks [1]" in caplog.text
    await rig.until(lambda: len(decoder.cancels) == (2 if ours else 0))


async def test_a_prefiller_that_dies_after_its_reply_is_not_waited_for(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder, transfer_timeout=3600, health_interval=0.02)
    prefiller.report = lambda *_: setattr(prefiller, "health", 500)
    assert (await rig.ask()).status == 200
    assert decoder.cancels == [req_id(decoder)]


async def headers_then_death(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(b"data: {")
    await disconnect(request)


async def error_event(_):
    body = event({"error": {"message": "engine dead", "code": 500}})
    return web.Response(body=body, content_type="text/event-stream")


@pytest.mark.parametrize("fault", [disconnect, headers_then_death, error_event, answering(503)])
async def test_a_decoder_is_replaced_before_the_first_byte(rig, fault):
    prefiller, broken, spare = await rig.engines("sender", "receiver", "receiver")
    await rig.proxy(prefiller, broken, spare)
    broken.fault = fault
    body = await (await rig.ask(stream=True)).text()
    assert body.endswith("[DONE]\n\n") and "error" not in body
    assert req_id(broken) != req_id(spare)
    await rig.until(lambda: broken.cancels == [req_id(broken)])


async def test_the_last_decoders_error_is_passed_on(rig):
    decoders = await rig.engines(*["receiver"] * 4)
    await rig.proxy(*decoders)
    for decoder in decoders:
        decoder.fault = answering(500)
    response = await rig.ask()
    assert (response.status, (await response.json())["error"]["message"]) == (500, "refused")
    assert sum(len(decoder.requests) for decoder in decoders) == 3


async def test_the_only_decoder_is_tried_again_if_just_the_connection_broke(rig):
    (decoder,) = await rig.engines("receiver")
    await rig.proxy(decoder)

    async def once(request):
        decoder.fault = None
        await disconnect(request)

    decoder.fault = once
    assert (await rig.ask()).status == 200


async def test_a_death_in_mid_stream_ends_with_an_error_event(rig):
    decoder, spare = await rig.engines("receiver", "receiver")
    await rig.proxy(decoder, spare)
    decoder.after_first_event = forever
    async with rig.post(stream=True) as response:
        await response.content.readuntil(b"\n\n")
        await decoder.kill()
        rest = await response.content.read()
    assert json.loads(rest.strip().removeprefix(b"data: "))["error"]["code"] == 502
    assert spare.requests == []


async def test_a_frozen_decoder_gives_up_its_requests(rig, monkeypatch):
    frozen, spare = await rig.engines("receiver", "receiver")
    await rig.proxy(frozen, spare)
    frozen.fault, frozen.health = forever, None
    asking = asyncio.ensure_future(rig.ask())
    await rig.until(lambda: frozen.requests)
    monkeypatch.setattr(monitor, "CHECK_TIMEOUT_S", 0.02)
    for _ in range(3):
        await rig.context.fleet.settle([rig.context.fleet.roster.engines[frozen.url]])
    assert (await asking).status == 200 and len(spare.requests) == 1


async def test_a_request_has_a_deadline(rig):
    (decoder,) = await rig.engines("receiver")
    await rig.proxy(decoder, request_timeout=0.1)
    decoder.fault = forever
    assert (await rig.ask()).status == 504


async def test_a_client_that_leaves_cancels_both_sides(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    prefiller.fault = decoder.fault = forever
    asking = asyncio.ensure_future(rig.ask(prompt=["a", "b"]))
    await rig.until(lambda: prefiller.requests and decoder.requests)
    asking.cancel()
    await rig.until(lambda: prefiller.aborted and decoder.aborted and len(decoder.cancels) == 2)
    assert decoder.cancels == [req_id(decoder), req_id(decoder) + "#1"]
    metrics = await rig.metrics()
    assert "requests_in_flight 0.0" in metrics and 'requests_total{status="499"} 1.0' in metrics
    assert len(rig.context.reports) == 0
    assert rig.context.dispatcher.queue.is_idle


async def test_a_request_that_the_decoder_rejects_frees_the_prefiller(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)

    async def reject(request):
        await rig.until(lambda: prefiller.requests)
        return await answering(400)(request)

    prefiller.fault, decoder.fault = forever, reject
    assert (await rig.ask()).status == 400
    await rig.until(lambda: prefiller.aborted and decoder.cancels == [req_id(decoder)])


async def test_overload_gets_429(rig):
    (decoder,) = await rig.engines("receiver")
    await rig.proxy(decoder, max_requests=1)
    gate = asyncio.Event()
    decoder.after_first_event = gate.wait
    async with rig.post(stream=True) as running:
        refused = await rig.ask()
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        gate.set()
        await running.read()
    assert (await rig.ask()).status == 200


async def test_health_follows_the_decoders(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    for health, status in [(500, 503), (200, 200)]:
        decoder.health = health
        await rig.check_health()
        async with rig.http.get(f"{rig.url}/health") as response:
            assert response.status == status
            assert await response.json() == {"prefillers": 1, "decoders": int(status == 200)}
        assert (await rig.ask()).status == status
    assert decoder.describes == 2
