"""The proxy's ZeroMQ side, under floods, silence, cancellation and shutdown."""

import asyncio
import contextlib
import gc

import pytest
import zmq

from pdtransfer.core.messages import ProxyNotif, StatusRequest, StatusResponse, encode
from pdtransfer.runtime.network import proxy_link, sockets
from pdtransfer.runtime.network.proxy_link import ProxyLink

HOST = "127.0.0.1"


def open_link(rig, on_report=lambda report: None):
    link = rig.stack.enter_context(contextlib.closing(ProxyLink(HOST, 0)))
    link.start(on_report)
    return link


async def test_a_flood_of_reports_and_junk_lets_other_tasks_run(rig):
    flood = 3 * proxy_link._READ_AT_ONCE
    heard = []
    link = rig.stack.enter_context(contextlib.closing(ProxyLink(HOST, 0)))
    # To close with a linger waits until all has left, so that the link finds it waiting.
    with zmq.Context() as context, context.socket(zmq.PUSH) as prefiller:
        prefiller.connect(f"tcp://{HOST}:{link.port}")
        prefiller.send(b"junk")
        for number in range(flood):
            prefiller.send(encode(ProxyNotif(str(number))))
    link.start(heard.append)
    while len(heard) < flood:
        before = len(heard)
        await asyncio.sleep(0)
        assert len(heard) - before <= proxy_link._READ_AT_ONCE
    assert [report.req_id for report in heard] == [str(number) for number in range(flood)]


async def test_a_report_that_raises_is_logged_and_later_ones_are_heard(rig, caplog):
    heard = asyncio.Queue()

    def hear(report):
        heard.put_nowait(report.req_id)
        assert report.req_id != "bad"

    link = open_link(rig, hear)
    with zmq.Context() as context, context.socket(zmq.PUSH) as prefiller:
        prefiller.connect(f"tcp://{HOST}:{link.port}")
        for name in ("bad", "good"):
            prefiller.send(encode(ProxyNotif(name)))
    assert [await heard.get(), await heard.get()] == ["bad", "good"]
    assert "request bad: its report could not be handled" in caplog.text


async def test_a_ping_that_is_unanswered_or_cancelled_does_not_spoil_the_next(rig):
    (decoder,) = await rig.engines("receiver")
    (port,) = decoder.alloc_ports
    link = open_link(rig)
    decoder.status = None
    assert await link.ask(HOST, port, StatusRequest(), 0.01) is None
    pings = decoder.pings
    asking = asyncio.create_task(link.ask(HOST, port, StatusRequest(), 60))
    await rig.until(lambda: decoder.pings > pings)
    asking.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asking
    decoder.status = StatusResponse()
    assert await link.ask(HOST, port, StatusRequest(), 60) == StatusResponse()


async def test_a_cancel_leaves_after_a_hang_up_and_just_before_the_close(rig, monkeypatch):
    (decoder,) = await rig.engines("receiver")
    (port,) = decoder.alloc_ports
    link = open_link(rig)
    link.cancel(HOST, port, "first")
    await rig.until(lambda: decoder.cancels)
    monkeypatch.setattr(proxy_link, "_HANG_UP_S", 0)
    link.cancel(HOST, port, "perhaps lost")
    await rig.eventually(lambda: not link._lines)
    link.cancel(HOST, port, "last")
    link.close()
    link.cancel(HOST, port, "too late")
    await rig.until(lambda: "last" in decoder.cancels)


async def test_cancels_that_find_the_queue_full_are_dropped_quietly(rig, monkeypatch, caplog):
    monkeypatch.setattr(sockets, "QUEUE_MESSAGES", 2)
    link = open_link(rig)
    # A port for reports refuses a socket of this kind, so nothing leaves the queue.
    for number in range(100):
        link.cancel(HOST, link.port, str(number))
    link.close()
    await asyncio.sleep(0)
    gc.collect()  # asyncio logs an unseen error when its future is collected.
    assert not caplog.records
