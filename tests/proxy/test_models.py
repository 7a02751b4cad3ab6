"""Several models, their adapters and their versions, behind one proxy."""

import asyncio
from collections import Counter

import pytest
from typer.testing import CliRunner

from pdtransfer.cli import app
from pdtransfer.diagnose.through_proxy import examine_fleet
from pdtransfer.errors import ConfigError
from pdtransfer.proxy import metrics
from pdtransfer.proxy.fleet import breaker
from pdtransfer.proxy.fleet.address import EngineUrl
from tests.proxy.fakes import answering

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


async def pair_of(rig, **facts):
    engines = await rig.engines("sender", "receiver")
    for engine in engines:
        vars(engine).update(facts)
    return engines


async def restart(rig, engine):
    await engine.kill()
    await rig.check_health()
    engine.adapters = set()
    await engine.start()
    await rig.check_health()


async def test_each_request_goes_to_the_engines_of_its_model(rig):
    a, b = await pair_of(rig, model="a"), await pair_of(rig, model="b", adapters={"tuned"})
    await rig.proxy(*a, *b)
    assert await rig.health() == {"prefillers": 2, "decoders": 2}
    assert [engine.canaries for engine in (a[0], b[0])] == [a[1].alloc_ports, b[1].alloc_ports]
    for model in ["a", "b", "tuned"] * 3:
        assert (await rig.ask(model=model)).status == 200
    assert [[body["model"] for body in engine.requests] for engine in a] == [["a"] * 3] * 2
    assert [[body["model"] for body in engine.requests] for engine in b] == [["b", "tuned"] * 3] * 2
    listed = await (await rig.call("GET", "/v1/models")).json()
    assert [card["id"] for card in listed["data"]] == ["a", "b", "tuned"]

    for _ in range(3):
        relayed = await rig.call("POST", "/tokenize", json={"model": "b", "prompt": "x"})
        form = await rig.call("POST", "/v1/audio/transcriptions", data={"model": "b"})
        assert [(await each.json())["port"] for each in (relayed, form)] == [b[1].port] * 2
        await rig.call("POST", "/v1/completions", json={"prompt": "for the first model"})
    assert len(a[1].requests) == 6


async def test_an_unknown_model_gets_the_engines_404_and_one_that_is_down_503(rig):
    a, b = await pair_of(rig, model="a"), await pair_of(rig, model="b")
    await rig.proxy(*a, *b)
    for name in ("c", ["a"], "x" * 1000):
        unknown = await rig.ask(model=name)
        assert (unknown.status, (await unknown.json())["error"]["message"]) == (404, "refused")
    await b[1].kill()
    await rig.check_health()
    assert [(await rig.ask(model=name)).status for name in "ab"] == [200, 503]
    assert (await rig.health())["problems"] == ["no decoder of b is up"]
    assert 'model="c"' not in await rig.metrics()


async def test_the_list_of_models_needs_the_engines_key(rig):
    a, b = await pair_of(rig, model="a", api_key="k"), await pair_of(rig, model="b", api_key="k")
    await rig.proxy(*a, *b, api_key="k")
    assert (await rig.call("GET", "/v1/models")).status == 401
    assert (
        await rig.call("GET", "/v1/models", headers={"Authorization": "Bearer k"})
    ).status == 200


async def test_an_adapter_comes_back_after_a_restart_until_it_is_unloaded(rig):
    a, b = await pair_of(rig, model="a"), await pair_of(rig, model="b")
    await rig.proxy(*a, *b, admin_routes=True)
    load = {"lora_name": "tuned", "lora_path": "/tuned"}
    unsure = await rig.call("POST", LOAD, json=load)
    assert unsure.status == 400 and "base_model_name" in await unsure.text()
    assert (await rig.call("POST", LOAD, json=load | {"base_model_name": "b"})).status == 200
    assert (await rig.ask(model="tuned")).status == 200
    for engine in (*a, *b):
        await restart(rig, engine)
    await rig.until(lambda: all(engine.adapters for engine in b))
    await rig.check_health()
    assert not any(engine.adapters for engine in a)
    assert f"{b[0].url} to {b[1].url}" in (await rig.ask(model="tuned")).headers["Server-Timing"]

    assert (await rig.call("POST", UNLOAD, json={"lora_name": "tuned"})).status == 200
    await restart(rig, b[1])
    assert (await rig.ask(model="tuned")).status == 404


async def test_an_adapter_that_another_proxy_unloads_stays_unloaded(rig):
    engines = await pair_of(rig)
    await rig.proxy(*engines, admin_routes=True)
    await rig.call("POST", LOAD, json={"lora_name": "tuned", "lora_path": "/tuned"})
    for engine in engines:
        engine.adapters = set()
    await rig.check_health()
    await restart(rig, engines[1])
    assert (await rig.ask(model="tuned")).status == 404
    assert [sum(path == LOAD for _, path, _ in engine.seen) for engine in engines] == [1, 1]


async def test_a_load_that_fails_after_a_restart_is_tried_again(rig, monkeypatch, caplog):
    monkeypatch.setattr(breaker, "FIRST_PROBE_S", 0)
    (decoder,) = await rig.engines("receiver")
    await rig.proxy(decoder, admin_routes=True)
    await rig.call("POST", LOAD, json={"lora_name": "tuned", "lora_path": "/tuned"})
    decoder.fault = answering(500)
    await restart(rig, decoder)
    await rig.eventually(lambda: "cannot load the adapter 'tuned'" in caplog.text)
    decoder.fault = None
    while not decoder.adapters:
        await rig.check_health()


async def test_a_decoder_that_has_lost_an_adapter_unseen_costs_no_request(rig):
    decoders = await rig.engines("receiver", "receiver")
    for decoder in decoders:
        decoder.adapters = {"tuned"}
    await rig.proxy(*decoders)
    decoders[0].adapters = set()
    assert {(await rig.ask(model="tuned", prompt=str(n))).status for n in range(6)} == {200}
    assert len(decoders[0].requests) == 1


async def test_versions_pair_with_their_own_kind_and_share_by_weight(rig, tmp_path):
    old, new = await pair_of(rig, version="1"), await pair_of(rig, version="2", weights=5)
    listed = tmp_path / "engines.yaml"

    def weigh(one, other):
        decoders = f"  - {old[1].url}?weight={one}\n  - {new[1].url}?weight={other}\n"
        listed.write_text(f"prefillers: [{old[0].url}, {new[0].url}]\ndecoders:\n{decoders}")

    async def on_the_new(later_turns=()):
        await rig.context.fleet.refresh()
        found = set()
        for number in range(100):
            messages = [{"role": "user", "content": f"Question {number}"}, *later_turns]
            reply = await rig.call("POST", "/v1/chat/completions", json={"messages": messages})
            pair = reply.headers["Server-Timing"].split('"')[1]
            assert pair in [
                f"{prefiller.url} to {decoder.url}" for prefiller, decoder in (old, new)
            ]
            found |= {number} if pair.endswith(new[1].url) else set()
        return found

    weigh(1, 0)
    await rig.proxy(engines=listed)
    assert await rig.health() == {"prefillers": 2, "decoders": 2}
    assert not await on_the_new()
    weigh(80, 20)
    few = await on_the_new()
    assert 10 <= len(few) <= 30
    assert await on_the_new([{"role": "assistant", "content": "Yes"}, {"role": "user"}]) == few
    weigh(30, 70)
    assert few < (many := await on_the_new()) and 58 <= len(many) <= 82
    weigh(1, 0)
    await old[1].kill()
    assert len(await on_the_new()) == 100


@pytest.mark.parametrize("weight", ["", "-1", "nan", "inf", "10%"])
def test_a_bad_weight_is_named(weight):
    with pytest.raises(ConfigError, match="write a weight"):
        EngineUrl.parse(f"http://host:1?weight={weight}")


async def test_an_engine_without_our_connector_is_asked_whether_it_is_paused(rig):
    awake, paused = await rig.engines("receiver", "receiver", ours=False)
    awake.is_paused = paused.is_paused = False
    await rig.proxy(awake, paused)
    for is_paused in (True, False):
        paused.is_paused = is_paused
        await rig.check_health()
        await asyncio.gather(*(rig.ask(prompt=str(number)) for number in range(8)))
        assert bool(paused.requests) != is_paused


async def test_answers_are_counted_by_model_and_by_a_bounded_number_of_tenants(rig):
    await rig.proxy(*await pair_of(rig), tenant_header="X-Tenant", token_target=1e-9)
    await rig.ask(headers={"X-Tenant": "never served"}, temperature=-1)
    await rig.ask(headers={"X-Tenant": 'a "b"\\'}, stream=True)
    for number in range(metrics.MOST_TENANTS + 9):
        await rig.ask(headers={"X-Tenant": str(number)})
    page = await rig.metrics()
    assert 'answers_total{model="m",result="late",tenant="a \\"b\\"\\\\"} 1.0' in page
    assert 'answers_total{model="m",result="within_target",tenant="(other)"} 10.0' in page
    assert page.count("\nanswers_total") == metrics.MOST_TENANTS + 1 and "never" not in page
    for name in ("first_token", "token", "longest_gap"):
        assert f'{name}_seconds_count{{model="m"}} 1.0' in page


async def test_doctor_examines_a_fleet_through_its_proxy(rig):
    a, b = await pair_of(rig, model="a"), await pair_of(rig, model="b")
    await rig.proxy(*a, *b)
    said = []
    assert await examine_fleet(rig.url, None, said.append) == []
    assert Counter(line.split()[0] for line in said) == {"prefiller": 2, "decoder": 2, "model": 2}
    await b[0].kill()
    await rig.check_health()
    assert await examine_fleet(rig.url, None, said.append) == [
        f"the prefiller {b[0].url} is down. The proxy's log says why.",
        f"the decoder {b[1].url} has passed a canary with no engine of the other side.",
    ]


async def test_doctor_goes_on_past_each_engine_pair_and_cache_server_that_fails(rig):
    prefiller, *decoders = await rig.engines("sender", "receiver", "receiver", "receiver")
    await decoders[0].kill()
    decoders[1].fails_loads = True
    decoders[2].head = 3
    flags = [f"--decoder={each.url}" for each in decoders]
    flags += [f"--prefiller={prefiller.url}", f"--cache=127.0.0.1:{decoders[0].port}"]
    done = await asyncio.to_thread(CliRunner().invoke, app, ["doctor", *flags])
    problems = str(done.exception).splitlines()
    causes = ["does not answer", "loaded none", "the models differ", "the cache server"]
    assert len(problems) == 4 and all(map(str.__contains__, problems, causes)), problems
