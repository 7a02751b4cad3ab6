"""A client cannot tell the proxy from one engine."""

import asyncio
import json

import openai
import pytest

from tests.proxy.openai_cases import CASES, ask


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client, on /v1/completions.
@pytest.mark.parametrize("ours", [True, False], ids=["streamed", "staged"])
async def test_the_openai_client_gets_one_engines_answers(rig, ours):
    prefiller, decoder, single = await rig.engines("sender", "receiver", "receiver", ours=ours)
    await rig.proxy(prefiller, decoder)
    with (
        openai.OpenAI(base_url=f"{rig.url}/v1", api_key="k", max_retries=0) as proxied,
        openai.OpenAI(base_url=f"{single.url}/v1", api_key="k", max_retries=0) as direct,
    ):
        for case in CASES:
            before = len(prefiller.requests)
            answer = await asyncio.to_thread(ask, proxied, "m", case)
            assert answer == await asyncio.to_thread(ask, direct, "m", case), case.name
            if case.transfers and (ours or case.name != "several prompts"):
                assert len(prefiller.requests) == before + 1, case.name
        assert [m.id for m in await asyncio.to_thread(proxied.models.list)] == ["m"]
    assert "failures_total{" not in await rig.metrics()
    assert len(rig.context.reports) == 0


async def test_the_streamed_contract(rig):
    prefiller, decoder = await rig.engines("sender", "receiver", ranks=2)
    await rig.proxy(prefiller, decoder)
    await rig.ask(
        headers={"authorization": "Bearer theirs"},
        n=2,
        kv_transfer_params={"disagg_spec": "theirs"},
        vllm_xargs={"kv_transfer_params": "theirs"},
    )
    spec = prefiller.requests[0]["kv_transfer_params"]["disagg_spec"]
    assert spec == {
        "req_id": spec["req_id"],
        "receiver_host": "127.0.0.1",
        "receiver_init_port": [1, 2],
        "receiver_alloc_port": decoder.alloc_ports,
        "flow": "streamed",
        "proxy_host": "127.0.0.1",
        "proxy_port": rig.context.link.port,
        "report_failures": True,
    }
    params = {"do_remote_prefill": True, "pd_req_id": spec["req_id"]}
    assert decoder.requests == [
        {"model": "m", "prompt": "Hello", "n": 2, "vllm_xargs": {}, "kv_transfer_params": params}
    ]
    for engine in (prefiller, decoder):
        assert engine.headers[0]["Authorization"] == "Bearer theirs"
    assert 'prefills_total{outcome="streamed"} 1.0' in await rig.metrics()
    assert decoder.cancels == []


async def test_staged_waits_for_every_rank(rig):
    prefiller, decoder = await rig.engines("sender", "receiver", ranks=2, ours=False)
    await rig.proxy(prefiller, decoder)
    prefiller.report = lambda _, rank: None if rank else True
    asking = asyncio.ensure_future(rig.ask())
    await rig.until(lambda: prefiller.requests)
    await rig.ask(prompt_logprobs=1)  # A later request goes straight through, and overtakes it.
    assert len(decoder.requests) == 1 and not asking.done()

    spec = prefiller.requests[0]["kv_transfer_params"]["disagg_spec"]
    await prefiller.push(spec, {"type": "ProxyNotif", "req_id": spec["req_id"]})
    assert (await asking).status == 200
    assert "flow" not in spec and "kv_transfer_params" not in decoder.requests[1]
    assert prefiller.describes == 0


async def test_stock_lmcache_is_given_a_tag_for_each_salt_and_adapter(rig):
    prefiller, decoder = await rig.engines("sender", "receiver", ours=False)
    await rig.proxy(prefiller, decoder)
    for fields in ({}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"model": "x"}, {"model": "y"}):
        await rig.ask(**fields)
    await rig.ask(cache_salt="a", prompt_logprobs=1)  # It goes straight to the decoder.

    def tags(engine):
        return [x.get("kv_transfer_params", {}).get("lmcache.tag.tenant") for x in engine.requests]

    sent = tags(prefiller)
    assert sent[0] is None and len(set(sent)) == 5
    assert tags(decoder) == [*sent, sent[1]]


async def test_short_prompts_go_straight_to_a_decoder(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder, min_prefill_tokens=10)
    await rig.ask(prompt=[1] * 9)
    await rig.ask(prompt=[1] * 10)
    assert [len(body["prompt"]) for body in prefiller.requests] == [10]
    assert ["kv_transfer_params" in body for body in decoder.requests] == [False, True]


async def test_bad_bodies(rig):
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder, max_body_size=1 << 18)

    async def unsized():
        yield b" " * (1 << 19)

    url = f"{rig.url}/v1/completions"
    for body, status in [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"[" * 100_000, 400),
        (b" " * (1 << 19), 413),
        (unsized(), 413),
    ]:
        async with rig.http.post(url, data=body) as response:
            assert response.status == (await response.json())["error"]["code"] == status
    assert decoder.requests == []

    # What only Python's parser takes is served, and cannot smuggle parameters.
    odd = {"prompt": "\ud800", "top_p": float("nan"), "kv_transfer_params": {"mine": 1}}
    async with rig.http.post(url, data=json.dumps(odd)) as response:
        assert response.status == 200
    assert "mine" not in decoder.requests[0]["kv_transfer_params"]


async def test_engines_with_an_api_key(rig):
    prefiller, decoder = await rig.engines("sender", "receiver", api_key="k")
    await rig.proxy(prefiller, decoder)
    assert (await rig.ask(headers={"Authorization": "Bearer wrong"})).status == 401
    assert (await rig.ask(headers={"Authorization": "Bearer k"})).status == 200
    assert len(prefiller.requests) == 1

    await rig.proxy(prefiller, decoder, api_key="k")
    assert (await rig.ask()).status == 401  # The proxy's own key is not a client's.
    await rig.proxy(prefiller, decoder, api_key="k", lend_api_key=True)
    assert (await rig.ask()).status == 200


async def test_replicas_share_engines(rig):
    engines = await rig.engines("sender", "receiver")
    for _ in range(2):
        await rig.proxy(*engines)
        await rig.ask()
        assert 'prefills_total{outcome="streamed"} 1.0' in await rig.metrics()


async def test_a_conversation_returns_to_its_prefiller(rig):
    first, second, decoder = await rig.engines("sender", "sender", "receiver")
    await rig.proxy(first, second, decoder)
    for turn in range(1, 4):
        for speaker in "ab" if turn % 2 else "ba":
            await rig.ask(prompt=speaker * 4096 + "?" * 600 * turn)
    for prefiller in (first, second):
        assert len({body["prompt"][0] for body in prefiller.requests}) == 1
        assert len(prefiller.requests) == 3
