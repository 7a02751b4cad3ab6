"""Fuzzes decoding and both state machines: `pip install atheris; python -m tests.fuzz`.

Arguments go to libFuzzer, such as -max_total_time=300. Raw bytes rarely make a valid message, so
an input is also read as a script of real messages with some of their fields replaced.
"""

import sys

import atheris
import msgspec

with atheris.instrument_imports(include=["pdtransfer"]):
    from pdtransfer.core import messages as wire
    from pdtransfer.core.actions import Pack, Reply, Send, Unpack, Write
    from pdtransfer.core.base import SendFuture
    from pdtransfer.core.limits import Limits
    from pdtransfer.core.receive.inbound import Load
    from pdtransfer.core.receive.machine import ReceiverMachine
    from pdtransfer.core.send.machine import SenderMachine
    from pdtransfer.core.send.outbound import Outbound, Step
    from pdtransfer.core.spec import TransferSpec
    from pdtransfer.errors import PDError
    from pdtransfer.model.keys import KeySpace
    from pdtransfer.model.layout import KVGroup, Layout, Ranks

LIMITS = Limits(6, 4, 9, 25, 4)
LAYOUT = Layout("m", 2, (KVGroup((0, 1), 2, 2, 4, "bfloat16", 1),))
HALF = Layout("m", 2, (KVGroup((0, 1), 1, 2, 4, "bfloat16", 1),), Ranks(1, 2))
SPACE, TOKENS = KeySpace(LAYOUT), [1, 2, 3, 4, 5]
KEYS = SPACE.prompt(TOKENS).keys(0, 5)
ADDRESS = wire.Address("h", 1, 2)
HELLO = wire.Hello(wire.VERSION, "s", LAYOUT, 2, wire.Process("h", 1, 1))
WELCOME = wire.Welcome(wire.VERSION, "r", LAYOUT, 4, 0, -1, 1.0)
FAULT = wire.Fault("again", "", True)
MESSAGES = [
    wire.NixlInitRequest(b"", HELLO),
    wire.NixlInitRequest(b"", wire.Hello(wire.VERSION, "t", HALF)),
    wire.AllocRequest(KEYS, 1, [], "", 1, "q", True, 3, "s", "r", 1, 0, 5, True, "o", "p", 1.0),
    wire.AllocRequest(KEYS[:1], 1, [], "", 2, "q", False, 1, "t", "r", 1, 1),
    wire.CommitRequest("s", "r", 1, 1, [0, 1], [0, 1], [[1, 2], [3, 4]], True),
    wire.TurnRequest("s", "r", 2, "q", "o", 3, 4, 1.0),
    wire.Heartbeat("s", "r", 1, 2, [1], {1: FAULT}),
    wire.CancelRequest("q"),
    wire.PullRequest("held", 1, 0, 1, ADDRESS),
    wire.NixlInitResponse("r", b"", WELCOME),
    wire.AllocResponse([1], [0, 2], 1, 0, True),
    wire.CommitResponse(1, 1, True),
    wire.TurnResponse(1, FAULT),
    wire.HeartbeatResponse("r", 1, {1: FAULT}),
]
VALUES = [0, 1, 2, 3, -1, 1 << 20, 1 << 62, True, False, None, "", "s", "t", "q", [], [0], {}, 0.5]


def damage(value, data):
    """Replace or drop one field, at any depth."""
    if not isinstance(value, (dict, list, tuple)) or not value or not data.ConsumeIntInRange(0, 4):
        return data.PickValueInList(VALUES)
    value = dict(value) if isinstance(value, dict) else list(value)
    place = data.PickValueInList(list(value if isinstance(value, dict) else range(len(value))))
    if data.ConsumeIntInRange(0, 5):
        value[place] = damage(value[place], data)
    else:
        del value[place]
    return value


def script(raw):
    yield raw
    data = atheris.FuzzedDataProvider(raw)
    for _ in range(min(16, len(raw))):
        message = msgspec.msgpack.decode(wire.encode(data.PickValueInList(MESSAGES)))
        for _ in range(data.ConsumeIntInRange(0, 2)):
            message = damage(message, data)
        yield msgspec.msgpack.encode(message)


def one_input(raw):
    receiver = ReceiverMachine(WELCOME, b"", ADDRESS, LIMITS, is_gone=lambda process: False)
    sender = SenderMachine(HELLO, b"", LIMITS, pages=2, batch_chunks=2)
    for spec in (TransferSpec("q", *ADDRESS), TransferSpec("held", flow="held")):
        request = Outbound(spec, SPACE.prompt(), list(spec.addresses))
        sender.extend(request, Step(5, 3, 2, True, True, None, SendFuture()), TOKENS, [], 0)
    if len(raw) % 2:
        receiver.load(Load(SPACE.prompt(), 0, "q", [], [], SendFuture()), TOKENS, [], 0)

    def settle(now):
        for machine in (receiver, sender):
            machine.tick(now)
            machine.advance(now)
        while receiver.out or sender.out:
            action = (receiver.out or sender.out).pop(0)
            if isinstance(action, (Reply, Send)):
                wire.encode(action.message)
            elif isinstance(action, (Pack, Unpack)):
                action.done([], now)
            elif isinstance(action, Write):
                welcome = sender.peers.by_boot[action.peer].welcome
                end = welcome.address + welcome.pages * welcome.layout.page_bytes
                assert all(welcome.address <= at <= end - n for _, at, n in action.ranges)
                action.done(1, now)

    settle(0)
    for number, data in enumerate(script(raw)):
        try:
            message = wire.decode(data)
        except PDError:
            continue
        receiver.on_request(None, message, number / 4)
        if isinstance(message, (wire.PullRequest, wire.CancelRequest)):
            sender.on_request(None, message, number / 4)
        elif type(message).__name__.endswith("Response"):
            sender.on_reply("h", 1, message, number / 4)
        settle(number / 4)
    for now in (50, 100, 150, 200):
        settle(now)
    assert receiver.stats().available_pages == 4 and sender.stats().available_pages == 2


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
