"""One engine's chunks under several names of its model."""

import shutil
from pathlib import Path

import pytest

from pdtransfer.cache.format.shards import RAM_ONLY
from tests.kit import CHUNK, MODEL, WAIT_S, prompt

TOKENS = prompt(1, 4 * CHUNK)


def test_a_lookup_goes_by_one_name(site):
    site.serve()
    engine = site.engine()
    engine.save(TOKENS, model="former")
    assert engine.lookup(TOKENS) == 0
    assert engine.restore(TOKENS, model="former") == 4 * CHUNK
    engine.index.describe([engine.client.layout], "former")
    hit = engine.index.lookup(TOKENS).result(WAIT_S)
    assert (hit.tokens, hit.model) == (4 * CHUNK, "former")


def test_a_clear_takes_the_further_names_that_it_is_given(site):
    site.serve()
    engine = site.engine()
    for model in (MODEL, "former", "other"):
        engine.save(TOKENS, model=model)
    engine.index.clear(["former"]).result(WAIT_S)
    assert engine.index.stored_models().result(WAIT_S) == {"other": 4}


def test_each_stored_chunk_counts_once_under_its_models_name(site):
    shutil.copytree(Path(__file__).parent / "store_v1", site.folder)
    site.serve(ram=8, disk=32)
    engine = site.engine()
    engine.save(prompt(2, 7 * CHUNK), model="other")
    engine.save(TOKENS)
    engine.settled()
    assert site.split(2, 1).restore(TOKENS[:CHUNK]) == CHUNK
    assert engine.index.stored_models().result(WAIT_S) == {"": 2, "other": 7, MODEL: 4}


@pytest.mark.parametrize("name", ["dummy", "n" * 2000], ids=["described", "too long to describe"])
def test_a_ram_only_model_hits_and_leaves_nothing_on_a_drive(site, name):
    server = site.serve(disk=16)
    engine = site.engine()
    engine.save(TOKENS, model=RAM_ONLY + name)
    stats = server.stats()
    assert (stats.unwritten_chunks, stats.disk.chunks) == (0, 0)
    assert engine.restore(TOKENS, model=RAM_ONLY + name) == 4 * CHUNK
    server.close()
    assert site.files() == []
