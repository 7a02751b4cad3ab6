import subprocess
import sys

import pytest
from vllm.config import KVTransferConfig

from pdtransfer import ConfigError
from pdtransfer.engine.roles import gpu_bytes
from pdtransfer.integrations.vllm import register
from pdtransfer.integrations.vllm.connector import PDTransferConnector
from pdtransfer.integrations.vllm.hooks import CONNECTOR, our_settings
from pdtransfer.integrations.vllm.identity.naming import model_name
from pdtransfer.integrations.vllm.settings import load_config, read_config
from tests.kit import prompt
from tests.vllm.flows import waiting_for
from tests.vllm.rig import decode, hold, run, transfer, vllm_config


def test_the_plugin_is_light():
    code = "import sys, pdtransfer.integrations.vllm; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("value", "expected"), [("", 0), ("0", 0), ("off", 0), ("1", 1), ("True", 1), ("yes", 1)]
)
def test_the_plugin_registers_with_lmcache_when_asked(monkeypatch, value, expected):
    calls = []
    monkeypatch.setenv("PDTRANSFER_LMCACHE", value)
    module = type("Module", (), {"register": lambda: calls.append(1)})
    monkeypatch.setitem(sys.modules, "pdtransfer.integrations.lmcache", module)
    register()
    assert len(calls) == expected


def test_a_misspelt_lmcache_switch_is_not_taken_for_off(monkeypatch):
    monkeypatch.setenv("PDTRANSFER_LMCACHE", "ture")
    with pytest.raises(ConfigError, match="PDTRANSFER_LMCACHE"):
        register()


def test_the_flag_overrides_the_file(tiny_model, tmp_path, monkeypatch):
    (path := tmp_path / "pd.yaml").write_text("pd_role: sender\nchunk_size: 512\npd_lease_sec: 7")
    monkeypatch.setenv("PDTRANSFER_CONFIG_FILE", str(path))
    config = load_config(vllm_config(tiny_model))
    assert (config.pd_role, config.chunk_size, config.pd_lease_sec) == ("sender", 32, 7)
    with pytest.raises(ConfigError, match="kv_consumer"):
        load_config(vllm_config(tiny_model, "kv_consumer"))


def test_data_parallel_ranks_get_ports_of_their_own(tiny_model):
    vllm = vllm_config(tiny_model, settings={"pd_peer_init_port": [7300, 7301]})
    vllm.parallel_config.data_parallel_index, vllm.parallel_config.world_size = 2, 2
    config = load_config(vllm)
    assert (config.pd_peer_init_port, config.pd_peer_alloc_port) == ((7304, 7305), ())


def test_layer_wise_work_costs_no_engine_its_cuda_graphs():
    settings = {"use_layerwise": True, "local_cpu": True}
    assert not PDTransferConnector.requires_piecewise_for_cudagraph(settings)


def test_a_model_has_one_name_online_and_offline(tiny_model):
    vllm = vllm_config(tiny_model)
    vllm.model_config.model = "/hub/models--org--name/snapshots/0123abcd"
    assert model_name(vllm, []) == "org/name"
    vllm.model_config.hf_overrides = {"rope_theta": 5}
    assert model_name(vllm, []).startswith("org/name overrides=")


@pytest.mark.parametrize(
    ("role", "settings", "mebibytes"),
    [
        ("kv_consumer", {}, 1024),
        ("kv_both", {"pd_buffer_size": "2GiB"}, 4096),
        ("kv_producer", {"pd_cache_address": "cache:7600"}, 1536),
        ("kv_both", {"pd_buffer_device": "cpu"}, 0),
    ],
)
def test_the_pools_are_counted_inside_a_multi_connector_too(role, settings, mebibytes):
    ours = {"kv_connector": CONNECTOR, "kv_role": role, "kv_connector_extra_config": settings}
    theirs = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    both = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    both["kv_connector_extra_config"] = {"connectors": [theirs, ours]}
    for transfer_config in (ours, both):
        (found,) = our_settings(KVTransferConfig(**transfer_config))
        assert gpu_bytes(read_config(found)) == mebibytes << 20
    assert not our_settings(KVTransferConfig(**theirs))


def test_an_engine_plays_only_its_own_side(engine):
    prefiller, decoder = engine(role="kv_producer"), engine(role="kv_consumer")
    tokens = prompt(0, 100)
    assert transfer(prefiller, decoder, tokens) == 1
    assert hold(decoder, tokens) is None
    assert decode(decoder, prefiller, tokens, waiting_for("r")) == len(tokens)
    request = prefiller.add([1], {"pd_describe": True})
    run(request, prefiller)
    said = prefiller.replies[request.request_id]["pd_engine"]
    assert said["role"] == "sender" and "receiver_host" not in said
    assert decoder.spec("r")["role"] == "receiver"


def test_an_engine_that_ray_starts_gets_our_variables_but_not_this_hosts_address(monkeypatch):
    from vllm.ray.ray_env import get_env_vars_to_copy

    from pdtransfer.integrations.vllm import register

    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VARS_TO_COPY", "THEIRS")
    monkeypatch.setenv("PDTRANSFER_PD_SECRET_FILE", "/secret")
    monkeypatch.setenv("PDTRANSFER_PD_PEER_HOST", "10.0.0.1")
    register()
    copied = get_env_vars_to_copy()
    assert {"THEIRS", "PDTRANSFER_PD_SECRET_FILE"} <= copied
    assert "PDTRANSFER_PD_PEER_HOST" not in copied
