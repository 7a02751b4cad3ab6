import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pdtransfer.cli import app

EXAMPLES = Path(__file__).parents[2] / "examples"


def check(*args):
    return CliRunner().invoke(app, ["check", *map(str, args)])


def test_the_examples_are_a_pair():
    result = check(EXAMPLES / "prefiller.yaml", EXAMPLES / "decoder.yaml")
    assert result.exit_code == 0
    for said in ("work as a pair", "Kernels here", "UCX"):
        assert said in result.stdout


def test_json_has_current_names_and_no_secret(write):
    path = write("nixl_role: receiver\nnixl_peer_init_port: 7300\npd_secret: hunter2")
    output = check(path, "--json").stdout
    settings = json.loads(output)
    assert (settings["pd_role"], settings["pd_peer_init_port"]) == ("receiver", [7300])
    assert "hunter2" not in output


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ("pd_role: sender", "pd_role"),
        ("pd_role: receiver\nchunk_size: 64", "chunk_size"),
        ("pd_role: receiver\npd_secret: hunter2", "pd_secret"),
        ("pd_role: receiver\nnixl_backends: [LIBFABRIC]", "nixl_backends"),
        ("pd_role: receiver\npd_model_id: v2", "pd_model_id"),
        ("pd_rol: receiver", "did you mean pd_role"),
        ("", "enables nothing"),
    ],
)
def test_a_bad_pair_fails_with_the_file_and_the_key(write, content, key):
    result = check(EXAMPLES / "prefiller.yaml", write(content))
    assert result.exit_code == 1
    assert "config.yaml" in result.output and key in result.output
    assert "hunter2" not in result.output


@pytest.mark.parametrize("content", ["pd_role: receiver", "pd_role: sender", "local_cpu: true"])
def test_a_file_that_would_be_refused_at_the_start_fails_with_both_ways_out(write, content):
    content += "\npd_peer_host: 0.0.0.0\n"
    result = check(write(content))
    assert result.exit_code == 1
    for said in ("config.yaml: pd_peer_host", "pd_secret_file", "pd_trusted_network"):
        assert said in result.output
    shown = check(write(content), "--json")
    assert json.loads(shown.stdout)["pd_peer_host"] == "0.0.0.0"
    assert shown.exit_code == 0 and "pd_trusted_network" in shown.stderr
    for way_out in ("pd_secret: hunter2", "extra_config: {pd_trusted_network: true}"):
        assert check(write(content + way_out), "--json").stderr == ""


def test_a_pair_fails_if_its_sender_would_not_dial_its_receiver(write):
    decoder = write("pd_role: receiver\npd_peer_host: 192.0.2.7\npd_trusted_network: true")
    result = check(EXAMPLES / "prefiller.yaml", decoder)
    assert result.exit_code == 1 and "prefiller.yaml: the receiver is at 192.0.2.7" in result.output
    prefiller = write("pd_role: sender\npd_trusted_network: true", "prefiller.yaml")
    assert check(prefiller, decoder).exit_code == 0
