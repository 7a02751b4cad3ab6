"""Messages as stock LMCache really sends them."""

import msgspec

from pdtransfer.core import messages as wire


def test_a_stock_receivers_greeting_is_readable():
    """Otherwise the sender reports a garbled message, and not that both sides need pdtransfer."""
    reply = {"type": "NixlInitResponse", "remote_agent_name": b"name", "remote_meta_bytes": b"x"}
    assert wire.decode(msgspec.msgpack.encode(reply)).pdtransfer is None
