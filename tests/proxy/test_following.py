"""One request can be followed: by its id, its timings and its spans."""

import logging
import re
from importlib import metadata

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from typer.testing import CliRunner

from pdtransfer.cli import app
from pdtransfer.proxy.request.timeline import Timeline

TRACE, PARENT = "ab" * 16, "cd" * 8
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


async def test_the_id_is_in_the_reply_the_log_and_both_engines_requests(rig, caplog):
    caplog.set_level(logging.INFO, "pdtransfer.access")
    prefiller, decoder = await rig.engines("sender", "receiver")
    await rig.proxy(prefiller, decoder)
    for headers in ({"X-Request-Id": "mine"}, {}):
        answer = await rig.ask(headers=headers | TRACED, stream=True)
        name = answer.headers["X-Request-Id"]
        assert name == headers.get("X-Request-Id", name) and len(name) >= 4
        for engine in (prefiller, decoder):
            assert engine.headers[-1]["X-Request-Id"] == name
            assert engine.headers[-1]["traceparent"] == TRACED["traceparent"]
        assert decoder.requests[-1]["kv_transfer_params"]["pd_req_id"].startswith(f"{name}.")
        timing = answer.headers["Server-Timing"]
        assert f'pair;desc="{prefiller.url} to {decoder.url}"' in timing
        timed = re.findall(r"(\w+);dur=", timing)
        assert timed == ["wait", "queue", "prefill", "transfer", "first_step"]
        line = f"200 id={name} prefiller={prefiller.url} decoder={decoder.url} outcome=streamed"
        await rig.eventually(lambda line=line: line in caplog.text)
    refused = await rig.call("POST", "/v1/completions", data="{", headers={"X-Request-Id": "a b"})
    assert refused.headers["X-Request-Id"] == "a b"


async def test_a_bodys_request_id_is_not_displaced(rig):
    (decoder,) = await rig.engines("receiver")
    await rig.proxy(decoder)
    assert (await rig.ask(request_id="mine")).headers["X-Request-Id"] == "mine"
    assert "X-Request-Id" not in decoder.headers[0]


def test_the_stages_add_up_to_the_first_byte():
    timeline = Timeline(
        request_id="r",
        prefiller="p",
        decoder="d",
        outcome="streamed",
        is_stream=True,
        arrived=10,
        dispatched=11,
        engine_queue_s=2,
        prefilled=15,
        transferred=16,
        answered=20,
    )
    assert timeline.server_timing().endswith(
        "queue;dur=3000.0, prefill;dur=2000.0, transfer;dur=1000.0, first_step;dur=4000.0"
    )
    timeline.prefilled, timeline.is_stream = 21, False  # its reply came after the decoder's
    assert [(name, end - start) for name, start, end in timeline.stages()][1:] == [
        ("prefill", 3),
        ("transfer", 0),
        ("decode", 4),
    ]


async def test_spans_continue_the_clients_trace(rig, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    prefiller, decoder, collector = await rig.engines("sender", "receiver", "receiver")
    spans = {}

    async def collect(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            spans.update({x.name: x for scope in resource.scope_spans for x in scope.spans})
        rig.changed()
        return web.Response()

    collector.fault = collect
    await rig.proxy(prefiller, decoder, otlp_endpoint=f"{collector.url}/v1/traces")
    await rig.ask(headers=TRACED, stream=True)
    await rig.until(lambda: len(spans) == 5)
    whole = spans.pop("POST /v1/completions")
    assert (whole.trace_id.hex(), whole.parent_span_id.hex()) == (TRACE, PARENT)
    assert {span.parent_span_id for span in spans.values()} == {whole.span_id}
    assert decoder.headers[0]["traceparent"].startswith(f"00-{TRACE}-{whole.span_id.hex()}")


def test_the_version_and_a_wrong_log_level():
    assert metadata.version("pdtransfer") in CliRunner().invoke(app, ["--version"]).stdout
    refused = CliRunner().invoke(app, ["proxy", "--decoder", "h:1", "--log-level", "loud"])
    assert "debug, info, warning, error" in str(refused.exception)
