"""The hub's sockets, against plain ZeroMQ sockets and a network that fails."""

import contextlib
import multiprocessing
import random
import select
import socket
import time

import pytest
import zmq

from pdtransfer.runtime.network import sockets
from pdtransfer.runtime.network.hub import Hub
from tests.kit import HOST, WAIT_S, free_port

SIZES = [0, 1, 255, 256, 65_536, 70_000, 9 << 20]


class Bench:
    """A hub that this thread runs, and plain sockets to talk to it."""

    def __init__(self, stack):
        self.stack, self.hub, self.heard = stack, Hub(None), []
        self.is_closed = False
        stack.callback(self.close, 0)

    def close(self, linger_s):
        if not self.is_closed:
            self.is_closed = True
            self.hub.close(linger_s)

    def hear(self, source, frames):
        self.heard.append(frames)

    def echo(self, host=HOST):
        return self.hub.listen(host, 0, "port", lambda to, frames: self.hub.send(to, *frames))

    def peer(self, kind, **options):
        peer = self.stack.enter_context(zmq.Context.instance().socket(kind))
        for name, value in {"linger": 0, **options}.items():
            setattr(peer, name, value)
        return peer

    def run_until(self, condition):
        deadline = time.monotonic() + WAIT_S
        while not (value := condition()):
            assert time.monotonic() < deadline
            self.hub.wait(0.002)
            self.hub.read()
        return value

    def receive(self, peer):
        self.run_until(lambda: peer.poll(0))
        return peer.recv_multipart()


@pytest.fixture
def bench():
    with contextlib.ExitStack() as stack:
        yield Bench(stack)


@pytest.mark.parametrize("kind", [zmq.REQ, zmq.DEALER])
def test_clients_get_their_own_replies_of_every_size(bench, kind):
    port, clients = bench.echo(), [bench.peer(kind), bench.peer(kind, identity=b"named")]
    for client in clients:
        client.connect(f"tcp://{HOST}:{port}")
    for size in SIZES:
        asked = [[b"head", random.Random(n).randbytes(size)] for n in range(2)]
        for client, frames in zip(clients, asked, strict=True):
            client.send_multipart(frames)
        assert [bench.receive(client) for client in clients] == asked


@pytest.mark.parametrize("kind", [zmq.REP, zmq.ROUTER])
def test_servers_answer_messages_of_every_size(bench, kind):
    server = bench.peer(kind)
    port = server.bind_to_random_port(f"tcp://{HOST}")
    ours = bench.hub.connection("localhost", port, time.monotonic(), bench.hear)
    for size in SIZES:
        body = random.Random(size).randbytes(size)
        bench.hub.send(ours, b"", body)
        server.send_multipart(bench.receive(server))
        assert bench.run_until(lambda: bench.heard).pop() == [b"", body]


def test_reports_wait_in_order_for_a_proxy_that_is_not_up_yet(bench):
    port, proxy = free_port(), bench.peer(zmq.PULL)
    ours = bench.hub.connection(HOST, port, time.monotonic())
    for number in range(100):
        ours.send(b"%d" % number)
    proxy.bind(f"tcp://{HOST}:{port}")
    assert [int(bench.receive(proxy)[0]) for _ in range(100)] == list(range(100))


def test_a_report_after_an_outage_does_not_go_into_the_dead_connection(bench, monkeypatch):
    monkeypatch.setattr(sockets, "PUSH_HEARTBEAT_MS", 250)
    proxy = bench.peer(zmq.PULL)
    port = proxy.bind_to_random_port(f"tcp://{HOST}")
    network = bench.stack.enter_context(socket.create_server((HOST, 0)))
    network.settimeout(WAIT_S)
    ours = bench.hub.connection(*network.getsockname(), time.monotonic())

    def deliver_on_a_new_connection(report):
        """Relays until the report is through, and then goes silent without hanging up."""
        near = bench.stack.enter_context(network.accept()[0])
        far = bench.stack.enter_context(socket.create_connection((HOST, port)))
        ours.send(report)

        def relay():
            for end in select.select([near, far], [], [], 0)[0]:
                (far if end is near else near).sendall(end.recv(4096))
            return proxy.poll(0)

        bench.run_until(relay)
        return proxy.recv()

    assert deliver_on_a_new_connection(b"before") == b"before"
    assert deliver_on_a_new_connection(b"after") == b"after"


def test_a_report_just_before_closing_still_leaves(bench):
    proxy = bench.peer(zmq.PULL)
    port = proxy.bind_to_random_port(f"tcp://{HOST}")
    bench.hub.connection(HOST, port, time.monotonic()).send(b"last words")
    bench.close(WAIT_S)
    assert proxy.poll(WAIT_S * 1000) and proxy.recv() == b"last words"


def test_a_peer_that_takes_nothing_holds_up_nobody(bench):
    ours = bench.hub.connection(HOST, free_port(), time.monotonic())
    for _ in range(2 * sockets.QUEUE_MESSAGES):
        ours.send(b"report")
    client = bench.peer(zmq.REQ)
    client.connect(f"tcp://{HOST}:{bench.echo()}")
    client.send(b"hello")
    assert bench.receive(client) == [b"hello"]


def test_a_connection_is_kept_only_while_it_is_in_use(bench):
    port = bench.echo()
    first = bench.hub.connection(HOST, port, 0, bench.hear)
    bench.hub.hang_up_idle(60)
    assert bench.hub.connection(HOST, port, 60, bench.hear) is first
    bench.hub.hang_up_idle(600)
    assert first.raw.closed
    bench.hub.send(bench.hub.connection(HOST, port, 600, bench.hear), b"again")
    assert bench.run_until(lambda: bench.heard) == [[b"again"]]


def test_ipv6(bench):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 here")
    bench.hub.connection("[::1]", bench.echo("::1"), time.monotonic(), bench.hear).send(b"six")
    assert bench.run_until(lambda: bench.heard) == [[b"six"]]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_neither_a_port_nor_its_connections(bench):
    port = bench.echo()
    client = bench.stack.enter_context(socket.create_connection((HOST, port), WAIT_S))
    assert client.recv(1)  # The greeting shows that it was accepted.
    unrelated = bench.stack.enter_context(socket.create_server((HOST, 0)))
    forking = multiprocessing.get_context("fork")
    child = forking.Process(target=lambda: unrelated.accept()[0].sendall(b"alive"), daemon=True)
    child.start()
    bench.stack.callback(child.kill)
    bench.close(0)
    socket.create_server((HOST, port)).close()
    with contextlib.suppress(ConnectionResetError):
        while client.recv(64):
            pass
    with socket.create_connection(unrelated.getsockname(), WAIT_S) as other:
        assert other.recv(5) == b"alive"
    child.join()
