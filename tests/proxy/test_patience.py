"""The proxy's own requests, at engines that are full but sound."""

import asyncio
import itertools

import pytest
from aiohttp import web

from pdtransfer.core.messages import ProxyFailure, ProxyNotif, Room, StatusResponse
from pdtransfer.proxy.fleet import breaker, canary, fleet, monitor, pairing, watchdog
from tests.proxy.fakes import answering, refusal

STALL_S = 0.1
SIDES = pytest.mark.parametrize("side", [0, 1], ids=["prefiller", "decoder"])


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(fleet, "_SETTLE_S", 0.01)
    monkeypatch.setattr(canary, "BUSY_S", 0.02)
    monkeypatch.setattr(canary, "BUSY_PAUSE_S", 0.001)
    monkeypatch.setattr(pairing, "BUSY_PAUSE_S", 0.001)


def status(steps=0, **changes):
    room = {"seats": 4, "step_tokens": 256, "kv_tokens": 4096, "free_tokens": 4096} | changes
    return StatusResponse(steps=steps, has_work=True, room=Room(**room))


def keep_stepping(rig, engine, **changes):
    async def step():
        for steps in itertools.count():
            engine.status = status(steps, **changes)
            await asyncio.sleep(0.002)

    rig.stack.callback(asyncio.ensure_future(step()).cancel)


def queue_canaries(engine):
    """Keep an engine's canaries waiting until the event is set. Return it, and those that came."""
    gate = asyncio.Event()
    came = []

    async def queued(body, params):
        came.append(body)
        engine.rig.changed()
        await gate.wait()
        return await type(engine)._canary(engine, body, params)

    engine._canary = queued
    return gate, came


async def until_paired_with_no_fault(rig, caplog):
    while not (await rig.health())["prefillers"]:
        await rig.check_health()
    assert "problems" not in await rig.health()
    assert 'canaries_total{result="failed"}' not in await rig.metrics()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@SIDES
@pytest.mark.parametrize("code", [429, 503])
async def test_a_canary_that_is_often_turned_away_gets_through(rig, caplog, side, code):
    engines = await rig.engines("sender", "receiver")
    engine = engines[side]
    turns = itertools.count(1)

    async def mostly_full(body, params):
        turn = next(turns)
        if turn < 30 or turn % 3:  # No two in a row are let in.
            return refusal(code)
        return await type(engine)._canary(engine, body, params)

    engine._canary = mostly_full
    await rig.proxy(*engines)
    await until_paired_with_no_fault(rig, caplog)


@SIDES
@pytest.mark.parametrize("why", ["steps", "a pause"])
async def test_a_canary_keeps_its_place_in_a_long_queue(rig, monkeypatch, caplog, side, why):
    monkeypatch.setattr(canary, "ANSWER_S", STALL_S)
    engines = await rig.engines("sender", "receiver")
    engine = engines[side]
    gate, came = queue_canaries(engine)
    if why == "steps":
        keep_stepping(rig, engine)
    else:
        engine.status = status(is_paused=True)
    await rig.proxy(*engines)
    await rig.until(lambda: came)
    pings = engine.pings
    await rig.until(lambda: engine.pings > pings + 3)
    assert len(came) == 1
    monkeypatch.setattr(canary, "ANSWER_S", 60)
    gate.set()
    await until_paired_with_no_fault(rig, caplog)


async def test_a_canary_fails_once_its_engine_stops_stepping(rig, monkeypatch):
    monkeypatch.setattr(canary, "ANSWER_S", STALL_S)
    prefiller, decoder = await rig.engines("sender", "receiver")
    queue_canaries(decoder)
    decoder.status = status(free_tokens=0)
    await rig.proxy(prefiller, decoder)
    await rig.eventually(rig.context.fleet.pairing.open_breakers)
    assert "no answer" in (await rig.health())["problems"][0]


async def test_an_overdue_canary_does_not_keep_a_decoder_from_another_prefiller(rig, monkeypatch):
    full, free, decoder = await rig.engines("sender", "sender", "receiver")
    _, came = queue_canaries(full)
    free.health = 500
    await rig.proxy(full, free, decoder)
    await rig.until(lambda: came)
    monkeypatch.setattr(pairing, "OVERDUE_S", 0)
    free.health = 200
    while not (await rig.health())["prefillers"]:
        await rig.check_health()
    assert len(came) == 1 and free.canaries


@pytest.mark.parametrize("code", ["full", "timeout", None])
async def test_kv_that_a_full_decoder_keeps_waiting_fails_no_canary(rig, monkeypatch, caplog, code):
    monkeypatch.setattr(canary, "ARRIVAL_S", 0.02)
    monkeypatch.setattr(canary, "ANSWER_S", 2 * STALL_S)
    prefiller, decoder = await rig.engines("sender", "receiver")
    keep_stepping(rig, prefiller)
    keep_stepping(rig, decoder, free_tokens=0)
    failure = {"code": code, "message": "", "retryable": True}
    prefiller.report = lambda req_id, rank: code and ProxyFailure(req_id, rank, **failure)
    await rig.proxy(prefiller, decoder)
    await rig.eventually(lambda: len(prefiller.canaries) > 1)
    prefiller.report = ProxyNotif
    await until_paired_with_no_fault(rig, caplog)


async def test_the_first_question_keeps_its_place_while_vllm_counts_steps(rig, monkeypatch, caplog):
    monkeypatch.setattr(monitor, "DESCRIBE_S", STALL_S)
    prefiller, decoder = await rig.engines("sender", "receiver")
    pages = []

    async def metrics(request):
        if request.path == "/metrics":
            pages.append(f'vllm:iteration_tokens_total_count{{engine="0"}} {len(pages)}.0\n')
            return web.Response(text=pages[-1])

    decoder.fault = metrics
    decoder.hangs = True
    await rig.proxy(prefiller, decoder)
    await rig.eventually(lambda: len(pages) > 3)
    assert (await rig.ask()).status == 200 and "has not told its ports" not in caplog.text
    decoder.hangs = False
    await until_paired_with_no_fault(rig, caplog)


@pytest.mark.parametrize("code", [429, 503])
async def test_a_probe_that_is_turned_away_upholds_no_complaint(rig, code):
    (decoder,) = await rig.engines("receiver")
    await rig.proxy(decoder)
    decoder.fault = answering(500)
    decoder._describe = lambda _: refusal(code)
    monitors = rig.context.fleet._monitors.values()
    for _ in range(2 * breaker.FAILURES_TO_OPEN):
        assert (await rig.ask()).status == 500
        await asyncio.gather(*(each.settle() for each in monitors))
    assert "problems" not in await rig.health()


async def test_a_paused_prefiller_is_not_frozen(rig, monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_S", 0.02)
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    while not (await rig.health())["prefillers"]:
        await rig.check_health()

    async def pause(_):
        prefiller.status = StatusResponse(room=status(is_paused=True).room)
        pings = prefiller.pings
        await rig.until(lambda: prefiller.pings > pings + 4 * watchdog.CHECKS_TO_FREEZE)

    prefiller.fault = pause
    prefiller.hangs = True
    assert (await rig.ask()).status == 200
    assert 'prefills_total{outcome="streamed"} 1.0' in await rig.metrics()
