"""Earlier releases, built from git: today's engines refuse them, and find what they stored."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.kit import until
from tests.vllm import servers
from tests.vllm.files import make_adapter
from tests.vllm.flows import held, streamed
from tests.vllm.servers import CHUNK, Server, assert_same, cache_server, fresh_id, token_ids

pytestmark = [pytest.mark.timeout(1200), pytest.mark.servers, pytest.mark.long]

ROOT = Path(__file__).parents[2]
LENGTH = 4 * CHUNK + 9


def built(commit):
    """Python takes a release in place of today's code when it runs a module in this folder."""
    folder = ROOT / "build" / "releases" / commit
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            source, target = Path(scratch, "source.tar"), Path(scratch, "target")
            git = subprocess.run(["git", "archive", "-o", source, commit], cwd=ROOT, check=False)
            assert not git.returncode, f"no commit {commit} here: run git fetch --unshallow"
            install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"]
            environment = os.environ | {"PDTRANSFER_SKIP_CUDA": "1"}
            subprocess.run([*install, target, source], env=environment, check=True, timeout=600)
            target.rename(folder)
    return folder


def tokens():
    return token_ids(fresh_id(), LENGTH)


@pytest.mark.parametrize("commit", ["0b8625e", "42ef89d"])
def test_a_release_is_refused_and_its_store_is_migrated(tiny_model, tmp_path, commit):
    flags = ["--no-enable-prefix-caching", "--disable-hybrid-kv-cache-manager", "--enable-lora"]
    flags += ["--dtype", "bfloat16", "--lora-modules", f"tuned={make_adapter(tmp_path / 'lora')}"]
    release, store = built(commit), tmp_path / "store"
    asked = [(tokens(), fields) for fields in ({}, {"cache_salt": "a"}, {"model": "tuned"})]
    chunks = len(asked) * (LENGTH // CHUNK)

    def engine(name, **options):
        # This setting gives entries of version 2, which the first release did not have.
        settings = {"pd_compression": "on"} if commit == "42ef89d" else {}
        settings["pd_cache_address"] = cache.address
        return Server(tiny_model, tmp_path / name, *flags, **settings, **options)

    def stored():
        until(lambda: not cache.metric("pdtransfer_cache_unwritten_chunks"))
        return cache.metric("pdtransfer_cache_chunks", tier="disk")

    def check_hits(server):
        for (ids, fields), answer in zip(asked, expected, strict=True):
            assert_same(server.complete(ids, **fields), answer, tolerance=0.05)
        until(server.is_clean)
        assert server.metric("pdtransfer_cache_loaded_tokens_total") == chunks * CHUNK

    with cache_server(store, tmp_path / "cache.log", cwd=release) as cache:
        with engine("old", cwd=release) as old, engine("new") as new:
            cache.ready(), old.ready(), new.ready()
            expected = [old.complete(ids, **fields) for ids, fields in asked]
            until(lambda: stored() == chunks)
            cache.kill()
            for number, (prefiller, decoder) in enumerate([(old, new), (new, old)]):
                first, second = tokens(), tokens()
                assert_same(held(prefiller, decoder, first), decoder.alone(first))
                prefiller.says("upgrade the older one")
                with servers.proxy(prefiller, decoder, tmp_path / f"proxy{number}") as proxy:
                    assert_same(proxy.ready().complete(second), decoder.alone(second))
                assert decoder.loaded() == 0
            ids = tokens()
            assert_same(streamed(new, old, ids), old.alone(ids))
        files = {file: file.read_bytes() for file in (store / "chunks").iterdir()}
        cache.cwd = None  # Today's server starts on the release's files.
        cache.start()
        cache.ready()
        with engine("unset") as unset, engine("set", pd_cache_migrate=True) as migrating:
            unset.ready().says(f"holds {chunks} chunks from a release before 0.3.0")
            assert stored() == chunks
            check_hits(migrating.ready())
            until(lambda: stored() == 2 * chunks)
            check_hits(unset)
            assert unset.log.read_text().count("from a release before") == 1
        assert all(file.read_bytes() == content for file, content in files.items())
