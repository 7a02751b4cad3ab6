"""A client and a server that speak different versions of the protocol."""

import msgspec
import pytest
import zmq

from pdtransfer import PDError
from pdtransfer.core.messages import VERSION
from tests.kit import CHUNK, WAIT_S, ask, prompt

TOKENS = prompt(1, CHUNK)
# A message of version 1 does not state its version.
OTHERS = pytest.mark.parametrize("stated", [{}, {"version": VERSION + 1}], ids=["older", "newer"])


@OTHERS
def test_the_server_refuses_a_client_of_another_version(site, caplog, stated):
    site.serve()
    engine = site.engine()
    engine.save(TOKENS)
    reason = f"its client version {stated.get('version', 1)}: run the same release"
    for kind in ("CachePing", "CacheClear"):
        reply = ask(site.port, {"type": kind, "client": "c", "number": 7, **stated})
        assert (reply["number"], reply["boot"]) == (7, "")
        assert reason in reply["error"]["message"]
    assert caplog.text.count(reason) == 1
    assert engine.restore(TOKENS) == CHUNK


@OTHERS
def test_a_client_takes_no_hit_from_a_server_of_another_version(site, caplog, stated):
    with zmq.Context.instance().socket(zmq.ROUTER) as server:
        server.linger = 0
        server.bind(f"tcp://{site.address}")
        engine = site.engine()
        hit = engine.index.lookup(TOKENS)
        while not hit.done():
            assert server.poll(WAIT_S * 1000)
            *envelope, request = server.recv_multipart()
            number = msgspec.msgpack.decode(request)["number"]
            reply = {"type": "CacheResponse", "number": number, "boot": "b", "count": 1, **stated}
            server.send_multipart([*envelope, msgspec.msgpack.encode(reply)])
        reason = f"the cache server speaks version {stated.get('version', 1)}"
        assert hit.result().tokens == 0
        assert reason in caplog.text
        with pytest.raises(PDError, match=reason):
            engine.index.clear().result(WAIT_S)
