import inspect
import re
import sys
import textwrap
from collections import Counter

import pytest

from pdtransfer.cache.client.copies import Copies
from pdtransfer.cache.server.fetch import Fetch
from pdtransfer.cache.server.machine import CacheMachine
from pdtransfer.cache.tiers.remote import RemoteTier
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.core.eviction import Ring
from pdtransfer.core.receive.admission import Admission
from pdtransfer.core.receive.machine import ReceiverMachine
from pdtransfer.core.receive.requests import Requests
from pdtransfer.core.receive.turnstile import Turnstile
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.core.send.peers import Peers
from pdtransfer.runtime.mover import Mover
from tests.sim import simulate, simulate_cache, simulate_fleet

SEEDS = range(600)
OF_THE_CACHE = CacheMachine, Copies, Fetch, RemoteTier, Tiers


def test_the_invariants_hold():
    seen = sum(map(simulate, SEEDS), Counter())
    # The faults leave work to check, and each kind of trouble comes up.
    assert seen["loads"] > len(SEEDS) / 2 and seen["cache loads"] > len(SEEDS) / 4
    assert min(seen["damage"], seen["quarantined pages"], seen["files written"], seen["built"]) > 10
    assert min(seen["compressing senders"], seen["compressed entries"]) > 10


# (class, right code, wrong code, what the simulation must say)
BUGS = {
    "a page is reused while a write may land": (
        Requests, "all(leg.stopped", "all(True", "not kept for it",
    ),
    "a key is readable after its first slice": (
        ReceiverMachine, "committed_bytes == chunk.page_bytes", "committed_bytes", "wrong byte",
    ),
    "a repeated commit counts twice": (
        ReceiverMachine, " and piece not in chunk.checksums", "", "wrong byte",
    ),
    "the sender confirms with a write under way": (
        SenderMachine, "is BatchState.WRITING", "is None", "not kept for it|KeyError",
    ),
    "a restarted receiver is still known by its address": (
        Peers, "other is peer or ", "", "with no fault|no rest",
    ),
    "an evicted chunk keeps its key": (
        Ring, "evict(self._unpinned[page])", "del self._unpinned[page]", "a page|page is free",
    ),
    "a failed request keeps its reservation": (
        Admission, "self.reserved -= inbound.reserved\n", "pass\n", "reserved in vain",
    ),
    "the proxy is told twice": (
        SenderMachine, "not leg.notifies or leg.reported", "not leg.notifies", "heard twice",
    ),
    "the proxy is told too soon": (
        Requests, "inbound.state is not InboundState.OPEN\n", "True\n", "notified before",
    ),
    "ranks admit in different orders": (
        Turnstile, "turn.chunks > turn.pool_pages", "turn.chunks > 1e9", "with no fault: PoolFull",
    ),
    "a load ends while its blocks are being written": (
        Requests, "if load.busy:\n        return\n    if", "if", "after their load",
    ),
    "one sender may take the whole pool": (
        Admission, "usable * 3 // 4", "usable", "no progress|never heard",
    ),
    "a reset leaves old chunks readable": (
        Requests, "list(self.ledger.chunks.values())", "()", "wrong byte",
    ),
    "a kernel does not wait for the engine": (
        Mover, "stream.wait_event(event)", "pass", "wrong byte",
    ),
    "a pack is launched after its cancel": (
        Mover, "action.is_revoked()", "False", "given back",
    ),
    "an unpack verifies nothing": (
        Mover, "!= part.checksum", "is None", "a wrong byte'",
    ),
    "the cache reuses a silent client's pages at once": (
        CacheMachine, "is_late and not claim.filling", "is_late", "not kept for it",
    ),
    "a hit is not pinned while it loads": (
        CacheMachine, 'not answer.get("count")', "True", "was readable",
    ),
    "a page is reused while the remote store may still write it": (
        RemoteTier, "for chunk in self._to_get:", "for chunk in [*self._to_get, *(\n"
        "x.chunks.pop() for x in self._running('get') if x.chunks)]:", "not kept for it",
    ),
    "a chunk is built before its sources have arrived": (
        Fetch, "all(map(_is_readable, sources))", "True", "wrong byte",
    ),
    "a cache client reuses a page that it is still copying": (
        Copies, "batch.pages.clear()", "pass", "a copy uses it",
    ),
    "a part that stayed raw is unpacked as compressed": (
        ReceiverMachine, "if is_compressed:", "if commit.compressed:", "wrong byte",
    ),
    "a chunk that did not fit its page is stored": (
        Copies, "len(fitting) < len(batch.chunks)", "checksums.extend([bytes(16)] * (\n"
        "len(batch.chunks) - len(fitting)))", "was readable",
    ),
    "a read that fails deletes its file": (
        Tiers, "in (Flaw.DAMAGED, Flaw.CLEARED)", "is not None", "a sound entry",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", BUGS)
def test_it_finds_a_planted_bug(monkeypatch, name):
    owner, right, wrong, symptom = BUGS[name]
    methods = inspect.getmembers(owner, inspect.isfunction)
    sources = {method: textwrap.dedent(inspect.getsource(code)) for method, code in methods}
    (method,) = [method for method, source in sources.items() for _ in range(source.count(right))]
    planted = {}
    source = "from __future__ import annotations\n" + sources[method].replace(right, wrong)
    exec(source, vars(sys.modules[owner.__module__]), planted)
    monkeypatch.setattr(owner, method, planted[method])
    for seed in SEEDS:
        try:
            (simulate_cache if owner in OF_THE_CACHE else simulate_fleet)(seed)
        except (AssertionError, KeyError) as error:
            if re.search(symptom, repr(error)):
                return
    pytest.fail("no seed found it")
