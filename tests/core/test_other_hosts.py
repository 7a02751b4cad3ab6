"""With default settings no other host can reach a process, and no request can make it dial one."""

import contextlib
import ipaddress
import select
import socket
import sys
from pathlib import Path

import pytest
import zmq

from pdtransfer import ConfigError, NotAllowed, TransferSpec
from pdtransfer.core import messages as wire
from pdtransfer.runtime import agent
from tests import namespaces
from tests.kit import CHUNK, HOST, TCP_ONLY, WAIT_S, spec_for

pytestmark = pytest.mark.skipif(not namespaces.ARE_AVAILABLE, reason="needs root and iproute2")

NEAR, FAR, SIDE = "10.77.0.1", "10.77.0.2", "10.78.0.1"
SECRET, WAIVER = {"pd_secret": "a secret"}, {"pd_trusted_network": True}
BOTH_WAYS = "pd_secret_file.*pd_trusted_network"
PARTS, WHOLE = [(1, CHUNK + 1)], (CHUNK + 1, True)


@pytest.fixture(scope="module")
def hosts():
    with namespaces.two_hosts() as (near, far):
        near.add_interface("side", SIDE)
        yield {NEAR: near, FAR: far}


@pytest.fixture
def start(hosts, remote):
    def make(role, on=NEAR, devices=None, **settings):
        environment = TCP_ONLY | {"UCX_NET_DEVICES": devices}
        return remote(role, namespace=hosts[on].namespace, environment=environment, **settings)

    return make


@pytest.fixture
def open_socket(hosts):
    """Makes plain ZeroMQ sockets on either host."""
    with contextlib.ExitStack() as stack:

        def make(kind, on):
            with hosts[on].visit():
                made = stack.enter_context(stack.enter_context(zmq.Context()).socket(kind))
                made.linger = 0
                if kind == zmq.PULL:
                    return made, made.bind_to_random_port(f"tcp://{HOST if on == NEAR else on}")
            return made

        yield make


@pytest.fixture
def far_port(hosts):
    """A port of the other host, which must never be dialled."""
    with hosts[FAR].visit():
        listener = socket.create_server((FAR, 0))
    with listener:
        yield listener.getsockname()[1]
        assert not select.select([listener], [], [], 0)[0]


def heard(plain):
    assert plain.poll(WAIT_S * 1000)
    return wire.decode(plain.recv())


def listened_at(end):
    """The IPv4 addresses at which anything listens on that process's host."""
    rows = [x.split() for x in Path(f"/proc/{end.process.pid}/net/tcp").read_text().splitlines()]
    listening = [int(row[1][:8], 16) for row in rows if row[3] == "0A"]
    return {str(ipaddress.ip_address(x.to_bytes(4, sys.byteorder))) for x in listening}


def test_a_port_that_others_can_reach_needs_a_secret_or_the_waiver(start):
    process = start("sender")
    for role in ("receiver", "sender", "cache"):
        for host in ("0.0.0.0", NEAR):
            with pytest.raises(ConfigError, match=BOTH_WAYS):
                process("try_to_listen", role, host, pd_advertised_host=NEAR)
        for way_out in (SECRET, WAIVER):
            process("try_to_listen", role, NEAR, **way_out)


def test_a_request_cannot_name_a_receiver_on_another_host(start, far_port):
    sender = start("sender", pd_allocation_timeout_sec=2)
    for host in (FAR, f"::ffff:{FAR}", f"::1%lo]:0;[::ffff:{FAR}"):
        with pytest.raises(NotAllowed, match=f"pd_allowed_receivers.*{BOTH_WAYS}"):
            sender("send", TransferSpec("r", host, far_port, far_port), PARTS)
    sender("close")


@pytest.mark.parametrize("listed", [(), [HOST]])
def test_a_request_cannot_name_a_proxy_on_another_host(start, far_port, listed):
    sender, receiver = start("sender", pd_allowed_receivers=listed), start("receiver")
    with pytest.raises(NotAllowed, match=f"the proxy is at {FAR}"):
        sender("send", spec_for("r", receiver, proxy_host=FAR, proxy_port=far_port), PARTS)
    assert receiver("lookup", PARTS) == 0
    sender("close")


def test_a_request_cannot_name_a_source_on_another_host(start, far_port):
    receiver, sources = start("receiver", pd_lease_sec=1), [(FAR, far_port)]
    with pytest.raises(NotAllowed, match=f"the sender is at {FAR}"):
        receiver("load", PARTS, "r", sources)
    receiver("release", "r", sources=sources)
    receiver("close")


def test_a_pull_cannot_name_a_receiver_on_another_host(start, open_socket, far_port):
    sender, puller = start("sender"), open_socket(zmq.REQ, NEAR)
    sent = sender.begin("send", TransferSpec("r", flow="held"), PARTS)
    puller.connect("tcp://{}:{}".format(*sender("listen")))
    puller.send(wire.encode(wire.PullRequest("r", 1, 0, 1, wire.Address(FAR, far_port, far_port))))
    assert heard(puller).error.code == "not_allowed"
    assert isinstance(sent.exception(WAIT_S), NotAllowed)


def test_localhost_is_loopback(start, open_socket):
    receiver, (proxy, port) = start("receiver"), open_socket(zmq.PULL, NEAR)
    ports = receiver.init_port, receiver.alloc_port
    spec = TransferSpec("r", "localhost", *ports, proxy_host="localhost", proxy_port=port)
    start("sender")("send", spec, PARTS)
    assert heard(proxy) == wire.ProxyNotif("r")
    assert receiver("load", PARTS) == WHOLE


@pytest.mark.parametrize(
    "settings",
    [
        {"pd_allowed_receivers": ["10.77.0.0/24", HOST]},
        {"pd_allowed_receivers": [HOST], "pd_proxy_host": FAR, "pd_proxy_port": 1},
        {"pd_allowed_receivers": [HOST], **WAIVER},
    ],
)
def test_a_proxy_on_another_host_gets_its_report_if_allowed(start, open_socket, settings):
    proxy, port = open_socket(zmq.PULL, FAR)
    spec = spec_for("r", start("receiver"), proxy_host=FAR, proxy_port=port)
    start("sender", **settings)("send", spec, PARTS)
    assert heard(proxy) == wire.ProxyNotif("r")


def test_ucx_listens_on_loopback_alone_on_one_host(start):
    sender, receiver = start("sender"), start("receiver")
    start("sender", pd_allowed_receivers=["localhost"], **SECRET)
    sender("send", spec_for("r", receiver), PARTS)
    assert receiver("load", PARTS) == WHOLE
    assert listened_at(sender) == {HOST}


def test_ucx_listens_where_pd_peer_host_says_unless_the_user_says_otherwise(start):
    receiver = start("receiver", pd_peer_host=NEAR, **SECRET)
    assert listened_at(receiver) == {HOST, NEAR}
    start("receiver", devices="side", pd_peer_host=NEAR, **SECRET)
    assert SIDE in listened_at(receiver)


def test_a_client_of_a_cache_on_loopback_keeps_ucx_there(start):
    address = start("receiver", **SECRET)("serve_cache")
    client = start("receiver", user=65534, **SECRET)  # another user's bytes go through NIXL
    assert client("use_cache", address, "save", PARTS) == 1
    assert listened_at(client) == {HOST}


def test_ucx_is_told_only_which_interfaces_to_leave_out(hosts, monkeypatch):
    """A list of the devices to use would take the RDMA cards away."""
    for name in ("UCX_NET_DEVICES", "UCX_TLS"):
        monkeypatch.delenv(name, raising=False)
    with hosts[NEAR].visit():
        told = agent._ucx_defaults(HOST, wire.HOST)
    assert told["UCX_NET_DEVICES"].startswith("^")
    assert {"side", hosts[NEAR].device} <= set(told["UCX_NET_DEVICES"][1:].split(","))
    assert "UCX_TLS" not in told


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(SECRET, SECRET), (WAIVER, WAIVER), ({"pd_allowed_receivers": ["10.77.0.0/24"]}, WAIVER)],
)
def test_a_sender_with_the_default_host_still_writes_to_another(start, ours, theirs):
    receiver = start("receiver", on=FAR, pd_peer_host=FAR, **theirs)
    spec = TransferSpec("r", FAR, receiver.init_port, receiver.alloc_port)
    start("sender", **ours)("send", spec, PARTS)
    assert receiver("load", PARTS) == WHOLE


@pytest.mark.parametrize(("transports", "found"), [("tcp", "tcp"), ("sm,tcp", "local")])
def test_a_sender_counts_its_peers_by_transport(remote, transports, found):
    environment = {"UCX_TLS": TCP_ONLY["UCX_TLS"].replace("tcp", transports)}
    sender, receiver = (remote(role, environment=environment) for role in ("sender", "receiver"))
    assert sender.stats().peers == {}
    sender("send", spec_for("r", receiver), [(1, 8 * CHUNK)])
    assert sender.stats().peers == {found: 1}
