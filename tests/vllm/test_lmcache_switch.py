"""PDTRANSFER_LMCACHE, through vLLM's own plugin loader and the real LMCache that run.sh keeps."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.vllm.servers import START_S

PROGRAM = """
import sys
from vllm.plugins import load_general_plugins

load_general_plugins()
imported = "lmcache" in sys.modules
from lmcache.inprocess.v1.storage_backend import pd_backend, pd_backend_async

backends = pd_backend.PDBackend, pd_backend_async.PDBackendAsync
print(imported, *(backend.__module__.partition(".")[0] for backend in backends))
"""


@pytest.mark.timeout(START_S)
@pytest.mark.parametrize(
    ("switch", "expected"),
    [({"PDTRANSFER_LMCACHE": "1"}, "True pdtransfer pdtransfer"), ({}, "False lmcache lmcache")],
    ids=["on", "unset"],
)
def test_only_the_switch_replaces_lmcaches_backends(switch, expected, monkeypatch):
    monkeypatch.delenv("PDTRANSFER_LMCACHE", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(Path(sys.prefix, "lmcache")), prepend=os.pathsep)
    command = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(command, env=os.environ | switch, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert expected in result.stdout.splitlines()


@pytest.mark.timeout(START_S)
@pytest.mark.long
def test_lmcaches_connector_shares_only_what_is_identified(smol_model, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sys.prefix, "lmcache")), prepend=os.pathsep)
    monkeypatch.setenv("PDTRANSFER_LMCACHE", "1")
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    command = [sys.executable, "-m", "tests.vllm.under_lmcache", str(smol_model)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "all were kept apart" in result.stdout, result.stderr[-4000:]
