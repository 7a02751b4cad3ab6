"""What an operator may get wrong, or see break, on real servers as they come: a producer and a
consumer under vLLM's `fail` policy. The proxy and `doctor` name it, and clients are served."""

import contextlib
import os
import re

import pytest
import requests

from tests.kit import until
from tests.namespaces import firewall, own_network
from tests.vllm import servers
from tests.vllm.flows import hold
from tests.vllm.servers import Server, assert_same, doctor, fresh_id, token_ids

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.servers,
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root"),
]

LENGTH = 200
UCX_PORTS = "7700-7799"


@pytest.fixture(scope="module")
def pair(tiny_model, tmp_path_factory):
    logs, tcp = tmp_path_factory.mktemp("operator"), {"UCX_TLS": "tcp"}
    fenced = {"on_failure": "fail", "environment": tcp | {"UCX_TCP_PORT_RANGE": UCX_PORTS}}
    with (
        own_network(),
        Server(tiny_model, logs / "p.log", role="kv_producer", environment=tcp) as prefiller,
        Server(tiny_model, logs / "d.log", role="kv_consumer", **fenced) as decoder,
    ):
        yield prefiller.ready(), decoder.ready()


def tokens():
    return token_ids(fresh_id(), LENGTH)


def outcome(proxy, decoder):
    """Of one request, whose answer must be right."""
    ids = tokens()
    reply = proxy.post(ids)
    assert reply.ok, reply.text
    assert_same(reply.json(), decoder.alone(ids))
    return re.search(r"outcome;desc=(\w+)", reply.headers["Server-Timing"])[1]


def check_transfers(proxy, decoder):
    servers.routing(proxy, decoder)
    with decoder.loading(LENGTH):
        assert outcome(proxy, decoder) == "streamed"


def test_a_firewalled_data_path_is_found_before_traffic(pair, tmp_path):
    prefiller, decoder = pair
    with contextlib.ExitStack() as stack:
        with firewall(UCX_PORTS):
            status, said = doctor(*pair)
            assert status == 1 and "the data path is blocked" in said and "UCX" in said, said
            proxy = stack.enter_context(servers.proxy(*pair, tmp_path / "log"))
            proxy.ready().says("the data path")
            assert outcome(proxy, decoder) == "unavailable"

            # Behind another router, the sender's own verdict ends the decoder's wait.
            ids = tokens()
            params = hold(prefiller, ids)
            assert_same(decoder.complete(ids, params), decoder.alone(ids))
            until(lambda: re.search(f"{params['pd_req_id']}.*is down", prefiller.log.read_text()))
        check_transfers(proxy, decoder)


def test_a_sound_pair_shows_its_transport_and_speed(pair):
    status, said = doctor(*pair)
    assert status == 0 and "canary: passed" in said, said
    assert "transport: TCP over lo" in said and "GB/s" in said


def test_swapped_roles(pair, tmp_path):
    status, said = doctor(*pair[::-1])
    assert status == 1 and "swapped" in said, said
    with servers.proxy(*pair[::-1], tmp_path / "log") as proxy:
        proxy.ready().says("Are --prefiller and --decoder swapped?")
        assert outcome(proxy, pair[1]) == "unavailable"


@pytest.mark.parametrize("process", ["Worker", "EngineCore"])
def test_a_frozen_prefiller_costs_one_request_a_wait(pair, tmp_path, process):
    prefiller, decoder = pair
    with servers.proxy(*pair, tmp_path / "log") as proxy:
        check_transfers(proxy, decoder)
        with prefiller.stopped(process):
            assert requests.get(f"{prefiller.url}/health", timeout=30).ok
            assert [outcome(proxy, decoder) for _ in range(3)][1:] == ["unavailable"] * 2
            proxy.says("it is frozen")
            assert proxy.metric("pdtransfer_proxy_engine_failures_total", engine=prefiller.url) == 1
            status, said = doctor(*pair)
            assert status == 1 and "passes /health, but computes nothing" in said, said
        check_transfers(proxy, decoder)
