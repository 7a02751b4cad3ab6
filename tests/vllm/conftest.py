import contextlib
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from pdtransfer import PDConfig
from pdtransfer.cache.server.server import CacheServer
from tests.kit import HOST, Proxy, free_port, until
from tests.vllm.servers import ENVIRONMENT, SMOL, cache_server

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
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


@pytest.fixture(scope="session", autouse=True)
def own_notes(tmp_path_factory):
    """The notes of digests go here, and not among the user's. The hub's cache stays where it is."""
    from huggingface_hub import constants

    folders = {
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("notes")),
        "HF_HOME": constants.HF_HOME,
    }
    with mock.patch.dict(os.environ, folders):
        yield


@pytest.fixture
def engine(tiny_model):
    """Makes engines of tests/vllm/rig.py."""
    from tests.vllm.rig import Engine

    with contextlib.ExitStack() as stack:
        yield lambda *specs, model=tiny_model, **options: stack.enter_context(
            contextlib.closing(Engine(model, *specs, **options))
        )


@pytest.fixture
def proxy():
    """A proxy's port for reports. Its `fields` go into a disagg_spec."""
    proxy = Proxy()
    proxy.fields = {"proxy_host": HOST, "proxy_port": proxy.port, "report_failures": True}
    yield proxy
    proxy.close()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """A cache server in a process of its own, for a module's shared pair of engines."""
    folder = tmp_path_factory.mktemp("cache")
    with cache_server(folder / "store", folder / "log") as server:
        yield server.ready()


class Site:
    """A shared server, with an SSD tier."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.start()

    def start(self):
        self.server = CacheServer(PDConfig(), 1 << 20, str(self.folder), 64 << 20, port=self.port)

    def restart(self):
        self.server.close()
        self.start()

    def restart_without_ssd(self):
        self.server.close()
        self.server = CacheServer(PDConfig(), 1 << 20, port=self.port)

    def settings(self, layerwise=False, **more):
        return {"pd_cache_address": f"{HOST}:{self.port}", "use_layerwise": layerwise, **more}

    def holds(self, chunks):
        def quiet():
            stats = self.server.stats()
            busy = stats.pinned_chunks or stats.unwritten_chunks or stats.filling_chunks
            return not busy and stats.disk.chunks == chunks

        until(quiet, f"{chunks} chunks, none in use")


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path / "store")
    yield site
    site.server.close()
