"""The server's state machine alone."""

import pytest

from pdtransfer.cache.format import messages as wire
from pdtransfer.cache.format.entry import HEADER_BYTES
from pdtransfer.cache.format.shards import Shard
from pdtransfer.cache.server.claims import ROOM_WAIT_S
from pdtransfer.cache.server.machine import CacheMachine
from pdtransfer.cache.tiers.drives import File, ReadFile
from pdtransfer.cache.tiers.store import RemoteCall
from pdtransfer.cache.tiers.tiers import Tiers
from pdtransfer.core.actions import Reply
from pdtransfer.runtime.engine_kv import EngineKV
from pdtransfer.runtime.loop import limits_of
from tests.kit import Cache, config

SIZE, SHARDS = wire.ALIGNMENT, ["a" * 32, "b" * 32]
KEYS = [bytes([number]) + bytes(15) for number in range(3)]  # trailing zeros are part of a key


def holding(*shards, pages=8):
    """For each shard, a letter for each chunk: in Ram, on the Disk, or still Filling."""
    tiers = Tiers(pages * SIZE, ["ssd"], 64 * SIZE)
    for shard, places in zip(SHARDS, shards, strict=False):
        for key, place in zip(KEYS, places, strict=False):
            name = bytes.fromhex(shard) + key
            if place == "D":
                tiers.drives[0].add(File(name, SIZE))
                continue
            chunk = tiers.saving[name] = tiers.reserve(name, SIZE)
            if place == "R":
                tiers.end_filling(chunk, key[:8])
                tiers.ram.unpin(chunk)
    return CacheMachine("boot", tiers, limits_of(config()), 0, lambda process: False)


def look_up(machine, shards, **fields):
    request = wire.CacheLookup("c", 1, SHARDS[:shards], b"".join(KEYS), **fields)
    machine.on_request(None, request, 0)
    replies = [action.message for action in machine.out if isinstance(action, Reply)]
    machine.out[:] = [action for action in machine.out if not isinstance(action, Reply)]
    return replies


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
    machine.on_request(None, wire.CacheFinish("c", 1, "boot"), 0)
    assert machine.stats().pinned_chunks == 0


def test_a_lookup_that_needs_the_disk_is_answered_after_the_read():
    machine = holding("RDR")
    assert look_up(machine, 1, first=1, locate=True) == []
    (read,) = machine.out
    assert isinstance(read, ReadFile)
    read.done(b"from SSD", 0)
    machine.advance(0)
    assert machine.out[1].message.checksums == [b"from SSD", KEYS[2][:8]]


@pytest.mark.parametrize("disk_answers", [True, False])
def test_a_lookup_waits_a_while_for_pages_that_abandoned_reads_still_fill(disk_answers):
    machine = holding("DDD", "DDD", pages=3)
    look_up(machine, 1)
    abandoned = machine.out[:]
    machine.on_request(None, wire.CacheFinish("c", 1, "boot"), 0)
    machine.out.clear()
    machine.on_request(None, wire.CacheLookup("c", 2, SHARDS[1:], b"".join(KEYS)), 0)
    assert machine.out == []
    machine.out += abandoned * disk_answers
    for action in machine.out:  # it grows meanwhile
        if isinstance(action, ReadFile):
            action.done(b"from SSD", 0)
            machine.advance(0)
    machine.advance(ROOM_WAIT_S)
    replies = [action.message for action in machine.out if isinstance(action, Reply)]
    assert [reply.count for reply in replies] == [3 * disk_answers]


def test_a_chunk_that_is_evicted_while_the_store_is_asked_is_found_there():
    shard = Shard.of(EngineKV(config(), Cache().kv, "model", None, None).layout)
    names = [shard.id + key for key in KEYS]
    tiers = Tiers(8 * shard.page_bytes, [], 0, fleet="fleet")
    machine = CacheMachine("boot", tiers, limits_of(config()), 0, lambda process: False)
    chunk = tiers.reserve(names[0], shard.page_bytes)
    tiers.end_filling(chunk, b"from RAM")
    tiers.ram.unpin(chunk)
    lookup = wire.CacheLookup(
        "c", 1, [shard.id.hex()], b"".join(KEYS), described=[shard.description]
    )
    machine.on_request(None, lookup, 0)
    machine.advance(0)
    for call in machine.out:  # It grows meanwhile.
        if not isinstance(call, RemoteCall):
            continue
        if call.method == "sizes":
            if tiers.ram.chunks.get(names[0]) is chunk:
                tiers.drop(names[0])
            call.done([HEADER_BYTES + shard.page_bytes] * len(call.arguments[0]), 0)
        elif call.method == "get":
            call.done([b"from the store"] * len(call.arguments[0]), 0)
        else:
            call.done(call.arguments, 0)
        machine.advance(0)
    assert [reply.message.count for reply in machine.out if isinstance(reply, Reply)] == [3]
