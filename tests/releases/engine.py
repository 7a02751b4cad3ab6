"""A program written against the first release's public API, with a sender and a receiver.

It takes a command as a line of JSON, and answers with one. Its argument has further keywords for
both ends, and `settings`, which later releases may take.
"""

import json
import sys

import pdtransfer
from pdtransfer import KeyExtras, PDError, Receiver, Sender, TransferSpec
from tests.kit import WAIT_S, Compressible, config, prompt


class Engine:
    def __init__(self, model, settings=(), **options):
        self._cache, self._pending = Compressible(), None
        ours = config(chunk_bytes=Compressible.CHUNK_BYTES, **dict(settings))
        self._sender = Sender(ours, self._cache.kv, model, **options)
        self._receiver = Receiver(ours, self._cache.kv, model, **options)

    def describe(self):
        receiver = self._receiver
        ports = {"receiver_init_port": [receiver.init_port]}
        ports |= {"receiver_alloc_port": [receiver.alloc_port], "receiver_host": receiver.host}
        return {"file": pdtransfer.__file__, "ports": ports, "source": self._sender.listen()}

    def send(self, spec, seed, length, extras):
        tokens, extras = prompt(seed, length), KeyExtras(**extras)
        spec, ids = TransferSpec.from_dict(spec), self._cache.fill(tokens)
        self._sender.send(spec, tokens[: length // 2], ids, False, extras=extras)
        self._pending = self._sender.send(spec, tokens, ids, extras=extras)

    def sent(self):
        self._pending.result(WAIT_S)

    def load(self, req_id, sources, seed, length, extras):
        """How many tokens came, and whether each of their bytes is right."""
        tokens = prompt(seed, length)
        ids, options = self._cache.take(tokens), {"extras": KeyExtras(**extras), "sources": sources}
        count = self._receiver.load(tokens, ids, req_id, **options).result(WAIT_S)
        return count, self._cache.holds(tokens, ids)

    def holds_pages(self):
        return self._receiver.stats().held_pages > 0


if __name__ == "__main__":
    engine = Engine(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            reply = getattr(engine, name)(*arguments)
        except PDError as error:
            reply = error.code
        print("reply", json.dumps(reply), flush=True)
