"""A pair gets KV only once a canary has compared its answers."""

import pytest
from aiohttp import web

from pdtransfer.core.messages import ProxyNotif
from pdtransfer.diagnose import doctor
from pdtransfer.proxy.fleet import breaker, canary
from pdtransfer.proxy.fleet.agreement import distance_of
from pdtransfer.proxy.options import ProxyOptions
from tests.proxy.fakes import forever, refusal
from tests.proxy.test_trust import use_each_pair

TOLERANCE = ProxyOptions.canary_tolerance
FLOWS = pytest.mark.parametrize("ours", [True, False], ids=["streamed", "staged"])


@pytest.fixture(autouse=True)
def retries_soon(monkeypatch):
    monkeypatch.setattr(breaker, "FIRST_PROBE_S", 0.01)


def receivers_of(prefiller):
    specs = [body["kv_transfer_params"]["disagg_spec"] for body in prefiller.requests]
    return {spec["receiver_alloc_port"][0] for spec in specs}


def spoil_canaries(engine, how):
    """Make an engine answer canaries so, and return the function that ends that."""

    async def spoilt(body, params):
        await type(engine)._canary(engine, body, params)
        if how == "silence":
            await forever()
        if isinstance(how, int):
            return refusal(how)
        return web.Response(text=how, content_type="application/json")

    engine._canary = spoilt
    return lambda: delattr(engine, "_canary")


async def until_paired(rig):
    while not (await rig.health())["prefillers"]:
        await rig.context.fleet.refresh()


async def sends_kv(rig, prefiller, **request):
    """Ask as a client, who must be served either way."""
    await rig.context.fleet.await_canaries()
    before = len(prefiller.requests)
    assert (await rig.ask(**request)).status == 200
    return len(prefiller.requests) > before


async def test_canaries_are_in_proportion_to_the_engines(rig):
    engines = await rig.engines(*["sender", "receiver"] * 8)
    await rig.proxy(*engines)
    await rig.check_health()
    assert await rig.health() == {"prefillers": 8, "decoders": 8}
    fleet = rig.context.fleet
    assert all(
        fleet.pairing.allows(x, y) for x in fleet.roster.prefillers for y in fleet.roster.decoders
    )
    before = sum(len(engine.canaries) for engine in engines)
    assert 15 <= before <= 24
    for health in (500, 200):  # a restart
        engines[1].health = health
        await rig.check_health()
    assert sum(len(engine.canaries) for engine in engines) == before + 1


async def test_engines_send_only_to_those_with_their_weights(rig, caplog):
    groups = [await rig.engines("sender", "receiver", weights=x) for x in (1, 1.05, 2)]
    await rig.proxy(*(engine for group in groups for engine in group))
    await rig.check_health()
    await use_each_pair(rig, 30)
    ports = [decoder.alloc_ports[0] for _, decoder in groups]
    assert receivers_of(groups[0][0]) | receivers_of(groups[1][0]) == set(ports[:2])
    assert receivers_of(groups[2][0]) == {ports[2]}
    assert "its canary failed: the models differ" in caplog.text
    assert "pair_breaker_open{" in await rig.metrics()


@pytest.mark.parametrize(("tolerance", "paired"), [(TOLERANCE, 0), (2, 1)])
async def test_a_difference_that_only_the_prefillers_own_token_shows(rig, tolerance, paired):
    prefiller, decoder = await rig.engines("sender", "receiver")
    prefiller.head = 1
    await rig.proxy(prefiller, decoder, canary_tolerance=tolerance)
    assert (await rig.health())["prefillers"] == paired


def test_rounding_is_close_and_other_tokens_are_not():
    ours = [{"a": -1.0, "b": -1.01, "c": -5.0}, {"x": -0.1}]
    assert distance_of(ours, [{"a": -1.02, "b": -1.0, "d": -5.01}, {"y": -3.0}]) < TOLERANCE / 10
    for other in ([{"d": -1.0, "e": -1.01, "f": -5.0}], [{"c": -0.5, "d": -2.0, "e": -6.0}], []):
        assert distance_of(ours, other) > TOLERANCE


async def test_a_blocked_pair_is_found_before_traffic_and_used_once_it_works(
    rig, monkeypatch, caplog
):
    monkeypatch.setattr(canary, "ARRIVAL_S", 0.2)
    prefiller, decoder = await rig.engines("sender", "receiver")
    prefiller.report = lambda *_: None
    await rig.proxy(prefiller, decoder)
    await use_each_pair(rig, 2)
    assert prefiller.requests == [] and "the data path is blocked" in caplog.text
    assert "data path" in (await rig.health())["problems"][0]
    prefiller.report = ProxyNotif
    while not (await rig.health())["prefillers"]:
        await rig.context.fleet.refresh()
    await rig.ask()
    assert len(prefiller.requests) == 1


@pytest.mark.parametrize("side", [0, 1], ids=["prefiller", "decoder"])
@pytest.mark.parametrize(
    "how", [400, 401, 408, 500, "silence", "{", '{"choices": [{"logprobs": null}]}']
)
async def test_a_canary_that_compared_nothing_is_tried_again(rig, monkeypatch, side, how):
    engines = prefiller, _ = await rig.engines("sender", "receiver")
    mend = spoil_canaries(engines[side], how)
    if how == "silence":
        monkeypatch.setattr(canary, "ANSWER_S", 0.2)
    await rig.proxy(*engines)
    assert not await sends_kv(rig, prefiller)
    assert "nothing was compared" in (await rig.health())["problems"][0]
    mend()
    await until_paired(rig)
    assert await sends_kv(rig, prefiller)


async def test_unlike_models_are_found_once_they_can_be_compared(rig, caplog):
    prefiller, decoder = await rig.engines("sender", "receiver")
    prefiller.weights = 9
    mend = spoil_canaries(decoder, 408)
    await rig.proxy(prefiller, decoder)
    assert not await sends_kv(rig, prefiller)
    mend()
    while "the models differ" not in str(await rig.health()):
        await rig.context.fleet.refresh()
    assert "the models differ" in caplog.text and not await sends_kv(rig, prefiller)


@pytest.mark.parametrize("how", [408, "{"])
async def test_an_engine_that_did_not_tell_its_ports_is_asked_again(rig, how):
    prefiller, decoder = await rig.engines("sender", "receiver")
    decoder._describe = lambda _: refusal(how) if how == 408 else web.Response(text=how)
    await rig.proxy(prefiller, decoder)
    assert not await sends_kv(rig, prefiller)
    del decoder._describe
    await rig.check_health()
    await rig.check_health()
    assert await sends_kv(rig, prefiller)


@FLOWS
@pytest.mark.parametrize("lacking", [[0], [1], [0, 1]], ids=["prefiller", "decoder", "both"])
@pytest.mark.parametrize(
    ("weights", "slips", "is_alike"),
    [(1, 0, True), (1, 40, True), (1, 4, False), (2, 0, False)],
    ids=["same", "ties", "a fine-tune", "another model"],
)
async def test_without_logprobs_tokens_are_compared(rig, ours, lacking, weights, slips, is_alike):
    engines = prefiller, _ = await rig.engines("sender", "receiver", ours=ours)
    for side in lacking:
        engines[side].head = None
    prefiller.weights = weights
    prefiller.slips = slips
    await rig.proxy(*engines)
    assert await sends_kv(rig, prefiller) == is_alike
    assert ("tokens differ" in str(await rig.health())) != is_alike


@FLOWS
@pytest.mark.parametrize("head", [0, None], ids=["logprobs", "tokens"])
@pytest.mark.parametrize("weights", [1, 2])
async def test_a_small_context_is_tried_with_a_short_prompt(rig, ours, head, weights):
    prefiller, decoder = await rig.engines("sender", "receiver", ours=ours)
    prefiller.max_model_len = 64
    decoder.max_model_len = 96
    prefiller.head = head
    prefiller.weights = weights
    await rig.proxy(prefiller, decoder)
    assert await sends_kv(rig, prefiller) == (weights == 1)


@FLOWS
@pytest.mark.parametrize("weights", [1, 2])
async def test_engines_are_tried_with_the_first_clients_key(rig, ours, weights):
    prefiller, decoder = await rig.engines("sender", "receiver", ours=ours, api_key="k")
    prefiller.weights = weights
    await rig.proxy(prefiller, decoder)
    assert (await rig.ask(headers={"Authorization": "Bearer wrong"})).status == 401
    assert await sends_kv(rig, prefiller, headers={"Authorization": "Bearer k"}) == (weights == 1)
    assert prefiller.canaries


async def test_lmcaches_engines_are_tried_and_sent_no_cancel(rig):
    like, unlike, decoder = await rig.engines("sender", "sender", "receiver", ours=False)
    unlike.weights = 2
    await rig.proxy(like, unlike, decoder, routing="round-robin")
    await use_each_pair(rig, 4)
    assert (len(like.requests), len(unlike.requests)) == (4, 0)
    assert decoder.cancels == [] and like.describes == 0


async def test_a_decoder_that_loads_nothing_does_not_pass_by_agreeing_with_itself(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    decoder.fails_loads = True
    await rig.proxy(prefiller, decoder)
    assert not await sends_kv(rig, prefiller)
    assert "loaded none" in (await rig.health())["problems"][0]


@pytest.mark.parametrize("fault", ["refusal", "no load", "other tokens"])
async def test_doctor_passes_no_canary_that_showed_nothing(rig, fault):
    prefiller, decoder = await rig.engines("sender", "receiver")
    if fault == "refusal":
        spoil_canaries(decoder, 408)
    decoder.fails_loads = fault == "no load"
    if fault == "other tokens":
        decoder.head = None
        prefiller.weights = 2

    def say(finding):
        assert not finding.startswith("canary"), finding

    cause = {"refusal": "408", "no load": "loaded none", "other tokens": "tokens differ"}[fault]
    with pytest.raises(doctor.Diagnosis, match=cause):
        await doctor.Doctor(prefiller.url, decoder.url, None, None).examine(say)
