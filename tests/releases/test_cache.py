"""Each release's cache client with today's server, and its server and store with today's client."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.cache.conftest import site  # noqa: F401
from tests.kit import CHUNK, WAIT_S, Compressible, prompt
from tests.releases.build import RELEASES, ROOT, built

pytestmark = [pytest.mark.timeout(900), pytest.mark.parametrize("release", RELEASES)]

SECRET = {"pd_secret": "shared by the fleet"}
LENGTH = 5 * CHUNK


@contextlib.contextmanager
def running(release, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    options = {"cwd": built(release), "env": environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.parametrize("where", ["same host", "another host"])
def test_its_client_shares_todays_server_with_todays_client(site, release, where):  # noqa: F811
    """Its hit ends where the entries are compressed."""
    site.serve(64, **SECRET)
    today = site.engine(Compressible(), **SECRET)
    today.save(prompt("new", LENGTH - CHUNK))
    assert site.engine(Compressible(), pd_compression="on", **SECRET).save(prompt("new", LENGTH))
    with running(release, "tests.releases.cache_client", site.address, where, "old", "new") as old:
        assert f"loaded {LENGTH - CHUNK} True\n" in old.stdout
    assert today.restore(prompt("old", LENGTH)) == LENGTH


def test_its_server_serves_todays_client_and_its_store_opens(site, release):  # noqa: F811
    tokens, sizes = prompt(1, LENGTH), ["--ram", "1MiB", "--disk-size", "4MiB"]
    flags = ["--address", site.address, "--disk", site.folder, *sizes]
    with running(release, "pdtransfer", "cache", "serve", *flags) as server:
        assert "Serving" in server.stdout.readline()
        today = site.engine(Compressible(), pd_compression="on")
        assert today.save(tokens) == 5 and today.restore(tokens) == LENGTH
        today.settled()
    assert server.wait(WAIT_S) == 0
    site.serve(64, disk=64)
    assert site.engine(Compressible()).restore(tokens) == LENGTH


def test_after_a_rollback_its_server_opens_todays_store(site, release):  # noqa: F811
    """A compressed entry is a miss there."""
    server, today, tokens = site.serve(64, disk=64), site.engine(Compressible()), prompt(1, LENGTH)
    today.save(tokens[:-CHUNK])
    assert site.engine(Compressible(), pd_compression="on").save(tokens)
    today.settled()
    server.close()
    flags = ["--address", site.address, "--disk", site.folder, "--disk-size", "4MiB"]
    with running(release, "pdtransfer", "cache", "serve", "--ram", "1MiB", *flags) as server:
        assert "Serving" in server.stdout.readline()
        assert site.engine(Compressible()).restore(tokens) == LENGTH - CHUNK
