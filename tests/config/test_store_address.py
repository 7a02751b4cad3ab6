import sys

import pytest

from pdtransfer import ConfigError, PDConfig
from pdtransfer.cache.server.server import CacheServer
from pdtransfer.config.store_address import StoreAddress


@pytest.mark.parametrize(
    ("text", "master", "lent"),
    [
        ("store", "store:50051", 0),
        (" 10.0.0.9:6000 ", "10.0.0.9:6000", 0),
        ("mooncakestore://store:6000/", "store:6000", 0),
        ("[::1]:6000?lend=2GiB&replicas=2&protocol=rdma&devices=mlx5_0", "[::1]:6000", 2 << 30),
    ],
)
def test_the_forms_of_an_address(text, master, lent):
    address = StoreAddress.parse(PDConfig(pd_cache_remote=text).pd_cache_remote)
    assert (address.master, address.lend_bytes) == (master, lent)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("redis://store:6379", "write host:port"),
        ("store:port", "write host:port"),
        (":6000", "write host:port"),
        ("store?lent=1GiB", "'lent' is not one of its options"),
        ("store?replicas=0", "replicas: write"),
    ],
)
def test_a_bad_address_is_named(text, named):
    with pytest.raises(ConfigError, match=f"pd_cache_remote.*{named}"):
        PDConfig(pd_cache_remote=text)


def test_without_mooncake_the_server_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "mooncake.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path), *sys.path]))
    with pytest.raises(ConfigError, match=r"pip install 'pdtransfer\[mooncake\]'"):
        CacheServer(PDConfig(pd_cache_remote="127.0.0.1"), 1 << 20)
