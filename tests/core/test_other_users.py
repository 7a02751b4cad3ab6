"""With default settings a process on loopback deals with its own user alone."""

import asyncio
import os

import pytest
import zmq

from pdtransfer import NotAllowed, PeerLost, TransferSpec
from pdtransfer.core import messages as wire
from pdtransfer.diagnose import selftest
from pdtransfer.runtime.network import guard
from pdtransfer.runtime.network.hub import Hub
from pdtransfer.runtime.network.proxy_link import ProxyLink
from tests.core.conftest import loads_right, send
from tests.kit import CHUNK, HOST, WAIT_S, ask, config, prompt, spec_for, until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

NOBODY = 65534
TOKENS, PARTS = prompt(1, 2 * CHUNK), [(1, 2 * CHUNK)]
BOTH_WAYS = "user 0.*pd_secret_file.*pd_trusted_network"
# A client with the waiver checks nothing itself, so it is the server that must refuse it.
UNCHECKED = {"pd_trusted_network": True}


@needs_root
def test_another_user_can_neither_probe_nor_clear_a_cache(remote):
    owner = remote("sender")
    address = owner("serve_cache")
    assert owner("use_cache", address, "save", PARTS) == 2
    until(lambda: owner("use_cache", address, "lookup", PARTS))
    stranger = remote("sender", user=NOBODY, **UNCHECKED)
    assert stranger("use_cache", address, "lookup", PARTS) == 0
    with pytest.raises(NotAllowed, match=BOTH_WAYS):
        stranger("use_cache", address, "clear")
    assert owner("use_cache", address, "lookup", PARTS) == 2 * CHUNK


@needs_root
def test_another_user_gets_no_metadata_and_no_held_kv(lab, remote):
    receiver, sender = remote("receiver", user=NOBODY), remote("sender", user=NOBODY)
    ours = lab.receiver()
    hello = wire.Hello(wire.VERSION, "stranger", ours.layout)
    reply = ask(receiver.init_port, wire.encode(wire.NixlInitRequest(b"", hello)))
    assert (reply["type"], reply["error"]["code"]) == ("ErrorResponse", "not_allowed")
    ports = {"pd_peer_init_port": receiver.init_port, "pd_peer_alloc_port": receiver.alloc_port}
    with pytest.raises(NotAllowed, match=BOTH_WAYS):
        list(selftest.try_receiver(config(), config(**ports), None))

    sender.begin("send", TransferSpec("r", flow="held"), PARTS)
    sources = [sender("listen")]
    with pytest.raises(NotAllowed, match=BOTH_WAYS):
        loads_right(lab.receiver(**UNCHECKED), TOKENS, req_id="r", sources=sources)
    assert receiver("load", PARTS, "r", sources) == (2 * CHUNK, True)


@needs_root
def test_no_kv_goes_to_or_comes_from_another_users_port(lab, remote):
    receiver = remote("receiver", user=NOBODY, **UNCHECKED)
    with pytest.raises(NotAllowed, match=BOTH_WAYS):
        send(lab.sender(), spec_for("r", receiver), TOKENS).result(WAIT_S)
    assert receiver("lookup", PARTS) == 0

    address, client = receiver("serve_cache"), remote("sender")
    with pytest.raises(NotAllowed, match=BOTH_WAYS):
        client("use_cache", address, "save", [(2, CHUNK)])
    assert receiver("use_cache", address, "lookup", [(2, CHUNK)]) == 0
    assert receiver("use_cache", address, "save", PARTS) == 2
    until(lambda: receiver("use_cache", address, "lookup", PARTS))
    assert client("use_cache", address, "lookup", PARTS) == 0


@needs_root
def test_another_user_who_takes_over_a_receivers_port_gets_no_kv(lab, remote):
    sender, receiver = lab.sender(), remote("receiver", **UNCHECKED)
    send(sender, spec_for("before", receiver), prompt(2, 5)).result(WAIT_S)
    receiver.kill()
    receiver.user = NOBODY
    receiver.start()
    with pytest.raises(NotAllowed, match=BOTH_WAYS):
        send(sender, spec_for("after", receiver), TOKENS).result(WAIT_S)
    assert receiver("lookup", PARTS) == 0


@needs_root
@pytest.mark.parametrize("way_in", [{"pd_secret": "a secret"}, {"pd_trusted_network": True}])
def test_a_secret_or_the_waiver_lets_another_user_in(remote, way_in):
    ours, theirs = remote("receiver", **way_in), remote("sender", user=NOBODY, **way_in)
    theirs("send", spec_for("r", ours), PARTS)
    assert ours("load", PARTS) == (2 * CHUNK, True)
    assert theirs("use_cache", ours("serve_cache"), "save", PARTS) == 2


@needs_root
def test_another_users_proxy_hears_reports_and_may_ping_and_cancel(remote):
    sender, receiver = remote("sender", user=NOBODY), remote("receiver", user=NOBODY)

    async def play_the_proxy():
        link, reports = ProxyLink(HOST, 0), asyncio.Queue()
        link.start(reports.put_nowait)
        sender("send", spec_for("r", receiver, proxy_host=HOST, proxy_port=link.port), PARTS)
        heard = [await asyncio.wait_for(reports.get(), WAIT_S)]
        for message in (wire.StatusRequest(), wire.CancelRequest("r")):
            heard.append(await link.ask(HOST, receiver.alloc_port, message, WAIT_S))
        link.close()
        return heard

    expected = [wire.ProxyNotif("r"), wire.StatusResponse(), wire.CancelResponse(True)]
    assert asyncio.run(play_the_proxy()) == expected


def test_the_kernel_is_asked_once_for_a_connection_and_never_for_a_ping(lab, monkeypatch):
    asked, user_of = [], guard._user_of
    monkeypatch.setattr(guard, "_user_of", lambda *ends: asked.append(ends) or user_of(*ends))
    sender, receiver = lab.sender(), lab.receiver()
    for seed in range(3):
        send(sender, spec_for(f"r{seed}", receiver), prompt(seed, CHUNK)).result(WAIT_S)
        assert ask(receiver.alloc_port, {"type": "StatusRequest"})["type"] == "StatusResponse"
    assert len(asked) == len(set(asked)) == 4  # both ends of the init and the alloc connection


@pytest.mark.parametrize("ipv6", [False, True])
def test_a_message_is_not_taken_for_one_of_the_next_connection_on_its_descriptor(ipv6):
    if ipv6 and not os.path.exists("/proc/net/tcp6"):
        pytest.skip("no IPv6 here")
    hub, heard = Hub(None), []
    port = hub.listen(HOST, 0, "port", lambda *message: heard.append(message))
    context, clients = zmq.Context(), []

    def deliver():
        client, count = context.socket(zmq.DEALER), len(heard)
        clients.append(client)
        client.ipv6 = ipv6
        client.connect(f"tcp://{HOST}:{port}")
        client.send(b"hello")
        until(lambda: hub.read() or hub.wait(0) or len(heard) > count)

    try:
        deliver()
        deliver()
        (listener, first), (_, second) = heard
        # As if the first had hung up unread, and the second had been given its descriptor.
        first.origin = first.origin._replace(fd=second.origin.fd)
        assert isinstance(listener.refusal(first), PeerLost)
        assert listener.refusal(second) is None
        assert isinstance(listener.refusal(first), PeerLost)
    finally:
        context.destroy(linger=0)
        hub.close(0)
