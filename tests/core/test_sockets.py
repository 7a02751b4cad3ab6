"""Our own ZeroMQ sockets, against libzmq's and against raw bytes."""

import contextlib
import errno
import random
import socket
import time

import pytest
import zmq

from pdtransfer.errors import ProtocolError
from pdtransfer.transport import sockets, zmtp
from pdtransfer.transport.direct import Dialer, Listener
from pdtransfer.transport.hub import Hub
from tests.kit import HOST, WAIT_S, free_port

SIZES = [0, 1, 255, 256, 65_536, 70_000, 9 << 20]


class Bench:
    """A hub that this thread runs, and libzmq sockets to talk to it."""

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
            self.hub.sweep(time.monotonic())
        return value

    def receive(self, peer):
        self.run_until(lambda: peer.poll(0))
        return peer.recv_multipart()

    def is_hung_up_on(self, raw):
        raw.setblocking(False)

        def ended():
            try:
                return not raw.recv(4096)
            except OSError as error:
                return error.errno != errno.EAGAIN

        return self.run_until(ended)


@pytest.fixture
def bench():
    with contextlib.ExitStack() as stack:
        yield Bench(stack)


@pytest.mark.parametrize("kind", [zmq.REQ, zmq.DEALER])
def test_libzmq_clients_get_their_own_replies_of_every_size(bench, kind):
    port, clients = bench.echo(), [bench.peer(kind), bench.peer(kind, identity=b"named")]
    for client in clients:
        client.connect(f"tcp://{HOST}:{port}")
    for size in SIZES:
        asked = [[b"head", random.Random(n).randbytes(size)] for n in range(2)]
        for client, frames in zip(clients, asked, strict=True):
            client.send_multipart(frames)
        assert [bench.receive(client) for client in clients] == asked


@pytest.mark.parametrize("kind", [zmq.REP, zmq.ROUTER])
def test_libzmq_servers_answer_us(bench, kind):
    server = bench.peer(kind)
    port = server.bind_to_random_port(f"tcp://{HOST}")
    ours = bench.hub.connection("localhost", port, time.monotonic(), bench.hear)
    assert isinstance(ours, Dialer)
    for size in SIZES:
        body = random.Random(size).randbytes(size)
        ours.send(b"", body)
        server.send_multipart(bench.receive(server))
        assert bench.run_until(lambda: bench.heard).pop() == [b"", body]


def test_a_knock_wakes_a_peer_and_is_no_message(bench):
    far = Bench(bench.stack)
    port = far.hub.listen(HOST, 0, "port", far.hear)
    bench.hub.knock(HOST, port)  # with no connection yet
    ours = bench.hub.connection(HOST, port, time.monotonic(), bench.hear)
    ours.send(b"first")
    bench.hub.knock(HOST, port)  # before the peer's hello
    bench.run_until(lambda: far.hub.wait(0) or far.hub.read() or far.heard)
    bench.hub.knock(HOST, port)
    far.hub.wait(WAIT_S)
    assert far.hub.has_input
    ours.send(b"second")
    far.run_until(lambda: len(far.heard) == 2)
    assert [frames[1:] for frames in far.heard] == [[b"first"], [b"second"]]


@pytest.mark.parametrize("size", [1, 9 << 20])
def test_libzmq_sees_nothing_of_a_knock(bench, size):
    server, body = bench.peer(zmq.REP), random.Random(0).randbytes(size)
    port = server.bind_to_random_port(f"tcp://{HOST}")
    ours = bench.hub.connection(HOST, port, time.monotonic(), bench.hear)
    for _ in range(3):
        ours.send(b"", body)
        bench.hub.knock(HOST, port)  # the long message is still half sent
        server.send_multipart(bench.receive(server))
        assert bench.run_until(lambda: bench.heard).pop() == [b"", body]


def test_reports_wait_in_order_for_a_proxy_that_is_down_or_has_restarted(bench):
    port = free_port()
    ours = bench.hub.connection(HOST, port, time.monotonic())
    for _ in range(2):
        for number in range(100):
            ours.send(b"%d" % number)
        with zmq.Context() as context, context.socket(zmq.PULL) as proxy:
            proxy.bind(f"tcp://{HOST}:{port}")
            assert [int(bench.receive(proxy)[0]) for _ in range(100)] == list(range(100))
        bench.run_until(lambda: ours._stream.is_closed)


def test_a_report_just_before_closing_still_leaves(bench):
    proxy = bench.peer(zmq.PULL)
    port = proxy.bind_to_random_port(f"tcp://{HOST}")
    bench.hub.connection(HOST, port, time.monotonic()).send(b"last words")
    bench.close(WAIT_S)
    assert proxy.poll(WAIT_S * 1000) and proxy.recv() == b"last words"


def test_a_peer_that_reads_nothing_holds_up_nobody_and_its_queue_is_bounded(bench):
    port = bench.echo()
    with socket.create_server((HOST, 0)) as deaf:
        ours = bench.hub.connection(*deaf.getsockname(), time.monotonic())
        ours.send(b"first")
        with deaf.accept()[0] as accepted:
            accepted.sendall(zmtp.hello(b"PULL"))
            bench.run_until(lambda: ours._stream.is_ready)
            for _ in range(3 * sockets.QUEUE_MESSAGES):
                ours.send(bytes(1000))
            assert len(ours._queue) == sockets.QUEUE_MESSAGES
            client = bench.peer(zmq.REQ)
            client.connect(f"tcp://{HOST}:{port}")
            client.send(b"hello")
            assert bench.receive(client) == [b"hello"]


@pytest.mark.parametrize(
    "said",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        zmtp.hello(b"PUB"),
        zmtp.hello(b"REQ").replace(b"NULL\0", b"CURVE"),
        zmtp.hello(b"REQ")[:64] + zmtp.encode((b"before the handshake",)),
        zmtp.hello(b"REQ") + b"\x02" + (1 << 40).to_bytes(8, "big"),
        zmtp.hello(b"REQ") + b"\x01\x00" * 2000,
    ],
    ids=["http", "wrong type", "curve", "no handshake", "huge", "endless frames"],
)
def test_strangers_are_hung_up_on(bench, said):
    port = bench.hub.listen(HOST, 0, "port", bench.hear)
    with socket.create_connection((HOST, port)) as stranger:
        stranger.sendall(said)
        assert bench.is_hung_up_on(stranger)
    assert not bench.heard


def test_a_silent_connection_is_dropped_after_a_while(bench):
    with socket.create_connection((HOST, bench.echo())) as silent:
        bench.run_until(lambda: bench.hub._listeners[0]._streams)
        bench.hub.sweep(time.monotonic() + 31)
        assert bench.is_hung_up_on(silent)


def test_a_listener_rests_while_there_are_no_descriptors(bench, monkeypatch):
    def accept(self):
        raise OSError(errno.EMFILE, "Too many open files")

    client = bench.peer(zmq.REQ)
    client.connect(f"tcp://{HOST}:{bench.echo()}")
    client.send(b"hello")
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "accept", accept)
        bench.hub.wait(WAIT_S)
        bench.hub.read()
        bench.hub.wait(0)
        assert not bench.hub.has_input
    assert bench.receive(client) == [b"hello"]


def test_a_ping_gets_its_pong():
    parser = zmtp.Parser(b"ROUTER", 100)
    assert parser.feed(zmtp.hello(b"REQ") + b"\x04\x09\x04PING\x00\x01ab") == []
    assert parser.pong == b"\x04\x07\x04PONGab"


def test_ipv6(bench):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 here")
    bench.hub.connection("[::1]", bench.echo("::1"), time.monotonic(), bench.hear).send(b"six")
    assert bench.run_until(lambda: bench.heard) == [[b"six"]]


def test_a_name_or_a_secret_is_left_to_libzmq(bench):
    named = bench.hub.connection("LOCALHOST", bench.echo(), time.monotonic(), bench.hear)
    assert isinstance(named, sockets.Socket) and isinstance(bench.hub._listeners[0], Listener)
    bench.hub.send(named, b"by name")
    assert bench.run_until(lambda: bench.heard) == [[b"by name"]]
    guarded = Hub("one secret that is long enough")
    port = guarded.listen(HOST, 0, "port", bench.hear)
    ends = guarded._listeners[0], guarded.connection(HOST, port, 0)
    assert all(end.raw.mechanism == zmq.CURVE for end in ends)
    guarded.close(0)


@pytest.mark.parametrize("seed", range(40))
def test_messages_survive_any_cutting_and_damage_raises_only_protocol_errors(seed):
    rng = random.Random(seed)
    messages = [
        [rng.randbytes(rng.choice([0, 3, 255, 256, 700])) for _ in range(rng.randint(1, 3))]
        for _ in range(8)
    ]
    data = zmtp.hello(b"DEALER") + b"".join(zmtp.encode(tuple(each)) for each in messages)

    def read(data):
        parser, found, at = zmtp.Parser(b"ROUTER", 2100), [], 0
        while at < len(data):
            step = rng.choice([1, 2, 9, 100, 5000])
            found += parser.feed(data[at : at + step])
            at += step
        return found

    assert read(data) == messages
    for _ in range(20):
        damaged = bytearray(data)
        damaged[rng.randrange(130)] = rng.randrange(256)
        with contextlib.suppress(ProtocolError):
            read(bytes(damaged))
