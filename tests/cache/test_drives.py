"""Several drives, and drives that fail."""

import contextlib
import errno
import os
import shutil
import threading

import pytest
from typer.testing import CliRunner

from pdtransfer import ConfigError, PDConfig, PDError
from pdtransfer.cache.server.server import CacheServer
from pdtransfer.cache.tiers import drives
from pdtransfer.cache.tiers.disk import Disk
from pdtransfer.cli import app
from tests.cache.conftest import disk_bytes, save_all
from tests.kit import CHUNK, CHUNK_BYTES, WAIT_S, config, prompt, until

PROMPTS = [prompt(n, 4 * CHUNK) for n in range(6)]


@pytest.fixture
def folders(tmp_path):
    return [tmp_path / "a", tmp_path / "b"]


def serve(site, folders, chunks=16):
    listed, size = ",".join(map(str, folders)), len(folders) * disk_bytes(chunks)
    server = CacheServer(config(), 4 * CHUNK_BYTES, listed, size, port=site.port)
    site.stack.callback(server.close)
    return server


def counts(folders):
    return [len(list((folder / "chunks").iterdir())) for folder in folders]


@pytest.mark.parametrize("form", ['"{0},{1}"', '"file://{0}/, file://{1},"', "[{0}, {1}, {0}]"])
def test_each_listed_drive_is_used(tmp_path, folders, form):
    file = tmp_path / "cache.yaml"
    sizes = "max_local_disk_size: 1\nmax_local_cpu_size: 1MiB\nlocal_disk_path_sharding: by_gpu"
    file.write_text(f"local_disk: {form.format(*folders)}\n{sizes}\n")
    CacheServer.embedded(PDConfig.load(file)).close()
    assert sorted(marker.parent for marker in tmp_path.rglob("FORMAT")) == folders


def test_a_store_with_a_comma_in_its_name_is_still_one_folder(site, tmp_path):
    server = site.serve(disk=16)
    save_all(site.engine(), PROMPTS[:1])
    server.close()
    folder = site.folder.rename(tmp_path / "a, b")
    serve(site, [PDConfig(local_disk=str(folder)).local_disk])
    assert site.engine().restore(PROMPTS[0]) == 4 * CHUNK


def test_drives_fill_evenly_and_the_oldest_prompt_goes_first(site, folders):
    server, engine = serve(site, folders, chunks=8), site.engine()
    save_all(engine, PROMPTS[:2])
    assert counts(folders) == [4, 4]
    save_all(engine, PROMPTS[2:])
    server.close()
    serve(site, folders[::-1], chunks=8)
    assert [site.engine().restore(x) // CHUNK for x in PROMPTS] == [0, 0, 4, 4, 4, 4]


def test_a_drive_that_dies_costs_only_its_own_entries(site, folders, caplog):
    server, engine = serve(site, folders), site.engine()
    save_all(engine, PROMPTS[:4])
    shutil.rmtree(folders[0])
    assert [engine.restore(x) // CHUNK for x in PROMPTS[:4]] == [0, 4, 0, 4]
    save_all(engine, PROMPTS[4:])
    assert counts(folders[1:]) == [16] and f"cannot write to {folders[0]}" in caplog.text

    server.close()
    folders[0].write_text("in the place of its mount point")
    serve(site, folders)
    engine = site.engine()
    assert [engine.restore(x) // CHUNK for x in PROMPTS] == [0, 4, 0, 4, 4, 4]
    with pytest.raises(PDError, match=f"the files in {folders[0]} could not be deleted"):
        engine.index.clear().result(WAIT_S)


def test_a_drive_that_hangs_holds_up_no_other(site, folders, monkeypatch):
    wake, write = threading.Event(), Disk.write

    def hang_on_the_first(disk, *arguments):
        return wake.wait(WAIT_S) if disk.folder == str(folders[0]) else write(disk, *arguments)

    monkeypatch.setattr(drives, "REST_S", 0)
    monkeypatch.setattr(Disk, "write", hang_on_the_first)
    serve(site, folders)
    engine = site.engine()
    for count, tokens in enumerate(PROMPTS[:4]):
        engine.save(tokens[:CHUNK])
        until(lambda count=count: counts(folders) == [0, count])
    wake.set()


def test_no_usable_drive_is_an_error(site, folders):
    for folder in folders:
        folder.write_text("")
    with pytest.raises(ConfigError, match="cannot use"):
        serve(site, folders)


def test_a_clear_that_cannot_delete_says_so_until_it_can(site, monkeypatch):
    def read_only(*arguments, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    site.serve(disk=16)
    save_all(engine := site.engine(), PROMPTS[:1])
    command = ["cache", "clear", "--address", site.address]
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", read_only)
        for _ in range(2):
            done = CliRunner().invoke(app, command)
            assert done.exit_code and f"{site.folder} could not be deleted" in str(done.exception)
        assert engine.restore(PROMPTS[0]) == 0
        site.engine(model="other").index.clear().result(WAIT_S)
    assert (CliRunner().invoke(app, command).exit_code, site.files()) == (0, [])


def hits(site, prompts):
    engine = site.engine()
    return [engine.restore(tokens) // CHUNK for tokens in prompts]


def test_an_added_drive_costs_no_entry(site, folders):
    server = serve(site, folders[:1], chunks=16)
    save_all(site.engine(), PROMPTS[:4])
    server.close()
    listed = ",".join(map(str, folders))
    server = CacheServer(config(), 4 * CHUNK_BYTES, listed, disk_bytes(16), port=site.port)
    site.stack.callback(server.close)
    assert hits(site, PROMPTS[:4]) == [4, 4, 4, 4]
    save_all(site.engine(), PROMPTS[4:5])
    assert counts(folders) == [11, 4]  # The second folder now takes room too.


@pytest.mark.parametrize("removed", ["its files", "itself"])
def test_a_folder_that_was_emptied_is_made_anew(site, monkeypatch, removed):
    monkeypatch.setattr(drives, "REST_S", 0.05)
    server = site.serve(ram=4, disk=16)
    engine = site.engine()
    save_all(engine, PROMPTS[:1])
    shutil.rmtree(site.folder if removed == "itself" else site.folder / "chunks")
    save_all(engine, PROMPTS[1:2])
    until(lambda: (site.folder / "chunks").is_dir() and not server.stats().disk.chunks)
    save_all(engine, PROMPTS[2:3])
    server.close()
    site.serve(disk=16)
    assert hits(site, PROMPTS[:3]) == [0, 0, 4]


@contextlib.contextmanager
def away(folder):
    """Make a drive's path a link that leads nowhere, until the drive is back in one step."""
    aside = folder.rename(folder.with_name("aside"))
    folder.symlink_to("device")
    yield
    aside.rename(folder.with_name("device"))


def test_a_drive_that_comes_back_is_used_with_all_its_entries(site, folders, monkeypatch):
    server = serve(site, folders)
    save_all(site.engine(), PROMPTS[:2])
    server.close()
    with away(folders[0]):
        monkeypatch.setattr(drives, "REST_S", 0.05)
        server = serve(site, folders)
        assert hits(site, PROMPTS[:2]) == [0, 4]
    until(lambda: server.stats().disk.chunks == 8)
    assert hits(site, PROMPTS[:2]) == [4, 4]


@pytest.mark.parametrize("damaged", [None, "CLEARS", "CLEARS.copy"])
def test_a_clear_holds_for_a_drive_that_was_away(site, folders, damaged):
    server = serve(site, folders)
    save_all(site.engine(), PROMPTS[:1])
    save_all(site.engine(model="other"), PROMPTS[:2])
    server.close()
    with away(folders[0]):
        server = serve(site, folders)
        with pytest.raises(PDError, match="could not be deleted"):
            site.engine().index.clear().result(WAIT_S)
        server.close()
    if damaged:
        (folders[1] / damaged).write_bytes(b"")
    serve(site, folders)
    assert hits(site, PROMPTS[:1]) == [0]
    assert counts(folders) == [4, 4]
    assert site.engine(model="other").restore(PROMPTS[1]) == 4 * CHUNK


def test_a_restart_undoes_no_clear_that_could_not_delete(site, monkeypatch):
    server = site.serve(disk=16)
    engine = site.engine()
    save_all(engine, PROMPTS[:1])
    with monkeypatch.context() as patch:
        patch.setattr(Disk, "delete", lambda disk, name: False)
        assert engine.index.clear().exception(WAIT_S)
        save_all(engine, PROMPTS[1:2])
        server.close()
    site.serve(disk=16)
    assert hits(site, PROMPTS[:2]) == [0, 4]


def test_a_clear_takes_nothing_from_a_drive_that_is_added_later(site, folders):
    for folder, tokens in zip(folders, PROMPTS, strict=False):
        server = serve(site, [folder])
        engine = site.engine()
        engine.index.clear().result(WAIT_S)
        save_all(engine, [tokens])
        server.close()
    serve(site, folders)
    assert hits(site, PROMPTS[:2]) == [4, 4]
