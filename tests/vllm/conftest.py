import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.vllm.servers import ENVIRONMENT, SMOL

os.environ.update(ENVIRONMENT)  # before vLLM is imported


@pytest.fixture(scope="session")
def smol_model():
    """A folder, so that no server waits for the hub."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@pytest.fixture(scope="session")
def tiny_model(smol_model, tmp_path_factory):
    """Four layers, of which two have a sliding window. The weights are random, and large enough
    for the logprobs to depend on every token's KV."""
    import torch
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("tiny")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol_model / name, folder)
    width, heads, kv_heads, head, vocabulary = 128, 4, 2, 64, 49152
    config = {
        "architectures": ["Gemma2ForCausalLM"],
        "model_type": "gemma2",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 4,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "query_pre_attn_scalar": head,
        "sliding_window": 96,
        "vocab_size": vocabulary,
        "max_position_embeddings": 1024,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {
        "self_attn.q_proj": (heads * head, width),
        "self_attn.k_proj": (kv_heads * head, width),
        "self_attn.v_proj": (kv_heads * head, width),
        "self_attn.o_proj": (width, heads * head),
        **{f"mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")},
    }
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    shapes |= {f"{name}_layernorm": (width,) for name in norms}
    shapes = {f"layers.{i}.{name}": shape for i in range(4) for name, shape in shapes.items()}
    shapes |= {"norm": (width,), "embed_tokens": (vocabulary, width)}
    random = torch.Generator().manual_seed(0)
    weights = {
        f"model.{name}.weight": torch.randn(shape, generator=random) * 0.1
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture
def engine(tiny_model):
    """Makes engines of tests/vllm/rig.py."""
    from tests.vllm.rig import Engine

    with contextlib.ExitStack() as stack:
        yield lambda *specs, **options: stack.enter_context(
            contextlib.closing(Engine(tiny_model, *specs, **options))
        )
