import inspect
import re
import sys
import textwrap

import pytest

from pdtransfer.core.ledger import Ledger
from pdtransfer.core.receive.admission import Admission
from pdtransfer.core.receive.machine import ReceiverMachine
from pdtransfer.core.receive.requests import Requests
from pdtransfer.core.receive.turnstile import Turnstile
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.core.send.peers import Peers
from tests.sim.scenario import simulate

SEEDS = range(600)


def test_the_invariants_hold():
    assert sum(simulate(seed) for seed in SEEDS) > len(SEEDS)  # the faults leave work to check


@pytest.mark.parametrize("seed", [1274, 5966, 57720, 60489])
def test_a_sender_that_was_forgotten_starts_clean(seed):
    """In these, messages from before a new handshake arrive after it."""
    simulate(seed)  # it asserts the invariants, and that every request succeeds in the end


# (class, method, right code, wrong code, what the simulation must say)
BUGS = {
    "a page is reused while a write may land": (
        Requests, "review_quarantine", "all(feed.stopped", "all(True", "not kept for it",
    ),
    "a key is readable after its first slice": (
        ReceiverMachine, "_record", "if not filling.missing:", "if True:", "wrong byte",
    ),
    "a repeated commit counts twice": (
        ReceiverMachine, "_record", " and piece not in filling.checksums", "", "wrong byte",
    ),
    "the sender confirms with a write under way": (
        SenderMachine, "_end_if_quiet", "is Stage.WRITE", "is None", "not kept for it|KeyError",
    ),
    "a restarted receiver is still known by its address": (
        Peers, "unlink", "other is peer or ", "", "with no fault|no rest",
    ),
    "an evicted chunk keeps its key": (
        Ledger, "take", "self.forget(chunk)", "pass", "AssertionError",
    ),
    "a failed request keeps its reservation": (
        Admission, "withdraw", "self._ledger.reserved -= inbound.reserved", "pass", "reserved",
    ),
    "the proxy is told twice": (
        SenderMachine, "_report", " and not leg.reported", "", "heard twice",
    ),
    "ranks admit in different orders": (
        Turnstile, "_admit", "> turn.pool_pages", "> 1e9", "with no fault: PoolFull",
    ),
    "a load ends while its blocks are being written": (
        Requests, "_finish", "if load.busy:", "if load.busy and load.ready:", "after their load",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", BUGS)
def test_it_finds_a_planted_bug(monkeypatch, name):
    owner, method, right, wrong, symptom = BUGS[name]
    source = textwrap.dedent(inspect.getsource(getattr(owner, method)))
    assert source.count(right) == 1
    planted = {}
    exec(source.replace(right, wrong), vars(sys.modules[owner.__module__]), planted)
    monkeypatch.setattr(owner, method, planted[method])
    for seed in SEEDS:
        try:
            simulate(seed)
        except (AssertionError, KeyError) as error:
            if re.search(symptom, repr(error)):
                return
    pytest.fail("no seed found it")
