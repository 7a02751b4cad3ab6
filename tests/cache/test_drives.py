"""Several drives, and drives that fail."""

import errno
import os
import shutil
import threading

import pytest
from typer.testing import CliRunner

from pdtransfer import ConfigError, PDConfig, PDError
from pdtransfer.cache import drives
from pdtransfer.cache.disk import Disk
from pdtransfer.cache.server import CacheServer
from pdtransfer.cli import app
from tests.cache.conftest import disk_bytes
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


def save(engine, prompts):
    for tokens in prompts:
        engine.save(tokens)
        engine.settled()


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
    save(site.engine(), PROMPTS[:1])
    server.close()
    folder = site.folder.rename(tmp_path / "a, b")
    serve(site, [PDConfig(local_disk=str(folder)).local_disk])
    assert site.engine().restore(PROMPTS[0]) == 4 * CHUNK


def test_drives_fill_evenly_and_the_oldest_prompt_goes_first(site, folders):
    server, engine = serve(site, folders, chunks=8), site.engine()
    save(engine, PROMPTS[:2])
    assert counts(folders) == [4, 4]
    save(engine, PROMPTS[2:])
    server.close()
    serve(site, folders[::-1], chunks=8)
    assert [site.engine().restore(x) // CHUNK for x in PROMPTS] == [0, 0, 4, 4, 4, 4]


def test_a_drive_that_dies_costs_only_its_own_entries(site, folders, caplog):
    server, engine = serve(site, folders), site.engine()
    save(engine, PROMPTS[:4])
    shutil.rmtree(folders[0])
    assert [engine.restore(x) // CHUNK for x in PROMPTS[:4]] == [0, 4, 0, 4]
    save(engine, PROMPTS[4:])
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
    save(engine := site.engine(), PROMPTS[:1])
    command = ["cache", "clear", "--address", site.address]
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", read_only)
        for _ in range(2):
            done = CliRunner().invoke(app, command)
            assert done.exit_code and f"{site.folder} could not be deleted" in str(done.exception)
        assert engine.restore(PROMPTS[0]) == 0
        site.engine(model="other").index.clear().result(WAIT_S)
    assert (CliRunner().invoke(app, command).exit_code, site.files()) == (0, [])
