"""The store breaks while two hosts save and load. Every byte that is loaded is compared."""

import contextlib
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdtransfer import PDError
from pdtransfer.cache.tiers import remote
from tests.kit import CHUNK, prompt, until
from tests.mooncake.store import kill, needs_root, running

pytestmark = [needs_root, pytest.mark.timeout(400)]

LENGTH = 6 * CHUNK


@pytest.fixture
def store():
    with running(16 << 20, client_ttl=5) as store:
        yield store


class Load:
    """Each engine saves new prompts, and asks for those that the other has lately saved."""

    def __init__(self, engines):
        self._stop, self._pool = threading.Event(), ThreadPoolExecutor()
        self._seeds, self._saved = itertools.count(), [[], []]
        self.lookups, self.slowest_s, self.latest_hits = 0, 0.0, [-1, -1]
        self._runs = [self._pool.submit(self._run, n, x) for n, x in enumerate(engines)]

    def _run(self, number, engine):
        rng, theirs = random.Random(number), self._saved[1 - number]
        while not self._stop.is_set():
            engine.save(prompt(seed := next(self._seeds), LENGTH))
            self._saved[number].append(seed)
            seed = rng.choice(theirs[-20:] or [seed])
            began, tokens = time.monotonic(), prompt(seed, LENGTH)
            engine.lookup(tokens)
            self.slowest_s = max(self.slowest_s, time.monotonic() - began)
            with contextlib.suppress(PDError):  # a load may fail, but never be wrong
                if engine.restore(tokens) == LENGTH and seed in theirs[-40:]:
                    self.latest_hits[number] = max(self.latest_hits[number], seed)
            self.lookups += 1

    def wait_for(self, condition, what):
        def check():
            for run in self._runs:
                assert not run.done(), run.result()
            return condition()

        until(check, what, 90)

    def goes_on(self):
        count = self.lookups
        self.wait_for(lambda: self.lookups > count + 20, "more lookups")

    def hits_return(self):
        seed = next(self._seeds)
        self.wait_for(lambda: min(self.latest_hits) > seed, "hits on the other host's new prompts")

    def close(self):
        self._stop.set()
        for run in self._runs:
            run.result()


def test_no_byte_is_wrong_and_hits_return(store, host):
    sites = host(ram=48), host(ram=48)

    def errors():
        return sum(site.server.stats().remote.errors for site in sites)

    def is_down():
        return not any(site.server.stats().remote_up for site in sites)

    with contextlib.closing(Load([sites[0].engine(), sites[1].split(2, 1)])) as load:
        load.hits_return()
        load.wait_for(lambda: store.metric("master_evicted_key_count") > 100, "a full store")
        load.hits_return()

        before = errors()
        kill(store.nodes[0])
        load.wait_for(lambda: errors() > before, "errors from the dead node")
        store.has_nodes(1)
        load.hits_return()
        store.start_node()
        store.has_nodes(2)

        store.nodes[1].send_signal(signal.SIGSTOP)
        load.wait_for(is_down, "the tier to give up on the frozen node")
        load.goes_on()
        load.hits_return()  # from the other node, once the master has dropped this one
        store.nodes[1].send_signal(signal.SIGCONT)
        load.hits_return()

        kill(store.master)
        load.wait_for(is_down, "the tier to miss its master")
        load.goes_on()
        store.start_master()
        load.hits_return()
    for site in sites:
        assert site.engine().settled().pinned_chunks == 0
        until(lambda x=site: not x.server.machine.tiers.reading, "each page to come back", 60)
    print(f"{load.lookups} lookups, of which the slowest took {load.slowest_s:.2f} s")
    # Not a speed: without our deadlines, one would have waited out Mooncake's 30 s.
    assert load.slowest_s < 5 * remote.ANSWER_S
