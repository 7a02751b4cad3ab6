"""The manifests' flags and variables are ones that we accept."""

import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from pdtransfer.cli import app
from pdtransfer.config import PDConfig
from pdtransfer.proxy import server
from pdtransfer.proxy.address import Address

FOLDER = Path(__file__).parents[2] / "examples" / "kubernetes"


def load(name, tmp_path):
    (tmp_path / "secret").write_text("hunter2\n")
    text = (FOLDER / f"{name}.yaml").read_text().replace("/etc/pdtransfer", str(tmp_path))
    service, deployment = yaml.safe_load_all(text)
    return service, deployment["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(("name", "role"), [("prefiller", "sender"), ("decoder", "receiver")])
def test_engines(name, role, tmp_path, monkeypatch, caplog):
    for variable in load(name, tmp_path)[1]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "10.0.0.1"))
    config = PDConfig.load()
    assert (config.pd_role, config.pd_peer_host, config.pd_secret) == (role, "10.0.0.1", "hunter2")
    assert not caplog.text


def test_a_decoder_recomputes_what_fails_to_arrive(tmp_path):
    args = load("decoder", tmp_path)[1]["args"]
    transfer = json.loads(args[args.index("--kv-transfer-config") + 1])
    assert transfer["kv_load_failure_policy"] == "recompute"


def test_the_proxy_follows_both_services(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(server, "run", started.append)
    CliRunner().invoke(app, ["proxy", *load("proxy", tmp_path)[1]["args"]], catch_exceptions=False)
    (options,) = started
    assert options.secret == "hunter2"
    for name, (url,) in (("prefiller", options.prefillers), ("decoder", options.decoders)):
        address = Address.parse(url)
        assert address.dns and address.host == load(name, tmp_path)[0]["metadata"]["name"]
