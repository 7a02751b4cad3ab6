"""Fuzzes decoding and the state machines: `pip install atheris; python -m tests.fuzz`.

Arguments go to libFuzzer, such as -max_total_time=300. Raw bytes rarely make a valid message, so
an input is also read as a script of real messages with some of their fields replaced.
"""

import sys

import atheris
import msgspec

with atheris.instrument_imports(include=["pdtransfer"]):
    from pdtransfer.core import messages as wire
    from pdtransfer.core.actions import Pack, Packed, Reply, Resolve, Send, Unpack, Write
    from pdtransfer.core.base import SendFuture
    from pdtransfer.core.courier import CourierMachine, Pigeonhole
    from pdtransfer.core.limits import Limits
    from pdtransfer.core.receive.inbound import Load
    from pdtransfer.core.receive.machine import ReceiverMachine
    from pdtransfer.core.seals import Sealer
    from pdtransfer.core.send.machine import SenderMachine
    from pdtransfer.core.send.outbound import Outbound, Step
    from pdtransfer.core.spec import TransferSpec
    from pdtransfer.errors import PDError
    from pdtransfer.model.keys import KeySpace
    from pdtransfer.model.layout import KVGroup, Layout, Ranks

LIMITS = Limits(allocation_s=6, lease_s=4, progress_s=9, quarantine_s=25, waiting_requests=4)
LAYOUT = Layout(
    "m",
    2,
    (
        KVGroup(
            layer_ids=(0, 1), heads=2, total_heads=2, cell_bytes=4, dtype="bfloat16", block_size=1
        ),
    ),
)
HALF = Layout(
    model="m",
    chunk_tokens=2,
    groups=(
        KVGroup(
            layer_ids=(0, 1), heads=1, total_heads=2, cell_bytes=4, dtype="bfloat16", block_size=1
        ),
    ),
    ranks=Ranks(1, 2),
)
SPACE = KeySpace(LAYOUT)
TOKENS = [1, 2, 3, 4, 5]
KEYS = SPACE.prompt(TOKENS).keys(0, 5)
ADDRESS = wire.Address("h", 1, 2)
HELLO = wire.Hello(
    version=wire.VERSION, boot="s", layout=LAYOUT, bands=2, process=wire.Process("h", 1, 1)
)
WELCOME = wire.Welcome(
    version=wire.VERSION, boot="r", layout=LAYOUT, pages=4, address=0, device=-1, heartbeat_s=1.0
)
FAULT = wire.Fault("again", "", True)
SEALER = Sealer("a secret")
TOKEN = SEALER.seal(wire.FirstToken(token=7, logprob_tokens=[7], logprobs=[-0.5], rank=1), "q", b"")
PLACE = Pigeonhole("h", 1, "q")
MESSAGES = [
    wire.NixlInitRequest(b"", HELLO),
    wire.NixlInitRequest(b"", wire.Hello(wire.VERSION, "t", HALF)),
    wire.AllocRequest(
        keys=KEYS,
        fmt=1,
        shape=[],
        dtype="",
        last_chunk_toks=1,
        req_id="q",
        is_last_batch=True,
        total_chunks=3,
        sender="s",
        receiver="r",
        transfer=1,
        first=0,
        total_tokens=5,
        streamed=True,
        origin="o",
        proxy="p",
        timeout_s=1.0,
    ),
    wire.AllocRequest(
        keys=KEYS[:1],
        fmt=1,
        shape=[],
        dtype="",
        last_chunk_toks=2,
        req_id="q",
        is_last_batch=False,
        total_chunks=1,
        sender="t",
        receiver="r",
        transfer=1,
        first=1,
    ),
    wire.CommitRequest(
        sender="s",
        receiver="r",
        transfer=1,
        batch=1,
        chunks=[0, 1],
        slices=[0, 1],
        checksums=[[1, 2], [3, 4]],
        wait=True,
    ),
    wire.TurnRequest(
        sender="s",
        receiver="r",
        transfer=2,
        req_id="q",
        origin="o",
        total_chunks=3,
        pool_pages=4,
        timeout_s=1.0,
    ),
    wire.Heartbeat(sender="s", receiver="r", beat=1, next_transfer=2, live=[1], failed={1: FAULT}),
    wire.CancelRequest("q"),
    wire.PullRequest(req_id="held", load=1, rank=0, world=1, address=ADDRESS),
    wire.PullRequest(req_id="held", load=1, rank=0, world=1, address=ADDRESS, tokens=5),
    wire.PostRequest(req_id="q", token=TOKEN),
    wire.CollectRequest(req_id="q"),
    wire.NixlInitResponse("r", b"", WELCOME),
    wire.AllocResponse(
        already_sent_indexes=[1], remote_indexes=[0, 2], transfer=1, first=0, notify=True
    ),
    wire.CommitResponse(1, 1, True),
    wire.TurnResponse(1, FAULT),
    wire.HeartbeatResponse("r", 1, {1: FAULT}),
    wire.PostResponse(req_id="q"),
    wire.CollectResponse(req_id="q", token=TOKEN),
    wire.ErrorResponse(FAULT),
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
    courier = CourierMachine(LIMITS)
    courier.post(PLACE, TOKEN, 0)
    courier.collect(PLACE, SendFuture(), 0)
    held = TransferSpec("held", flow="held", total_tokens=len(TOKENS), hands_over=len(raw) % 4 < 2)
    for spec in (TransferSpec("q", *ADDRESS), held):
        request = Outbound(spec, SPACE.prompt(), list(spec.addresses))
        if spec.hands_over:
            request.total_tokens = len(TOKENS)
        sender.extend(
            request,
            Step(
                end_token=5,
                chunks=3,
                layer_groups=2,
                ends_prompt=True,
                is_last=True,
                event=None,
                future=SendFuture(),
            ),
            TOKENS,
            [],
            0,
        )
    if len(raw) % 2:
        receiver.load(
            Load(
                prompt=SPACE.prompt(), start=0, req_id="q", tables=[], after=[], future=SendFuture()
            ),
            TOKENS,
            [],
            0,
        )

    def settle(now):
        for machine in (receiver, sender, courier):
            machine.tick(now)
            machine.advance(now)
        while receiver.out or sender.out:
            action = (receiver.out or sender.out).pop(0)
            if isinstance(action, (Reply, Send)):
                wire.encode(action.message)
            elif isinstance(action, Pack):
                checksums = [[0] * len(run.parts) for run in action.runs]
                lengths = [[part.nbytes for part in run.parts] for run in action.runs]
                action.done(Packed(checksums=checksums, lengths=lengths), now)
            elif isinstance(action, Unpack):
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
        courier.on_reply("h", 1, message, number / 4)
        settle(number / 4)
    for now in (50, 100, 150, 200):
        settle(now)
    assert receiver.stats().available_pages == 4 and sender.stats().available_pages == 2
    assert not len(receiver.mailbox) and not courier.posts
    courier.stop_collecting(PLACE, 200)
    (outcome,) = [action.outcome for action in courier.out if isinstance(action, Resolve)]
    assert isinstance(outcome, PDError) or SEALER.is_sealed(outcome, "q", b"") == (outcome == TOKEN)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
