"""Which settings a remote tier starts with, and what its MAC covers."""

import pytest
from typer.testing import CliRunner

from pdtransfer import ConfigError, PDConfig
from pdtransfer.cache.format.entry import Label
from pdtransfer.cache.format.seal import Seal
from pdtransfer.cache.server import server
from pdtransfer.cli import app
from pdtransfer.config.store_address import StoreAddress

ELSEWHERE = "store.invalid:50051"


class Started(Exception):
    pass


@pytest.fixture
def serve(site, monkeypatch):
    """Run `cache serve` with a store on another host, up to the moment before it is dialled."""

    def start(seal, **others):
        raise Started(seal.root)

    monkeypatch.setattr(server, "StoreProcess", start)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    command = ["cache", "serve", "--ram", "1MiB", "--address", site.address, "--remote", ELSEWHERE]
    return lambda *flags, **env: CliRunner().invoke(app, [*command, *flags], env=env).exception


def test_a_remote_tier_with_no_secret_is_refused_with_both_ways_out(serve):
    refusal = serve()
    assert isinstance(refusal, ConfigError)
    assert "pd_secret_file" in str(refusal) and "pd_trusted_network: true" in str(refusal)


def test_either_way_out_may_come_from_the_file_or_the_environment(serve, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("the fleet's")
    settings = tmp_path / "cache.yaml"
    for key, value, seal in [
        ("pd_secret_file", str(secret), Seal("the fleet's")),
        ("pd_trusted_network", "true", Seal(None)),
    ]:
        settings.write_text(f"{key}: {value}\n")
        assert serve("--config", str(settings)).args == (seal.root,)
        assert serve(**{f"PDTRANSFER_{key.upper()}": value}).args == (seal.root,)


def test_a_store_on_loopback_gets_a_secret_that_only_this_user_can_read(tmp_path, monkeypatch):
    def root(state):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / state))
        return Seal.of(PDConfig(), StoreAddress.parse("127.0.0.1")).root

    assert len({root("ours"), root("ours"), root("theirs"), Seal(None).root}) == 3
    assert [x.stat().st_mode & 0o077 for x in (tmp_path / "ours").rglob("*")] == [0, 0]
    (tmp_path / "a file").write_text("")
    with pytest.raises(ConfigError, match=r"pd_secret_file.*pd_trusted_network"):
        root("a file")


def test_a_mac_covers_all_that_decides_a_chunks_bytes():
    label = Label(name=bytes(32), epoch=(1, 2), description=b"", checksums=b"checksum")
    changes = {"name": b"n" * 32}, {"epoch": (2, 1)}, {"checksums": b"another!"}, {"version": 2}
    payload = memoryview(b"payload")
    seal = Seal("s")
    macs = [seal.entry_mac("key", label._replace(**change), payload) for change in ({}, *changes)]
    macs.append(seal.entry_mac("other key", label, payload))
    macs.append(seal.entry_mac("key", label, memoryview(b"payloae")))
    macs.append(Seal("t").entry_mac("key", label, payload))
    assert len(set(macs)) == len(macs)
