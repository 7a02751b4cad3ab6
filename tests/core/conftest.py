import contextlib
import itertools
import threading

import pytest

from pdtransfer import Receiver, Sender
from tests.kit import CHUNK_BYTES, MODEL, Cache, Proxy, config
from tests.processes import Remote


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
        options = {name: settings.pop(name) for name in {"fingerprint", "reuse"} & set(settings)}
        end = role(config(pages, chunk_bytes, **settings), kv, model, ranks=ranks, **options)
        self._stack.enter_context(end)
        end.pool.tensor.fill_(0x55)
        end.cache = cache
        return end


@pytest.fixture
def lab(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    with contextlib.ExitStack() as stack:
        yield Lab(stack)


@pytest.fixture
def remote():
    """Makes senders and receivers in processes of their own."""
    with contextlib.ExitStack() as stack:

        def make(role, **options):
            end = Remote(role, **options)
            stack.callback(end.kill)
            end.stats()  # if it could not start, say so here
            return end

        yield make


def send(sender, spec, tokens, **options):
    return sender.send(spec, tokens, sender.cache.fill(tokens), **options)


def loads_right(receiver, tokens, **options):
    ids = receiver.cache.take(tokens)
    count = receiver.load(tokens, ids, **options).result(30)
    return count == len(tokens) and receiver.cache.holds(tokens, ids)


class HeldWrites:
    """Stands between a sender and NIXL. Writes wait, and go out for real when let go."""

    def __init__(self, sender):
        agent = sender.mover.link
        self._post, self._poll = agent.post, agent.poll
        agent.post, agent.poll = self._hold, self._look
        self.posted, self._go = threading.Event(), threading.Event()
        self.let_go = self._go.set
        self.ranges = []

    def _hold(self, name, device, ranges, read):
        self.ranges += ranges
        self.posted.set()
        return {"arguments": (name, device, ranges)}

    def _look(self, name, write):
        if not self._go.is_set():
            return False
        if "handle" not in write:
            write["handle"] = self._post(*write["arguments"])
        return write["handle"] is None or self._poll(name, write["handle"])


def fail_writes(sender, when):
    """Fail the writes whose number, from 1, passes the test."""
    agent, numbers = sender.mover.link, itertools.count(1)
    post = agent.post

    def flaky(name, device, ranges, read):
        # NIXL itself refuses an address that the peer never registered.
        return post(name, device, [(ranges[0][0], 8, 8)] if when(next(numbers)) else ranges)

    agent.post = flaky
