"""Compressed entries, in RAM and on the SSD."""

import shutil
from pathlib import Path

import pytest

from pdtransfer import ChecksumError
from pdtransfer.runtime import shared_memory
from tests.kit import CHUNK, CHUNK_BYTES, HEADS, WAIT_S, Compressible, Hybrid, prompt
from tests.memory.support import needs_gpu

TOKENS, LONG = prompt(1, 4 * CHUNK), prompt(1, 8 * CHUNK)
RAW, COMPRESSED = Compressible.CHUNK_BYTES, 48 << 10
LARGE = 5 * RAW // CHUNK_BYTES  # a tier of five raw entries, in the site's units


def engine(site, setting="on", **settings):
    return site.engine(Compressible(), pd_compression=setting, **settings)


def sizes(server):
    return [chunk.page_bytes for chunk in server.machine.tiers.ram.chunks.values()]


@pytest.mark.parametrize(("setting", "chunks"), [("on", 6), ("auto", 5), ("off", 5)])
def test_the_same_ram_holds_more(site, setting, chunks):
    site.serve(LARGE)
    assert engine(site, setting).save(LONG) == chunks
    assert engine(site, "off").restore(LONG) == chunks * CHUNK


@needs_gpu
def test_on_a_gpu_auto_saves_compressed(site):
    server = site.serve(LARGE)
    on_gpu = site.engine(Compressible(device="cuda"))
    assert on_gpu.save(LONG) == 6 and set(sizes(server)) == {COMPRESSED}
    assert on_gpu.restore(LONG) == engine(site, "off").restore(LONG) == 6 * CHUNK


@pytest.mark.parametrize(("setting", "chunks"), [("on", 7), ("off", 5)])
def test_the_same_ssd_holds_more(site, setting, chunks):
    server, saver = site.serve(2 * LARGE, disk=LARGE), engine(site, setting)
    saver.save(LONG)
    saver.settled()
    server.close()
    site.serve(2 * LARGE, disk=LARGE)
    assert engine(site, "off").restore(LONG) == chunks * CHUNK


@pytest.mark.parametrize("where", ["same host", "another host"])
def test_chunks_that_do_not_fit_are_saved_raw_in_the_same_hit(site, monkeypatch, where):
    if where == "another host":
        monkeypatch.setattr(shared_memory, "attach", lambda boot: None)
    server, ours = site.serve(2 * LARGE, pd_secret="s"), engine(site, pd_secret="s")
    tokens = [*TOKENS[: 2 * CHUNK], Compressible.NOISE, *prompt(2, 2 * CHUNK)]
    assert ours.save(tokens) == 4 and sizes(server) == [COMPRESSED] * 2 + [RAW] * 2
    assert ours.restore(tokens) == ours.restore(tokens, start=CHUNK + 8) == 4 * CHUNK
    noise = [Compressible.NOISE, *prompt(3, CHUNK)]
    assert ours.save(noise) == ours.save(prompt(4, CHUNK)) == 1
    assert sizes(server)[4:] == [RAW, COMPRESSED] and ours.restore(noise) == CHUNK


def test_raw_entries_are_extended_and_loaded_layer_by_layer(site):
    server, ours = site.serve(LARGE), engine(site)
    engine(site, "off").save(TOKENS[:CHUNK])
    saved, go_on = ours.begin_save(TOKENS)
    go_on()
    assert saved.result(WAIT_S) == 3 and sizes(server) == [RAW] + [COMPRESSED] * 3
    ids = ours.cache.take(TOKENS)
    for group in ours.client.load(TOKENS, ids, by_layer=True).layer_groups:
        group.result(WAIT_S)
    assert ours.cache.holds(TOKENS, ids)


def test_a_window_is_compressed_and_what_is_too_small_or_float32_is_not(site):
    server = site.serve(200)
    window = site.engine(Compressible(window=2 * CHUNK), pd_compression="on")
    assert window.save(TOKENS) == 4 and set(sizes(server)) == {COMPRESSED}
    ids = window.cache.take(TOKENS)
    window.client.load(TOKENS, ids).result(WAIT_S)
    assert window.cache.holds(TOKENS, ids, 2 * CHUNK)
    hybrid = site.engine(Hybrid(), model="other", pages=64, pd_compression="on")
    hybrid.client.open().extend(TOKENS, hybrid.cache.fill(TOKENS), state_at=4 * CHUNK).result(
        WAIT_S
    )
    assert hybrid.restore(TOKENS) == 4 * CHUNK


def damage(server, number):
    chunk = list(server.machine.tiers.ram.chunks.values())[number]
    server.memory[chunk.page * chunk.page_bytes + 4200] ^= 0xFF


def test_a_damaged_entry_fails_its_load_and_is_dropped(site):
    server, ours = site.serve(LARGE), engine(site)
    ours.save(TOKENS)
    damage(server, 2)
    with pytest.raises(ChecksumError):
        ours.restore(TOKENS)
    ours.settled()
    assert ours.restore(TOKENS) == 2 * CHUNK


def test_they_serve_another_split_unless_they_are_damaged(site):
    server, halves = site.serve(4 * LARGE), site.split(2, 1, kind=Compressible)
    engine(site).save(TOKENS)
    damage(server, 3)
    assert halves.restore(TOKENS) == 3 * CHUNK
    assert halves.settled().resharded_chunks == 6


def test_a_version_2_store_opens(site):
    """Never rewrite this fixture: it stands for what users have stored."""
    shutil.copytree(Path(__file__).parent / "store_v2", site.folder)
    server, tokens = site.serve(LARGE, disk=LARGE), [*range(1000, 1032), *[Compressible.NOISE] * 38]
    cache = Compressible(layer_ids=[0], head_ids=range(HEADS))
    assert site.engine(cache, model="fixture/v2").restore(tokens) == 2 * CHUNK
    assert sorted(sizes(server)) == [12 << 10, 16 << 10]
