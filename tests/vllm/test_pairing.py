"""Which engines pair and share a cache: those that compute the same KV, whatever their names."""

import dataclasses

import pytest
from transformers import PretrainedConfig
from vllm.lora.request import LoRARequest

from pdtransfer import ConfigError
from pdtransfer.integrations.vllm.identity.facts import fingerprint
from tests.kit import prompt
from tests.vllm import versions
from tests.vllm.files import adapter, edit
from tests.vllm.rig import (
    NAMES,
    TAIL,
    TOKENS,
    alike,
    computed,
    decode,
    full,
    hold,
    run,
    settle,
    transfer,
    vllm_config,
)


def facts(model, **arguments):
    return fingerprint(vllm_config(model, **arguments), "w", {})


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
        ({"hf_overrides": {"linear_rope": False}}, "config.linear_rope"),
        ({"hf_overrides": {"rope_layers": None}}, "config.rope_layers"),
        ({"hf_overrides": {"tie_word_embeddings": False}}, "config.tie_word_embeddings"),
        ({"hf_overrides": {"output_gate_type": "sigmoid"}}, "config.output_gate_type"),
        ({"hf_overrides": {"token_dropout": True}}, "config.token_dropout"),
        ({"hf_overrides": {"_scale": 2}}, "config._scale"),
        ({"hf_overrides": {"ngram_size": 3}}, "config.eos_token_id"),
        ({"additional_config": {"of_a_plugin": 1}}, "additional_config.of_a_plugin"),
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
        {"hf_overrides": {"sliding_window": 96, "eos_token_id": 9, "attention_dropout": 0.5}},
        {"gdn_prefill_backend": "triton", "max_logprobs": 3, "enable_chunked_prefill": False},
    ],
)
def test_other_settings_are_not(tiny_model, arguments):
    assert facts(tiny_model, **arguments) == facts(tiny_model)


def test_the_longest_sequence_counts_where_it_sets_the_rope(tiny_model):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    short, long = (facts(tiny_model, hf_overrides=rope, max_model_len=n) for n in (256, 512))
    assert short != long


def test_by_default_only_the_model_is_in_the_fingerprint(tiny_model):
    """So each setting that this vLLM derives by itself is known, and renames nothing."""
    named = {name for name in facts(tiny_model, enable_lora=True) if not name.startswith("config.")}
    assert named - {"model_impl"} == {"weights", "dtype"}


@pytest.mark.parametrize("section", ["model_config", "cache_config", "attention_config", None])
def test_a_setting_of_a_later_vllm_counts_unless_it_is_at_its_default(tiny_model, section):
    vllm = vllm_config(tiny_model)
    before = fingerprint(vllm, "w", {})
    config = getattr(vllm, section) if section else vllm
    added = [("next_years", int, dataclasses.field(default=1, kw_only=True))]
    config.__class__ = dataclasses.make_dataclass("Later", added, bases=(type(config),))
    assert fingerprint(vllm, "w", {}) == before
    config.next_years = 0
    assert fingerprint(vllm, "w", {}) == before | {"next_years": "0"}


def test_a_key_of_a_later_transformers_renames_nothing(tiny_model, monkeypatch):
    before = facts(tiny_model)
    monkeypatch.setattr(PretrainedConfig, "next_years", False, raising=False)
    assert facts(tiny_model, hf_overrides={"next_years": False}) == before


def test_text_is_not_taken_for_the_value_that_it_spells(tiny_model):
    prints = [facts(tiny_model, hf_overrides={"gated": x}) for x in (False, "false", 0, "0")]
    assert len({each["config.gated"] for each in prints}) == 4


def test_a_variable_that_changes_the_kv_is_a_fact(tiny_model, monkeypatch):
    vllm = vllm_config(tiny_model)
    before = fingerprint(vllm, "w", {})
    monkeypatch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
    assert fingerprint(vllm, "w", {}) != before


@pytest.mark.skipif(versions.VERSION < (0, 36), reason="it is new in 0.36")
def test_the_windows_own_dtype_is_a_fact(tiny_model):
    vllm = vllm_config(tiny_model)
    vllm.cache_config.sliding_window_cache_dtype = "fp8"
    assert fingerprint(vllm, "w", {})["sliding_window_cache_dtype"] == "fp8"


def test_a_checkpoints_own_code_is_a_fact(copy, monkeypatch):
    vllm = vllm_config(copy, hf_overrides={"auto_map": {"AutoModel": "modeling.Model"}})
    vllm.model_config.trust_remote_code = True
    monkeypatch.setattr(type(vllm.model_config), "using_transformers_backend", lambda _: True)
    prints = []
    for code in ("scale = 1", "scale = 2"):
        (copy / "modeling.py").write_text(code)
        prints.append(fingerprint(vllm, "w", {}))
    assert prints[0] != prints[1]


def loading(load_format, version=0, **parallel):
    """Return the options of an engine whose loader brings these weights, whatever its files."""

    def configure(vllm):
        vllm.load_config.load_format = load_format
        vars(vllm.parallel_config).update(parallel)

    return {"configure": configure, "version": version}


@pytest.mark.parametrize("loader", ["model_share", "ipc_cache", "tensorizer", "of_a_plugin"])
def test_weights_that_come_from_no_files_are_known_by_their_checksum(engine, site, loader, caplog):
    one, same, other = (engine(settings=site.settings(), **loading(loader, x)) for x in (1, 1, 2))
    assert transfer(one, same, TOKENS) == 1
    assert transfer(one, other, prompt(1, 200)) == 200
    assert "weights is checksum" in caplog.text
    assert [computed(same, prompt(1, 200)), computed(other)] == [TAIL, 200]
    assert computed(engine(settings=site.settings())) == 200


def test_new_weights_under_a_name_that_cannot_be_read_get_no_old_kv(engine, site, copy):
    (copy / "model.safetensors").unlink()
    runs = [computed(engine(model=copy, settings=site.settings(), version=x)) for x in (1, 2, 1)]
    assert runs == [200, 200, TAIL]


@pytest.mark.parametrize(
    "parallel", [{"enable_eplb": True}, {"is_moe_model": True, "data_parallel_size": 2}]
)
def test_weights_that_nothing_identifies_are_refused_at_the_start(engine, parallel):
    with pytest.raises(ConfigError, match=r"model_share.*experts.*Set pd_model_id"):
        engine(**loading("model_share", **parallel))


def test_an_operator_vouches_for_weights_across_any_split(engine, copy):
    (copy / "model.safetensors").unlink()
    halves = {"specs": alike(full(heads=1)), "tp": 2}
    assert transfer(engine(model=copy), engine(model=copy, **halves), TOKENS) == 200
    prefiller = engine(model=copy, settings={"pd_model_id": "v1"})
    assert transfer(prefiller, engine(settings={"pd_model_id": "v1"}, **halves), TOKENS) == 1
    assert transfer(prefiller, engine(model=copy, settings={"pd_model_id": "v2"}), TOKENS) == 200


def test_dummy_weights_pair_and_hit_in_ram_but_reach_no_disk(engine, site):
    one, other = (engine(settings=site.settings(), load_format="dummy") for _ in range(2))
    assert transfer(one, engine(), prompt(1, 20)) == 20
    assert [transfer(one, other, TOKENS), computed(other)] == [1, TAIL]
    site.holds(0)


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


def test_an_adapter_that_cannot_be_read_shares_nothing(engine, site):
    prefiller, decoder = (engine(settings=site.settings()) for _ in range(2))
    elsewhere = {"lora_request": LoRARequest("policy", 1, "/on/another/host")}
    assert transfer(prefiller, decoder, TOKENS, **elsewhere) == 200
    assert computed(prefiller, **elsewhere) == 200
    site.holds(0)


def test_an_adapter_that_came_as_tensors_is_not_known_by_its_path(engine, site, tmp_path):
    class TensorLoRARequest(LoRARequest):
        pass

    from_files, from_tensors = (engine(settings=site.settings()) for _ in range(2))
    fields = adapter(tmp_path, 1.0)
    from_tensors.rpc("add_lora", TensorLoRARequest("policy", 1, str(tmp_path)))
    assert computed(from_files, **fields) == 200
    assert transfer(from_files, from_tensors, TOKENS, **fields) == 200


def test_an_adapter_that_is_overwritten_before_it_is_loaded_is_not_saved(engine, site, tmp_path):
    one = engine(settings=site.settings(), max_num_batched_tokens=16)
    request = one.add(TOKENS, **adapter(tmp_path, 1.0))
    one.rpc("add_lora", adapter(tmp_path, 2.0)["lora_request"])
    run(request, one)
    settle(one)
    site.holds(0)
