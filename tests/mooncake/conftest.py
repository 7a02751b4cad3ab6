import contextlib
import itertools

import pytest

from tests.cache.conftest import Site
from tests.mooncake.store import running


@pytest.fixture(autouse=True)
def users_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def store():
    with running() as store:
        yield store


@pytest.fixture
def host(store, tmp_path, monkeypatch):
    """Makes a Site whose server is up, with the store behind it."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    numbers = itertools.count()

    def make(options="", folder=None, **settings):
        site = Site(stack, folder or tmp_path / str(next(numbers)))
        site.start = lambda: site.serve(pd_cache_remote=store.address + options, **settings)
        site.server = site.start()
        return site

    with contextlib.ExitStack() as stack:
        yield make
