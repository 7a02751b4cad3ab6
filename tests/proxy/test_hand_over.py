"""A prefiller hands its first token over only to a decoder that samples as it does."""

import asyncio
import json
import logging

import pytest
from aiohttp import web

from pdtransfer.core.messages import ProxyFailure, ProxyNotif
from pdtransfer.diagnose import doctor
from pdtransfer.proxy.fleet.description import NO_HAND_OVER
from pdtransfer.proxy.fleet.pairing import Pair
from pdtransfer.proxy.http import apis
from pdtransfer.proxy.request import prefill
from tests.proxy.fakes import event
from tests.proxy.test_edits import answer_of, answer_with, reply_with, usage_of
from tests.proxy.test_routes import BODIES

# Each case has the two engines' digests, and whether tokens are handed over.
DIGESTS = pytest.mark.parametrize(
    ("digests", "hands_over"),
    [
        (("a", "a"), True),
        (("a", "b"), False),
        (("a", None), False),
        ((None, "a"), False),
        ((None, None), False),
    ],
)
FIRST_TOKEN = {"logprobs": 2, "top_logprobs": 2, "logprob_token_ids": [5], "include": ["x"]}
LATER_TOKENS = {"n": 2, "min_tokens": 5, "echo": False, "stream_options": {"include_usage": True}}


async def engines(rig, digests=("a", "a"), **options):
    pair = await rig.engines("sender", "receiver", **options)
    for engine, digest in zip(pair, digests, strict=True):
        engine.sampling = digest
    return pair


async def started(rig, digests=("a", "a")):
    pair = await engines(rig, digests)
    await rig.proxy(*pair)
    return pair


def failure(req_id, rank=0):
    return ProxyFailure(
        req_id=req_id, rank=rank, code="pool_full", message="no room", retryable=True
    )


def spec_of(prefiller):
    return prefiller.requests[-1]["kv_transfer_params"]["disagg_spec"]


def sampling_of(path, body):
    field = apis.GENERATING[path].sampling_field
    return body[field] if field else body


def with_sampling(path, settings):
    body = json.loads(json.dumps(BODIES[path]))
    sampling_of(path, body).update(settings)
    return body


def answer_before_the_report(prefiller, decoder):
    """No report comes by itself. The decoder sends one token, and ends at the returned event."""
    prefiller.report = lambda req_id, rank: None
    may_end = asyncio.Event()

    async def fault(request):
        await decoder.rig.until(lambda: prefiller.requests)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(event({"choices": [{"index": 0, "text": "first"}]}))
        await may_end.wait()
        await response.write(b"data: [DONE]\n\n")
        return response

    decoder.fault = fault
    return may_end


def whole_usage(path, read):
    """Return the `usage` of a prompt of 100 tokens, with its total wherever the API has one."""
    totals = {"/v1/messages": {}, "/cohere/v2/chat": {}, "/v1/responses": {"input_tokens": 100}}
    return usage_of(path, read, 0) | totals.get(path, {"prompt_tokens": 100})


@DIGESTS
async def test_a_prefiller_keeps_what_its_token_needs_only_if_it_hands_it_over(
    rig, digests, hands_over
):
    prefiller, decoder = await started(rig, digests)
    expected = FIRST_TOKEN | {"min_tokens": 1} if hands_over else {}
    for path in apis.GENERATING:
        body = with_sampling(path, FIRST_TOKEN | LATER_TOKENS)
        assert (await rig.call("POST", path, json=body)).status == 200
        asked = prefiller.requests[-1]
        assert asked["kv_transfer_params"].get("pd_hand_over", False) == hands_over, path
        sampling = sampling_of(path, asked)
        kept = {name: sampling[name] for name in FIRST_TOKEN | LATER_TOKENS if name in sampling}
        assert kept == expected, path
        assert sampling is asked or "min_tokens" not in asked
        decoded = decoder.requests[-1]
        assert "pd_hand_over" not in decoded.pop("kv_transfer_params") and decoded == body
    assert "failures_total{" not in await rig.metrics()


@pytest.mark.parametrize("settings", [{}, {"min_tokens": 0}, {"min_tokens": None}])
async def test_a_first_token_may_end_a_request_that_has_no_minimum(rig, settings):
    prefiller, _ = await started(rig)
    for path in ("/v1/completions", "/inference/v1/generate"):
        assert (await rig.call("POST", path, json=with_sampling(path, settings))).status == 200
        assert "min_tokens" not in sampling_of(path, prefiller.requests[-1])


async def test_a_client_cannot_ask_for_a_hand_over(rig):
    prefiller, _ = await started(rig, ("a", "b"))
    assert (await rig.ask(kv_transfer_params={"pd_hand_over": True})).status == 200
    assert "pd_hand_over" not in prefiller.requests[-1]["kv_transfer_params"]


@pytest.mark.parametrize(("report", "outcome"), [(ProxyNotif, "streamed"), (failure, "failed")])
async def test_a_first_token_does_not_wait_for_the_kvs_report(rig, caplog, report, outcome):
    caplog.set_level(logging.INFO, "pdtransfer.access")
    prefiller, decoder = await started(rig)
    may_end = answer_before_the_report(prefiller, decoder)
    async with rig.post(stream=True) as response:
        assert b"first" in await response.content.readline()
        assert "outcome;desc=streamed" in response.headers["Server-Timing"]
        spec = spec_of(prefiller)
        await prefiller.push(spec, report(spec["req_id"]))
        counts = [line for line in (await rig.metrics()).splitlines() if "prefills_total{" in line]
        assert counts == [f'prefills_total{{outcome="{outcome}"}} 1.0']
        may_end.set()
        assert (await response.read()).endswith(b"data: [DONE]\n\n")
    await rig.eventually(lambda: "outcome=" in caplog.text)
    assert f"outcome={outcome} " in caplog.text


async def test_a_transfer_that_is_never_reported_is_not_logged_as_streamed(
    rig, caplog, monkeypatch
):
    monkeypatch.setattr(prefill, "_LINGER_S", 0.01)
    caplog.set_level(logging.INFO, "pdtransfer.access")
    answer_before_the_report(*await started(rig)).set()
    assert (await rig.ask(stream=True)).status == 200
    await rig.eventually(lambda: "outcome=" in caplog.text)
    assert "outcome=pending " in caplog.text


async def test_with_no_hand_over_an_early_answer_shows_its_transfer_as_pending(rig):
    answer_before_the_report(*await started(rig, ("a", "b"))).set()
    assert "outcome;desc=pending" in (await rig.ask(stream=True)).headers["Server-Timing"]


@pytest.mark.parametrize("path", apis.GENERATING)
@pytest.mark.parametrize("hands_over", [True, False])
async def test_a_whole_prompt_is_not_billed_as_cached_after_its_transfer_failed(
    rig, path, hands_over
):
    prefiller, decoder = await started(rig, ("a", "a" if hands_over else "b"))
    prefiller.report = failure
    reply_with(prefiller, answer_of(0, path, whole_usage(path, 32)))
    # A count below the whole prompt is of the decoder's own cache, and stays.
    cases = [(100, 32 if hands_over else 100), (64, 64)]
    for is_stream in (False, True):
        for said, shown in cases:
            answer_with(decoder, answer_of(1, path, whole_usage(path, said), is_stream), is_stream)
            cancels = len(decoder.cancels)

            async def after_the_failure(request, answer=decoder.fault, cancels=cancels):
                req_id = (await request.json())["kv_transfer_params"]["pd_req_id"]
                await rig.until(lambda: req_id in decoder.cancels[cancels:])
                return await answer(request)

            decoder.fault = after_the_failure
            got = await (await rig.call("POST", path, json=BODIES[path])).text()
            assert got.encode() == answer_of(1, path, whole_usage(path, shown), is_stream)


@pytest.mark.parametrize("path", apis.GENERATING)
async def test_a_whole_prompt_is_not_billed_as_cached_before_its_transfer_is_reported(rig, path):
    prefiller, decoder = await started(rig)
    prefiller.report = lambda req_id, rank: None
    reply_with(prefiller, answer_of(0, path, whole_usage(path, 32)))
    for is_stream in (False, True):
        answer_with(decoder, answer_of(1, path, whole_usage(path, 100), is_stream), is_stream)
        got = await (await rig.call("POST", path, json=BODIES[path])).text()
        assert got.encode() == answer_of(1, path, whole_usage(path, 32), is_stream)


@DIGESTS
async def test_the_log_says_once_why_a_pair_hands_no_token_over(rig, caplog, digests, hands_over):
    await started(rig, digests)
    assert (await rig.ask()).status == 200
    fleet = rig.context.fleet
    (pair,) = map(Pair, fleet.roster.prefillers, fleet.roster.decoders)
    fleet.pairing._canary_passed(pair, "as a probe after failed transfers does")
    assert caplog.text.count(NO_HAND_OVER) == (not hands_over)


async def test_the_log_suggests_no_hand_over_to_engines_with_another_connector(rig, caplog):
    prefiller, decoder = await engines(rig, ours=False)
    await rig.proxy(prefiller, decoder)
    assert (await rig.ask()).status == 200
    assert "pd_hand_over" not in prefiller.requests[-1]["kv_transfer_params"]
    assert NO_HAND_OVER not in caplog.text


@DIGESTS
async def test_doctor_says_why_a_pair_hands_no_token_over(rig, monkeypatch, digests, hands_over):
    async def measure_nothing(*_):
        """The fake engines have no counters to measure by."""

    monkeypatch.setattr(doctor.Doctor, "_measure", measure_nothing)
    prefiller, decoder = await engines(rig, digests)
    said = []
    await doctor.Doctor(prefiller.url, decoder.url, None, None).examine(said.append)
    assert said[-1] == f"first token: {'handed over' if hands_over else NO_HAND_OVER}"
