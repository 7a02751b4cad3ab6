"""A stored chunk is deleted only by eviction, on proof that it is damaged, or by a clear."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from pdtransfer import ChecksumError, ConfigError
from pdtransfer.cache.server.server import CacheServer
from pdtransfer.cache.tiers import drives
from pdtransfer.cache.tiers.disk import Disk
from pdtransfer.core.arena import Arena
from tests.cache.conftest import disk_bytes, save_all
from tests.kit import CHUNK, CHUNK_BYTES, WAIT_S, Compressible, config, prompt, until

PROMPTS = [prompt(n, 2 * CHUNK) for n in range(6)]
WHOLE = 2 * CHUNK


def flip(file, rng, start, stop=None):
    data = bytearray(file.read_bytes())
    data[rng.choice(range(len(data))[start:stop])] ^= 1 << rng.randrange(8)
    file.write_bytes(data)


def put_folder(file, rng):
    file.unlink()
    file.mkdir()
    (file / "notes.txt").write_text("mine")


DAMAGES = {
    "a bit at its start": lambda file, rng: flip(file, rng, 0, 12),
    "a bit in its header": lambda file, rng: flip(file, rng, 12, 4096),
    "a bit at its end": lambda file, rng: flip(file, rng, -1),
    "cut short": lambda file, rng: os.truncate(file, rng.randrange(1, file.stat().st_size)),
    "grown by a page": lambda file, rng: os.truncate(file, file.stat().st_size + 4096),
    "grown past every size": lambda file, rng: os.truncate(file, 1 << 32),
    "emptied": lambda file, rng: os.truncate(file, 0),
    "deleted": lambda file, rng: file.unlink(),
    "replaced by a folder": put_folder,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_any_one_file_costs_no_other_entry(site, tmp_path, damage):
    """The store has been cleared once, and has a compressed entry and two raw ones."""
    rng = random.Random(damage)
    sizes = {"ram": 16, "disk": 12}
    prompts = [prompt(0, CHUNK), *([Compressible.NOISE, *prompt(n, CHUNK - 1)] for n in (1, 2))]
    by_entry = {}
    with contextlib.ExitStack() as site.stack:
        site.serve(**sizes)
        engine = site.engine(Compressible(), pd_compression="on")
        engine.index.clear().result(WAIT_S)
        for tokens in prompts:
            save_all(engine, [tokens])
            (name,) = site.contents().keys() - by_entry.keys()
            by_entry[name] = tokens
    sound = site.contents()
    original = site.folder
    for file in sorted(path for path in original.rglob("*") if path.is_file()):
        site.folder = shutil.copytree(original, tmp_path / f"{file.name} damaged")
        DAMAGES[damage](site.folder / file.relative_to(original), rng)
        with contextlib.ExitStack() as site.stack:
            site.serve(**sizes)
            engine = site.engine(Compressible(), pd_compression="on")
            hits = {name: engine.restore(tokens) for name, tokens in by_entry.items()}
            assert hits == {name: 0 if name == file.name else CHUNK for name in by_entry}
            save_all(engine, prompts)
        assert site.contents() == sound, f"{file.name} was not made good"
        assert (site.folder / "FORMAT").read_text() == "pdtransfer-cache 1\n"
        assert any(site.folder.rglob("notes.txt")) == (DAMAGES[damage] is put_folder)


def stored(site, prompts, disk=16):
    """Leave these prompts on the disk, and return its entries."""
    with contextlib.closing(site.serve(disk=disk)):
        save_all(site.engine(), prompts)
    return site.contents()


def test_a_format_that_damage_has_raised_is_refused_with_the_way_out(site):
    before = stored(site, PROMPTS[:1])
    (site.folder / "FORMAT").write_text("pdtransfer-cache 3\n")
    with pytest.raises(ConfigError, match="FORMAT is damaged: delete that"):
        site.serve(disk=16)
    (site.folder / "FORMAT").unlink()
    site.serve(disk=16)
    assert site.engine().restore(PROMPTS[0]) == WHOLE
    assert site.contents() == before


@pytest.mark.parametrize("name", ["v1", "v1_described", "v1_sections", "v2"])
def test_a_start_changes_nothing_in_a_store_of_an_earlier_release(site, name):
    def files(folder):
        return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}

    original = Path(__file__).parent / f"store_{name}"
    shutil.copytree(original, site.folder)
    with contextlib.closing(site.serve(disk=64)) as server:
        assert server.stats().disk.chunks == len(list((original / "chunks").iterdir()))
    assert files(site.folder) == files(original)


def test_an_entry_of_an_odd_size_takes_no_page_of_that_size(site, monkeypatch):
    """To find such a page, the server would look at all of its RAM in steps of that size."""
    stored(site, PROMPTS[:1])
    os.truncate(site.newest_file(), 2 * 4096)
    sizes = set()
    take = Arena.take
    monkeypatch.setattr(Arena, "take", lambda *given: sizes.add(given[1]) or take(*given))
    site.serve(disk=16)
    engine = site.engine()
    assert engine.lookup(PROMPTS[0]) == 0
    save_all(engine, PROMPTS[:1])
    assert sizes == {CHUNK_BYTES}


def test_an_entry_of_a_newer_version_is_a_miss_and_stays(site):
    stored(site, PROMPTS[:1])
    head = site.newest_file()
    head.write_bytes(b"PDTCHUNK" + struct.pack("<I", 3) + b"in a form of its own" * 300)
    before = site.contents()
    site.serve(disk=16)
    engine = site.engine()
    assert engine.restore(PROMPTS[0]) == 0
    save_all(engine, PROMPTS[:1])
    assert engine.restore(PROMPTS[0]) == WHOLE
    assert site.contents() == before


def fail_with(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", ["EIO", "ENOMEM", "EACCES"])
def test_a_passing_error_deletes_nothing(site, monkeypatch, caplog, code):
    before = stored(site, PROMPTS[:2])
    with monkeypatch.context() as patch:
        for call in ("preadv", "pwritev"):
            patch.setattr(os, call, fail_with(getattr(errno, code)))
        site.serve(ram=2, disk=16)
        engine = site.engine()
        assert [engine.lookup(tokens) for tokens in PROMPTS[:2]] == [0, 0]
        save_all(engine, PROMPTS[:2])
    assert site.contents() == before
    assert [engine.restore(tokens) for tokens in PROMPTS[:2]] == [WHOLE, WHOLE]
    assert f"cannot read from {site.folder}" in caplog.text


def test_a_save_replaces_an_entry_that_can_never_be_read(site, monkeypatch):
    stored(site, PROMPTS[:1])
    head = site.newest_file()
    bad_sector = site.stack.enter_context(head.open("rb"))
    read = os.preadv

    def read_elsewhere(fd, *arguments):
        is_bad = os.path.sameopenfile(fd, bad_sector.fileno())
        return (fail_with(errno.EIO) if is_bad else read)(fd, *arguments)

    monkeypatch.setattr(os, "preadv", read_elsewhere)
    site.serve(ram=2, disk=16)
    engine = site.engine()
    assert engine.restore(PROMPTS[0]) == 0
    save_all(engine, PROMPTS[:2])
    assert engine.restore(PROMPTS[0]) == WHOLE


def test_damage_in_ram_leaves_the_file(site):
    server = site.serve(ram=2, disk=16)
    engine = site.engine()
    save_all(engine, PROMPTS[:1])
    server.memory[5] ^= 1
    with pytest.raises(ChecksumError):
        engine.restore(PROMPTS[0])
    engine.settled()
    assert engine.restore(PROMPTS[0]) == WHOLE


def test_an_entry_that_was_stored_with_damage_is_deleted_once_that_is_proved(site, monkeypatch):
    write = Disk.write

    def write_damaged(disk, label, payload, stamp):
        payload[5] ^= 1
        write(disk, label, payload, stamp)

    site.serve(disk=16)
    engine = site.engine()
    tokens = prompt(1, CHUNK)
    with monkeypatch.context() as patch:
        patch.setattr(Disk, "write", write_damaged)
        save_all(engine, [tokens])
    with pytest.raises(ChecksumError):
        engine.restore(tokens)
    engine.settled()
    assert engine.restore(tokens) == 0
    until(lambda: not site.files())
    save_all(engine, [tokens])
    assert engine.restore(tokens) == CHUNK


def test_a_size_that_holds_no_chunk_is_refused_and_deletes_nothing(site):
    before = stored(site, PROMPTS[:2])
    with pytest.raises(ConfigError, match="left alone: raise --disk-size"):
        CacheServer(config(), CHUNK_BYTES, str(site.folder), 100).close()
    assert site.contents() == before


def test_a_start_that_is_refused_evicts_nothing(site, tmp_path, monkeypatch):
    before = stored(site, PROMPTS[:2])
    (tmp_path / "mooncake.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(ConfigError, match="cannot load Mooncake"):
        site.serve(disk=1, pd_cache_remote=site.address, pd_secret="s")
    assert site.contents() == before


@pytest.fixture
def small_file_system(site):
    """Give the site's folder room for eight entries."""
    site.folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={disk_bytes(8)}", "small", site.folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("no file system can be mounted here")
    yield
    subprocess.run(["umount", "--lazy", site.folder], check=True)


def test_a_file_system_that_is_full_for_a_moment_costs_no_entry(site, small_file_system):
    before = stored(site, PROMPTS[:2])
    filler = site.folder / "another program's"
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(disk_bytes(8)))
    site.serve(ram=2, disk=16)
    engine = site.engine()
    save_all(engine, PROMPTS[2:4])
    assert engine.settled().disk.errors
    assert [engine.restore(tokens) for tokens in PROMPTS[:2]] == [WHOLE, WHOLE]
    assert site.contents() == before


def test_a_file_system_that_stays_full_evicts_as_much_as_is_saved(
    site, small_file_system, monkeypatch
):
    monkeypatch.setattr(drives, "REST_S", 0.05)
    site.serve(ram=2, disk=16)
    engine = site.engine()
    save_all(engine, PROMPTS[:5])
    seeds = itertools.count(100)

    def stores_again():
        save_all(engine, [prompt(next(seeds), WHOLE)])
        return engine.settled().disk.stored_chunks > 8

    until(stores_again)
    save_all(engine, PROMPTS[5:])
    assert len(site.files()) == engine.settled().disk.chunks == 8
    assert [engine.restore(tokens) for tokens in PROMPTS] == [0, 0, WHOLE, WHOLE, 0, WHOLE]


def test_a_drive_that_refuses_writes_with_room_to_spare_evicts_nothing(site, monkeypatch):
    before = stored(site, PROMPTS[:2])
    monkeypatch.setattr(drives, "REST_S", 0)
    monkeypatch.setattr(os, "pwritev", fail_with(errno.ENOSPC))
    site.serve(ram=2, disk=16)
    save_all(site.engine(), PROMPTS[2:])
    assert site.contents() == before
