"""One engine's entries serve another that is split otherwise, and hits longer than the RAM."""

import random
import shutil
from pathlib import Path

import pytest

from pdtransfer import PDError, Ranks
from pdtransfer.cache.format.shards import Shard
from pdtransfer.model.keys import KeySpace
from tests.kit import CHUNK, WAIT_S, Cache, prompt

TOKENS = prompt(1, 4 * CHUNK)
SPLITS = [(1, 1), (2, 1), (4, 1), (8, 1), (1, 2), (2, 3)]  # with 8, ranks hold copies of a head


@pytest.mark.parametrize("options", [{}, {"opaque": True}], ids=["plain", "opaque"])
def test_every_split_loads_what_every_other_saved(site, options):
    site.serve(ram=64)
    engines = [site.split(*split, **options) for split in SPLITS]
    for number, saver in enumerate(engines):
        saver.save(tokens := prompt(number, 2 * CHUNK))
        assert [loader.restore(tokens) for loader in engines] == [2 * CHUNK] * len(engines)


def test_a_prefix_may_be_pieced_together_from_several_splits(site):
    site.serve(ram=32)
    whole, halves, stages = site.split(1, 1), site.split(2, 1), site.split(1, 2)
    halves.save(TOKENS[: 2 * CHUNK])
    assert whole.restore(TOKENS) == 2 * CHUNK
    assert whole.save(TOKENS) == 2
    assert halves.restore(TOKENS) == stages.restore(TOKENS, start=CHUNK + 8) == 4 * CHUNK


def test_what_lacks_a_head_or_has_another_shape_is_a_miss(site):
    site.serve()
    site.split(2, 1).ranks[0].save(TOKENS)
    assert site.split(1, 1).restore(TOKENS) == 0
    assert [rank.restore(TOKENS) // CHUNK for rank in site.split(4, 1).ranks] == [4, 4, 0, 0]
    site.split(1, 1).save(TOKENS)
    others = {"dim": 4}, {"opaque": True}, {"model": "other"}
    assert [site.split(2, 1, **x).ranks[1].restore(TOKENS) for x in others] == [0, 0, 0]


def test_the_ssd_serves_another_split_after_a_restart_and_keeps_one_copy(site):
    server, halves = site.serve(disk=16), site.split(2, 1)
    halves.save(TOKENS)
    halves.settled()
    server.close()
    site.serve(disk=16)
    whole = site.split(1, 1)
    assert whole.restore(TOKENS) == 4 * CHUNK
    assert whole.save(TOKENS + prompt(2, CHUNK)) == 1
    stats = whole.settled()
    assert (stats.disk.hit_chunks, stats.resharded_chunks, stats.disk.chunks) == (4, 4, 9)


def test_a_version_1_store_serves_another_split_once_its_own_has_asked(site):
    shutil.copytree(Path(__file__).parent / "store_v1", site.folder)
    site.serve(disk=16)
    tokens, shape = list(range(1000, 1070)), {"layer_ids": range(5), "dim": 4}
    site.engine(Cache(head_ids=range(2), **shape), model="fixture/v1").lookup(tokens[:1])
    half = site.engine(Cache(head_ids=[1], total_heads=2, **shape), "fixture/v1", Ranks(1, 2))
    assert half.restore(tokens) == 2 * CHUNK


def test_a_stored_description_and_epoch_are_read(site):
    """Never rewrite this fixture: TP 2 saved it, after a clear of the fleet."""
    shutil.copytree(Path(__file__).parent / "store_v1_described", site.folder)
    server = site.serve(disk=16)
    assert site.split(1, 1, dim=2).restore(list(range(1000, 1070))) == 2 * CHUNK
    assert server.machine.tiers.drives[0].cleared["all"] == 1_798_000_000_000_000_000


def test_a_damaged_source_is_a_miss_and_is_dropped(site):
    server, halves, whole = site.serve(), site.split(2, 1), site.split(1, 1)
    halves.save(TOKENS)
    third = list(server.machine.tiers.ram.chunks.values())[2]
    server.memory[third.page * third.page_bytes + 5] ^= 1
    assert whole.restore(TOKENS) == halves.restore(TOKENS) == 2 * CHUNK
    assert (whole.settled().ram.errors, halves.save(TOKENS)) == (1, 1)
    assert whole.restore(TOKENS) == 4 * CHUNK


def test_a_reset_clears_every_split_of_its_model(site):
    site.serve(disk=16)
    halves, whole = site.split(2, 1), site.split(1, 1)
    halves.save(TOKENS)
    whole.index.clear().result(WAIT_S)
    assert (whole.restore(TOKENS), halves.restore(TOKENS), site.files()) == (0, 0, [])


@pytest.mark.parametrize(("saver", "loader"), [(1, 1), (2, 2), (2, 1), (1, 4)])
def test_a_hit_may_be_longer_than_the_ram(site, saver, loader):
    site.serve(ram=4, disk=128)
    tokens, first, second = prompt(2, 30 * CHUNK), site.split(saver, 1), site.split(loader, 1)
    for end in (3, 9, 30):
        first.save(tokens[: end * CHUNK])
    assert first.settled().disk.chunks == 30 * saver
    assert second.restore(tokens) == second.restore(tokens, start=7 * CHUNK) == 30 * CHUNK
    assert second.settled().pinned_chunks == 0


def test_a_long_hit_whose_tail_is_damaged_fails_its_load_and_is_then_shorter(site):
    site.serve(ram=4, disk=32)
    tokens, engine = prompt(2, 20 * CHUNK), site.engine()
    engine.save(tokens)
    engine.save(prompt(3, 4 * CHUNK))
    engine.settled()
    last = KeySpace(engine.client.layout).prompt(tokens).key(19, CHUNK)
    next(file for file in site.files() if file.name.endswith(last)).write_bytes(b"")
    with pytest.raises(PDError, match="no longer holds"):
        engine.restore(tokens)
    assert engine.restore(tokens) == 19 * CHUNK


def test_a_description_that_is_nonsense_describes_nothing(site):
    site.serve()
    sound, rng = Shard.of(site.engine().client.layout).description, random.Random(0)
    for _ in range(2000):
        data = bytearray(sound)
        data[rng.randrange(len(data))] = rng.randrange(256)
        shard = Shard.read(bytes(data[: rng.choice((len(data), rng.randrange(len(data))))]))
        assert shard is None or (shard.description == data and shard.page_bytes > 0)
