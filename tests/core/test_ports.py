"""What reaches a port from outside: strangers, nonsense, and peers without the secret."""

import asyncio
import socket

import msgspec
import pytest
import zmq

from pdtransfer import ConfigError, NotAllowed, PeerLost, Ranks, TransferSpec, UsageError
from pdtransfer.core import messages as wire
from pdtransfer.runtime.network.proxy_link import ProxyLink
from tests.core.conftest import loads_right, send
from tests.kit import CHUNK, HOST, WAIT_S, ask, free_port, prompt, spec_for

SECRET = "one secret that is long enough"
STOCK_ALLOC = {
    "type": "AllocRequest",
    "keys": ["org/model@1@0@2b763dd00afa89c8@bfloat16"],
    "fmt": 1,
    "shape": [2, 2, 256, 64],
    "dtype": "bfloat16",
    "last_chunk_toks": 256,
}


def still_serves(lab, receiver, **settings):
    tokens = prompt(1, CHUNK + 1)
    send(lab.sender(**settings), spec_for("r", receiver), tokens).result(WAIT_S)
    return loads_right(receiver, tokens)


def test_nonsense_is_refused_and_every_port_goes_on_serving(lab):
    receiver, sender = lab.receiver(), lab.sender()
    nonsense = [
        b"",
        b"\xc1\xff",
        b"\x91" * 100_000,
        {"type": "Hello"},
        {"type": "ProxyNotif", "req_id": "r"},
        {**STOCK_ALLOC, "keys": 3},
        {**STOCK_ALLOC, "keys": ["k"] * (wire.MAX_KEYS + 1)},
        {**STOCK_ALLOC, "padding": bytes(wire.MAX_MESSAGE_BYTES)},
    ]
    for port in (receiver.init_port, receiver.alloc_port, sender.listen()[1]):
        for message in nonsense:
            reply = ask(port, message)
            assert (reply["type"], reply["error"]["code"]) == ("ErrorResponse", "protocol")
        with socket.create_connection((HOST, port)) as plain:
            plain.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert still_serves(lab, receiver)


def test_a_stock_lmcache_sender_is_told_that_both_sides_need_pdtransfer(lab):
    receiver = lab.receiver()
    hello = ask(receiver.init_port, {"type": "NixlInitRequest", "local_meta_bytes": b"x"})
    alloc = ask(receiver.alloc_port, {**STOCK_ALLOC, "a_newer_field": 1})
    assert (hello["type"], hello["remote_meta_bytes"]) == ("NixlInitResponse", b"")
    assert (alloc["type"], alloc["remote_indexes"]) == ("AllocResponse", [-1])
    assert all("both sides need pdtransfer" in x["error"]["message"] for x in (hello, alloc))
    assert still_serves(lab, receiver)


def test_a_plain_req_socket_can_be_the_sender(lab):
    receiver = lab.receiver()
    layout = msgspec.to_builtins(receiver.layout)
    hello = {"version": 2, "boot": "me", "layout": layout}
    init = {"type": "NixlInitRequest", "local_meta_bytes": b"", "pdtransfer": hello}
    names = {"sender": "me", "receiver": ask(receiver.init_port, init)["pdtransfer"]["boot"]}
    alloc = {**STOCK_ALLOC, **names, "last_chunk_toks": CHUNK, "req_id": "r", "transfer": 1}
    replies = [ask(receiver.alloc_port, {**alloc, "a_newer_field": 1}) for _ in range(2)]
    assert replies[0] == replies[1]
    assert (replies[0]["already_sent_indexes"], replies[0]["remote_indexes"]) == ([], [0])
    for version in (1, 99):
        other = {**init, "pdtransfer": {**hello, "version": version}}
        assert "upgrade" in ask(receiver.init_port, other)["error"]["message"]


@pytest.mark.parametrize("key", ["pd_peer_init_port", "pd_peer_alloc_port"])
def test_a_port_in_use_is_an_error_at_the_start(lab, key):
    with socket.create_server((HOST, 0)) as taken, pytest.raises(ConfigError, match=key):
        lab.receiver(**{key: taken.getsockname()[1]})


def test_each_rank_binds_its_own_port(lab):
    ports = [free_port(), free_port()]
    listed = f"{ports[0]},{ports[1]}"
    assert lab.receiver(ranks=Ranks(1, 2), pd_peer_init_port=listed).init_port == ports[1]
    with pytest.raises(ConfigError, match=r"pd_peer_init_port.*rank 1"):
        lab.receiver(ranks=Ranks(1, 2), pd_peer_init_port=ports[0])


def test_only_the_configured_address_is_bound(lab):
    receiver = lab.receiver(pd_peer_host="localhost")
    for port in (receiver.init_port, receiver.alloc_port):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))


@pytest.mark.parametrize("theirs", [None, "another secret, just as long"])
def test_a_peer_without_the_secret_gets_no_metadata(lab, theirs):
    receiver = lab.receiver(pd_secret=SECRET)
    stranger = lab.sender(pd_secret=theirs, pd_allocation_timeout_sec=0.5)
    with pytest.raises(PeerLost, match="secret"):
        send(stranger, spec_for("r", receiver), prompt(1, 5)).result(WAIT_S)
    assert not receiver.machine.sessions.by_boot
    assert still_serves(lab, receiver, pd_secret=SECRET)


def test_the_proxys_socket_takes_only_reports_with_the_secret(lab):
    receiver = lab.receiver(pd_secret=SECRET)

    async def first_report():
        link, reports = ProxyLink(HOST, 0, SECRET), asyncio.Queue()
        link.start(reports.put_nowait)
        with zmq.Context.instance().socket(zmq.PUSH) as stranger:
            stranger.linger = 0
            stranger.connect(f"tcp://{HOST}:{link.port}")
            stranger.send(wire.encode(wire.ProxyNotif("forged")))
            assert still_serves(lab, receiver, pd_secret=SECRET, pd_proxy_port=link.port)
            report = await asyncio.wait_for(reports.get(), WAIT_S)
        link.close()
        return report

    assert asyncio.run(first_report()) == wire.ProxyNotif("r")


def test_a_sender_can_be_held_to_a_list_of_receivers(lab):
    receiver, other = lab.receiver(), lab.receiver()
    ports = other.init_port, other.alloc_port, receiver.init_port
    sender = lab.sender(pd_allowed_receivers=["127.0.0.8/30", *(f"{HOST}:{p}" for p in ports)])
    with pytest.raises(NotAllowed, match="pd_allowed_receivers"):
        send(sender, spec_for("r", receiver), prompt(1, 5)).result(WAIT_S)
    assert not receiver.machine.sessions.by_boot
    send(sender, spec_for("r", other), prompt(1, 5)).result(WAIT_S)
    assert still_serves(lab, receiver, pd_allowed_receivers=["127.0.0.0/8"])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"req_id": ""}, "req_id"),
        ({"req_id": "x" * 300}, "req_id"),
        ({"receiver_init_port": [0]}, "receiver_init_port"),
        ({"receiver_alloc_port": [1, 2]}, "every receiver rank"),
        ({"receiver_host": None}, "receiver_host"),
        ({"flow": "pushed"}, "flow"),
        ({"proxy_host": HOST}, "proxy_port"),
    ],
)
def test_a_bad_spec_names_its_field(change, named):
    good = {"req_id": "r", "receiver_host": HOST, "receiver_init_port": 1, "receiver_alloc_port": 2}
    assert TransferSpec.from_dict({**good, "receiver_query_port": 3}).addresses == ((HOST, 1, 2),)
    with pytest.raises(UsageError, match=named):
        TransferSpec.from_dict({**good, **change})
