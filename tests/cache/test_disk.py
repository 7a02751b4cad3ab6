"""The SSD tier: restarts, damage, limits, and folders that are not ours."""

import errno
import os
import shutil
import threading
from pathlib import Path

import pytest

from pdtransfer import ConfigError, PDError
from pdtransfer.cache.server import claims
from pdtransfer.cache.tiers.disk import Disk
from tests.cache.conftest import disk_bytes
from tests.kit import CHUNK, WAIT_S, Cache, prompt, until

TOKENS = prompt(1, 4 * CHUNK)


def stored(site, *prompts, **sizes):
    """Leave these prompts on the disk, with no server running."""
    server, engine = site.serve(**{"disk": 16, **sizes}), site.engine()
    for tokens in prompts:
        engine.save(tokens)
        engine.settled()
    server.close()


def test_what_left_ram_comes_back_from_the_disk(site):
    site.serve(ram=4, disk=16)
    engine = site.engine()
    for tokens in (TOKENS, prompt(2, 4 * CHUNK), prompt(3, 4 * CHUNK)):
        assert engine.save(tokens) == 4
    engine.settled()
    assert engine.restore(TOKENS) == 4 * CHUNK
    stats = engine.settled()
    assert (stats.disk.hit_chunks, stats.ram.hit_chunks, stats.disk.chunks) == (4, 0, 12)


def test_a_version_1_store_opens(site):
    """Never rewrite this fixture: it stands for what users have stored."""
    shutil.copytree(Path(__file__).parent / "store_v1", site.folder)
    site.serve(disk=16)
    cache = Cache(layer_ids=range(5), head_ids=range(2), dim=4)
    assert site.engine(cache, model="fixture/v1").restore(list(range(1000, 1070))) == 2 * CHUNK


@pytest.mark.parametrize("damage", ["payload", "header", "truncated", "empty", "swapped"])
def test_a_damaged_entry_is_a_miss(site, damage):
    stored(site, TOKENS)
    _, third, second, _ = sorted(site.files(), key=lambda file: file.stat().st_mtime_ns)
    data = bytearray(third.read_bytes())
    data[{"payload": -1, "header": 70}.get(damage, 0)] ^= damage in ("payload", "header")
    cut = {"truncated": data[:-4096], "empty": b"", "swapped": second.read_bytes()}
    third.write_bytes(cut.get(damage, data))
    site.serve(disk=16)
    engine = site.engine()
    assert engine.restore(TOKENS) == 2 * CHUNK
    engine.settled()
    assert engine.save(TOKENS) == 1
    engine.settled()
    assert engine.restore(TOKENS) == 4 * CHUNK


def test_an_entry_truncated_between_lookup_and_load_fails_the_load_alone(site):
    server, engine = site.serve(ram=4, disk=16), site.engine()
    engine.save(TOKENS)
    engine.settled()
    assert engine.index.lookup(TOKENS).result(WAIT_S).tokens == 4 * CHUNK
    for file in site.files():
        os.truncate(file, 5000)
    assert engine.restore(TOKENS) == 4 * CHUNK  # the hit is pinned in RAM
    with server.loop.machine_lock() as now:
        server.machine.tick(now + 1000)
    engine.save(prompt(2, 4 * CHUNK))
    engine.settled()
    with pytest.raises(PDError, match="no longer holds"):
        engine.client.load(TOKENS, engine.cache.take(TOKENS)).result(WAIT_S)
    assert engine.settled().disk.errors
    assert engine.restore(prompt(2, 4 * CHUNK)) == 4 * CHUNK


def test_the_size_limit_is_hard_and_a_lowered_one_keeps_the_newest_heads(site):
    prompts = [prompt(n, 4 * CHUNK) for n in range(6)]
    stored(site, *prompts, prompts[4], disk=10)
    used = sum(path.stat().st_blocks * 512 for path in (site.folder, *site.folder.rglob("*")))
    assert (len(site.files()), used <= disk_bytes(10)) == (10, True)
    site.serve(disk=6)
    assert len(site.files()) == 6
    engine = site.engine()
    assert [engine.restore(tokens) // CHUNK for tokens in prompts] == [0, 0, 0, 0, 4, 2]


def test_a_full_disk_leaves_ram_working(site, monkeypatch, caplog):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwritev", full)
    site.serve(ram=4, disk=16)
    engine = site.engine()
    for tokens in (TOKENS, prompt(2, 4 * CHUNK)):
        assert engine.save(tokens) == 4
        engine.settled()
        assert engine.restore(tokens) == 4 * CHUNK
        engine.settled()
    assert (engine.settled().disk.chunks, site.files()) == (0, [])
    assert "No space left" in caplog.text


def test_a_hung_disk_leaves_ram_working(site, monkeypatch):
    stored(site, prompt(9, CHUNK))
    wake = threading.Event()
    monkeypatch.setattr(claims, "READ_WAIT_S", 0.1)
    monkeypatch.setattr(claims, "ROOM_WAIT_S", 0.1)
    monkeypatch.setattr(Disk, "write", lambda *arguments: wake.wait(WAIT_S))
    monkeypatch.setattr(Disk, "read", lambda *arguments: wake.wait(WAIT_S) and None)
    site.serve(ram=6, disk=32)
    engine = site.engine()
    engine.save(prompt(8, CHUNK))
    assert engine.lookup(prompt(9, CHUNK)) == 0
    for seed in range(3):
        tokens = prompt(seed, 4 * CHUNK)
        until(
            lambda tokens=tokens: engine.save(tokens) == 0 and engine.restore(tokens) == 4 * CHUNK
        )
    wake.set()


def test_clear_takes_one_engines_chunks_from_both_tiers(site):
    server = site.serve(disk=16)
    ours, theirs = site.engine(), site.engine(model="other")
    ours.save(TOKENS)
    theirs.save(TOKENS)
    theirs.settled()
    saving, compute = ours.begin_save(prompt(2, CHUNK))
    until(lambda: server.stats().filling_chunks)
    ours.index.clear().result(WAIT_S)
    assert len(site.files()) == 4
    compute()
    saving.result(WAIT_S)
    ours.settled()
    assert (ours.lookup(TOKENS), ours.lookup(prompt(2, CHUNK))) == (0, 0)
    assert theirs.restore(TOKENS) == 4 * CHUNK


def test_the_files_are_private_and_locked(site):
    stored(site, TOKENS)
    assert {path.stat().st_mode & 0o077 for path in (site.folder, *site.folder.rglob("*"))} == {0}
    site.serve(disk=16)
    with pytest.raises(ConfigError, match="another cache server"):
        Disk(str(site.folder))


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [("FORMAT", "pdtransfer-cache 2\n", "upgrade"), ("thesis.tex", "", "not this cache's")],
)
def test_a_newer_or_foreign_folder_is_left_untouched(site, name, text, named):
    site.folder.mkdir()
    (site.folder / name).write_text(text)
    before = site.folder.stat()
    with pytest.raises(ConfigError, match=named):
        site.serve(disk=16)
    assert [path.name for path in site.folder.iterdir()] == [name]
    assert (site.folder.stat().st_mtime_ns, (site.folder / name).read_text()) == (
        before.st_mtime_ns,
        text,
    )


def test_strangers_among_the_chunks_are_left_alone(site):
    stored(site, TOKENS)
    (site.folder / "chunks" / "notes.txt").write_text("mine")
    site.serve(disk=1)
    site.engine().index.clear().result(WAIT_S)
    assert [file.name for file in site.files()] == ["notes.txt"]
