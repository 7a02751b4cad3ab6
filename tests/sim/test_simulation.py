import re
from collections import Counter

import pytest

from tests.sim import simulate, simulate_cache, simulate_fleet, simulate_load
from tests.sim.planted_bugs import IN_THE_CACHE, IN_THE_FLEET, IN_THE_HAND_OVER, UNDER_LOAD

SEEDS = range(600)
BUGS = IN_THE_FLEET | IN_THE_HAND_OVER | UNDER_LOAD | IN_THE_CACHE


def test_the_invariants_hold():
    seen = sum(map(simulate, SEEDS), Counter())
    # The faults leave work to check, and each kind of trouble comes up.
    assert seen["loads"] > len(SEEDS) / 2 and seen["cache loads"] > len(SEEDS) / 4
    assert min(seen["damage"], seen["quarantined pages"], seen["files written"], seen["built"]) > 10
    assert min(seen["compressing senders"], seen["compressed entries"]) > 10
    assert min(seen["preempted prefills"], seen["queued fleets"]) > 10
    assert min(seen["blocks given back"], seen["waits of ten leases"]) > 1
    assert min(seen["tokens taken"], seen["foreign tokens"], seen["refused states"]) > 10
    assert min(seen["single losses"], seen["restarted mailboxes"]) > 10
    assert min(seen["short pulls at a chunk's edge"], seen["short pulls of a window"]) > 10


@pytest.mark.parametrize("name", BUGS)
def test_it_finds_a_planted_bug(monkeypatch, name):
    bug = BUGS[name]
    scenario = simulate_cache if name in IN_THE_CACHE else simulate_fleet
    if name in UNDER_LOAD:
        scenario = simulate_load
    monkeypatch.setattr(bug.owner, bug.method, bug.override)
    for seed in [*SEEDS[bug.first_seed :], *SEEDS[: bug.first_seed]]:
        try:
            scenario(seed)
        except (AssertionError, KeyError) as error:
            if re.search(bug.symptom, repr(error)):
                return
    pytest.fail("no seed found it")
