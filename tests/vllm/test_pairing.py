"""Which engines pair and share a cache: those that compute the same KV, whatever their names."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

from pdtransfer.integrations.vllm.identity import weights
from pdtransfer.integrations.vllm.identity.facts import fingerprint
from tests.kit import prompt
from tests.vllm.rig import (
    NAMES,
    TAIL,
    TOKENS,
    alike,
    computed,
    decode,
    full,
    hold,
    transfer,
    vllm_config,
)
from tests.vllm.servers import SMOL


def facts(model, model_id=None, **arguments):
    return fingerprint(vllm_config(model, **arguments), model_id, {})


def edit(folder, name="model.layers.2.input_layernorm.weight"):
    """Change one number of a checkpoint."""
    tensors = load_file(folder / "model.safetensors")
    tensors[name].view(-1)[5] += 1
    save_file(tensors, folder / "model.safetensors")
    return folder


def adapter(folder, content, number=1, **config):
    (folder / "adapter_backups").mkdir(parents=True, exist_ok=True)
    save_file({"lora_A": torch.full((8,), content)}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8} | config))
    return {"lora_request": LoRARequest("policy", number, str(folder))}


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


def test_one_model_in_two_folders_pairs_and_shares_a_cache(engine, copy, site):
    one, other = engine(), engine(model=copy)
    assert transfer(one, other, TOKENS) == transfer(other, one, prompt(1, 200)) == 1
    assert computed(engine(settings=site.settings())) == 200
    assert computed(engine(model=copy, settings=site.settings())) == TAIL


def test_other_weights_under_one_path_are_refused_by_name(engine, copy, site, caplog):
    prefiller = engine(model=copy, settings=site.settings())
    decoder = engine(model=edit(copy), settings=site.settings())
    assert transfer(prefiller, decoder, TOKENS) == 200
    assert "the engines compute different KV: weights is" in caplog.text


def test_a_hub_name_a_commit_and_a_snapshot_have_one_fingerprint(smol_model):
    expected = facts(smol_model)
    assert len(expected["weights"]) == 32
    for revision in (None, smol_model.name):
        vllm = vllm_config(smol_model)
        vllm.model_config.model, vllm.model_config.revision = SMOL, revision
        assert fingerprint(vllm, None, {}) == expected


@pytest.mark.parametrize("budget", [1 << 30, 1 << 20], ids=["read whole", "sampled"])
def test_the_digest_follows_the_tensors_and_not_their_files(tiny_model, copy, monkeypatch, budget):
    monkeypatch.setattr(weights, "_BUDGET_BYTES", budget)
    original = facts(tiny_model)
    assert facts(edit(copy)) != original
    tensors = load_file(tiny_model / "model.safetensors")
    files = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        own = {name: tensors[name] for name in files if files[name] == file}
        save_file(own, copy / file, metadata={"saved": "again"})
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (copy / "training_args.bin").write_bytes(b"not loaded")
    assert facts(copy) == original


def _override(config):
    config.query_pre_attn_scalar = 7
    return config


@pytest.mark.parametrize(
    ("arguments", "fact"),
    [
        ({"hf_overrides": {"sliding_window": 64}}, "config.sliding_window"),
        ({"hf_overrides": {"is_new": True}}, "config.is_new"),
        ({"hf_overrides": _override}, "config.query_pre_attn_scalar"),
        ({"dtype": "float32"}, "dtype"),
        ({"load_format": "dummy"}, "weights"),
        ({"disable_sliding_window": True, "max_model_len": 96}, "disable_sliding_window"),
        ({"kv_cache_dtype_skip_layers": ["0"]}, "kv_cache_dtype_skip_layers"),
        ({"attention_config": {"use_non_causal": True}}, "use_non_causal"),
        ({"enable_lora": True, "lora_target_modules": ["o_proj"]}, "lora.target_modules"),
    ],
)
def test_a_setting_that_changes_the_kv_is_a_fact(tiny_model, arguments, fact):
    assert facts(tiny_model, **arguments).get(fact) != facts(tiny_model).get(fact)


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_model_len": 256, "max_num_seqs": 2, "seed": 3, "served_model_name": "other"},
        {"enable_prefix_caching": True, "enable_lora": True},
        {"hf_overrides": {"sliding_window": 96, "eos_token_id": 9}},
    ],
)
def test_other_settings_are_not(tiny_model, arguments):
    assert facts(tiny_model, **arguments) == facts(tiny_model)


def test_the_longest_sequence_counts_where_it_sets_the_rope(tiny_model):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    short, long = (facts(tiny_model, hf_overrides=rope, max_model_len=n) for n in (256, 512))
    assert short != long


def test_an_operator_vouches_for_weights_that_cannot_be_read(engine, copy, tmp_path, caplog):
    (copy / "model.safetensors").unlink()
    elsewhere = shutil.copytree(copy, tmp_path / "elsewhere")
    assert transfer(engine(model=copy), engine(model=copy), TOKENS) == 1
    assert transfer(engine(model=copy), engine(model=elsewhere), TOKENS) == 200
    assert "Set pd_model_id" in caplog.text
    prefiller = engine(model=copy, settings={"pd_model_id": "v1"})
    assert transfer(prefiller, engine(settings={"pd_model_id": "v1"}), TOKENS) == 1
    assert transfer(prefiller, engine(model=copy, settings={"pd_model_id": "v2"}), TOKENS) == 200


def test_another_draft_model_is_refused(engine, tiny_model, copy, caplog):
    specs = alike(full()) | {NAMES[0].replace("0", "4"): full()}
    assert transfer(engine(specs, draft=tiny_model), engine(specs, draft=edit(copy)), TOKENS) == 200
    assert "draft.weights is" in caplog.text


def test_an_adapter_is_known_by_its_content(engine, tmp_path):
    prefiller, decoder = engine(), engine()
    here = adapter(tmp_path / "a", 1.0, target_modules=["q", "v"], base_model_name_or_path="x")
    for there, expected in [
        (adapter(tmp_path / "b", 1.0, target_modules=["v", "q"]), 1),
        (adapter(tmp_path / "c", 2.0, target_modules=["q", "v"]), 200),
        (adapter(tmp_path / "d", 1.0, target_modules=["q", "v"], lora_alpha=2), 200),
    ]:
        params = hold(prefiller, TOKENS, **here)
        assert decode(prefiller, decoder, TOKENS, params, **there) == expected


@pytest.mark.parametrize("number", [1, 2], ids=["in place", "under a new id"])
def test_an_overwritten_adapter_misses_in_every_cache(engine, site, tmp_path, number):
    one = engine(settings=site.settings(), enable_prefix_caching=True)
    old = adapter(tmp_path, 1.0)
    one.rpc("add_lora", old["lora_request"])
    assert [computed(one, **old), computed(one, **old)] == [200, TAIL]
    new = adapter(tmp_path, 2.0, number)
    one.rpc("add_lora", new["lora_request"])
    assert computed(one, **new) == 200
    computed(one, **new)  # that one is not saved if it began before the scheduler had heard
    assert computed(one, **new) == TAIL


def test_what_counts_is_the_adapter_in_memory_and_not_its_files(engine, site, tmp_path):
    behind, current = (engine(settings=site.settings()) for _ in range(2))
    behind.rpc("add_lora", adapter(tmp_path, 1.0)["lora_request"])
    new = adapter(tmp_path, 2.0)
    current.rpc("add_lora", new["lora_request"])
    assert transfer(behind, current, TOKENS, **new) == 200
    assert computed(behind, **new) == 200
