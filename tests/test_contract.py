import json

import pytest

from pdtransfer import UsageError, contract
from pdtransfer.contract import EngineInfo, ReplyParams, RequestParams
from pdtransfer.core.messages import MAX_LOGPROBS, FirstToken

RANKS = [("10.0.0.2", 7300, 7400), ("10.0.0.2", 7301, 7401)]


def as_json(params):
    return json.loads(json.dumps(params.to_dict()))


def test_a_spec_is_written_as_the_manual_shows_and_read_back():
    spec = contract.disagg_spec("r", RANKS, proxy=("10.0.0.9", 7500), is_streamed=True)
    sent = as_json(RequestParams(disagg_spec=spec, pd_timing=True))
    assert sent == {
        "disagg_spec": {
            "req_id": "r",
            "receiver_host": "10.0.0.2",
            "receiver_init_port": [7300, 7301],
            "receiver_alloc_port": [7400, 7401],
            "flow": "streamed",
            "proxy_host": "10.0.0.9",
            "proxy_port": 7500,
            "report_failures": True,
        },
        "pd_timing": True,
    }
    target = RequestParams.read(sent).target(total_tokens=9, prompt=2)
    assert (target.req_id, target.total_tokens, list(target.addresses)) == ("r#2", 9, RANKS)


def test_a_staged_spec_names_no_flow():
    assert "flow" not in contract.disagg_spec("r", RANKS, proxy=("p", 1), is_streamed=False)


def test_a_held_reply_is_a_decoders_request():
    reply = as_json(ReplyParams.held("r", [("10.0.0.1", 7200)]))
    assert reply["do_remote_decode"] is False
    params = RequestParams.read(reply)
    assert params.do_remote_prefill and not params.asks_for_prefiller
    assert params.awaited() == ("r", (("10.0.0.1", 7200),))
    assert params.awaited(prompt=1) is None


def test_the_largest_first_token_passes_through_json_unchanged():
    count = MAX_LOGPROBS + 1
    logprobs = [float("-inf"), *[-1 / 3] * MAX_LOGPROBS]
    token = FirstToken(
        token=1 << 20, logprob_tokens=[1 << 20] * count, logprobs=logprobs, seal=bytes(32)
    )
    reply = as_json(ReplyParams(pd_first_token=contract.token_text(token)))
    assert RequestParams.read(reply).first_token() == token


@pytest.mark.parametrize(
    "text",
    [None, 7, [7], "", "é", "AAA", "kZGR" * 2000, "A" * 100_000],
    ids=lambda text: repr(text)[:9],
)
def test_a_malformed_first_token_is_no_token(text):
    assert RequestParams.read({"pd_first_token": text}).first_token() is None


def test_a_spec_cannot_say_that_its_engine_hands_over():
    spec = contract.disagg_spec("r", RANKS, proxy=("p", 1), is_streamed=True)
    params = RequestParams.read({"disagg_spec": {**spec, "hands_over": True}})
    assert not params.target(total_tokens=9).hands_over


def test_a_reply_keeps_its_zeros():
    reply = ReplyParams(pd_engine=EngineInfo(role="sender"), pd_loaded_tokens=0, first_tok=0)
    assert ReplyParams.read(as_json(reply)) == reply
    assert ReplyParams().to_dict() == {}


def test_a_malformed_field_does_not_hide_that_nothing_was_loaded():
    assert ReplyParams.read({"pd_queue_ms": "soon", "pd_loaded_tokens": 0}).pd_loaded_tokens == 0


@pytest.mark.parametrize("junk", [None, [], "text", 3, {"pd_engine": 3}, {"remote_block_ids": [1]}])
def test_what_is_not_ours_says_nothing(junk):
    assert RequestParams.read(junk) == RequestParams()
    assert ReplyParams.read(junk) == ReplyParams()


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({}, "no pd_req_id"),
        ({"pd_req_id": 3}, "printable characters"),
        ({"pd_req_id": "r", "pd_sources": []}, "pair for each"),
        ({"pd_req_id": "r", "pd_sources": [["host"]]}, "pair for each"),
        ({"pd_req_id": "r", "pd_sources": [["host", 0]]}, "port from 1"),
    ],
)
def test_a_decoders_bad_params_name_their_cause(params, cause):
    with pytest.raises(UsageError, match=cause):
        RequestParams.read(params).awaited()


@pytest.mark.parametrize("spec", ["text", {"flow": "held", "req_id": "r"}, {}, {"req_id": "r"}])
def test_a_bad_spec_is_refused(spec):
    with pytest.raises(UsageError):
        RequestParams.read({"disagg_spec": spec}).target(total_tokens=1)
