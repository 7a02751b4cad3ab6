"""The server's state machine alone: which lookups are answered ahead of their bookkeeping."""

import pytest

from pdtransfer.cache import messages as wire
from pdtransfer.cache.machine import CacheMachine, Read
from pdtransfer.cache.tiers import Tiers
from pdtransfer.drive.driver import limits_of
from tests.kit import config

SIZE, SHARDS = wire.ALIGNMENT, ["a" * 32, "b" * 32]
KEYS = [bytes([number]) + bytes(15) for number in range(3)]  # trailing zeros are part of a key


def holding(*shards):
    """For each shard, a letter for each chunk: in Ram, on the Disk, or still Filling."""
    tiers = Tiers(8 * SIZE, 64 * SIZE)
    for shard, places in zip(SHARDS, shards, strict=False):
        for key, place in zip(KEYS, places, strict=False):
            entry = tiers.add(shard, key, SIZE)
            tiers.enter_disk(entry) if place == "D" else tiers.place(entry, hurry=True)
            if place == "R":
                tiers.enter_ram(entry, key[:8])
    return CacheMachine("boot", tiers, limits_of(config()), 0)


def look_up(machine, shards, **fields):
    request = wire.CacheLookup("c", 1, SHARDS[:shards], b"".join(KEYS), **fields)
    return [reply.message for reply in machine.claim(None, request, 0)]


@pytest.mark.parametrize(
    ("shards", "count"),
    [(["RRR"], 3), (["RFR"], 1), ([""], 0), (["RRD", "RR"], 2), (["RDR", "F"], 0)],
)
def test_a_lookup_that_needs_no_disk_is_answered_once_and_pinned(shards, count):
    machine = holding(*shards)
    assert [reply.count for reply in look_up(machine, len(shards))] == [count]
    machine.advance(0)
    stats = machine.stats()
    assert machine.out == []
    assert stats.pinned_chunks == stats.ram.hit_chunks == count * len(shards)
    assert stats.missed_chunks == (3 - count) * len(shards)
    machine.finish(wire.CacheFinish("c", 1, "boot"), 0)
    assert machine.stats().pinned_chunks == 0


def test_a_lookup_that_needs_the_disk_is_answered_after_the_read():
    machine = holding("RDR")
    assert look_up(machine, 1, first=1, locate=True) == []
    (read,) = machine.out
    assert isinstance(read, Read)
    machine.was_read(read.entry, b"from SSD", 0)
    machine.advance(0)
    assert machine.out[1].message.checksums == [b"from SSD", KEYS[2][:8]]
