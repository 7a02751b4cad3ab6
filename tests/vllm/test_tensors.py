"""Caches that need a GPU or a large model, on tensors that vLLM's own code shapes."""

from fractions import Fraction

import pytest
import torch
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.kv_cache_layout import KVCacheLayout

from pdtransfer import ConfigError
from pdtransfer.memory import shapes
from tests.kit import prompt
from tests.vllm import versions
from tests.vllm.rig import NAMES, WINDOW, alike, decode, full, hold, hybrid, transfer

LAYOUTS = [layout.name for layout in KVCacheLayout]
TOKENS = prompt(0, 150)


def mla(width=24, dtype=torch.bfloat16):
    return versions.attention("MLAAttention", heads=1, width=width, dtype=dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_goes_to_another_with_other_blocks_and_ranks(engine, layout):
    one = engine(layout=layout)
    other = LAYOUTS[LAYOUTS.index(layout) - 1]
    two = engine(alike(full(block=64, heads=1)), layout=other, tp=2)
    assert transfer(one, two, TOKENS) == transfer(two, one, prompt(1, 150)) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mla_crosses_the_wire_once(engine, layout):
    prefiller = engine(alike(mla()), layout=layout, tp=2, total_heads=1)
    decoder = engine(alike(mla()), layout=layout, total_heads=1)
    assert transfer(prefiller, decoder, TOKENS) == 1
    assert prefiller.total("sent_bytes") == 149 * 4 * 24 * 2


@pytest.mark.parametrize(
    "shape",
    [x for x in shapes.SHAPES if x.layout in LAYOUTS and not x.head_range],
    ids=lambda shape: shape.name,
)
def test_the_strides_that_run_on_the_gpu_are_vllms(shape):
    assert sorted(shapes.VLLM_LAYOUTS) == sorted(LAYOUTS)
    model, layout, blocks = shape.model, KVCacheLayout[shape.layout], 3
    kind = "FullAttention" if model.parts == 2 else "MLAAttention"
    layer = versions.attention(kind, model.block_size, heads=model.heads, width=model.head_size)
    spec = versions.spec_of(layer)
    size = spec.page_size_bytes * blocks * model.layers
    strides = kv.compute_layout_strides(spec, blocks, model.layers, layout)
    placed = kv.KVCacheTensor(size, [""] * model.layers, *strides[:2])
    theirs = kv.create_kv_cache_views(
        torch.empty(size, dtype=torch.int8), spec, blocks, layout, placed
    )
    ours, _ = shape.allocate(blocks, torch.device("cpu"))

    def geometry(tensor):
        steps = [step for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
        return tensor.shape, steps, tensor.storage_offset()

    assert list(map(geometry, ours.layers)) == list(map(geometry, theirs))


def test_the_kernels_blocks_may_be_smaller_than_the_schedulers(engine):
    split, plain = engine(alike(full(block=64)), kernel_block=16), engine()
    assert transfer(split, plain, TOKENS) == transfer(plain, split, prompt(1, 150)) == 1


def test_replicated_heads_and_pipeline_stages(engine):
    wide = engine(alike(full(heads=1)), tp=4)
    deep = engine(alike(full(heads=1)), tp=2, pp=2)
    assert transfer(wide, deep, TOKENS) == transfer(deep, wide, prompt(1, 150)) == 1


def test_a_window_is_whole_at_every_length(engine):
    prefiller, decoder = engine(hybrid(), max_num_batched_tokens=40), engine(hybrid())
    for length in [2, *range(WINDOW - 1, WINDOW + 3), *range(2 * WINDOW, 2 * WINDOW + 17), 300]:
        assert transfer(prefiller, decoder, prompt(length, length)) == 1


def test_a_window_outlives_a_prefiller_that_decodes_on(engine):
    prefiller, decoder = engine(hybrid()), engine(hybrid())
    assert decode(prefiller, decoder, TOKENS, hold(prefiller, TOKENS, max_tokens=40)) == 1


def test_a_sparse_indexers_cache_goes_along(engine):
    specs = {}
    for name in NAMES:
        specs |= {name.replace(".attn", ".indexer.k_cache"): mla(12, torch.uint8), name: mla()}
    options = {"layout": "BLHNC", "total_heads": 1}
    assert transfer(engine(specs, pp=2, **options), engine(specs, **options), TOKENS) == 1


def test_fp8_loads_only_into_its_own_format(engine):
    spec = alike(full(dtype=torch.uint8, kv_quant_mode=kv.KVQuantMode.FP8_PER_TENSOR))
    prefiller = engine(spec, kv_dtype="fp8")
    assert transfer(prefiller, engine(spec, kv_dtype="fp8_e4m3"), TOKENS) == 1
    decoder = engine(spec, kv_dtype="fp8_e5m2")
    assert transfer(prefiller, decoder, TOKENS) == len(TOKENS)
    assert prefiller.stats["sender 0"]["failures"] == {"incompatible": 1}


@pytest.mark.parametrize("name", ["model.layers.4.self_attn.attn", "draft.layers.0.attn"])
def test_a_draft_models_layers(engine, name, tiny_model):
    specs = alike(full()) | {name: full()}
    drafting = engine(specs, draft=tiny_model, settings={"use_layerwise": True})
    plain = engine()
    assert transfer(drafting, engine(specs, draft=tiny_model), TOKENS) == 1
    assert transfer(drafting, plain, TOKENS) == 1
    assert transfer(plain, drafting, TOKENS) == len(TOKENS)
    assert plain.stats["sender 0"]["failures"] == {"incompatible": 1}


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (full(tokens_per_state=Fraction(1, 2)), "several entries for each token"),
        (
            versions.attention("ChunkedLocalAttention", 16, {"attention_chunk_size": 64}),
            "disable-hybrid-kv-cache-manager",
        ),
    ],
)
def test_what_cannot_be_moved_is_refused_at_start_up(engine, spec, reason):
    with pytest.raises(ConfigError, match=reason):
        engine(alike(spec))
