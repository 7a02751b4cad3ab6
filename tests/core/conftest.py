import contextlib

import pytest

from pdtransfer import Receiver, Sender
from tests.kit import CHUNK_BYTES, MODEL, Cache, Proxy, config


class Lab:
    """Real senders and receivers in this process, each with a `cache` of its own."""

    def __init__(self, stack):
        self._stack = stack
        self.proxy = stack.enter_context(contextlib.closing(Proxy()))

    def sender(self, pages=16, cache=None, **settings):
        return self._make(Sender, pages, cache, **{**self.proxy.settings, **settings})

    def receiver(self, pages=16, cache=None, **settings):
        return self._make(Receiver, pages, cache, **settings)

    def _make(
        self, role, pages, cache, model=MODEL, ranks=None, chunk_bytes=CHUNK_BYTES, **settings
    ):
        cache = cache or Cache()
        kv = [each.kv for each in cache] if isinstance(cache, list) else cache.kv
        end = role(config(pages, chunk_bytes, **settings), kv, model=model, ranks=ranks)
        self._stack.enter_context(end)
        end._driver.pool.tensor.fill_(0x55)
        end.cache = cache
        return end


@pytest.fixture
def lab(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    with contextlib.ExitStack() as stack:
        yield Lab(stack)


def send(sender, spec, tokens, **options):
    return sender.send(spec, tokens, sender.cache.fill(tokens), **options)


def loads_right(receiver, tokens, **options):
    ids = receiver.cache.take(tokens)
    count = receiver.load(tokens, ids, **options).result(30)
    return count == len(tokens) and receiver.cache.holds(tokens, ids)
