"""The life of a request in vLLM's own scheduler, one step at a time."""

from unittest import mock

import pytest
import torch
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request, RequestStatus

from pdtransfer.engine.staged_flag import flag_writer
from pdtransfer.integrations.vllm.scheduler.prompts import extras_of, identify, transferred_tokens
from pdtransfer.model.keys import KeySpace
from pdtransfer.model.layout import KVGroup, Layout
from tests.kit import HOST, prompt, until
from tests.vllm.files import adapter
from tests.vllm.flows import waiting_for
from tests.vllm.rig import (
    CHUNK,
    NAMES,
    TOKENS,
    alike,
    decode,
    full,
    hold,
    hybrid,
    live,
    run,
    settle,
    stream,
    take_blocks,
    transfer,
)


def test_a_steps_chunks_leave_before_the_next_step(engine):
    prefiller, decoder = engine(max_num_batched_tokens=2 * CHUNK), engine()
    stream(prefiller, decoder, TOKENS)
    request = decoder.add(TOKENS, waiting_for("r"))
    prefiller.step()
    take_blocks(request, decoder)
    until(lambda: live(decoder, "receiver").received_bytes == 2 * CHUNK * 4 * 2 * 32)
    run(request, prefiller, decoder)
    assert decoder.computed[request.request_id] == 1


def test_pages_are_granted_while_the_first_step_is_launched(engine):
    prefiller, decoder, granted = engine(), engine(), []
    stream(prefiller, decoder, TOKENS)
    request = decoder.add(TOKENS, waiting_for("r"))
    decoder.step()

    def nothing_is_sent(layer):
        take_blocks(request, decoder)
        granted.append(until(lambda: live(decoder, "receiver").filling_pages))
        assert not live(prefiller, "sender").sent_bytes

    with mock.patch.object(prefiller, "after_layer", nothing_is_sent):
        prefiller.step()
    run(request, prefiller, decoder)
    assert len(granted) == len(NAMES) and decoder.computed[request.request_id] == 1


def test_layers_leave_while_later_ones_are_computed(engine):
    prefiller = engine(settings={"use_layerwise": True, "pd_layer_groups": 2})
    decoder, seen = engine(), []
    stream(prefiller, decoder, TOKENS)
    request = decoder.add(TOKENS, waiting_for("r"))
    decoder.step()

    def half_is_sent(layer):
        if layer == NAMES[1] and not seen:
            take_blocks(request, decoder)
            seen.append(until(lambda: live(prefiller, "sender").sent_bytes == 199 * 2 * 2 * 32))

    prefiller.after_layer = half_is_sent
    run(request, prefiller, decoder)
    assert seen and decoder.computed[request.request_id] == 1


def test_blocks_stay_until_they_are_packed(engine):
    prefiller, decoder = engine(), engine()
    run(stream(prefiller, decoder, TOKENS), prefiller)
    for _ in range(5):
        prefiller.step()
    assert not prefiller.is_idle()
    assert decode(prefiller, decoder, TOKENS, waiting_for("r")) == 1


@pytest.mark.parametrize("specs", [alike(full()), hybrid()], ids=["full", "hybrid"])
@pytest.mark.parametrize("flow", ["streamed", "held"])
def test_a_prefiller_that_preempts(engine, proxy, specs, flow):
    prefiller, decoder = engine(specs, max_num_batched_tokens=64), engine(specs)
    if flow == "held":
        request = prefiller.add(TOKENS, {"do_remote_decode": True})
    else:
        request = stream(prefiller, decoder, TOKENS, proxy=proxy)
        waiting = decoder.add(TOKENS, waiting_for("r"))
        decoder.step()
    prefiller.step()
    if flow == "streamed":
        take_blocks(waiting, decoder)
        until(lambda: live(decoder, "receiver").received_bytes)
    assert prefiller.scheduler.reset_prefix_cache(reset_running_requests=True)
    run(request, prefiller)
    assert request.num_preemptions == 1
    if flow == "held":
        assert decode(prefiller, decoder, TOKENS, prefiller.replies[request.request_id]) == 1
    else:
        run(waiting, decoder)
        assert decoder.computed[waiting.request_id] == 1
        assert proxy.next()["type"] == "ProxyNotif"
        settle(prefiller, decoder)
        assert proxy.is_silent()


@pytest.mark.parametrize("steps", [0, 1, 4], ids=["queued", "prefilling", "decoding"])
def test_an_abort_at_the_prefiller_frees_its_blocks(engine, steps):
    prefiller = engine(hybrid(), max_num_batched_tokens=64)
    request = prefiller.add(TOKENS, {"do_remote_decode": True}, max_tokens=9)
    for _ in range(steps):
        prefiller.step()
    prefiller.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    settle(prefiller)
    assert live(prefiller, "sender").active_requests == 0


@pytest.mark.parametrize("when", ["new", "claimed", "loading"])
def test_an_abort_at_the_decoder_turns_the_sender_away(engine, proxy, when):
    prefiller, decoder = engine(max_num_batched_tokens=64), engine(alike(full(heads=1)), tp=2)
    sent = stream(prefiller, decoder, TOKENS, proxy=proxy)
    request = decoder.add(TOKENS, waiting_for("r"))
    if when != "new":
        decoder.step()
    if when == "loading":
        prefiller.step()
        take_blocks(request, decoder)
    decoder.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    settle(decoder)
    run(sent, prefiller)
    assert proxy.next()["code"] == "cancelled"
    settle(prefiller)


def test_a_load_that_nobody_sends_ends_in_a_recompute(engine):
    decoder = engine(settings={"pd_progress_timeout_sec": 0.2})
    assert decode(decoder, decoder, TOKENS, waiting_for("r")) == len(TOKENS)


def test_a_failed_transfer_is_computed_under_vllms_default_policy_too(engine):
    decoder = engine(policy="fail", settings={"pd_progress_timeout_sec": 0.2})
    request = decoder.add(TOKENS, waiting_for("r"))
    settle(decoder)
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert decoder.computed[request.request_id] == len(TOKENS)


def test_a_shorter_prompt_under_the_same_id_is_not_taken_for_the_whole(engine):
    prefiller, decoder = engine(), engine()
    assert decode(prefiller, decoder, TOKENS, hold(prefiller, TOKENS[:100])) == len(TOKENS)


def test_a_prompt_of_one_token_still_notifies(engine, proxy):
    prefiller, decoder = engine(), engine()
    stream(prefiller, decoder, [7], proxy=proxy)
    assert decode(prefiller, decoder, [7], waiting_for("r")) == 1
    assert proxy.next()["type"] == "ProxyNotif"


def test_the_samples_of_one_prompt_are_sent_and_loaded_once(engine):
    prefiller, decoder = engine(), engine(enable_prefix_caching=True)
    names = [f"{sample}_cmpl-a-0-0123abcd" for sample in range(3)]
    replies = [hold(prefiller, TOKENS, name=name) for name in names]
    assert replies[0] == replies[1] == replies[2]
    for name in names:
        decoder.add(TOKENS, replies[0], name=name)
    settle(prefiller, decoder)
    assert [decoder.computed[name] for name in names] == [1, 200 % 16, 200 % 16]
    assert decoder.total("loaded_tokens") == 199


def test_each_prompt_of_a_call_has_its_own_id(engine, proxy):
    prefiller, decoder = engine(), engine()
    for index in range(2):
        name = f"cmpl-a-7-{index}-01234567"
        stream(prefiller, decoder, prompt(index, 50), proxy=proxy, name=name)
        assert decode(prefiller, decoder, prompt(index, 50), waiting_for("r"), name=name) == 1
    assert [proxy.next()["req_id"] for _ in range(2)] == ["r", "r#1"]


@pytest.mark.parametrize("tp", [1, 2])
def test_a_plain_request_waits_a_step_only_while_a_staged_transfer_is_unread(engine, proxy, tp):
    prefiller, decoder = engine(), engine(alike(full(heads=2 // tp)), tp=tp)

    def runs_at_once():
        request, computes = decoder.add(prompt(1, 50)), decoder.step()
        run(request, decoder)
        return bool(computes)

    assert runs_at_once()
    run(prefiller.add(TOKENS, {"disagg_spec": decoder.spec("r", **proxy.fields)}), prefiller)
    assert [proxy.next()["type"] for _ in range(tp)] == ["ProxyNotif"] * tp
    assert not runs_at_once()
    assert decode(prefiller, decoder, TOKENS, None) == 1
    assert runs_at_once()
    assert flag_writer(decoder.scheduler.connector.planner.peers.staged_flag.name) is None


def test_a_scheduler_on_another_host_asks_about_each_plain_request(engine, proxy):
    def elsewhere(name):
        return flag_writer(name + "-absent")

    with mock.patch("pdtransfer.engine.rank.peers.flag_writer", elsewhere):
        prefiller, decoder = engine(), engine()
    run(prefiller.add(TOKENS, {"disagg_spec": decoder.spec("r", **proxy.fields)}), prefiller)
    assert proxy.next()["type"] == "ProxyNotif"
    assert decode(prefiller, decoder, TOKENS, None) == 1


def test_a_lookup_takes_the_least_over_the_ranks(engine, proxy):
    prefiller, decoder = engine(), engine(alike(full(heads=1)), tp=2)
    run(prefiller.add(TOKENS, {"disagg_spec": decoder.spec("r", **proxy.fields)}), prefiller)
    assert [proxy.next()["type"] for _ in range(2)] == ["ProxyNotif"] * 2
    decoder.ranks[1].connector.worker.peers.ends["receiver"].lookup = lambda *_, **__: 2 * CHUNK
    assert decode(prefiller, decoder, TOKENS, None) == len(TOKENS) - 2 * CHUNK


def test_kv_loads_only_under_its_own_salt_and_adapter(engine, tmp_path):
    prefiller, decoder = engine(), engine()
    for fields in ({"cache_salt": "a"}, adapter(tmp_path, 1.0)):
        assert decode(prefiller, decoder, TOKENS, hold(prefiller, TOKENS, **fields)) == len(TOKENS)
        assert transfer(prefiller, decoder, TOKENS, **fields) == 1


def image(name, offset=3, length=4, processor="p"):
    """Return a request's fields, as the API process gives them for an image that it has hashed."""
    place = PlaceholderRange(offset=offset, length=length)
    return {
        "mm_features": [MultiModalFeatureSpec(None, "image", name, place, mm_hash=name)],
        "trace_headers": processor and {"pdtransfer-media": processor},
    }


def test_keys_cover_all_that_decides_the_kv(tmp_path):
    def key(**fields):
        request = Request("r", TOKENS, SamplingParams(), None, **fields)
        assert identify(request) is None
        space = KeySpace(Layout("m", CHUNK, (KVGroup((0,), 1, 1, 2, "float16", 16),)))
        return space.prompt(TOKENS, extras_of(request)).key(1, CHUNK)

    embeds = torch.zeros(200, 8, dtype=torch.bfloat16)
    variants = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        adapter(tmp_path / "a", 1.0),
        adapter(tmp_path / "b", 2.0),
        {"lora_request": LoRARequest("a", 1, str(tmp_path / "a"), is_3d_lora_weight=True)},
        image("0" * 64),
        image("0" * 63 + "1"),
        image("0" * 64, offset=4),
        image("0" * 64, length=5),
        image("0" * 64, processor="another"),
        {"prompt_embeds": embeds},
        {"prompt_embeds": embeds + 1},
        {"prompt_embeds": embeds, "prompt_is_token_ids": [True] * 200},
    ]
    keys = [key(**fields) for fields in variants]
    assert len(set(keys)) == len(variants)
    assert keys == [key(**fields) for fields in variants]


@pytest.mark.parametrize("fields", [image("a uuid", processor=None), {"resumable": True}])
def test_a_request_that_cannot_be_identified_has_nothing_to_share(fields):
    request = Request("r", TOKENS, SamplingParams(), None, **fields)
    assert identify(request) and transferred_tokens(request, has_state=False) == 0


@pytest.mark.parametrize("unknown_to", ["prefiller", "decoder", "both"])
def test_nobody_waits_for_a_request_that_cannot_be_identified(engine, proxy, tmp_path, unknown_to):
    prefiller, decoder = engine(), engine()
    known = adapter(tmp_path, 1.0)
    unknown = {"lora_request": LoRARequest("policy", 1, "/on/another/host")}
    spec = decoder.spec("s", flow="streamed", proxy_host=HOST, proxy_port=proxy.port)
    prefiller.add(TOKENS, {"disagg_spec": spec}, **known if unknown_to == "decoder" else unknown)
    fields = known if unknown_to == "prefiller" else unknown
    assert decode(prefiller, decoder, TOKENS, waiting_for("s"), **fields) == len(TOKENS)
    assert proxy.next()["req_id"] == "s"


def test_an_engine_whose_sender_has_died_stops_too(engine, monkeypatch):
    prefiller = engine()
    monkeypatch.setattr("pdtransfer.core.send.machine.SenderMachine.extend", None)
    with pytest.raises(RuntimeError, match="sender has stopped"):
        until(lambda: hold(prefiller, TOKENS) and False)
