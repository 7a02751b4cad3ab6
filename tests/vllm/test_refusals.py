"""Engines whose KV could not be shared rightly are refused at the start, with the cause."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import PoolerConfig
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers

from pdtransfer import ConfigError
from pdtransfer.integrations.vllm import compat, hooks
from tests.vllm import rig, versions
from tests.vllm.rig import TOKENS, alike, transfer

FROM_0_36 = pytest.mark.skipif(versions.VERSION < (0, 36), reason="it is new in 0.36")


def pooling(kind):
    return {"runner": "pooling", "convert": "embed", "pooler_config": PoolerConfig(**kind)}


@pytest.mark.parametrize("caches", [False, True])
@pytest.mark.parametrize("kind", [{"seq_pooling_type": "MEAN"}, {"tok_pooling_type": "STEP"}])
def test_pooling_over_all_tokens(engine, kind, caches):
    with pytest.raises(ConfigError, match="hidden state of every token"):
        engine(enable_prefix_caching=caches, **pooling(kind))


def test_pooling_of_the_last_token_is_served(engine):
    assert engine(**pooling({"seq_pooling_type": "LAST"})).is_idle()


def test_routed_experts(engine):
    def configure(vllm):
        vllm.aux_output_config.enable_return_routed_experts = True

    with pytest.raises(ConfigError, match="--enable-return-routed-experts"):
        engine(configure=configure)


def test_diffusion(engine):
    def configure(vllm):
        vllm.model_config.hf_config.canvas_length = 16
        vars(vllm.model_config).pop("is_diffusion", None)

    with pytest.raises(ConfigError, match="diffusion"):
        engine(configure=configure)


@pytest.mark.parametrize("user_caches", [False, True])
def test_any_model_for_which_vllm_turns_its_prefix_cache_off(engine, monkeypatch, user_caches):
    def turn_off(vllm):
        vllm.cache_config.enable_prefix_caching = False

    rules = SimpleNamespace(verify_and_update_config=turn_off)
    rules.verify_and_update_model_config = lambda model: None
    monkeypatch.setitem(compat.MODELS_CONFIG_MAP, "Gemma2ForCausalLM", rules)
    with pytest.raises(ConfigError, match="turns its own prefix cache off"):
        engine(enable_prefix_caching=user_caches)


def test_a_prompt_that_attends_both_ways(engine):
    def configure(vllm):
        layer = type("PrefillPrefixLMAttention", (), {})()
        vllm.compilation_config.static_forward_context["layer"] = layer

    with pytest.raises(ConfigError, match="does not follow from a prefix alone"):
        engine(configure=configure)


def test_a_rope_that_follows_the_longest_sequence_so_far(engine, monkeypatch):
    def configure(vllm):
        monkeypatch.setattr(type(vllm.model_config), "using_transformers_backend", lambda _: True)

    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    with pytest.raises(ConfigError, match="dynamic RoPE"):
        engine(hf_overrides=rope, max_model_len=1100, configure=configure)
    assert engine(hf_overrides=rope, max_model_len=1024).is_idle()


def test_a_cache_under_a_kernel_that_cannot_go_on_from_a_prefix(engine, site, monkeypatch):
    def configure(vllm):
        monkeypatch.setattr(type(vllm.model_config), "use_mla", True)

    options = {"enable_chunked_prefill": False, "configure": configure}
    with pytest.raises(ConfigError, match="cannot prefill after a prefix"):
        engine(settings=site.settings(), **options)
    assert transfer(engine(**options), engine(**options), TOKENS) == 1


def test_a_worker_without_the_plugin(engine):
    with pytest.raises(ConfigError, match="VLLM_PLUGINS"):
        engine(has_plugin=False)


@pytest.mark.parametrize("name", ["reload_weights", "finish_weight_update", "wake_up"])
def test_a_worker_that_lacks_a_method_which_is_watched(engine, monkeypatch, name):
    monkeypatch.delattr(rig.Worker, name)
    with pytest.raises(ConfigError, match=f"Worker.{name}, which is missing"):
        engine()


def test_an_api_process_that_names_media_otherwise_is_left_as_it_is():
    class Renderer:
        def _process_mm_uuids(self, mm_data, mm_data_items, mm_uuid_items, mm_req_id): ...
        def _process_multimodal(self, prompt, media): ...

    before = dict(vars(Renderer))
    with pytest.raises(ConfigError, match=r"Renderer._process_multimodal.*has changed"):
        hooks._watch_media(Renderer, None)
    assert vars(Renderer) == before


@FROM_0_36
def test_vllms_own_checksums(engine):
    def configure(vllm):
        vllm.kv_transfer_config.enable_kv_checksum = True

    with pytest.raises(ConfigError, match="enable_kv_checksum"):
        engine(configure=configure)


@FROM_0_36
def test_nvfp4_pairs_only_in_one_order_of_memory(engine, caplog):
    """FlashInfer's spec is built here, since its module needs FlashInfer."""
    fields = {"num_kv_heads": 2, "head_size": 16, "dtype": torch.uint8, "num_head_slots": 4}
    fields |= {"state_content_bytes": 9, "kv_quant_mode": kv.KVQuantMode.NVFP4}
    spec = type("NVFP4AttentionSpec", (kv.AttentionSpec, kv.MultiComponentSpec), {})(16, **fields)
    specs = alike(kv.KVCacheLayerConfig(managers.FullAttentionManager.config(), spec))
    prefiller = engine(specs, layout="LBHNC")
    assert transfer(prefiller, engine(specs, layout="LBHNC"), TOKENS) == 1
    assert transfer(prefiller, engine(specs, layout="LBNHC"), TOKENS) == 200
    assert "packed pages is" in caplog.text


@FROM_0_36
def test_a_decoders_loads_are_declared_to_follow_its_stream(engine):
    assert not engine(role="kv_consumer").scheduler.connector.has_unordered_loads
