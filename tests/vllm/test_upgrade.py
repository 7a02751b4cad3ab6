"""The steps of an upgrade in docs/deployment.md, on real servers, while clients keep asking."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kit import until
from tests.vllm import servers
from tests.vllm.servers import Server, assert_same, fresh_id, token_ids

pytestmark = [pytest.mark.timeout(900), pytest.mark.servers, pytest.mark.long]

PROMPTS = [token_ids(seed, 150 + seed) for seed in range(3)]


class Clients:
    """They ask whichever proxy is `proxy`, as behind a load balancer. Each answer must be right."""

    def __init__(self, proxy, expected):
        self.proxy, self._stop, self._pool = proxy, threading.Event(), ThreadPoolExecutor()
        self.asking = {}
        self._runs = [self._pool.submit(self._ask, n, answer) for n, answer in enumerate(expected)]

    def _ask(self, number, expected):
        while not self._stop.is_set():
            proxy = self.asking[number] = self.proxy
            assert_same(proxy.complete(PROMPTS[number], cache_salt=fresh_id()), expected, 1e-3)

    def close(self):
        self._stop.set()
        for run in self._runs:
            run.result()


def moves_kv(prefiller, decoder):
    sent, loaded = prefiller.metric("pdtransfer_sent_bytes_total"), decoder.loaded()
    until(lambda: prefiller.metric("pdtransfer_sent_bytes_total") > sent, "a transfer")
    until(lambda: decoder.loaded() > loaded + 1000, "loads")


def test_each_engine_and_the_proxy_are_replaced_and_no_request_fails(tiny_model, tmp_path):
    listing = tmp_path / "engines.yaml"

    def list_engines(prefillers, decoders):
        sides = {"prefillers": prefillers, "decoders": decoders}
        text = "".join(f"{side}: {[x.url for x in engines]}\n" for side, engines in sides.items())
        (tmp_path / "new").write_text(text)
        (tmp_path / "new").replace(listing)

    def start_proxy(name):
        flags = "--engines", listing, "--health-interval", 0.5
        return stack.enter_context(servers.proxy_of(tmp_path / name, *flags))

    with contextlib.ExitStack() as stack:
        old, new = (
            [
                stack.enter_context(Server(tiny_model, tmp_path / f"{age}{role}", role=role))
                for role in ("kv_producer", "kv_consumer")
            ]
            for age in ("old", "new")
        )
        for server in old + new:
            server.ready()
        running = [[old[0]], [old[1]]]
        list_engines(*running)
        first = servers.routing(start_proxy("first"))
        expected = [old[1].alone(ids) for ids in PROMPTS]
        with contextlib.closing(Clients(first, expected)) as clients:
            moves_kv(*old)
            for side in (1, 0):
                running[side].append(new[side])
                list_engines(*running)
                until(lambda: first.metric("pdtransfer_proxy_engine_ready") == 3, "the new engine")
                running[side].remove(old[side])
                list_engines(*running)
                until(lambda: first.metric("pdtransfer_proxy_engine_ready") == 2, "one to leave")
                until(old[side].is_clean)
                old[side].kill()
                moves_kv(running[0][0], running[1][0])

            clients.proxy = second = servers.routing(start_proxy("second"))
            until(lambda: set(clients.asking.values()) == {second}, "the traffic to move")
            first.signal(signal.SIGTERM)
            second.says("its canary passed")
            moves_kv(*new)
        assert second.metric("pdtransfer_proxy_failures_total") == 0
