import os
from importlib import util

import pytest

from tests.lmcache.workers import Cluster

# The workers inherit these. LMCache's keys come from Python's own hash.
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "LMCACHE_TRACK_USAGE": "false",
    "DO_NOT_TRACK": "1",
    "UCX_NET_DEVICES": "lo",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture
def cluster(tmp_path):
    if util.find_spec("lmcache") is None:
        pytest.fail("these tests need LMCache: run tests/lmcache/run.sh")
    os.environ.update(_ENVIRONMENT)
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
