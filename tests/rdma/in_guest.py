"""PD and the cache over soft-RoCE, which takes UCX's real path for verbs. `make test-rdma` runs it.

It shows whether that path is right, and nothing of a real card's speed or of GPUDirect.
"""

import contextlib
import ctypes
import resource
import signal

import pytest

from pdtransfer import ChecksumError, PDError
from pdtransfer.cache.client.client import CacheClient
from pdtransfer.cache.client.index import CacheIndex
from pdtransfer.cache.server.server import CacheServer
from pdtransfer.diagnose.doctor import _transport
from pdtransfer.runtime import shared_memory
from pdtransfer.runtime.engine_kv import EngineKV
from pdtransfer.runtime.network import interfaces
from tests.kit import Cache, prompt, until
from tests.rdma import hosts
from tests.rdma.hosts import ADDRESSES, SHAPE, WAIT_S, cable, packets, receiver, sender

pytestmark = pytest.mark.timeout(900)

SHORT, LONG = 512, 3072


def card(number):
    """Each host has one card. With the other one too, UCX would not need the cable."""
    return {"UCX_NET_DEVICES": f"rxe{number}:1,cable{number}"}


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda make, **environment: stack.enter_context(
            contextlib.closing(hosts.Process(make, **environment))
        )


def moves(source, target, number, tokens=SHORT, **where):
    source.call("send", number, tokens, target.call("ports"), *where.values())
    return source.call("has_sent", number) is True and target.call("load", number, tokens) is True


def moves_by_card(source, target, number):
    before = packets()
    return moves(source, target, number) and packets() - before >= SHORT


def begin_long_write(source, target, number):
    before = packets()
    source.call("send", number, LONG, target.call("ports"))
    until(lambda: packets() > before + 100, within_s=WAIT_S)


def test_with_nothing_configured_kv_goes_by_card_and_doctor_names_it(start):
    source, target = start(sender()), start(receiver())
    before = interfaces.sent_bytes()
    assert moves(source, target, 1)
    said = _transport(before, interfaces.sent_bytes(), SHORT * 4096)
    assert said.startswith("RDMA over rxe") and "TCP" not in said
    assert source.warning() is target.warning() is None
    assert source.call("stats").peers == {"rdma": 1}


def test_a_host_that_falls_back_on_tcp_is_told_why(start):
    source = start(sender(), UCX_NET_DEVICES="cable0")
    target = start(receiver(), UCX_NET_DEVICES="cable1")
    before = packets()
    assert moves(source, target, 1) and packets() == before
    assert "UCX_NET_DEVICES=cable0" in source.warning()
    assert source.call("stats").peers == {"tcp": 1}


def test_transports_that_need_a_card_work_on_loopback(start):
    only_cards = {"UCX_TLS": "rc,cuda_copy,cuda_ipc,sm"}
    source = start(sender(pd_peer_host="127.0.0.1"), **only_cards)
    target = start(receiver(pd_peer_host="127.0.0.1"), **only_cards)
    assert moves(source, target, 1, host="127.0.0.1")


@pytest.mark.parametrize("limit", [64 << 10, 8 << 20])
def test_a_pool_that_may_not_be_pinned_is_refused(start, limit):
    def limited():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
        version_3, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, no_capabilities) == 0
        return receiver()()

    assert "ulimit -l" in str(start(limited).refusal)


def test_each_side_outlives_the_others_death_in_a_write(start):
    source, target = start(sender(), **card(0)), start(receiver(pd_lease_sec=15), **card(1))
    init_port, alloc_port = target.call("ports")
    with cable("rate", "8mbit"):
        begin_long_write(source, target, 1)
        target.close()
    same_ports = {"pd_peer_init_port": [init_port], "pd_peer_alloc_port": [alloc_port]}
    target = start(receiver(pd_lease_sec=15, pd_buffer_size="32MiB", **same_ports), **card(1))
    assert isinstance(source.call("has_sent", 1), PDError)
    assert moves_by_card(source, target, 2) or moves_by_card(source, target, 3)

    with cable("rate", "8mbit"):
        begin_long_write(source, target, 4)
        source.close()
    assert isinstance(target.call("load", 4, LONG), PDError)
    assert moves_by_card(start(sender(), **card(0)), target, 5)


def test_a_cut_cable_costs_only_the_requests_under_way(start):
    source, target = start(sender(), **card(0)), start(receiver(), **card(1))
    with cable("rate", "8mbit"):
        begin_long_write(source, target, 1)
        hosts.shape("loss", "100%")
        assert isinstance(source.call("has_sent", 1), PDError)
    assert isinstance(target.call("load", 1, LONG), PDError)
    assert any(moves_by_card(source, target, number) for number in (2, 3, 4))


@pytest.mark.parametrize("quarantine_s", [600, 0.5])
def test_a_write_that_outlasts_its_lease_gives_no_wrong_byte(start, quarantine_s):
    """A card goes on writing for a process that is stopped."""
    frozen = start(sender(), UCX_RC_TIMEOUT="30s", **card(0))
    neighbour = start(sender(pd_peer_host=ADDRESSES[1]), **card(1))
    target = start(receiver(pd_lease_sec=6, pd_quarantine_sec=quarantine_s), **card(1))
    assert moves(frozen, target, 1) and moves(neighbour, target, 2)
    tokens = SHORT if quarantine_s > 1 else LONG
    with cable("rate", "1mbit"):
        begin_long_write(frozen, target, 3)
        frozen.signal(signal.SIGSTOP)
        assert isinstance(target.call("load", 3, LONG), PDError)
        neighbour.call("send", 4, tokens, target.call("ports"))
        assert neighbour.call("has_sent", 4) is True
        before = packets()
        hosts.shape("rate", "10gbit")
        until(lambda: packets() > before + 100, "the late write", WAIT_S)
    loaded = target.call("load", 4, tokens)
    assert loaded is True or (quarantine_s < 1 and isinstance(loaded, ChecksumError))
    assert bool(target.call("stats").quarantined_pages) == (quarantine_s > 1)


class Server:
    def __init__(self):
        self._server = CacheServer(hosts.settings(1), 16 << 20, host=ADDRESSES[1])

    def address(self):
        return f"{ADDRESSES[1]}:{self._server.port}"


class Client:
    def restores_what_it_saved(self, address):
        shared_memory.attach = lambda boot: None  # Another host could not map the server's RAM.
        config, cache, tokens = hosts.settings(0), Cache(**SHAPE), prompt(0, SHORT)
        kv = EngineKV(config, cache.kv, "m", None, None)
        client, index = CacheClient(config, address, kv), CacheIndex(config, address, [kv.layout])
        client.open().extend(tokens, cache.fill(tokens)).result(WAIT_S)
        blocks = cache.take(tokens)
        assert index.lookup(tokens).result(WAIT_S).tokens == SHORT
        client.load(tokens, blocks).result(WAIT_S)
        return cache.holds(tokens, blocks)


def test_the_cache_is_written_and_read_by_card(start):
    server, client = start(Server, **card(1)), start(Client, **card(0))
    before = packets(0), packets(1)
    assert client.call("restores_what_it_saved", server.call("address")) is True
    assert min(packets(0) - before[0], packets(1) - before[1]) >= SHORT // 2
