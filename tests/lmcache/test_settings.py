"""Settings that are honoured or refused, and engines that do not match."""

import os
import subprocess
import sys

import pytest
import torch

from pdtransfer.errors import ConfigError, IncompatiblePeer
from tests.kit import CHUNK, WAIT_S, prompt
from tests.lmcache.workers import PLUGIN, new_address

TOKENS = prompt(0, 2 * CHUNK)


@pytest.mark.parametrize(
    "settings",
    [
        {"pd_bidirectional": True},
        {"pd_max_prefill_len": 16 * CHUNK + 1},
        {"transfer_channel": "py_socket"},
        {"use_layerwise": True},
        {"pd_lease_secs": 3},
        {"pd_proxy_host": None, "pd_proxy_port": None},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_refused_by_name(cluster, settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        cluster.sender(**settings)


def test_engines_that_differ_are_refused(cluster):
    sender = cluster.sender(pd_max_prefill_len=16 * CHUNK)
    for difference, word in [
        ({"model": "org/other"}, "org/other"),
        ({"dtype": torch.float16}, "torch.float16"),
        ({"heads": 2}, "shape"),
        ({"world": 2}, "world size 2"),
    ]:
        receiver = cluster.receiver(engine=difference)
        error, _ = sender.put("r", TOKENS, receiver.address)
        assert isinstance(error, IncompatiblePeer) and word in str(error)
        assert cluster.notified() == "r"


def test_keys_that_lmcache_does_not_know_are_honoured(cluster):
    secret, address = "0123456789abcdef" * 2, new_address()
    cluster.receiver(address=address, pd_secret=secret)
    stranger = cluster.sender(pd_allocation_timeout_sec=0.5)
    assert stranger.put("r", TOKENS, address)[0].code == "peer_lost"
    friend = cluster.sender(extra_config={"pd_secret": secret})
    assert friend.put("r", TOKENS, address) == (None, [0, 1])


def test_an_lmcache_that_we_do_not_know(tmp_path):
    (tmp_path / "lmcache").mkdir()
    (tmp_path / "lmcache" / "__init__.py").touch()
    done = subprocess.run(
        [sys.executable, "-c", "from pdtransfer.integrations.lmcache import register; register()"],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"},
        capture_output=True,
        text=True,
        timeout=WAIT_S,
    )
    assert "ConfigError: this LMCache's interface is not one that we know" in done.stderr


@pytest.mark.parametrize("route", [{}, PLUGIN], ids=["register", "plugin"])
def test_vllm_is_stopped_where_its_requests_would_not_be_identified(cluster, tmp_path, route):
    with pytest.raises(EOFError):  # Its process has ended.
        cluster.receiver(engine={"engine_id": "vllm", "register": not route}, **route)
    assert "Set PDTRANSFER_LMCACHE=1" in (tmp_path / "engine-0.log").read_text()


def test_an_engine_of_ones_own_keeps_no_chunk_once_it_is_read(cluster):
    sender, receiver = cluster.sender(), cluster.receiver()
    for req_id in ("a", "b"):
        cluster.send(sender, req_id, TOKENS, receiver)
    assert [receiver.retrieve(TOKENS) for _ in range(3)] == [len(TOKENS), len(TOKENS), 0]


def test_an_engine_of_ones_own_is_known_by_its_pd_model_id(cluster):
    sender, receiver = cluster.sender(pd_model_id="tuned"), cluster.receiver(pd_model_id="base")
    error, _ = sender.put("r", TOKENS, receiver.address)
    assert isinstance(error, IncompatiblePeer) and "tuned" in str(error)
