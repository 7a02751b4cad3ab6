"""What is made of a host's cards, on a made-up /sys. `make test-rdma` has cards that work."""

import resource

import pytest

from pdtransfer import ConfigError
from pdtransfer.runtime import agent
from pdtransfer.runtime.network import interfaces, rdma, sockets


@pytest.fixture
def host(tmp_path, monkeypatch):
    for name in ("CARDS", "DEVICES", "PROCESS"):
        (tmp_path / name / "fd").mkdir(parents=True)
        monkeypatch.setattr(rdma, name, tmp_path / name)
    for name in ("UCX_TLS", "UCX_NET_DEVICES"):
        monkeypatch.delenv(name, raising=False)


def add_card(name, state="4: ACTIVE", **counters):
    port = rdma.CARDS / name / "ports" / "1"
    for folder in ("counters", "hw_counters"):
        (port / folder).mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")
    for counter, value in counters.items():
        (port / ("counters" if "port" in counter else "hw_counters") / counter).write_text(
            f"{value}\n"
        )


def test_each_make_of_card_has_its_bytes_counted(host):
    add_card("mlx5_0", port_xmit_data=10, sent_pkts=1)
    add_card("efa_0", tx_bytes=7)
    add_card("rxe0", sent_pkts=2)
    add_card("mlx5_1", state="1: DOWN", port_xmit_data=10)
    cards = {name: count for name, count in interfaces.sent_bytes().items() if "RDMA" in name}
    assert cards == {"RDMA over mlx5_0:1": 40, "RDMA over efa_0:1": 7, "RDMA over rxe0:1": 8192}


def test_a_card_that_goes_unused_is_explained(host, monkeypatch):
    assert rdma.why_unused() is None
    add_card("irdma0")
    assert "irdma0:1" in rdma.why_unused() and "Give the container" in rdma.why_unused()
    (rdma.DEVICES / "uverbs0").touch()
    assert "ibverbs-providers" in rdma.why_unused()
    monkeypatch.setenv("UCX_NET_DEVICES", "eth0")
    assert "UCX_NET_DEVICES=eth0" in rdma.why_unused()
    (rdma.PROCESS / "fd" / "9").symlink_to(rdma.DEVICES / "uverbs0")
    assert rdma.why_unused() is None


def test_a_pool_that_cannot_be_pinned_is_refused(host, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (64 << 20, 64 << 20))
    rdma.check_pinning(0)
    with pytest.raises(ConfigError, match="`ulimit -l` is 65536"):
        rdma.check_pinning(32 << 20)
    (rdma.PROCESS / "status").write_text("Name:\tvllm\nCapEff:\t0000000000004000\n")
    rdma.check_pinning(32 << 20)


@pytest.mark.parametrize(
    ("peer_host", "transports", "wants_card"),
    [
        ("0.0.0.0", None, True),
        ("0.0.0.0", "^ib", False),
        ("0.0.0.0", "tcp,sm", False),
        ("127.0.0.1", None, False),
        ("127.0.0.1", "rc,cuda_copy,cuda_ipc,sm", True),
    ],
)
def test_a_card_is_wanted_only_where_it_would_be_used(
    host, monkeypatch, peer_host, transports, wants_card
):
    if transports:
        monkeypatch.setenv("UCX_TLS", transports)
    assert agent._wants_card(peer_host) == wants_card


@pytest.mark.parametrize(
    ("vllm_host_ip", "name", "told"),
    [
        ("10.0.0.2", "10.0.0.3", "10.0.0.2"),
        ("", "10.0.0.3", "10.0.0.3"),
        ("", "127.0.1.1", "10.0.0.4"),
    ],
)
def test_a_wildcard_is_never_told_to_peers_as_loopback(monkeypatch, vllm_host_ip, name, told):
    own = {"lo": ["127.0.0.1"], "eth0": ["fe80::1", "10.0.0.4"]}
    addresses = {x: {sockets.ipaddress.ip_address(each) for each in its} for x, its in own.items()}
    monkeypatch.setattr(interfaces, "addresses", lambda: addresses)
    monkeypatch.setattr(sockets.socket, "gethostname", lambda: name)
    monkeypatch.setenv("VLLM_HOST_IP", vllm_host_ip)
    assert sockets.advertised("0.0.0.0", None) == told
